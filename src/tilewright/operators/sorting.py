"""Stable sorts. A line that fits on chip takes one launch; a longer one is sorted in runs, which are then merged."""

from __future__ import annotations

import torch
import triton
import triton.language as tl

from tilewright.core import Decline, Planner, Spec, dtypes, op
from tilewright.core.layout import like_strides
from tilewright.core.spec import Shape
from tilewright.lang.indexing import unravel
from tilewright.lang.ordering import sort_key, sorted_positions
from tilewright.templates.lines import Lines, Operand, address, in_vectors, line_length, lines_along, locate
from tilewright.templates.pointwise.formula import output_for, require_dtypes

aten = torch.ops.aten

LONGEST_RUN = 2048  # and half that for 64-bit keys, whose network takes twice as long to compile
SHORTEST_RUN = 8
SMALLEST_TILE = 128  # elements
ELEMENTS_PER_THREAD = 4
MERGE_BLOCK = 512
# A network does log² work for each element, and PyTorch's radix sort a fixed amount.
LONGEST_FAST_SORT = 512
_LONGEST_LINE = 2**30  # positions are 32-bit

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
) -> None:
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
) -> None:
    """Each element finds by bisection how many of the neighbouring run go before it."""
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
    runs = -(-length >> levels)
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
            (lines.tiles(1) * -(-length // MERGE_BLOCK),),
            *(stages[merge], stages[merge + 1], lines.sizes, length),
            *(kept if merge == merges - 1 else length, levels + merge),
            DESCENDING=descending,
            BLOCK=MERGE_BLOCK,
            INDEX=lines.index_dtype,
        )


def require_quick_sort(p: Planner, length: int) -> None:
    if p.policy.mode == "fast" and length > LONGEST_FAST_SORT:
        raise Decline("PyTorch is quicker at sorting long lines")


def ordered_results(
    p: Planner, x: Spec, length: int, shape: Shape, strides: Shape | None, values: Spec | None, indices: Spec | None
) -> tuple[Spec, Spec]:
    require_dtypes([x], dtypes.NUMERIC)
    if length > _LONGEST_LINE:
        raise Decline("the line is too long")
    values = output_for(p, values, shape, x.dtype, strides)
    indices = output_for(p, indices, shape, torch.int64, strides)
    if values.dtype is not x.dtype or indices.dtype is not torch.int64:
        raise Decline("an output's dtype is not the result's")
    return values, indices


# PyTorch's overloads without `stable` only call these two.
@op(aten.sort.stable, aten.sort.values_stable)
def sort(
    p: Planner,
    x: Spec,
    stable: bool | None,
    dim: int,
    descending: bool,
    values: Spec | None = None,
    indices: Spec | None = None,
) -> tuple[Spec, Spec]:
    if stable is None:
        raise Decline("stable is None")
    length = line_length(x, dim)
    require_quick_sort(p, length)
    results = ordered_results(p, x, length, x.shape, like_strides(x), values, indices)
    if x.numel:
        lines, operands = lines_along(dim, (x, *results))
        launch_sort(p, lines, operands[0], (operands[1], operands[2]), length, length, descending)
    return results
