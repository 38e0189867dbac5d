"""Points a step at one call's cache. New tokens gather in a page, and join transformers' cache when it is full."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from tilewright.core import cdiv
from tilewright.kernels.decode.attention import vector_of
from tilewright.kernels.decode.cache import UNUSED_ROW, Table
from tilewright.models.generation.binding import Locator
from tilewright.models.generation.caches import has_tokens
from tilewright.models.generation.program import Unreplayable

_SHORTEST, _LONGEST = 8, 128
_SHARE_OF_WEIGHTS = 1 / 20


class Pages:
    def __init__(self, cache: Any, mask: Tensor | None, locator: Locator, steps: int, weight_bytes: int) -> None:
        """`steps` is the most that will run. `mask` includes the first new token."""
        self._layers, self._locator = [layer for layer in cache.layers if has_tokens(layer)], locator
        self._start, self.filled = self._layers[0].get_seq_length() if self._layers else 0, 0
        self._located: list[tuple[Tensor, Tensor]] = []
        if not self._layers:
            self._length = steps
            return
        if any([layer.get_seq_length() != self._start for layer in self._layers]):
            raise Unreplayable("the layers of its cache differ in length")
        if mask is not None and mask.size(1) != self._start + 1:
            raise Unreplayable("its mask is not as long as its cache")

        self._heads = [(x.size(1), x.size(3)) for layer in self._layers for x in (layer.keys, layer.values)]
        self._batch, memory = self._layers[0].keys.size(0), locator.memory
        token = self._batch * sum([heads * size for heads, size in self._heads])
        affordable = int(weight_bytes * _SHARE_OF_WEIGHTS) // (token * memory.itemsize)
        # A multiple of the shortest keeps each layer's part aligned.
        self._length = cdiv(min(steps, max(affordable, 1), _LONGEST), _SHORTEST) * _SHORTEST
        self._page = memory.new_empty(token * self._length)
        self._mask = None if mask is None else (mask != 0).contiguous()
        self._locate_rows()
        locator.position.fill_(self._start)
        self._write_table()

    def make_room(self) -> None:
        """For one more token, which the caller adds to `filled` if it keeps it."""
        if self.filled == self._length:
            self.flush()
            self._write_table()

    def is_current(self) -> bool:
        """Whether the cache still has the tensors that the table points to."""
        return all([layer.keys is k and layer.values is v for layer, (k, v) in zip(self._layers, self._located)])

    def flush(self) -> None:
        if self._layers and self.filled:
            sizes = [self._batch * heads * self._length * size for heads, size in self._heads]
            parts = zip(self._page.split(sizes), self._heads)
            tokens = [x.view(self._batch, heads, -1, size)[:, :, : self.filled] for x, (heads, size) in parts]
            self._located = []  # so that each layer's old tensors are freed in turn
            for layer, keys, values in zip(self._layers, tokens[::2], tokens[1::2]):
                layer.update(keys, values)
        self._start, self.filled = self._start + self.filled, 0

    def _locate_rows(self) -> None:
        spans = self._locator.spans
        spans[self._batch :] = UNUSED_ROW
        if self._mask is None:
            spans[: self._batch] = 0
        else:
            counts = torch.arange(1, self._mask.size(1) + 1, device=spans.device)
            spans[: self._batch, 0] = (self._mask.cumsum(1) == 0).sum(1)
            spans[: self._batch, 1] = counts.masked_fill(self._mask, 0).amax(1)

    def _write_table(self) -> None:
        if not self._layers:
            return
        locator, itemsize = self._locator, self._page.itemsize
        origin, rows = locator.memory.data_ptr(), []
        mask = (0, 0) if self._mask is None else (self._mask.data_ptr() - locator.mask.data_ptr(), self._mask.size(1))
        free = (self._page.data_ptr() - origin) // itemsize
        for layer in self._layers:
            vector, entries = vector_of(layer.keys.size(3), layer.values.size(3), itemsize), []
            layer.keys, layer.values = _addressable(layer.keys, vector), _addressable(layer.values, vector)
            for x in (layer.keys, layer.values):
                _, heads, length, size = x.shape
                entries.append(((x.data_ptr() - origin) // itemsize - (self._start - length) * size, *x.stride()[:2]))
                entries.append((free - self._start * size, heads * self._length * size, self._length * size))
                free += self._batch * heads * self._length * size
            rows.append(Table._make([*entries, self._start, mask]).flat())
        self._located = [(layer.keys, layer.values) for layer in self._layers]
        locator.table.copy_(torch.tensor(rows, device="cpu"), non_blocking=True)


def _addressable(x: Tensor, vector: int) -> Tensor:
    """transformers' own tensors are, but a caller may have filled the cache."""
    batch, head, token, feature = x.stride()
    is_aligned = not (batch % vector or head % vector or x.data_ptr() % (vector * x.itemsize))
    return x if is_aligned and (token, feature) == (x.size(3), 1) else x.clone(memory_format=torch.contiguous_format)
