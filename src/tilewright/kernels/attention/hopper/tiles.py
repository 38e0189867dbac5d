"""What both directions do with a warpgroup's tile. Its 64 rows are queries in the forward, and keys in the backward."""

from __future__ import annotations

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma

from tilewright.kernels.attention.access import View, address
from tilewright.kernels.attention.hopper.work import Axis
from tilewright.kernels.lang import hopper
from tilewright.kernels.lang.hopper import WARPGROUP_ROWS


@gluon.jit
def start_scores(rows: gl.shared_memory_descriptor, columns: gl.shared_memory_descriptor) -> gl.base_value:
    return warpgroup_mma(rows, columns.permute((1, 0)), hopper.zeros(columns.shape[0]), use_acc=False, is_async=True)


@gluon.jit
def as_operand(x: gl.tensor, right: gl.shared_memory_descriptor) -> gl.tensor:
    return gl.convert_layout(x.to(right.dtype), hopper.operand_layout(right.shape[-1]))


@gluon.jit
def hide_unseen(
    scores: gl.tensor,
    first: gl.tensor,
    start: gl.tensor,
    columns: Axis,
    low: gl.tensor,
    high: gl.tensor,
    rows: Axis | None = None,
) -> gl.tensor:
    """For rows from `first` and columns from `start`. Row i sees columns i + low to i + high, if it is among `rows`."""
    layout: gl.constexpr = scores.type.layout
    all_see_from = gl.maximum(first + WARPGROUP_ROWS - 1 + low, columns.begin)
    all_see_to = gl.minimum(first + high + 1, columns.end)
    is_edge = (start < all_see_from) | (start + scores.shape[1] > all_see_to)
    if rows is not None:
        is_edge |= (first < rows.begin) | (first + WARPGROUP_ROWS > rows.end)
    if is_edge:
        row = first + gl.arange(0, WARPGROUP_ROWS, gl.SliceLayout(1, layout))
        step = gl.arange(0, scores.shape[1], gl.SliceLayout(0, layout))[None, :]
        begin, end = gl.maximum(row + low, columns.begin) - start, gl.minimum(row + high + 1, columns.end) - start
        if rows is not None:
            end = gl.where((row >= rows.begin) & (row < rows.end), end, 0)
        scores = gl.where((step >= begin[:, None]) & (step < end[:, None]), scores, float("-inf"))
    return scores


@gluon.jit
def rows_of(head: gl.tuple, axis: Axis, first: gl.tensor, layout: gl.constexpr) -> gl.tuple:
    """The coordinates of a warpgroup's rows, and which of them are in the sequence. `head` has the batch too."""
    row = first + gl.arange(0, WARPGROUP_ROWS, gl.SliceLayout(1, layout))
    return (head[0], head[1], row), (row >= axis.begin) & (row < axis.end)


@gluon.jit
def store_rows(out: View, head: gl.tuple, axis: Axis, first: gl.tensor, tile: gl.tensor) -> None:
    layout: gl.constexpr = hopper.store_layout(tile.shape[1])
    rows, valid = rows_of(head, axis, first, layout)
    column = gl.arange(0, tile.shape[1], gl.SliceLayout(0, layout))[None, :]
    tile = gl.convert_layout(tile.to(out.base.dtype.element_ty), layout)
    gl.store(address(out, rows)[:, None] + column, tile, valid[:, None] & (column < out.head_dim))
