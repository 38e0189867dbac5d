"""Keeps a patch in place when transformers resets a part of each layer.

On each `train()` and `eval()` it resets the forward of every layer that may have a Hub kernel, and a layer that gets
one keeps it. Turning checkpointing on gives every layer a new function for that.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tilewright.models.patch import installation


def _keeping_the_patch(name: str) -> Callable[..., Any]:
    def method(model: Any, /, *args: Any, **kwargs: Any) -> Any:
        try:
            return getattr(type(model), name)(model, *args, **kwargs)
        finally:
            for module in model.modules():
                installation.reinstall(module)

    method.__name__ = name
    return method


METHODS = [_keeping_the_patch(name) for name in ("set_use_kernels", "reset_kernels", "_set_gradient_checkpointing")]
