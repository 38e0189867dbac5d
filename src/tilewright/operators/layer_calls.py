"""What the fused layers do around their operators. Host time counts, so all other checks are the planners'."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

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
