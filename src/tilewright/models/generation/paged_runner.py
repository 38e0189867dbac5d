"""Runs continuous batching's steps, as CUDA graphs where it may, in the place of transformers' ModelRunner."""

from __future__ import annotations

import gc
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from itertools import chain
from typing import Any

import torch

from tilewright.compat import storage_id
from tilewright.models.generation.guard import ModelState, Watch
from tilewright.models.generation.paged_batches import Batches
from tilewright.models.generation.paged_layers import PagedForward
from tilewright.runtime.switch import current_settings


class Runner:
    """Stock's runner still processes the logits and samples, and lends its pool of memory."""

    def __init__(self, stock: Any, batches: Batches, warms_prompts: bool) -> None:
        self._stock, self._batches, self._warms_prompts = stock, batches, warms_prompts
        self._key: Any = None
        self._watch: Watch | None = None
        self._had_obstacle: bool | None = None  # in the first session, whose options have allowed for it
        self._has_new_obstacle = False
        self._first_graph: Any = None  # PyTorch cannot capture into a pool again once all its graphs are gone
        self.pad_inputs = stock.pad_inputs

    def __del__(self) -> None:
        self._batches.clear_graphs()  # before their pool of memory goes
        self._first_graph = None

    def maybe_pad_inputs(self, num_q_tokens: int, max_kv_read: int, *_: Any) -> tuple[int, int]:
        """`Batches` pads."""
        return num_q_tokens, max_kv_read

    def start_session(self, model: Any) -> None:
        """Drops the graphs if the model has changed, and orders the steps after the caller's own work."""
        state = ModelState(model)
        if not (self._watch and state.key == self._key and self._watch.holds(state)):
            weights = set(map(storage_id, chain(model.parameters(), model.buffers(), state.nf4_tensors)))
            self._key, self._watch = state.key, Watch(state, weights)
            has_obstacle = bool(state.obstacle(model))
            self._had_obstacle = has_obstacle if self._had_obstacle is None else self._had_obstacle
            self._has_new_obstacle = has_obstacle and not self._had_obstacle
            self._batches.clear_graphs()
        if (stream := self._batches.compute_stream) is not None:
            stream.wait_stream(torch.cuda.current_stream(model.device))

    def compute_batch(self, model: Any, batch_data: dict[str, int]) -> None:
        batches = self._batches
        if not batch_data["max_length_q"]:
            return
        with nullcontext() if batches.compute_stream is None else torch.cuda.stream(batches.compute_stream):
            batches.send()
            if self._has_new_obstacle or not batches.uses_graph(batches.shape.is_mixed):
                self._run(model)
            elif graph := batches.graphs.get(key := (batches.shape, current_settings())):
                graph.replay()
            else:
                self._run(model)  # which also compiles what the capture needs
                batches.graphs[key] = self._capture(model)
            batches.receive()

    def _step(self, model: Any) -> None:
        inputs, requests = self._batches.on_device()
        options = {"logits_to_keep": inputs["logits_indices"]} if self._stock.supports_logits_to_keep(model) else {}

        def call(input_ids: Any, position_ids: Any, **_: Any) -> Any:
            return PagedForward(self._batches.layers, requests)(model, input_ids, position_ids, **options)

        self._stock._forward_process_and_sample(call, inputs | options, None, None, self._batches.device.output)

    def _run(self, model: Any) -> None:
        with nullcontext() if self._stock.mem_pool is None else torch.cuda.use_mem_pool(self._stock.mem_pool):
            self._step(model)

    def _capture(self, model: Any) -> Any:
        """`torch.cuda.graph` would first wait for the device, which meanwhile runs this same step."""
        graph = torch.cuda.CUDAGraph()
        with _no_garbage_collection():
            graph.capture_begin(pool=self._stock.graph_pool_id, capture_error_mode="thread_local")
            try:
                self._step(model)
            finally:
                graph.capture_end()
        self._first_graph = self._first_graph or graph
        return graph

    def warmup(self, model: Any) -> None:
        """Captures every size of decode batch, largest first so that the others reuse its memory."""
        batches = self._batches
        sizes = range(batches.max_requests, 0, -1) if batches.uses_graph(is_mixed=False) else ()
        shapes = list(dict.fromkeys([batches.shape_for(size, size, False) for size in sizes]))
        if batches.uses_graph(is_mixed=True) and self._warms_prompts:
            shapes.insert(0, batches.shape_for(batches.max_tokens, 1, True))
        for shape in shapes:
            batches.clear(shape)
            self.compute_batch(model, batches.get_model_kwargs())
            batches.reset()


@contextmanager
def _no_garbage_collection() -> Iterator[None]:
    """Freeing another graph or its memory would invalidate a capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
