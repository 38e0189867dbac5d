"""Where a replayed step finds a layer's keys and values.

A graph fixes its kernels' arguments, so the addresses are read from a table. Earlier tokens stay in the tensors of
transformers' cache, and new ones go to a page. One graph thus serves every length, and no cache is copied for it.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import triton
import triton.language as tl

UNUSED_ROW = 2**30  # the first key of a row that only fills up the batch


class Table(NamedTuple):
    """A row of int64, for one layer.

    Each of the first four is an offset from `Cache.memory`, a batch stride and a head stride, in elements. The offset
    is that which position 0 would have. Tokens are contiguous. If both heads are whole vectors, so are these numbers.
    """

    past_keys: tuple[int, int, int]
    page_keys: tuple[int, int, int]
    past_values: tuple[int, int, int]
    page_values: tuple[int, int, int]
    page_start: int  # the position of the page's first token
    mask: tuple[int, int]  # the prompt's mask: its offset from `Cache.mask`, and its batch stride

    def flat(self) -> list[int]:
        return [*self.past_keys, *self.page_keys, *self.past_values, *self.page_values, self.page_start, *self.mask]


TABLE_WIDTH = 15
_VALUES, _PAGE, _PAGE_START, _MASK = map(tl.constexpr, (6, 3, 12, 13))


class Cache(NamedTuple):
    memory: Any  # a pointer of the cache's dtype
    mask: Any  # and one to bytes
    table: Any
    position: Any  # of the new token
    spans: Any  # [batch, 2]: each row's first key, and one past the last that its mask hides
    window: Any  # 0 for none
    chunk: Any  # a query sees only its own chunk of so many keys, counted from the first. 0 for none


class Head(NamedTuple):
    """One KV head of one row."""

    k: Any  # the offsets of position 0, in the past and in the page
    v: Any
    page_start: Any
    mask: Any  # a pointer to the row
    holes_end: Any
    begin: Any  # the first key that the query sees
    position: Any


@triton.jit
def locate(cache: Cache, batch: tl.tensor, head: tl.tensor, VECTOR: tl.constexpr) -> Head:
    position = tl.load(cache.position).to(tl.int32)
    first, holes_end = tl.load(cache.spans + 2 * batch), tl.load(cache.spans + 2 * batch + 1)
    begin = tl.where(cache.window > 0, tl.maximum(first, position + 1 - cache.window), first)
    in_chunk = tl.maximum(position - first, 0) % tl.maximum(cache.chunk, 1)
    begin = tl.where(cache.chunk > 0, tl.maximum(begin, position - in_chunk), begin)
    keys = _offsets(cache.table, batch, head, VECTOR)
    values = _offsets(cache.table + _VALUES, batch, head, VECTOR)
    mask = cache.mask + tl.load(cache.table + _MASK) + batch * tl.load(cache.table + _MASK + 1)
    return Head(keys, values, tl.load(cache.table + _PAGE_START).to(tl.int32), mask, holes_end, begin, position)


@triton.jit
def _offsets(entry: tl.tensor, batch: tl.tensor, head: tl.tensor, VECTOR: tl.constexpr) -> tl.tuple:
    """The division changes nothing, and proves the alignment to the compiler."""
    return [
        (tl.load(at) + batch * tl.load(at + 1) + head * tl.load(at + 2)) // VECTOR * VECTOR
        for at in (entry, entry + _PAGE)
    ]


@triton.jit
def load_tokens(
    cache: Cache, offsets: tl.tuple, page_start: tl.tensor, position: tl.tensor, valid: tl.tensor, like: tl.tuple
) -> tl.tensor:
    """`like` is a View with the head's size."""
    start = tl.where(position < page_start, offsets[0], offsets[1]) + position.to(tl.int64) * like.head_dim
    column = tl.arange(0, like.width)[None, :]
    return tl.load(cache.memory + start[:, None] + column, valid[:, None] & (column < like.head_dim), 0.0)


@triton.jit
def store_token(
    cache: Cache, offsets: tl.tuple, position: tl.tensor, valid: tl.tensor, token: tl.tensor, like: tl.tuple
) -> None:
    column = tl.arange(0, like.width)[None, :]
    start = offsets[1] + position.to(tl.int64) * like.head_dim
    tl.store(cache.memory + start + column, token.to(cache.memory.dtype.element_ty), valid & (column < like.head_dim))


@triton.jit
def is_shown(head: Head, position: tl.tensor, valid: tl.tensor) -> tl.tensor:
    """Left padding lies before `begin`, so the usual row reads no mask."""
    return valid & (tl.load(head.mask + position, valid & (position < head.holes_end), 1) != 0)
