"""Tensors as lines along one dimension, for operators whose results keep that dimension."""

from __future__ import annotations

from collections.abc import Sequence
from math import gcd, prod
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from tilewright.core import Multiple, Planner, Spec, cdiv
from tilewright.core.layout import merge_dimensions
from tilewright.core.spec import ALIGNMENT, Shape
from tilewright.kernels.hints import ONE, reach
from tilewright.kernels.lang.indexing import offset_of, unravel
from tilewright.kernels.movement.views import wrap_dim

_INT32_REACH = 2**30  # leaves room for the lanes and the spans that pass the end of a line

# A tensor as a kernel takes it: its Spec, the step along a line, and the strides from line to line.
Operand = tuple[Spec, Any, Any]


class Lines(NamedTuple):
    """The other dimensions, merged and fastest first."""

    sizes: Shape
    across: bool  # neighbours in the input's memory lie on different lines
    index_dtype: torch.dtype

    def tiles(self, lines_per_tile: int) -> int:
        return cdiv(self.sizes[0], lines_per_tile) * prod(self.sizes[1:])

    def scratch(self, p: Planner, length: int, dtype: torch.dtype) -> Operand:
        """Each line is contiguous, and starts on a vector."""
        width = ALIGNMENT // dtype.itemsize
        strides = [cdiv(length, width) * width]
        for size in self.sizes:
            strides.append(strides[-1] * size)
        return p.empty((strides.pop(),), dtype), ONE, Multiple(tuple(strides), width)


def line_length(x: Spec, dim: int) -> int:
    """A 0-d tensor is one line of one element."""
    return (x.shape or (1,))[wrap_dim(dim, len(x.shape))]


def lines_along(dim: int, tensors: Sequence[Spec]) -> tuple[Lines, list[Operand]]:
    """The tensors have elements, and differ in shape only at `dim`. The first is the input."""
    shape = tensors[0].shape or (1,)
    dim %= len(shape)
    strides = [x.strides or (1,) for x in tensors]
    sizes, steps = merge_dimensions(shape[:dim] + shape[dim + 1 :], [s[:dim] + s[dim + 1 :] for s in strides])
    single = sizes[0] == 1
    operands: list[Operand] = []
    wide = prod(shape) > _INT32_REACH
    for x, own, between in zip(tensors, strides, zip(*steps)):
        width, step = ALIGNMENT // x.dtype.itemsize, own[dim]
        if step == 1:
            operands.append((x, ONE, Multiple((0,), width) if single else _hinted(between, width)))
        elif between[0] == 1 and gcd(step, *between[1:]) % width == 0:
            operands.append((x, Multiple(step, width), Multiple((ONE,) + between[1:], width)))
        else:
            operands.append((x, step, (ONE,) + between[1:] if between[0] == 1 else between))
        wide = wide or (not x.small_storage and reach(x) > _INT32_REACH)
    across = not single and 0 < steps[0][0] < strides[0][dim]
    return Lines(tuple(sizes), across, torch.int64 if wide else torch.int32), operands


def in_vectors(count: int, x: Operand) -> int | Multiple:
    """A mask lets whole vectors of `x` through only if the compiler knows that its bound falls between two."""
    width = ALIGNMENT // x[0].dtype.itemsize
    return count if count % width else Multiple(count, width)


def _hinted(strides: Shape, width: int) -> Shape | Multiple:
    return strides if gcd(*strides) % width else Multiple(strides, width)


@triton.jit
def locate(tile: tl.tensor, sizes: tl.tuple, LINES: tl.constexpr) -> tl.tuple:
    """The coordinates of a tile's lines, as a column, and which of them exist."""
    place = unravel(tile, (tl.cdiv(sizes[0].to(tile.dtype), LINES),) + sizes[1:])
    line = place[0] * LINES + tl.arange(0, LINES)[:, None]
    return (line,) + place[1:], line < sizes[0]


@triton.jit
def address(x: tl.tuple, lines: tl.tuple, position: tl.tensor) -> tl.tensor:
    return x[0] + (offset_of(lines, x[2]) + position.to(lines[0].dtype) * x[1])
