"""`tilewright.moe.experts`: a Mixture-of-Experts layer from its routing on, and its gradients."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tilewright.operators.derivatives import refuse_tangents
from tilewright.operators.exporting import exported, is_exporting
from tilewright.operators.moe import experts_operators as operators
from tilewright.operators.moe.expert_weights import values_and_scales, weight_shape
from tilewright.operators.moe.grouped import grouped_matmul
from tilewright.operators.moe.packed import Weights
from tilewright.operators.moe.sort import sort
from tilewright.operators.product_calls import (
    UserFormula,
    activation_name,
    any_requires_grad,
    autocast,
    in_places,
    require_backward,
)

_TENSORS = 9  # the first of the operators' arguments


def experts(
    x: Tensor,
    gate_up: Weights,
    down: Weights,
    ids: Tensor,
    weights: Tensor,
    *,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    activation: str | UserFormula | Callable[[Tensor], Tensor] = "swiglu",
    interleaved: bool = False,
    transposed: bool = False,
    expected_tokens: int | None = None,
) -> Tensor:
    """Each token's sum, over its slots, of `weight * down(activation(gate_up(x)))` by the slot's expert.

    x: [T, H]. ids, weights: [T, K]. An id outside [0, E) is an empty slot, which adds nothing.
    gate_up, down: [E, 2I, H] and [E, H, I], or with `transposed` [E, H, 2I] and [E, I, H]. They may be packed.
    activation: a name or a `@tilewright.pointwise` function, which is fused. With no gate, 2I is I.
        Any other callable gets the pre-activations [T * K, 2I], sorted by expert and in gate_up's column order.
    interleaved: gate and up alternate, instead of being two halves.
    expected_tokens: for an expert that has any, where routing is uneven. It changes only the speed.
    """
    # Host time counts here, so the arguments are checked by the planner, once for each signature.
    (gate_up, up_scales), (down, down_scales) = values_and_scales(gate_up), values_and_scales(down)
    tensors: tuple[Any, ...] = (x, gate_up, down, gate_up_bias, down_bias)
    if torch._C._is_any_autocast_enabled():
        tensors = tuple([None if tensor is None else autocast(tensor) for tensor in tensors])
    name = activation_name(activation) if isinstance(activation, (str, UserFormula)) else ""
    args = (*tensors, weights, ids, up_scales, down_scales, name, interleaved, transposed, expected_tokens or 0)
    if not name:
        return _around(activation, operators.Arguments(*args))  # type: ignore[arg-type]
    return _exported(*args) if is_exporting() else _apply(*args)


def _apply(*args: Any) -> Tensor:
    refuse_tangents("tilewright.moe.experts", args)
    if torch.is_grad_enabled() and any_requires_grad(*args[:_TENSORS]):
        return _Differentiable.apply(*args)
    return operators.forward(*args, False)[0]


_exported = exported("experts", f"({operators.SCHEMA}) -> Tensor", _apply)


def _around(activation: Any, call: operators.Arguments) -> Tensor:
    """Two grouped products, with a Python callable between them."""
    if not callable(activation):
        raise TypeError(f"activation must be a name or a callable, not {activation!r}")
    routing = sort(call.ids, call.sizes()[0])
    up: Any
    down: Any
    up, down = [
        (w, scales) if scales is not None else w if call.transposed else w.mT
        for w, scales in ((call.gate_up, call.gate_up_scales), (call.down, call.down_scales))
    ]
    before = grouped_matmul(call.x, up, call.gate_up_bias, routing, gather=True, expected_tokens=call.expected)
    if torch.is_grad_enabled():
        # An empty slot's gradient is zero, but zero times an infinite slope would still reach the callable's own
        # parameters. So it sees a copy of a real row there.
        filled = torch.arange(before.shape[0], device=before.device)[:, None] < routing.ends[-1]
        before = torch.where(filled, before, torch.where(filled[:1], before[:1].detach(), 1))
    hidden = activation(before)
    shape = before.shape[0], weight_shape("down", call.down, call.down_scales, call.transposed, call.x.dtype)[2]
    if not isinstance(hidden, Tensor) or tuple(hidden.shape) != shape:
        found = list(hidden.shape) if isinstance(hidden, Tensor) else type(hidden).__name__
        raise ValueError(f"the activation made {found} of {list(before.shape)}, and down takes {list(shape)}")
    hidden = hidden.to(before.dtype)
    return grouped_matmul(
        hidden, down, call.down_bias, routing, scatter=True, row_scale=call.weights, expected_tokens=call.expected
    )


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *args: Any) -> Tensor:
        results = operators.forward(*args, True)
        ctx.save_for_backward(*args[:_TENSORS], *results[2:], results[1])
        ctx.settings = args[_TENSORS:]
        return results[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        *tensors, kept = ctx.saved_tensors
        call, routing = operators.Arguments(*tensors[:_TENSORS], *ctx.settings), tensors[_TENSORS:]
        require_backward("tilewright.moe.experts", call.activation)
        wanted = list(ctx.needs_input_grad[:5])
        results = operators.backward(*call, grad, [kept, *routing], wanted)
        found = in_places(results[1:], wanted)
        # The pre-activations go before the largest gradient comes, unless the graph is retained.
        del kept
        if not torch.compiler.is_compiling():
            ctx.maybe_clear_saved_tensors()
        if wanted[1]:
            found[1] = operators.gate_up_gradient(*call, found[1], routing)
        if call.transposed:
            found[1:3] = [None if gradient is None else gradient.mT for gradient in found[1:3]]
        return (*found, results[0] if ctx.needs_input_grad[5] else None) + (None,) * (len(call) - 6)
