"""Carries each scheduled batch to the device, and its new tokens back, in the place of transformers' IO classes.

Those list every cached token's index on every step. This lists pages, and sends a batch in one copy.
"""

from __future__ import annotations

from array import array
from dataclasses import dataclass, field
from itertools import accumulate, chain
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tilewright.core import cdiv
from tilewright.kernels.hints import next_power_of_2
from tilewright.models.generation.paged_layers import Requests, groups_and_layers

_FINEST_PADDING, _SIZES_PER_OCTAVE = 64, 8
_LEAST_MIXED_REQUESTS = 16
_TABLE_ENTRIES = 2**20


class BatchShape(NamedTuple):
    """All that a graph knows of its batch."""

    tokens: int
    requests: int
    is_mixed: bool  # otherwise each request has one token


class Fields(NamedTuple):
    """The parts of one int32 buffer, in order. The table is last, so that a copy can stop at its last entry."""

    output: Any  # [2, requests]: the new tokens, and the bits of their log-probabilities. The host does not send it
    ids: Any
    sources: Any  # where in the buffer each token is: in `ids`, or in the previous step's output
    positions: Any
    logits_indices: Any
    processor_args: Any
    cu_seqlens: Any
    lengths: Any
    table_starts: Any
    table: Any


@dataclass
class _Slot:
    """One batch on the host. With asynchronous batching, one is filled while the other is in flight."""

    buffer: Tensor
    tensors: Fields
    arrays: Fields
    done: Any
    requests: list[Any] = field(default_factory=list)
    # By a request's identity and the position of the token that this batch samples for it, that token's row.
    rows: dict[tuple[int, int], int] = field(default_factory=dict)


class Batches:
    def __init__(self, processor: Any, is_async: bool, padding_interval: int) -> None:
        config, device = processor.cb_config, processor.model_device
        self.groups, self.layers = groups_and_layers(processor.cache)
        self.compute_stream = processor.inputs_and_outputs.compute_stream
        self.graphs: dict[Any, Any] = {}
        self.max_tokens, self.max_requests = processor.max_batch_tokens, config.max_requests_per_batch
        self.shape = BatchShape(0, 0, False)
        self._is_async, self._interval, self._logprobs = is_async, padding_interval, config.return_logprobs
        self._graph_options = config.cuda_graph_booleans

        # A shared page has an entry for each of its requests, so the table's size limits the tokens that a batch reads.
        pages, page_size = max([x.tensors[0].shape[1:3] for x in self.layers.values()])
        self.read_budget = (most_read := max(pages, _TABLE_ENTRIES // len(self.groups))) * page_size
        tokens, requests, arguments = self.max_tokens, self.max_requests, processor.logit_processor.tensors_required
        entries = len(self.groups) * (most_read + cdiv(tokens, page_size) + 3 * requests)
        self._shapes = Fields(
            *[(2, requests), (tokens,), (tokens,), (tokens,), (requests,), (arguments, requests), (requests + 1,)],
            *[(requests,), (len(self.groups), requests), (entries,)],
        )
        self._offsets = list(accumulate([cdiv(int(np.prod(shape)), 32) * 32 for shape in self._shapes], initial=0))
        self._starts = Fields(*self._offsets[:-1])
        self._buffer = torch.zeros(self._offsets[-1], dtype=torch.int32, device=device)
        self.device = self._fields(self._buffer)
        self._slots = [self._slot(processor.logit_processor), self._slot(processor.logit_processor)]
        self._used, self._has_tokens = 0, False

    def _fields(self, buffer: Tensor) -> Fields:
        return Fields(*[buffer[start:][: np.prod(x)].view(x) for start, x in zip(self._offsets, self._shapes)])

    def _slot(self, logit_processor: Any) -> _Slot:
        on_device = self.compute_stream is not None
        buffer = torch.zeros(self._offsets[-1], dtype=torch.int32, device="cpu", pin_memory=on_device)
        tensors = self._fields(buffer)
        logit_processor.fill_defaults(tensors.processor_args)
        done = torch.cuda.Event() if on_device else None
        return _Slot(buffer, tensors, Fields(*[x.numpy() for x in tensors]), done)

    def uses_graph(self, is_mixed: bool) -> bool:
        return self._graph_options[not is_mixed]

    def shape_for(self, tokens: int, requests: int, is_mixed: bool) -> BatchShape:
        """Few sizes mean few captures. The padding costs products, but no attention."""
        if not self.uses_graph(is_mixed):
            return BatchShape(tokens, requests, is_mixed)
        unit = max(next_power_of_2(tokens) // (2 * _SIZES_PER_OCTAVE), _FINEST_PADDING)
        if not is_mixed:
            tokens = min(cdiv(tokens, unit) * unit, next_power_of_2(tokens), self.max_requests)
            return BatchShape(tokens, tokens, False)
        unit, rows = self._interval or unit, _LEAST_MIXED_REQUESTS
        while rows < requests:
            rows *= 4
        return BatchShape(min(cdiv(tokens, unit) * unit, self.max_tokens), min(rows, self.max_requests), True)

    def prepare_batch_tensors(self, requests_in_batch: list[Any], logits_processors: Any, **_: Any) -> None:
        """As transformers' does, it advances each request past the tokens that it takes."""
        slot, previous = self._slots
        ids, positions, sampled, lengths, carried = array("i"), array("i"), array("i"), array("i"), {}
        slot.requests, slot.rows = requests_in_batch, {}
        for request in requests_in_batch:
            state = request.state
            past = state.position_offset
            state.position_offset = length = past + request.query_length
            if (row := previous.rows.get((id(state), past))) is not None:
                carried[len(ids)] = row
            ids.extend(state.tokens_to_process)
            positions.extend(range(past, length))
            lengths.append(length)
            if request.has_new_token:
                slot.rows[id(state), length] = len(sampled)
                sampled.append(len(ids) - 1)
                state.tokens_to_process = [-1]  # transformers' mark for a token that is not known yet
        counts = [request.query_length for request in requests_in_batch]
        self.clear(self.shape_for(len(ids), len(counts), counts.count(1) != len(counts)))
        host = slot.arrays
        host.ids[: len(ids)], host.positions[: len(ids)] = ids, positions
        host.sources[list(carried)] = list(carried.values())
        host.logits_indices[: len(sampled)], host.lengths[: len(lengths)] = sampled, lengths
        host.cu_seqlens[1:], host.cu_seqlens[1 : len(counts) + 1] = len(ids), np.cumsum(counts)
        self._list_pages(host, [request.state.request_id for request in requests_in_batch])
        logits_processors.prepare_tensor_args(requests_in_batch, slot.tensors.processor_args)
        self._has_tokens = bool(ids)

    def clear(self, shape: BatchShape) -> None:
        """Makes the next batch nothing but padding."""
        host, tokens = self._slots[0].arrays, shape.tokens
        for part in (host.ids[:tokens], host.positions[:tokens], host.logits_indices, host.cu_seqlens, host.lengths):
            part.fill(0)
        host.sources[:tokens] = np.arange(self._starts.ids, self._starts.ids + tokens)
        self.shape, self._used, self._has_tokens = shape, self._starts.table, True

    def _list_pages(self, host: Fields, names: list[str]) -> None:
        pages = [group.block_table.get(name, ()) for group in self.groups for name in names]
        *starts, entries = accumulate(map(len, pages), initial=0)
        host.table_starts[:, : len(names)] = np.reshape(starts, (len(self.groups), -1))
        host.table[:entries] = np.fromiter(chain.from_iterable(pages), np.int32, entries)
        self._used += entries

    def get_model_kwargs(self, use_padding: bool = False) -> dict[str, int]:
        """A request that only waits to be forked makes a batch of no tokens."""
        return {"max_length_q": int(self._has_tokens)}

    def send(self) -> None:
        part = slice(self._starts.ids, self._used)
        self._buffer[part].copy_(self._slots[0].buffer[part], non_blocking=True)

    def on_device(self) -> tuple[dict[str, Tensor], Requests]:
        """The step's inputs, by transformers' names, and its requests. Nothing here waits for the device."""
        (tokens, requests, is_mixed), x = self.shape, self.device
        inputs = {
            "input_ids": self._buffer.index_select(0, x.sources[:tokens])[None],
            "position_ids": x.positions[None, :tokens],
            "logits_indices": x.logits_indices[:requests],
            "logits_processor_args": x.processor_args[:, :requests],
        }
        cu_seqlens = x.cu_seqlens[: requests + 1] if is_mixed else None
        return inputs, Requests(x.table, list(x.table_starts[:, :requests]), x.lengths[:requests], cu_seqlens)

    def receive(self) -> None:
        self._slots[0].tensors.output.copy_(self.device.output, non_blocking=True)
        if self._slots[0].done:
            self._slots[0].done.record(self.compute_stream)

    def retrieve_device_outputs(self) -> None:
        if self._is_async:
            self._slots.reverse()

    def prepare_batch_update(self) -> tuple[list[Any], list[int], list[float] | None]:
        """The results of the last batch or, with asynchronous batching, of the one before it."""
        slot = self._slots[0]
        if slot.done:
            slot.done.synchronize()
        tokens, logprobs = slot.arrays.output[:, : len(slot.rows)]
        return slot.requests, tokens.tolist(), logprobs.view(np.float32).tolist() if self._logprobs else None

    def reset(self) -> None:
        if self.compute_stream is not None:
            self.compute_stream.synchronize()
        for slot in self._slots:
            slot.requests, slot.rows = [], {}

    def clear_graphs(self) -> None:
        self.graphs.clear()
