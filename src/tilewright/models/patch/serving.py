"""When our operators may take a patched module's call. These run on every call, so they must be cheap."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from functools import cache
from typing import Any, Literal

import torch
from torch import Tensor, nn

from tilewright.compat import is_intercepted, write_count
from tilewright.core.dtypes import UP_TO_FLOAT32
from tilewright.runtime.device import DEVICES, device_for
from tilewright.runtime.module_calls import note_fused, note_stock
from tilewright.runtime.switch import current_settings

PLAIN_TYPES = (Tensor, nn.Parameter)
CAPTURING_HOOK = "output_capturing_hook"  # transformers leaves it in place once hidden states have been asked for
UNMEASURED = "it has not been timed on this GPU"


def unserved(x: Any, *others: Any) -> str | None:
    """Why our operators cannot take these tensors, if so. Any but the first may be None."""
    if type(x) not in PLAIN_TYPES:
        return f"it was given a {type(x).__name__}"
    if x.dtype not in UP_TO_FLOAT32:
        return f"it was given {x.dtype}"
    for each in others:
        if each is not None and (type(each) not in PLAIN_TYPES or each.dtype not in UP_TO_FLOAT32):
            return unserved(each)
    return "it was given a nested or sparse tensor" if x.is_nested or x.is_sparse else None


def fused_forward(part: str, run: Callable[..., Any], arity: Literal[1, 2]) -> Callable[..., Any]:
    """For a module that is one part. `run(module, *tensors)` returns the result, or why the stock code must run."""
    misfit = f"it was not given {'one positional argument' if arity == 1 else 'two positional arguments'}"

    def forward(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        result = run(self, *args) if len(args) == arity and not kwargs else misfit
        if isinstance(result, str):
            note_stock(part, result)
            return type(self).forward(self, *args, **kwargs)
        note_fused()
        return result

    return forward


def reason_in(error: ValueError) -> str:
    """The rest of an operator's message has the shapes, which would make each call a new reason in the report."""
    return str(error).partition(";")[0]


def parameter(module: nn.Module, name: str) -> Any:
    """As `getattr`, which takes ten times as long to find a parameter."""
    parameters = module._parameters
    return parameters[name] if name in parameters else getattr(module, name)


def is_altered(module: nn.Module) -> bool:
    """Whether calling it may run anything but its class's forward."""
    return "forward" in module.__dict__ or is_intercepted(module)


def only_capture(hooks: dict[int, Any]) -> bool:
    """Whether a module's forward hooks are all those by which transformers collects outputs."""
    return all([getattr(hook, "__name__", "") == CAPTURING_HOOK for hook in hooks.values()])


def writes_to(x: Tensor) -> int:
    """A tensor from inference mode has no version counter."""
    return 0 if x.is_inference() else write_count(x)


@torch.compiler.assume_constant_result
def uses_our_products(device: torch.device) -> bool:
    """Whether to run our GEMMs, attention and experts. On a T4, for one, they spill and use no tensor cores."""
    known = DEVICES.get(key := _key_of(device))
    if known and (known.target.gemm.measured or known.target.name == "interpreter"):
        return True
    settings = current_settings()
    if key[0] != "meta":
        target = device_for(*key).target
    elif settings and settings.assumed_target:
        target = settings.assumed_target
    else:  # `tilewright.compile` follows a model on meta tensors
        return True
    if target.gemm.measured or target.name == "interpreter":
        return True
    if settings is not None and (settings.mode == "all" or settings.batch_invariant):
        return True
    _warn_of_unmeasured(target.name)
    return False


@cache
def _key_of(device: torch.device) -> tuple[str, int]:
    """`device.type` builds a new string on each call."""
    return device.type, -1 if device.index is None else device.index


@cache
def _warn_of_unmeasured(target: str) -> None:
    message = f"Tilewright's products, attention and experts have not been timed on {target}, so `patch` runs PyTorch's"
    warnings.warn(f"{message}. tilewright.enable(mode='all') runs ours.", RuntimeWarning, stacklevel=1)
