"""The derivatives that our own functions lack. Each must raise, or its gradient would be zero in silence."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch.autograd import forward_ad


def refuse_tangents(owner: str, arguments: Iterable[Any]) -> None:
    if forward_ad._current_level >= 0 and any(map(_has_tangent, arguments)):
        raise RuntimeError(f"{owner} has no forward-mode derivative")


def refuse_second_derivative(owner: str) -> None:
    """For a backward, where gradients are on only under `create_graph`."""
    if torch.is_grad_enabled():
        raise RuntimeError(f"{owner} has no second derivative, so no create_graph=True")


def _has_tangent(x: Any) -> bool:
    return isinstance(x, torch.Tensor) and forward_ad.unpack_dual(x).tangent is not None
