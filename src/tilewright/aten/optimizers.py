"""The steps of the fused optimizers, and GradScaler's operators, on the foreach template.

A step's formula takes one parameter's tensors, and then the arguments that all parameters share. It returns the new
parameter and states and, if there is a `grad_scale`, the unscaled gradient.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice

from tilewright.core import Decline, Number, Planner, Scalar, Spec, op
from tilewright.core.dtypes import FLOATS, compute_dtype
from tilewright.core.layout import has_strides, is_dense
from tilewright.kernels import batches
from tilewright.kernels.lang import math as tm
from tilewright.kernels.pointwise import tiling
from tilewright.kernels.pointwise.formula import require_dtypes

aten = torch.ops.aten
optimizer_op = partial(op, host_scalars=["lr"], counts_writes=False)

Tensors = Sequence[Spec]


@triton.jit
def _value(x: tl.tensor) -> tl.tensor:
    """Of a number, or of a tensor with one element."""
    return tl.load(x) if x.dtype.is_ptr() else x


@triton.jit
def _unscaled(grad: tl.tensor, scaler: tl.tuple) -> tl.tensor:
    """`scaler` is (grad_scale, found_inf). Each is a pointer, or a number if it was not given."""
    if scaler[0].dtype.is_ptr():
        grad = tm.divide(grad, tl.load(scaler[0]).to(grad.dtype))
    return grad


@triton.jit
def _results(new: tl.tuple, old: tl.tuple, grad: tl.tensor, scaler: tl.tuple) -> tl.tuple:
    """A step that has found an infinity changes nothing."""
    grad_scale, found_inf = scaler
    if grad_scale.dtype.is_ptr():
        new, old = new + (_unscaled(grad, scaler),), old + (grad,)
    if found_inf.dtype.is_ptr():
        skips, kept = tl.load(found_inf) == 1, ()  # type: tl.tensor, tl.tuple
        for i in tl.static_range(len(new)):
            kept = kept + (tl.where(skips, old[i], new[i]),)
        new = kept
    return new[0] if len(new) == 1 else new


@triton.jit
def _direction(grad: tl.tensor, scaler: tl.tuple, MAXIMIZE: tl.constexpr) -> tl.tensor:
    return tm.negate(_unscaled(grad, scaler)) if MAXIMIZE else _unscaled(grad, scaler)


@triton.jit
def _plus_decay(x: tl.tensor, param: tl.tensor, decay: tl.tensor) -> tl.tensor:
    """With no decay an infinite weight stays infinite, so the decay is selected and not multiplied by zero."""
    return tl.where(decay != 0, x + param * decay, x)


@triton.jit
def adam(
    param: tl.tensor,
    grad: tl.tensor,
    exp_avg: tl.tensor,
    exp_avg_sq: tl.tensor,
    max_exp_avg_sq: tl.tensor,
    step: tl.tensor,
    numbers: tl.tuple,
    scaler: tl.tuple,
    DECOUPLED: tl.constexpr,
    AMSGRAD: tl.constexpr,
    MAXIMIZE: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tl.tuple:
    lr, weight_decay, eps, beta1, beta2 = numbers
    lr, direction, decayed = _value(lr).to(param.dtype), _direction(grad, scaler, MAXIMIZE), param
    if DECOUPLED:
        decayed = _plus_decay(param, param, -lr * weight_decay)
    else:
        direction = _plus_decay(direction, param, weight_decay)
    mean, square = _moving_average(exp_avg, direction, beta1), _moving_average(exp_avg_sq, direction * direction, beta2)
    new, old = (mean, square), (param, exp_avg, exp_avg_sq)  # type: tl.tuple, tl.tuple
    if AMSGRAD:
        square = tl.where(max_exp_avg_sq < square, square, max_exp_avg_sq)  # a NaN gradient leaves the maximum
        new, old = new + (square,), old + (max_exp_avg_sq,)
    denominator = tm.sqrt(square) * tm.reciprocal(tm.sqrt(_bias_correction(beta2, step))) + eps
    step_size = tm.divide(lr, _bias_correction(beta1, step))
    return _results((decayed - tm.divide_for(step_size * mean, denominator, DTYPE),) + new, old, grad, scaler)


@triton.jit
def _moving_average(average: tl.tensor, x: tl.tensor, beta: tl.tensor) -> tl.tensor:
    return beta.to(x.dtype) * average + (1 - beta).to(x.dtype) * x


@triton.jit
def _bias_correction(beta: tl.tensor, step: tl.tensor) -> tl.tensor:
    return -libdevice.expm1(step * libdevice.log1p((beta - 1).to(step.dtype)))


@triton.jit
def sgd(
    param: tl.tensor,
    grad: tl.tensor,
    buffer: tl.tensor,
    numbers: tl.tuple,
    scaler: tl.tuple,
    MOMENTUM: tl.constexpr,
    NESTEROV: tl.constexpr,
    MAXIMIZE: tl.constexpr,
) -> tl.tuple:
    lr, weight_decay, momentum, dampening, is_first_step = numbers
    direction = _plus_decay(_direction(grad, scaler, MAXIMIZE), param, weight_decay)
    new, old = (), (param,)  # type: tl.tuple, tl.tuple
    if MOMENTUM:
        velocity = tl.where(is_first_step, direction, momentum * buffer + (1 - dampening).to(param.dtype) * direction)
        direction = direction + momentum * velocity if NESTEROV else velocity
        new, old = (velocity,), (param, buffer)
    return _results((param - _value(lr).to(param.dtype) * direction,) + new, old, grad, scaler)


@triton.jit
def adagrad(
    param: tl.tensor,
    grad: tl.tensor,
    state_sum: tl.tensor,
    step: tl.tensor,
    numbers: tl.tuple,
    scaler: tl.tuple,
    MAXIMIZE: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tl.tuple:
    lr, lr_decay, weight_decay, eps = numbers
    direction = _plus_decay(_direction(grad, scaler, MAXIMIZE), param, weight_decay)
    total = state_sum + direction * direction
    step_size = tm.divide(_value(lr).to(param.dtype), 1 + (step - 1) * lr_decay)
    updated = param - tm.divide_for(step_size * direction, tm.sqrt(total) + eps, DTYPE)
    return _results((updated, total), (param, state_sum), grad, scaler)


def _plan_step(
    p: Planner,
    formula: Any,
    lists: Sequence[Tensors | None],
    steps: Tensors | None,
    numbers: tuple[Spec | Scalar, ...],
    scaler: Sequence[Spec | None],
    constants: Sequence[Any],
) -> None:
    """`lists` are the parameters, the gradients and the states, with None for a state that is not in use."""
    given = [each for each in lists if each is not None]
    if any([len(each) != len(given[0]) for each in (*given, given[0] if steps is None else steps)]):
        raise Decline("the lists differ in length")
    if any([x.shape or x.dtype is not torch.float32 for x in steps or ()]):
        raise Decline("a step count is not a 0-d float32 tensor")
    dtype = given[0][0].dtype
    compute = compute_dtype(dtype)
    unused = Scalar(0, compute)
    statics = (numbers, tuple([_one_float(x) if x else unused for x in scaler]), *map(tl.constexpr, constants))
    for i, tensors in enumerate(zip(*given)):
        param, grad, *states = tensors
        if not (is_dense(param) and all([x.dtype is dtype and _has_layout_of(x, param) for x in tensors])):
            raise Decline("a parameter's gradient and state are not dense and like it")
        outputs = [param, *states, *[grad] * bool(scaler[0])]
        inputs: list[Spec | Scalar] = [unused if each is None else each[i] for each in lists]
        inputs += [steps[i]] if steps else []
        tiling.launch(p, formula, outputs, inputs, (compute,) * (len(outputs) + len(inputs)), statics)
    batches.merge_pointwise(p, p.withdraw_launches())


def _has_layout_of(x: Spec, other: Spec) -> bool:
    """A dimension of size 1 may have any stride, as in a 1x1 convolution's weight with its channels last."""
    return x.shape == other.shape and has_strides(x, other.strides)


def _one_float(x: Spec) -> Spec:
    if x.numel != 1 or x.dtype is not torch.float32:
        raise Decline("a learning rate, scale or flag is not one float32")
    return x._replace(shape=(), strides=())


def _numbers(params: Tensors, *values: Spec | Number) -> tuple[Spec | Scalar, ...]:
    """In the dtype that the step computes in. Only a learning rate can be a tensor."""
    if not params:
        raise Decline("there are no parameters")
    require_dtypes(params[:1], FLOATS)
    return tuple([_one_float(x) if isinstance(x, Spec) else Scalar(x, compute_dtype(params[0].dtype)) for x in values])


def _precise(p: Planner, *values: Number) -> tuple[Scalar, ...]:
    """In float64 if the target has it. In float32, a beta that is close to 1 leaves few bits of `1 - beta`."""
    dtype = torch.float32 if torch.float64 in p.target.missing_dtypes else torch.float64
    return tuple([Scalar(x, dtype) for x in values])


def _fused_adam(
    decoupled: bool,
    p: Planner,
    params: Tensors,
    grads: Tensors,
    exp_avgs: Tensors,
    exp_avg_sqs: Tensors,
    max_exp_avg_sqs: Tensors,
    steps: Tensors,
    lr: Spec | Number,
    beta1: Number,
    beta2: Number,
    weight_decay: Number,
    eps: Number,
    amsgrad: bool,
    maximize: bool,
    *scaler: Spec | None,
) -> None:
    if max_exp_avg_sqs and not amsgrad:
        raise Decline("it has maxima but no amsgrad")
    numbers = _numbers(params, lr, weight_decay, eps) + _precise(p, beta1, beta2)
    lists = params, grads, exp_avgs, exp_avg_sqs, max_exp_avg_sqs if amsgrad else None
    _plan_step(p, adam, lists, steps, numbers, scaler, (decoupled, amsgrad, maximize, params[0].dtype))


optimizer_op(aten._fused_adam_.default, aten._fused_adam_.tensor_lr)(partial(_fused_adam, False))
optimizer_op(aten._fused_adamw_.default, aten._fused_adamw_.tensor_lr)(partial(_fused_adam, True))


@optimizer_op(aten._fused_sgd_.default, aten._fused_sgd_.tensor_lr)
def fused_sgd(
    p: Planner,
    params: Tensors,
    grads: Tensors,
    buffers: Tensors,
    weight_decay: Number,
    momentum: Number,
    lr: Spec | Number,
    dampening: Number,
    nesterov: bool,
    maximize: bool,
    is_first_step: bool,
    *scaler: Spec | None,
) -> None:
    if not buffers and is_first_step:
        raise Decline("it is a first step with no momentum, of which PyTorch warns")
    p.require(momentum, *((sys.float_info.min, math.inf) if buffers else (0, 0)))
    numbers = *_numbers(params, lr, weight_decay, momentum), *_precise(p, dampening), Scalar(is_first_step, torch.bool)
    _plan_step(p, sgd, (params, grads, buffers or None), None, numbers, scaler, (bool(buffers), nesterov, maximize))


@optimizer_op(aten._fused_adagrad_.default, aten._fused_adagrad_.tensor_lr)
def fused_adagrad(
    p: Planner,
    params: Tensors,
    grads: Tensors,
    state_sums: Tensors,
    steps: Tensors,
    lr: Spec | Number,
    lr_decay: Number,
    weight_decay: Number,
    eps: Number,
    maximize: bool,
    *scaler: Spec | None,
) -> None:
    numbers = _numbers(params, lr, lr_decay, weight_decay, eps)
    _plan_step(p, adagrad, (params, grads, state_sums), steps, numbers, scaler, (maximize, params[0].dtype))


@op(aten._amp_foreach_non_finite_check_and_unscale_.default, counts_writes=False)
def unscale(p: Planner, grads: Tensors, found_inf: Spec, inv_scale: Spec) -> None:
    batches.require_dense(grads)
    require_dtypes(grads[:1], FLOATS - {torch.bfloat16})  # which PyTorch refuses on a GPU
    batches.unscale_each(p, grads, _one_float(found_inf), _one_float(inv_scale))


@triton.jit
def next_scale(
    scale: tl.tensor,
    streak: tl.tensor,
    found_inf: tl.tensor,
    growth: tl.tensor,
    backoff: tl.tensor,
    interval: tl.tensor,
) -> tl.tuple:
    """`streak` counts the steps since the last infinity or growth. The scale never grows to infinity."""
    grown, is_due = (scale * growth).to(scale.dtype), streak + 1 == interval
    kept = tl.where(is_due & (tl.abs(grown) < float("inf")), grown, scale)
    backs_off = found_inf != 0
    return tl.where(backs_off, (scale * backoff).to(scale.dtype), kept), tl.where(backs_off | is_due, 0, streak + 1)


@op(aten._amp_update_scale_.default)
def update_scale(
    p: Planner, scale: Spec, streak: Spec, found_inf: Spec, growth: Number, backoff: Number, interval: int
) -> Spec:
    if streak.numel != 1 or streak.dtype is not torch.int32 or not 0 <= interval < 2**31:
        raise Decline("the growth tracker or its interval is not one int32")
    state = [_one_float(scale), streak._replace(shape=(), strides=())]
    numbers = (*_precise(p, growth, backoff), Scalar(interval, torch.int32))
    inputs: list[Spec | Scalar] = [*state, _one_float(found_inf), *numbers]
    tiling.launch(p, next_scale, state, inputs, (scale.dtype, streak.dtype, *[x.dtype for x in inputs]))
    return scale
