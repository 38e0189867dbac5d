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
from tilewright.kernels.lang.grid import launch_tiles, nth_tile, program_tiles
from tilewright.kernels.lang.indexing import unravel
from tilewright.kernels.lines import lines_along
from tilewright.kernels.pointwise.copying import contiguous
from tilewright.kernels.sort import MAX_LENGTH, launch_sort
from tilewright.kernels.sorting_network import Sorted

# Comparing every id with every other takes one launch, which beats a radix sort's on lists up to this long.
_MAX_RANKED_IDS = 2**13
_MANY_IDS, _NARROW = 2**14, 64  # each id takes a program, which a narrower row leaves almost idle

_IDS_PER_PROGRAM = 16  # that the rank sort ranks
_CHECKED_IDS = tl.constexpr(1024)  # in a tile
_ID_LOADS_IN_FLIGHT = 8  # per thread
_CHUNK = 64  # sorted ids
_ROW_LOADS_IN_FLIGHT = 4


class _Ids(NamedTuple):
    base: Any
    length: Any
    rows: Any  # of the table
    skipped: Any  # an id whose rows are not added, such as an embedding's padding_idx


@triton.jit
def _load_ids(ids: _Ids, positions: tl.tensor, WRAP: tl.constexpr) -> tl.tuple:
    """Returns the ids, and which are in range. One that is skipped or is not becomes `ids.rows`, so it sorts last."""
    exists = positions < ids.length
    row = tl.load(ids.base + positions, exists, other=0)
    if WRAP:
        row = tl.where(row < 0, row + ids.rows, row)
    used = exists & (row != ids.skipped)
    in_range = (row >= 0) & (row < ids.rows)
    return tl.where(used & in_range, row, ids.rows).to(tl.int32), in_range | ~exists


@triton.jit
def _id_keys(ids: _Ids, positions: tl.tensor, WRAP: tl.constexpr, KEY: tl.constexpr) -> tl.tuple:
    """Returns distinct keys that order by id and then by position, and the results of `_load_ids`."""
    row, valid = _load_ids(ids, positions, WRAP)
    return row.to(KEY) * ids.length + positions, row, valid


@triton.jit(debug=True)
def tilewright_check_ids(ids: _Ids, out: tl.tensor, tiles: tl.tensor, WRAP: tl.constexpr, PDL: tl.constexpr) -> None:
    wait_for_predecessor(PDL)
    for n in range(program_tiles(tiles)):
        tile = nth_tile(n)
        positions = tile * _CHECKED_IDS + tl.arange(0, _CHECKED_IDS)
        rows, valid = _load_ids(ids, positions, WRAP)
        tl.store(out + positions, rows, positions < ids.length)
        tl.device_assert(valid, "index out of bounds")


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
    for n in range(program_tiles(tiles)):
        tile = nth_tile(n)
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
    for n in range(program_tiles(tiles)):
        tile = nth_tile(n)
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
    if p.policy.mode == "fast" and width == 1:
        raise Decline("PyTorch is quicker at summing single elements")
    if p.policy.mode == "fast" and count > _MANY_IDS and (width < _NARROW or not p.target.has_ptx):
        raise Decline("PyTorch is quicker at summing so many narrow rows, or at sorting their indices")
    warps = p.target.pointwise.warps
    vector = p.target.vector_bytes // table.dtype.itemsize
    columns = warps * p.target.warp_size * vector
    blocks, chunks = cdiv(width, columns), cdiv(count, _CHUNK)
    if rows >= 2**31 or count * blocks > MAX_LENGTH:
        raise Decline("the table or the source has too many rows")

    p.computes_in(torch.int64)
    ids, source = contiguous(p, ids), contiguous(p, source)
    ordered = _sort_ids(p, _Ids(ids, count, rows, skipped), wrap)
    partials = p.empty((chunks, width), dtypes.compute_dtype(table.dtype))
    args = (table, source, partials, ordered, count, rows, Multiple(width, 1 if width % vector else vector))
    shared: dict[str, Any] = {"CHUNK": _CHUNK, "UNROLL": _ROW_LOADS_IN_FLIGHT, "COLUMNS": columns, "num_warps": warps}
    if chunks > 1:
        launch_tiles(p, tilewright_sum_rows, chunks * blocks, *args, FIRST_PASS=True, ACCUMULATE=False, **shared)
    launch_tiles(p, tilewright_sum_rows, count * blocks, *args, FIRST_PASS=False, ACCUMULATE=accumulate, **shared)


def _sort_ids(p: Planner, ids: _Ids, wrap: bool) -> tuple[Spec, Spec]:
    """Returns the ids in ascending order, and their positions."""
    count, warps = ids.length, p.target.pointwise.warps
    ordered = p.empty((count,), torch.int32), p.empty((count,), torch.int32)
    if count > _MAX_RANKED_IDS:
        checked = p.empty((count,), torch.int32)
        launch_tiles(p, tilewright_check_ids, cdiv(count, _CHECKED_IDS.value), ids, checked, WRAP=wrap)
        lines, (source, *out) = lines_along(0, (checked, *ordered))
        launch_sort(p, lines, source, Sorted(*out), count, count, descending=False, bits=ids.rows.bit_length())
        return ordered
    threads = warps * p.target.warp_size
    launch_tiles(
        p,
        tilewright_sort_ids,
        cdiv(count, _IDS_PER_PROGRAM),
        *(ids, ordered),
        WRAP=wrap,
        KEY=torch.int32 if (ids.rows + 1) * count + _ID_LOADS_IN_FLIGHT * threads < 2**31 else torch.int64,
        RANKED=_IDS_PER_PROGRAM,
        COMPARED=threads,
        UNROLL=_ID_LOADS_IN_FLIGHT,
        num_warps=warps,
    )
    return ordered
