"""Piecewise linear and quadratic activations and their backwards."""

from __future__ import annotations

import math

import torch
import triton
import triton.language as tl

from tilewright.core import Decline, Number, Planner, Spec, op
from tilewright.core.dtypes import FLOATS, NUMERIC
from tilewright.core.layout import broadcast_shape, like_strides
from tilewright.kernels.lang import math as tm
from tilewright.kernels.pointwise import Destination, Fill, Param, Promote, Value, forms, formula, pointwise

aten = torch.ops.aten

# PyTorch's GPU kernels use 1/6 rounded to float32, even for float64 tensors.
_SIXTH = tl.constexpr(0.1666666716337204)


@pointwise(aten.relu, NUMERIC, Promote.NONE)
def relu(x: Value) -> Value:
    return tm.maximum(x, tl.full((), 0, x.dtype))


@pointwise(aten.threshold, NUMERIC, Promote.NONE)
def threshold(x: Value, limit: Fill, value: Fill) -> Value:
    return tl.where(x <= limit, value, x)


@formula(NUMERIC, Promote.NONE)
def threshold_gradient(x: Value, grad: Value, limit: Fill) -> Value:
    return tl.where(x <= limit, 0, grad)


@forms(aten.threshold_backward)
def threshold_backward(p: Planner, grad: Spec, x: Spec, limit: Number, out: Destination = None) -> Spec:
    return threshold_gradient(p, x, grad, limit, out=out)  # x comes first, so that it sets the result's layout


@formula(NUMERIC, Promote.NONE)
def clip(x: Value, low: Param, high: Param) -> Value:
    return tm.minimum(tm.maximum(x, low), high)


@forms(aten.hardtanh)
def hardtanh(p: Planner, x: Spec, low: Number, high: Number, out: Destination = None) -> Spec:
    return clip(p, x, low, high, out=out, strides=None if out else like_strides(x))


@pointwise(aten.hardtanh_backward, FLOATS, Promote.NONE)
def hardtanh_backward(grad: Value, x: Value, low: Param, high: Param) -> Value:
    return tl.where((x <= low) | (x >= high), 0, grad)


@pointwise(aten.leaky_relu, FLOATS, Promote.NONE)
def leaky_relu(x: Value, slope: Param) -> Value:
    return tl.where(x > 0, x, x * slope)


@formula(FLOATS, Promote.NONE)
def leaky_relu_gradient(x: Value, grad: Value, slope: Param) -> Value:
    return tl.where(x > 0, grad, grad * slope)


@forms(aten.leaky_relu_backward)
def leaky_relu_backward(
    p: Planner, grad: Spec, x: Spec, slope: Number, x_is_result: bool, out: Destination = None
) -> Spec:
    if x_is_result:
        p.require(slope, 0, math.inf)
    return leaky_relu_gradient(p, x, grad, slope, out=out)


@formula(FLOATS, Promote.NONE)
def prelu(x: Value, weight: Value) -> Value:
    return tl.where(x > 0, x, weight * x)


@op(aten._prelu_kernel.default)
def prelu_kernel(p: Planner, x: Spec, weight: Spec) -> Spec:
    if broadcast_shape([x, weight]) != x.shape:
        raise Decline("the weight is larger than the input")
    return prelu(p, x, weight, strides=like_strides(x))


@formula(FLOATS, Promote.NONE, returns=[None, None])
def prelu_gradients(x: Value, weight: Value, grad: Value) -> tl.tuple:
    return tl.where(x > 0, grad, weight * grad), tl.where(x > 0, 0, x * grad)


@op(aten._prelu_kernel_backward.default)
def prelu_backward(p: Planner, grad: Spec, x: Spec, weight: Spec) -> tuple[Spec, Spec]:
    return prelu_gradients(p, x, weight, grad)


@pointwise(aten.hardsigmoid, FLOATS, Promote.NONE)
def hardsigmoid(x: Value) -> Value:
    return _shifted_relu6(x) * _SIXTH


@pointwise(aten.hardsigmoid_backward, FLOATS, Promote.NONE)
def hardsigmoid_backward(grad: Value, x: Value) -> Value:
    return tl.where((x > -3) & (x < 3), grad * _SIXTH, 0)


@pointwise(aten.hardswish, FLOATS, Promote.NONE)
def hardswish(x: Value) -> Value:
    return x * _shifted_relu6(x) * _SIXTH


@pointwise(aten.hardswish_backward, FLOATS, Promote.NONE)
def hardswish_backward(grad: Value, x: Value) -> Value:
    return tl.where(x <= -3, 0, tl.where(x < 3, grad * (tm.divide(x, tl.full((), 3, x.dtype)) + 0.5), grad))


@triton.jit
def _shifted_relu6(x: Value) -> Value:
    return tl.where(x < -3, 0, tl.where(x > 3, 6, x + 3))


@pointwise(aten.hardshrink, FLOATS, Promote.NONE)
def hardshrink(x: Value, limit: Fill) -> Value:
    return tl.where(tl.abs(x) <= limit, 0, x)


@pointwise((aten.hardshrink_backward, aten.softshrink_backward), FLOATS, Promote.NONE)
def shrink_backward(grad: Value, x: Value, limit: Fill) -> Value:
    return tl.where(tl.abs(x) <= limit, 0, grad)


@formula(FLOATS, Promote.NONE)
def shrink_towards_zero(x: Value, amount: Fill) -> Value:
    return tl.where(x > amount, x - amount, tl.where(x < -amount, x + amount, x * 0))


@forms(aten.softshrink)
def softshrink(p: Planner, x: Spec, amount: Number, out: Destination = None) -> Spec:
    p.require(amount, 0, math.inf)
    return shrink_towards_zero(p, x, amount, out=out)
