"""Maps a tile's number to its matrix or group, its split of K, and its rows and columns.

No schedule of ragged tiles is stored: each program works it out from the groups' ends, in registers.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import triton
import triton.language as tl

from tilewright.kernels.gemm.problem import Grouping
from tilewright.kernels.hints import next_power_of_2
from tilewright.kernels.lang.indexing import unravel

_FEWEST_BINS = 32


@dataclass(frozen=True)
class TileOrder:
    """The compile-time part of a schedule. It leaves out levels with one member, which saves their divisions."""

    block_m: int
    block_n: int
    block_k: int
    loop: bool  # a program takes several tiles
    grouping: str = Grouping.NONE
    bins: int = 1  # a power of two, at least the number of groups
    xcds: int = 1
    batched: bool = True
    split: bool = False
    one_row: bool = False

    @property
    def ragged_rows(self) -> bool:
        return self.grouping in (Grouping.ROWS, Grouping.CHOSEN)


class TileSchedule(NamedTuple):
    row_tiles: Any  # with ragged rows, an upper bound
    column_tiles: Any
    batch: Any
    group_m: Any = 1
    splits: Any = 1
    k_steps: Any = 1  # in each split


class GroupTable(NamedTuple):
    pointer: Any  # to each group's end or, with Grouping.CHOSEN, to each row's group
    stride: Any
    num_groups: Any
    length: Any  # of the ragged side


def bins_for(groups: int) -> int:
    """Returns the length of a vector with a lane for each group. Up to a warp's width, all counts share a binary."""
    return max(next_power_of_2(groups), _FEWEST_BINS)


class Span(NamedTuple):
    start: Any
    size: Any


class TileCounts(NamedTuple):
    tiles: Any
    row_tiles: Any
    group_keys: Any  # with ragged rows, `first row tile * bins + group` for each group, or -1 if it is empty


class TilePosition(NamedTuple):
    batch: Any  # or the group
    split: Any
    row: Any  # with ragged rows, counted from the span's start
    column: Any
    k_steps: Any
    span: Any  # of the ragged side, if there is one


@triton.jit
def count_tiles(schedule: tl.tuple, groups: tl.tuple, ORDER: tl.constexpr) -> tl.tuple:
    if ORDER.grouping == "ragged rows":
        return count_ragged_tiles(schedule, groups, tl.arange(0, ORDER.bins), ORDER)
    else:
        return _counts(schedule, schedule.row_tiles, 0)


@triton.jit
def count_ragged_tiles(schedule: tl.tuple, groups: tl.tuple, group: tl.tensor, ORDER: tl.constexpr) -> tl.tuple:
    """`group` numbers the bins."""
    counts = tl.cdiv(span_of(group, groups).size, ORDER.block_m)
    firsts = tl.cumsum(counts, 0) - counts
    row_tiles = tl.minimum(tl.sum(counts), schedule.row_tiles)  # only ends that go backwards could pass the bound
    return _counts(schedule, row_tiles, tl.where((counts > 0) & (firsts < row_tiles), firsts * ORDER.bins + group, -1))


@triton.jit
def _counts(schedule: tl.tuple, row_tiles: tl.tensor, keys: tl.tensor) -> tl.tuple:
    return TileCounts(row_tiles * schedule.column_tiles * schedule.batch * schedule.splits, row_tiles, keys)


@triton.jit
def span_of(group: tl.tensor, groups: tl.tuple) -> tl.tuple:
    """The span is clamped to the ragged side, whatever the table holds."""
    start = tl.load(groups.pointer + (group - 1) * groups.stride, (group > 0) & (group < groups.num_groups), other=0)
    end = tl.load(groups.pointer + group * groups.stride, group < groups.num_groups, other=0)
    start = tl.minimum(tl.maximum(start, 0), groups.length).to(tl.int32)
    return Span(start, tl.maximum(tl.minimum(end, groups.length), start).to(tl.int32) - start)


@triton.jit
def locate(number: tl.tensor, counts: tl.tuple, schedule: tl.tuple, groups: tl.tuple, ORDER: tl.constexpr) -> tl.tuple:
    column = _across_xcds(tl.cast(number, tl.int32), counts.tiles, ORDER.xcds)
    batch, split, row = tl.cast(0, tl.int32), tl.cast(0, tl.int32), tl.cast(0, tl.int32)
    if ORDER.batched or ORDER.split:
        column, batch = unravel(column, (counts.row_tiles * schedule.column_tiles, counts.tiles))
    if ORDER.split:
        split, batch = unravel(batch, (schedule.splits, counts.tiles))
    if ORDER.grouping == "chosen":  # rows share weights only by chance, so their order does not matter
        row, column = unravel(column, (counts.row_tiles, schedule.column_tiles))
    elif ORDER.grouping != "ragged rows" and not ORDER.one_row:
        row, column = _grouped_order(column, counts.row_tiles, schedule.column_tiles, schedule.group_m)

    span, k_steps = Span(0, 0), schedule.k_steps
    if ORDER.grouping == "ragged rows":
        limit = (column // schedule.column_tiles + 1) * ORDER.bins
        key = tl.max(tl.where(counts.group_keys < limit, counts.group_keys, -1))
        batch, within = key % ORDER.bins, column - key // ORDER.bins * schedule.column_tiles
        span = span_of(batch, groups)
        # Bands stay within a group, since two groups share no weights. They are as even as can be.
        row_tiles = tl.cdiv(span.size, ORDER.block_m)
        band = tl.cdiv(row_tiles, tl.maximum(row_tiles // schedule.group_m, 1))
        row, column = _grouped_order(within, row_tiles, schedule.column_tiles, band)
    elif ORDER.grouping == "chosen":
        chosen = tl.load(groups.pointer + row * groups.stride)
        exists = (chosen >= 0) & (chosen < groups.num_groups)
        batch, span, row = tl.where(exists, chosen, 0).to(tl.int32), Span(row, exists.to(tl.int32)), row * 0
    elif ORDER.grouping == "ragged depth":
        span = span_of(batch, groups)
        k_steps = tl.maximum(tl.cdiv(tl.cdiv(span.size, ORDER.block_k), schedule.splits if ORDER.split else 1), 1)
    return TilePosition(batch, split, row * ORDER.block_m, column * ORDER.block_n, k_steps, span)


@triton.jit
def _across_xcds(tile: tl.tensor, tiles: tl.tensor, XCDS: tl.constexpr) -> tl.tensor:
    """AMD assigns programs to its XCDs round-robin. This gives each XCD, and so each L2, consecutive tiles."""
    if XCDS > 1:
        xcd = tile % XCDS
        tile = xcd * (tiles // XCDS) + tl.minimum(xcd, tiles % XCDS) + tile // XCDS
    return tile


@triton.jit
def _grouped_order(tile: tl.tensor, row_tiles: tl.tensor, column_tiles: tl.tensor, group_m: tl.tensor) -> tl.tuple:
    """Walks down `group_m` rows of tiles before it moves right, so that concurrent tiles share operands in L2."""
    within, band = unravel(tile, (group_m * column_tiles, row_tiles))
    row, column = unravel(within, (tl.minimum(row_tiles - band * group_m, group_m), column_tiles))
    return band * group_m + row, column
