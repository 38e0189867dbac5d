"""Packed documents: sequences that lie end to end, and see only themselves.

A tile never spans two documents. The grid has a slot for every tile that any boundaries could need, so the host need
not read them, and a program whose slot is spare does nothing.
"""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from tilewright.kernels.attention.access import View, address
from tilewright.kernels.lang.dependent_launch import wait_for_predecessor
from tilewright.kernels.lang.math import maximum

_SCANNED = tl.constexpr(128)


class Documents(NamedTuple):
    """The first and the last hold the tokens outside the caller's boundaries, and attend to nothing."""

    starts: tl.tensor  # int32 [count + 1, 2]: each one's first query and first key, and then both lengths
    count: tl.tensor


@triton.jit(repr=lambda _: "tilewright_attention_boundaries")
def tidy_boundaries(given: tl.tuple, lengths: tl.tuple, documents: Documents, PDL: tl.constexpr) -> None:
    """Program 0 takes the queries' boundaries and program 1 the keys'. Whatever they hold, they come out in order."""
    wait_for_predecessor(PDL)
    for side in range(tl.program_id(0), 2, tl.num_programs(0)):
        if side == 0:
            _tidy(given[0], lengths[0], documents.starts, documents.count)
        else:
            _tidy(given[1], lengths[1], documents.starts + 1, documents.count)


@triton.jit
def _tidy(given: View, length: tl.tensor, starts: tl.tensor, count: tl.tensor) -> None:
    highest = length * 0
    for first in range(0, count + 1, _SCANNED):
        index = first + tl.arange(0, _SCANNED)
        start = tl.load(address(given, (index - 1,)), (index > 0) & (index < count), 0)
        start = tl.where(index >= count, length, tl.minimum(tl.maximum(start, highest), length)).to(tl.int32)
        tl.store(starts + index * 2, tl.associative_scan(start, 0, maximum), index <= count)
        highest = tl.max(start)


@triton.jit
def find_document(documents: Documents, slot: tl.tensor, group: tl.tensor, FORM: tl.constexpr) -> tl.tuple:
    """Return the slot's intervals of queries and of keys, its rank among their tiles, and whether it has a tile.

    A document that starts at row r has its first slot at r // TILE, plus one for each document before it.
    """
    TILE: tl.constexpr = FORM.keys if FORM.owns_keys else FORM.rows
    starts, rows = documents.starts + (1 if FORM.owns_keys else 0), 1 if FORM.owns_keys else group
    index, after = documents.count * 0, documents.count
    while after - index > 1:
        middle = (index + after) // 2
        is_reached = tl.load(starts + middle * 2) * rows // TILE + middle <= slot
        index, after = tl.where(is_reached, middle, index), tl.where(is_reached, after, middle)

    at, is_outside = documents.starts + index * 2, (index == 0) | (index == documents.count - 1)
    q_begin, k_begin, q_end, k_end = tl.load(at), tl.load(at + 1), tl.load(at + 2), tl.load(at + 3)
    if FORM.owns_keys:
        begin, end, q_end = k_begin, k_end, tl.where(is_outside, q_begin, q_end)
    else:
        begin, end, k_end = q_begin * group, q_end * group, tl.where(is_outside, k_begin, k_end)
    rank = slot - begin // TILE - index
    return q_begin, q_end, k_begin, k_end, rank, rank * TILE < end - begin
