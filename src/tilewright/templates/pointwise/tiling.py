"""Chooses how the pointwise kernel walks its operands, and launches it."""

from __future__ import annotations

from collections.abc import Sequence
from math import gcd, prod
from typing import Any, NamedTuple

import torch
import triton.language as tl

from tilewright.core import Multiple, Planner, Scalar, Spec
from tilewright.core.layout import broadcast_strides, contiguous_strides, merge_dimensions
from tilewright.core.spec import Shape
from tilewright.targets import Target
from tilewright.templates.hints import INT32_REACH, ONE, ZERO, reach
from tilewright.templates.pointwise.kernel import by_blocks, by_vectors, pointwise

# An input whose value is each element's position in a 1-D output: the kernel adds the offset to this zero.
POSITION = 0

_FEWEST_BLOCKS = 16  # below this the cache hides a transposed read, and a kernel of its own is not worth compiling


class Tiling(NamedTuple):
    walk: Any
    sizes: tuple[int | Multiple, ...]
    strides: list[Any]  # of each tensor
    tiles: int
    rows: int
    columns: int
    warps: int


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
    # This runs for every new shape, so it gathers what it needs in one pass.
    operands = (*outputs, *inputs)
    contiguous = contiguous_strides(shape)
    tensors, places = [], []
    strides: list[Any] = []
    flat, widest, wide = True, 1, numel > INT32_REACH
    for x in operands:
        # An input of one element is read once, like a number, so it has no say in the walk.
        if type(x) is Spec and (x.shape == shape or x.numel > 1 or numel == 1):
            tensors.append(x)
            places.append(len(strides))
            flat = flat and x.strides == contiguous and x.shape == shape
            widest = x.dtype.itemsize if x.dtype.itemsize > widest else widest
            wide = wide or (not x.small_storage and reach(x) > INT32_REACH)
        strides.append((1,) if type(x) is int else ())

    if flat:
        sizes, steps = [numel], [(1,) * len(tensors)]
    else:
        sizes, steps = merge_dimensions(shape, [broadcast_strides(x, shape) for x in tensors])
    # The widest dtype sets the vector, so that each thread holds the same elements of every tensor.
    width = p.target.vector_bytes // widest
    tiling = _blocks(p.target, tensors, sizes, steps, width) or _vectors(p.target, tensors, sizes, steps, width)
    for place, tensor_strides in zip(places, tiling.strides):
        strides[place] = tensor_strides
    programs = min(tiling.tiles, p.target.max_grid[0])
    p.launch(
        pointwise,
        (programs,),
        operands,
        tuple(strides),
        tiling.sizes,
        tiling.tiles,
        statics,
        FORMULA=formula,
        DTYPES=dtypes,
        OUTPUTS=len(outputs),
        WALK=tiling.walk,
        ROWS=tiling.rows,
        COLUMNS=tiling.columns,
        INDEX=torch.int64 if wide else torch.int32,
        LOOP=programs < tiling.tiles,
        num_warps=tiling.warps,
    )


def _vectors(target: Target, tensors: list[Spec], sizes: list[int], steps: list[Shape], width: int) -> Tiling:
    """Follows the output's memory order, in vectors if every tensor allows them."""
    tiles = target.pointwise
    by_tensor = list(zip(*steps))
    strides: list[Any] = []
    if len(sizes) == 1 or sizes[0] % width == 0:
        for tensor, own in zip(tensors, by_tensor):
            inner, outer = own[0], own[1:]
            if inner == 0:
                strides.append((ZERO,) + outer)
            elif inner != 1 or not tensor.aligned:
                break
            elif not outer:
                strides.append((ONE,))
            elif gcd(*outer) % width == 0:
                strides.append(Multiple((ONE,) + outer, width))
    rows = tiles.warps * target.warp_size
    numel = prod(sizes)
    if len(strides) < len(tensors):
        width, rows, strides = 1, rows * tiles.scalars_per_thread, by_tensor
    elif numel > target.cores * tiles.resident_programs * rows * width:
        rows *= tiles.vectors_per_thread
    warps = tiles.warps
    if tiles.max_tile or tiles.tile_warps:  # a foreach call comes here for each tensor, so the call is worth saving
        rows, warps = tiles.fit(rows, width)
    vectors, rest = divmod(numel, width)
    return Tiling(by_vectors, tuple(sizes), strides, -(-vectors // rows) + (rest > 0), rows, width, warps)


def _blocks(target: Target, tensors: list[Spec], sizes: list[int], steps: list[Shape], width: int) -> Tiling | None:
    """A 2-D tile, if an input's fast dimension is not the output's."""
    side = target.pointwise.transpose_side
    area = side * side
    if len(sizes) == 1 or max(steps[0]) < 2 or prod(sizes) < _FEWEST_BLOCKS * area:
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
    for tensor, (first, second, *outer) in zip(tensors, by_tensor):
        if first == 1 or second == 1:
            run, other = (sizes[0], second) if first == 1 else (sizes[1], first)
            if not tensor.aligned or gcd(width, run, other, *outer) < width:
                width = 1

    def hint(value: int) -> Any:
        return ZERO if value == 0 else ONE if value == 1 else value if value % width else Multiple(value, width)

    strides = [(hint(first), hint(second), *map(hint, outer)) for first, second, *outer in by_tensor]
    tiles = -(-sizes[0] // columns) * -(-sizes[1] // rows) * prod(sizes[2:])
    hinted = (hint(sizes[0]), hint(sizes[1]), *sizes[2:])
    warps = target.pointwise.fit(rows, columns)[1] if target.pointwise.tile_warps else target.pointwise.transpose_warps
    return Tiling(by_blocks, hinted, strides, tiles, rows, columns, warps)
