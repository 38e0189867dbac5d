"""transformers' manager of continuous batching, with our attention, inputs and graphs.

Its scheduler, cache, requests and sampling stay as they are.
"""

from __future__ import annotations

import copy
import gc
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from transformers import ContinuousBatchingConfig
from transformers.generation.continuous_batching import ContinuousBatchingManager, ContinuousMixin, PagedAttentionCache

from tilewright.models.generation.guard import ModelState
from tilewright.models.generation.paged_batches import Batches
from tilewright.models.generation.paged_layers import PagedForward, Unserved, survey
from tilewright.models.generation.paged_runner import Runner
from tilewright.models.patch.serving import UNMEASURED, uses_our_products
from tilewright.runtime.module_calls import counts_for

_COMPILE_OPTIONS = ("varlen_compile_config", "decode_compile_config", "default_compile_level")


def paged_manager(model: Any, generation_config: Any, config: Any, hints: Any) -> PagedManager | str:
    """Or why stock's must run. The arguments default as in `init_continuous_batching`."""
    generation_config = model.generation_config if generation_config is None else generation_config
    if config is None:
        config = getattr(generation_config, "continuous_batching_config", None)
    config = copy.copy(config) if isinstance(config, ContinuousBatchingConfig) else ContinuousBatchingConfig()
    if reason := "it has no generation config" if generation_config is None else _obstacle(model, config):
        return reason
    try:
        is_capturable = survey(model.eval())
    except Unserved as error:
        return str(error)
    if config.use_cuda_graph is None and (reason := _why_no_graphs(model, is_capturable)):
        counts_for("continuous batching's graphs", "CUDAGraph")[reason] += 1
        config.use_cuda_graph = False
    if generation_config.eos_token_id is None:
        generation_config.eos_token_id = -1  # as stock does
    return PagedManager(model, generation_config, config, hints)


def _obstacle(model: Any, config: Any) -> str | None:
    text_config = model.config.get_text_config()
    if type(model).init_continuous_batching is not ContinuousMixin.init_continuous_batching:
        return "its class has its own `init_continuous_batching`"
    if (name := text_config._attn_implementation) not in ("sdpa", "eager"):
        return f"its attention implementation is {name}"
    if not getattr(config, "auto_switch_to_flash", True):
        return "auto_switch_to_flash=False asks for the model's own attention"
    if any([getattr(config, name) for name in _COMPILE_OPTIONS]) or getattr(text_config, "compile_config", None):
        return "torch.compile was asked for"
    if getattr(model, "_device_mesh", None) is not None or len({x.device for x in model.parameters()}) > 1:
        return "it is spread over several devices"
    if model.device.type not in ("cuda", "cpu"):
        return f"it is on {model.device.type}"
    return None if uses_our_products(model.device) else UNMEASURED


def _why_no_graphs(model: Any, is_capturable: bool) -> str | None:
    return ModelState(model).obstacle(model) or (None if is_capturable else "its forward waits for the device")


class _StandIn:
    """The model, as the manager sees it while it chooses its defaults and sizes the cache.

    Its config, a copy, names a paged flash attention. That means no masks, and graphs and asynchronous batching.
    """

    def __init__(self, model: Any) -> None:
        self._model, self.config = model, copy.copy(model.config.get_text_config())
        self.config._attn_implementation_internal = "paged|flash_tilewright"
        self._supports_flash_attn = False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    def eval(self) -> _StandIn:
        return self

    def __call__(self, input_ids: Any, position_ids: Any, cache: Any, **others: Any) -> Any:
        """transformers runs the model to learn the shapes of its keys, and then the memory that a batch takes."""
        options = {name: others[name] for name in others.keys() & {"logits_to_keep"}}
        options |= {} if isinstance(cache, PagedAttentionCache) else {"cache": cache}
        return PagedForward({})(self._model, input_ids, position_ids, **options)


class PagedManager(ContinuousBatchingManager):
    needs_patch = True
    model: Any

    def __init__(self, model: Any, generation_config: Any, config: Any, hints: Any) -> None:
        self._padding_interval = config.q_padding_interval_size
        self._is_server = not (hints and hints.num_requests)  # a known batch begins with its largest step anyway
        config.max_blocks_per_request = 0  # our table of pages has no such limit
        super().__init__(_StandIn(model), generation_config, config, hints)
        self.model = model

    def switch_to_cb_friendly_attn(self, *args: Any) -> None:
        """The model keeps its attention implementation, so it can serve other calls meanwhile."""

    def stop(self, *args: Any, **kwargs: Any) -> None:
        """Stock's collects all the process's garbage, up to twice. That is slow, and needed only if the cache stays."""
        if gc.get_freeze_count() or self.batch_processor is None:
            return super().stop(*args, **kwargs)
        cache = weakref.ref(self.batch_processor.cache)
        gc.freeze()
        try:
            super().stop(*args, **kwargs)
        finally:
            gc.unfreeze()
        if self.batch_processor is None and cache() is not None:
            gc.collect()
            torch.cuda.empty_cache()

    def _get_batch_processor(self) -> Any:
        return self._processor(super()._get_batch_processor)

    def _create_batch_processor(self) -> Any:
        """Its name in transformers 5.17."""
        return self._processor(super()._create_batch_processor)

    def _processor(self, stock: Callable[[], Any]) -> Any:
        processor = self._new_processor(stock) if self.batch_processor is None else stock()
        processor.model_runner.start_session(self.model)
        return processor

    def _new_processor(self, stock: Callable[[], Any]) -> Any:
        model, config = self.model, self.continuous_batching_config
        is_async = config.use_async_batching
        self.model, config.use_async_batching = _StandIn(model), False  # stock's second set of inputs would go unused
        try:
            processor = stock()
        finally:
            self.model, config.use_async_batching = model, is_async
        batches = Batches(processor, is_async, self._padding_interval)
        processor.inputs_and_outputs, processor.use_async_batching = batches, is_async
        processor.model_runner = Runner(processor.model_runner, batches, self._is_server)
        processor.scheduler.schedule_batch = partial(_schedule, weakref.ref(processor.scheduler), batches.read_budget)
        return processor

    def _fail_all_remaining_requests(self, error: Exception, batch_processor: Any) -> None:
        """Every session ends here. A step may still be in flight, and the cache is about to be freed."""
        super()._fail_all_remaining_requests(error, batch_processor)
        if batch_processor is not None:
            with suppress(RuntimeError):  # the caller is already reporting the device's error
                batch_processor.inputs_and_outputs.reset()


def _schedule(reference: Any, read_budget: int, token_budget: int, cache_budget: int) -> Any:
    """Stock's `cache_budget` is the size of its list of indices, which would hold back requests that share a prefix."""
    scheduler = reference()
    return type(scheduler).schedule_batch(scheduler, token_budget, read_budget)
