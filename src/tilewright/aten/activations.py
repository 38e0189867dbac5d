"""Smooth activations and their backwards."""

from __future__ import annotations

import math
from typing import Any

import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice

from tilewright.core import Decline, Number, Planner, Spec, dtypes, op
from tilewright.core.dtypes import FLOATS
from tilewright.core.layout import contiguous_strides, like_strides
from tilewright.kernels.lang import math as tm
from tilewright.kernels.lang.casts import round_to
from tilewright.kernels.pointwise import Destination, Param, Promote, Value, forms, formula, pointwise
from tilewright.kernels.pointwise.formula import require_dtypes

aten = torch.ops.aten

_INV_SQRT_2PI = tl.constexpr(1 / math.sqrt(2 * math.pi))
_TANH_SCALE = tl.constexpr(math.sqrt(2 / math.pi))
_TANH_CUBIC = tl.constexpr(0.044715)


@pointwise(aten.sigmoid, FLOATS, Promote.FLOAT)
def sigmoid(x: Value, DTYPE: tl.constexpr) -> Value:
    return tm.sigmoid(x, DTYPE)


@formula(FLOATS)
def sigmoid_gradient(grad: Value, y: Value, ROUND_TO: tl.constexpr) -> Value:
    return round_to(grad * round_to(1 - y, ROUND_TO), ROUND_TO) * y


@formula(FLOATS)
def tanh_gradient(grad: Value, y: Value, ROUND_TO: tl.constexpr) -> Value:
    return grad * round_to(1 - round_to(y * y, ROUND_TO), ROUND_TO)


@forms(aten.sigmoid_backward)
def sigmoid_backward(p: Planner, grad: Spec, y: Spec, out: Destination = None) -> Spec:
    return sigmoid_gradient(p, grad, y, _intermediate_dtype(p, grad, y), out=out)


@forms(aten.tanh_backward)
def tanh_backward(p: Planner, grad: Spec, y: Spec, out: Destination = None) -> Spec:
    return tanh_gradient(p, grad, y, _intermediate_dtype(p, grad, y), out=out)


def _intermediate_dtype(p: Planner, grad: Spec, y: Spec) -> torch.dtype:
    """PyTorch's GPU kernels for these two backwards round every intermediate value to the tensors' dtype."""
    require_dtypes([grad, y], dtypes.ALL)
    dtype = dtypes.promote([grad, y], p.policy.default_dtype)
    return dtypes.compute_dtype(dtype) if p.target.device_type == "cpu" else dtype


@pointwise(aten.silu, FLOATS, Promote.NONE)
def silu(x: Value, DTYPE: tl.constexpr) -> Value:
    return tm.divide_for(x, 1 + tm.exp(tm.negate(x), DTYPE.primitive_bitwidth == 16), DTYPE)


@pointwise(aten.silu_backward, FLOATS, Promote.NONE)
def silu_backward(grad: Value, x: Value, DTYPE: tl.constexpr) -> Value:
    gate = tm.sigmoid(x, DTYPE)
    return grad * gate * (1 + x * (1 - gate))


@formula(FLOATS, Promote.NONE)
def gelu(x: Value, TANH: tl.constexpr, DTYPE: tl.constexpr) -> Value:
    return x * (0.5 + 0.5 * _gelu_tanh(x) if TANH else tm.normal_cdf(x, DTYPE.primitive_bitwidth == 16))


@formula(FLOATS, Promote.NONE)
def gelu_backward(grad: Value, x: Value, TANH: tl.constexpr, DTYPE: tl.constexpr) -> Value:
    if TANH:
        tanh = _gelu_tanh(x)
        slope = 0.5 + 0.5 * tanh + 0.5 * x * (1 - tanh * tanh) * ((1 + x * x * (3 * _TANH_CUBIC)) * _TANH_SCALE)
    else:
        slope = tm.normal_cdf(x, DTYPE.primitive_bitwidth == 16) + x * (libdevice.exp(-0.5 * x * x) * _INV_SQRT_2PI)
    return grad * slope


@forms(aten.gelu, aten.gelu_backward)
def plan_gelu(p: Planner, *args: Any, out: Destination = None) -> Spec:
    *tensors, approximation = args
    if approximation not in ("none", "tanh"):
        raise Decline("the approximation is unknown")
    return (gelu if len(tensors) == 1 else gelu_backward)(p, *tensors, approximation == "tanh", out=out)


@triton.jit
def _gelu_tanh(x: Value) -> Value:
    return libdevice.tanh((x + x * x * x * _TANH_CUBIC) * _TANH_SCALE)


@pointwise(aten.elu, FLOATS, Promote.NONE)
def elu(x: Value, alpha: Param, scale: Param, input_scale: Param) -> Value:
    return tl.where(x > 0, x * scale, libdevice.expm1(x * input_scale) * (alpha * scale))


@formula(FLOATS, Promote.NONE)
def elu_gradient(
    grad: Value, x: Value, alpha: Param, scale: Param, input_scale: Param, FROM_RESULT: tl.constexpr
) -> Value:
    negative_slope = x + alpha * scale if FROM_RESULT else alpha * scale * libdevice.exp(x * input_scale)
    return tl.where(x <= 0, grad * input_scale * negative_slope, grad * scale)


@forms(aten.elu_backward)
def elu_backward(
    p: Planner,
    grad: Spec,
    alpha: Number,
    scale: Number,
    input_scale: Number,
    x_is_result: bool,
    x: Spec,
    out: Destination = None,
) -> Spec:
    if x_is_result:
        p.require(alpha, 0, math.inf)
    return elu_gradient(p, grad, x, alpha, scale, input_scale, x_is_result, out=out)


@pointwise(aten.softplus, FLOATS, Promote.NONE)
def softplus(x: Value, beta: Param, threshold: Param) -> Value:
    return tl.where(x * beta > threshold, x, libdevice.log1p(libdevice.exp(x * beta)) / beta)


@pointwise(aten.softplus_backward, FLOATS, Promote.NONE)
def softplus_backward(grad: Value, x: Value, beta: Param, threshold: Param) -> Value:
    z = libdevice.exp(x * beta)
    return tl.where(x * beta > threshold, grad, grad * z / (z + 1))


@pointwise(aten.mish, FLOATS, Promote.NONE)
def mish(x: Value) -> Value:
    return x * libdevice.tanh(libdevice.log1p(libdevice.exp(x)))


@pointwise(aten.mish_backward, FLOATS, Promote.NONE)
def mish_backward(grad: Value, x: Value, DTYPE: tl.constexpr) -> Value:
    gate = libdevice.tanh(libdevice.log1p(libdevice.exp(x)))
    return grad * (gate + x * tm.sigmoid(x, DTYPE) * (1 - gate * gate))


@formula(FLOATS, Promote.NONE)
def log_sigmoid(x: Value) -> Value:
    return tl.where(x < 0, x, 0) - libdevice.log1p(libdevice.exp(-tl.abs(x)))


@formula(FLOATS, Promote.NONE)
def log_sigmoid_buffer(x: Value) -> Value:
    return libdevice.exp(-tl.abs(x))


@op(aten.log_sigmoid_forward.default)
def log_sigmoid_forward(p: Planner, x: Spec) -> tuple[Spec, Spec]:
    if p.target.device_type != "cpu":  # only PyTorch's CPU backward reads the second result
        return log_sigmoid(p, x, strides=like_strides(x)), p.empty((0,), x.dtype)
    strides = contiguous_strides(x.shape)
    return log_sigmoid(p, x, strides=strides), log_sigmoid_buffer(p, x, strides=strides)


@formula(FLOATS, Promote.NONE)
def log_sigmoid_gradient(x: Value, grad: Value) -> Value:
    z = libdevice.exp(-tl.abs(x))
    return grad * (tl.where(x < 0, 1, z) / (1 + z))


@op(aten.log_sigmoid_backward.default)
def log_sigmoid_backward(p: Planner, grad: Spec, x: Spec, _buffer: Spec) -> Spec:
    if grad.shape != x.shape:
        raise Decline("the gradient's shape is not the input's")
    return log_sigmoid_gradient(p, x, grad, strides=like_strides(grad))


@formula(FLOATS, Promote.FLOAT)
def log_odds(x: Value, eps: Param) -> Value:
    """A negative `eps` means no clamping."""
    clamped = tl.where(eps < 0, x, tl.where(x < eps, eps, tl.where(x > 1 - eps, 1 - eps, x)))
    return libdevice.log(tm.divide(clamped, 1 - clamped))


@forms(aten.logit)
def logit(p: Planner, x: Spec, eps: Number | None, out: Destination = None) -> Spec:
    if eps:
        p.require(eps, -math.inf, 0.5)  # above 0.5 the bounds cross, and PyTorch's CPU and GPU kernels disagree
    return log_odds(p, x, eps or -1.0, out=out)


@formula(FLOATS, Promote.NONE)
def log_odds_gradient(grad: Value, x: Value, eps: Param) -> Value:
    low = tl.where(eps < 0, 0, eps)
    return tl.where((x < low) | (x > 1 - low), tl.where(eps < 0, math.nan, 0), tm.divide(grad, x * (1 - x)))


@forms(aten.logit_backward)
def logit_backward(p: Planner, grad: Spec, x: Spec, eps: Number | None, out: Destination = None) -> Spec:
    return log_odds_gradient(p, grad, x, eps or -1.0, out=out)


@formula(FLOATS, Promote.NONE)
def gated(x: Value, gate: Value, DTYPE: tl.constexpr) -> Value:
    return x * tm.sigmoid(gate, DTYPE)


@formula(FLOATS, Promote.NONE, returns=[None, None])
def gated_gradients(grad: Value, x: Value, gate: Value, DTYPE: tl.constexpr) -> tl.tuple:
    s = tm.sigmoid(gate, DTYPE)
    return grad * s, (1 - s) * s * grad * x


@op(aten.glu.default)
def glu(p: Planner, x: Spec, dim: int) -> Spec:
    return gated(p, *_halves(x, dim))


@op(aten.glu_backward.default)
def glu_backward(p: Planner, grad: Spec, x: Spec, dim: int) -> Spec:
    value, gate = _halves(x, dim)
    if grad.shape != value.shape:
        raise Decline("the gradient's shape is not the result's")
    result = p.empty(x.shape, x.dtype)
    gated_gradients(p, grad, value, gate, out=_halves(result, dim))
    return result


def _halves(x: Spec, dim: int) -> tuple[Spec, Spec]:
    if not -len(x.shape) <= dim < len(x.shape) or x.shape[dim] % 2:
        raise Decline("the dimension is out of range or of odd size")
    dim %= len(x.shape)
    half = x.shape[dim] // 2
    return x.narrow(dim, 0, half), x.narrow(dim, half, half)
