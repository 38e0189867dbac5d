"""A single row times packed weights. Decoding leaves a thread no time to multiply too, so the tensor cores do that.

Each thread has one vector of every line, and four threads' vectors make a piece. A warp multiplies each of its pieces of
the weights by all of its pieces of x, and only the products of matching pieces are kept.
"""

from __future__ import annotations

import triton
import triton.language as tl

from tilewright.kernels.gemm.packed import deal, pair_up

PIECES = tl.constexpr(8)  # of a warp


@triton.jit
def no_sums(WARPS: tl.constexpr, LINES: tl.constexpr) -> tl.tensor:
    return tl.zeros((WARPS, LINES * PIECES, PIECES), tl.float32)


@triton.jit
def row_operand(x: tl.tensor, WARPS: tl.constexpr, BITS: tl.constexpr) -> tl.tensor:
    """Of a vector's columns for each thread, which come in their natural order."""
    pieces = x.reshape(WARPS * PIECES, x.numel // (WARPS * PIECES))
    if BITS == 4:
        pieces = pair_up(pieces)
    return _by_warp(pieces, WARPS, BITS).permute(0, 2, 1)


@triton.jit
def add_products(sums: tl.tensor, weights: tl.tensor, x: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    """`weights` are [lines, columns], decoded from words, and x is a `row_operand`."""
    WARPS: tl.constexpr = x.shape[0]
    pieces = weights.reshape(weights.shape[0], WARPS, PIECES * x.shape[1]).permute(1, 0, 2)
    return tl.dot(_by_warp(pieces.reshape(weights.numel // x.shape[1], x.shape[1]), WARPS, BITS), x, sums)


@triton.jit
def _by_warp(pieces: tl.tensor, WARPS: tl.constexpr, BITS: tl.constexpr) -> tl.tensor:
    EACH: tl.constexpr = 8 if BITS == 4 else 4  # as Triton lays these operands out. Another would be slower, not wrong
    return deal(pieces, EACH).reshape(WARPS, pieces.shape[0] // WARPS, pieces.shape[1])


@triton.jit
def line_sums(sums: tl.tensor) -> tl.tensor:
    own = tl.arange(0, sums.shape[1])[:, None] % PIECES == tl.arange(0, PIECES)[None, :]
    # One sum over several axes can span lanes that are not neighbours, which Triton 3.6 adds wrongly.
    by_piece = tl.sum(tl.where(own[None, :, :], sums, 0), 2)
    return tl.sum(tl.sum(by_piece.reshape(sums.shape[0], sums.shape[1] // PIECES, PIECES), 2), 0)
