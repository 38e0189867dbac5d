"""Chooses how the pointwise kernel walks its operands, and launches it."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import Any, NamedTuple

import torch
import triton.language as tl

from tilewright.core import Multiple, Planner, Scalar, Spec
from tilewright.core.layout import broadcast_strides, contiguous_strides, merge_dimensions
from tilewright.core.spec import Shape
from tilewright.targets import Target
from tilewright.templates.pointwise.kernel import by_blocks, by_vectors, pointwise

# An input whose value is each element's position in a 1-D output: the kernel adds the offset to this zero.
POSITION = 0

_UNIT_STEPS = (tl.constexpr(0), tl.constexpr(1))
_INT32_REACH = 2**31 - 2**20  # leaves room for the lanes past the end of the last tile
_FEWEST_BLOCKS = (
    16  # below this the cache hides a transposed read, and a kernel of its own is not worth compiling
)


class Tiling(NamedTuple):
    walk: Any
    sizes: tuple[int | Multiple, ...]
    strides: list[tuple[Any, ...]]  # of each tensor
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
    operands = (*outputs, *inputs)
    # An input of one element is read once, like a number, so it has no say in the walk.
    walked = [
        i for i, x in enumerate(operands) if type(x) is Spec and (i < len(outputs) or _varies(x, numel))
    ]
    tensors: list[Any] = [operands[i] for i in walked]

    contiguous = contiguous_strides(shape)
    if all([x.strides == contiguous and x.shape == shape for x in tensors]):
        sizes, steps = [numel], [(1,) * len(tensors)]
    else:
        sizes, steps = merge_dimensions(shape, [broadcast_strides(x, shape) for x in tensors])
    tiling = _blocks(p.target, tensors, sizes, steps) or _vectors(p.target, tensors, sizes, steps)

    strides: list[tuple[Any, ...]] = [(1,) if type(x) is int else () for x in operands]
    for i, tensor_strides in zip(walked, tiling.strides, strict=True):
        strides[i] = tensor_strides
    programs = min(tiling.tiles, p.target.max_grid[0])
    wide = numel > _INT32_REACH or any([not x.small_storage and _reach(x) > _INT32_REACH for x in tensors])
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


def _vectors(target: Target, tensors: list[Spec], sizes: list[int], steps: list[Shape]) -> Tiling:
    """Follows the output's memory order, in vectors if every tensor allows them."""
    tiles = target.pointwise
    threads = tiles.warps * target.warp_size
    width = _vector_width(target, tensors)
    by_tensor = list(zip(*steps, strict=True))
    flat = len(sizes) == 1
    if (flat or sizes[0] % width == 0) and all(
        [s[0] == 0 or _reads_in_vectors(x, s, 0, width) for x, s in zip(tensors, by_tensor, strict=True)]
    ):
        rows = threads * tiles.vectors_per_thread
        strides = [_with_hints(s, 1, width) for s in by_tensor]
    else:
        width, rows, strides = 1, threads * tiles.scalars_per_thread, by_tensor
    vectors, rest = divmod(prod(sizes), width)
    return Tiling(
        by_vectors, tuple(sizes), strides, -(-vectors // rows) + (rest > 0), rows, width, tiles.warps
    )


def _blocks(target: Target, tensors: list[Spec], sizes: list[int], steps: list[Shape]) -> Tiling | None:
    """A 2-D tile, if an input's fast dimension is not the output's."""
    if len(sizes) == 1:
        return None
    side = target.pointwise.transpose_side
    area = side * side
    across = next(
        (d for d in range(1, len(sizes)) for a, b in zip(steps[0], steps[d], strict=True) if a > 1 == b), 0
    )
    if not across or prod(sizes) < _FEWEST_BLOCKS * area or sizes[0] * sizes[across] < area // 4:
        return None

    order = [0, across, *(d for d in range(1, len(sizes)) if d != across)]
    sizes = [sizes[d] for d in order]
    by_tensor = list(zip(*[steps[d] for d in order], strict=True))
    # Three shapes of block each way: enough to fit a short dimension, and few enough to compile.
    short = min(sizes[0], sizes[1])
    narrow = side // 16 if short <= side // 16 else side // 4 if short <= side // 4 else side
    columns, rows = (narrow, area // narrow) if sizes[0] == short else (area // narrow, narrow)

    width = _vector_width(target, tensors)
    if not all(
        sizes[d] % width == 0 and _reads_in_vectors(x, s, d, width)
        for x, s in zip(tensors, by_tensor, strict=True)
        for d in (0, 1)
        if s[d] == 1
    ):
        width = 1
    hinted = tuple([Multiple(size, width) if size % width == 0 else size for size in sizes[:2]])
    tiles = -(-sizes[0] // columns) * -(-sizes[1] // rows) * prod(sizes[2:])
    strides = [_with_hints(s, 2, width) for s in by_tensor]
    return Tiling(
        by_blocks, (*hinted, *sizes[2:]), strides, tiles, rows, columns, target.pointwise.transpose_warps
    )


def _vector_width(target: Target, tensors: list[Spec]) -> int:
    """Set by the widest dtype, so that each thread holds the same elements of every tensor."""
    return target.pointwise.vector_bytes // max([x.dtype.itemsize for x in tensors])


def _reads_in_vectors(tensor: Spec, steps: Shape, dim: int, width: int) -> bool:
    return tensor.aligned and steps[dim] == 1 and not any([s % width for s in steps[:dim] + steps[dim + 1 :]])


def _with_hints(steps: Shape, tile_rank: int, width: int) -> tuple[Any, ...]:
    """Tells the compiler the steps of 0 and 1 inside a tile, and that every vector starts aligned."""
    vectorised = 1 in steps[:tile_rank]
    return tuple(
        [
            _UNIT_STEPS[step]
            if dim < tile_rank and step < 2
            else Multiple(step, width)
            if vectorised
            else step
            for dim, step in enumerate(steps)
        ]
    )


def _varies(tensor: Spec, numel: int) -> bool:
    # In a result of one element the inputs count as varying, which keeps that size on the usual binary.
    return tensor.numel > 1 or numel == 1


def _reach(tensor: Spec) -> int:
    return sum([(size - 1) * stride for size, stride in zip(tensor.shape, tensor.strides, strict=True)])
