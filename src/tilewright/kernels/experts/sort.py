"""Sorts tokens' slots by expert: a stable counting sort, in one launch for few slots and two for many."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from tilewright.core import Decline, Planner, Spec, cdiv
from tilewright.core.spec import Shape
from tilewright.kernels.gemm import Grouping, Groups, Indexed, Scatter
from tilewright.kernels.gemm.schedule import bins_for
from tilewright.kernels.lang.dependent_launch import wait_for_predecessor
from tilewright.kernels.pointwise.copying import contiguous

MOST_EXPERTS = 4096
_BLOCK = tl.constexpr(128)  # slots that are ranked against each other
_COUNTED = tl.constexpr(1024)  # slots in one step of a histogram
_MOST_SLOTS_IN_ONE_LAUNCH = 4096  # each program then counts them all
_TABLE_ELEMENTS = 8192  # of the counts, in one step


class SortedSlots(NamedTuple):
    """Slot s is choice s % K of token s // K. A row is a place in the sorted order, where empty slots come last."""

    ends: Any  # [E]: the row after each expert's last
    tokens: Any  # [T * K]: each row's token
    slots: Any  # [T * K]: each row's slot
    rows: Any  # [T, K]: each slot's row

    @property
    def filled(self) -> Spec:
        """The number of rows that belong to an expert."""
        return self.ends.narrow(0, self.ends.numel - 1, 1)

    def groups(self, expected: int) -> Groups:
        return Groups(Grouping.ROWS, self.ends, expected)

    def gathered(self, x: Spec) -> Indexed:
        return Indexed(x, self.tokens)

    def scatter(self, factors: Spec | None = None) -> Scatter:
        return Scatter(self.rows.shape[1], self.rows, self.filled, self.slots, factors)


class _SortSizes(NamedTuple):
    slots: int
    share: int  # of the slots, for each program
    experts: int
    per_token: int


@triton.jit
def _histogram(ids: tl.tensor, first: tl.tensor, stop: tl.tensor, experts: tl.tensor, BINS: tl.constexpr) -> tl.tensor:
    counts = tl.zeros((BINS,), tl.int32)
    for start in range(first, stop, _COUNTED):
        slots = start + tl.arange(0, _COUNTED)
        chosen = tl.load(ids + slots, slots < stop, other=-1)
        filled = (chosen >= 0) & (chosen < experts)
        counts += tl.histogram(tl.where(filled, chosen, 0).to(tl.int32), BINS, filled)
    return counts


@triton.jit
def tilewright_count_slots(
    table: tl.tensor, ids: tl.tensor, sizes: tl.tuple, BINS: tl.constexpr, PDL: tl.constexpr
) -> None:
    wait_for_predecessor(PDL)
    first = tl.program_id(0) * sizes.share
    counts = _histogram(ids, first, tl.minimum(first + sizes.share, sizes.slots), sizes.experts, BINS)
    tl.store(table + tl.program_id(0) * BINS + tl.arange(0, BINS), counts)


@triton.jit
def tilewright_sort_slots(
    routing: tl.tuple,
    table: tl.tensor,  # each program's counts, or None if each must count all the slots itself
    ids: tl.tensor,
    sizes: tl.tuple,
    BINS: tl.constexpr,
    TABLE_ROWS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    wait_for_predecessor(PDL)
    count, share, experts = sizes.slots, sizes.share, sizes.experts
    program, bins = tl.program_id(0), tl.arange(0, BINS)
    first = program * share
    if table is not None:
        before, totals = tl.zeros((BINS,), tl.int32), tl.zeros((BINS,), tl.int32)
        for start in range(0, tl.num_programs(0), TABLE_ROWS):
            owners = start + tl.arange(0, TABLE_ROWS)[:, None]
            counts = tl.load(table + owners * BINS + bins[None, :], owners < tl.num_programs(0), other=0)
            before, totals = before + tl.sum(tl.where(owners < program, counts, 0), 0), totals + tl.sum(counts, 0)
    else:
        before = _histogram(ids, first * 0, first, experts, BINS)
        totals = before + _histogram(ids, first, count, experts, BINS)
    after = tl.cumsum(totals, 0)
    tl.store(routing.ends + bins, after, (bins < experts) & (program == 0))
    next_rows, next_empty = after - totals + before, tl.sum(totals - before) + first

    lanes = tl.arange(0, _BLOCK)
    for start in range(first, tl.minimum(first + share, count), _BLOCK):
        slots = start + lanes
        chosen = tl.load(ids + slots, slots < count, other=-1)
        filled = (chosen >= 0) & (chosen < experts)
        expert = tl.where(filled, chosen, -1).to(tl.int32)
        earlier = (expert[:, None] == expert[None, :]) & (lanes[None, :] < lanes[:, None])
        known = tl.maximum(expert, 0)
        rows = tl.where(filled, tl.gather(next_rows, known, 0), next_empty) + tl.sum(earlier.to(tl.int32), 1)
        tl.store(routing.rows + slots, rows, slots < count)
        tl.store(routing.slots + rows, slots, slots < count)
        tl.store(routing.tokens + rows, slots // sizes.per_token, slots < count)
        next_rows += tl.histogram(known, BINS, filled)
        next_empty += tl.sum(1 - filled.to(tl.int32))


def shapes(ids: Any, experts: int) -> list[Shape]:
    """The shapes of a SortedSlots' tensors, which are int32."""
    tokens, per_token = ids.shape
    return [(experts,), (tokens * per_token,), (tokens * per_token,), (tokens, per_token)]


def launch(p: Planner, ids: Spec, routing: SortedSlots) -> None:
    """`ids` is [T, K]. One outside [0, experts) is an empty slot."""
    count, experts = ids.numel, routing.ends.numel
    bins = bins_for(experts)
    if count > 2**30 or experts > MOST_EXPERTS:
        raise Decline(f"there are more than 2**30 slots or {MOST_EXPERTS} experts")
    blocks = cdiv(count, _BLOCK.value) or 1
    share = cdiv(blocks, min(2 * p.target.cores, p.target.max_grid[0])) * _BLOCK.value
    programs = cdiv(count, share) or 1
    ids, sizes = contiguous(p, ids), _SortSizes(count, share, experts, ids.shape[1])
    table = None
    if count > _MOST_SLOTS_IN_ONE_LAUNCH:
        table = p.empty((programs, bins), torch.int32)
        p.launch(tilewright_count_slots, (programs,), table, ids, sizes, BINS=bins)
    table_rows = _TABLE_ELEMENTS // max(bins, 128)
    p.launch(tilewright_sort_slots, (programs,), routing, table, ids, sizes, BINS=bins, TABLE_ROWS=table_rows)
