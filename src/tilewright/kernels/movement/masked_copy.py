"""Copies in which an element's coordinates decide what it gets: padding, flips, rolls and triangles."""

from __future__ import annotations

import triton
import triton.language as tl

from tilewright.kernels.lang.casts import cast
from tilewright.kernels.lang.dependent_launch import wait_for_predecessor
from tilewright.kernels.lang.grid import nth_tile, program_tiles
from tilewright.kernels.lang.indexing import offset_of
from tilewright.kernels.movement.walk import lanes, locate


@triton.jit
def tilewright_window(
    out: tl.tensor,
    x: tl.tensor,
    strides: tl.tuple,
    shift: tl.tensor,  # added to every offset into `x`
    position_strides: tl.tuple,  # for each padded dimension, strides that give the position along it
    bounds: tl.tuple,  # for each padded dimension, the range of positions outside which the result is `fill`
    fill: tl.tensor,
    sizes: tl.tuple,
    tiles: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    INDEX: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    wait_for_predecessor(PDL)
    for n in range(program_tiles(tiles)):
        tile = nth_tile(n)
        out_strides, x_strides = strides
        coordinates, mask = locate(tile, sizes, ROWS, INDEX)
        inside = mask
        for i in tl.static_range(len(position_strides)):
            position = offset_of(coordinates, position_strides[i])
            low, high = bounds[i]
            inside = inside & (position >= low) & (position < high)
        source = x + (offset_of(coordinates, x_strides) + shift) + lanes(COLUMNS)
        values = tl.load(source, inside, other=cast(fill, x.dtype.element_ty))
        tl.store(out + offset_of(coordinates, out_strides) + lanes(COLUMNS), values, mask)


@triton.jit
def tilewright_roll(
    out: tl.tensor,
    x: tl.tensor,
    strides: tl.tuple,
    position_strides: tl.tuple,  # for each rolled dimension, strides that give the position along it
    shifts: tl.tuple,  # for each, the positions below this one wrap around
    jumps: tl.tuple,  # for each, what is added to an offset into `x` if it wraps, and if it does not
    sizes: tl.tuple,
    tiles: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    INDEX: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    wait_for_predecessor(PDL)
    out_strides, x_strides = strides
    for n in range(program_tiles(tiles)):
        tile = nth_tile(n)
        coordinates, mask = locate(tile, sizes, ROWS, INDEX)
        offset = offset_of(coordinates, x_strides)
        for i in tl.static_range(len(shifts)):
            offset += tl.where(offset_of(coordinates, position_strides[i]) < shifts[i], jumps[i][0], jumps[i][1])
        values = tl.load(x + tl.multiple_of(offset, (COLUMNS, COLUMNS)) + lanes(COLUMNS), mask)
        tl.store(out + offset_of(coordinates, out_strides) + lanes(COLUMNS), values, mask)


@triton.jit
def tilewright_triangle(
    out: tl.tensor,
    x: tl.tensor,
    strides: tl.tuple,
    diagonal_strides: tl.tuple,  # give the number of an element's diagonal
    last_kept: tl.tensor,  # higher diagonals become zero
    sizes: tl.tuple,
    tiles: tl.tensor,
    IN_PLACE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    INDEX: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    wait_for_predecessor(PDL)
    for n in range(program_tiles(tiles)):
        tile = nth_tile(n)
        out_strides, x_strides = strides
        coordinates, mask = locate(tile, sizes, ROWS, INDEX)
        first, step = offset_of(coordinates, diagonal_strides), diagonal_strides[0] // COLUMNS
        last = first + step * (COLUMNS - 1)
        if IN_PLACE:  # a vector that is kept whole need not be touched
            mask = mask & (tl.maximum(first, last) > last_kept)
        read = mask & (tl.minimum(first, last) <= last_kept)
        values = tl.load(x + offset_of(coordinates, x_strides) + lanes(COLUMNS), read, other=0)
        values = tl.where(first + step * lanes(COLUMNS) <= last_kept, values, tl.zeros_like(values))
        tl.store(out + offset_of(coordinates, out_strides) + lanes(COLUMNS), values, mask)
