"""Installs a fused forward on one module instance, and removes it. No class or config is changed.

The forward is a bound method in the module's `__dict__`. A deep copy therefore binds it to the copy, and a
pickle, which stores a method by name, loads as the stock model.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import cache
from types import MethodType
from typing import Any

from torch import nn

from tilewright.runtime import readiness
from tilewright.runtime.ambient import without_cudnn_attention

# A fused forward takes the stock one's arguments. For a call that it cannot serve, it returns None and changes nothing.
Fused = Callable[..., Any]


def obstacle(module: nn.Module) -> str | None:
    forward = getattr(module, _slot(module))
    is_stock = getattr(forward, "__func__", None) is type(module).forward
    return None if is_stock or _holds_ours(forward) else "its forward was replaced"


def install(module: nn.Module, fused: Fused) -> None:
    state, slot = vars(module), _slot(module)
    if not _holds_ours(state.get(slot)):
        state[slot] = MethodType(_forward(type(module).forward, fused), module)
    state["_replicate_for_data_parallel"] = MethodType(_replicate_for_data_parallel, module)
    state["_tilewright_patched"] = True


def remove(module: nn.Module) -> None:
    """If another library has wrapped our forward, it stays in place, and passes every call to the stock forward."""
    state, slot = vars(module), _slot(module)
    state.pop("_tilewright_patched", None)
    state.pop("_replicate_for_data_parallel", None)
    if _is_ours(state.get(slot)):
        del state[slot]
        if slot != "forward":
            state[slot] = MethodType(type(module).forward, module)


def fused_forward(module: nn.Module) -> Fused | None:
    """Returns the module's fused forward, unless it has none or another library has wrapped or replaced it."""
    forward: Any = module.forward
    return forward.fused if _is_ours(forward) and forward.stock is type(module).forward else None


def _is_ours(forward: Any) -> bool:
    """A wrapper does not count, although `functools.wraps` copies our attributes to it."""
    function = getattr(forward, "__func__", None)
    return hasattr(function, "fused") and not hasattr(function, "__wrapped__")


def _holds_ours(forward: Any) -> bool:
    """Whether it is ours, or a wrapper around ours, such as Trainer's for mixed precision."""
    return hasattr(inspect.unwrap(forward), "fused")


def _slot(module: nn.Module) -> str:
    """accelerate wraps the forward to move tensors between devices, and ours goes inside its wrapper."""
    return "_old_forward" if {"_hf_hook", "_old_forward"} <= vars(module).keys() else "forward"


@cache
def _forward(stock: Callable[..., Any], fused: Fused) -> Callable[..., Any]:
    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        current = type(self).forward  # another library may have replaced it since
        if current is not stock or "_tilewright_patched" not in self.__dict__:
            return current(self, *args, **kwargs)
        if readiness.defers_module(self):
            with without_cudnn_attention():
                return current(self, *args, **kwargs)
        result = fused(self, *args, **kwargs)
        return current(self, *args, **kwargs) if result is None else result

    # `generate` and Trainer read the signature to choose which arguments to pass.
    vars(forward).update(fused=fused, stock=stock, __signature__=inspect.signature(stock))
    return forward


def _replicate_for_data_parallel(module: nn.Module) -> nn.Module:
    """A replica shares the original's `__dict__` entries, and would call the original on the wrong GPU."""
    replica = type(module)._replicate_for_data_parallel(module)
    remove(replica)
    return replica
