"""batch_norm and its backward, under each name by which PyTorch reaches them. instance_norm arrives as [1, N * C, ...].

All of them save the mean and the reciprocal of the standard deviation, so either direction can be left to PyTorch.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
import triton
from triton.language.extra import libdevice

from tilewright.core import Decline, Number, Planner, Scalar, Spec, op
from tilewright.core.dtypes import FLOATS, compute_dtype
from tilewright.core.layout import (
    contiguous_strides,
    dense_strides,
    has_strides,
    is_contiguous,
    is_dense,
    like_strides,
    may_overlap_itself,
    suggests_channels_last,
)
from tilewright.core.spec import Shape
from tilewright.kernels.batch_norm import planning
from tilewright.kernels.batch_norm.formulas import Backward, Forward
from tilewright.kernels.pointwise import Value, tiling
from tilewright.kernels.pointwise.copying import contiguous, copy_bits, with_strides
from tilewright.kernels.pointwise.formula import require_dtypes
from tilewright.kernels.views import view

aten = torch.ops.aten

Gradients = tuple[Spec | None, ...]


@triton.jit
def inverse_std(variance: Value, eps: Value) -> Value:
    return libdevice.rsqrt(variance + eps)


@triton.jit
def batch_norm_inference_backward(grad: Value, weight: Value, rstd: Value) -> Value:
    return grad * weight * rstd


def _parameter_dtype(x: Spec, *parameters: Spec | None) -> torch.dtype:
    """Checks the input and its per-channel vectors, and returns the one dtype of those."""
    require_dtypes([x], FLOATS)
    given = [vector for vector in parameters if vector]
    if len(x.shape) < 2 or x.numel == 0 or any([vector.shape != x.shape[1:2] for vector in given]):
        raise Decline("the input is empty, or a parameter does not match its channels")
    dtype = given[0].dtype if given else x.dtype
    if dtype not in (x.dtype, compute_dtype(x.dtype)) or any([vector.dtype is not dtype for vector in given]):
        raise Decline("the tensors' dtypes differ")
    return dtype


def _saved_dtype(p: Planner, parameter_dtype: torch.dtype) -> torch.dtype:
    return parameter_dtype if p.target.device_type == "cpu" else compute_dtype(parameter_dtype)


def _is_channels_last(x: Spec) -> bool:
    return len(x.shape) in (4, 5) and has_strides(x, dense_strides(x.shape, channels_last=True))


def _suggested_strides(x: Spec) -> Shape:
    """Those of the memory format that `x` has, or else is nearest to."""
    return dense_strides(x.shape, not is_contiguous(x) and (_is_channels_last(x) or suggests_channels_last(x)))


def _forward(
    p: Planner,
    y: Spec,
    saved: Sequence[Spec],
    x: Spec,
    weight: Spec | None,
    bias: Spec | None,
    running_mean: Spec | None,
    running_var: Spec | None,
    training: bool,
    momentum: Number,
    eps: Number,
) -> None:
    """Statistics are saved unless their tensors are empty."""
    running = [vector for vector in (running_mean, running_var) if vector]
    if len(running) == 1 or not (training or running):
        raise Decline("a running statistic is missing")
    if training and any(map(may_overlap_itself, running)):
        raise Decline("the output's elements overlap each other")
    compute = compute_dtype(x.dtype)
    vectors = [v and contiguous(p, v) for v in (weight, bias, running_mean, running_var)]
    kept = [vector if vector.numel else None for vector in saved]
    params = Forward._make([*vectors, *kept, Scalar(momentum, compute), Scalar(eps, compute)])
    planning.launch(
        p, planning.TRAINING if training else planning.INFERENCE, y, [with_strides(p, x, y.strides)], params
    )
    for vector, updated in zip(running, (params.running_mean, params.running_var)):
        if training and updated is not vector:
            copy_bits(p, vector, updated)


@op(aten.native_batch_norm.default, aten.native_batch_norm.out, accumulates=True)
@op(aten._native_batch_norm_legit.default, aten._native_batch_norm_legit.out, accumulates=True)
def plan_batch_norm(p: Planner, x: Spec, *rest: Any) -> tuple[Spec, ...]:
    weight, bias, running_mean, running_var, training, momentum, eps, *outs = rest
    vectors = weight, bias, running_mean, running_var
    dtype, on_cpu = _saved_dtype(p, _parameter_dtype(x, *vectors)), p.target.device_type == "cpu"
    saved_shape = (0,) if on_cpu and not training else x.shape[1:2]
    wanted = [(x.shape, x.dtype), (saved_shape, dtype), (saved_shape, dtype)]
    if not outs:
        y = p.empty(x.shape, x.dtype, _suggested_strides(x) if on_cpu else like_strides(x))
        outs = [y, p.empty(saved_shape, dtype), p.empty(saved_shape, dtype)]
    elif [(out.shape, out.dtype) for out in outs] != wanted:
        raise Decline("an output has another shape or dtype")
    elif not (outs[0].aligned and all(map(is_dense, outs)) and has_strides(x, outs[0].strides)):
        raise Decline("an output is not dense and aligned, in the input's layout")
    _forward(p, outs[0], outs[1:], x, *vectors, training, momentum, eps)
    return tuple(outs)


@op(aten._native_batch_norm_legit.no_stats, aten._native_batch_norm_legit.no_stats_out, accumulates=True)
def plan_without_statistics(
    p: Planner, x: Spec, weight: Spec | None, bias: Spec | None, *rest: Any
) -> tuple[Spec, ...]:
    return plan_batch_norm(p, x, weight, bias, None, None, *rest)


@op(aten._batch_norm_with_update.default, accumulates=True)
def plan_with_update(p: Planner, x: Spec, *rest: Any) -> tuple[Spec, ...]:
    *vectors, momentum, eps = rest
    if p.target.device_type == "cuda" and not has_strides(x, _suggested_strides(x)):
        raise Decline("PyTorch's answer depends on whether it picks cuDNN")
    return *plan_batch_norm(p, x, *vectors, True, momentum, eps), _no_reserve(p)


def _no_reserve(p: Planner) -> Spec:
    """cuDNN needs its reserve only where it fuses an activation, which PyTorch never asks for."""
    return p.empty((0,), torch.uint8)


def _library_strides(p: Planner, x: Spec, eps: Number, required: Sequence[Spec | None], *others: Spec | None) -> Shape:
    """Checks what cuDNN and MIOpen demand beyond PyTorch's own kernels, and returns their results' strides."""
    vectors, dtype = [*required, *others], compute_dtype(x.dtype)
    _parameter_dtype(x, *vectors)
    strides = _suggested_strides(x)
    if (
        not all(required)
        or any([v and (v.dtype is not dtype or not is_contiguous(v)) for v in vectors])
        or x.dtype is (torch.float64 if p.target.backend == "hip" else torch.bfloat16)
        or len(x.shape) > 5
        or not has_strides(x, strides)
    ):
        raise Decline("the vendor's library refuses these tensors")
    p.require(eps, 0, math.inf)
    return strides


@op(aten.miopen_batch_norm.default, accumulates=True)
def plan_library_forward(p: Planner, x: Spec, *rest: Any) -> tuple[Spec, ...]:
    weight, bias, running_mean, running_var, training, _, eps = rest
    y = p.empty(x.shape, x.dtype, _library_strides(p, x, eps, (weight, bias), running_mean, running_var))
    if training and x.numel == x.shape[1]:
        raise Decline("each channel has one element")
    saved = [p.empty(x.shape[1:2] if training else (0,), weight.dtype) for _ in range(2)]
    _forward(p, y, saved, x, *rest)
    return y, *saved


@op(aten.cudnn_batch_norm.default, accumulates=True)
def plan_cudnn_forward(p: Planner, *args: Any) -> tuple[Spec, ...]:
    return *plan_library_forward(p, *args), _no_reserve(p)


def _backward(
    p: Planner, results: Gradients, grad: Spec, x: Spec, weight: Spec | None, mean: Spec, rstd: Spec
) -> Gradients:
    """Fills in those of the input's, the weight's and the bias's gradients that are given."""
    grad_x, grad_weight, grad_bias = results
    if any(results):
        strides = grad_x.strides if grad_x else like_strides(x) or ()
        vectors = [v and contiguous(p, v) for v in (weight, mean, rstd)]
        inputs = [with_strides(p, x, strides), with_strides(p, grad, strides)]
        planning.launch(p, planning.BACKWARD, grad_x, inputs, Backward._make([*vectors, grad_weight, grad_bias]))
    return results


def _require_gradient(grad: Spec, x: Spec) -> None:
    if (grad.shape, grad.dtype) != (x.shape, x.dtype):
        raise Decline("the gradient or the statistics do not match the input")


def _has_adjacent_channels(x: Spec) -> bool:
    return _is_channels_last(x) or (is_contiguous(x) and x.strides[1] == 1)


@op(aten.native_batch_norm_backward.default, accumulates=True)
def plan_backward(
    p: Planner,
    grad: Spec,
    x: Spec,
    weight: Spec | None,
    running_mean: Spec | None,
    running_var: Spec | None,
    mean: Spec | None,
    rstd: Spec | None,
    training: bool,
    eps: Number,
    wanted: Sequence[bool],
) -> Gradients:
    """On a GPU, PyTorch fuses the sums with the input's gradient only where channels are first.

    Its separate kernels differ from that one in the statistics that they read, and in the results that they return.
    """
    dtype, compute = _parameter_dtype(x, weight, running_mean, running_var), compute_dtype(x.dtype)
    _require_gradient(grad, x)
    needs_x, *needs_affine = wanted
    if any(needs_affine) and not weight:
        raise Decline("the gradient of a missing weight or bias is asked for")
    on_cpu, has_sums = p.target.device_type == "cpu", training or any(needs_affine)
    is_separate = not on_cpu and (_has_adjacent_channels(x) or not (has_sums and needs_x))

    expected = (x.shape[1:2], _saved_dtype(p, dtype))
    if training or (is_separate and not (mean and rstd and mean.numel == rstd.numel == 0)):
        if not (mean and rstd and (mean.shape, mean.dtype) == (rstd.shape, rstd.dtype) == expected):
            raise Decline("the gradient or the statistics do not match the input")
    elif running_mean and running_var:
        mean, rstd = running_mean, p.empty(running_var.shape, compute)
        tiling.launch(p, inverse_std, [rstd], [running_var, Scalar(eps, compute)], (compute,) * 3)
    else:
        raise Decline("a running statistic is missing")

    strides = _suggested_strides(x) if on_cpu or (training and is_separate) else contiguous_strides(x.shape)
    grad_x = p.empty(x.shape, x.dtype, strides) if needs_x else None
    ignores_mask = is_separate and has_sums and _has_adjacent_channels(x) and _has_adjacent_channels(grad)
    if ignores_mask and (not weight or is_contiguous(weight)):
        needs_affine = [True, True]
    shape, dtype = (weight.shape, dtype) if weight else ((0,), compute)
    affine = [p.empty(shape, dtype) if needed else None for needed in needs_affine]
    _backward(p, (grad_x if training else None, *[weight and v for v in affine]), grad, x, weight, mean, rstd)
    if grad_x and not training:
        factors = [_along_channels(weight, x) if weight else Scalar(1, compute), _along_channels(rstd, x)]
        tiling.launch(p, batch_norm_inference_backward, [grad_x], [grad, *factors], (compute,) * 4)
    return grad_x, *affine


def _along_channels(vector: Spec, x: Spec) -> Spec:
    ones = (1,) * (len(x.shape) - 2)
    return view(vector, vector.shape + ones, vector.strides + ones)


@op(aten.batch_norm_backward.default, accumulates=True)
def plan_backward_with_reserve(p: Planner, grad: Spec, x: Spec, *rest: Any) -> Gradients:
    *_, training, _, wanted, _ = rest
    if p.target.device_type == "cuda" and not (training and all(wanted) and has_strides(x, _suggested_strides(x))):
        raise Decline("PyTorch's answer depends on whether it picks cuDNN")
    return plan_backward(p, grad, x, *rest[:-1])


@op(aten.cudnn_batch_norm_backward.default, aten.miopen_batch_norm_backward.default, accumulates=True)
def plan_library_backward(p: Planner, x: Spec, grad: Spec, weight: Spec, *rest: Any) -> Gradients:
    _, _, mean, rstd, eps, *_ = rest
    grad_x = p.empty(x.shape, x.dtype, _library_strides(p, x, eps, (weight, mean, rstd)))
    _require_gradient(grad, x)
    return _backward(p, (grad_x, *[p.empty(weight.shape, weight.dtype) for _ in range(2)]), grad, x, weight, mean, rstd)
