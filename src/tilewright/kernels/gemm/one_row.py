"""A product with a single row: straight from memory to registers, with no pipeline to fill.

A thread loads a run of each line of weights, which is one vector, and threads meet only at the end.
"""

from __future__ import annotations

import triton
import triton.language as tl

from tilewright.kernels.gemm import packed
from tilewright.kernels.gemm.loads import by_pointer, load, oriented
from tilewright.kernels.hints import LAST_USE


@triton.jit
def accumulate_one_row(
    x: tl.tuple,
    weights: tl.tuple,
    cursors: tl.tuple,
    first_step: tl.tensor,
    steps: tl.tensor,
    TILING: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tl.tuple:
    ACCUMULATOR: tl.constexpr = tl.float64 if DTYPE.is_fp64() else tl.float32
    RUNS: tl.constexpr = (TILING.columns, TILING.depth // TILING.run, TILING.run)
    CACHE: tl.constexpr = TILING.w_cache_modifier
    EVICTION: tl.constexpr = LAST_USE if CACHE == "" else ""
    totals, products = (), ()  # type: tl.tuple, tl.tuple
    for _ in tl.static_range(len(weights)):
        totals = totals + (tl.full(RUNS[:2], 0, ACCUMULATOR),)

    for step in range(steps):
        k = (first_step + step) * TILING.depth
        row = load(x, cursors[0], k, 1, TILING, False, DTYPE, "", "").to(ACCUMULATOR)
        added = ()  # type: tl.tuple
        for i in tl.static_range(len(weights)):
            tile = load(weights[i], cursors[1 + i], k, TILING.columns, TILING, False, DTYPE, CACHE, EVICTION)
            terms = row * oriented(weights[i], tile, False).to(ACCUMULATOR)
            added = added + (totals[i] + tl.sum(terms.reshape(RUNS), 2),)
        totals = added

    for i in tl.static_range(len(weights)):
        products = products + (tl.sum(totals[i], 1)[None, :],)
    return products


@triton.jit
def accumulate_one_packed_row(
    x: tl.tuple,
    weights: tl.tuple,
    cursors: tl.tuple,
    first_step: tl.tensor,
    steps: tl.tensor,
    TILING: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tl.tuple:
    """Decoding leaves a thread no time to multiply as well, so the matrix unit does that.

    Each line is cut in pieces of four runs, and so is x. Every piece meets every piece of x, and keeps only its own.
    """
    RUN: tl.constexpr = TILING.run
    NIBBLES: tl.constexpr = RUN == 32
    PIECES: tl.constexpr = TILING.depth // (4 * RUN)
    LINES: tl.constexpr = TILING.columns * PIECES
    EACH: tl.constexpr = RUN // 4  # as Triton lays these operands out. Another number would be slower, not wrong
    CACHE: tl.constexpr = TILING.w_cache_modifier
    totals = tl.zeros((LINES, PIECES), tl.float32)

    for step in range(steps):
        k = (first_step + step) * TILING.depth
        starts = k.to(cursors[0][0].dtype) + tl.arange(0, 4 * PIECES)[:, None] * RUN
        pieces = _in_runs(x, cursors[0], starts, RUN).reshape(PIECES, 4 * RUN)
        corner = cursors[1] + (k,)
        stored, scales = packed.fetch(weights[0][2:], corner, TILING.columns, TILING.depth, RUN, NIBBLES, False, CACHE)
        if NIBBLES:
            pieces = packed.pair_up(pieces)
        tile = packed.scaled(stored.reshape(LINES, stored.shape[1] // PIECES), scales.reshape(LINES, 4), DTYPE)
        totals = tl.dot(packed.deal(tile, EACH), tl.trans(packed.deal(pieces, EACH)), totals)

    own = tl.arange(0, LINES)[:, None] % PIECES == tl.arange(0, PIECES)[None, :]
    # One sum over both axes can span lanes that are not neighbours, which Triton 3.6 adds wrongly.
    by_piece = tl.sum(tl.where(own, totals, 0), 1)
    return (tl.sum(by_piece.reshape(TILING.columns, PIECES), 1)[None, :],)


@triton.jit
def _in_runs(x: tl.tuple, cursor: tl.tuple, starts: tl.tensor, RUN: tl.constexpr) -> tl.tensor:
    """[starts, RUN], by one load for each vector of a run. A single load would spread a run over several threads."""
    if RUN == 8:
        runs = by_pointer(x, cursor, starts + tl.arange(0, RUN)[None, :], 1, "", "")
    else:
        halves = tl.join(_in_runs(x, cursor, starts, RUN // 2), _in_runs(x, cursor, starts + RUN // 2, RUN // 2))
        runs = halves.permute(0, 2, 1).reshape(starts.shape[0], RUN)
    return runs
