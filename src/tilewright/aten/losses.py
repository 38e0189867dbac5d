"""nll_loss and mse_loss, and their backwards."""

from __future__ import annotations

from typing import Any

import torch
import triton
import triton.language as tl

from tilewright.aten.fills import fill
from tilewright.aten.sums import mean_factor, scaled
from tilewright.core import Decline, Planner, Scalar, Spec, cdiv, op
from tilewright.core.dtypes import FLOATS, compute_dtype
from tilewright.kernels import reduction
from tilewright.kernels.lang import math as tm
from tilewright.kernels.lang import states
from tilewright.kernels.lang.casts import cast, widen
from tilewright.kernels.lang.dependent_launch import wait_for_predecessor
from tilewright.kernels.pointwise import Promote, Value, formula
from tilewright.kernels.pointwise.formula import require_dtypes
from tilewright.kernels.reduction import Reduction

aten = torch.ops.aten

_NONE, _MEAN, _SUM = range(3)
_BLOCK = tl.constexpr(128)


@triton.jit
def _look_up(table: tl.tuple) -> tl.tuple:
    """This program's rows, their target's place in the table and its weight, and which are not ignored."""
    x, x_strides, targets, target_stride, weights, weight_stride, rows, classes, ignored = table
    row = tl.program_id(0).to(tl.int64) * _BLOCK + tl.arange(0, _BLOCK)
    target = tl.load(targets + row * target_stride, row < rows).to(tl.int64)
    wanted = (row < rows) & (target != ignored)
    counted = wanted & (target >= 0) & (target < classes)
    tl.device_assert(counted == wanted, "target out of bounds")
    if weights.dtype.is_ptr():
        weights = widen(tl.load(weights + target * weight_stride, counted))
    return row, row < rows, x + row * x_strides[0] + target * x_strides[1], tl.where(counted, weights, 0), counted


@triton.jit(debug=True)
def tilewright_nll_loss(losses: tl.tensor, weights: tl.tensor, table: tl.tuple, PDL: tl.constexpr) -> None:
    wait_for_predecessor(PDL)
    row, in_rows, place, weight, counted = _look_up(table)
    loss = tl.where(counted, tm.negate(weight) * widen(tl.load(place, counted)), 0)
    tl.store(losses + row, cast(loss, losses.dtype.element_ty), in_rows)
    if weights is not None:
        tl.store(weights + row, weight, in_rows)


@triton.jit(debug=True)
def tilewright_nll_loss_backward(
    grads: tl.tensor, grad_stride: tl.tensor, total: tl.tensor, table: tl.tuple, PDL: tl.constexpr
) -> None:
    wait_for_predecessor(PDL)
    row, _, place, weight, counted = _look_up(table)
    grad = widen(tl.load(grads + row * grad_stride, counted))
    if total is not None:
        grad = tm.divide(grad, widen(tl.load(total)))
    tl.store(place, cast(weight * tm.negate(grad), place.dtype.element_ty), counted)


@triton.jit
def loss_and_weight(state: tl.tuple, params: tl.tuple) -> tl.tuple:
    return tm.divide(state[0], state[1]) if params[0] else state[0], state[1]


def _table(p: Planner, x: Spec, target: Spec, weight: Spec | None, ignored: int) -> tuple[tuple[int], Any]:
    """The grid, and `_look_up`'s argument."""
    require_dtypes([x], FLOATS)
    if len(x.shape) not in (1, 2) or target.shape != x.shape[:-1] or target.dtype is not torch.int64 or x.numel == 0:
        raise Decline("the input is empty, or the targets are not one int64 for each row")
    if weight and (weight.shape != x.shape[-1:] or weight.dtype is not x.dtype):
        raise Decline("the weights are not one for each class, in the input's dtype")
    weights = (weight, weight.strides[0]) if weight else (Scalar(1, compute_dtype(x.dtype)), 0)
    return (cdiv(target.numel, _BLOCK.value),), (
        x,
        (0, *x.strides)[-2:],
        target,
        (*target.strides, 0)[0],
        *weights,
        target.numel,
        x.shape[-1],
        ignored,
    )


@op(aten.nll_loss_forward.default, accumulates=True)
def nll_loss(p: Planner, x: Spec, target: Spec, weight: Spec | None, mode: int, ignored: int) -> tuple[Spec, Spec]:
    grid, table = _table(p, x, target, weight, ignored)
    total, compute = p.empty((), x.dtype), compute_dtype(x.dtype)
    if mode == _NONE and target.shape:
        losses = p.empty(target.shape, x.dtype)
        p.launch(tilewright_nll_loss, grid, losses, tl.constexpr(None), table)
        return losses, fill(p, total, 0)
    terms, loss = [p.empty((target.numel,), compute) for _ in range(2)], p.empty((), x.dtype)
    p.launch(tilewright_nll_loss, grid, *terms, table)
    kind, start = Reduction(states.add_pairs, finish=loss_and_weight), (Scalar(0, compute),) * 2
    reduction.launch(p, kind, [loss, total], terms, [0], (compute,) * 2, start, (tl.constexpr(mode == _MEAN),))
    return loss, total


@op(aten.nll_loss_backward.default)
def nll_loss_backward(
    p: Planner, grad: Spec, x: Spec, target: Spec, weight: Spec | None, mode: int, ignored: int, total: Spec
) -> Spec:
    if grad.shape != (target.shape if mode == _NONE else ()) or total.shape or not grad.dtype is total.dtype is x.dtype:
        raise Decline("the gradient or the total weight does not match the loss")
    result = fill(p, p.empty(x.shape, x.dtype), 0)
    grid, table = _table(p, result, target, weight, ignored)
    divisor = total if mode == _MEAN else tl.constexpr(None)
    p.launch(tilewright_nll_loss_backward, grid, grad, (*grad.strides, 0)[0], divisor, table)
    return result


@formula(FLOATS)
def squared_error(x: Value, target: Value) -> Value:
    return (x - target) * (x - target)


@triton.jit
def squared_errors(values: tl.tuple, position: tl.tensor, params: tl.tuple) -> tl.tuple:
    return ((values[0] - values[1]) * (values[0] - values[1]),)


@op(aten.mse_loss.default, accumulates=True)
def mse_loss(p: Planner, x: Spec, target: Spec, mode: int) -> Spec:
    if mode == _NONE:
        return squared_error(p, x, target)
    require_dtypes([x, target], FLOATS)
    if x.shape != target.shape or mode not in (_MEAN, _SUM):
        raise Decline("the target broadcasts, or the reduction is unknown")
    dtype = torch.promote_types(x.dtype, target.dtype)
    loss, compute = p.empty((), dtype), compute_dtype(dtype)
    kind, factor = Reduction(states.add, squared_errors, scaled), mean_factor(x.numel if mode == _MEAN else 1, compute)
    reduction.launch(
        p, kind, [loss], [x, target], range(len(x.shape)), (dtype, dtype), (Scalar(0, compute),), (factor,)
    )
    return loss


@formula(FLOATS, Promote.NONE)
def error_gradient(x: Value, target: Value, grad: Value, scale: Value) -> Value:
    return scale * (x - target) * grad


@op(aten.mse_loss_backward.default)
def mse_loss_backward(p: Planner, grad: Spec, x: Spec, target: Spec, mode: int) -> Spec:
    if x.shape != target.shape or grad.shape not in (x.shape, ()) or x.numel == 0:
        raise Decline("the input is empty, or is broadcast")
    return error_gradient(p, x, target, grad, 2 / x.numel if mode == _MEAN else 2.0, out=p.empty(x.shape, x.dtype))
