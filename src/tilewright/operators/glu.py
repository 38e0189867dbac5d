"""`tilewright.nn.swiglu` and `geglu`, alone or with the linear layer that follows them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal, Self

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from tilewright.core import Planner, Spec
from tilewright.core.dtypes import compute_dtype
from tilewright.kernels.gemm import activations
from tilewright.kernels.pointwise import tiling as pointwise
from tilewright.operators.activations import GATED
from tilewright.operators.checks import autocast, require_floats, require_same_shape
from tilewright.operators.define import Case, Declaration, Gradients, Output, Sampler, TensorLike, like


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """`silu(gate) * up`, for tensors of one shape."""
    return Glu.call(gate, up, "swiglu")


def geglu(gate: Tensor, up: Tensor, approximate: Literal["none", "tanh"] = "none") -> Tensor:
    """`gelu(gate, approximate) * up`, for tensors of one shape."""
    if approximate not in ("none", "tanh"):
        raise ValueError(f"approximate must be 'none' or 'tanh', not {approximate!r}")
    return Glu.call(gate, up, "geglu" if approximate == "none" else "geglu_tanh")


def glu_linear(gate: Tensor, up: Tensor, weight: Tensor, bias: Tensor | None, activation: str) -> Tensor:
    """`F.linear(activation(gate, up), weight, bias)`, which does not keep the activation for its backward."""
    if not torch.is_grad_enabled():
        return F.linear(Glu.call(gate, up, activation), weight, bias)
    return GluLinear.call(gate, up, autocast(weight), autocast(bias), activation)


class Glu(Declaration, name="glu"):
    gate: TensorLike
    up: TensorLike
    activation: str

    cases = (Case("swiglu", shape=((512, 4096), (37, 131))),)

    def outputs(self) -> Output:
        require_floats(gate=self.gate, up=self.up)
        require_same_shape(gate=self.gate, up=self.up)
        if not activations.named(self.activation).gated:
            raise ValueError(f"{self.activation} is not a gated activation")
        return like(self.gate, torch.promote_types(self.gate.dtype, self.up.dtype))

    def plan(self, p: Planner, out: Spec) -> None:
        formula = activations.named(self.activation).forward
        pointwise.launch(p, formula, [out], [self.gate, self.up], (compute_dtype(out.dtype),) * 3)

    def backward(self, needs: Any, grads: Sequence[Any], saved: list[Tensor]) -> Gradients:
        grad_gate, grad_up = GluBackward.call(grads[0], self.gate, self.up, self.activation, False)
        return {"gate": grad_gate, "up": grad_up}

    def reference(self) -> Tensor:
        return GATED[self.activation](self.gate, self.up)

    @classmethod
    def sample(cls, draw: Sampler) -> Self:
        gate = draw.view("gate", shape := draw.shape(), spread=3 * draw.magnitude("gate"))
        return cls(gate, draw.view("up", shape, draw.wide("up")), draw.pick("activation", [*GATED], costly=True))


@triton.jit
def glu_backward(
    grad: tl.tensor, gate: tl.tensor, up: tl.tensor, FORWARD: tl.constexpr, BACKWARD: tl.constexpr
) -> tl.tuple:
    grad_gate, grad_up = BACKWARD(grad, gate, up)
    return grad_gate, grad_up, FORWARD(gate, up)


class GluBackward(Declaration, name="glu_backward"):
    """Returns both gradients, and then the activation if it is wanted `again`."""

    grad: TensorLike
    gate: TensorLike
    up: TensorLike
    activation: str
    again: bool

    def outputs(self) -> list[Output]:
        Glu(self.gate, self.up, self.activation).outputs()
        require_same_shape(gate=self.gate, grad=self.grad)
        return [like(x) for x in (self.gate, self.up, self.grad)[: 2 + self.again]]

    def plan(self, p: Planner, *outputs: Spec) -> None:
        dtypes = (compute_dtype(torch.promote_types(self.gate.dtype, self.up.dtype)),) * (len(outputs) + 3)
        functions = tuple(map(tl.constexpr, activations.named(self.activation)))
        pointwise.launch(p, glu_backward, outputs, [self.grad, self.gate, self.up], dtypes, functions)


class GluLinear(Declaration, name="glu_linear"):
    gate: TensorLike
    up: TensorLike
    weight: TensorLike
    bias: TensorLike | None
    activation: str

    def outputs(self) -> Output:
        return Output((*self.gate.shape[:-1], self.weight.shape[0]), self.weight.dtype)

    def run(self) -> Tensor:
        hidden = Glu.call(self.gate, self.up, self.activation)
        # A compiled graph runs without autocast. With a bias the result is a view, which no hook could then change.
        hidden = hidden if hidden.dtype is self.weight.dtype else hidden.to(self.weight.dtype)
        return F.linear(hidden, self.weight) if self.bias is None else F.linear(hidden, self.weight, self.bias).detach()

    def backward(self, needs: Any, grads: Sequence[Any], saved: list[Tensor]) -> Gradients:
        grad = _as_matrix(grads[0])
        grad_hidden = torch.mm(grad, self.weight).view(self.gate.shape)
        grad_gate, grad_up, *hidden = GluBackward.call(grad_hidden, self.gate, self.up, self.activation, needs.weight)
        del grad_hidden  # to lower peak memory
        grad_weight = torch.mm(grad.mT, _as_matrix(hidden[0])) if needs.weight else None
        return {"gate": grad_gate, "up": grad_up, "weight": grad_weight, "bias": grad.sum(0) if needs.bias else None}

    def reference(self) -> Tensor:
        return F.linear(GATED[self.activation](self.gate, self.up).to(self.weight.dtype), self.weight, self.bias)

    @classmethod
    def sample(cls, draw: Sampler) -> Self:
        tokens, inner, width = draw.size("tokens"), draw.side("inner"), draw.side("width")
        gate, up = draw.view("gate", (tokens, inner)), draw.view("up", (tokens, inner))
        return cls(gate, up, draw.weights("weight", width, inner), draw.maybe("bias", width), "swiglu")


def _as_matrix(x: Tensor) -> Tensor:
    return x.unsqueeze(0).flatten(0, -2)
