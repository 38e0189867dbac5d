"""Linear layers of one input. Their products add up its gradient, where autograd would take a pass for each sum."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from tilewright.operators import saving
from tilewright.operators.checks import any_requires_grad, autocast
from tilewright.operators.linear_weights import dense, saved_weights, set_packed_aside
from tilewright.operators.packed_linear import packed_project
from tilewright.operators.packed_weight import PackedWeight
from tilewright.operators.tape import recording, taped
from tilewright.operators.tracing import is_traced


def taped_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`F.linear`, which a checkpoint can replay."""
    if is_dynamo_compiling() or not recording.tape:
        return F.linear(x, weight, bias)
    return taped(F.linear, autocast(x), autocast(weight), autocast(bias))


def joint_linears(x: Tensor, layers: Sequence[tuple[Tensor, Tensor | None]]) -> tuple[Tensor, ...]:
    """`F.linear(x, weight, bias)` for each layer."""
    if is_traced():  # a recorded graph would not hold the backward
        return tuple([F.linear(x, *layer) for layer in layers])
    return _Differentiable.apply(autocast(x), *[autocast(t) for layer in layers for t in layer])


def packed_linears(x: Tensor, weights: list[PackedWeight], biases: list[Tensor | None]) -> Sequence[Tensor]:
    """The same for packed weights. The biases have x's dtype, which autocast leaves, and nothing is tracing."""
    if not (torch.is_grad_enabled() and any_requires_grad(x, *biases)):
        return packed_project(x, weights, biases)
    return _Differentiable.apply(x, *[each for layer in zip(weights, biases) for each in layer])


def _linears(x: Tensor, *parameters: Any) -> tuple[Tensor, ...]:
    """With a bias PyTorch's result is a view, which no hook could change once an autograd function had returned it."""
    if type(parameters[0]) is PackedWeight:
        return tuple(packed_project(x, parameters[::2], parameters[1::2]))
    layers = zip(parameters[::2], parameters[1::2])
    return tuple([F.linear(x, w) if b is None else F.linear(x, w, b).detach() for w, b in layers])


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, *parameters: Any) -> tuple[Tensor, ...]:
        saving.save(ctx, [x if any(ctx.needs_input_grad[1::2]) else None, *set_packed_aside(ctx, parameters[::2])])
        ctx.shape = x.shape
        ctx.set_materialize_grads(False)  # an optimizer skips a layer that has no gradient, and not one with zeros
        results = _linears(x, *parameters)
        if tape := recording.tape:
            tape.record(ctx, _linears, (x, *parameters), results)
        return results

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Tensor | None, ...]:
        x, *weights = saving.saved(ctx)
        needs_x, *needs = ctx.needs_input_grad
        grad_x, grad_parameters = None, list[Tensor | None]()
        for grad, weight, needs_weight, needs_bias in zip(grads, saved_weights(ctx, weights), needs[::2], needs[1::2]):
            if grad is None:
                grad_parameters += [None, None]
                continue
            grad = grad.flatten(0, -2) if grad.ndim > 1 else grad[None]
            if needs_x:  # autocast around the backward narrows the first product, and not those in place
                weight = dense(weight, grad.dtype)
                grad_x = (grad @ weight).to(grad.dtype) if grad_x is None else grad_x.addmm_(grad, weight)
            grad_parameters += [
                grad.mT @ x.flatten(0, -2) if needs_weight else None,
                grad.sum(0) if needs_bias else None,
            ]
        return None if grad_x is None else grad_x.view(ctx.shape), *grad_parameters
