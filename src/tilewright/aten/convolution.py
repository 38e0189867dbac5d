"""Convolution in one to three dimensions, its transpose, and their gradients."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any

import torch

from tilewright.aten.sums import SUM
from tilewright.core import Decline, Planner, Scalar, Spec, op
from tilewright.core.dtypes import FLOATS, compute_dtype
from tilewright.core.layout import dense_strides, suggests_channels_last
from tilewright.core.spec import Shape
from tilewright.kernels import reduction
from tilewright.kernels.convolution import depthwise, fast_mode, implicit_gemm, pointwise
from tilewright.kernels.convolution.geometry import Axis, Correlation
from tilewright.kernels.pointwise.copying import with_strides
from tilewright.kernels.pointwise.formula import require_dtypes

aten = torch.ops.aten
convolution_op = partial(op, accumulates=True, convolves=True)

_MOST_ELEMENTS = 2**30  # of a tensor, so that offsets keep to 32 bits
_LONGEST = 2**20  # of a stride, dilation or padding, so that positions outside the image do too
_LEAST_TF32_CHANNELS = 16  # of a group. With fewer, cuDNN often keeps to float32 even where TF32 is allowed


class _Convolution:
    """A checked call. A transposed one is the input's gradient of the plain one with the same weight."""

    def __init__(
        self,
        p: Planner,
        x: Spec,
        weight: Spec,
        stride: Shape,
        padding: Shape,
        dilation: Shape,
        transposed: bool,
        output_padding: Shape,
        groups: int,
        *,
        wants_input: bool = False,
    ) -> None:
        require_dtypes([x], FLOATS)
        rank = len(weight.shape) - 2
        if weight.dtype is not x.dtype or len(x.shape) != rank + 2 or not 1 <= rank <= 3:
            raise Decline("the input and the weight do not have one dtype, and one to three spatial dimensions")
        self._p, self._weight, self._transposed, self._groups = p, weight, transposed, groups
        *columns, extra = [_per_axis(values, rank) for values in (stride, dilation, padding, output_padding)]
        self._axes = tuple(map(Axis, *columns))
        in_range = [min(a.stride, a.dilation) > 0 and a.padding >= 0 and max(a) <= _LONGEST for a in self._axes]
        if groups < 1 or min(extra) < 0 or not all(in_range):
            raise Decline("a stride, dilation, padding or the groups are out of range")
        per_group = weight.shape[1] * groups
        inputs, outputs = (weight.shape[0], per_group) if transposed else (per_group, weight.shape[0])
        if weight.shape[0] % groups or x.shape[1] != inputs:
            raise Decline("the channels do not match the weight and the groups")
        self.shape = (x.shape[0], outputs, *map(self._size, self._axes, x.shape[2:], weight.shape[2:], extra))
        if min(*self.shape, *x.shape, *weight.shape) < 1:
            raise Decline("a tensor or the result is empty")
        call = Correlation(x._replace(shape=self.shape), x, weight, self._axes)
        _require_int32_offsets(call.out, x, weight)
        self._is_channels_last = _gives_channels_last(p, x, weight)
        # These two have kernels of their own, and any other call is an implicit GEMM.
        has_group_per_channel = inputs == groups and outputs == groups and groups > 1
        self._is_depthwise = has_group_per_channel and max(weight.shape[2:]) <= depthwise.MOST_TAPS
        self._is_pointwise = groups == 1 and not self._is_channels_last and pointwise.serves(call)
        if p.policy.mode == "fast" and not (p.target.gemm.measured and self._wins(call, wants_input)):
            raise Decline("the vendor's library is quicker, or has not been timed, on this class of convolution")
        p.never_decline_for_speed()
        if min(inputs, outputs) < _LEAST_TF32_CHANNELS * groups:
            p.policy = replace(p.policy, tf32=False)

    def _wins(self, call: Correlation, wants_input: bool) -> bool:
        if self._is_depthwise:
            return fast_mode.depthwise_wins(call)
        is_plain = self._groups == 1 and not self._transposed
        return is_plain and fast_mode.dense_wins(call, self._is_channels_last, wants_input)

    def _size(self, axis: Axis, size: int, taps: int, extra: int) -> int:
        reach = axis.dilation * (taps - 1) + 1 - 2 * axis.padding
        if not self._transposed:
            return (size - reach) // axis.stride + 1
        if extra >= max(axis.stride, axis.dilation):
            raise Decline("the output's padding is not below the stride or the dilation")
        return (size - 1) * axis.stride + reach + extra

    def new(self, shape: Shape) -> Spec:
        return self._p.empty(shape, self._weight.dtype, dense_strides(shape, self._is_channels_last))

    def laid_out(self, x: Spec) -> Spec:
        """Returns `x` in the layout that both gradients read, so that it is copied once at most."""
        channels_last = self._is_channels_last or not (self._is_depthwise or self._is_pointwise)
        return with_strides(self._p, x, dense_strides(x.shape, channels_last))

    def apply(self, out: Spec, x: Spec, bias: Spec | None, backward: bool = False) -> Spec:
        call, transposes = Correlation(out, x, self._weight, self._axes), self._transposed != backward
        if self._is_depthwise:
            depthwise.convolve(self._p, call, bias, transposes)
        elif self._is_pointwise:
            pointwise.convolve(self._p, call._replace(x=self.laid_out(x)), bias, transposes)
        elif transposes:
            implicit_gemm.convolve_transposed(self._p, call, bias, self._groups)
        else:
            implicit_gemm.convolve(self._p, call, bias, self._groups)
        _require_int32_offsets(*self._p.buffers)
        return out

    def weight_gradient(self, grad: Spec, x: Spec) -> Spec:
        result = self.new(self._weight.shape)
        if self._is_depthwise or self._is_pointwise:
            grad, x = self.laid_out(grad), self.laid_out(x)
        call = (
            Correlation(x, grad, result, self._axes) if self._transposed else Correlation(grad, x, result, self._axes)
        )
        if self._is_depthwise:
            depthwise.weight_gradient(self._p, call)
        elif self._is_pointwise:
            pointwise.weight_gradient(self._p, call)
        else:
            implicit_gemm.weight_gradient(self._p, call, self._groups)
        _require_int32_offsets(*self._p.buffers)
        return result


def _require_int32_offsets(*tensors: Spec) -> None:
    """Padded channels, and the partial sums of a depthwise gradient, can be many times the size of any argument."""
    if any([x.numel > _MOST_ELEMENTS for x in tensors]):
        raise Decline("a tensor, or the scratch memory for it, has over 2**30 elements")


def _per_axis(values: Shape, rank: int) -> list[int]:
    if len(values) not in (1, rank):
        raise Decline("a list has neither one item nor one for each dimension")
    return list(map(int, values * (rank // len(values))))


def _gives_channels_last(p: Planner, x: Spec, weight: Spec) -> bool:
    """As PyTorch's back end for the device decides. MIOpen's takes that layout only on request."""
    if p.target.backend == "hip" or (x.dtype is torch.float64 and p.target.device_type != "cpu"):
        return False
    if len(x.shape) == 3:  # it is run as an image of one row, from a contiguous input
        (outputs, inputs, taps), strides = weight.shape, weight.strides
        weight = weight._replace(
            shape=(outputs, inputs, 1, taps), strides=(*strides[:2], taps * strides[2], strides[2])
        )
    is_suggested = suggests_channels_last(x) or suggests_channels_last(weight)
    if is_suggested and len(x.shape) == 5 and p.target.device_type == "cpu":
        raise Decline("the layout of PyTorch's 3-D result depends on the CPU")
    return is_suggested


@convolution_op(aten.convolution.default)
def convolution(p: Planner, x: Spec, weight: Spec, bias: Spec | None, *options: Any) -> Spec:
    conv = _Convolution(p, x, weight, *options)
    if bias and (bias.shape != conv.shape[1:2] or bias.dtype is not x.dtype):
        raise Decline("the bias is not one number of the input's dtype for each channel")
    return conv.apply(conv.new(conv.shape), x, bias)


@convolution_op(aten.convolution_backward.default)
def convolution_backward(
    p: Planner, grad: Spec, x: Spec, weight: Spec, _bias_sizes: Shape | None, *options: Any
) -> tuple[Spec | None, ...]:
    wants_input, wants_weight, wants_bias = options[-1]
    conv = _Convolution(p, x, weight, *options[:-1], wants_input=wants_input)
    if grad.shape != conv.shape or grad.dtype is not x.dtype:
        raise Decline("the gradient does not have the result's shape and dtype")
    if wants_input and wants_weight:
        grad = conv.laid_out(grad)
    grad_bias = p.empty(grad.shape[1:2], grad.dtype) if wants_bias else None
    if grad_bias:
        dims, start = [0, *range(2, len(grad.shape))], (Scalar(0.0, compute_dtype(grad.dtype)),)
        reduction.launch(p, SUM, [grad_bias], [grad], dims, (grad.dtype,), start, any_order=True)
    grad_input = conv.apply(conv.new(x.shape), grad, None, backward=True) if wants_input else None
    return grad_input, conv.weight_gradient(grad, x) if wants_weight else None, grad_bias
