"""The row kernels of the experts' backward pass."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import triton
import triton.language as tl

from tilewright.core import Planner, Spec, cdiv
from tilewright.kernels.gemm.activations import Activation
from tilewright.kernels.gemm.loads import through
from tilewright.kernels.gemm.scatter import pointers, row_tile, rows_argument
from tilewright.kernels.gemm.schedule import span_of
from tilewright.kernels.hints import index_dtype
from tilewright.kernels.lang.casts import cast, widen
from tilewright.kernels.lang.dependent_launch import wait_for_predecessor

_SUM_TILE = (64, 64)


@triton.jit
def tilewright_experts_gradients(
    hidden: tl.tuple,  # comes as the gradient of the activations, unweighted, and leaves as the weighted activations
    kept: tl.tuple,  # the pre-activations: one matrix, or the gates' and the others'
    pulled: tl.tuple,  # their gradients likewise, or one matrix for both if they alternate
    routed: tl.tuple,  # (rows' slots as in Indexed, the number of filled rows, the routing weights, their gradient)
    bias: tl.tuple,  # (the down projection's, the result's gradient by row, (ids,)), or empty
    row_count: tl.tensor,
    FORWARD: tl.constexpr,
    BACKWARD: tl.constexpr,
    COLUMNS: tl.constexpr,
    INDEX: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A routing weight's gradient is `<grad @ down, activations>`, so the down projection's result is never kept."""
    wait_for_predecessor(PDL)
    slots, filled, weights, weight_gradients = routed
    lanes = tl.arange(0, COLUMNS)
    for number in range(tl.program_id(0), row_count, tl.num_programs(0)):
        row = tl.cast(number, INDEX)
        slot = through(slots, row, row < row_count)
        total = widen(tl.zeros((COLUMNS,), hidden[0].dtype.element_ty))
        total += widen(tl.zeros((COLUMNS,), kept[0][0].dtype.element_ty))  # either may be the wider
        if row < tl.load(filled):
            weight = tl.load(weights + slot).to(total.dtype)
            for first in range(0, hidden[3], COLUMNS):
                columns = first + lanes
                inside = columns < hidden[3]
                grad = widen(tl.load(pointers(hidden, row, columns), inside, other=0))
                inputs = ()  # type: tl.tuple
                for i in tl.static_range(len(kept)):
                    inputs = inputs + (widen(tl.load(pointers(kept[i], row, columns), inside, other=0)),)
                activation = FORWARD(*inputs)
                total += tl.where(inside, grad * activation, 0)
                _store(hidden, row, columns, activation * weight)
                results = BACKWARD(grad * weight, *inputs)
                if len(kept) == 1:
                    _store(pulled[0], row, columns, results)
                elif len(pulled) == 1:
                    _store(pulled[0], row, 2 * first + tl.arange(0, 2 * COLUMNS), tl.interleave(*results))
                else:
                    _store(pulled[0], row, columns, results[0])
                    _store(pulled[1], row, columns, results[1])
            if len(bias) > 0:
                expert = tl.load(bias[2][0] + slot).to(INDEX)
                for first in range(0, bias[0][3], COLUMNS):
                    within = first + lanes < bias[0][3]
                    term = widen(tl.load(pointers(bias[0], expert, first + lanes), within, other=0)).to(total.dtype)
                    total += term * widen(tl.load(pointers(bias[1], row, first + lanes), within, other=0))
        tl.store(weight_gradients + slot, cast(tl.sum(total), weight_gradients.dtype.element_ty))


@triton.jit
def _store(x: tl.tuple, row: tl.tensor, columns: tl.tensor, values: tl.tensor) -> None:
    tl.store(pointers(x, row, columns), cast(values, x[0].dtype.element_ty), columns < x[3])


def through_activation(
    p: Planner,
    activation: Activation,
    hidden: Spec,
    kept: Sequence[Spec],
    pulled: Sequence[Spec],
    slots: Spec | int,
    filled: Spec,
    weights: Spec,
    bias: tuple[Spec, Spec, Spec] | None,
) -> Spec:
    """Returns the routing weights' gradient. The kernel's parameters say what the others are."""
    gradient, rows = p.empty(weights.shape, weights.dtype), hidden.shape[1]
    columns, warps = row_tile(p, hidden)
    p.launch(
        tilewright_experts_gradients,
        (min(rows, p.target.max_grid[0]),),
        rows_argument(hidden),
        tuple(map(rows_argument, kept)),
        tuple(map(rows_argument, pulled)),
        (slots, filled, weights, gradient),
        (rows_argument(bias[0]), rows_argument(bias[1]), (bias[2],)) if bias else (),
        rows,
        FORWARD=activation.forward,
        BACKWARD=activation.backward,
        COLUMNS=columns,
        INDEX=index_dtype(rows, [hidden, *kept, *pulled, *(bias or ())]),
        num_warps=warps,
    )
    return gradient


@triton.jit
def tilewright_group_sums(
    out: tl.tuple,
    source: tl.tuple,
    groups: tl.tuple,
    weighted: tl.tuple,  # (each row's slot, each slot's factor), or empty
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    INDEX: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    wait_for_predecessor(PDL)
    across = tl.cdiv(out[3], COLUMNS)
    for tile in range(tl.program_id(0), groups[2] * across, tl.num_programs(0)):
        group, columns = (
            tl.cast(tile // across, tl.int32),
            tl.cast(tile % across, INDEX) * COLUMNS + tl.arange(0, COLUMNS),
        )
        start, size = span_of(group, groups)
        total = widen(tl.zeros((ROWS, COLUMNS), source[0].dtype.element_ty))
        for first in range(start, start + size, ROWS):
            rows = tl.cast(first, INDEX) + tl.arange(0, ROWS)
            in_rows = rows < start + size
            inside = in_rows[:, None] & (columns < out[3])[None, :]
            values = widen(tl.load(pointers(source, rows[:, None], columns[None, :]), inside, other=0))
            if len(weighted) > 0:
                slots = tl.load(weighted[0] + rows, in_rows, other=0)
                values *= tl.load(weighted[1] + slots, in_rows, other=0).to(values.dtype)[:, None]
            total += values
        _store(out, group.to(INDEX), columns, tl.sum(total, 0))


def group_sums(p: Planner, out: Spec, source: Spec, ends: Spec, weighted: tuple[Any, ...] = ()) -> None:
    """Row g of `out` is the sum of group g's rows of `source`. Both are a batch of one matrix."""
    (rows, columns), (_, groups, width) = _SUM_TILE, out.shape
    p.launch(
        tilewright_group_sums,
        (min(groups * cdiv(width, columns), p.target.max_grid[0]),),
        rows_argument(out),
        rows_argument(source),
        (ends, ends.strides[0], groups, source.shape[1]),
        weighted,
        ROWS=rows,
        COLUMNS=columns,
        INDEX=index_dtype(source.shape[1], [out, source]),
    )
