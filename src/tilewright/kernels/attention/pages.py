"""A paged KV cache: how the kernels find a request's keys in it, and the kernel that writes the new ones.

The cache is seen as [pages, heads, page_size, head_dim], and a request's pages are consecutive entries of one table.
With a window the pages form a ring, in which position p has the slot p % window.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import triton
import triton.language as tl

from tilewright.kernels.attention.access import View, address, row_elements
from tilewright.kernels.lang.dependent_launch import wait_for_predecessor


class Pages(NamedTuple):
    table: View
    table_starts: View  # each request's first entry
    lengths: View  # each request's count of keys, the new ones included
    cu_seqlens: View | None  # of the new tokens. None if each request has one
    requests: tl.tensor
    entries: tl.tensor  # of the table
    count: tl.tensor  # of the cache's pages
    window: tl.tensor | None
    page_size: tl.constexpr
    holds_tiles: tl.constexpr  # no tile of keys crosses the end of a page or of the ring
    # A chunk of a prompt can overwrite keys in the ring that its own first queries see. It is therefore written after
    # the attention, which reads its keys and values from these.
    new_k: Any = None
    new_v: View | None = None
    one_load: tl.constexpr = None  # a tile's pointers may lead into both tensors, which Triton cannot compile for AMD


@triton.jit
def find_request(pages: Pages, slot: tl.tensor, group: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    """A request that starts at row r has its first slot at r // TILE, plus one for each request before it.

    With a TILE of 0, a slot is a token. The padding after the last request counts as one more request.
    """
    index, after = pages.requests * 0, pages.requests + 1
    while after - index > 1:
        middle = (index + after) // 2
        first = _item(pages.cu_seqlens, middle)
        if TILE > 0:
            first = first * group // TILE + middle
        index, after = tl.where(first <= slot, middle, index), tl.where(first <= slot, after, middle)
    return index


@triton.jit
def tokens_of(pages: Pages, request: tl.tensor, tokens: tl.tensor) -> tl.tuple:
    """Return the request's first new token and one past its last."""
    begin, end = _item(pages.cu_seqlens, request), _item(pages.cu_seqlens, tl.minimum(request + 1, pages.requests))
    end = tl.where(request < pages.requests, tl.minimum(end, tokens), tokens)
    return tl.maximum(begin, 0), end


@triton.jit
def keys_of(pages: Pages, request: tl.tensor) -> tl.tuple:
    """Return the request's count of keys, and its first entry in the table. The padding has no keys."""
    exists = request < pages.requests
    length = tl.load(address(pages.lengths, (request,)), exists, 0).to(tl.int32)
    return length, tl.load(address(pages.table_starts, (request,)), exists, 0).to(tl.int32)


@triton.jit
def locate_keys(pages: Pages, first_entry: tl.tensor, start: tl.tensor, end: tl.tensor, KEYS: tl.constexpr) -> tl.tuple:
    """For a tile of positions from `start`, return their pages, their rows in those, and which precede `end`."""
    step = tl.arange(0, KEYS)
    if pages.holds_tiles:
        page, row = _locate(pages, first_entry, start)
        row += step
    else:
        page, row = _locate(pages, first_entry, start + step)
    return page, row, start + step < end


@triton.jit
def load_keys(
    cache: View, new: View | None, head: tl.tensor, located: tl.tuple, token: tl.tuple, ONE_LOAD: tl.constexpr
) -> tl.tensor:
    """`token` holds each key's place in `new`, and whether it is read from there."""
    page, row, valid = located
    pointers, inside = row_elements(cache, (page, head, row))
    inside &= valid[:, None]
    if new is None:
        tile = tl.load(pointers, inside, other=0.0)
    else:
        others, is_new = row_elements(new, (0, head, token[0]))[0], token[1][:, None]
        if ONE_LOAD:
            tile = tl.load(tl.where(is_new, others, pointers), inside, other=0.0)
        else:
            tile = tl.where(is_new, tl.load(others, inside & is_new, 0.0), tl.load(pointers, inside & ~is_new, 0.0))
    return tile


@triton.jit
def load_key_pieces(cache: tl.tuple, pages: Pages, head: tl.tensor, located: tl.tuple, token: tl.tuple) -> tl.tuple:
    tiles = ()  # type: tl.tuple
    for piece in tl.static_range(len(cache)):
        if pages.new_k is None:
            tiles = tiles + (load_keys(cache[piece], None, head, located, token, False),)
        else:
            tiles = tiles + (load_keys(cache[piece], pages.new_k[piece], head, located, token, pages.one_load),)
    return tiles


@triton.jit(repr=lambda _: "tilewright_attention_write_pages")
def write_pages(
    new: tl.tuple, cache: tl.tuple, pages: Pages, sizes: tl.tuple, HEADS: tl.constexpr, PDL: tl.constexpr
) -> None:
    """A program takes a token's keys and values. `new` and `cache` are pairs of views, for K and V."""
    wait_for_predecessor(PDL)
    tokens, heads = sizes
    for token in range(tl.program_id(0), tokens, tl.num_programs(0)):
        if pages.cu_seqlens is None:
            request, remaining = token, 1
        else:
            request = find_request(pages, token, 1, 0)
            remaining = tokens_of(pages, request, tokens)[1] - token
        length, first_entry = keys_of(pages, request)
        is_kept = length >= remaining
        if pages.window is not None:
            is_kept &= remaining <= pages.window
        page, row = _locate(pages, first_entry, tl.maximum(length - remaining, 0))
        for first in range(0, heads, HEADS):
            head = first + tl.arange(0, HEADS)
            for side in tl.static_range(2):
                source, inside = row_elements(new[side], (0, head, token))
                inside &= (head < heads)[:, None]
                tl.store(row_elements(cache[side], (page, head, row))[0], tl.load(source, inside), inside & is_kept)


@triton.jit
def _locate(pages: Pages, first_entry: tl.tensor, position: tl.tensor) -> tl.tuple:
    """Return a position's page and its row there. Whatever the table holds, both are inside the cache."""
    slot = tl.cast(position, tl.uint32)
    if pages.window is not None:
        slot %= pages.window.to(tl.uint32)
    entry = tl.minimum(first_entry.to(tl.uint32) + slot // pages.page_size, pages.entries.to(tl.uint32) - 1)
    page = tl.minimum(_item(pages.table, entry).to(tl.uint32), pages.count.to(tl.uint32) - 1)
    return page.to(tl.int32), (slot % pages.page_size).to(tl.int32)


@triton.jit
def _item(x: View, index: tl.tensor) -> tl.tensor:
    return tl.load(address(x, (index,))).to(tl.int32)
