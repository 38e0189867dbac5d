"""Activations as operators take them: by name, as a user's formula, and in plain PyTorch for the references."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tilewright.kernels.gemm import activations
from tilewright.operators.cases import Sampler
from tilewright.operators.derivatives import refuse_second_derivative


class UserFormula:
    """A `@tilewright.pointwise` function, as a product sees it."""

    _activation: str | None  # its registered name, if it fits an epilogue


def activation_name(activation: str | UserFormula) -> str:
    """What an operator takes in the place of an activation, for its planner to give to `activations.named`."""
    if isinstance(activation, str):
        return activation
    if not isinstance(activation, UserFormula) or activation._activation is None:
        given = getattr(activation, "__name__", type(activation).__name__)
        raise TypeError(
            f"activation must be a name ({', '.join(activations.BUILT_IN)}), or a @tilewright.pointwise function of "
            f"(x) or (gate, up) with no constants and no out_dtype, not {given!r}"
        )
    return activation._activation


def require_backward(owner: str, activation: str) -> None:
    refuse_second_derivative(f"{owner} with an activation")
    if activations.named(activation).backward is None:
        name = activation.partition("(")[0]
        raise RuntimeError(f"{name} has no backward formula; attach one with @{name}.backward")


def _clamped_swiglu(gate: Tensor, up: Tensor) -> Tensor:
    gate = gate.clamp(max=7)
    return (up.clamp(-7, 7) + 1) * gate * torch.sigmoid(1.702 * gate)


UNGATED: dict[str, Callable[..., Tensor]] = {
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "silu": F.silu,
}
MLP_ACTIVATIONS: dict[str, Callable[..., Tensor]] = {
    **UNGATED,
    "relu2": lambda x: F.relu(x).square(),
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
}
GATED: dict[str, Callable[..., Tensor]] = {
    "swiglu": lambda gate, up: F.silu(gate) * up,
    "reglu": lambda gate, up: F.relu(gate) * up,
    "geglu": lambda gate, up: F.gelu(gate) * up,
    "geglu_tanh": lambda gate, up: F.gelu(gate, approximate="tanh") * up,
    "clamped_swiglu": _clamped_swiglu,
}


def plain_activation(x: Tensor, activation: str | None, interleaved: bool) -> Tensor:
    if activation in GATED:
        return GATED[activation](*((x[..., 0::2], x[..., 1::2]) if interleaved else x.tensor_split(2, -1)))
    return UNGATED[activation](x) if activation else x


def sample_activation(draw: Sampler, *others: None) -> tuple[Any, bool, int]:
    """A name or one of `others`, `interleaved`, and how many columns of the product make one of the result."""
    name = draw.pick("activation", (*others, *GATED, *UNGATED), costly=True, usually=0.3)
    return name, name in GATED and draw.flag("interleaved"), 1 + (name in GATED)
