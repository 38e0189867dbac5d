"""Linear layers of one input. Their products add up its gradient, where autograd would take a pass for each sum."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tilewright.operators.checks import autocast
from tilewright.operators.tracing import is_traced


def joint_linears(x: Tensor, layers: Sequence[tuple[Tensor, Tensor | None]]) -> tuple[Tensor, ...]:
    """`F.linear(x, weight, bias)` for each layer."""
    if is_traced():  # a recorded graph would not hold the backward
        return tuple([F.linear(x, *layer) for layer in layers])
    return _Differentiable.apply(autocast(x), *[autocast(t) for layer in layers for t in layer])


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, *parameters: Any) -> tuple[Tensor, ...]:
        weights, biases = parameters[::2], parameters[1::2]
        ctx.save_for_backward(x if any(ctx.needs_input_grad[1::2]) else None, *weights)
        ctx.shape = x.shape
        ctx.set_materialize_grads(False)  # an optimizer skips a layer that has no gradient, and not one with zeros
        # With a bias the result is a view, which no hook could then change.
        return tuple([F.linear(x, w) if b is None else F.linear(x, w, b).detach() for w, b in zip(weights, biases)])

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Tensor | None, ...]:
        x, *weights = ctx.saved_tensors
        needs_x, *needs = ctx.needs_input_grad
        grad_x, grad_parameters = None, list[Tensor | None]()
        for grad, weight, needs_weight, needs_bias in zip(grads, weights, needs[::2], needs[1::2]):
            if grad is None:
                grad_parameters += [None, None]
                continue
            grad = grad.flatten(0, -2)
            if needs_x:  # autocast around the backward narrows the first product, and not those in place
                grad_x = (grad @ weight).to(grad.dtype) if grad_x is None else grad_x.addmm_(grad, weight)
            grad_parameters += [
                grad.mT @ x.flatten(0, -2) if needs_weight else None,
                grad.sum(0) if needs_bias else None,
            ]
        return None if grad_x is None else grad_x.view(ctx.shape), *grad_parameters
