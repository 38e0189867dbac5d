"""Cross-entropy of a block of logits, which can turn them into their gradient in place.

Targets have kernels of their own: comparing every column with its row's target would double the row kernel's
instructions and registers.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import triton
import triton.language as tl
from triton.language.extra import libdevice

from tilewright.core import Planner, Scalar, Spec, cdiv
from tilewright.core.dtypes import HALVES
from tilewright.kernels import rows
from tilewright.kernels.lang import math as tm
from tilewright.kernels.lang import states
from tilewright.kernels.lang.casts import cast, widen
from tilewright.kernels.lang.dependent_launch import wait_for_predecessor
from tilewright.kernels.lang.grid import capped_grid

_BLOCK = tl.constexpr(128)


class Params(NamedTuple):
    is_half: Any  # the logits have 16 bits
    cap: Scalar | None
    smoothing: Any  # a Scalar, or None
    classes: Scalar | None  # given with `smoothing`


class Targets(NamedTuple):
    logits: Spec
    strides: tuple[int, ...]
    ids: Spec
    id_stride: int
    tokens: int
    classes: int
    ignored: int


class Rows(NamedTuple):
    """Scratch with one value for each row."""

    target_logit: Spec
    row_max: Spec
    sum_exp: Spec
    sum_margins: Spec  # of row_max - logit. A sum of the logits would lose their differences under a large bias
    factor: Spec | None = None  # on its gradient, if that is wanted. It is 0 where the target is ignored


@triton.jit
def _capped(logits: tl.tensor, cap: tl.tensor) -> tl.tuple:
    """Returns the soft-capped logits and their slope."""
    slope = 1.0
    if cap is not None:
        ratio = libdevice.tanh(logits * tm.reciprocal(cap))
        # The minimum changes no value. It keeps the product from fusing with the subtraction of the row's maximum,
        # which would leave the product's rounding error in the exponent.
        logits, slope = tl.minimum(ratio * cap, cap, tl.PropagateNan.ALL), 1 - ratio * ratio
    return logits, slope


@triton.jit
def _gradient(
    raw: tl.tensor, label: tl.tensor, factor: tl.tensor, row_max: tl.tensor, sum_exp: tl.tensor, params: Params
) -> tl.tensor:
    """`label` is 1 for the target's logit, and 0 for the others."""
    logits, slope = _capped(raw, params.cap)
    if params.smoothing is not None:
        label = label * (1 - params.smoothing) + tm.divide(params.smoothing, params.classes)
    return (tm.shifted_exp(logits, row_max, params.is_half) * tm.divide(factor, sum_exp) - label * factor) * slope


@triton.jit
def exponentials_and_sum(values: tl.tuple, mask: tl.tensor, columns: tl.tensor, params: Params) -> tl.tuple:
    logits = values[0]
    if params.cap is not None:
        logits = tl.where(mask, _capped(logits, params.cap)[0], -math.inf)
    row_max = tl.max(logits, 1, keep_dims=True)
    sum_exp = tl.sum(tm.shifted_exp(logits, row_max, params.is_half), 1, keep_dims=True)
    sum_margins, count = tl.zeros_like(sum_exp), tl.zeros_like(sum_exp)
    if params.smoothing is not None:
        sum_margins = tl.sum(tl.where(mask & (logits < row_max), row_max - logits, 0), 1, keep_dims=True)
        count += columns  # Triton may lay out a sum of the mask so that each thread adds the whole row
    return row_max, sum_exp, sum_margins, count


@triton.jit
def _merge(
    max_a: tl.tensor,
    exp_a: tl.tensor,
    margins_a: tl.tensor,
    count_a: tl.tensor,
    max_b: tl.tensor,
    exp_b: tl.tensor,
    margins_b: tl.tensor,
    count_b: tl.tensor,
) -> tl.tuple:
    lower_count = tl.where(max_a < max_b, count_a, count_b)
    rise = tl.where((lower_count > 0) & (max_a != max_b), lower_count * tl.abs(max_a - max_b), 0)
    return states.online_softmax(max_a, exp_a, max_b, exp_b) + (margins_a + margins_b + rise, count_a + count_b)


@triton.jit
def cross_entropy(values: tl.tuple, statistics: tl.tuple, params: Params) -> tl.tuple:
    row_max, sum_exp, sum_margins, _ = statistics
    # With no gradient wanted, one value takes a row's place, so that the logits are neither read again nor written.
    first = _gradient(values[0], 0.0, values[1], row_max, sum_exp, params) if len(values) > 1 else row_max
    return first, row_max, sum_exp, sum_margins


_ROWS = rows.RowOperator(exponentials_and_sum, _merge, cross_entropy, start=(-math.inf, 0, 0, 0), padding=-math.inf)


@triton.jit
def _locate(targets: Targets, first: tl.tensor) -> tl.tuple:
    """Returns a block of rows, which of them exist, which count, and the addresses of their targets' logits."""
    row = tl.cast(first, tl.int64) + tl.arange(0, _BLOCK)
    in_rows = row < targets.tokens
    target = tl.load(targets.ids + row * targets.id_stride, in_rows)
    wanted = in_rows & (target != targets.ignored)
    counted = wanted & (target >= 0) & (target < targets.classes)
    tl.device_assert(counted == wanted, "target out of bounds")
    return row, in_rows, counted, targets.logits + row * targets.strides[0] + target * targets.strides[1]


@triton.jit(debug=True)
def tilewright_read_targets(
    scratch: Rows, factors: tl.tensor, factor_stride: tl.tensor, targets: Targets, PDL: tl.constexpr
) -> None:
    wait_for_predecessor(PDL)
    for first in range(tl.program_id(0) * _BLOCK, targets.tokens, tl.num_programs(0) * _BLOCK):
        row, in_rows, counted, address = _locate(targets, first)
        tl.store(scratch.target_logit + row, widen(tl.load(address, counted, other=0)), in_rows)
        if factors is not None:
            tl.store(scratch.factor + row, tl.load(factors + row * factor_stride, counted, other=0), in_rows)


@triton.jit
def tilewright_target_losses(
    losses: tl.tensor, scratch: Rows, targets: Targets, params: Params, PDL: tl.constexpr
) -> None:
    wait_for_predecessor(PDL)
    for first in range(tl.program_id(0) * _BLOCK, targets.tokens, tl.num_programs(0) * _BLOCK):
        row, in_rows, counted, address = _locate(targets, first)
        raw = tl.load(scratch.target_logit + row, in_rows, other=1)
        row_max = tl.load(scratch.row_max + row, in_rows, other=1)
        sum_exp = tl.load(scratch.sum_exp + row, in_rows, other=1)
        margin = row_max - _capped(raw, params.cap)[0]
        if params.smoothing is not None:
            mean_margin = tm.divide(tl.load(scratch.sum_margins + row, in_rows, other=1), params.classes)
            margin = margin * (1 - params.smoothing) + mean_margin * params.smoothing
        tl.store(losses + row, tl.where(counted, margin + libdevice.log(sum_exp), 0), in_rows)
        if scratch.factor is not None:
            gradient = _gradient(raw, 1.0, tl.load(scratch.factor + row, in_rows, other=1), row_max, sum_exp, params)
            tl.store(address, cast(gradient, address.dtype.element_ty), counted)


def launch(
    p: Planner, losses: Spec, logits: Spec, ids: Spec, factors: Spec | None, ignored: int, cap: Any, smoothing: Any
) -> None:
    """The logits are overwritten. Given `factors`, they become each row's gradient times its factor."""
    (tokens, classes), compute = logits.shape, losses.dtype
    scratch = Rows(*[p.empty((tokens, 1), compute) for _ in range(5 if factors else 4)])
    grid = capped_grid(p, cdiv(tokens, _BLOCK.value))
    targets = Targets(logits, logits.strides, ids, ids.strides[0], tokens, classes, ignored)
    smoothed = (Scalar(smoothing, compute), Scalar(classes, compute)) if smoothing else (None, None)
    params = Params(tl.constexpr(logits.dtype in HALVES), cap and Scalar(cap, compute), *smoothed)
    p.launch(tilewright_read_targets, grid, scratch, factors, factors and factors.strides[0], targets)
    statistics = [scratch.row_max, scratch.sum_exp, scratch.sum_margins]
    rows.launch(p, _ROWS, [logits, *statistics], [logits, scratch.factor] if scratch.factor else [logits], 1, 1, params)
    p.launch(tilewright_target_losses, grid, losses, scratch, targets, params)
