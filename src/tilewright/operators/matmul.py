"""`tilewright.matmul`: a product with its epilogue in one kernel, and its gradients."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from tilewright.core.dtypes import FP8
from tilewright.kernels.gemm import GemmConfig
from tilewright.kernels.gemm.config import fields_of
from tilewright.operators import matmul_operators as operators
from tilewright.operators.derivatives import refuse_tangents
from tilewright.operators.exporting import exported, is_exporting
from tilewright.operators.library import distinct
from tilewright.operators.matmul_arguments import SCHEMA, Arguments
from tilewright.operators.moe.grouped import KEYWORDS, grouped_matmul
from tilewright.operators.moe.packed import Weights
from tilewright.operators.moe.sort import Routing
from tilewright.operators.product_calls import (
    UserFormula,
    activation_name,
    any_requires_grad,
    autocast,
    pins_as_text,
    require_backward,
)

_TENSORS = 5  # the first of the operators' arguments


def matmul(
    x: Tensor,
    w: Weights,
    bias: Tensor | None = None,
    *,
    activation: str | UserFormula | None = None,
    interleaved: bool = False,
    scale: float | None = None,
    x_scale: Tensor | None = None,
    w_scale: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
    groups: Routing | Tensor | None = None,
    config: GemmConfig | None = None,
    **pins: Any,
) -> Tensor:
    """`activation(scale * x_scale * w_scale * (x @ w) + bias)`, for x [..., K] and w [..., K, N].

    activation: a name, or a `@tilewright.pointwise` function. A gated one takes (gate, up) and halves the width.
    interleaved: gate and up alternate along N, instead of being its two halves.
    x_scale, w_scale: for fp8, in float32. One value, or one for each of x's rows and for each of w's columns.
    config, pins: a GemmConfig, or some of its fields, for the forward product.

    groups: from `tilewright.moe.sort`, or where each group ends. Each group of x's rows meets its own matrix of
        w [E, K, N], which may be packed, and its own row of bias [E, N]. A row in no group gives zeros.
        With w [K, N] the groups divide K, and the result is [E, M, N]. These keywords need `groups`:
    gather=True: x has a row for each token, instead of each sorted slot.
    scatter=True: so has the result, which sums each token's slots.
    row_scale: a factor after the activation, for each slot [T, K] of a routing, or else for each row.
    expected_tokens: rows in a group that has any. It changes only the speed.
    """
    if groups is not None:
        if scale is not None or x_scale is not None or w_scale is not None or out is not None:
            raise ValueError("scale, x_scale, w_scale and out do not go with groups; row_scale does")
        return grouped_matmul(x, w, bias, groups, activation, interleaved, out_dtype, config, **pins)
    if isinstance(w, tuple):
        raise ValueError("packed weights need groups=")
    if pins and (misplaced := [name for name in KEYWORDS if name in pins]):
        raise ValueError(f"{misplaced[0]} needs groups=")
    # Host time counts here, so the arguments are checked by the planner, once for each signature.
    if out is None and torch._C._is_any_autocast_enabled():
        x, w, bias = autocast(x), autocast(w), None if bias is None else autocast(bias)
    if config is not None:
        pins = fields_of(config, pins)
    if scale is not None:
        scale = scale * 1.0  # torch.compile fails on a symbolic float that is first used inside an autograd.Function
    name = None if activation is None else activation_name(activation)
    args = (x, w, bias, x_scale, w_scale, scale, name, interleaved, out_dtype, pins_as_text(pins) if pins else None)
    refuse_tangents("tilewright.matmul", args)
    if out is None:
        return _exported(*args) if is_exporting() else _apply(*args)
    if torch.is_grad_enabled() and any_requires_grad(x, w, bias, x_scale, w_scale, out):
        raise RuntimeError("tilewright.matmul(out=...) has no gradient, but one of its tensors requires grad")
    operators.into(*args, [out])
    return out


def _apply(*args: Any) -> Tensor:
    if torch.is_grad_enabled() and any_requires_grad(*args[:_TENSORS]):
        return _Differentiable.apply(*distinct(*args))
    return operators.new(*args, False)[0]


_exported = exported("matmul", f"({SCHEMA}) -> Tensor", _apply)


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *args: Any) -> Tensor:
        call = Arguments(*args)
        results = operators.new(*args, call.activation is not None)
        needs_x, needs_w = call.x.requires_grad, call.w.requires_grad
        ctx.save_for_backward(call.x if needs_w else None, call.w if needs_x else None, *results[1:])
        ctx.x_shape, ctx.w_shape = call.x.shape, call.w.shape
        ctx.bias_shape = None if call.bias is None else call.bias.shape
        ctx.w_by_columns = call.w.stride(-1) != 1
        ctx.dtype = results[0].dtype if call.x.dtype in FP8 else call.x.dtype
        ctx.quantised = call.x.dtype in FP8 and any_requires_grad(call.x, call.w, call.x_scale, call.w_scale)
        ctx.scale, ctx.activation, ctx.interleaved = call.scale, call.activation, call.interleaved
        return results[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.quantised:
            raise RuntimeError("tilewright.matmul has no gradient for fp8 operands or their scales; detach them")
        x, w, *kept = ctx.saved_tensors
        if kept:
            require_backward("tilewright.matmul", ctx.activation)
            grad = operators.activation_backward(grad, kept[0], ctx.activation, ctx.interleaved, ctx.dtype)
        for_bias = grad.sum_to_size(ctx.bias_shape) if ctx.needs_input_grad[2] else None
        grad = grad.to(ctx.dtype)
        if len(ctx.x_shape) == 1:
            grad, x = grad.unsqueeze(-2), None if x is None else x.unsqueeze(0)
        for_x = None if w is None else _product(grad, w.mT, ctx.scale).sum_to_size(ctx.x_shape)
        for_w = None if x is None else _for_weights(ctx, grad, x)
        return (for_x, for_w, for_bias) + (None,) * (len(Arguments._fields) - 3)


def _for_weights(ctx: Any, grad: Tensor, x: Tensor) -> Tensor:
    if len(ctx.w_shape) == 2:  # the product itself then sums over the batch
        grad, x = grad.flatten(0, -2), x.flatten(0, -2)
    # In w's own layout, or autograd would copy it into that.
    result = _product(grad.mT, x, ctx.scale).mT if ctx.w_by_columns else _product(x.mT, grad, ctx.scale)
    return result.sum_to_size(ctx.w_shape)


def _product(x: Tensor, w: Tensor, scale: float | None) -> Tensor:
    """Free of autocast, which may be on around a backward pass."""
    return _apply(x, w, None, None, None, scale, None, False, None, None)
