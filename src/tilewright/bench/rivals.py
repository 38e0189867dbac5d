"""What a user can do without Tilewright, and how those rivals are timed beside us."""

from __future__ import annotations

import inspect
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from importlib import import_module
from time import perf_counter
from typing import Any
from unittest import mock

import torch

from tilewright.bench.runner import Bench, Row, free_memory

Setting = Callable[[Any], AbstractContextManager[Any]]  # changes how a model runs, until it exits
Timer = Callable[[], float]  # checks a result, and returns microseconds

STATIC_CACHE = "static cache, compiled"
UNFINISHED = "the run ended before it was timed"
SLOWER = "slower than the best rival"
_RECOMPILE_LIMIT = 32  # past the default of 8, further kinds of layer would run eagerly, which would flatter us


def time_rivals(bench: Bench, row: Row, timers: Mapping[str, Timer]) -> Row:
    """Stores the row before each rival, since a compile can take minutes. A rival that fails leaves its reason."""
    for rival in timers:
        row.peers_us[rival], row.notes[rival] = None, UNFINISHED
    for rival, timer in timers.items():
        bench.store(row)
        start = perf_counter()
        try:
            row.peers_us[rival] = us = timer()
        except Exception as error:
            outcome = row.notes[rival] = why_not_timed(error)
        else:
            outcome = f"{us:,.1f} µs"
            del row.notes[rival]
        bench.log(f"{row.name}, {rival}: {outcome}, after {perf_counter() - start:.0f} s")
        free_memory()
    return row


class TooSlow(RuntimeError):
    """A rival was stopped, because it had already taken longer than another."""


def why_not_timed(error: Exception) -> str:
    if isinstance(error, ModuleNotFoundError):
        return f"{error.name} is not installed"
    if isinstance(error, TooSlow):
        return f"{SLOWER}: {error}"
    return f"failed with {type(error).__name__}: {' '.join(str(error).split()):.300}"


def timed_under(setting: Setting, model: Any, timer: Timer) -> float:
    with setting(model):
        return timer()


def combined(*settings: Setting) -> Setting:
    @contextmanager
    def setting(model: Any) -> Iterator[None]:
        with ExitStack() as stack:
            for part in settings:
                stack.enter_context(part(model))
            yield

    return setting


@contextmanager
def restored(*owners: Any) -> Iterator[None]:
    """Restores the owners' attributes afterwards."""
    with ExitStack() as stack:
        for owner in owners:
            stack.enter_context(mock.patch.dict(vars(owner)))
        yield


@contextmanager
def compiling(*modules: Any) -> Iterator[None]:
    """Afterwards the modules are eager again, and Dynamo's cache and its CUDA graphs are freed."""
    torch.compiler.reset()
    try:
        with restored(*modules), torch.compiler.config.patch(recompile_limit=_RECOMPILE_LIMIT):  # type: ignore[attr-defined]
            yield
    finally:
        torch.compiler.reset()


@contextmanager
def compiled_by_layer(model: Any, dynamic: bool | None = None) -> Iterator[None]:
    """torch.compile of each layer and of the loss. Layers share their compiled code, so depth adds no compile time."""
    from transformers.modeling_layers import GradientCheckpointingLayer

    layers = [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]
    with compiling(model, *layers):
        for layer in layers:
            layer.compile(dynamic=dynamic)
        if model.training:  # without `dynamic`, which would hide the vocabulary's size from Inductor
            model.loss_function = torch.compile(model.loss_function)
        yield


compiled_for_any_shape = partial(compiled_by_layer, dynamic=True)


@contextmanager
def compiled_with_graphs(model: Any) -> Iterator[None]:
    with compiling(model):
        model.compile(mode="reduce-overhead")
        yield


@contextmanager
def static_cache(model: Any, length: int) -> Iterator[None]:
    """On a GPU, `generate` then compiles its decode step and replays it as a CUDA graph. The batch size is fixed.

    One cache serves every call. With `cache_implementation="static"` each has a new one, which is captured again
    if its addresses differ.
    """
    from transformers import StaticCache

    cache = StaticCache(config=model.config, max_cache_len=length)

    def generate(*args: Any, **options: Any) -> Any:
        cache.reset()
        return type(model).generate(model, *args, **options, past_key_values=cache)

    with compiling(model):
        model.generate = generate
        yield


@contextmanager
def _attention(model: Any, implementation: str, package: str) -> Iterator[None]:
    import_module(package)  # otherwise transformers may look for a kernel on the Hub
    before = model.config._attn_implementation
    model.set_attn_implementation(implementation)
    try:
        yield
    finally:
        model.set_attn_implementation(before)


flex_attention = partial(_attention, implementation="flex_attention", package="torch.nn.attention.flex_attention")
flash_attention = partial(_attention, implementation="flash_attention_2", package="flash_attn")


@contextmanager
def liger(model: Any) -> Iterator[None]:
    os.environ.setdefault("LIGER_FUSED_MOE_AUTOTUNE", "0")  # read on import; tuning takes minutes
    from liger_kernel import transformers as patches

    with restored(inspect.getmodule(model), *model.modules()):
        with ExitStack() as stack:  # it cannot patch experts through PEFT's wrappers
            for block in [x for x in model.modules() if hasattr(getattr(x, "experts", None), "get_base_layer")]:
                stack.enter_context(mock.patch.dict(block._modules, experts=block.experts.get_base_layer()))
            getattr(patches, f"apply_liger_kernel_to_{model.config.model_type}")(model=model)
        yield
