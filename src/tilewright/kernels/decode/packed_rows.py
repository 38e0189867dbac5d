"""A few rows times packed weights, straight from memory to registers. Warps share out each step's columns.

Every load is a tensor with a row for each thread, which holds just what that thread gives the matrix instruction:
one vector of a line, of which four threads have neighbouring ones. So nothing passes through shared memory.
"""

from __future__ import annotations

import triton
import triton.language as tl

from tilewright.kernels.gemm import packed
from tilewright.kernels.gemm.packed import PackedOperand
from tilewright.kernels.gemm.packed_row import CARRIED, by_warp, halved, load_vectors


@triton.jit
def by_thread(lines: tl.tensor, WARPS: tl.constexpr) -> tl.tensor:
    """A value for each line, as a column in the order (eights of lines, warp, line, vector)."""
    EIGHTS: tl.constexpr = lines.numel // 8
    return tl.broadcast_to(lines.reshape(EIGHTS, 1, 8, 1), EIGHTS, WARPS, 8, 4).reshape(EIGHTS * WARPS * 32, 1)


@triton.jit
def _columns(like: tl.tensor, WARPS: tl.constexpr, VECTOR: tl.constexpr) -> tl.tensor:
    """Where in a step each thread's vector starts."""
    thread = tl.arange(0, like.shape[0])[:, None]
    return (thread // 32 % WARPS * 4 + thread % 4) * VECTOR


@triton.jit
def fetch_step(
    w: PackedOperand,
    tensors: tl.tuple,
    batch: tl.tensor,
    rows: tl.tensor,
    k: tl.tensor,
    end: tl.tensor,
    WARPS: tl.constexpr,
) -> tl.tuple:
    """`rows` are `by_thread`, and all exist. Columns from `end` on read as zero."""
    VECTOR: tl.constexpr = 128 // w.how.bits
    columns = k + _columns(rows, WARPS, VECTOR)
    return packed.fetch(w, tensors, batch, rows, True, columns, end, VECTOR, VECTOR, True, False, "")


@triton.jit
def products(
    weights: tl.tuple,  # PackedOperands
    tensors: tl.tuple,  # for each
    fetched: tl.tuple,  # the first step's, of each
    batch: tl.tensor,
    rows: tl.tensor,
    x_rows: tl.tensor,  # pointers to contiguous rows, `by_thread`
    in_x: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    WARPS: tl.constexpr,
) -> tl.tuple:
    """[lines, x's rows] for each of the weights, over the columns from `start` to `end`."""
    BITS: tl.constexpr = weights[0].how.bits
    VECTOR: tl.constexpr = 128 // BITS
    STEP: tl.constexpr = WARPS * 4 * VECTOR
    SHAPE: tl.constexpr = (WARPS, rows.numel // (4 * WARPS), x_rows.numel // (4 * WARPS))
    sums = [tl.zeros(SHAPE, tl.float32) for _ in fetched]  # type: tl.tuple
    for k in tl.range(start, end, STEP, num_stages=1):
        columns = tl.multiple_of(k, STEP) + _columns(x_rows, WARPS, VECTOR)
        x = load_vectors(x_rows + columns, in_x & (columns < end), VECTOR)
        x = _operand(packed.pair_up(x) if BITS == 4 else x, WARPS).permute(0, 2, 1)
        added, following = (), ()  # type: tl.tuple, tl.tuple
        for i in tl.static_range(len(fetched)):
            following = following + (fetch_step(weights[i], tensors[i], batch, rows, k + STEP, end, WARPS),)
        for i in tl.static_range(len(fetched)):
            tile = packed.weights_of(weights[i], tensors[i], fetched[i], x.dtype)
            added = added + (tl.dot(_operand(tile, WARPS), x, sums[i]),)
        sums, fetched = added, following
    return [_over_warps(each.permute(1, 2, 0)) for each in sums]


@triton.jit
def _operand(vectors: tl.tensor, WARPS: tl.constexpr) -> tl.tensor:
    """[warps, lines, a warp's columns]."""
    EIGHTS: tl.constexpr = vectors.shape[0] // (32 * WARPS)
    WIDTH: tl.constexpr = 4 * vectors.shape[1]
    pieces = vectors.reshape(EIGHTS, WARPS, 8 * WIDTH).permute(1, 0, 2)
    return by_warp(pieces.reshape(WARPS * EIGHTS * 8, WIDTH), WARPS, CARRIED)


@triton.jit
def _over_warps(sums: tl.tensor) -> tl.tensor:
    return sums.reshape(sums.shape[0], sums.shape[1]) if sums.shape[2] == 1 else _over_warps(halved(sums))
