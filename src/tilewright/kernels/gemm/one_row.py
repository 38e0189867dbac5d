"""A product with a single row: straight from memory to registers, with no pipeline to fill.

Each thread loads one vector from each line of weights, and the threads' sums are combined only at the end.
"""

from __future__ import annotations

import triton
import triton.language as tl

from tilewright.kernels.gemm import packed, packed_row
from tilewright.kernels.gemm.loads import load_tile, oriented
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
    split: tl.tensor,
    TILING: tl.constexpr,
) -> tl.tuple:
    """K is a constant and the steps are unrolled, since masks and addresses would take a third of the instructions."""
    VECTOR: tl.constexpr = TILING.vector
    STEPS: tl.constexpr = TILING.steps
    STEP: tl.constexpr = TILING.block_k
    CACHE: tl.constexpr = TILING.w_cache_modifier
    WARPS: tl.constexpr = STEP // (32 * VECTOR)
    EACH: tl.constexpr = 8 if weights[0].how.format == "mxfp4" else packed_row.CARRIED  # its scales load as bytes
    lines = tl.minimum(cursor.line + tl.arange(0, TILING.block_n), weights[0].rows - 1)  # which spares a mask
    batch = cursor.outer[0]
    rows = packed.stored_rows(weights[0], lines).to(batch.dtype)[:, None]
    row = x.pointer + (x_cursor.batch * x.batch_stride + x_cursor.lines * x.line_stride)[:, None]
    totals = [packed_row.no_sums(WARPS, TILING.block_n) for _ in weights]  # type: tl.tuple
    for step in tl.static_range(STEPS):
        k, end = (split * STEPS + step) * STEP, TILING.depth
        columns = k + tl.arange(0, 32 * WARPS)[:, None] * VECTOR
        vectors = packed_row.load_vectors(row + columns, x_cursor.in_lines[:, None] & (columns < end), VECTOR)
        operand, added = packed_row.row_operand(vectors, WARPS, 128 // VECTOR, EACH), ()  # type: tl.tensor, tl.tuple
        fetched = [
            packed.fetch(w, w.tensors, batch, rows, True, k, end, STEP, VECTOR, True, False, CACHE) for w in weights
        ]
        for i in tl.static_range(len(totals)):
            tile = packed.weights_of(weights[i], weights[i].tensors, fetched[i], operand.dtype)
            added = added + (packed_row.add_products(totals[i], tile, operand, EACH),)
        totals = added
    return [packed_row.line_sums(total)[None, :] for total in totals]
