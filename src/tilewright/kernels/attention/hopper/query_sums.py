"""Adds up the gradient of the queries over the tiles of keys, in their order, so that it repeats bit for bit.

Each block of queries has float32 sums in memory, and a turn: one more than the last tile that has added to them.
A tile waits for the one before it, which was drawn earlier. Warps of their own do the waiting, and TMA adds.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma

from tilewright.kernels.attention.access import View, store_rows
from tilewright.kernels.attention.documents import Documents, find_document
from tilewright.kernels.attention.hopper.form import Problem
from tilewright.kernels.attention.hopper.work import find_key_work
from tilewright.kernels.attention.schedule import Schedule
from tilewright.kernels.lang import hopper
from tilewright.kernels.lang.dependent_launch import wait_for_predecessor
from tilewright.kernels.lang.hopper import Ring

WRITERS = gl.constexpr(2)  # one block's trips to memory take longer than a step, so they take alternate steps
HALF_BLOCK = 128, 32  # a warpgroup's 64 by 64 numbers, in lines as long as TMA's widest swizzle
_LINES, _LINE = map(gl.constexpr, HALF_BLOCK)


class QuerySums(NamedTuple):
    blocks: Any  # [batch, heads, slots] of two halves, each in the order of a warpgroup's threads
    turns: Any  # int32 [batch, heads, slots]. They start at zero
    slots: Any


@gluon.jit
def new_ring(sums: QuerySums, CONSUMERS: gl.constexpr) -> Ring:
    return hopper.ring_of(hopper.slots_for(sums.blocks, WRITERS * CONSUMERS), WRITERS, CONSUMERS, 1)


@gluon.jit
def send(ring: Ring, n: gl.tensor, half: gl.tensor, CONSUMER: gl.constexpr) -> None:
    slot = hopper.wait_until_empty(ring, n)
    ring.tiles.index(slot * 2 + CONSUMER).store(hopper.in_thread_order(half).reshape([_LINES, _LINE]))
    fence_async_shared()
    hopper.publish(ring, n)


@gluon.jit
def write(
    numbers: Ring,
    ring: Ring,
    sums: QuerySums,
    problem: Problem,
    schedule: Schedule,
    FORM: gl.constexpr,
    WRITER: gl.constexpr,
) -> None:
    number, drawn, count = hopper.receive_numbers(numbers, 0)[0], 0, 0
    while number >= 0:
        work = find_key_work(number, problem, schedule, FORM)
        for step in range((count + WRITER) % WRITERS, work.steps, WRITERS):
            head, block = work.first_head + step % work.heads, work.end_block - 1 - step // work.heads  # as `next_step`
            place = (work.batch * problem.sizes.kv_heads * problem.sizes.group + head) * sums.slots + work.slot + block
            follows = block < work.blocks_before
            if follows:
                while gl.atomic_add(sums.turns + place, 0, sem="acquire") != work.rank:
                    pass
            hopper.wait_until_full(ring, count + step)
            for half in gl.static_range(2):
                at, tile = ((place * 2 + half) * _LINES, 0), ring.tiles.index(WRITER * 2 + half)
                if follows:
                    hopper.async_add(sums.blocks, at, tile)
                else:
                    hopper.async_store(sums.blocks, at, tile)
            tma.store_wait(0)
            hopper.release(ring, count + step)
            hopper.wait_until_stored()
            gl.atomic_xchg(sums.turns + place, work.rank + 1, sem="release")
        drawn, count = drawn + 1, count + work.steps
        number = hopper.receive_numbers(numbers, drawn)[0]


@triton.jit(repr=lambda _: "tilewright_hopper_attention_dq")
def finish(
    sums: QuerySums,
    grad_q: View,
    problem: Problem,
    documents: Documents | None,
    FORM: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Scales and rounds a block of sums. One that no tile has reached sees no key."""
    wait_for_predecessor(PDL)
    place, heads = tl.program_id(0), problem.sizes.kv_heads * problem.sizes.group
    head, slot = place // sums.slots, place % sums.slots
    begin, end, first, has_block = 0, problem.sizes.q_len, slot * FORM.rows, True
    if documents is not None:
        begin, end, _k_begin, _k_end, rank, has_block = find_document(documents, slot, 1, FORM)
        first = begin + rank * FORM.rows - ((begin - end) & (FORM.rows - 1))
    if has_block:
        offsets = place.to(tl.int64) * (2 * _LINES * _LINE) + tl.arange(0, 2 * _LINES * _LINE)
        block = tl.load(sums.blocks + offsets, tl.load(sums.turns + place) > 0, other=0.0) * problem.scale
        # See `hopper.in_thread_order`. The halves lie side by side for a wide head.
        block = block.to(grad_q.base.dtype.element_ty).reshape(2, 8, 4, 8, 4, 2, 2)
        block = block.permute(2, 5, 3, 0, 1, 4, 6) if FORM.rows == 64 else block.permute(0, 2, 5, 3, 1, 4, 6)
        query = first + tl.arange(0, FORM.rows)
        rows = (head // heads, head % heads, query)
        store_rows(grad_q, rows, (query >= begin) & (query < end), block.reshape(FORM.rows, grad_q.width))
