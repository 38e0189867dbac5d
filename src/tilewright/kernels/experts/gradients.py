"""The row kernels of the experts' backward pass."""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from tilewright.core import Planner, Spec, cdiv
from tilewright.kernels.gemm.activations import Activation
from tilewright.kernels.gemm.gates import parts
from tilewright.kernels.gemm.loads import gather_row_index
from tilewright.kernels.gemm.matrices import as_matrices
from tilewright.kernels.gemm.row_matrices import RowMatrix, pointers, row_matrix, row_tile
from tilewright.kernels.gemm.schedule import GroupTable, span_of
from tilewright.kernels.hints import index_dtype
from tilewright.kernels.lang.casts import cast, widen
from tilewright.kernels.lang.dependent_launch import wait_for_predecessor
from tilewright.kernels.lang.grid import capped_grid

_SUM_TILE = (64, 64)


class RowWeights(NamedTuple):
    slots: Spec | int  # each row's slot; see `gather_row_index`
    weights: Spec  # each slot's


class DownBias(NamedTuple):
    """The down projection's bias is also scaled by the routing weight, so it adds to that weight's gradient."""

    bias: RowMatrix
    grad_out: RowMatrix  # by sorted row
    ids: Spec


@triton.jit
def tilewright_experts_gradients(
    hidden: tl.tuple,  # holds the unweighted gradient of the activations, and is overwritten with weighted activations
    pre: tl.tuple,  # the pre-activations: one matrix, or the gates' and the others'
    grad_pre: tl.tuple,  # their gradients likewise, or one matrix for both if they alternate
    routed: tl.tuple,
    filled: tl.tensor,  # points to the number of rows that belong to an expert
    grad_weights: tl.tensor,
    down: tl.tuple,  # a DownBias, or None
    row_count: tl.tensor,
    FORWARD: tl.constexpr,
    BACKWARD: tl.constexpr,
    COLUMNS: tl.constexpr,
    INDEX: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A routing weight's gradient is `<grad @ down, activations>`, so the down projection's result is never kept."""
    wait_for_predecessor(PDL)
    lanes = tl.arange(0, COLUMNS)
    for number in range(tl.program_id(0), row_count, tl.num_programs(0)):
        row = tl.cast(number, INDEX)
        slot = gather_row_index(routed.slots, row, row < row_count)
        total = widen(tl.zeros((COLUMNS,), hidden.pointer.dtype.element_ty))
        total += widen(tl.zeros((COLUMNS,), pre[0].pointer.dtype.element_ty))  # either may be the wider
        if row < tl.load(filled):
            weight = tl.load(routed.weights + slot).to(total.dtype)
            for first in range(0, hidden.width, COLUMNS):
                columns = first + lanes
                inside = columns < hidden.width
                grad = widen(tl.load(pointers(hidden, row, columns), inside, other=0))
                inputs = [widen(tl.load(pointers(half, row, columns), inside, other=0)) for half in pre]
                activation = FORWARD(*inputs)
                total += tl.where(inside, grad * activation, 0)
                _store(hidden, row, columns, activation * weight)
                results = BACKWARD(grad * weight, *inputs)
                if len(pre) == 1:
                    _store(grad_pre[0], row, columns, results)
                elif len(grad_pre) == 1:
                    _store(grad_pre[0], row, 2 * first + tl.arange(0, 2 * COLUMNS), tl.interleave(*results))
                else:
                    _store(grad_pre[0], row, columns, results[0])
                    _store(grad_pre[1], row, columns, results[1])
            if down is not None:
                expert = tl.load(down.ids + slot).to(INDEX)
                for first in range(0, down.bias.width, COLUMNS):
                    within = first + lanes < down.bias.width
                    term = widen(tl.load(pointers(down.bias, expert, first + lanes), within, other=0)).to(total.dtype)
                    total += term * widen(tl.load(pointers(down.grad_out, row, first + lanes), within, other=0))
        tl.store(grad_weights + slot, cast(tl.sum(total), grad_weights.dtype.element_ty))


@triton.jit
def _store(x: tl.tuple, row: tl.tensor, columns: tl.tensor, values: tl.tensor) -> None:
    tl.store(pointers(x, row, columns), cast(values, x.pointer.dtype.element_ty), columns < x.width)


def activation_backward(
    p: Planner,
    activation: Activation,
    interleaved: bool,
    hidden: Spec,
    pre: Spec,
    grad_pre: Spec,
    grad_weights: Spec,
    routed: RowWeights,
    filled: Spec,
    down: DownBias | None = None,
) -> None:
    """The kernel's parameters say what the arguments are."""
    rows = hidden.shape[1]
    columns, warps = row_tile(p, hidden)
    p.launch(
        tilewright_experts_gradients,
        capped_grid(p, rows),
        row_matrix(hidden),
        tuple(map(row_matrix, parts(as_matrices(pre), activation.gated))),
        tuple(map(row_matrix, parts(grad_pre, activation.gated and not interleaved))),
        routed,
        filled,
        grad_weights,
        down,
        rows,
        FORWARD=activation.forward,
        BACKWARD=activation.backward,
        COLUMNS=columns,
        INDEX=index_dtype(
            rows, [hidden, pre, grad_pre, *([down.bias.pointer, down.grad_out.pointer, down.ids] if down else [])]
        ),
        num_warps=warps,
    )


@triton.jit
def tilewright_group_sums(
    out: tl.tuple,
    source: tl.tuple,
    groups: tl.tuple,
    routed: tl.tuple,  # RowWeights, or None
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    INDEX: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    wait_for_predecessor(PDL)
    across = tl.cdiv(out.width, COLUMNS)
    for tile in range(tl.program_id(0), groups.num_groups * across, tl.num_programs(0)):
        group = tl.cast(tile // across, tl.int32)
        columns = tl.cast(tile % across, INDEX) * COLUMNS + tl.arange(0, COLUMNS)
        start, size = span_of(group, groups)
        total = widen(tl.zeros((ROWS, COLUMNS), source.pointer.dtype.element_ty))
        for first in range(start, start + size, ROWS):
            rows = tl.cast(first, INDEX) + tl.arange(0, ROWS)
            in_rows = rows < start + size
            inside = in_rows[:, None] & (columns < out.width)[None, :]
            values = widen(tl.load(pointers(source, rows[:, None], columns[None, :]), inside, other=0))
            if routed is not None:
                slots = tl.load(routed.slots + rows, in_rows, other=0)
                values *= tl.load(routed.weights + slots, in_rows, other=0).to(values.dtype)[:, None]
            total += values
        _store(out, group.to(INDEX), columns, tl.sum(total, 0))


def group_sums(p: Planner, out: Spec, source: Spec, ends: Spec, routed: RowWeights | None = None) -> None:
    """Row g of `out` is the sum of group g's rows of `source`, which is a batch of one matrix."""
    (rows, columns), (groups, width) = _SUM_TILE, out.shape
    p.launch(
        tilewright_group_sums,
        capped_grid(p, groups * cdiv(width, columns)),
        row_matrix(as_matrices(out)),
        row_matrix(source),
        GroupTable(ends, ends.strides[0], groups, source.shape[1]),
        routed,
        ROWS=rows,
        COLUMNS=columns,
        INDEX=index_dtype(source.shape[1], [out, source]),
    )
