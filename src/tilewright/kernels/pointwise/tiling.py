"""Chooses how the pointwise kernel walks its operands, and launches it."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache, lru_cache
from itertools import repeat
from math import gcd, prod
from typing import Any

import torch
import triton.language as tl

from tilewright.core import Multiple, Planner, Scalar, Spec, cdiv
from tilewright.core.layout import broadcast_strides, contiguous_strides, merge_dimensions
from tilewright.core.spec import Shape
from tilewright.kernels.hints import INT32_REACH, ONE, ZERO, is_wide
from tilewright.kernels.pointwise.kernel import by_blocks, by_vectors, pointwise
from tilewright.targets import Target

# An input whose value is each element's position in a 1-D output: the kernel adds the offset to this zero.
POSITION = 0

_FEWEST_BLOCKS = 16  # below this the cache hides a transposed read, and a kernel of its own is not worth compiling

# The walk, its sizes, each tensor's strides, the number of tiles, and a tile's rows, columns and warps.
_Tiling = tuple[Any, tuple[Any, ...], list[Any], int, int, int, int]


def launch(
    p: Planner,
    formula: Any,
    outputs: Sequence[Spec],
    inputs: Sequence[Spec | Scalar | int],
    dtypes: tuple[torch.dtype, ...],
    statics: tuple[tl.constexpr, ...] = (),
) -> None:
    """Plans `outputs = formula(*inputs, *statics)`. `dtypes` has the outputs' and then the inputs' own.

    The outputs share one shape, to which the inputs broadcast.
    """
    shape = outputs[0].shape
    numel = prod(shape)
    if numel == 0:
        return
    operands = (*outputs, *inputs)
    tensors, unwalked = [], []
    for place, x in enumerate(operands):
        # An input of one element is read once, like a number, so it has no say in the walk.
        if type(x) is Spec and (x.shape == shape or x.numel > 1 or numel == 1):
            tensors.append(x)
        else:
            unwalked.append(place)

    _, stored, shapes, layouts, aligned, small, _ = zip(*tensors)
    count = len(tensors)
    if shapes.count(shape) < count:
        sizes, steps = merge_dimensions(shape, [broadcast_strides(x, shape) for x in tensors])
    elif layouts.count(contiguous_strides(shape)) < count:
        sizes, steps = merge_dimensions(shape, layouts)
    else:
        sizes, steps = [numel], [(1,) * count]

    target = p.target
    # The widest dtype sets the vector, so that each thread holds the same elements of every tensor.
    width = target.vector_bytes // _widest(stored)
    tiling = _blocks(target, aligned, sizes, steps, width) or _vectors(target, aligned, sizes, steps, width)
    walk, hinted_sizes, strides, tiles, rows, columns, warps = tiling
    for place in unwalked:
        strides.insert(place, (1,) if type(operands[place]) is int else ())
    wide = numel > INT32_REACH or (not all(small) and is_wide(*tensors))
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
def _widest(dtypes: tuple[torch.dtype, ...]) -> int:
    return max(dtype.itemsize for dtype in dtypes)


def _vectors(target: Target, aligned: Sequence[bool], sizes: list[int], steps: list[Shape], width: int) -> _Tiling:
    """Follows the output's memory order, in vectors if every tensor allows them."""
    tiles = target.pointwise
    strides = list(map(_in_vectors, zip(*steps), aligned, repeat(width)))
    rows, warps = tiles.warps * target.warp_size, tiles.warps
    numel = prod(sizes)
    if not all(strides) or (len(sizes) > 1 and sizes[0] % width):
        width, rows, strides = 1, rows * tiles.scalars_per_thread, list(zip(*steps))
    elif numel > target.cores * tiles.resident_programs * rows * width:
        rows *= tiles.vectors_per_thread
    if tiles.max_tile or tiles.tile_warps:  # a foreach call comes here for each tensor, so the call is worth saving
        rows, warps = tiles.fit(rows, width)
    vectors, rest = divmod(numel, width)
    return by_vectors, tuple(sizes), strides, cdiv(vectors, rows) + (rest > 0), rows, width, warps


@lru_cache(maxsize=256)  # operands share their merged strides, and a new length often leaves them as they were
def _in_vectors(strides: Shape, aligned: bool, width: int) -> Any:
    """A tensor's strides with their hints, or None if it cannot be read in vectors."""
    inner, outer = strides[0], strides[1:]
    if inner == 0:
        return (ZERO,) + outer
    if inner != 1 or not aligned or gcd(*outer) % width:
        return None
    return Multiple((ONE,) + outer, width) if outer else (ONE,)


def _blocks(
    target: Target, aligned: Sequence[bool], sizes: list[int], steps: list[Shape], width: int
) -> _Tiling | None:
    """A 2-D tile, if an input's fast dimension is not the output's."""
    if len(sizes) == 1 or max(steps[0]) < 2:
        return None
    side = target.pointwise.transpose_side
    area = side * side
    if prod(sizes) < _FEWEST_BLOCKS * area:
        return None
    across = next((d for d in range(1, len(sizes)) for a, b in zip(steps[0], steps[d]) if a > 1 == b), 0)
    if not across or sizes[0] * sizes[across] < area // 4 or not target.pointwise.transposes:
        return None
    if across > 1:
        sizes[1], sizes[across], steps[1], steps[across] = sizes[across], sizes[1], steps[across], steps[1]

    # Three shapes of block each way: enough to fit a short dimension, and few enough to compile.
    short = min(sizes[0], sizes[1])
    narrow = side // 16 if short <= side // 16 else side // 4 if short <= side // 4 else side
    columns, rows = (narrow, area // narrow) if sizes[0] == short else (area // narrow, narrow)

    by_tensor = list(zip(*steps))
    for is_aligned, (first, second, *outer) in zip(aligned, by_tensor):
        if first == 1 or second == 1:
            run, other = (sizes[0], second) if first == 1 else (sizes[1], first)
            if not is_aligned or gcd(width, run, other, *outer) < width:
                width = 1

    def hint(value: int) -> Any:
        return ZERO if value == 0 else ONE if value == 1 else value if value % width else Multiple(value, width)

    strides = [(hint(first), hint(second), *map(hint, outer)) for first, second, *outer in by_tensor]
    tiles = cdiv(sizes[0], columns) * cdiv(sizes[1], rows) * prod(sizes[2:])
    hinted = (hint(sizes[0]), hint(sizes[1]), *sizes[2:])
    warps = target.pointwise.fit(rows, columns)[1] if target.pointwise.tile_warps else target.pointwise.transpose_warps
    return by_blocks, hinted, strides, tiles, rows, columns, warps
