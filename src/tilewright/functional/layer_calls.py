"""What the fused layers do around their operators. Host time counts, so all other checks are the planners'."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from tilewright.core import Planner, Spec
from tilewright.core.dtypes import FLOATS, short_name
from tilewright.core.layout import like_strides
from tilewright.functional.pointwise import has_tangent


def needs_gradient(layer: str, *tensors: Tensor | None) -> bool:
    if forward_ad._current_level >= 0 and any(map(has_tangent, tensors)):
        raise RuntimeError(f"tilewright.nn.{layer} has no forward-mode derivative")
    if torch.is_grad_enabled():
        for x in tensors:
            if getattr(x, "requires_grad", False):
                return True
    return False


def refuse_second_derivative(layer: str) -> None:
    if torch.is_grad_enabled():
        raise RuntimeError(f"tilewright.nn.{layer} has no second derivative, so no create_graph=True")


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


def empty_like(p: Planner, x: Spec, dtype: torch.dtype) -> Spec:
    return p.empty(x.shape, dtype, like_strides(x))
