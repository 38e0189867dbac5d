"""Adds rows into a table by id, in float32 or wider and in an order that the ids alone fix.

The ids are sorted, so that equal ones form a run, and one program sums each run. To keep a long run from
being one program's work, the sorted list is cut into chunks, and whatever part of a run spills into a later
chunk is summed first, by a program of its own.
"""

from __future__ import annotations

from typing import Any

import torch
import triton
import triton.language as tl

from tilewright.core import Decline, Multiple, Planner, Spec, cdiv, dtypes
from tilewright.core.layout import is_contiguous
from tilewright.kernels.lang.casts import cast, widen
from tilewright.kernels.lang.dependent_launch import wait_for_predecessor
from tilewright.kernels.pointwise import tiling

# The sort compares every id with every other, which beats a radix sort's launches only on short lists.
MOST_IDS_WHEN_FAST = 2**14
MOST_IDS = 2**17

_IDS_RANKED = 16  # by one program
_IDS_IN_FLIGHT = 8  # for each thread
_CHUNK = 64
_ROWS_IN_FLIGHT = 4


@triton.jit
def sort_keys(ids: tl.tuple, positions: tl.tensor, WRAP: tl.constexpr, KEY: tl.constexpr) -> tl.tuple:
    """Distinct keys that order by id and then by position. An id that adds nothing becomes `rows`, and sorts last."""
    start, count, rows, skipped = ids
    exists = positions < count
    row = tl.load(start + positions, exists, other=0)
    if WRAP:
        row = tl.where(row < 0, row + rows, row)
    used = exists & (row != skipped)
    in_range = (row >= 0) & (row < rows)
    row = tl.where(used & in_range, row, rows).to(tl.int32)
    return row.to(KEY) * count + positions, row, in_range | ~exists


@triton.jit(debug=True)
def tilewright_sort_ids(
    ids: tl.tuple,
    ordered: tl.tuple,
    WRAP: tl.constexpr,
    KEY: tl.constexpr,
    RANKED: tl.constexpr,
    COMPARED: tl.constexpr,
    DEPTH: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """An id's place is the number of smaller keys."""
    wait_for_predecessor(PDL)
    count = ids[1]
    positions = tl.program_id(0) * RANKED + tl.arange(0, RANKED)
    keys, rows, valid = sort_keys(ids, positions, WRAP, KEY)
    smaller = tl.zeros((RANKED, COMPARED), tl.int32)
    for first in range(0, count, DEPTH * COMPARED):
        for ahead in tl.static_range(DEPTH):
            others = sort_keys(ids, first + ahead * COMPARED + tl.arange(0, COMPARED)[None, :], WRAP, KEY)[0]
            smaller += (others < keys[:, None]).to(tl.int32)
    place = tl.sum(smaller, 1)
    tl.store(ordered[0] + place, rows, positions < count)
    tl.store(ordered[1] + place, positions, positions < count)
    tl.device_assert(valid, "index out of bounds")


@triton.jit
def tilewright_sum_rows(
    table: tl.tensor,
    source: tl.tensor,
    spills: tl.tensor,
    ordered: tl.tuple,
    count: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    SPILLS: tl.constexpr,  # the first pass, with a program for each chunk; the second has one for each id
    ACCUMULATE: tl.constexpr,
    CHUNK: tl.constexpr,
    DEPTH: tl.constexpr,
    COLUMNS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    wait_for_predecessor(PDL)
    ids, positions = ordered
    first = tl.program_id(0) * (CHUNK if SPILLS else 1)
    chunk = first // CHUNK
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    inside = columns < width
    row = tl.load(ids + first)
    continues = tl.load(ids + first - 1, first > 0, other=-1) == row
    if (row < rows) & (continues if SPILLS else ~continues):
        total = tl.zeros((COLUMNS,), spills.dtype.element_ty)
        end = tl.minimum((chunk + 1) * CHUNK, count)
        total = add_run(total, source + columns, inside, width, ids, positions, row, first, end, 1, DEPTH)
        if SPILLS:
            tl.store(spills + chunk.to(tl.int64) * width + columns, total, inside)
        else:
            chunks = tl.cdiv(count, CHUNK)
            total = add_run(total, spills + columns, inside, width, ids, None, row, chunk + 1, chunks, CHUNK, DEPTH)
            out = table + row.to(tl.int64) * width + columns
            if ACCUMULATE:
                total += widen(tl.load(out, inside, other=0))
            tl.store(out, cast(total, table.dtype.element_ty), inside)


@triton.jit
def add_run(
    total: tl.tensor,
    source: tl.tensor,
    inside: tl.tensor,
    width: tl.tensor,
    ids: tl.tensor,
    positions: tl.tensor,  # each item's row of `source`, or None if that is the item's number
    row: tl.tensor,
    item: tl.tensor,
    end: tl.tensor,
    SPACING: tl.constexpr,  # of the items in `ids`
    DEPTH: tl.constexpr,
) -> tl.tensor:
    """Adds the items from `item` on, for as long as their id is `row`."""
    # Rows are added a step after their loads. Within one step, ptxas saves registers by awaiting each load in turn.
    pending = ()  # type: tl.tuple
    for _ in tl.static_range(DEPTH):
        pending = pending + (tl.zeros(total.shape, source.dtype.element_ty),)
    while tl.load(ids + item * SPACING, item < end, other=-1) == row:
        loaded = ()  # type: tl.tuple
        for ahead in tl.static_range(DEPTH):
            exists = item + ahead < end
            belongs = tl.load(ids + (item + ahead) * SPACING, exists, other=-1) == row
            position = item + ahead if positions is None else tl.load(positions + item + ahead, exists, other=0)
            total += widen(pending[ahead])
            loaded = loaded + (tl.load(source + position.to(tl.int64) * width, inside & belongs, other=0),)
        pending = loaded
        item += DEPTH
    for ahead in tl.static_range(DEPTH):
        total += widen(pending[ahead])
    return total


def sum_rows(
    p: Planner, table: Spec, ids: Spec, source: Spec, *, accumulate: bool, wrap: bool = False, skipped: int = -1
) -> None:
    """Plans `table[id] = the sum of source's rows of that id`, or `+=`, for each id but `skipped`.

    The table is contiguous, and no tensor is empty.
    """
    count, rows = ids.numel, table.shape[0]
    width = table.numel // rows
    if count > (MOST_IDS_WHEN_FAST if p.policy.mode == "fast" else MOST_IDS):
        raise Decline("PyTorch's sort is faster for this many indices")
    if p.policy.mode == "fast" and width == 1:
        raise Decline("PyTorch is quicker at summing single elements")
    tiles = p.target.pointwise
    vector = p.target.vector_bytes // table.dtype.itemsize
    threads = tiles.warps * p.target.warp_size
    columns = threads * vector
    blocks, chunks = cdiv(width, columns), cdiv(count, _CHUNK)
    if rows >= 2**31 or count > p.target.max_grid[0] or blocks > p.target.max_grid[1]:
        raise Decline("the work exceeds the largest grid")

    p.computes_in(torch.int64)
    ids, source = _contiguous(p, ids), _contiguous(p, source)
    ordered = p.empty((count,), torch.int32), p.empty((count,), torch.int32)
    p.launch(
        tilewright_sort_ids,
        (cdiv(count, _IDS_RANKED),),
        (ids, count, rows, skipped),
        ordered,
        WRAP=wrap,
        KEY=torch.int32 if (rows + 1) * count + _IDS_IN_FLIGHT * threads < 2**31 else torch.int64,
        RANKED=_IDS_RANKED,
        COMPARED=threads,
        DEPTH=_IDS_IN_FLIGHT,
        num_warps=tiles.warps,
    )
    spills = p.empty((chunks, width), dtypes.compute_dtype(table.dtype))
    args = (table, source, spills, ordered, count, rows, Multiple(width, 1 if width % vector else vector))
    shared: dict[str, Any] = {"CHUNK": _CHUNK, "DEPTH": _ROWS_IN_FLIGHT, "COLUMNS": columns, "num_warps": tiles.warps}
    if chunks > 1:
        p.launch(tilewright_sum_rows, (chunks, blocks), *args, SPILLS=True, ACCUMULATE=False, **shared)
    p.launch(tilewright_sum_rows, (count, blocks), *args, SPILLS=False, ACCUMULATE=accumulate, **shared)


@triton.jit
def pack(x: tl.tensor) -> tl.tensor:
    return x


def _contiguous(p: Planner, x: Spec) -> Spec:
    if is_contiguous(x):
        return x
    packed = p.empty(x.shape, x.dtype)
    tiling.launch(p, pack, [packed], [x], (x.dtype, x.dtype))
    return packed
