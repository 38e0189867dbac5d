"""A patched model's `generate`. transformers prepares the call as ever, and only its decoding loop is ours."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationMixin
from transformers.generation.utils import GENERATION_MODES_MAPPING

from tilewright.compat import has_dispatch_modes, is_functorch_active, is_jit_tracing
from tilewright.models.generation import caches, graphs
from tilewright.models.generation.decoder import cache_in
from tilewright.models.generation.guard import is_trusted
from tilewright.models.generation.loop import decode
from tilewright.models.patch.probing.dependencies import home_of
from tilewright.models.patch.serving import UNMEASURED, uses_our_products
from tilewright.runtime import readiness
from tilewright.runtime.module_calls import counts_for, verifying
from tilewright.runtime.switch import current_settings

_STOCK_HOME = GenerationMixin.__module__
_FOR_CRITERIA = ("tokenizer", "assistant_tokenizer")  # stock passes them on to the forward, which ignores them
_OTHER_LOOPS = {"_beam_search": "it searches beams", "_assisted_decoding": "it has an assistant"}


def generate(model: Any, /, *args: Any, **kwargs: Any) -> Any:
    stock = type(model).generate
    if not _is_from(_STOCK_HOME, stock):
        _count(model, "its class has a `generate` of its own")
    elif kwargs.get("custom_generate") is not None or kwargs.get("trust_remote_code") or args[10:]:
        _count(model, "it was given a custom loop")
    else:
        return stock(_Caller(model), *args, **kwargs)
    return stock(model, *args, **kwargs)


class _Caller:
    """Stands in for the model, because `generate` looks its loop up on the class.

    Passing a loop as `custom_generate` would lose the streamer and the tokenizer.
    """

    def __init__(self, model: Any) -> None:
        vars(self)["_model"] = model

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._model, name, value)

    def _sample(
        self,
        input_ids: Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        synced_gpus: bool = False,
        streamer: Any = None,
        **model_kwargs: Any,
    ) -> Any:
        model, arguments = self._model, (input_ids, logits_processor, stopping_criteria, generation_config)
        reason = (
            "it runs in step with other ranks"
            if synced_gpus
            else _obstacle(model, input_ids, stopping_criteria, generation_config, model_kwargs)
        )
        if reason:
            _count(model, reason)
            named = dict(zip(("logits_processor", "stopping_criteria", "generation_config"), arguments[1:]))
            named |= {"synced_gpus": synced_gpus} | ({} if streamer is None else {"streamer": streamer})
            return type(model)._sample(model, input_ids, **named, **model_kwargs)
        model_kwargs = {name: x for name, x in model_kwargs.items() if name not in _FOR_CRITERIA}
        result, reason = decode(model, *arguments, streamer, model_kwargs)
        _count(model, reason)
        return result


def _stock_loop(name: str) -> Callable[..., Any]:
    @wraps(getattr(GenerationMixin, name))  # `generate` reads its signature
    def loop(caller: _Caller, /, *args: Any, **kwargs: Any) -> Any:
        _count(caller._model, _OTHER_LOOPS.get(name, "it is neither greedy nor sampled"))
        return getattr(type(caller._model), name)(caller._model, *args, **kwargs)

    return loop


for _name in set(GENERATION_MODES_MAPPING.values()) - {"_sample"}:
    if hasattr(GenerationMixin, _name):
        setattr(_Caller, _name, _stock_loop(_name))


def _obstacle(model: Any, input_ids: Tensor, criteria: Any, config: Any, model_kwargs: dict[str, Any]) -> str | None:
    return (
        _ambient_obstacle(model)
        or _obstacle_in_call(model, input_ids, criteria, config)
        or caches.obstacle_in_cache(cache_in(model_kwargs) if config.use_cache else None)
        or graphs.obstacle_in_model(model)
    )


def _ambient_obstacle(model: Any) -> str | None:
    settings, device = current_settings(), model.device
    is_dry_run = settings is not None and settings.assumed_target is not None
    if settings is None or not (is_dry_run or settings.device_type == device.type):
        return "the switch is off for its device"
    if verifying.verification:
        return "tilewright.verify must see every call"
    if (
        torch.compiler.is_compiling()
        or is_jit_tracing()
        or is_functorch_active()
        or (has_dispatch_modes() > is_dry_run)
    ):
        return "it is being traced, or runs under a dispatch mode"
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        return "a graph is being captured"
    return readiness.defers_module(model) or (None if uses_our_products(device) else UNMEASURED)


def _obstacle_in_call(model: Any, input_ids: Tensor, criteria: Any, config: Any) -> str | None:
    if model.config.is_encoder_decoder:
        return "it has an encoder"
    if config.is_assistant:
        return "it is an assistant"
    if config.output_attentions or config.output_hidden_states:
        return "attention weights or hidden states were asked for"
    if input_ids.device != model.device or input_ids.ndim != 2 or not len(input_ids):
        return "its tokens are not a batch on the model's device"
    if criteria.max_length is None:
        return "it has no maximum length"
    if (name := model.config.get_text_config(decoder=True)._attn_implementation) not in ("sdpa", "eager"):
        return f"its attention is {name!r}"
    for name in ("_sample", "_update_model_kwargs_for_generation", "prepare_inputs_for_generation"):
        home = "transformers." if name.startswith("prepare") else _STOCK_HOME
        method = getattr(model, name)
        if getattr(method, "__self__", None) is not model or not _is_from(home, method.__func__):
            return f"it has a `{name}` of its own"
    return None


def _is_from(home: str, function: Any) -> bool:
    return is_trusted(function) and home_of(inspect.unwrap(function)).startswith(home)


def _count(model: Any, reason: str | None) -> None:
    counts_for("generate", f"{type(model).__name__}.generate")[reason] += 1
