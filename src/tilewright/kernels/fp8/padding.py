"""Gives each expert whole tiles of rows, so that no scale spans two experts."""

from __future__ import annotations

from typing import Any, NamedTuple

import triton
import triton.language as tl

from tilewright.core import Planner
from tilewright.kernels.experts.sort import SortedSlots
from tilewright.kernels.fp8.prologues import BLOCK
from tilewright.kernels.gemm.schedule import bins_for
from tilewright.kernels.lang.dependent_launch import wait_for_predecessor
from tilewright.kernels.lang.grid import capped_grid


class PaddedSlots(NamedTuple):
    """As SortedSlots, where every expert has one or more whole tiles of rows. The last row is always padding."""

    ends: Any  # [E]: the row after each expert's last tile
    slots: Any  # each row's slot, or -1 for padding
    rows: Any  # [T, K]: each slot's row, or -1 if it is empty


@triton.jit
def tilewright_pad_slots(
    padded: PaddedSlots,
    routing: SortedSlots,
    experts: tl.tensor,
    slot_count: tl.tensor,
    tile_count: tl.tensor,
    BINS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    wait_for_predecessor(PDL)
    bins, lanes = tl.arange(0, BINS), tl.arange(0, BLOCK)
    ends = tl.load(routing.ends + bins, bins < experts, other=0)
    starts = tl.load(routing.ends + bins - 1, (bins > 0) & (bins < experts), other=0)
    lengths = tl.where(bins < experts, tl.maximum(tl.cdiv(ends - starts, BLOCK), 1) * BLOCK, 0)
    padded_ends = tl.cumsum(lengths, 0)
    tl.store(padded.ends + bins, padded_ends, (bins < experts) & (tl.program_id(0) == 0))
    for tile in range(tl.program_id(0), tile_count, tl.num_programs(0)):
        rows = tile * BLOCK + lanes
        owns = (padded_ends - lengths <= tile * BLOCK) & (tile * BLOCK < padded_ends)
        sources = rows + tl.sum(tl.where(owns, starts - (padded_ends - lengths), 0))
        slots = tl.load(routing.slots + sources, sources < tl.sum(tl.where(owns, ends, 0)), other=-1)
        tl.store(padded.slots + rows, slots)
        tl.store(padded.rows + slots, rows, slots >= 0)
        is_empty = (rows >= tl.max(ends)) & (rows < slot_count)  # the sort put those last
        tl.store(padded.rows + tl.load(routing.slots + rows, is_empty, other=0), -1, is_empty)


def most_rows(slot_count: int, experts: int) -> int:
    return (slot_count // BLOCK.value + experts) * BLOCK.value


def launch(p: Planner, padded: PaddedSlots, routing: SortedSlots) -> None:
    experts, tiles = routing.ends.numel, padded.slots.numel // BLOCK.value
    grid, bins = capped_grid(p, tiles), bins_for(experts)
    p.launch(tilewright_pad_slots, grid, padded, routing, experts, routing.slots.numel, tiles, BINS=bins)
