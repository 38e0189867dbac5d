"""A product with a single row: straight from memory to registers, with no pipeline to fill.

Each thread loads one vector from each line of weights, and the threads' sums are combined only at the end.
"""

from __future__ import annotations

import triton
import triton.language as tl

from tilewright.kernels.gemm import packed, packed_row
from tilewright.kernels.gemm.loads import load_by_pointer, load_tile, oriented
from tilewright.kernels.hints import EVICT_FIRST


@triton.jit
def accumulate_one_row(
    x: tl.tuple,
    x_cursor: tl.tuple,
    weights: tl.tuple,
    cursors: tl.tuple,
    first_step: tl.tensor,
    steps: tl.tensor,
    TILING: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tl.tuple:
    ACCUMULATOR: tl.constexpr = tl.float64 if DTYPE.is_fp64() else tl.float32
    VECTORS: tl.constexpr = (TILING.block_n, TILING.block_k // TILING.vector, TILING.vector)
    CACHE: tl.constexpr = TILING.w_cache_modifier
    EVICTION: tl.constexpr = EVICT_FIRST if CACHE == "" else ""
    totals = [tl.full(VECTORS[:2], 0, ACCUMULATOR) for _ in weights]  # type: tl.tuple

    for step in range(steps):
        k = (first_step + step) * TILING.block_k
        row = load_tile(x, x_cursor, k, 1, TILING, False, DTYPE, "", "").to(ACCUMULATOR)
        added = ()  # type: tl.tuple
        for i in tl.static_range(len(cursors)):
            tile = load_tile(weights[i], cursors[i], k, TILING.block_n, TILING, False, DTYPE, CACHE, EVICTION)
            terms = row * oriented(weights[i], tile, False).to(ACCUMULATOR)
            added = added + (totals[i] + tl.sum(terms.reshape(VECTORS), 2),)
        totals = added
    return [tl.sum(total, 1)[None, :] for total in totals]


@triton.jit
def accumulate_one_packed_row(
    x: tl.tuple,
    x_cursor: tl.tuple,
    weights: tl.tuple,
    cursor: tl.tuple,
    first_step: tl.tensor,
    steps: tl.tensor,
    TILING: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tl.tuple:
    VECTOR: tl.constexpr = TILING.vector
    BLOCK_K: tl.constexpr = TILING.block_k
    WARPS: tl.constexpr = BLOCK_K // (32 * VECTOR)
    batch, lines = cursor.outer[0], cursor.line + tl.arange(0, TILING.block_n)[:, None]
    rows, in_rows = packed.stored_rows(weights[0], lines).to(batch.dtype), lines < weights[0].rows
    totals = [packed_row.no_sums(WARPS, TILING.block_n) for _ in weights]  # type: tl.tuple
    fetched = _fetch_step(weights, batch, rows, in_rows, first_step, TILING)

    for step in range(first_step, first_step + steps):
        starts = tl.cast(step * BLOCK_K, x_cursor.batch.dtype) + tl.arange(0, 32 * WARPS)[:, None] * VECTOR
        row = packed_row.row_operand(_load_vectors(x, x_cursor, starts, VECTOR), WARPS, weights[0].how.bits)
        # Programs run in step, so memory would stand idle while they all decode.
        following = _fetch_step(weights, batch, rows, in_rows & (step + 1 < first_step + steps), step + 1, TILING)
        added = ()  # type: tl.tuple
        for i in tl.static_range(len(totals)):
            tile = packed.weights_of(weights[i], weights[i].tensors, fetched[i], DTYPE)
            added = added + (packed_row.add_products(totals[i], tile, row),)
        totals, fetched = added, following
    return [packed_row.line_sums(total)[None, :] for total in totals]


@triton.jit
def _fetch_step(
    weights: tl.tuple, batch: tl.tensor, rows: tl.tensor, in_rows: tl.tensor, step: tl.tensor, TILING: tl.constexpr
) -> tl.tuple:
    DEPTH: tl.constexpr = TILING.block_k
    RUN: tl.constexpr = TILING.vector
    CACHE: tl.constexpr = TILING.w_cache_modifier
    return [
        packed.fetch(w, w.tensors, batch, rows, in_rows, step * DEPTH, w.row_bytes, DEPTH, RUN, True, False, CACHE)
        for w in weights
    ]


@triton.jit
def _load_vectors(x: tl.tuple, cursor: tl.tuple, starts: tl.tensor, VECTOR: tl.constexpr) -> tl.tensor:
    """[starts, VECTOR], in loads of 16 bytes. A single load would spread a row of it over several threads."""
    if VECTOR == 8:
        vectors = load_by_pointer(x, cursor, starts + tl.arange(0, VECTOR)[None, :], 1, "", "")
    else:
        halves = tl.join(
            _load_vectors(x, cursor, starts, VECTOR // 2), _load_vectors(x, cursor, starts + VECTOR // 2, VECTOR // 2)
        )
        vectors = halves.permute(0, 2, 1).reshape(starts.shape[0], VECTOR)
    return vectors
