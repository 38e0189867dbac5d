"""A stable sort of short lines, by a bitonic network."""

from __future__ import annotations

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from tilewright.core import Planner
from tilewright.kernels.lang.dependent_launch import wait_for_predecessor
from tilewright.kernels.lang.grid import launch_tiles, nth_tile, program_tiles
from tilewright.kernels.lang.ordering import sort_key, sorted_positions
from tilewright.kernels.lines import Lines, LineView, address, hint_bound, locate_lines

_MIN_LENGTH = 8
_MIN_TILE = 128  # elements
_ELEMENTS_PER_THREAD = 4

UNSIGNED = {1: torch.uint8, 2: torch.uint16, 4: torch.uint32, 8: torch.uint64}  # for sort keys, by their bytes


class Sorted(NamedTuple):
    elements: LineView  # Triton's tuples have an attribute of their own named `values`
    indices: LineView


@triton.jit
def store_sorted(x: LineView, out: Sorted, lines: tl.tuple, slot: tl.tensor, at: tl.tensor, mask: tl.tensor) -> None:
    """Stores `x[at]` and `at` in `out[slot]`. `x` is read again because keys drop NaN payloads and the sign of zero."""
    tl.store(address(out.elements, lines, slot), tl.load(address(x, lines, at), mask), mask)
    tl.store(address(out.indices, lines, slot), at, mask)


@triton.jit
def tilewright_bitonic_sort(
    x: LineView,
    subset: tl.tuple,  # a LineView of the positions to sort, in ascending order, or empty to sort them all
    out: Sorted,
    sizes: tl.tuple,
    length: tl.tensor,
    kept: tl.tensor,  # how many of the first results to store
    tiles: tl.tensor,
    DESCENDING: tl.constexpr,
    LINES: tl.constexpr,
    LEVELS: tl.constexpr,
    INDEX: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    wait_for_predecessor(PDL)
    for n in range(program_tiles(tiles)):
        tile = nth_tile(n)
        lines, line_mask = locate_lines(tl.cast(tile, INDEX), sizes, LINES)
        slot = tl.arange(0, 1 << LEVELS)[None, :]
        mask = line_mask & (slot < length)
        at = tl.load(address(subset, lines, slot), mask, other=0) if len(subset) > 0 else slot
        values = tl.load(address(x, lines, at), mask)
        order = sorted_positions(sort_key(values, mask, DESCENDING), values.dtype.primitive_bitwidth, LEVELS)
        mask = line_mask & (slot < kept)
        if len(subset) > 0:
            order = tl.load(address(subset, lines, order), mask, other=0)
        store_sorted(x, out, lines, slot, order, mask)


def sort_by_network(
    p: Planner,
    lines: Lines,
    x: LineView,
    out: Sorted,
    length: int,
    kept: int,
    descending: bool,
    subset: LineView | tuple[()],
) -> None:
    levels = (max(length, _MIN_LENGTH) - 1).bit_length()
    count = max(_MIN_TILE >> levels, 1)
    launch_tiles(
        p,
        tilewright_bitonic_sort,
        lines.tiles(count),
        *(x, subset, out, lines.sizes, length if subset else hint_bound(length, x), kept),
        DESCENDING=descending,
        LINES=count,
        LEVELS=levels,
        INDEX=lines.index_dtype,
        num_warps=max((count << levels) // (_ELEMENTS_PER_THREAD * p.target.warp_size), 1),
    )
