"""Chooses the pointwise kernel's tiling and vector width, and launches it."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from itertools import repeat
from math import prod
from typing import Any

import torch
import triton.language as tl

from tilewright.core import Multiple, Planner, Scalar, Spec, are_multiples, cdiv
from tilewright.core.layout import broadcast_strides, contiguous_strides, merge_dimensions
from tilewright.core.sizes import minimum
from tilewright.core.spec import Shape
from tilewright.kernels.hints import INT32_REACH, ONE, ZERO, needs_int64
from tilewright.kernels.pointwise.kernel import by_blocks, by_vectors, pointwise
from tilewright.targets import Target

# Pass this as an input to get each element's index in a 1-D output: the kernel adds the offset to it, with no load.
POSITION = 0

_MIN_TRANSPOSE_TILES = 16  # with fewer, the cache hides uncoalesced reads and a 2-D tile is not worth a compile
# Without vectors each element needs its own address, so a whole tile leaves few warps on an SM.
_SCALAR_SIDE_DIVISOR = 2

# (walk, sizes, each tensor's strides, tiles, rows, columns, warps): a plain tuple, because it is made for every plan.
_Tiling = tuple[Any, tuple[Any, ...], list[Any], int, int, int, int]


def launch(
    p: Planner,
    formula: Any,
    outputs: Sequence[Spec],
    inputs: Sequence[Spec | Scalar | int],
    dtypes: tuple[torch.dtype, ...],
    statics: tuple[tl.constexpr, ...] = (),
) -> None:
    """Plans `outputs = formula(*inputs, *statics)`. The inputs broadcast to the one shape of the outputs.

    `dtypes` gives the dtype that each operand is rounded to, outputs first.
    """
    shape = outputs[0].shape
    numel = prod(shape)
    if numel == 0:
        return
    operands = (*outputs, *inputs)
    tensors, scalars = [], []
    for position, x in enumerate(operands):
        # A one-element input is loaded once, like a scalar, so its layout does not affect the tiling.
        if type(x) is Spec and (x.shape == shape or x.numel > 1 or numel == 1):
            tensors.append(x)
        else:
            scalars.append(position)

    _, stored_dtypes, shapes, layouts, aligned, small_storage, _ = zip(*tensors)
    count = len(tensors)
    if shapes.count(shape) < count:
        sizes, steps = merge_dimensions(shape, [broadcast_strides(x, shape) for x in tensors])
    elif layouts.count(contiguous_strides(shape)) < count:
        sizes, steps = merge_dimensions(shape, layouts)
    else:
        sizes, steps = [numel], [(1,) * count]

    target = p.target
    # The widest dtype sets the vector width, so that each thread holds the same elements of every tensor.
    width = target.vector_bytes // _largest_itemsize(stored_dtypes)
    tiling = _block_tiling(target, aligned, sizes, steps, width) or _vector_tiling(target, aligned, sizes, steps, width)
    walk, hinted_sizes, strides, tiles, rows, columns, warps = tiling
    for position in scalars:
        strides.insert(position, (1,) if type(operands[position]) is int else ())
    wide = numel > INT32_REACH or (not all(small_storage) and needs_int64(*tensors))
    programs = min(tiles, target.max_grid[0])
    p.launch(
        pointwise,
        (programs,),
        operands,
        tuple(strides),
        hinted_sizes,
        tiles,
        statics,
        FORMULA=formula,
        DTYPES=dtypes,
        OUTPUTS=len(outputs),
        WALK=walk,
        ROWS=rows,
        COLUMNS=columns,
        INDEX=torch.int64 if wide else torch.int32,
        LOOP=programs < tiles,
        num_warps=warps,
    )


@cache
def _largest_itemsize(dtypes: tuple[torch.dtype, ...]) -> int:
    return max(dtype.itemsize for dtype in dtypes)


def _vector_tiling(
    target: Target, aligned: Sequence[bool], sizes: list[int], steps: list[Shape], width: int
) -> _Tiling:
    """Tiles in the output's memory order, with vector accesses if every tensor allows them."""
    tiles = target.pointwise
    strides = list(map(_hinted_strides, zip(*steps), aligned, repeat(width)))
    rows, warps = tiles.warps * target.warp_size, tiles.warps
    numel = prod(sizes)
    if not all(strides) or (len(sizes) > 1 and sizes[0] % width):
        width, rows, strides = 1, rows * tiles.scalars_per_thread, list(zip(*steps))
    elif numel > target.cores * tiles.resident_programs * rows * width:
        rows *= tiles.vectors_per_thread
    if tiles.max_tile or tiles.tile_warps:  # skipping the call matters, as foreach plans every tensor of a list
        rows, warps = tiles.fit(rows, width)
    vectors, rest = divmod(numel, width)
    return by_vectors, tuple(sizes), strides, cdiv(vectors, rows) + minimum(rest, 1), rows, width, warps


def _hinted_strides(strides: Shape, aligned: bool, width: int) -> Any:
    """Returns a tensor's strides with vectorisation hints, or None if it cannot be read in vectors."""
    inner, outer = strides[0], strides[1:]
    if inner == 0:
        return (ZERO,) + outer
    if inner != 1 or not aligned or not are_multiples(width, *outer):
        return None
    return Multiple((ONE,) + outer, width) if outer else (ONE,)


def _block_tiling(
    target: Target, aligned: Sequence[bool], sizes: list[int], steps: list[Shape], width: int
) -> _Tiling | None:
    """Returns a 2-D tiling if an input is contiguous along another dimension than the output, and otherwise None."""
    if len(sizes) == 1 or max(steps[0]) < 2:
        return None
    side = target.pointwise.transpose_side
    area = side * side
    if prod(sizes) < _MIN_TRANSPOSE_TILES * area:
        return None
    unit_dim = next((d for d in range(1, len(sizes)) for a, b in zip(steps[0], steps[d]) if a > 1 == b), 0)
    if not unit_dim or sizes[0] * sizes[unit_dim] < area // 4 or not target.pointwise.transposes:
        return None
    if unit_dim > 1:
        sizes[1], sizes[unit_dim], steps[1], steps[unit_dim] = sizes[unit_dim], sizes[1], steps[unit_dim], steps[1]

    by_tensor = list(zip(*steps))
    for is_aligned, (first, second, *outer) in zip(aligned, by_tensor):
        if first == 1 or second == 1:
            length, other = (sizes[0], second) if first == 1 else (sizes[1], first)
            if not is_aligned or not are_multiples(width, length, other, *outer):
                width = 1

    # The short side has one of three sizes, which fits a short dimension without many more binaries.
    short, square = min(sizes[0], sizes[1]), side if width > 1 else side // _SCALAR_SIDE_DIVISOR
    narrow = side // 16 if short <= side // 16 else side // 4 if short <= side // 4 else square
    wide = square * square // narrow
    columns, rows = (narrow, wide) if sizes[0] == short else (wide, narrow)

    def hint(value: int) -> Any:
        return ZERO if value == 0 else ONE if value == 1 else value if value % width else Multiple(value, width)

    strides = [(hint(first), hint(second), *map(hint, outer)) for first, second, *outer in by_tensor]
    tiles = cdiv(sizes[0], columns) * cdiv(sizes[1], rows) * prod(sizes[2:])
    hinted = (hint(sizes[0]), hint(sizes[1]), *sizes[2:])
    warps = target.pointwise.fit(rows, columns)[1] if target.pointwise.tile_warps else target.pointwise.transpose_warps
    return by_blocks, hinted, strides, tiles, rows, columns, warps
