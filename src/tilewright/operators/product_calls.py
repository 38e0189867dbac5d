"""What the functions that multiply matrices do around their operators: autocast, pins, checks and messages."""

from __future__ import annotations

import ast
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tilewright.core.dtypes import short_name
from tilewright.kernels.gemm import activations
from tilewright.operators.derivatives import refuse_second_derivative

PRODUCT_TRAITS = {"accumulates": True, "multiplies_matrices": True}
_AUTOCAST_FROM = (torch.float32, torch.float16, torch.bfloat16)


def described(x: Any) -> str:
    return f"{short_name(x.dtype)} {list(x.shape)}"


def pins_from_text(pins: str | None) -> dict[str, Any]:
    try:
        return ast.literal_eval(pins) if pins else {}
    except (ValueError, SyntaxError):
        raise TypeError(f"a pin takes a plain Python value, and these are {pins}") from None


def pins_as_text(pins: dict[str, Any]) -> str:
    return repr(_specialised(pins) if torch.compiler.is_compiling() else pins)


def _specialised(value: Any) -> Any:
    """With dynamic shapes torch.compile makes symbols of integers, and a pin must be a constant of the graph."""
    if isinstance(value, dict):
        return {name: _specialised(item) for name, item in value.items()}
    if isinstance(value, (tuple, list)):
        return tuple([_specialised(item) for item in value])
    return operator.index(value) if type(value) is int else value


def any_requires_grad(*tensors: Any) -> bool:
    for x in tensors:  # noqa: SIM110 (any() takes twice as long)
        if x is not None and getattr(x, "requires_grad", False):
            return True
    return False


def in_places(gradients: Sequence[Tensor], wanted: Sequence[bool]) -> list[Tensor | None]:
    """An operator returns only the gradients that are wanted."""
    return [gradients[sum(wanted[:place])] if asked else None for place, asked in enumerate(wanted)]


def autocast(x: Tensor) -> Tensor:
    device_type = x.device.type
    if x.dtype in _AUTOCAST_FROM and device_type != "meta" and torch.is_autocast_enabled(device_type):
        return x.to(torch.get_autocast_dtype(device_type))
    return x


def require_backward(owner: str, activation: str) -> None:
    refuse_second_derivative(f"{owner} with an activation")
    if activations.named(activation).backward is None:
        name = activation.partition("(")[0]
        raise RuntimeError(f"{name} has no backward formula; attach one with @{name}.backward")


class UserFormula:
    """A `@tilewright.pointwise` function, as a product sees it."""

    _activation: str | None  # its registered name, if it fits an epilogue


def activation_name(activation: str | UserFormula) -> str:
    """What an operator takes in the place of an activation, for its planner to give to `activations.named`."""
    if isinstance(activation, str):
        return activation
    if not isinstance(activation, UserFormula) or activation._activation is None:
        raise TypeError(
            "activation must be a name, or a @tilewright.pointwise function of (x) or (gate, up) with no constants "
            f"and no out_dtype, not {getattr(activation, '__name__', activation)!r}"
        )
    return activation._activation
