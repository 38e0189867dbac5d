"""Which tile a program has, of queries or of keys, and the part of the other side that it meets."""

from __future__ import annotations

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tilewright.kernels.attention.documents import find_document
from tilewright.kernels.attention.hopper.form import Problem
from tilewright.kernels.attention.schedule import Schedule, locate_tile


class Axis(NamedTuple):
    """The queries or the keys of one sequence."""

    begin: Any
    end: Any
    first: Any  # of the first tile. It lies before `begin` where the tiles are aligned to a document's end


class Work(NamedTuple):
    batch: Any
    head: Any
    queries: Axis
    keys: Axis
    low: Any
    high: Any
    steps: Any  # tiles of keys. It is 0 only for a spare slot of packed documents


class KeyWork(NamedTuple):
    """A tile of keys. Each of its steps is a block of one head's queries."""

    batch: Any
    kv_head: Any
    written: Any  # the batch of its gradients, where each split has its own
    first_head: Any
    heads: Any
    queries: Axis
    keys: Axis
    low: Any
    high: Any
    has_tile: Any  # a spare slot of packed documents has none
    rank: Any  # among its sequence's tiles
    slot: Any  # of the sequence's first block, among those of its head
    end_block: Any
    blocks_before: Any  # the end_block of the tile before it
    steps: Any


@gluon.jit
def find_work(number: gl.tensor, problem: Problem, schedule: Schedule, FORM: gl.constexpr) -> Work:
    head, rank = locate_tile(number, schedule)
    sizes, low, high, has_tile = problem.sizes, problem.low, problem.high, True
    q_begin, q_end, k_begin, k_end = 0, sizes.q_len, 0, sizes.kv_len
    if FORM.packed:  # a descriptor gives zeros before a document but not after it, so tiles are aligned to its end
        q_begin, q_end, k_begin, k_end, rank, has_tile = find_document(schedule.documents, rank, 1, FORM)
        low, high, first = low + k_end - q_end, high + k_end - q_end, q_end - (rank + 1) * FORM.rows
    else:
        first = (schedule.tiles - 1 - rank) * FORM.rows
    start, stop = gl.maximum(first + low, k_begin), gl.minimum(gl.minimum(first + FORM.rows, q_end) + high, k_end)
    steps, heads = gl.cdiv(gl.maximum(stop - start, 1), FORM.keys), sizes.kv_heads * sizes.group
    keys = Axis(k_begin, k_end, stop - steps * FORM.keys if FORM.packed else start)
    return Work(head // heads, head % heads, Axis(q_begin, q_end, first), keys, low, high, gl.where(has_tile, steps, 0))


@gluon.jit
def coordinates(work: Work, head: gl.tensor, axis: Axis, offset: gl.tensor) -> gl.tuple:
    """A descriptor of packed documents has the document's start in the place of the batch."""
    return work.batch + axis.begin, head, axis.first + offset - axis.begin, 0


@gluon.jit
def find_key_work(number: gl.tensor, problem: Problem, schedule: Schedule, FORM: gl.constexpr) -> KeyWork:
    """A sequence's tiles have rising numbers."""
    head, rank = locate_tile(number, schedule)
    sizes, low, high, has_tile, slot = problem.sizes, problem.low, problem.high, True, 0
    queries, keys = Axis(0, sizes.q_len, 0), Axis(0, sizes.kv_len, rank * FORM.keys)
    if FORM.packed:
        q_begin, q_end, k_begin, k_end, own_rank, has_tile = find_document(schedule.documents, rank, 1, FORM)
        document, rank = rank - own_rank - k_begin // FORM.keys, own_rank
        queries = Axis(q_begin, q_end, q_begin - ((q_begin - q_end) & (FORM.rows - 1)))
        keys = Axis(k_begin, k_end, k_begin + rank * FORM.keys - ((k_begin - k_end) & (FORM.keys - 1)))
        low, high, slot = low + k_end - q_end, high + k_end - q_end, q_begin // FORM.rows + document
    first_block = (_clamped(keys.first - high, queries) - queries.first) // FORM.rows
    end_block = gl.cdiv(_clamped(keys.first + FORM.keys - low, queries) - queries.first, FORM.rows)
    blocks_before = gl.where(rank > 0, gl.cdiv(_clamped(keys.first - low, queries) - queries.first, FORM.rows), 0)
    kv_id, split, most = head // problem.splits, head % problem.splits, gl.cdiv(sizes.group, problem.splits)
    batch, kv_head, heads = (
        kv_id // sizes.kv_heads,
        kv_id % sizes.kv_heads,
        gl.minimum(sizes.group - split * most, most),
    )
    written, first_head = split * sizes.batch + batch, kv_head * sizes.group + split * most
    steps = (end_block - first_block) * heads
    return KeyWork(
        batch,
        kv_head,
        written,
        first_head,
        heads,
        queries,
        keys,
        low,
        high,
        has_tile,
        rank,
        slot,
        end_block,
        blocks_before,
        steps,
    )


@gluon.jit
def _clamped(position: gl.tensor, axis: Axis) -> gl.tensor:
    return gl.minimum(gl.maximum(position, axis.begin), axis.end)
