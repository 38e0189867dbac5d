"""The part of the forward pass that needs no state, and so runs for all chunks at once."""

from __future__ import annotations

import triton
import triton.language as tl

from tilewright.kernels.delta_rule.access import (
    Inputs,
    Scratch,
    Sizes,
    chunk_at,
    diagonal,
    factor_row,
    load_gates,
    load_tokens,
    matmul,
    store_rows,
)
from tilewright.kernels.lang.dependent_launch import wait_for_predecessor
from tilewright.kernels.lang.grid import nth_tile, program_tiles
from tilewright.kernels.lang.math import maximum

LOWEST_LOG_DECAY = tl.constexpr(-128.0)  # its exponential is 0 in float32, and 64 of them still have a finite sum
NORM_EPS = tl.constexpr(1e-6)


@triton.jit(debug=True)
def tilewright_delta_rule_spans(
    sizes: Sizes, tiles: tl.tensor | None, CHUNK: tl.constexpr, SLOTS: tl.constexpr, PDL: tl.constexpr
) -> None:
    """Fills `sizes.spans` for each document. A slot that a document does not need gets an empty span."""
    wait_for_predecessor(PDL)
    documents = tl.num_programs(0) if tiles is None else tiles
    for n in range(program_tiles(tiles)):
        document = nth_tile(n)
        first, end = tl.load(sizes.cu_seqlens + document), tl.load(sizes.cu_seqlens + document + 1)
        rises = (first >= 0) & (first <= end) & (end <= sizes.length)
        covers = ((document > 0) | (first == 0)) & ((document < documents - 1) | (end == sizes.length))
        tl.device_assert(rises & covers, "cu_seqlens must rise from 0 to the number of tokens")
        first, end = first.to(tl.int32), end.to(tl.int32)
        slots = end // CHUNK - first // CHUNK + 1
        for start in range(0, slots, SLOTS):
            step = start + tl.arange(0, SLOTS)
            span = sizes.spans + 2 * (first // CHUNK + document + step)
            tl.store(span, first + step * CHUNK, step < slots)
            tl.store(span + 1, end, step < slots)


@triton.jit
def log_decays(g: tl.tensor) -> tl.tuple:
    """Running sums of g in two parts. The coarse sums are exact, so one strong decay does not blur the later ones."""
    g = maximum(g, LOWEST_LOG_DECAY)
    coarse = tl.floor(g * 256 + 0.5) * (1 / 256)
    return tl.cumsum(coarse, 0), tl.cumsum(g - coarse, 0)


@triton.jit
def pair_decays(coarse: tl.tensor, fine: tl.tensor, product: tl.tensor) -> tl.tensor:
    """[i, j] is the decay from token j to token i, and 0 where j is the later one.

    `product` lends only its layout. Without it, Triton computes the decays in another and moves them through memory.
    """
    token = tl.arange(0, coarse.shape[0])
    ordered = token[:, None] >= token[None, :]
    between = tl.where(ordered, coarse[:, None], product) - coarse[None, :] + fine[:, None] - fine[None, :]
    return tl.where(ordered, tl.exp(between), 0.0)


@triton.jit
def _invert(lower: tl.tensor, FORM: tl.constexpr) -> tl.tensor:
    """(I + lower) ** -1 for a strictly lower triangle. Each step joins pairs of inverted blocks on the diagonal.

    Every intermediate is a block of the result or one product away from it. A series in the powers of `lower` takes as
    many products, but its terms reach 1e17 where a chunk's keys are alike.
    """
    DTYPE: tl.constexpr = FORM.inverse_operand
    LEVELS: tl.constexpr = FORM.levels
    row, column = tl.arange(0, FORM.chunk)[:, None], tl.arange(0, FORM.chunk)[None, :]
    inverse = tl.where(row == column, 1.0, tl.where(row ^ 1 == column, -lower, 0.0))
    negated = (-lower).to(DTYPE)
    for level in tl.static_range(1, LEVELS):
        blocks = inverse.to(DTYPE)
        left = tl.dot(blocks, negated, input_precision=FORM.inverse_precision)
        left = tl.where((row >> level) ^ 1 == column >> level, left, 0.0).to(DTYPE)
        inverse = tl.dot(left, blocks, inverse, input_precision=FORM.inverse_precision)
    return inverse


@triton.jit
def tilewright_delta_rule_prepare(
    inputs: Inputs,
    scratch: Scratch,
    scale: tl.tensor,
    sizes: Sizes,
    tiles: tl.tensor | None,
    FORM: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Writes each chunk's factors and matrices."""
    CHUNK: tl.constexpr = FORM.chunk
    wait_for_predecessor(PDL)
    for n in range(program_tiles(tiles)):
        chunk, token = chunk_at(nth_tile(n), sizes, CHUNK), tl.arange(0, CHUNK)
        g, beta = load_gates(inputs.g, chunk, CHUNK), load_gates(inputs.beta, chunk, CHUNK)
        q = load_tokens(inputs.q, chunk, chunk.key_head, 0, CHUNK, FORM.key_width)
        k = load_tokens(inputs.k, chunk, chunk.key_head, 0, CHUNK, FORM.key_width)
        coarse, fine = log_decays(g)
        kk = matmul(k, k.T, FORM)
        if FORM.normalize:  # by the matrix units, so that q and k need not pass through registers
            q_norm, k_norm = tl.rsqrt(diagonal(matmul(q, q.T, FORM)) + NORM_EPS), tl.rsqrt(diagonal(kk) + NORM_EPS)
        else:
            q_norm, k_norm = tl.full((CHUNK,), 1.0, tl.float32), tl.full((CHUNK,), 1.0, tl.float32)

        coarse_total = tl.sum(tl.where(token == CHUNK - 1, coarse, 0.0))
        fine_total = tl.sum(tl.where(token == CHUNK - 1, fine, 0.0))
        so_far, remaining = tl.exp(coarse + fine), tl.exp((coarse_total - coarse) + (fine_total - fine)) * k_norm
        decay = tl.broadcast_to(tl.exp(coarse_total + fine_total), (CHUNK,))
        rows = so_far * k_norm, so_far * q_norm * scale, remaining * beta, decay, remaining, q_norm, k_norm, beta
        for row in tl.static_range(len(rows)):
            tl.store(factor_row(scratch.factors, chunk, row, CHUNK) + token, rows[row])

        weights = pair_decays(coarse, fine, kk) * (k_norm * beta)[None, :]
        scores = matmul(q, k.T, FORM) * (q_norm * scale)[:, None] * weights
        store_rows(scratch.matrices, chunk.block, CHUNK, 2 * CHUNK, scores)
        lower = tl.where(token[:, None] > token[None, :], kk * k_norm[:, None] * weights, 0.0)
        store_rows(scratch.matrices, chunk.block, 0, 2 * CHUNK, _invert(lower, FORM))
