"""A deterministic scatter-add of rows by id, accumulated in float32 or wider, as embedding gradients need.

The ids are sorted so that equal ones form a run, and one program sums each run. To spread a long run over several
programs, the sorted list is cut into chunks. A first pass sums the part of a run that continues into each later chunk,
and the run's own program then adds those partial sums.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from tilewright.core import Decline, Multiple, Planner, Spec, cdiv, dtypes
from tilewright.kernels.lang.casts import cast, widen
from tilewright.kernels.lang.dependent_launch import wait_for_predecessor
from tilewright.kernels.lang.grid import launch_tiles, tile_range
from tilewright.kernels.lang.indexing import unravel
from tilewright.kernels.pointwise.copying import contiguous

# The sort compares every id with every other, which beats a radix sort's launches only on short lists.
_MAX_IDS_IN_FAST_MODE = 2**14
_MAX_IDS = 2**17

_IDS_PER_PROGRAM = 16  # that the sort ranks
_ID_LOADS_IN_FLIGHT = 8  # per thread
_CHUNK = 64  # sorted ids
_ROW_LOADS_IN_FLIGHT = 4


class _Ids(NamedTuple):
    base: Any
    length: Any
    rows: Any  # of the table
    skipped: Any  # an id whose rows are not added, such as an embedding's padding_idx


@triton.jit
def _id_keys(ids: _Ids, positions: tl.tensor, WRAP: tl.constexpr, KEY: tl.constexpr) -> tl.tuple:
    """Returns distinct keys that order by id and then by position, the ids, and which ids are in range.

    An id that is skipped or out of range becomes `ids.rows`, so it sorts last.
    """
    exists = positions < ids.length
    row = tl.load(ids.base + positions, exists, other=0)
    if WRAP:
        row = tl.where(row < 0, row + ids.rows, row)
    used = exists & (row != ids.skipped)
    in_range = (row >= 0) & (row < ids.rows)
    row = tl.where(used & in_range, row, ids.rows).to(tl.int32)
    return row.to(KEY) * ids.length + positions, row, in_range | ~exists


@triton.jit(debug=True)
def tilewright_sort_ids(
    ids: _Ids,
    ordered: tl.tuple,
    tiles: tl.tensor,
    WRAP: tl.constexpr,
    KEY: tl.constexpr,
    RANKED: tl.constexpr,
    COMPARED: tl.constexpr,
    UNROLL: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A rank sort: an id's place in the sorted list is the number of smaller keys."""
    wait_for_predecessor(PDL)
    first_tile, end_tile, tile_step = tile_range(tiles)
    for tile in range(first_tile, end_tile, tile_step):
        sorted_ids, sorted_positions = ordered
        positions = tile * RANKED + tl.arange(0, RANKED)
        keys, rows, valid = _id_keys(ids, positions, WRAP, KEY)
        smaller = tl.zeros((RANKED, COMPARED), tl.int32)
        for first in range(0, ids.length, UNROLL * COMPARED):
            for ahead in tl.static_range(UNROLL):
                others, _, _ = _id_keys(ids, first + ahead * COMPARED + tl.arange(0, COMPARED)[None, :], WRAP, KEY)
                smaller += (others < keys[:, None]).to(tl.int32)
        rank = tl.sum(smaller, 1)
        tl.store(sorted_ids + rank, rows, positions < ids.length)
        tl.store(sorted_positions + rank, positions, positions < ids.length)
        tl.device_assert(valid, "index out of bounds")


@triton.jit
def tilewright_sum_rows(
    table: tl.tensor,
    source: tl.tensor,
    partials: tl.tensor,
    ordered: tl.tuple,
    count: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    tiles: tl.tensor,
    FIRST_PASS: tl.constexpr,  # the first pass has a tile for each chunk, and the second one for each id
    ACCUMULATE: tl.constexpr,
    CHUNK: tl.constexpr,
    UNROLL: tl.constexpr,
    COLUMNS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    wait_for_predecessor(PDL)
    first_tile, end_tile, tile_step = tile_range(tiles)
    for tile in range(first_tile, end_tile, tile_step):
        ids, positions = ordered
        item, block = unravel(tl.cast(tile, tl.int32), (tl.cdiv(count, CHUNK) if FIRST_PASS else count, 1))
        first = item * (CHUNK if FIRST_PASS else 1)
        chunk = first // CHUNK
        columns = block * COLUMNS + tl.arange(0, COLUMNS)
        mask = columns < width
        row = tl.load(ids + first)
        continues = tl.load(ids + first - 1, first > 0, other=-1) == row
        if (row < rows) & (continues if FIRST_PASS else ~continues):
            total = tl.zeros((COLUMNS,), partials.dtype.element_ty)
            end = tl.minimum((chunk + 1) * CHUNK, count)
            total = _add_run(total, source + columns, mask, width, ids, positions, row, first, end, 1, UNROLL)
            if FIRST_PASS:
                tl.store(partials + chunk.to(tl.int64) * width + columns, total, mask)
            else:
                chunks = tl.cdiv(count, CHUNK)
                total = _add_run(
                    total, partials + columns, mask, width, ids, None, row, chunk + 1, chunks, CHUNK, UNROLL
                )
                out = table + row.to(tl.int64) * width + columns
                if ACCUMULATE:
                    total += widen(tl.load(out, mask, other=0))
                tl.store(out, cast(total, table.dtype.element_ty), mask)


@triton.jit
def _add_run(
    total: tl.tensor,
    source: tl.tensor,
    mask: tl.tensor,
    width: tl.tensor,
    ids: tl.tensor,
    positions: tl.tensor,  # each item's row of `source`, or None if item i is row i
    row: tl.tensor,
    item: tl.tensor,
    end: tl.tensor,
    SPACING: tl.constexpr,  # the distance in `ids` between successive items
    UNROLL: tl.constexpr,
) -> tl.tensor:
    """Adds the items from `item` on, for as long as their id is `row`."""
    # Rows are added one iteration after their loads. Otherwise ptxas saves registers by serialising the loads.
    pending = ()  # type: tl.tuple
    for _ in tl.static_range(UNROLL):
        pending = pending + (tl.zeros(total.shape, source.dtype.element_ty),)
    while tl.load(ids + item * SPACING, item < end, other=-1) == row:
        loaded = ()  # type: tl.tuple
        for ahead in tl.static_range(UNROLL):
            exists = item + ahead < end
            belongs = tl.load(ids + (item + ahead) * SPACING, exists, other=-1) == row
            position = item + ahead if positions is None else tl.load(positions + item + ahead, exists, other=0)
            total += widen(pending[ahead])
            loaded = loaded + (tl.load(source + position.to(tl.int64) * width, mask & belongs, other=0),)
        pending = loaded
        item += UNROLL
    for ahead in tl.static_range(UNROLL):
        total += widen(pending[ahead])
    return total


def sum_rows(
    p: Planner, table: Spec, ids: Spec, source: Spec, *, accumulate: bool, wrap: bool = False, skipped: int = -1
) -> None:
    """Plans `table[i] = source[ids == i].sum(0)`, or `+=` with `accumulate`, for each i in `ids` except `skipped`.

    The table must be contiguous, and no tensor may be empty.
    """
    count, rows = ids.numel, table.shape[0]
    width = table.numel // rows
    if count > (_MAX_IDS_IN_FAST_MODE if p.policy.mode == "fast" else _MAX_IDS):
        raise Decline("PyTorch's sort is faster for this many indices")
    if p.policy.mode == "fast" and width == 1:
        raise Decline("PyTorch is quicker at summing single elements")
    warps = p.target.pointwise.warps
    vector = p.target.vector_bytes // table.dtype.itemsize
    threads = warps * p.target.warp_size
    columns = threads * vector
    blocks, chunks = cdiv(width, columns), cdiv(count, _CHUNK)
    if rows >= 2**31 or count * blocks >= 2**31:
        raise Decline("the table or the source has too many rows")

    p.computes_in(torch.int64)
    ids, source = contiguous(p, ids), contiguous(p, source)
    ordered = p.empty((count,), torch.int32), p.empty((count,), torch.int32)
    launch_tiles(
        p,
        tilewright_sort_ids,
        cdiv(count, _IDS_PER_PROGRAM),
        _Ids(ids, count, rows, skipped),
        ordered,
        WRAP=wrap,
        KEY=torch.int32 if (rows + 1) * count + _ID_LOADS_IN_FLIGHT * threads < 2**31 else torch.int64,
        RANKED=_IDS_PER_PROGRAM,
        COMPARED=threads,
        UNROLL=_ID_LOADS_IN_FLIGHT,
        num_warps=warps,
    )
    partials = p.empty((chunks, width), dtypes.compute_dtype(table.dtype))
    args = (table, source, partials, ordered, count, rows, Multiple(width, 1 if width % vector else vector))
    shared: dict[str, Any] = {"CHUNK": _CHUNK, "UNROLL": _ROW_LOADS_IN_FLIGHT, "COLUMNS": columns, "num_warps": warps}
    if chunks > 1:
        launch_tiles(p, tilewright_sum_rows, chunks * blocks, *args, FIRST_PASS=True, ACCUMULATE=False, **shared)
    launch_tiles(p, tilewright_sum_rows, count * blocks, *args, FIRST_PASS=False, ACCUMULATE=accumulate, **shared)
