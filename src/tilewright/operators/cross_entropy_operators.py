"""The kernels between the products of `tilewright.nn.linear_cross_entropy`."""

from __future__ import annotations

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra import libdevice

from tilewright.aten.copies import empty_like
from tilewright.aten.softmax import exponentials, peak_and_total
from tilewright.core import Planner, Scalar, Spec, cdiv
from tilewright.core.dtypes import HALVES, compute_dtype
from tilewright.kernels import rows
from tilewright.kernels.lang import math as tm
from tilewright.kernels.lang import states
from tilewright.kernels.lang.casts import cast, widen
from tilewright.kernels.lang.dependent_launch import wait_for_predecessor
from tilewright.kernels.pointwise import tiling as pointwise
from tilewright.kernels.rows import RowOperator
from tilewright.operators import library
from tilewright.operators.layer_calls import require_floats

_BLOCK = tl.constexpr(128)

# `params` are (whether the logits have 16 bits, (the cap,), (the smoothed share, the number of classes)), where an
# option that is off is empty. Targets have kernels of their own: comparing every column with its row's target would
# double the row kernel's instructions and registers.


@triton.jit
def _capped(logits: tl.tensor, cap: tl.tuple) -> tl.tuple:
    """And the cap's slope."""
    slope = 1.0
    if len(cap) > 0:
        ratio = libdevice.tanh(logits * tm.reciprocal(cap[0]))
        logits, slope = ratio * cap[0], 1 - ratio * ratio
    return logits, slope


@triton.jit
def _gradient(raw: tl.tensor, label: tl.tensor, factor: tl.tensor, statistics: tl.tuple, params: tl.tuple) -> tl.tensor:
    """`label` is 1 for the target's logit, and 0 for the others."""
    logits, slope = _capped(raw, params[1])
    if len(params[2]) > 0:
        label = label * (1 - params[2][0]) + tm.divide(params[2][0], params[2][1])
    return (exponentials(logits, statistics[0], params[0]) * tm.divide(factor, statistics[1]) - label * factor) * slope


@triton.jit
def exponentials_and_sum(values: tl.tuple, mask: tl.tensor, columns: tl.tensor, params: tl.tuple) -> tl.tuple:
    logits = values[0]
    if len(params[1]) > 0:
        logits = tl.where(mask, _capped(logits, params[1])[0], -math.inf)
    peak, total = peak_and_total((logits,), mask, columns, params)
    plain_sum = tl.zeros_like(total)
    if len(params[2]) > 0:
        plain_sum = tl.sum(tl.where(mask, logits, 0), 1, keep_dims=True)
    return peak, total, plain_sum


@triton.jit
def _merge(
    peak_a: tl.tensor, total_a: tl.tensor, sum_a: tl.tensor, peak_b: tl.tensor, total_b: tl.tensor, sum_b: tl.tensor
) -> tl.tuple:
    return states.exponentials(peak_a, total_a, peak_b, total_b) + (sum_a + sum_b,)


@triton.jit
def cross_entropy(values: tl.tuple, statistics: tl.tuple, params: tl.tuple) -> tl.tuple:
    # With no gradient wanted, one value takes a row's place, so that the logits are neither read again nor written.
    first = _gradient(values[0], 0.0, values[1], statistics, params) if len(values) > 1 else statistics[0]
    return (first,) + statistics


_ROWS = RowOperator(exponentials_and_sum, _merge, cross_entropy, start=(-math.inf, 0, 0), padding=-math.inf)


@triton.jit
def _targets(table: tl.tuple, first: tl.tensor) -> tl.tuple:
    """A block of rows, which of them exist, which count, and where their targets' logits are."""
    logits, strides, targets, target_stride, tokens, classes, ignored = table
    row = tl.cast(first, tl.int64) + tl.arange(0, _BLOCK)
    target = tl.load(targets + row * target_stride, row < tokens)
    wanted = (row < tokens) & (target != ignored)
    counted = wanted & (target >= 0) & (target < classes)
    tl.device_assert(counted == wanted, "target out of bounds")
    return row, row < tokens, counted, logits + row * strides[0] + target * strides[1]


@triton.jit(debug=True)
def tilewright_read_targets(picked: tl.tensor, factors: tl.tuple, table: tl.tuple, PDL: tl.constexpr) -> None:
    """`factors` is (each row's, the given ones, their stride), or empty."""
    wait_for_predecessor(PDL)
    for first in range(tl.program_id(0) * _BLOCK, table[4], tl.num_programs(0) * _BLOCK):
        row, in_rows, counted, place = _targets(table, first)
        tl.store(picked + row, widen(tl.load(place, counted, other=0)), in_rows)
        if len(factors) > 0:
            tl.store(factors[0] + row, tl.load(factors[1] + row * factors[2], counted, other=0), in_rows)


@triton.jit
def tilewright_target_losses(
    losses: tl.tensor, by_row: tl.tuple, table: tl.tuple, params: tl.tuple, PDL: tl.constexpr
) -> None:
    """`by_row` is the target's logit, the three statistics, and the factor if a gradient is wanted."""
    wait_for_predecessor(PDL)
    for first in range(tl.program_id(0) * _BLOCK, table[4], tl.num_programs(0) * _BLOCK):
        row, in_rows, counted, place = _targets(table, first)
        values = ()  # type: tl.tuple
        for i in tl.static_range(len(by_row)):
            values = values + (tl.load(by_row[i] + row, in_rows, other=1),)
        aim = _capped(values[0], params[1])[0]
        if len(params[2]) > 0:
            aim = aim * (1 - params[2][0]) + values[3] * tm.divide(params[2][0], params[2][1])
        tl.store(losses + row, tl.where(counted, values[1] - aim + libdevice.log(values[2]), 0), in_rows)
        if len(by_row) > 4:
            gradient = _gradient(values[0], 1.0, values[4], values[1:], params)
            tl.store(place, cast(gradient, place.dtype.element_ty), counted)


def _plan_losses(
    p: Planner, logits: Spec, target: Spec, factors: Spec | None, ignored: int, cap: Any, smoothing: Any
) -> Spec:
    """Each row's loss. The logits are spoilt: given `factors`, they become each row's gradient times its factor."""
    require_floats("factors", logits=logits, factors=factors)
    (tokens, classes), compute = logits.shape, compute_dtype(logits.dtype)
    if any([x.shape != (tokens,) for x in (target, factors) if x]):
        raise ValueError(f"the targets and factors must be one for each of {tokens} rows")
    losses, by_row = p.empty((tokens,), compute), [p.empty((tokens, 1), compute) for _ in range(5 if factors else 4)]
    grid = (min(cdiv(tokens, _BLOCK.value), p.target.max_grid[0]),)
    table = (logits, logits.strides, target, target.strides[0], tokens, classes, ignored)
    params = (
        tl.constexpr(logits.dtype in HALVES),
        (Scalar(cap, compute),) if cap else (),
        (Scalar(smoothing, compute), Scalar(classes, compute)) if smoothing else (),
    )
    p.launch(tilewright_read_targets, grid, by_row[0], (by_row[4], factors, *factors.strides) if factors else (), table)
    rows.launch(p, _ROWS, [logits, *by_row[1:4]], [logits, *by_row[4:]], 1, 1, params)
    p.launch(tilewright_target_losses, grid, losses, tuple(by_row), table, params)
    return losses


def _fake_losses(logits: Tensor, target: Tensor, *rest: Any) -> Tensor:
    return logits.new_empty(target.shape, dtype=compute_dtype(logits.dtype))


@triton.jit
def scale(x: tl.tensor, factor: tl.tensor) -> tl.tensor:
    return x * factor


def _plan_scaled(p: Planner, x: Spec, factor: Spec, dtype: torch.dtype) -> Spec:
    """PyTorch's product would round the factor to x's dtype."""
    if factor.shape:
        raise ValueError(f"the factor must be a 0-d tensor, not {list(factor.shape)}")
    out = empty_like(p, x, dtype)
    pointwise.launch(p, scale, [out], [x, factor], (compute_dtype(x.dtype),) * 3)
    return out


def _fake_scaled(x: Tensor, factor: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.empty_like(x, dtype=dtype)


losses = library.define(
    "cross_entropy_",
    "(Tensor(a!) logits, Tensor target, Tensor? factors, int ignored, float? cap, float? smoothing) -> Tensor",
    _plan_losses,
    _fake_losses,
)
scaled = library.define("scaled", "(Tensor x, Tensor factor, ScalarType dtype) -> Tensor", _plan_scaled, _fake_scaled)
