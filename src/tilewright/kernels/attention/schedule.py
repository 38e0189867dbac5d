"""The entry point that attention's passes share, and the order in which its programs take their tiles."""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from tilewright.kernels.attention.documents import Documents, find_document
from tilewright.kernels.attention.pages import find_request, keys_of, tokens_of
from tilewright.kernels.attention.problem import Sizes
from tilewright.kernels.attention.visibility import Inputs
from tilewright.kernels.hints import ZERO, named_after
from tilewright.kernels.lang.dependent_launch import wait_for_predecessor


class Schedule(NamedTuple):
    heads: int  # the batch's KV heads, times their splits
    tiles: int  # for each of them
    l2_group: int  # how many heads fit in the L2 cache together
    documents: Documents | None = None  # if they are packed, `tiles` counts slots


@triton.jit(repr=named_after("PASS", "tilewright_attention"))
def attention(
    inputs: tl.tuple, tensors: tl.tuple, schedule: Schedule, PASS: tl.constexpr, FORM: tl.constexpr, PDL: tl.constexpr
) -> None:
    """`tensors` holds what only this pass reads and writes."""
    wait_for_predecessor(PDL)
    if FORM.loops:
        for program in range(tl.program_id(0), schedule.heads * schedule.tiles, tl.num_programs(0)):
            _run(program, inputs, tensors, schedule, PASS, FORM)
    else:  # even a loop of one iteration has addresses hoisted out of it, which then spill
        _run(tl.program_id(0), inputs, tensors, schedule, PASS, FORM)


@triton.jit
def _run(
    program: tl.tensor, inputs: Inputs, tensors: tl.tuple, schedule: Schedule, PASS: tl.constexpr, FORM: tl.constexpr
) -> None:
    head, rank = locate_tile(program, schedule)
    if FORM.paged:
        _run_request(head, rank, inputs, tensors, PASS, FORM)
    elif FORM.packed:
        batch, kv_heads, group, _q_len, _kv_len = inputs.sizes
        q_begin, q_end, k_begin, k_end, rank, has_tile = find_document(schedule.documents, rank, group, FORM)
        if has_tile:
            PASS(
                head,
                rank,
                Inputs(  # a record that holds None can be passed, but not assigned or returned
                    inputs.q,
                    inputs.k,
                    inputs.v,
                    Sizes(batch, kv_heads, group, q_end, k_end),
                    inputs.scale,
                    inputs.cap_scale,
                    inputs.low + k_end - q_end,
                    inputs.high + k_end - q_end,
                    inputs.mask,
                    inputs.spans,
                    inputs.dropout,
                    q_begin,
                    k_begin,
                ),
                tensors,
                FORM,
            )
    else:
        PASS(head, rank, inputs, tensors, FORM)


@triton.jit
def _run_request(
    head: tl.tensor, rank: tl.tensor, inputs: Inputs, tensors: tl.tuple, PASS: tl.constexpr, FORM: tl.constexpr
) -> None:
    """Without `cu_seqlens` the requests are the batch. With it they are packed, and `rank` is a slot."""
    batch, kv_heads, group, q_len, _page_size = inputs.sizes
    if inputs.pages.cu_seqlens is None:
        request = (head // tensors.splits if FORM.split else head) // kv_heads
        q_begin, q_end = 0, q_len
    else:
        request = find_request(inputs.pages, rank, group, FORM.rows)
        q_begin, q_end = tokens_of(inputs.pages, request, q_len)
        rank -= q_begin * group // FORM.rows + request
    if (rank >= 0) & (rank * FORM.rows < (q_end - q_begin) * group):
        length, first_entry = keys_of(inputs.pages, request)
        reach = length if inputs.pages.window is None else inputs.pages.window - 1
        PASS(
            head,
            rank,
            Inputs(
                inputs.q,
                inputs.k,
                inputs.v,
                Sizes(batch, kv_heads, group, q_end, length),
                inputs.scale,
                inputs.cap_scale,
                length - q_end - reach,
                length - q_end,
                inputs.mask,
                inputs.spans,
                inputs.dropout,
                q_begin,
                ZERO,
                inputs.pages,
                first_entry,
            ),
            tensors,
            FORM,
        )


@triton.jit
def locate_tile(program: tl.tensor, schedule: Schedule) -> tl.tuple:
    """Return a head, and the rank of a tile in it.

    KV heads are scheduled in groups whose K and V fit in L2. A group takes all its first tiles before any second one,
    so that under a causal mask the long ones go first.
    """
    heads, tiles, l2_group = schedule.heads, schedule.tiles, schedule.l2_group
    remaining = heads * tiles - 1 - program  # counted from the end, where a short group would leave SMs idle
    first = remaining // (l2_group * tiles) * l2_group
    size, within = tl.minimum(l2_group, heads - first), remaining - first * tiles
    return first + within % size, tiles - 1 - within // size
