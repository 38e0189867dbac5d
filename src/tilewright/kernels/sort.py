"""Stable sorts. A line that fits in one program takes one launch. A longer one is sorted in runs, then merged."""

from __future__ import annotations

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from tilewright.core import Planner, cdiv
from tilewright.kernels.lang.dependent_launch import wait_for_predecessor
from tilewright.kernels.lang.grid import launch_tiles, tile_range
from tilewright.kernels.lang.indexing import unravel
from tilewright.kernels.lang.ordering import sort_key, sorted_positions
from tilewright.kernels.lines import Lines, LineView, address, hint_bound, locate_lines

_MAX_RUN = 2048  # halved for 64-bit keys, whose sorting network takes twice as long to compile
_MIN_RUN = 8
_MIN_TILE = 128  # elements
_ELEMENTS_PER_THREAD = 4
_MERGE_BLOCK = 512


class Sorted(NamedTuple):
    elements: LineView  # Triton's tuples have an attribute of their own named `values`
    indices: LineView


@triton.jit
def store_sorted(x: LineView, out: Sorted, lines: tl.tuple, slot: tl.tensor, at: tl.tensor, mask: tl.tensor) -> None:
    """Stores `x[at]` and `at` in `out[slot]`. `x` is read again because keys drop NaN payloads and the sign of zero."""
    tl.store(address(out.elements, lines, slot), tl.load(address(x, lines, at), mask), mask)
    tl.store(address(out.indices, lines, slot), at, mask)


@triton.jit
def sort_runs(
    x: LineView,
    subset: tl.tuple,  # a LineView of the positions to sort, in ascending order, or empty to sort them all
    out: Sorted,
    sizes: tl.tuple,
    length: tl.tensor,
    kept: tl.tensor,  # how many of the first results to store
    runs: tl.tensor,
    tiles: tl.tensor,
    DESCENDING: tl.constexpr,
    LINES: tl.constexpr,
    LEVELS: tl.constexpr,
    INDEX: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    wait_for_predecessor(PDL)
    first_tile, end_tile, tile_step = tile_range(tiles)
    for tile in range(first_tile, end_tile, tile_step):
        run, line_tile = unravel(tl.cast(tile, INDEX), (runs, 1))
        lines, line_mask = locate_lines(line_tile, sizes, LINES)
        start = run * (1 << LEVELS)
        slot = start + tl.arange(0, 1 << LEVELS)[None, :]
        mask = line_mask & (slot < length)
        at = tl.load(address(subset, lines, slot), mask, other=0) if len(subset) > 0 else slot
        values = tl.load(address(x, lines, at), mask)
        order = start + sorted_positions(sort_key(values, mask, DESCENDING), values.dtype.primitive_bitwidth, LEVELS)
        mask = line_mask & (slot < kept)
        if len(subset) > 0:
            order = tl.load(address(subset, lines, order), mask, other=0)
        store_sorted(x, out, lines, slot, order, mask)


@triton.jit
def merge_runs(
    source: Sorted,
    out: Sorted,
    sizes: tl.tuple,
    length: tl.tensor,
    kept: tl.tensor,
    levels: tl.tensor,  # a run has 2**levels elements
    tiles: tl.tensor,
    DESCENDING: tl.constexpr,
    BLOCK: tl.constexpr,
    INDEX: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Merges pairs of runs. Each element binary-searches the other run for the number of elements that precede it."""
    wait_for_predecessor(PDL)
    first_tile, end_tile, tile_step = tile_range(tiles)
    for tile in range(first_tile, end_tile, tile_step):
        block, line_tile = unravel(tl.cast(tile, INDEX), (tl.cdiv(length, BLOCK), 1))
        lines, _ = locate_lines(line_tile, sizes, 1)
        position = block.to(tl.int32) * BLOCK + tl.arange(0, BLOCK)[None, :]
        mask = position < length
        values = tl.load(address(source.elements, lines, position), mask)
        keys = sort_key(values, mask, DESCENDING)
        run = position >> levels
        other_start = (run ^ 1) << levels
        end = tl.minimum(other_start + (1 << levels), length)
        cursor = other_start
        for step in range(levels + 1):
            probe = cursor + ((1 << levels) >> step)
            inside = probe <= end
            other = sort_key(tl.load(address(source.elements, lines, probe - 1), inside), inside, DESCENDING)
            cursor = tl.where(inside & ((other < keys) | ((other == keys) & (other_start < position))), probe, cursor)
        slot = position - ((run & 1) << levels) + (cursor - other_start)
        indices = tl.load(address(source.indices, lines, position), mask)
        tl.store(address(out.elements, lines, slot), values, mask & (slot < kept))
        tl.store(address(out.indices, lines, slot), indices, mask & (slot < kept))


def launch_sort(
    p: Planner,
    lines: Lines,
    x: LineView,
    out: Sorted,
    length: int,
    kept: int,
    descending: bool,
    subset: LineView | tuple[()] = (),
) -> None:
    """Sorts each line, or the `length` positions of it that `subset` lists, and stores the first `kept` results."""
    max_run = _MAX_RUN // 2 if x.base.dtype.itemsize == 8 else _MAX_RUN
    levels = (min(max(length, _MIN_RUN), max_run) - 1).bit_length()
    runs = cdiv(length, 1 << levels)
    merges = (runs - 1).bit_length()
    dtypes = (x.base.dtype, torch.int32)
    buffers = [Sorted(*[lines.scratch(p, length, dtype) for dtype in dtypes]) for _ in range(min(merges, 2))]
    stages = [buffers[merge % 2] for merge in range(merges)] + [out]  # merges alternate between two buffers
    count = max(_MIN_TILE >> levels, 1)
    launch_tiles(
        p,
        sort_runs,
        lines.tiles(count) * runs,
        *(x, subset, stages[0], lines.sizes, length if subset else hint_bound(length, x)),
        *(length if merges else kept, runs),
        DESCENDING=descending,
        LINES=count,
        LEVELS=levels,
        INDEX=lines.index_dtype,
        num_warps=max((count << levels) // (_ELEMENTS_PER_THREAD * p.target.warp_size), 1),
    )
    for merge in range(merges):
        launch_tiles(
            p,
            merge_runs,
            lines.tiles(1) * cdiv(length, _MERGE_BLOCK),
            *(stages[merge], stages[merge + 1], lines.sizes, length),
            *(kept if merge == merges - 1 else length, levels + merge),
            DESCENDING=descending,
            BLOCK=_MERGE_BLOCK,
            INDEX=lines.index_dtype,
        )
