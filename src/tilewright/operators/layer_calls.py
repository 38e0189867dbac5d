"""What the fused layers do around their operators. Host time counts, so all other checks are the planners'."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tilewright.core import Spec
from tilewright.core.dtypes import FLOATS, short_name
from tilewright.operators.derivatives import refuse_tangents


def needs_gradient(layer: str, *arguments: Any) -> bool:
    refuse_tangents(f"tilewright.nn.{layer}", arguments)
    if torch.is_grad_enabled():
        for x in arguments:
            if isinstance(x, Tensor) and x.requires_grad:
                return True
    return False


def constant(name: str, number: Any) -> Any:
    """A number, or None, on its way into an autograd.Function."""
    if isinstance(number, Tensor) and number.requires_grad:
        raise RuntimeError(f"{name} gets no gradient, and this one requires grad; pass a Python number")
    # torch.compile fails on a symbolic float that is first used inside the Function.
    return None if number is None else number * 1.0


def linear_result(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`F.linear` for an autograd.Function to return. With a bias it gives a view, which no hook could then change."""
    return F.linear(x, weight) if bias is None else F.linear(x, weight, bias).detach()


def require_floats(optional: str = "", /, **tensors: Any) -> None:
    """The one that is `optional` may be None."""
    for name, x in tensors.items():
        if x is None and name == optional:
            continue
        if not isinstance(x, (Spec, Tensor)):
            raise TypeError(f"{name} must be a tensor, not {type(x).__name__}")
        if x.dtype not in FLOATS:
            raise TypeError(f"{name} must be a float of 16 to 64 bits, not {short_name(x.dtype)}")


def require_same_shape(**tensors: Any) -> None:
    (first, model), *others = tensors.items()
    for name, x in others:
        if x is not None and x.shape != model.shape:
            raise ValueError(f"{name} must have the shape of {first}, {list(model.shape)}, not {list(x.shape)}")
