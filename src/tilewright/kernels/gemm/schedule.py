"""Which tile a number stands for: its matrix or group, its split of K, and its rows and columns.

A kernel's `schedule` is (tiles along M, tiles along N, matrices, group_m, splits, steps along K in each split).
Its `groups` are empty, or (table, its stride, the number of groups, the length of the ragged side).
No schedule of ragged tiles is ever stored: each program works it out from the groups' ends, in registers.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import triton
import triton.language as tl

from tilewright.core import Spec
from tilewright.kernels.gemm.problem import Grouping
from tilewright.kernels.lang.indexing import unravel


class Groups(NamedTuple):
    grouping: Grouping
    table: Spec  # 1-D: where each group ends or, if CHOSEN, each row's group
    expected: int = 0  # rows in a group that has any; 0 is an even share


@dataclass(frozen=True)
class Walk:
    """What a binary knows of its schedule. A level with one member costs a small product no division."""

    rows: int
    columns: int
    depth: int
    loop: bool  # a program takes several tiles
    grouping: str = Grouping.NONE
    bins: int = 1  # a power of two that holds the groups
    xcds: int = 1
    batched: bool = True
    split: bool = False
    one_row: bool = False


@triton.jit
def survey(schedule: tl.tuple, groups: tl.tuple, WALK: tl.constexpr) -> tl.tuple:
    """The number of tiles, the number along M, and for ragged rows each group's key: its first tile and itself."""
    row_tiles, keys = schedule[0], tl.zeros((1,), tl.int32)
    if WALK.grouping == "ragged rows":
        group = tl.arange(0, WALK.bins)
        counts = tl.cdiv(span_of(group, groups)[1], WALK.rows)
        firsts = tl.cumsum(counts, 0) - counts
        row_tiles = tl.minimum(tl.sum(counts), row_tiles)  # only ends that go backwards could pass the bound
        keys = tl.where((counts > 0) & (firsts < row_tiles), firsts * WALK.bins + group, -1)
    return row_tiles * schedule[1] * schedule[2] * schedule[4], row_tiles, keys


@triton.jit
def span_of(group: tl.tensor, groups: tl.tuple) -> tl.tuple:
    """(start, size), held inside the ragged side whatever the table says."""
    table, stride, count, length = groups
    start = tl.load(table + (group - 1) * stride, (group > 0) & (group < count), other=0)
    end = tl.load(table + group * stride, group < count, other=0)
    start = tl.minimum(tl.maximum(start, 0), length).to(tl.int32)
    return start, tl.maximum(tl.minimum(end, length), start).to(tl.int32) - start


@triton.jit
def locate(number: tl.tensor, surveyed: tl.tuple, schedule: tl.tuple, groups: tl.tuple, WALK: tl.constexpr) -> tl.tuple:
    """(matrix, split, first row, first column, steps, the span of ragged rows, the span of ragged K).

    A span is empty where that side is not ragged, and a ragged row counts from its span's start.
    """
    tiles, row_tiles, keys = surveyed
    _, column_tiles, _, group_m, splits, steps = schedule
    column = _across_xcds(tl.cast(number, tl.int32), tiles, WALK.xcds)
    matrix, split, row = tl.cast(0, tl.int32), tl.cast(0, tl.int32), tl.cast(0, tl.int32)
    if WALK.batched or WALK.split:
        column, matrix = unravel(column, (row_tiles * column_tiles, tiles))
    if WALK.split:
        split, matrix = unravel(matrix, (splits, tiles))
    if WALK.grouping == "chosen":  # rows share no operand but by chance
        row, column = unravel(column, (row_tiles, column_tiles))
    elif not WALK.one_row:
        row, column = _in_bands(column, row_tiles, column_tiles, group_m)

    row_span, depth_span = (), ()  # type: tl.tuple, tl.tuple
    if WALK.grouping == "ragged rows":
        key = tl.max(tl.where(keys < (row + 1) * WALK.bins, keys, -1))
        matrix, row = key % WALK.bins, row - key // WALK.bins
        row_span = span_of(matrix, groups)
    elif WALK.grouping == "chosen":
        chosen = tl.load(groups[0] + row * groups[1])
        exists = (chosen >= 0) & (chosen < groups[2])
        matrix, row_span, row = tl.where(exists, chosen, 0).to(tl.int32), (row, exists.to(tl.int32)), row * 0
    elif WALK.grouping == "ragged depth":
        depth_span = span_of(matrix, groups)
        steps = tl.maximum(tl.cdiv(tl.cdiv(depth_span[1], WALK.depth), splits if WALK.split else 1), 1)
    return matrix, split, row * WALK.rows, column * WALK.columns, steps, row_span, depth_span


@triton.jit
def _across_xcds(tile: tl.tensor, tiles: tl.tensor, XCDS: tl.constexpr) -> tl.tensor:
    """AMD deals programs to its chiplets in turn. This gives each chiplet, and so each L2, a run of tiles."""
    if XCDS > 1:
        xcd = tile % XCDS
        tile = xcd * (tiles // XCDS) + tl.minimum(xcd, tiles % XCDS) + tile // XCDS
    return tile


@triton.jit
def _in_bands(place: tl.tensor, row_tiles: tl.tensor, column_tiles: tl.tensor, group_m: tl.tensor) -> tl.tuple:
    """Walks down `group_m` rows of tiles before it moves right, so that concurrent tiles share operands in L2."""
    within, band = unravel(place, (group_m * column_tiles, row_tiles))
    row, column = unravel(within, (tl.minimum(row_tiles - band * group_m, group_m), column_tiles))
    return band * group_m + row, column
