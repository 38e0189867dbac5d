"""Chooses the fused forward for each module class.

The fused forwards were written for eight model families. A class of another model qualifies only if its forward, and
every helper that it calls, has the same bytecode as a class of those families.
"""

from __future__ import annotations

import dis
import inspect
from collections.abc import Callable, Iterator
from functools import partial
from importlib import import_module
from types import FunctionType
from typing import Any, NamedTuple

import torch
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from tilewright.models.patch import attention, layers, loss
from tilewright.models.patch.installation import Fused


class Kind(NamedTuple):
    description: str
    fused: Fused
    parts: tuple[str, ...] = ()  # the child modules that the fused forward covers
    obstacle: Callable[[Any], str | None] = lambda module: None


def _attention(description: str, **options: Any) -> Kind:
    parts = ("q_proj", "k_proj", "v_proj", "o_proj")
    return Kind(description, partial(attention.self_attention, **options), parts, attention.attention_obstacle)


LOSS = Kind("linear cross-entropy, in training", loss.causal_lm, ("lm_head",))
_EXPERTS = Kind("experts", layers.experts, ("act_fn",))
_LAYER = Kind("residual adds, fused", layers.decoder_layer)
_MLP = Kind("gated MLP", layers.gated_mlp, ("gate_proj", "up_proj", "down_proj", "act_fn"), layers.mlp_obstacle)
_COMMON = {
    "RMSNorm": Kind("RMSNorm", layers.llama_norm),
    "Attention": _attention("rotary embedding and attention"),
    "DecoderLayer": _LAYER,
    "ForCausalLM": LOSS,
}
_DENSE = _COMMON | {"MLP": _MLP}
_QWEN3 = _DENSE | {"Attention": _attention("rotary embedding and attention", has_norms=True)}
# Keyed by the folder in transformers.models and the prefix of its class names, and then by the suffix.
_FAMILIES = {
    ("llama", "Llama"): _DENSE,
    ("mistral", "Mistral"): _DENSE,
    ("qwen2", "Qwen2"): _DENSE,
    ("qwen3", "Qwen3"): _QWEN3,
    ("gemma", "Gemma"): _DENSE | {"RMSNorm": Kind("RMSNorm", layers.gemma_norm)},
    ("mixtral", "Mixtral"): _COMMON | {"TopKRouter": Kind("router", partial(layers.router, dtype=torch.float32))},
    ("qwen3_moe", "Qwen3Moe"): _QWEN3 | {"TopKRouter": Kind("router", partial(layers.router, is_qwen=True))},
    ("gpt_oss", "GptOss"): {
        "RMSNorm": Kind("RMSNorm", layers.gpt_oss_norm),
        "Attention": _attention("rotary embedding and attention with sinks", has_sinks=True),
        "DecoderLayer": _LAYER._replace(fused=partial(layers.decoder_layer, mlp_gives_pair=True)),
        "ForCausalLM": LOSS,
        "TopKRouter": Kind("router", partial(layers.router, has_bias=True)),
    },
}
_WRITTEN_FOR = {
    (f"transformers.models.{folder}.modeling_{folder}", prefix + suffix): (suffix, kind)
    for (folder, prefix), kinds in _FAMILIES.items()
    for suffix, kind in kinds.items()
}
_FAMILY_MODULES = {module for module, _ in _WRITTEN_FOR}
_STOCK_PACKAGES = ("transformers", "torch", "kernels")
_NOTHING_TO_FUSE = "there is no fused form of it"


def kind_of(cls: Any) -> Kind | str:
    """Returns the kind of a module class, or the reason that it has none."""
    owner = next(base for base in cls.__mro__ if "forward" in vars(base))
    if _is_on_experts_interface(vars(owner)["forward"]):
        return _EXPERTS
    if owner.__module__.startswith("tilewright."):
        return "it already runs on Tilewright's kernels"
    if found := _WRITTEN_FOR.get((owner.__module__, owner.__name__)):
        return found[1] if _is_unreplaced(cls) else "its forward, or a function that this calls, was replaced"
    if owner.__module__ in _FAMILY_MODULES or owner.__module__.startswith("torch."):
        return _NOTHING_TO_FUSE

    # The suffix only narrows down the classes to compare with, because they are slow to import.
    alike = [(place, kind) for place, (suffix, kind) in _WRITTEN_FOR.items() if owner.__name__.endswith(suffix)]
    for (module, name), kind in alike:
        model = getattr(import_module(module), name)
        if _is_unreplaced(model) and _behaviour(cls) == _behaviour(model):
            return kind
    return "its code is not one that Tilewright knows" if alike else _NOTHING_TO_FUSE


def _is_on_experts_interface(forward: Any) -> bool:
    """Such a class has declared its layout to transformers, for any implementation to use."""
    if type(forward) is not FunctionType or _defining_module(forward) != "transformers.integrations.moe":
        return False
    return inspect.getclosurevars(forward).nonlocals.get("experts_interface") is ALL_EXPERTS_FUNCTIONS


def _is_unreplaced(cls: Any) -> bool:
    functions = [x for x, _ in _reached(cls, cls.forward) if type(x) is FunctionType]
    is_stock = [_defining_module(function).partition(".")[0] in _STOCK_PACKAGES for function in functions]
    return type(cls.forward) is FunctionType and all(is_stock)


def _behaviour(cls: Any) -> list[Any]:
    """A value that is equal for two classes only if their forwards run the same code."""
    return [_as_code(x) if by_code else id(x) for x, by_code in _reached(cls, cls.forward)]


def _as_code(function: FunctionType) -> tuple[Any, ...]:
    instructions = [(step.opname, repr(step.argval)) for step in dis.get_instructions(function)]
    return instructions, function.__code__.co_varnames, function.__defaults__, function.__kwdefaults__


def _reached(cls: Any, function: Any, within: tuple[Any, ...] = ()) -> Iterator[tuple[Any, bool]]:
    """Yields a function, its wrappers, and the globals and methods that it names, each with how to compare it.

    True means by bytecode, for the function and the helpers in its file. False means by identity.
    """
    while type(function) is FunctionType and hasattr(function, "__wrapped__"):
        yield function, True
        function = function.__wrapped__
    yield function, type(function) is FunctionType
    if type(function) is not FunctionType or function in within:
        return
    for step in dis.get_instructions(function):
        if step.opname == "LOAD_GLOBAL":
            named = _out_of_hub_wrapper(function.__globals__.get(step.argval))
        elif step.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            named = inspect.getattr_static(cls, step.argval, None)
        else:
            continue
        if type(named) is FunctionType and named.__globals__ is function.__globals__:
            yield from _reached(cls, named, (*within, function))
        elif step.opname == "LOAD_GLOBAL" or type(named) is FunctionType:
            yield named, False


def _out_of_hub_wrapper(named: Any) -> Any:
    """With the `kernels` package installed, transformers holds some helper functions inside modules."""
    forward = getattr(type(named), "forward", None)
    if type(forward) is FunctionType and _defining_module(forward).startswith("kernels."):
        return inspect.getclosurevars(forward).nonlocals.get("func", named)
    return named


def _defining_module(function: FunctionType) -> str:
    """The module that defines a function. `__module__` is not reliable, because a wrapper copies it."""
    return function.__globals__.get("__name__", "")
