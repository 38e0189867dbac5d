"""group_norm and its backward, as reductions and pointwise passes over [batch, group, channel, pixel]."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice

from tilewright.aten.norms import AFFINE_GRADIENTS, wanted_sums
from tilewright.aten.statistics import welford_state
from tilewright.compat import GROUP_NORM_TAKES_ANY_STRIDES
from tilewright.core import Decline, Planner, Scalar, Spec, op
from tilewright.core.dtypes import FLOATS, compute_dtype
from tilewright.core.layout import contiguous_strides, is_contiguous, suggests_channels_last
from tilewright.core.spec import Shape
from tilewright.kernels import reduction
from tilewright.kernels.lang import math as tm
from tilewright.kernels.lang import states
from tilewright.kernels.pointwise import Value, tiling
from tilewright.kernels.pointwise.copying import contiguous
from tilewright.kernels.pointwise.formula import require_dtypes
from tilewright.kernels.reduction import Reduction

aten = torch.ops.aten


@triton.jit
def mean_and_rstd(state: tl.tuple, params: tl.tuple) -> tl.tuple:
    """Returns both twice: once to store at full precision for the next pass, and once in the caller's dtype."""
    count, mean, m2 = state
    (eps,) = params
    rstd = libdevice.rsqrt(tm.divide(m2, count) + eps)
    return mean, rstd, mean, rstd


@triton.jit
def group_norm(x: Value, mean: Value, rstd: Value, weight: Value, bias: Value) -> Value:
    return (x - mean) * (rstd * weight) + bias


@triton.jit
def weighted_means(values: tl.tuple, position: tl.tensor, params: tl.tuple) -> tl.tuple:
    """The inputs are each channel's two sums and, if there is one, its weight."""
    dot, total = values[:2]
    (factor,) = params
    if len(values) == 3:
        (weight,) = values[2:]
        factor = weight * factor
    return dot * factor, total * factor


@triton.jit
def group_norm_backward(
    grad: Value, x: Value, mean: Value, rstd: Value, weight: Value, mean_dot: Value, mean_grad: Value
) -> Value:
    return (grad * weight - (x - mean) * rstd * mean_dot - mean_grad) * rstd


def _view(tensor: Spec, *shape: int) -> Spec:
    if tensor.numel != math.prod(shape) or not is_contiguous(tensor):
        raise Decline("a tensor is not contiguous, or has another size")
    return tensor._replace(shape=shape, strides=contiguous_strides(shape))


def _made_contiguous(p: Planner, x: Spec, *others: Spec | None) -> list[Any]:
    """Copies strided arguments, as PyTorch's kernel does. Off CUDA it keeps channels last, and `_view` declines."""
    keeps_layout = p.target.device_type != "cuda" and suggests_channels_last(x)
    if keeps_layout or not GROUP_NORM_TAKES_ANY_STRIDES:
        return [x, *others]
    return [each and contiguous(p, each) for each in (x, *others)]


def _grouped_shape(x: Spec, sizes: Sequence[int], *others: Spec | None) -> Shape:
    batch, channels, pixels, groups = sizes
    require_dtypes([x], FLOATS)
    if any([other and other.dtype is not x.dtype for other in others]):
        raise Decline("the tensors' dtypes differ")
    if min(sizes) <= 0 or channels % groups:
        raise Decline("the input is empty, or the groups do not divide its channels")
    return batch, groups, channels // groups, pixels


def _per_channel(tensor: Spec | None, shape: Shape, default: Scalar) -> Spec | Scalar:
    if tensor and len(tensor.shape) != 1:
        raise Decline("the weight or bias is not 1-D")
    return _view(tensor, *shape[1:3], 1) if tensor else default


@op(aten.native_group_norm.default, accumulates=True)
def plan_group_norm(p: Planner, x: Spec, weight: Spec | None, bias: Spec | None, *rest: Any) -> tuple[Spec, ...]:
    *sizes, eps = rest
    shape, compute = _grouped_shape(x, sizes, weight, bias), compute_dtype(x.dtype)
    x, weight, bias = _made_contiguous(p, x, weight, bias)
    y, mean, rstd = p.empty(x.shape, x.dtype), p.empty(shape[:2], x.dtype), p.empty(shape[:2], x.dtype)
    statistics = [p.empty((*shape[:2], 1, 1), compute) for _ in range(2)]
    x = _view(x, *shape)
    kind, start = Reduction(states.welford, welford_state, mean_and_rstd), (Scalar(0, compute),) * 3
    reduction.launch(p, kind, [*statistics, mean, rstd], [x], (2, 3), (compute,), start, (Scalar(eps, compute),))
    affine = [_per_channel(weight, shape, Scalar(1, compute)), _per_channel(bias, shape, Scalar(0, compute))]
    tiling.launch(p, group_norm, [_view(y, *shape)], [x, *statistics, *affine], (compute,) * 6)
    return y, mean, rstd


@op(aten.native_group_norm_backward.default, accumulates=True)
def plan_backward(
    p: Planner, grad: Spec, x: Spec, mean: Spec, rstd: Spec, weight: Spec | None, *rest: Any
) -> tuple[Spec | None, ...]:
    *sizes, (needs_x, needs_weight, needs_bias) = rest
    shape, compute = _grouped_shape(x, sizes, grad, mean, rstd, weight), compute_dtype(x.dtype)
    if not weight and (needs_weight or needs_bias):
        raise Decline("the gradient of a missing weight or bias is asked for")
    _, channels, _, _ = sizes
    x, grad, weight = _made_contiguous(p, x, grad, weight)
    grad_x = p.empty(x.shape, x.dtype) if needs_x else None
    grad_affine = [p.empty((channels,), x.dtype) if needed else None for needed in (needs_weight, needs_bias)]
    grad, x = _view(grad, *shape), _view(x, *shape)
    mean, rstd = _view(mean, *shape[:2], 1, 1), _view(rstd, *shape[:2], 1, 1)
    start = (Scalar(0, compute),) * 2

    # All three gradients follow from two sums over each channel's pixels: of grad * x_hat, and of grad.
    sums = [p.empty((*shape[:3], 1), compute) for _ in range(2)]
    reduction.launch(p, AFFINE_GRADIENTS, sums, [grad, x, rstd, mean], (3,), (compute,) * 4, start, (tl.constexpr(0),))
    if affine := [_view(tensor, *shape[1:3], 1) for tensor in grad_affine if tensor]:
        kind, first_affine = Reduction(states.add_pairs, finish=wanted_sums), tl.constexpr(0 if needs_weight else 1)
        reduction.launch(p, kind, affine, sums, (0,), (compute,) * 2, start, (first_affine,), any_order=True)
    if grad_x:
        scale = _per_channel(weight, shape, Scalar(1, compute))
        terms = [*sums, scale] if isinstance(scale, Spec) else sums
        means = [p.empty(mean.shape, compute) for _ in range(2)]
        kind, factor = Reduction(states.add_pairs, weighted_means), Scalar(1 / math.prod(shape[2:]), compute)
        reduction.launch(p, kind, means, terms, (2, 3), (compute,) * len(terms), start, (factor,))
        inputs = [grad, x, mean, rstd, scale, *means]
        tiling.launch(p, group_norm_backward, [_view(grad_x, *shape)], inputs, (compute,) * 8)
    return grad_x, *grad_affine
