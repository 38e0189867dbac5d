"""`tilewright.nn.rms_norm`: the norm as language models write it, with the residual sum that comes before it."""

from __future__ import annotations

from typing import Any, Literal, overload

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra import libdevice

from tilewright.aten.copies import empty_like
from tilewright.aten.norms import AFFINE_GRADIENTS
from tilewright.core import Number, Planner, Scalar, Spec
from tilewright.core.dtypes import compute_dtype
from tilewright.kernels import reduction, rows
from tilewright.kernels.lang import math as tm
from tilewright.kernels.lang import states
from tilewright.kernels.lang.casts import round_to
from tilewright.kernels.rows import RowOperator
from tilewright.operators import library
from tilewright.operators.derivatives import refuse_second_derivative
from tilewright.operators.layer_calls import (
    constant,
    needs_gradient,
    require_floats,
    require_same_shape,
)

Cast = Literal["before_weight", "after_weight"]


@overload
def rms_norm(
    x: Tensor, weight: Tensor, eps: float = ..., *, residual: None = ..., offset: float = ..., cast: Cast = ...
) -> Tensor: ...
@overload
def rms_norm(
    x: Tensor, weight: Tensor, eps: float = ..., *, residual: Tensor, offset: float = ..., cast: Cast = ...
) -> tuple[Tensor, Tensor]: ...
def rms_norm(
    x: Tensor,
    weight: Tensor,
    eps: float = 1e-6,
    *,
    residual: Tensor | None = None,
    offset: float = 0.0,
    cast: Cast = "before_weight",
) -> Any:
    """`x * rsqrt(mean(x * x) + eps) * (offset + weight)`, over the last dimension.

    residual: normalise `x + residual` instead, and return (normalised, x + residual).
    cast: when to round to x's dtype. Llama does "before_weight", so that a wider weight widens the result.
        Gemma and gpt-oss do "after_weight".
    """
    if needs_gradient("rms_norm", x, weight, residual, eps, offset):
        results = _Differentiable.apply(x, weight, residual, constant("eps", eps), constant("offset", offset), cast)
    else:
        results = _forward(x, weight, residual, eps, offset, cast)
    return results[0] if residual is None else tuple(results)


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, residual: Tensor | None, eps: float, offset: float, cast: str
    ) -> tuple[Tensor, ...]:
        results = _forward(x, weight, residual, eps, offset, cast)
        ctx.save_for_backward(x if residual is None else results[1], weight)
        ctx.eps, ctx.offset = eps, offset
        if residual is not None and not (x.requires_grad or residual.requires_grad):
            ctx.mark_non_differentiable(results[1])
        if not torch.compiler.is_compiling():
            ctx.set_materialize_grads(False)  # the last layer's sum goes unused
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, for_sum: Tensor | None = None) -> tuple[Tensor | None, ...]:
        refuse_second_derivative("tilewright.nn.rms_norm")
        needs_x, needs_weight, needs_residual = ctx.needs_input_grad[:3]
        for_weight = None
        if grad is not None:
            x, weight = ctx.saved_tensors
            results = _backward(grad, for_sum, x, weight, ctx.eps, ctx.offset, needs_weight)
            for_sum, for_weight = results[0], results[1] if needs_weight else None
        return for_sum if needs_x else None, for_weight, for_sum if needs_residual else None, None, None, None


@triton.jit
def _summed(values: tl.tuple, DTYPE: tl.constexpr) -> tl.tensor:
    return round_to(values[0] + values[1], DTYPE) if len(values) == 3 else values[0]


@triton.jit
def _inverse_rms(squares: tl.tensor, params: tl.tuple) -> tl.tensor:
    return libdevice.rsqrt(tm.divide(squares, params[0]) + params[1])


@triton.jit
def squares_of_sum(values: tl.tuple, mask: tl.tensor, columns: tl.tensor, params: tl.tuple) -> tl.tuple:
    x = _summed(values, params[3])
    return (tl.sum(x * x, 1, keep_dims=True),)


@triton.jit
def add_rms_norm(values: tl.tuple, statistics: tl.tuple, params: tl.tuple) -> tl.tuple:
    x = _summed(values, params[3])
    normal = round_to(x * _inverse_rms(statistics[0], params), params[4])
    return normal * (values[len(values) - 1] + params[2]), x


@triton.jit
def squares_and_pull(values: tl.tuple, mask: tl.tensor, columns: tl.tensor, params: tl.tuple) -> tl.tuple:
    x, grad, _, weight = values
    return tl.sum(x * x, 1, keep_dims=True), tl.sum(grad * (weight + params[2]) * x, 1, keep_dims=True)


@triton.jit
def add_rms_norm_backward(values: tl.tuple, statistics: tl.tuple, params: tl.tuple) -> tl.tuple:
    """x's gradient, the row's factor, and each element's share of the weight's gradient."""
    x, grad, for_sum, weight = values
    factor = _inverse_rms(statistics[0], params)
    normal = x * factor
    pull = grad * (weight + params[2]) - normal * tm.divide(statistics[1] * factor, params[0])
    return pull * factor + for_sum, factor, grad * normal


_FORWARD = RowOperator(squares_of_sum, states.add, add_rms_norm, start=(0,), shared=1)
_BACKWARD = RowOperator(squares_and_pull, states.add_pairs, add_rms_norm_backward, start=(0, 0), shared=1)


def _result_dtypes(x: Any, weight: Any, residual: Any, cast: str) -> list[torch.dtype]:
    """The normalised rows', and with a residual the sum's."""
    require_floats("residual", x=x, weight=weight, residual=residual)
    require_same_shape(x=x, residual=residual)
    if len({compute_dtype(t.dtype) for t in (x, weight, residual) if t is not None}) > 1:
        raise TypeError("if one of x, weight and residual is float64, all must be")
    if not x.shape or weight.shape != x.shape[-1:]:
        raise ValueError(f"x must be [..., width] and weight [width], not {list(x.shape)} and {list(weight.shape)}")
    if cast not in ("before_weight", "after_weight"):
        raise ValueError(f"cast must be 'before_weight' or 'after_weight', not {cast!r}")
    summed = x.dtype if residual is None else torch.promote_types(x.dtype, residual.dtype)
    normalised = torch.promote_types(summed, weight.dtype) if cast == "before_weight" else summed
    return [normalised] if residual is None else [normalised, summed]


def _params(x: Spec, eps: Number, offset: Number) -> tuple[Scalar, ...]:
    return tuple([Scalar(value, compute_dtype(x.dtype)) for value in (x.shape[-1], eps, offset)])


def _plan_forward(
    p: Planner, x: Spec, weight: Spec, residual: Spec | None, eps: Number, offset: Number, cast: str
) -> list[Spec]:
    outputs = [empty_like(p, x, dtype) for dtype in _result_dtypes(x, weight, residual, cast)]
    summed, last = outputs[1].dtype if residual else x.dtype, len(x.shape) - 1
    roundings = map(tl.constexpr, (summed, summed if cast == "before_weight" else compute_dtype(summed)))
    inputs = [x, residual, weight] if residual else [x, weight]
    rows.launch(p, _FORWARD, outputs, inputs, last, last, (*_params(x, eps, offset), *roundings))
    return outputs


def _fake_forward(x: Tensor, weight: Tensor, residual: Tensor | None, eps: float, offset: float, cast: str) -> Any:
    return [torch.empty_like(x, dtype=dtype) for dtype in _result_dtypes(x, weight, residual, cast)]


def _plan_backward(
    p: Planner, grad: Spec, for_sum: Spec | None, x: Spec, weight: Spec, eps: Number, offset: Number, needs_weight: bool
) -> list[Spec]:
    """Measuring a row again is free while it is in registers, so the forward saves no statistic."""
    _result_dtypes(x, weight, for_sum, "before_weight")
    require_same_shape(x=x, grad=grad)
    compute, last = compute_dtype(x.dtype), len(x.shape) - 1
    for_x, factors = empty_like(p, x, x.dtype), p.empty((*x.shape[:-1], 1), compute)
    sums = [p.empty(weight.shape, weight.dtype)] if needs_weight else []
    inputs = [x, grad, for_sum or Scalar(0, compute), weight]
    if not rows.launch(p, _BACKWARD, [for_x, factors], inputs, last, last, _params(x, eps, offset), sums) and sums:
        terms, start, params = [grad, x, factors], (Scalar(0, compute),) * 2, (tl.constexpr(0),)
        reduction.launch(p, AFFINE_GRADIENTS, sums, terms, range(last), (compute,) * 3, start, params, any_order=True)
    return [for_x, *sums]


def _fake_backward(
    grad: Tensor, for_sum: Tensor | None, x: Tensor, weight: Tensor, eps: float, offset: float, needs_weight: bool
) -> list[Tensor]:
    return [torch.empty_like(x), weight.new_empty(weight.shape)][: 1 + needs_weight]


_forward = library.define(
    "rms_norm",
    "(Tensor x, Tensor weight, Tensor? residual, float eps, float offset, str cast) -> Tensor[]",
    _plan_forward,
    _fake_forward,
)
_backward = library.define(
    "rms_norm_backward",
    "(Tensor grad, Tensor? for_sum, Tensor x, Tensor weight, float eps, float offset, bool needs_weight) -> Tensor[]",
    _plan_backward,
    _fake_backward,
)
