"""A product with a single row: straight from memory to registers, with no pipeline to fill.

Each thread loads one vector from each line of weights, and the threads' sums are combined only at the end.
"""

from __future__ import annotations

import triton
import triton.language as tl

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
