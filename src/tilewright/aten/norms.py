"""layer_norm and rms_norm, and their backwards. rms_norm is layer_norm about a mean of zero."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice

from tilewright.core import Decline, Number, Planner, Scalar, Spec, op
from tilewright.core.dtypes import FLOATS, compute_dtype
from tilewright.core.spec import Shape
from tilewright.kernels import reduction, rows
from tilewright.kernels.lang import math as tm
from tilewright.kernels.lang import states
from tilewright.kernels.pointwise.formula import require_dtypes
from tilewright.kernels.reduction import Reduction
from tilewright.kernels.rows import RowOperator

aten = torch.ops.aten


@triton.jit
def row_moments(values: tl.tuple, mask: tl.tensor, columns: tl.tensor, params: tl.tuple) -> tl.tuple:
    x = values[0]
    count = columns.to(x.dtype)
    mean = tm.divide(tl.sum(x, 1, keep_dims=True), count)
    centred = tl.where(mask, x - mean, 0)
    return tl.broadcast_to(count, mean.shape), mean, tl.sum(centred * centred, 1, keep_dims=True)


@triton.jit
def layer_norm(values: tl.tuple, statistics: tl.tuple, params: tl.tuple) -> tl.tuple:
    x, weight, bias = values
    mean, rstd = statistics[1], libdevice.rsqrt(tm.divide(statistics[2], params[0]) + params[1])
    return weight * (rstd * (x - mean)) + bias, mean, rstd


@triton.jit
def row_squares(values: tl.tuple, mask: tl.tensor, columns: tl.tensor, params: tl.tuple) -> tl.tuple:
    return (tl.sum(values[0] * values[0], 1, keep_dims=True),)


@triton.jit
def rms_norm(values: tl.tuple, statistics: tl.tuple, params: tl.tuple) -> tl.tuple:
    x, weight = values
    rstd = libdevice.rsqrt(tm.divide(statistics[0], params[0]) + params[1])
    return weight * (rstd * x), rstd


@triton.jit
def gradient_sums(values: tl.tuple, mask: tl.tensor, columns: tl.tensor, params: tl.tuple) -> tl.tuple:
    grad, x, mean, rstd, weight = values
    pull = tl.where(mask, grad * weight, 0)
    return tl.sum(pull, 1, keep_dims=True), tl.sum(pull * ((x - mean) * rstd), 1, keep_dims=True)


@triton.jit
def norm_backward(values: tl.tuple, statistics: tl.tuple, params: tl.tuple) -> tl.tuple:
    """The input's gradient, then each element's share of the wanted ones of the weight's and the bias's."""
    grad, x, mean, rstd, weight = values
    normal = (x - mean) * rstd
    pull = grad * weight - normal * tm.divide(statistics[1], params[0])
    if params[1]:  # the mean was taken from x
        pull = pull - tm.divide(statistics[0], params[0])
    return (pull * rstd,) + (grad * normal, grad)[params[2] :]


@triton.jit
def affine_terms(values: tl.tuple, position: tl.tensor, params: tl.tuple) -> tl.tuple:
    """Each row's share of the weight's gradient, and of the bias's."""
    grad, x = values[0], values[1]
    if len(values) == 4:
        x = x - values[3]
    return grad * (x * values[2]), grad


@triton.jit
def wanted_sums(state: tl.tuple, params: tl.tuple) -> tl.tuple:
    return state[params[0] :]


LAYER_NORM = RowOperator(row_moments, states.moments, layer_norm, start=(0, 0, 0), shared=2)
RMS_NORM = RowOperator(row_squares, states.add, rms_norm, start=(0,), shared=1)
BACKWARD = RowOperator(gradient_sums, states.add_pairs, norm_backward, start=(0, 0), shared=1)
AFFINE_GRADIENTS = Reduction(states.add_pairs, affine_terms, wanted_sums)


def _first_dim(x: Spec, normalized: Shape, *affine: Spec | None) -> int:
    require_dtypes([x], FLOATS)
    first = len(x.shape) - len(normalized)
    if not normalized or first < 0 or x.shape[first:] != normalized or x.numel == 0:
        raise Decline("the input is empty, or does not end in the normalized shape")
    if any([tensor and (tensor.shape != normalized or tensor.dtype is not x.dtype) for tensor in affine]):
        raise Decline("the weight or bias has another shape or dtype")
    return first


def _statistics_shape(x: Spec, first: int) -> Shape:
    return x.shape[:first] + (1,) * (len(x.shape) - first)


@op(aten.native_layer_norm.default, accumulates=True)
def plan_layer_norm(
    p: Planner, x: Spec, normalized: Shape, weight: Spec | None, bias: Spec | None, eps: Number
) -> tuple[Spec, ...]:
    first, compute = _first_dim(x, normalized, weight, bias), compute_dtype(x.dtype)
    saved = x.dtype if p.target.device_type == "cpu" else compute
    outputs = (p.empty(x.shape, x.dtype), *(p.empty(_statistics_shape(x, first), saved) for _ in range(2)))
    inputs = [x, weight or Scalar(1, compute), bias or Scalar(0, compute)]
    params = (Scalar(math.prod(normalized), compute), Scalar(eps, compute))
    rows.launch(p, LAYER_NORM, outputs, inputs, first, len(x.shape) - 1, params)
    return outputs


@op(aten._fused_rms_norm.default, accumulates=True)
def plan_rms_norm(p: Planner, x: Spec, normalized: Shape, weight: Spec | None, eps: Number | None) -> tuple[Spec, ...]:
    first, compute = _first_dim(x, normalized, weight), compute_dtype(x.dtype)
    outputs = (p.empty(x.shape, x.dtype), p.empty(_statistics_shape(x, first), compute))
    params = (Scalar(math.prod(normalized), compute), Scalar(eps or torch.finfo(compute).eps, compute))
    rows.launch(p, RMS_NORM, outputs, [x, weight or Scalar(1, compute)], first, len(x.shape) - 1, params)
    return outputs


@op(aten.native_layer_norm_backward.default, accumulates=True)
def plan_backward(
    p: Planner,
    grad: Spec,
    x: Spec,
    normalized: Shape,
    mean: Spec | None,
    rstd: Spec,
    weight: Spec | None,
    bias: Spec | None,
    wanted: Sequence[bool],
) -> tuple[Spec | None, ...]:
    first, compute = _first_dim(x, normalized, weight, bias), compute_dtype(x.dtype)
    saved = [rstd, mean] if mean else [rstd]
    require_dtypes(saved, FLOATS)
    if (grad.shape, grad.dtype) != (x.shape, x.dtype) or any([s.shape != _statistics_shape(x, first) for s in saved]):
        raise Decline("the gradient or the statistics do not match the input")
    if (wanted[1] and not weight) or (wanted[2] and not bias):
        raise Decline("the gradient of a missing weight or bias is asked for")

    results = [
        p.empty(shape, x.dtype) if want else None for shape, want in zip((x.shape, normalized, normalized), wanted)
    ]
    sums, skipped = [tensor for tensor in results[1:] if tensor], tl.constexpr(0 if results[1] else 1)
    summed = False
    if results[0]:
        inputs = [grad, x, mean or Scalar(0, compute), rstd, weight or Scalar(1, compute)]
        params = (Scalar(math.prod(normalized), compute), tl.constexpr(mean is not None), skipped)
        summed = rows.launch(p, BACKWARD, [results[0]], inputs, first, len(x.shape) - 1, params, sums)
    if sums and not summed:
        terms, start = [grad, x, *saved], (Scalar(0, compute),) * 2
        dtypes = (compute,) * len(terms)
        reduction.launch(p, AFFINE_GRADIENTS, sums, terms, range(first), dtypes, start, (skipped,), any_order=True)
    return tuple(results)


@op(aten._fused_rms_norm_backward.default, accumulates=True)
def plan_rms_norm_backward(
    p: Planner, grad: Spec, x: Spec, normalized: Shape, rstd: Spec, weight: Spec | None, wanted: Sequence[bool]
) -> tuple[Spec | None, ...]:
    return plan_backward(p, grad, x, normalized, None, rstd, weight, None, (*wanted, False))[:2]
