"""`torch.full(size, tensor)` without reading the tensor on the host. See native/redirect.h for why."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch

from tilewright.compat import builtin_functions, is_torch_function_mode_enabled
from tilewright.core import dtypes
from tilewright.runtime import native


def serve(device_type: str | None) -> None:
    """For values on that type of device, or for none."""
    handler = partial(_full, device_type) if device_type else None
    native.load().redirect(builtin_functions.full, torch.Tensor, handler)


def _full(device_type: str, /, *args: Any, **kwargs: Any) -> Any:
    """NotImplemented leaves the call to PyTorch, with its sync and its errors."""
    given = dict(zip(("size", "fill_value"), args, strict=False)) | kwargs
    if len(given) != len(args) + len(kwargs) or not given.keys() <= {"size", "fill_value", "dtype", "device"}:
        return NotImplemented
    size, value = given.get("size"), given.get("fill_value")
    if not isinstance(size, tuple | list) or type(value) is not torch.Tensor:
        return NotImplemented
    if value.dim() or value.requires_grad or value.dtype not in dtypes.ALL or value.device.type != device_type:
        return NotImplemented
    # A mode may yet choose the device. If so, it calls the function again.
    if is_torch_function_mode_enabled():
        return NotImplemented

    inferred = torch.bool if value.dtype is torch.bool else torch.int64
    if (dtype := given.get("dtype")) is None:
        dtype = torch.get_default_dtype() if value.is_floating_point() else inferred
    if dtype not in dtypes.ALL or not dtypes.always_fits(value.dtype, dtype):
        return NotImplemented  # the overflow check needs the value
    return torch.empty(size, dtype=dtype, device=given.get("device")).fill_(value.detach())
