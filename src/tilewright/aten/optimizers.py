"""The step of `Adam(fused=True)` and `AdamW(fused=True)`, on the foreach template."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice

from tilewright.core import Decline, Number, Planner, Scalar, Spec, op
from tilewright.core.dtypes import HALVES
from tilewright.core.layout import is_dense
from tilewright.kernels import batches
from tilewright.kernels.lang import math as tm
from tilewright.kernels.pointwise import tiling

aten = torch.ops.aten


@triton.jit
def adam(
    param: tl.tensor,
    grad: tl.tensor,
    exp_avg: tl.tensor,
    exp_avg_sq: tl.tensor,
    step: tl.tensor,
    lr: tl.tensor,
    weight_decay: tl.tensor,
    eps: tl.tensor,
    beta1: tl.tensor,
    beta2: tl.tensor,
    DECOUPLED: tl.constexpr,
    MAXIMIZE: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tl.tuple:
    """With no decay an infinite weight stays infinite, so the decay is selected and not multiplied by zero."""
    grad = tm.negate(grad) if MAXIMIZE else grad
    if DECOUPLED:
        param = tl.where(weight_decay != 0, param - lr * weight_decay * param, param)
    else:
        grad = tl.where(weight_decay != 0, grad + param * weight_decay, grad)
    exp_avg, exp_avg_sq = _moving_average(exp_avg, grad, beta1), _moving_average(exp_avg_sq, grad * grad, beta2)
    denominator = tm.sqrt(exp_avg_sq) * tm.reciprocal(tm.sqrt(_bias_correction(beta2, step))) + eps
    step_size = tm.divide(lr, _bias_correction(beta1, step))
    return param - tm.divide_for(step_size * exp_avg, denominator, DTYPE), exp_avg, exp_avg_sq


@triton.jit
def _moving_average(average: tl.tensor, x: tl.tensor, beta: tl.tensor) -> tl.tensor:
    """`beta` is float64, since in float32 one that is close to 1 would leave few bits of `1 - beta`."""
    return beta.to(tl.float32) * average + (1 - beta).to(tl.float32) * x


@triton.jit
def _bias_correction(beta: tl.tensor, step: tl.tensor) -> tl.tensor:
    return -libdevice.expm1(step * libdevice.log1p((beta - 1).to(tl.float32)))


def _fused_adam(
    decoupled: bool,
    p: Planner,
    params: Sequence[Spec],
    grads: Sequence[Spec],
    exp_avgs: Sequence[Spec],
    exp_avg_sqs: Sequence[Spec],
    max_exp_avg_sqs: Sequence[Spec],
    steps: Sequence[Spec],
    lr: Number,
    beta1: Number,
    beta2: Number,
    weight_decay: Number,
    eps: Number,
    amsgrad: bool,
    maximize: bool,
    grad_scale: Spec | None,
    found_inf: Spec | None,
) -> None:
    if amsgrad or grad_scale or found_inf:
        raise Decline("it has amsgrad or a gradient scaler")
    if not params or any([len(each) != len(params) for each in (grads, exp_avgs, exp_avg_sqs, steps)]):
        raise Decline("the lists are empty or differ in length")
    if (dtype := params[0].dtype) not in HALVES and dtype is not torch.float32:
        raise Decline("the parameters are not floats of 16 or 32 bits")
    numbers = [
        *[Scalar(x, torch.float32) for x in (lr, weight_decay, eps)],
        *[Scalar(x, torch.float64) for x in (beta1, beta2)],
    ]
    dtypes = (torch.float32,) * 11 + (torch.float64,) * 2
    statics = tuple(map(tl.constexpr, (decoupled, maximize, dtype)))
    for *tensors, step in zip(params, grads, exp_avgs, exp_avg_sqs, steps):
        param, _, *moments = tensors
        is_alike = all([(x.dtype, x.shape, x.strides) == (dtype, param.shape, param.strides) for x in tensors])
        if not (is_alike and is_dense(param)) or step.shape or step.dtype is not torch.float32:
            raise Decline("a parameter's gradient and state are not dense and like it, with a float32 step")
        tiling.launch(p, adam, [param, *moments], [*tensors, step, *numbers], dtypes, statics)
    batches.merge_pointwise(p, p.withdraw_launches())


op(aten._fused_adam_.default, counts_writes=False)(partial(_fused_adam, False))
op(aten._fused_adamw_.default, counts_writes=False)(partial(_fused_adam, True))
