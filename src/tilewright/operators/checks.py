"""What our functions share around their operators: checks of arguments, their messages, and autocast."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tilewright.core.dtypes import FLOATS, UP_TO_FLOAT32, compute_dtype, short_name
from tilewright.operators.tape import taped


def described(x: Any) -> str:
    return f"{short_name(x.dtype)} {list(x.shape)}"


def require_tensors(**values: Any) -> None:
    for name, x in values.items():
        if not isinstance(x, Tensor):
            raise TypeError(f"{name} must be a tensor, not {type(x).__name__}")


def require_floats(**tensors: Any) -> None:
    for name, x in tensors.items():
        if x is not None and x.dtype not in FLOATS:
            raise TypeError(f"{name} must be a float of 16 to 64 bits, not {short_name(x.dtype)}")


def require_one_compute_dtype(**tensors: Any) -> None:
    if len({compute_dtype(x.dtype) for x in tensors.values() if x is not None}) > 1:
        *firsts, last = tensors
        raise TypeError(f"if one of {', '.join(firsts)} and {last} is float64, all must be")


def require_same_shape(**tensors: Any) -> None:
    (first, model), *others = tensors.items()
    for name, x in others:
        if x is not None and x.shape != model.shape:
            raise ValueError(f"{name} must have the shape of {first}, {list(model.shape)}, not {list(x.shape)}")


def checked_sum_dtype(x: Any, residual: Any, **affine: Any) -> torch.dtype:
    """Checks the tensors of a norm over the last dimension, and returns the dtype of `x + residual`."""
    tensors = {"x": x, **affine, "residual": residual}
    require_floats(**tensors)
    require_same_shape(x=x, residual=residual)
    require_one_compute_dtype(**tensors)
    if not x.shape:
        raise ValueError("x must be [..., width], not a 0-d tensor")
    for name, t in affine.items():
        if t is not None and t.shape != x.shape[-1:]:
            raise ValueError(f"x must be [..., width] and {name} [width], not {list(x.shape)} and {list(t.shape)}")
    return x.dtype if residual is None else torch.promote_types(x.dtype, residual.dtype)


def any_requires_grad(*tensors: Any) -> bool:
    for x in tensors:  # noqa: SIM110 (any() takes twice as long)
        if x is not None and getattr(x, "requires_grad", False):
            return True
    return False


def as_matrix(x: Tensor) -> Tensor:
    """[..., width] as [rows, width], also where x has one dimension or no elements."""
    return x.unsqueeze(0).flatten(0, -2)


def as_dtype(x: Any, dtype: torch.dtype) -> Any:
    """`to` costs a microsecond even when it has nothing to do."""
    return x if x is None or x.dtype == dtype else taped(Tensor.to, x, dtype)


def in_places(gradients: Sequence[Tensor], wanted: Sequence[bool]) -> list[Tensor | None]:
    """An operator returns only the gradients that are wanted."""
    return [gradients[sum(wanted[:place])] if asked else None for place, asked in enumerate(wanted)]


def ambient_autocast_dtype(device_type: str) -> torch.dtype | None:
    is_on = device_type != "meta" and torch.is_autocast_enabled(device_type)
    return torch.get_autocast_dtype(device_type) if is_on else None


def autocast_dtype(x: Tensor) -> torch.dtype:
    ambient = ambient_autocast_dtype("cuda" if x.is_cuda else x.device.type)  # `device.type` builds a new string
    return ambient if ambient and x.dtype in UP_TO_FLOAT32 else x.dtype


def autocast(x: Any) -> Any:
    """What is not a tensor passes, for the operator to accept or refuse."""
    return taped(Tensor.to, x, dtype) if isinstance(x, Tensor) and (dtype := autocast_dtype(x)) is not x.dtype else x
