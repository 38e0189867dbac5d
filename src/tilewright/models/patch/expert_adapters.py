"""PEFT's adapters on stacked experts. PEFT merges them into a copy of every expert on each call, and we never do."""

from __future__ import annotations

from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from tilewright.models.patch.installation import bare_forward, callee
from tilewright.models.patch.lora import HOME
from tilewright.models.patch.probing.dependencies import home_of
from tilewright.models.patch.probing.probe import StandIn, agree
from tilewright.models.patch.probing.recognizer import in_isolation
from tilewright.models.patch.serving import is_altered, unserved
from tilewright.operators.tape import taped
from tilewright.runtime.module_calls import note_fused, note_stock

PART = "adapters on its experts"
_WEIGHTS = ("gate_up_proj", "up_proj", "down_proj")


def may_have_adapters(module: Any) -> bool:
    """Whether it is patched experts. Adapters may come before the patch or after it."""
    while _is_wrapper(module):
        module = module.base_layer
    return isinstance(module, torch.nn.Module) and hasattr(getattr(module.forward, "fused", None), "serve")


def _is_wrapper(module: Any) -> bool:
    return type(module).__name__ == "ParamWrapper" and type(module).__module__ == HOME


def unmerged(module: Any) -> Any:
    """What to call in the place of such a module."""
    if is_dynamo_compiling() or not _is_wrapper(module):
        return callee(module)
    return partial(_call, module)


def _call(wrapper: Any, /, *args: Any, **kwargs: Any) -> Any:
    if isinstance(result := _run(wrapper, args, kwargs), str):
        note_stock(PART, result)
        return wrapper(*args, **kwargs)
    note_fused()
    return result


def _run(module: Any, args: Any, kwargs: Any) -> Tensor | str:
    """Each adapted weight has a wrapper of its own, around the last."""
    updates: dict[str, list[tuple[Tensor, Tensor]]] = {}
    while _is_wrapper(module):
        if is_altered(module) or home_of(type(module).forward) != HOME:
            return "they have a hook, or their forward was replaced"
        if module.disable_adapters and module.merged:
            return "they have to be unmerged"
        for name in [] if module.disable_adapters or module.merged else module.active_adapters:
            if name in module.lora_A:
                if isinstance(pair := _factors(module, name), str):
                    return pair
                updates.setdefault(module.parameter_name, []).append(pair)
        module = module.base_layer
    if not (forward := bare_forward(module)) or not hasattr(forward.fused, "serve"):
        return "the experts have a hook, or are no longer patched"
    if not isinstance(result := forward.fused.serve(module, args, kwargs, updates), str):
        forward.counts[None] += 1
    return result


def _factors(wrapper: Any, name: str) -> tuple[Tensor, Tensor] | str:
    """Their product is what PEFT would add to the weight."""
    a, b, count = wrapper.lora_A[name].weight, wrapper.lora_B[name].weight, wrapper.num_experts
    if wrapper.parameter_name not in _WEIGHTS or count == 1:
        return f"they adapt `{wrapper.parameter_name}`, which is not a stack of weights"
    is_swapped = getattr(wrapper, "_did_swap_in_out_features", False)
    if not _is_laid_out(type(wrapper).get_delta_weight, is_swapped):
        return "PEFT lays out their factors in another way"
    return unserved(a, b) or _by_expert(a, taped(torch.mul, b, wrapper.scaling[name]), count, is_swapped)


def _by_expert(a: Tensor, b: Tensor, count: int, is_swapped: bool) -> tuple[Tensor, Tensor]:
    """From [experts * rank, in] and [out, rank * experts]."""
    a, b = a.unflatten(0, (count, -1)), b.unflatten(1, (-1, count)).permute(2, 0, 1)
    return (b, a) if is_swapped else (a.mT, b.mT)


@lru_cache(maxsize=16)
def _is_laid_out(get_delta_weight: Any, is_swapped: bool) -> bool:
    def probe() -> bool:
        a, b = torch.arange(30.0).sin().view(6, 5), torch.arange(24.0).cos().view(4, 6)
        factors = {"lora_A": {"": StandIn(weight=a)}, "lora_B": {"": StandIn(weight=b)}, "scaling": {"": 0.5}}
        wrapper = StandIn(**factors, num_experts=3, _did_swap_in_out_features=is_swapped, get_param=lambda: a)
        return agree(get_delta_weight(wrapper, ""), torch.bmm(*_by_expert(a, b * 0.5, 3, is_swapped)), slack=4)

    try:
        return home_of(get_delta_weight) == HOME and in_isolation(probe)
    except Exception:  # a later release of PEFT may do anything with the stand-in
        return False
