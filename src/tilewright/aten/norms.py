"""layer_norm and rms_norm, and their backwards. rms_norm is layer_norm with the mean taken as zero."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice

from tilewright.core import Decline, Number, Planner, Scalar, Spec, are_multiples, op
from tilewright.core.dtypes import FLOATS, compute_dtype
from tilewright.core.spec import ALIGNMENT, Shape
from tilewright.kernels import reduction, rows
from tilewright.kernels.hints import ONE, ZERO
from tilewright.kernels.lang import math as tm
from tilewright.kernels.lang import states
from tilewright.kernels.pointwise.formula import require_dtypes
from tilewright.kernels.reduction import Reduction
from tilewright.kernels.rows import RowOperator

aten = torch.ops.aten

# Up to this many equal 16-bit values add up in float32 without rounding.
_EXACT_SUM_WIDTH = {torch.float16: 2**13, torch.bfloat16: 2**16}
_WIDEST_SCALAR_ROW = 256  # PyTorch gives each row a block of threads, which a narrower one leaves idle


class _LayerNormParams(NamedTuple):
    width: Any
    eps: Any
    refine_mean: Any  # constexpr


class _BackwardParams(NamedTuple):
    width: Any
    centred: Any  # constexpr: the forward subtracted the mean
    first_affine: Any  # constexpr: 0 if the weight's gradient is wanted, and 1 if at most the bias's is


@triton.jit
def _row_mean(x: tl.tensor, count: tl.tensor) -> tl.tensor:
    """Scaling by a power of two keeps the sum from overflowing. It is exact, and fuses into the additions."""
    SCALE: tl.constexpr = 1.0 / x.shape[1]
    return tm.divide(tl.sum(x * SCALE, 1, keep_dims=True), count * SCALE)


@triton.jit
def row_moments(values: tl.tuple, mask: tl.tensor, columns: tl.tensor, params: _LayerNormParams) -> tl.tuple:
    x, _, _ = values
    count = columns.to(x.dtype)
    mean = _row_mean(x, count)
    if params.refine_mean:  # in a nearly constant row, rstd would magnify the sum's rounding error to the order of 1
        mean += _row_mean(tl.where(mask, x - mean, 0), count)
    centred = tl.where(mask, x - mean, 0)
    return tl.broadcast_to(count, mean.shape), mean, tl.sum(centred * centred, 1, keep_dims=True)


@triton.jit
def layer_norm(values: tl.tuple, statistics: tl.tuple, params: _LayerNormParams) -> tl.tuple:
    x, weight, bias = values
    _, mean, m2 = statistics
    rstd = libdevice.rsqrt(tm.divide(m2, params.width) + params.eps)
    return weight * (rstd * (x - mean)) + bias, mean, rstd


@triton.jit
def sum_of_squares(values: tl.tuple, mask: tl.tensor, columns: tl.tensor, params: tl.tuple) -> tl.tuple:
    x, _ = values
    return (tl.sum(x * x, 1, keep_dims=True),)


@triton.jit
def rms_norm(values: tl.tuple, statistics: tl.tuple, params: tl.tuple) -> tl.tuple:
    x, weight = values
    (sum_sq,) = statistics
    width, eps = params
    rstd = libdevice.rsqrt(tm.divide(sum_sq, width) + eps)
    return weight * (rstd * x), rstd


@triton.jit
def sum_and_dot(values: tl.tuple, mask: tl.tensor, columns: tl.tensor, params: _BackwardParams) -> tl.tuple:
    grad, x, mean, rstd, weight = values
    x_hat = tl.where(mask, (x - mean) * rstd, 0)  # past the row's end, a huge mean would give inf, and then 0 * inf
    grad_x_hat = grad * weight
    return tl.sum(grad_x_hat, 1, keep_dims=True), tl.sum(grad_x_hat * x_hat, 1, keep_dims=True)


@triton.jit
def norm_backward(values: tl.tuple, statistics: tl.tuple, params: _BackwardParams) -> tl.tuple:
    """Returns the input's gradient, and then the terms whose column sums are the weight's and the bias's."""
    grad, x, mean, rstd, weight = values
    total, dot = statistics
    x_hat = (x - mean) * rstd
    projected = grad * weight - x_hat * tm.divide(dot, params.width)
    if params.centred:
        projected = projected - tm.divide(total, params.width)
    return (projected * rstd,) + (grad * x_hat, grad)[params.first_affine :]


@triton.jit
def affine_terms(values: tl.tuple, position: tl.tensor, params: tl.tuple) -> tl.tuple:
    """Returns the terms of the weight's and the bias's gradients. The inputs are grad, x, rstd and optionally mean."""
    grad, x, rstd = values[:3]
    if len(values) == 4:
        (mean,) = values[3:]
        x = x - mean
    return grad * (x * rstd), grad


@triton.jit
def wanted_sums(state: tl.tuple, params: tl.tuple) -> tl.tuple:
    FIRST_AFFINE: tl.constexpr = params[0]
    return state[FIRST_AFFINE:]


LAYER_NORM = RowOperator(row_moments, states.welford, layer_norm, start=(0, 0, 0), shared=2)
RMS_NORM = RowOperator(sum_of_squares, states.add, rms_norm, start=(0,), shared=1)
BACKWARD = RowOperator(sum_and_dot, states.add_pairs, norm_backward, start=(0, 0), shared=1)
AFFINE_GRADIENTS = Reduction(states.add_pairs, affine_terms, wanted_sums)


def refines_mean(width: int, dtype: torch.dtype) -> tl.constexpr:
    """The `refine_mean` that `row_moments` needs for such a row."""
    return ONE if width > _EXACT_SUM_WIDTH.get(dtype, 1) else ZERO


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
    width = math.prod(normalized)
    params = _LayerNormParams(Scalar(width, compute), Scalar(eps, compute), refines_mean(width, x.dtype))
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
    needs_x, needs_weight, needs_bias = wanted
    if (needs_weight and not weight) or (needs_bias and not bias):
        raise Decline("the gradient of a missing weight or bias is asked for")
    is_wide = math.prod(normalized) > _WIDEST_SCALAR_ROW
    if (
        p.policy.mode == "fast"
        and needs_weight
        and is_wide
        and not (_in_vectors(x, first) and _in_vectors(grad, first))
    ):
        raise Decline("PyTorch is faster at a norm's gradients where wide rows are not whole vectors")

    grad_x = p.empty(x.shape, x.dtype) if needs_x else None
    grad_affine = [p.empty(normalized, x.dtype) if needed else None for needed in (needs_weight, needs_bias)]
    sums, first_affine = [tensor for tensor in grad_affine if tensor], tl.constexpr(0 if needs_weight else 1)
    summed = False
    if grad_x:
        inputs = [grad, x, mean or Scalar(0, compute), rstd, weight or Scalar(1, compute)]
        params = _BackwardParams(Scalar(math.prod(normalized), compute), tl.constexpr(mean is not None), first_affine)
        summed = rows.launch(p, BACKWARD, [grad_x], inputs, first, len(x.shape) - 1, params, sums)
    if sums and not summed:
        sum_affine_terms(p, sums, [grad, x, *saved], first, first_affine)
    return grad_x, *grad_affine


def _in_vectors(x: Spec, first: int) -> bool:
    """A broadcast gradient counts too, since it is read from the cache."""
    vector, outer = ALIGNMENT // x.dtype.itemsize, x.strides[:first]
    return x.aligned and x.strides[-1] <= 1 and are_multiples(vector, math.prod(x.shape[first:]), *outer)


def sum_affine_terms(p: Planner, sums: Sequence[Spec], inputs: list[Spec], rank: int, first_affine: Any = ZERO) -> None:
    """Over the first `rank` dimensions, for when the row kernel did not. See `affine_terms` for the inputs."""
    compute = compute_dtype(inputs[1].dtype)
    dtypes, start = (compute,) * len(inputs), (Scalar(0, compute),) * 2
    reduction.launch(p, AFFINE_GRADIENTS, sums, inputs, range(rank), dtypes, start, (first_affine,), any_order=True)


@op(aten._fused_rms_norm_backward.default, accumulates=True)
def plan_rms_norm_backward(
    p: Planner, grad: Spec, x: Spec, normalized: Shape, rstd: Spec, weight: Spec | None, wanted: Sequence[bool]
) -> tuple[Spec | None, ...]:
    return plan_backward(p, grad, x, normalized, None, rstd, weight, None, (*wanted, False))[:2]
