"""Stable sorts. A line that fits on chip takes one launch; a longer one is sorted in runs, which are then merged."""

from __future__ import annotations

import torch
import triton
import triton.language as tl

from tilewright.core import Planner, cdiv
from tilewright.kernels.lang.dependent_launch import wait_for_predecessor
from tilewright.kernels.lang.indexing import unravel
from tilewright.kernels.lang.ordering import sort_key, sorted_positions
from tilewright.kernels.lines import Lines, Operand, address, in_vectors, locate

LONGEST_RUN = 2048  # and half that for 64-bit keys, whose network takes twice as long to compile
SHORTEST_RUN = 8
SMALLEST_TILE = 128  # elements
ELEMENTS_PER_THREAD = 4
MERGE_BLOCK = 512

Results = tuple[Operand, Operand]  # values and indices


@triton.jit
def write_chosen(x: tl.tuple, out: tl.tuple, lines: tl.tuple, slot: tl.tensor, at: tl.tensor, mask: tl.tensor) -> None:
    """Values are read again, because a key has lost a NaN's payload and a zero's sign."""
    tl.store(address(out[0], lines, slot), tl.load(address(x, lines, at), mask), mask)
    tl.store(address(out[1], lines, slot), at, mask)


@triton.jit
def sort_runs(
    x: tl.tuple,
    subset: tl.tuple,  # the positions to sort, in rising order, or empty for all
    out: tl.tuple,
    sizes: tl.tuple,
    length: tl.tensor,
    kept: tl.tensor,
    runs: tl.tensor,
    DESCENDING: tl.constexpr,
    LINES: tl.constexpr,
    LEVELS: tl.constexpr,
    INDEX: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    wait_for_predecessor(PDL)
    run, tile = unravel(tl.program_id(0).to(INDEX), (runs, 1))
    lines, exists = locate(tile, sizes, LINES)
    start = run * (1 << LEVELS)
    slot = start + tl.arange(0, 1 << LEVELS)[None, :]
    mask = exists & (slot < length)
    at = tl.load(address(subset, lines, slot), mask, other=0) if len(subset) > 0 else slot
    values = tl.load(address(x, lines, at), mask)
    order = start + sorted_positions(sort_key(values, mask, DESCENDING), values.dtype.primitive_bitwidth, LEVELS)
    mask = exists & (slot < kept)
    if len(subset) > 0:
        order = tl.load(address(subset, lines, order), mask, other=0)
    write_chosen(x, out, lines, slot, order, mask)


@triton.jit
def merge_runs(
    source: tl.tuple,
    out: tl.tuple,
    sizes: tl.tuple,
    length: tl.tensor,
    kept: tl.tensor,
    levels: tl.tensor,  # a run has 2**levels elements
    DESCENDING: tl.constexpr,
    BLOCK: tl.constexpr,
    INDEX: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Each element finds by bisection how many of the neighbouring run go before it."""
    wait_for_predecessor(PDL)
    block, tile = unravel(tl.program_id(0).to(INDEX), (tl.cdiv(length, BLOCK), 1))
    lines, _ = locate(tile, sizes, 1)
    position = block.to(tl.int32) * BLOCK + tl.arange(0, BLOCK)[None, :]
    mask = position < length
    values = tl.load(address(source[0], lines, position), mask)
    keys = sort_key(values, mask, DESCENDING)
    run = position >> levels
    neighbour = (run ^ 1) << levels
    end = tl.minimum(neighbour + (1 << levels), length)
    passed = neighbour
    for step in range(levels + 1):
        trial = passed + ((1 << levels) >> step)
        inside = trial <= end
        other = sort_key(tl.load(address(source[0], lines, trial - 1), inside), inside, DESCENDING)
        passed = tl.where(inside & ((other < keys) | ((other == keys) & (neighbour < position))), trial, passed)
    slot = position - ((run & 1) << levels) + (passed - neighbour)
    indices = tl.load(address(source[1], lines, position), mask)
    tl.store(address(out[0], lines, slot), values, mask & (slot < kept))
    tl.store(address(out[1], lines, slot), indices, mask & (slot < kept))


def launch_sort(
    p: Planner,
    lines: Lines,
    x: Operand,
    out: Results,
    length: int,
    kept: int,
    descending: bool,
    subset: Operand | tuple[()] = (),
) -> None:
    """Writes the first `kept` of each line's `length` elements in order, or of as many that `subset` names."""
    longest = LONGEST_RUN // 2 if x[0].dtype.itemsize == 8 else LONGEST_RUN
    levels = (min(max(length, SHORTEST_RUN), longest) - 1).bit_length()
    runs = cdiv(length, 1 << levels)
    merges = (runs - 1).bit_length()
    spares = [
        (lines.scratch(p, length, x[0].dtype), lines.scratch(p, length, torch.int32)) for _ in range(min(merges, 2))
    ]
    stages = [spares[merge % 2] for merge in range(merges)] + [out]
    count = max(SMALLEST_TILE >> levels, 1)
    p.launch(
        sort_runs,
        (lines.tiles(count) * runs,),
        *(x, subset, stages[0], lines.sizes, length if subset else in_vectors(length, x)),
        *(length if merges else kept, runs),
        DESCENDING=descending,
        LINES=count,
        LEVELS=levels,
        INDEX=lines.index_dtype,
        num_warps=max((count << levels) // (ELEMENTS_PER_THREAD * p.target.warp_size), 1),
    )
    for merge in range(merges):
        p.launch(
            merge_runs,
            (lines.tiles(1) * cdiv(length, MERGE_BLOCK),),
            *(stages[merge], stages[merge + 1], lines.sizes, length),
            *(kept if merge == merges - 1 else length, levels + merge),
            DESCENDING=descending,
            BLOCK=MERGE_BLOCK,
            INDEX=lines.index_dtype,
        )
