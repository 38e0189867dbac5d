"""A product with a single row: straight from memory to registers, with no pipeline to fill.

Each thread loads one vector from each line of weights, and the threads' sums are combined only at the end.
"""

from __future__ import annotations

import triton
import triton.language as tl

from tilewright.kernels.gemm import packed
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
    w: tl.tuple,
    cursor: tl.tuple,
    first_step: tl.tensor,
    steps: tl.tensor,
    TILING: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tl.tuple:
    """Decoding leaves a thread no time to multiply as well, so the tensor cores do that.

    x and each line of w are cut into pieces of four vectors. One dot multiplies every piece of w by every piece of x,
    and only the products of matching pieces are kept.
    """
    VECTOR: tl.constexpr = TILING.vector
    NIBBLES: tl.constexpr = VECTOR == 32
    PIECES: tl.constexpr = TILING.block_k // (4 * VECTOR)
    LINES: tl.constexpr = TILING.block_n * PIECES
    EACH: tl.constexpr = VECTOR // 4  # as Triton lays these operands out. Another number would be slower, not wrong
    CACHE: tl.constexpr = TILING.w_cache_modifier
    totals = tl.zeros((LINES, PIECES), tl.float32)

    for step in range(steps):
        k = (first_step + step) * TILING.block_k
        starts = k.to(x_cursor.batch.dtype) + tl.arange(0, 4 * PIECES)[:, None] * VECTOR
        pieces = _load_vectors(x, x_cursor, starts, VECTOR).reshape(PIECES, 4 * VECTOR)
        corner = cursor.outer + (cursor.line, k)
        stored, scales = packed.fetch(w, corner, TILING.block_n, TILING.block_k, VECTOR, NIBBLES, False, CACHE)
        if NIBBLES:
            pieces = packed.pair_up(pieces)
        tile = packed.scaled(stored.reshape(LINES, stored.shape[1] // PIECES), scales.reshape(LINES, 4), DTYPE)
        totals = tl.dot(packed.deal(tile, EACH), tl.trans(packed.deal(pieces, EACH)), totals)

    own = tl.arange(0, LINES)[:, None] % PIECES == tl.arange(0, PIECES)[None, :]
    # One sum over both axes can span lanes that are not neighbours, which Triton 3.6 adds wrongly.
    by_piece = tl.sum(tl.where(own, totals, 0), 1)
    return (tl.sum(by_piece.reshape(TILING.block_n, PIECES), 1)[None, :],)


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
