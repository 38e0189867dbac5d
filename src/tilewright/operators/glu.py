"""`tilewright.nn.swiglu` and `geglu`, alone or with the linear layer that follows them."""

from __future__ import annotations

from typing import Any, Literal

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from tilewright.aten.copies import empty_like
from tilewright.core import Planner, Spec
from tilewright.core.dtypes import compute_dtype
from tilewright.kernels.gemm import activations
from tilewright.kernels.pointwise import tiling as pointwise
from tilewright.operators import library
from tilewright.operators.derivatives import refuse_second_derivative
from tilewright.operators.layer_calls import (
    linear_result,
    needs_gradient,
    require_floats,
    require_same_shape,
)
from tilewright.operators.product_calls import autocast


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """`silu(gate) * up`, for tensors of one shape."""
    if needs_gradient("swiglu", gate, up):
        return _Differentiable.apply(gate, up, None, None, "swiglu")
    return _forward(gate, up, "swiglu")


def geglu(gate: Tensor, up: Tensor, approximate: Literal["none", "tanh"] = "none") -> Tensor:
    """`gelu(gate, approximate) * up`, for tensors of one shape."""
    if approximate not in ("none", "tanh"):
        raise ValueError(f"approximate must be 'none' or 'tanh', not {approximate!r}")
    activation = "geglu" if approximate == "none" else "geglu_tanh"
    if needs_gradient("geglu", gate, up):
        return _Differentiable.apply(gate, up, None, None, activation)
    return _forward(gate, up, activation)


def glu_linear(gate: Tensor, up: Tensor, weight: Tensor, bias: Tensor | None, activation: str) -> Tensor:
    """`F.linear(activation(gate, up), weight, bias)`, which does not keep the activation for its backward."""
    if needs_gradient(activation, gate, up, weight, bias):
        return _Differentiable.apply(gate, up, autocast(weight), None if bias is None else autocast(bias), activation)
    return F.linear(_forward(gate, up, activation), weight, bias)


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, gate: Tensor, up: Tensor, weight: Tensor | None, bias: Tensor | None, activation: str
    ) -> Tensor:
        ctx.save_for_backward(gate, up, weight)
        ctx.activation = activation
        hidden = _forward(gate, up, activation)
        return hidden if weight is None else linear_result(hidden, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative(f"tilewright.nn.{ctx.activation}")
        gate, up, weight = ctx.saved_tensors
        if weight is None:
            return *_backward(grad, gate, up, ctx.activation, False), None, None, None
        needs_weight, needs_bias = ctx.needs_input_grad[2:4]
        grad = _as_matrix(grad)
        results = _backward(torch.mm(grad, weight).view(gate.shape), gate, up, ctx.activation, needs_weight)
        for_weight = torch.mm(grad.mT, _as_matrix(results[2])) if needs_weight else None
        return results[0], results[1], for_weight, grad.sum(0) if needs_bias else None, None


def _as_matrix(x: Tensor) -> Tensor:
    return x.unsqueeze(0).flatten(0, -2)


@triton.jit
def glu_backward(
    grad: tl.tensor, gate: tl.tensor, up: tl.tensor, FORWARD: tl.constexpr, BACKWARD: tl.constexpr
) -> tl.tuple:
    for_gate, for_up = BACKWARD(grad, gate, up)
    return for_gate, for_up, FORWARD(gate, up)


def _result_dtype(gate: Any, up: Any, activation: str) -> torch.dtype:
    require_floats(gate=gate, up=up)
    require_same_shape(gate=gate, up=up)
    if not activations.named(activation).gated:
        raise ValueError(f"{activation} is not a gated activation")
    return torch.promote_types(gate.dtype, up.dtype)


def _plan_forward(p: Planner, gate: Spec, up: Spec, activation: str) -> Spec:
    out = empty_like(p, gate, _result_dtype(gate, up, activation))
    pointwise.launch(p, activations.named(activation).forward, [out], [gate, up], (compute_dtype(out.dtype),) * 3)
    return out


def _fake_forward(gate: Tensor, up: Tensor, activation: str) -> Tensor:
    return torch.empty_like(gate, dtype=_result_dtype(gate, up, activation))


def _plan_backward(p: Planner, grad: Spec, gate: Spec, up: Spec, activation: str, again: bool) -> list[Spec]:
    """Both gradients, and if asked the activation `again`."""
    compute = compute_dtype(_result_dtype(gate, up, activation))
    require_same_shape(gate=gate, grad=grad)
    outputs = [empty_like(p, x, x.dtype) for x in (gate, up, grad)[: 2 + again]]
    functions = tuple(map(tl.constexpr, activations.named(activation)))
    pointwise.launch(p, glu_backward, outputs, [grad, gate, up], (compute,) * (len(outputs) + 3), functions)
    return outputs


def _fake_backward(grad: Tensor, gate: Tensor, up: Tensor, activation: str, again: bool) -> list[Tensor]:
    return [torch.empty_like(x) for x in (gate, up, grad)[: 2 + again]]


_forward = library.define("glu", "(Tensor gate, Tensor up, str activation) -> Tensor", _plan_forward, _fake_forward)
_backward = library.define(
    "glu_backward",
    "(Tensor grad, Tensor gate, Tensor up, str activation, bool again) -> Tensor[]",
    _plan_backward,
    _fake_backward,
)
