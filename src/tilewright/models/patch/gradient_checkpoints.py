"""Gives a patched layer our checkpoint in the place of PyTorch's, and tells when its recomputation may be a replay."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from types import NoneType
from typing import Any

from torch import nn
from torch.compiler import is_dynamo_compiling
from torch.utils.checkpoint import checkpoint as stock_checkpoint

from tilewright.compat import has_global_forward_hooks
from tilewright.models.patch.probing.dependencies import is_from
from tilewright.models.patch.serving import only_capture
from tilewright.operators import checkpointing

_ATTRIBUTE = "_gradient_checkpointing_func"  # transformers' layers call it
_NEVER_CALLED = {NoneType, nn.ParameterDict}  # PEFT has many, and this runs for each layer in each step
_TRUSTED = {"torch", "transformers", "peft", "tilewright", "kernels", "bitsandbytes"}


def checkpoint(function: Callable[..., Any], /, *args: Any, use_reentrant: bool, **options: Any) -> Any:
    if is_dynamo_compiling() or use_reentrant or options:
        return stock_checkpoint(function, *args, use_reentrant=use_reentrant, **options)
    return checkpointing.checkpoint(function, *args, obstacle=_obstacle_in(_layer_of(function)))


OURS, STOCK = [partial(function, use_reentrant=False) for function in (checkpoint, stock_checkpoint)]


def swap(state: dict[str, Any], old: partial[Any], new: partial[Any]) -> None:
    """Replaces the checkpoint function in `state`, a module's `__dict__`, if it is `old` with the same options."""
    found = state.get(_ATTRIBUTE)
    if type(found) is partial and (found.func, found.args, found.keywords) == (old.func, old.args, old.keywords):
        state[_ATTRIBUTE] = new


def _layer_of(function: Any) -> Any:
    if type(function) is partial:
        return function.args[0] if function.args else _layer_of(function.func)
    return getattr(function, "__self__", function)


def _obstacle_in(layer: Any) -> str | None:
    """A user's code may change a tensor through `data`, or swap a weight, and autograd's graph would not show it."""
    if not isinstance(layer, nn.Module) or has_global_forward_hooks():
        return "it is not a module, or there is a global hook"
    modules, forwards = [layer], set[Any]()
    for module in modules:
        if (cls := type(module)) in _NEVER_CALLED:
            continue
        state = module.__dict__
        modules += state["_modules"].values()
        if cls is nn.ModuleDict:
            continue
        if state["_forward_pre_hooks"] or (state["_forward_hooks"] and not only_capture(state["_forward_hooks"])):
            return "a module in it has a hook"
        forwards.add(cls.forward)
        if "forward" in state:
            forwards.add(getattr(state["forward"], "__func__", None))
    is_trusted = all([is_from(_TRUSTED, forward) for forward in forwards])
    return None if is_trusted else "a forward in it is not that of transformers, PEFT or PyTorch"
