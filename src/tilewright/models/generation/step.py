"""A model's decode step for one batch size: its buffers, and the graph that reads them."""

from __future__ import annotations

import inspect
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache as memoized
from math import prod
from typing import Any

import torch
from torch import Tensor

from tilewright.compat import storage_id, tree_leaves
from tilewright.core.locks import fork_safe_lock
from tilewright.kernels.decode.cache import TABLE_WIDTH, UNUSED_ROW
from tilewright.models.generation import caches
from tilewright.models.generation.binding import OTHER_USE, CacheRecorder, Locator
from tilewright.models.generation.guard import left_unchanged
from tilewright.models.generation.inputs import StepInputs
from tilewright.models.generation.masks import MaskProbe
from tilewright.models.generation.program import Program, Unreplayable
from tilewright.models.generation.row_fusion import fuse_rows
from tilewright.operators.philox import default_generator_aside

_lock = fork_safe_lock()
_last_streams: dict[int, torch.cuda.Stream] = {}  # by device


class Step:
    """It is recorded on made-up inputs, and touches neither the caller's cache nor the model."""

    def __init__(self, model: Any, cache: Any, inputs: StepInputs, rows: int) -> None:
        device = model.device
        masks = MaskProbe(model.config.get_text_config(decoder=True), rows, device)

        def zeros(*shape: int, dtype: torch.dtype = torch.int64) -> Tensor:
            return torch.zeros(shape, dtype=dtype, device=device)

        # One launch advances both the cache's length and the positions.
        shape = (0,) if inputs.positions is None else (*inputs.positions.shape[:-2], rows, 1)
        self._counters = zeros(2 + prod(shape))
        position, self.positions = self._counters[0].fill_(masks.length - 1), self._counters[2:].view(shape)
        self.tokens, self.token_types = zeros(rows, 1), {name: zeros(rows, 1) for name in inputs.token_types}
        stand_in, layers = caches.stand_in_for(cache, rows, masks.length, position)
        self.states = caches.states_of(stand_in)
        memory = zeros(1, dtype=layers[0].keys.dtype if layers else model.dtype)
        spans = zeros(rows, 2, dtype=torch.int32).fill_(UNUSED_ROW)
        self.locator = Locator(memory, zeros(1, dtype=torch.bool), zeros(len(layers), TABLE_WIDTH), position, spans)

        given = {"input_ids": self.tokens, inputs.cache_name: stand_in, "return_dict": True}
        given |= self.token_types | inputs.constants | inputs.unread
        if inputs.positions is not None:
            given["position_ids"] = self.positions
        if "attention_mask" in inspect.signature(model.forward).parameters:
            given["attention_mask"] = masks.padding
        recorder = CacheRecorder(self.states, self.locator, layers, masks)
        self._logits = self._record(recorder, model, given, stand_in)
        program, self._branches = recorder.program, recorder.branches
        program.prune(self._logits)

        self.externals = program.externals()
        cached = [x for layer in layers for x in layer.pair]
        if self._reads(cached) or not all([layer.is_attended for layer in layers]):
            raise Unreplayable(OTHER_USE)
        for name, value in {"attention_mask": masks.padding, **inputs.unread}.items():
            if self._reads(tree_leaves(value)):
                raise Unreplayable(f"its decode step computes with `{name}`")
        fuse_rows(program)
        self._program: Program | None = program
        self._graph: Any = None

    def _reads(self, tensors: Sequence[Tensor | None]) -> bool:
        return any([storage_id(x) in self.externals for x in tensors if x is not None])

    def _record(self, recorder: CacheRecorder, model: Any, inputs: dict[str, Any], cache: Any) -> Tensor:
        attributes = [holder for module in model.modules() for holder in (vars(module), module._buffers)]
        layers = [x for state in map(vars, cache.layers) for x in (state, *state.values()) if type(x) is dict]
        with left_unchanged(attributes + layers, recorder.program), recorder.recording():
            logits = model(**inputs).logits[:, -1]
            self._counters.add_(1)
        return logits

    def capture(self) -> None:
        """The first run compiles the kernels. A device that has no graphs runs the program in each step."""
        assert self._program is not None
        if not self.tokens.is_cuda:
            self._program.run(self._logits)
            return
        graph, stream = torch.cuda.CUDAGraph(), _capture_stream(self.tokens.device)
        with _in_turn() as current:
            stream.wait_stream(current)
            try:
                with torch.cuda.stream(stream):
                    self._program.run(self._logits)
                    try:
                        with default_generator_aside(stream.device_index):
                            graph.capture_begin(capture_error_mode="relaxed")  # the garbage collector may call CUDA
                        logits = self._program.run(self._logits)
                    finally:
                        if torch.cuda.is_current_stream_capturing():
                            graph.capture_end()
            finally:
                current.wait_stream(stream)
        self._graph, self._logits, self._program = graph, logits, None

    def holds_for(self, steps: int) -> bool:
        """Whether the model's Python would take the recorded path in so many steps from the present positions."""
        holds = True
        for change in (steps - 1, 1 - steps) if self._branches else ():
            holds &= all([branch.holds() for branch in self._branches])
            self._counters.add_(change)
        return holds

    def run(self) -> Tensor:
        """Returns the logits, which the next run overwrites."""
        if self._program is not None:
            return self._program.run(self._logits)
        with _in_turn():
            self._graph.replay()
        return self._logits


@contextmanager
def _in_turn() -> Iterator[torch.cuda.Stream]:
    """Graphs share cuBLAS's workspace, so no two may run at once, even on different streams."""
    stream = torch.cuda.current_stream()
    with _lock:
        if (last := _last_streams.get(stream.device_index, stream)) != stream:
            stream.wait_stream(last)
        _last_streams[stream.device_index] = stream
        yield stream


@memoized
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    """cuBLAS keeps a workspace for each stream. Streams come from a pool, and few users take this priority."""
    return torch.cuda.Stream(device, priority=-1)
