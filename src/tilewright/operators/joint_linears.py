"""Linear layers of one input. Their products add up its gradient, where autograd would take a pass for each sum."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tilewright.operators.layer_calls import linear_result
from tilewright.operators.product_calls import autocast


def joint_linears(x: Tensor, layers: Sequence[tuple[Tensor, Tensor | None]]) -> tuple[Tensor, ...]:
    """`F.linear(x, weight, bias)` for each layer."""
    return _Differentiable.apply(autocast(x), *[None if t is None else autocast(t) for layer in layers for t in layer])


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, *parameters: Any) -> tuple[Tensor, ...]:
        weights, biases = parameters[::2], parameters[1::2]
        ctx.save_for_backward(x if any(ctx.needs_input_grad[1::2]) else None, *weights)
        ctx.shape = x.shape
        return tuple([linear_result(x, weight, bias) for weight, bias in zip(weights, biases)])

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        x, *weights = ctx.saved_tensors
        needs_x, *needs = ctx.needs_input_grad
        for_x, for_parameters = None, []
        for grad, weight, needs_weight, needs_bias in zip(grads, weights, needs[::2], needs[1::2]):
            grad = grad.flatten(0, -2)
            if needs_x:  # autocast around the backward narrows the first product, and not those in place
                for_x = (grad @ weight).to(grad.dtype) if for_x is None else for_x.addmm_(grad, weight)
            for_parameters += [
                grad.mT @ x.flatten(0, -2) if needs_weight else None,
                grad.sum(0) if needs_bias else None,
            ]
        return None if for_x is None else for_x.view(ctx.shape), *for_parameters
