"""nll_loss of rows and of images, and their backwards."""

from __future__ import annotations

from collections.abc import Sequence

import torch
import triton
import triton.language as tl

from tilewright.aten.fills import fill
from tilewright.core import Decline, Planner, Scalar, Spec, op
from tilewright.core.dtypes import FLOATS, compute_dtype
from tilewright.core.layout import is_contiguous, like_strides
from tilewright.kernels import pixel_loss, reduction
from tilewright.kernels.lang import math as tm
from tilewright.kernels.lang import states
from tilewright.kernels.nll_loss import Labelled, grid_for, tilewright_nll_loss, tilewright_nll_loss_backward
from tilewright.kernels.pointwise.formula import require_dtypes
from tilewright.kernels.reduction import Reduction

aten = torch.ops.aten

NONE, MEAN, SUM = range(3)  # the values of ATen's `reduction` argument


@triton.jit
def loss_and_weight(state: tl.tuple, params: tl.tuple) -> tl.tuple:
    AVERAGES: tl.constexpr = params[0]
    loss, total_weight = state
    return tm.divide(loss, total_weight) if AVERAGES else loss, total_weight


def _labelled(x: Spec, target: Spec, weight: Spec | None, ignored: int) -> Labelled:
    require_dtypes([x], FLOATS)
    if len(x.shape) not in (1, 2) or target.shape != x.shape[:-1] or target.dtype is not torch.int64 or x.numel == 0:
        raise Decline("the input is empty, or the targets are not one int64 for each row")
    _require_class_weights(weight, x.shape[-1], x.dtype)
    weights, weight_stride = (weight, weight.strides[0]) if weight else (Scalar(1, compute_dtype(x.dtype)), 0)
    x_strides, target_stride = (0, *x.strides)[-2:], _row_stride(target)
    return Labelled(x, x_strides, target, target_stride, weights, weight_stride, target.numel, x.shape[-1], ignored)


def _require_class_weights(weight: Spec | None, classes: int, dtype: torch.dtype) -> None:
    if weight and (weight.shape != (classes,) or weight.dtype is not dtype):
        raise Decline("the weights are not one for each class, in the input's dtype")


def _require_gradient(grad: Spec, x: Spec, target: Spec, mode: int, total: Spec) -> None:
    if grad.shape != (target.shape if mode == NONE else ()) or total.shape or not grad.dtype is total.dtype is x.dtype:
        raise Decline("the gradient or the total weight does not match the loss")


def _sum_terms(p: Planner, terms: Sequence[Spec], mode: int, dtype: torch.dtype) -> tuple[Spec, Spec]:
    """Returns the loss and the total weight, from vectors of weighted losses and of weights."""
    loss, total, compute = p.empty((), dtype), p.empty((), dtype), compute_dtype(dtype)
    kind, start = Reduction(states.add_pairs, finish=loss_and_weight), (Scalar(0, compute),) * 2
    reduction.launch(p, kind, [loss, total], terms, [0], (compute,) * 2, start, (tl.constexpr(mode == MEAN),))
    return loss, total


def _row_stride(x: Spec) -> int:
    return x.strides[0] if x.shape else 0


@op(aten.nll_loss_forward.default, accumulates=True)
def nll_loss(p: Planner, x: Spec, target: Spec, weight: Spec | None, mode: int, ignored: int) -> tuple[Spec, Spec]:
    data, grid = _labelled(x, target, weight, ignored), grid_for(p, target.numel)
    if mode == NONE and target.shape:
        losses = p.empty(target.shape, x.dtype)
        p.launch(tilewright_nll_loss, grid, losses, tl.constexpr(None), data)
        return losses, fill(p, p.empty((), x.dtype), 0)
    terms = [p.empty((target.numel,), compute_dtype(x.dtype)) for _ in range(2)]
    p.launch(tilewright_nll_loss, grid, *terms, data)
    return _sum_terms(p, terms, mode, x.dtype)


@op(aten.nll_loss_backward.default)
def nll_loss_backward(
    p: Planner, grad: Spec, x: Spec, target: Spec, weight: Spec | None, mode: int, ignored: int, total: Spec
) -> Spec:
    _require_gradient(grad, x, target, mode, total)
    result = fill(p, p.empty(x.shape, x.dtype), 0)
    data, grid = _labelled(result, target, weight, ignored), grid_for(p, target.numel)
    divisor = total if mode == MEAN else tl.constexpr(None)
    p.launch(tilewright_nll_loss_backward, grid, grad, _row_stride(grad), divisor, data)
    return result


def _pixel_labels(p: Planner, x: Spec, target: Spec, weight: Spec | None, ignored: int) -> pixel_loss.Labels:
    require_dtypes([x], FLOATS)
    if len(x.shape) != 4 or target.shape != x.shape[:1] + x.shape[2:] or target.dtype is not torch.int64 or not x.numel:
        raise Decline("the input is empty, or the targets are not one int64 for each pixel")
    _require_class_weights(weight, x.shape[1], x.dtype)
    return pixel_loss.labels_for(p, x, target, weight, ignored)


@op(aten.nll_loss2d_forward.default, accumulates=True)
def nll_loss2d(p: Planner, x: Spec, target: Spec, weight: Spec | None, mode: int, ignored: int) -> tuple[Spec, Spec]:
    labels = _pixel_labels(p, x, target, weight, ignored)
    if mode == NONE:
        losses = p.empty(target.shape, x.dtype)
        pixel_loss.launch_forward(p, (losses,), x, labels)
        return losses, fill(p, p.empty((), x.dtype), 0)
    terms = tuple([p.empty((pixel_loss.tile_count(labels),), compute_dtype(x.dtype)) for _ in range(2)])
    pixel_loss.launch_forward(p, terms, x, labels)
    return _sum_terms(p, terms, mode, x.dtype)


@op(aten.nll_loss2d_backward.default)
def nll_loss2d_backward(
    p: Planner, grad: Spec, x: Spec, target: Spec, weight: Spec | None, mode: int, ignored: int, total: Spec
) -> Spec:
    _require_gradient(grad, x, target, mode, total)
    result = p.empty(x.shape, x.dtype, like_strides(x))
    if not is_contiguous(result):
        raise Decline("the input's dimensions are not in contiguous order")
    labels = _pixel_labels(p, x, target, weight, ignored)
    pixel_loss.launch_backward(p, result, grad, total if mode == MEAN else None, labels)
    return result
