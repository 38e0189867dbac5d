"""What a row of logits says of its target and of its distribution, and the gradient of that, written in place.

A program takes one row. Each of its lanes keeps an online softmax of its own, so that lanes meet once for each row.
The target stays out of those sums, so its log-probability and gradient keep their precision as it nears certainty.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice

from tilewright.core import Multiple, Number, Planner, Scalar, Spec, are_multiples
from tilewright.core.dtypes import HALVES
from tilewright.core.spec import ALIGNMENT
from tilewright.kernels.lang import math as tm
from tilewright.kernels.lang.casts import cast, widen
from tilewright.kernels.lang.dependent_launch import wait_for_predecessor
from tilewright.kernels.lang.grid import capped_grid

_LANES, _WARPS = 512, 8
NO_WEIGHT = tl.constexpr(-1e4)  # a margin whose exponential is 0. With -inf, its product with that would be NaN
# As an fma, logit * scale - row_max is not 0 at the maximum.
_OPTIONS = (("enable_fp_fusion", False),)


class LogitRows(NamedTuple):
    logits: Any
    stride: Any
    width: Any  # it may pass `classes`, so that each row is whole vectors
    classes: Any
    count: Any
    targets: Any
    target_stride: Any
    ignored: Any


class Transform(NamedTuple):
    """A logit z becomes `scale * z` or, given `before_cap`, `scale * tanh(before_cap * z)`."""

    scale: Any
    before_cap: Any


class Summary(NamedTuple):
    """One value for each row. All are 0 where the target is ignored."""

    log_prob: Any
    entropy: Any
    mean_logit: Any
    log_sum_squares: Any  # of the probabilities
    is_argmax: Any


class SummaryGrads(NamedTuple):
    """The gradients of the first two fields of the Summary. Either may be None."""

    log_prob: Any
    entropy: Any


@triton.jit
def _transformed(raw: tl.tensor, transform: Transform) -> tl.tuple:
    """Returns the logits and their slope."""
    logits, slope = widen(raw), transform.scale
    if transform.before_cap is not None:
        logits = libdevice.tanh(logits * transform.before_cap)
        slope = slope * transform.before_cap * (1 - logits * logits)
    return logits * transform.scale, slope


@triton.jit
def _margin(logits: tl.tensor, row_max: tl.tensor) -> tl.tensor:
    return tm.maximum(logits - tl.where(row_max == -math.inf, 0, row_max), NO_WEIGHT)


@triton.jit
def _rebased(sums: tl.tuple, old_max: tl.tensor, new_max: tl.tensor, FAST: tl.constexpr) -> tl.tuple:
    """The sums are of e, e * margin and e * e, where e is exp(margin)."""
    drop = _margin(old_max, new_max)
    alpha = tm.exp(drop, FAST)
    return sums[0] * alpha, (sums[1] + drop * sums[0]) * alpha, sums[2] * alpha * alpha


@triton.jit(debug=True)
def tilewright_log_probs(
    rows: LogitRows,
    transform: Transform,
    summary: Summary,
    incoming: SummaryGrads,
    LANES: tl.constexpr,
    VECTOR: tl.constexpr,
    FAST: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    wait_for_predecessor(PDL)
    tile = tl.arange(0, LANES)[:, None] * VECTOR + tl.arange(0, VECTOR)[None, :]
    dtype = summary.log_prob.dtype.element_ty
    for number in range(tl.program_id(0), rows.count, tl.num_programs(0)):
        row = tl.cast(number, tl.int64)
        start, wide_target = rows.logits + row * rows.stride, tl.load(rows.targets + row * rows.target_stride)
        counts = (wide_target != rows.ignored) & (wide_target >= 0) & (wide_target < rows.classes)
        tl.device_assert(counts | (wide_target == rows.ignored), "target out of bounds")
        target = tl.where(counts, wide_target, 0).to(tl.int32)
        target_logit = _transformed(tl.load(start + target), transform)[0]

        total = tl.zeros((LANES, 1), dtype)
        lane_max, earlier_max, sums = total - math.inf, total - math.inf, (total, total, total)
        for first in range(0, rows.width, LANES * VECTOR):
            column = first + tile
            logits = _transformed(tl.load(start + column, column < rows.width, other=0), transform)[0]
            total += tl.sum(tl.where(column < rows.classes, logits, 0), 1, keep_dims=True)
            earlier = tl.max(tl.where(column < target, logits, -math.inf), 1, keep_dims=True)
            logits = tl.where((column < rows.classes) & (column != target), logits, -math.inf)
            new_max = tl.maximum(lane_max, tl.max(logits, 1, keep_dims=True))
            margin = _margin(logits, new_max)
            e, old = tm.exp(margin, FAST), _rebased(sums, lane_max, new_max, FAST)
            terms = e, e * margin, e * e
            sums = [old[i] + tl.sum(terms[i], 1, keep_dims=True) for i in (0, 1, 2)]  # type: ignore[assignment]
            lane_max, earlier_max = new_max, tl.maximum(earlier_max, earlier)

        row_max = tl.maximum(tl.max(lane_max), target_logit)
        others, sum_margins, sum_squares = [tl.sum(x) for x in _rebased(sums, lane_max, row_max, FAST)]
        own_margin = _margin(target_logit, row_max)
        own = libdevice.exp(own_margin)
        sum_exp, sum_squares = others + own, sum_squares + own * own
        log_sum, mean_margin = libdevice.log(sum_exp), tm.divide(sum_margins + own * own_margin, sum_exp)
        results = (
            (target_logit - row_max) - tl.where(own == 1, libdevice.log1p(others), log_sum),
            log_sum - mean_margin,
            tl.sum(total) / rows.classes,
            libdevice.log(sum_squares) - 2 * log_sum,
            (target_logit == row_max) & (tl.max(earlier_max) < row_max),  # of equal logits, argmax takes the first
        )
        for i in tl.static_range(len(results)):
            tl.store(summary[i] + row, tl.where(counts, results[i], 0).to(summary[i].dtype.element_ty))

        if incoming.log_prob is not None or incoming.entropy is not None:
            tl.debug_barrier()  # every thread has read the target's logit before one overwrites it
            # With p = exp(margin) / sum_exp, the entropy's slope is -p * (margin - mean_margin).
            by_target = 0.0 if incoming.log_prob is None else tl.load(incoming.log_prob + row, counts, other=0)
            by_entropy = 0.0 if incoming.entropy is None else tl.load(incoming.entropy + row, counts, other=0)
            steps, norm = tl.cdiv(rows.width, LANES * VECTOR), tm.reciprocal(sum_exp)
            for back in range(steps):  # backwards, since the end of the row is most likely still cached
                column = (steps - 1 - back) * (LANES * VECTOR) + tile
                logits, slope = _transformed(tl.load(start + column, column < rows.width, other=0), transform)
                margin = _margin(logits, row_max)
                e = tm.exp(margin, FAST)
                grad = tl.where(column == target, others, -e) * by_target
                if incoming.entropy is not None:
                    grad -= e * (margin - mean_margin) * by_entropy
                grad *= slope * norm
                grad = tl.where(counts & (column < rows.classes), grad, 0)
                tl.store(start + column, cast(grad, start.dtype.element_ty), column < rows.width)


def launch(
    p: Planner,
    summary: Summary,
    logits: Spec,
    classes: int,
    targets: Spec,
    ignored: int,
    transform: Transform,
    incoming: SummaryGrads,
) -> None:
    """The rows of `logits` are contiguous, as is each of `incoming`. Given either, the logits become a gradient."""
    count, compute, vector = logits.shape[0], summary.log_prob.dtype, ALIGNMENT // logits.dtype.itemsize
    extent: Any = logits.strides[0], logits.shape[1]
    stride, width = [Multiple(x, vector) for x in extent] if are_multiples(vector, *extent) else extent
    targets = targets._replace(aligned=False)
    rows = LogitRows(logits, stride, width, classes, count, targets, targets.strides[0], Scalar(ignored, torch.int64))
    numbers = Transform(*[Scalar(x, compute) if isinstance(x, Number) else None for x in transform])
    p.launch(
        tilewright_log_probs,
        capped_grid(p, count),
        rows,
        numbers,
        summary,
        incoming,
        LANES=_LANES,
        VECTOR=vector,
        FAST=logits.dtype in HALVES,
        num_warps=_WARPS,
        options=_OPTIONS,
    )
