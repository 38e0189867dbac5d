"""`tilewright.matmul`: a product with its epilogue in one kernel, and its gradients."""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from tilewright.core.dtypes import FP8
from tilewright.functional import matmul_operators as operators
from tilewright.functional.matmul_arguments import Arguments
from tilewright.functional.pointwise import PointwiseFunction, activation_name, has_tangent
from tilewright.templates.gemm import GemmConfig, activations
from tilewright.templates.gemm.config import fields_of

_AUTOCAST_FROM = (torch.float32, torch.float16, torch.bfloat16)


def matmul(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    *,
    activation: str | PointwiseFunction | None = None,
    interleaved: bool = False,
    scale: float | None = None,
    x_scale: Tensor | None = None,
    w_scale: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
    config: GemmConfig | None = None,
    **pins: Any,
) -> Tensor:
    """`activation(scale * x_scale * w_scale * (x @ w) + bias)`, for x [..., K] and w [..., K, N].

    activation: a name, or a `@tilewright.pointwise` function. A gated one takes (gate, up) and halves the width.
    interleaved: gate and up alternate along N, instead of being its two halves.
    x_scale, w_scale: for fp8, in float32. One value, or one for each of x's rows and for each of w's columns.
    config, pins: a GemmConfig, or some of its fields, for the forward product.
    """
    # Host time counts here, so the arguments are checked by the planner, once for each signature.
    if out is None and torch._C._is_any_autocast_enabled():
        x, w, bias = autocast(x), autocast(w), None if bias is None else autocast(bias)
    if config is not None:
        pins = fields_of(config, pins)
    if scale is not None:
        scale = scale * 1.0  # torch.compile fails on a symbolic float that is first used inside an autograd.Function
    name = None if activation is None else activation_name(activation)
    args = (x, w, bias, x_scale, w_scale, scale, name, interleaved, out_dtype, _as_text(pins) if pins else None)
    if forward_ad._current_level >= 0 and any(map(has_tangent, args)):
        raise RuntimeError("tilewright.matmul has no forward-mode derivative")
    if torch.is_grad_enabled() and any_requires_grad(x, w, bias, x_scale, w_scale, out):
        if out is not None:
            raise RuntimeError("tilewright.matmul(out=...) has no gradient, but one of its tensors requires grad")
        return _Differentiable.apply(*args)
    if out is None:
        return operators.new(*args, False)[0]
    operators.into(*args, [out])
    return out


def _as_text(pins: dict[str, Any]) -> str:
    return repr(_specialised(pins) if torch.compiler.is_compiling() else pins)


def _specialised(value: Any) -> Any:
    """With dynamic shapes torch.compile makes symbols of integers, and a pin must be a constant of the graph."""
    if isinstance(value, dict):
        return {name: _specialised(item) for name, item in value.items()}
    if isinstance(value, (tuple, list)):
        return tuple([_specialised(item) for item in value])
    return operator.index(value) if type(value) is int else value


def any_requires_grad(*tensors: Any) -> bool:
    for x in tensors:  # noqa: SIM110 (any() takes twice as long)
        if x is not None and getattr(x, "requires_grad", False):
            return True
    return False


def autocast(x: Tensor) -> Tensor:
    device_type = x.device.type
    if x.dtype in _AUTOCAST_FROM and device_type != "meta" and torch.is_autocast_enabled(device_type):
        return x.to(torch.get_autocast_dtype(device_type))
    return x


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


def require_backward(owner: str, activation: str) -> None:
    if torch.is_grad_enabled():
        raise RuntimeError(f"{owner} with an activation has no second derivative, so no create_graph=True")
    if activations.named(activation).backward is None:
        name = activation.partition("(")[0]
        raise RuntimeError(f"{name} has no backward formula; attach one with @{name}.backward")


def _for_weights(ctx: Any, grad: Tensor, x: Tensor) -> Tensor:
    if len(ctx.w_shape) == 2:  # the product itself then sums over the batch
        grad, x = grad.flatten(0, -2), x.flatten(0, -2)
    # In w's own layout, or autograd would copy it into that.
    result = _product(grad.mT, x, ctx.scale).mT if ctx.w_by_columns else _product(x.mT, grad, ctx.scale)
    return result.sum_to_size(ctx.w_shape)


def _product(x: Tensor, w: Tensor, scale: float | None) -> Tensor:
    """Free of autocast, which may be on around a backward pass."""
    args = (x, w, None, None, None, scale, None, False, None, None)
    if torch.is_grad_enabled() and any_requires_grad(x, w):
        return _Differentiable.apply(*args)
    return operators.new(*args, False)[0]
