"""Addressing for scans, sorts and top-k. A line is one 1-D slice of a tensor along the operator's `dim`."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from tilewright.core import Multiple, Planner, Spec, are_multiples, cdiv
from tilewright.core.layout import merge_dimensions
from tilewright.core.spec import ALIGNMENT, Shape, new_record
from tilewright.kernels.hints import ONE, reach
from tilewright.kernels.lang.indexing import offset_of, unravel
from tilewright.kernels.views import wrap_dim

_INT32_REACH = 2**30  # lower than elsewhere, since a scan's last segment may end far past the end of its line


class LineView(NamedTuple):
    """A tensor as these kernels take it. Its strides carry vectorisation hints."""

    base: Any
    step: Any  # between successive elements of a line
    strides: Any  # between lines


class Lines(NamedTuple):
    """The set of lines that a launch covers."""

    sizes: Shape  # of the other dimensions, merged and fastest first
    outer: bool  # as in an outer reduction, adjacent input elements in memory belong to different lines
    index_dtype: torch.dtype

    def tiles(self, lines_per_tile: int) -> int:
        return cdiv(self.sizes[0], lines_per_tile) * prod(self.sizes[1:])

    def scratch(self, p: Planner, length: int, dtype: torch.dtype) -> LineView:
        """Allocates a buffer in which each line is contiguous and starts on a vector boundary."""
        width = ALIGNMENT // dtype.itemsize
        strides = [cdiv(length, width) * width]
        for size in self.sizes:
            strides.append(strides[-1] * size)
        return LineView(p.empty((strides.pop(),), dtype), ONE, Multiple(tuple(strides), width))


def line_length(x: Spec, dim: int) -> int:
    """A 0-d tensor is one line of one element."""
    return (x.shape or (1,))[wrap_dim(dim, len(x.shape))]


def lines_along(dim: int, tensors: Sequence[Spec]) -> tuple[Lines, list[LineView]]:
    """The tensors must not be empty, and may differ in shape only at `dim`. The first is the input."""
    shape = tensors[0].shape or (1,)
    dim %= len(shape)
    strides = [x.strides or (1,) for x in tensors]
    sizes, steps = merge_dimensions(shape[:dim] + shape[dim + 1 :], [s[:dim] + s[dim + 1 :] for s in strides])
    single = sizes[0] == 1
    views = []
    wide = prod(shape) > _INT32_REACH
    for x, own, between in zip(tensors, strides, zip(*steps)):
        width, step = ALIGNMENT // x.dtype.itemsize, own[dim]
        hinted: tuple[Any, ...]
        if step == 1:
            between = (0,) if single else between
            hinted = x, ONE, Multiple(between, width) if are_multiples(width, *between) else between
        elif between[0] == 1 and are_multiples(width, step, *between[1:]):
            hinted = x, Multiple(step, width), Multiple((ONE,) + between[1:], width)
        else:
            hinted = x, step, (ONE,) + between[1:] if between[0] == 1 else between
        views.append(new_record(LineView, hinted))
        wide = wide or (not x.small_storage and reach(x) > _INT32_REACH)
    outer = not single and 0 < steps[0][0] < strides[0][dim]
    return new_record(Lines, (tuple(sizes), outer, torch.int64 if wide else torch.int32)), views


def hint_bound(count: int, x: LineView) -> int | Multiple:
    """Hints a mask's bound. A masked access is vectorised only if that is a known multiple of the vector width."""
    width = ALIGNMENT // x.base.dtype.itemsize
    return count if count % width else new_record(Multiple, (count, width))


@triton.jit
def locate_lines(tile: tl.tensor, sizes: tl.tuple, LINES: tl.constexpr) -> tl.tuple:
    """Returns the coordinates and the mask of a tile's lines, each of shape [LINES, 1]."""
    index = unravel(tile, (tl.cdiv(sizes[0].to(tile.dtype), LINES),) + sizes[1:])
    line = index[0] * LINES + tl.arange(0, LINES)[:, None]
    return (line,) + index[1:], line < sizes[0]


@triton.jit
def address(x: LineView, lines: tl.tuple, position: tl.tensor) -> tl.tensor:
    return x.base + (offset_of(lines, x.strides) + position.to(lines[0].dtype) * x.step)
