"""An MLP's activation, such as `tilewright.nn.swiglu`, alone or with the linear layer that follows it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal, Self

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from tilewright.core import Planner, Spec
from tilewright.core.dtypes import compute_dtype
from tilewright.kernels import mlp_activations
from tilewright.kernels.gemm import activations
from tilewright.kernels.pointwise import tiling as pointwise
from tilewright.operators.activations import GATED, MLP_ACTIVATIONS
from tilewright.operators.checkpointing import is_checkpointed
from tilewright.operators.checks import as_matrix, autocast, require_floats, require_same_shape
from tilewright.operators.define import Case, Declaration, Gradients, Output, Sampler, TensorLike, like
from tilewright.operators.joint_linears import taped_linear


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """Compute `silu(gate) * up`, for tensors of one shape. The backward keeps only those two."""
    return Glu.call(gate, up, "swiglu")


def geglu(gate: Tensor, up: Tensor, approximate: Literal["none", "tanh"] = "none") -> Tensor:
    """Compute `gelu(gate, approximate) * up`, for tensors of one shape. The backward keeps only those two."""
    if approximate not in ("none", "tanh"):
        raise ValueError(f"approximate must be 'none' or 'tanh', not {approximate!r}")
    return Glu.call(gate, up, "geglu" if approximate == "none" else "geglu_tanh")


def glu_linear(gate: Tensor, up: Tensor, weight: Tensor, bias: Tensor | None, activation: str) -> Tensor:
    """`F.linear(activation(gate, up), weight, bias)`, which does not keep the activation for its backward."""
    if not _drops_activation():
        return taped_linear(Glu.call(gate, up, activation), weight, bias)
    return GluLinear.call(gate, up, autocast(weight), autocast(bias), activation)


def merged_glu(gate_up: Tensor, activation: str, *, gate_first: bool = True) -> Tensor:
    """A gated activation of the two halves of the last dimension. Its backward writes one gradient for both."""
    return Activate.call(gate_up, activation, gate_first)


def merged_glu_linear(
    gate_up: Tensor, weight: Tensor, bias: Tensor | None, activation: str, *, gate_first: bool = True
) -> Tensor:
    """`F.linear(merged_glu(gate_up), weight, bias)`, which does not keep the activation for its backward."""
    return _activation_linear(gate_up, weight, bias, activation, gate_first)


def activate(x: Tensor, activation: str) -> Tensor:
    """An activation with no gate, in one launch each way."""
    return Activate.call(x, activation, None)


def activation_linear(x: Tensor, weight: Tensor, bias: Tensor | None, activation: str) -> Tensor:
    """`F.linear(activate(x), weight, bias)`, which does not keep the activation for its backward."""
    return _activation_linear(x, weight, bias, activation, None)


def _activation_linear(x: Tensor, weight: Tensor, bias: Tensor | None, name: str, gate_first: bool | None) -> Tensor:
    if not _drops_activation():
        return taped_linear(Activate.call(x, name, gate_first), weight, bias)
    return ActivationLinear.call(x, autocast(weight), autocast(bias), name, gate_first)


def _drops_activation() -> bool:
    """Whether to keep no activation, so that the backward computes it again.

    A checkpoint keeps it only briefly, and stops its own recomputation before a last product that is PyTorch's.
    """
    return torch.is_grad_enabled() and (is_dynamo_compiling() or not is_checkpointed())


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
        return _linear(Glu.call(self.gate, self.up, self.activation), self.weight, self.bias)

    def backward(self, needs: Any, grads: Sequence[Any], saved: list[Tensor]) -> Gradients:
        grad = as_matrix(grads[0])
        grad_hidden = torch.mm(grad, self.weight).view(self.gate.shape)
        grad_gate, grad_up, *hidden = GluBackward.call(grad_hidden, self.gate, self.up, self.activation, needs.weight)
        del grad_hidden  # to lower peak memory
        return {"gate": grad_gate, "up": grad_up, **_linear_gradients(needs, grad, self.weight, *hidden)}

    def reference(self) -> Tensor:
        return F.linear(GATED[self.activation](self.gate, self.up).to(self.weight.dtype), self.weight, self.bias)

    @classmethod
    def sample(cls, draw: Sampler) -> Self:
        tokens, inner, width = draw.size("tokens"), draw.side("inner"), draw.side("width")
        gate, up = draw.view("gate", (tokens, inner)), draw.view("up", (tokens, inner))
        return cls(gate, up, draw.weights("weight", width, inner), draw.maybe("bias", width), "swiglu")


class Activate(Declaration, name="activate"):
    x: TensorLike
    activation: str
    gate_first: bool | None  # whether the gate is x's first half or its second. None if there is no gate

    cases = (
        Case("activation", activation="gelu_tanh", shape=((512, 4096), (37, 131))),
        Case("merged swiglu", activation="swiglu", shape=((512, 4096), (37, 131))),
    )

    def outputs(self) -> Output:
        x = self.x
        require_floats(x=x)
        names = MLP_ACTIVATIONS if self.gate_first is None else GATED
        if self.activation not in names:
            raise ValueError(f"activation must be one of {', '.join(names)}, not {self.activation!r}")
        if self.gate_first is None:
            return like(x)
        if not x.shape or x.shape[-1] % 2:
            raise ValueError(f"gate_up must be [..., 2 * width], not {list(x.shape)}")
        return Output((*x.shape[:-1], x.shape[-1] // 2), x.dtype)

    def plan(self, p: Planner, out: Spec) -> None:
        inputs = _gate_and_up(self.x, self.gate_first)
        formula = mlp_activations.BY_NAME[self.activation].forward
        pointwise.launch(p, formula, [out], inputs, (compute_dtype(out.dtype),) * (1 + len(inputs)))

    def backward(self, needs: Any, grads: Sequence[Any], saved: list[Tensor]) -> Gradients:
        return {"x": ActivateBackward.call(grads[0], self.x, self.activation, self.gate_first, False)[0]}

    def reference(self) -> Tensor:
        if self.gate_first is None:
            return MLP_ACTIVATIONS[self.activation](self.x)
        return GATED[self.activation](*self.x.tensor_split(2, -1)[:: 1 if self.gate_first else -1])

    @classmethod
    def sample(cls, draw: Sampler) -> Self:
        name, gate_first = _sample_activation(draw)
        *rows, width = draw.shape(least_rank=1)
        x = draw.view("x", (*rows, width * (1 + (name in GATED))), spread=3 * draw.magnitude("x"))
        return cls(x, name, gate_first)


@triton.jit
def activation_backward(grad: tl.tensor, x: tl.tensor, FORWARD: tl.constexpr, BACKWARD: tl.constexpr) -> tl.tuple:
    return BACKWARD(grad, x), FORWARD(x)


class ActivateBackward(Declaration, name="activate_backward"):
    """Returns x's gradient, and then the activation if it is wanted `again`."""

    grad: TensorLike
    x: TensorLike
    activation: str
    gate_first: bool | None
    again: bool

    def outputs(self) -> list[Output]:
        require_same_shape(result=Activate(self.x, self.activation, self.gate_first).outputs(), grad=self.grad)
        return [like(self.x), like(self.grad)][: 1 + self.again]

    def plan(self, p: Planner, grad_x: Spec, *hidden: Spec) -> None:
        outputs = [*_gate_and_up(grad_x, self.gate_first), *hidden]
        inputs = [self.grad, *_gate_and_up(self.x, self.gate_first)]
        dtypes = (compute_dtype(grad_x.dtype),) * (len(outputs) + len(inputs))
        activation = mlp_activations.BY_NAME[self.activation]
        if len(outputs) == 1:
            return pointwise.launch(p, activation.backward, outputs, inputs, dtypes)
        formula = glu_backward if activation.gated else activation_backward
        pointwise.launch(p, formula, outputs, inputs, dtypes, tuple(map(tl.constexpr, activation)))


class ActivationLinear(Declaration, name="activation_linear"):
    x: TensorLike
    weight: TensorLike
    bias: TensorLike | None
    activation: str
    gate_first: bool | None

    def outputs(self) -> Output:
        return Output((*self.x.shape[:-1], self.weight.shape[0]), self.weight.dtype)

    def run(self) -> Tensor:
        return _linear(Activate.call(self.x, self.activation, self.gate_first), self.weight, self.bias)

    def backward(self, needs: Any, grads: Sequence[Any], saved: list[Tensor]) -> Gradients:
        grad, grad_x = as_matrix(grads[0]), None
        hidden: list[Tensor] = []
        if needs.x:
            grad_hidden = torch.mm(grad, self.weight).view(*self.x.shape[:-1], self.weight.shape[1])
            grad_x, *hidden = ActivateBackward.call(grad_hidden, self.x, self.activation, self.gate_first, needs.weight)
            del grad_hidden  # to lower peak memory
        elif needs.weight:
            hidden = [Activate.call(self.x, self.activation, self.gate_first).to(grad.dtype)]
        return {"x": grad_x, **_linear_gradients(needs, grad, self.weight, *hidden)}

    def reference(self) -> Tensor:
        hidden = Activate(self.x, self.activation, self.gate_first).reference()
        return F.linear(hidden.to(self.weight.dtype), self.weight, self.bias)

    @classmethod
    def sample(cls, draw: Sampler) -> Self:
        name, gate_first = _sample_activation(draw)
        tokens, inner, width = draw.size("tokens"), draw.side("inner"), draw.side("width")
        x = draw.view("x", (tokens, inner * (1 + (name in GATED))))
        return cls(x, draw.weights("weight", width, inner), draw.maybe("bias", width), name, gate_first)


def _gate_and_up(x: Spec, gate_first: bool | None) -> list[Spec]:
    """Or x alone, if it has no gate."""
    if gate_first is None:
        return [x]
    last, width = len(x.shape) - 1, x.shape[-1] // 2
    return [x.narrow(last, start, width) for start in ((0, width) if gate_first else (width, 0))]


def _sample_activation(draw: Sampler) -> tuple[str, bool | None]:
    name = draw.pick("activation", [*GATED, *MLP_ACTIVATIONS], costly=True)
    return name, draw.pick("gate_first", (True, False)) if name in GATED else None


def _linear(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    # A compiled graph runs without autocast. With a bias the result is a view, which no hook could then change.
    hidden = hidden if hidden.dtype is weight.dtype else hidden.to(weight.dtype)
    return F.linear(hidden, weight) if bias is None else F.linear(hidden, weight, bias).detach()


def _linear_gradients(needs: Any, grad: Tensor, weight: Tensor, hidden: Any = None) -> Gradients:
    """A transposed weight's gradient is transposed too, or autograd would copy it."""
    grad_weight = None
    if needs.weight:
        hidden = as_matrix(hidden)
        grad_weight = torch.mm(grad.mT, hidden) if weight.stride(1) == 1 else torch.mm(hidden.mT, grad).mT
    return {"weight": grad_weight, "bias": grad.sum(0) if needs.bias else None}
