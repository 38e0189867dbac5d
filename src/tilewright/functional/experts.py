"""`tilewright.moe.experts`: a Mixture-of-Experts layer from its routing on, and its gradients."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from tilewright.functional import experts_operators as operators
from tilewright.functional.matmul import any_requires_grad, autocast, require_backward
from tilewright.functional.packed import MXFP4, BlockFP8
from tilewright.functional.pointwise import PointwiseFunction, activation_name, has_tangent

Weights = Tensor | MXFP4 | BlockFP8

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
    activation: str | PointwiseFunction | Callable[[Tensor], Tensor] = "swiglu",
    interleaved: bool = False,
    transposed: bool = False,
    expected_tokens: int | None = None,
) -> Tensor:
    """Each token's sum, over its slots, of `weight * down(activation(gate_up(x)))` by the slot's expert.

    x: [T, H]. ids, weights: [T, K]. An id outside [0, E) is an empty slot, which adds nothing.
    gate_up, down: [E, 2I, H] and [E, H, I], or with `transposed` [E, H, 2I] and [E, I, H]. They may be packed.
    activation: a name or a `@tilewright.pointwise` function, which is fused. With no gate, 2I is I.
    interleaved: gate and up alternate, instead of being two halves.
    expected_tokens: for an expert that has any, where routing is uneven. It changes only the speed.
    """
    # Host time counts here, so the arguments are checked by the planner, once for each signature.
    up_values, up_scales = gate_up if isinstance(gate_up, tuple) else (gate_up, None)
    down_values, down_scales = down if isinstance(down, tuple) else (down, None)
    tensors = (x, up_values, down_values, gate_up_bias, down_bias)
    if torch._C._is_any_autocast_enabled():
        tensors = tuple([None if tensor is None else autocast(tensor) for tensor in tensors])  # type: ignore[assignment]
    name = activation_name(activation)
    args = (*tensors, weights, ids, up_scales, down_scales, name, interleaved, transposed, expected_tokens or 0)
    if forward_ad._current_level >= 0 and any(map(has_tangent, args)):
        raise RuntimeError("tilewright.moe.experts has no forward-mode derivative")
    if torch.is_grad_enabled() and any_requires_grad(*args[:_TENSORS]):
        if any_requires_grad(up_scales, down_scales, *[w[0] for w in (gate_up, down) if isinstance(w, tuple)]):
            raise RuntimeError("packed experts are frozen, and have no gradient; detach their values and scales")
        return _Differentiable.apply(*args)
    return operators.forward(*args, False)[0]


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *args: Any) -> Tensor:
        results = operators.forward(*args, True)
        ctx.save_for_backward(*args[:_TENSORS], *results[1:])
        ctx.settings = args[_TENSORS:]
        return results[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        tensors = ctx.saved_tensors
        call = operators.Arguments(*tensors[:_TENSORS], *ctx.settings)
        require_backward("tilewright.moe.experts", call.activation)
        wanted = list(ctx.needs_input_grad[:5])
        results = operators.backward(*call, grad, list(tensors[_TENSORS:]), wanted)
        found = [results[1 + sum(wanted[:place])] if wanted[place] else None for place in range(5)]
        if call.transposed:
            found[1:3] = [None if gradient is None else gradient.mT for gradient in found[1:3]]
        return (*found, results[0] if ctx.needs_input_grad[5] else None) + (None,) * (len(call) - 6)
