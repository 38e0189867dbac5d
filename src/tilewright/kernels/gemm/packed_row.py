"""A single row times packed weights. Decoding leaves a thread no time to multiply too, so the tensor cores do that.

Each thread has one vector of every line, and four threads' vectors make a piece. A warp multiplies each of its pieces
of the weights by all of its pieces of x, and only the products of matching pieces are kept.
"""

from __future__ import annotations

import triton
import triton.language as tl

from tilewright.kernels.gemm.packed import deal, pair_up

PIECES = tl.constexpr(8)  # of a warp
# The neighbouring columns that Triton gives each thread of an operand that a loop carries. With the wrong number a
# product is slower, and still right.
CARRIED = tl.constexpr(4)


@triton.jit
def no_sums(WARPS: tl.constexpr, LINES: tl.constexpr) -> tl.tensor:
    return tl.zeros((WARPS, LINES * PIECES, PIECES), tl.float32)


@triton.jit
def load_vectors(starts: tl.tensor, inside: tl.tensor, VECTOR: tl.constexpr) -> tl.tensor:
    """Loads a vector from each pointer, 16 bytes at a time. A single load would spread it over several threads."""
    if VECTOR == 8:
        return tl.load(starts + tl.arange(0, VECTOR)[None, :], inside, 0.0)
    else:
        HALF: tl.constexpr = VECTOR // 2
        halves = tl.join(load_vectors(starts, inside, HALF), load_vectors(starts + HALF, inside, HALF))
        return halves.permute(0, 2, 1).reshape(halves.shape[0], VECTOR)


@triton.jit
def row_operand(x: tl.tensor, WARPS: tl.constexpr, BITS: tl.constexpr, EACH: tl.constexpr) -> tl.tensor:
    """Arranges x as the right operand of `add_products`. Each thread gives one vector, in its natural order."""
    pieces = x.reshape(WARPS * PIECES, x.numel // (WARPS * PIECES))
    if BITS == 4:
        pieces = pair_up(pieces)
    return by_warp(pieces, WARPS, EACH).permute(0, 2, 1)


@triton.jit
def add_products(sums: tl.tensor, weights: tl.tensor, x: tl.tensor, EACH: tl.constexpr) -> tl.tensor:
    """`weights` are [lines, columns], decoded from words, and x is a `row_operand`."""
    WARPS: tl.constexpr = x.shape[0]
    pieces = weights.reshape(weights.shape[0], WARPS, PIECES * x.shape[1]).permute(1, 0, 2)
    return tl.dot(by_warp(pieces.reshape(weights.numel // x.shape[1], x.shape[1]), WARPS, EACH), x, sums)


@triton.jit
def by_warp(pieces: tl.tensor, WARPS: tl.constexpr, EACH: tl.constexpr) -> tl.tensor:
    return deal(pieces, EACH).reshape(WARPS, pieces.shape[0] // WARPS, pieces.shape[1])


@triton.jit
def line_sums(sums: tl.tensor) -> tl.tensor:
    """`tl.sum` would shuffle each line's sums apart. A split takes one change of layout for all of them."""
    WARPS: tl.constexpr = sums.shape[0]
    LINES: tl.constexpr = sums.shape[1] // PIECES
    own = tl.arange(0, sums.shape[1])[:, None] % PIECES == tl.arange(0, PIECES)[None, :]
    terms = halved(tl.where(own[None, :, :], sums, 0).reshape(WARPS, LINES, PIECES * PIECES))
    terms = terms.permute(1, 0, 2).reshape(1, LINES, WARPS * 32)
    for _ in tl.static_range(3):
        terms = halved(terms)
    return tl.sum(terms, 2).reshape(LINES)


@triton.jit
def halved(x: tl.tensor) -> tl.tensor:
    even, odd = tl.split(x.reshape(x.shape[0], x.shape[1], x.shape[2] // 2, 2))
    return even + odd
