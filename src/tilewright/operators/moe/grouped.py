"""`tilewright.matmul` with groups, and its gradients."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from tilewright.kernels.gemm.config import GemmConfig, fields_of
from tilewright.operators.derivatives import refuse_second_derivative, refuse_tangents
from tilewright.operators.exporting import exported, is_exporting
from tilewright.operators.moe import grouped_operators as operators
from tilewright.operators.moe.expert_weights import values_and_scales
from tilewright.operators.moe.packed import Weights
from tilewright.operators.moe.sort import Routing
from tilewright.operators.product_calls import (
    UserFormula,
    activation_name,
    any_requires_grad,
    autocast,
    in_places,
    pins_as_text,
    require_backward,
)

# `matmul` takes these among its pins, because each keyword in its signature costs every dense call a lookup.
KEYWORDS = ("gather", "scatter", "row_scale", "expected_tokens")
_TENSORS = 9  # the first of the operators' arguments
_WITH_GRADIENTS = 4


def grouped_matmul(
    x: Tensor,
    w: Weights,
    bias: Tensor | None,
    groups: Routing | Tensor,
    activation: str | UserFormula | None = None,
    interleaved: bool = False,
    out_dtype: torch.dtype | None = None,
    config: GemmConfig | None = None,
    *,
    gather: bool = False,
    scatter: bool = False,
    row_scale: Tensor | None = None,
    expected_tokens: int | None = None,
    **pins: Any,
) -> Tensor:
    if not isinstance(groups, (Routing, Tensor)):
        raise TypeError(
            f"groups must come from tilewright.moe.sort or be a tensor of ends, not {type(groups).__name__}"
        )
    tables = groups._tensors if isinstance(groups, Routing) else [groups, None, None, None]
    w, scales = values_and_scales(w)
    if torch._C._is_any_autocast_enabled():
        x, w, bias = autocast(x), autocast(w), None if bias is None else autocast(bias)
    if config is not None:
        pins = fields_of(config, pins)
    name = None if activation is None else activation_name(activation)
    settings = gather, scatter, name, interleaved, out_dtype, expected_tokens or 0, pins_as_text(pins) if pins else None
    return (_exported if is_exporting() else _apply)(x, w, bias, row_scale, scales, *tables, *settings)


def _apply(*args: Any) -> Tensor:
    refuse_tangents("tilewright.matmul", args)
    if torch.is_grad_enabled() and any_requires_grad(*args[:_WITH_GRADIENTS]):
        return _Differentiable.apply(*args)
    return operators.forward(*args, False)[0]


_exported = exported("grouped_matmul", f"({operators.SCHEMA}) -> Tensor", _apply)


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *args: Any) -> Tensor:
        call = operators.Arguments(*args)
        results = operators.forward(*args, call.activation is not None or call.row_scale is not None)
        ctx.save_for_backward(*args[:_TENSORS], *results[1:])
        ctx.settings = args[_TENSORS:]
        return results[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative("tilewright.matmul with groups")
        tensors, wanted = ctx.saved_tensors, list(ctx.needs_input_grad[:_WITH_GRADIENTS])
        call = operators.Arguments(*tensors[:_TENSORS], *ctx.settings)
        grad = grad.to(call.x.dtype)
        if call.has_ragged_depth:
            found = [
                _by_rows(call.w, grad.mT, call.ends).mT if wanted[0] else None,
                _by_rows(call.x.mT, grad, call.ends) if wanted[1] else None,
            ]
        else:
            if call.activation is not None:
                require_backward("tilewright.matmul", call.activation)
            results = operators.backward(*call, grad, tensors[_TENSORS] if len(tensors) > _TENSORS else None, wanted)
            found = in_places(results, wanted)
            found[1] = None if found[1] is None else found[1].mT
        return (*found,) + (None,) * (len(call) - len(found))


def _by_rows(x: Tensor, w: Tensor, ends: Tensor) -> Tensor:
    """Free of autocast, which may be on around a backward pass."""
    return _apply(x, w, None, None, None, ends, None, None, None, False, False, None, False, None, 0, None)
