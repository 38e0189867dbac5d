"""The gradients of q, k, g and beta, for all chunks at once, after the backward scan has given that of v.

The first kernel follows the paths between pairs of a chunk's tokens, and the second adds those through the state. The
pairs' gradients pass through memory, where the second kernel can read them transposed: on Hopper, Triton 3.6
miscompiles a product that takes another product's result transposed.

g[t] scales every path from before token t to t or later. Its gradient sums those paths alone. As a difference of sums
over all paths it would drown in rounding wherever the decay is strong.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import triton
import triton.language as tl

from tilewright.kernels.delta_rule.access import (
    BETA,
    DECAY,
    K_NORM,
    Q_NORM,
    QUERY,
    READ,
    REMAINING,
    Chunk,
    Inputs,
    Scratch,
    Sizes,
    View,
    chunk_at,
    diagonal,
    factor_row,
    load_factor,
    load_gates,
    load_rows,
    load_tokens,
    matmul,
    store_gates,
    store_rows,
    store_tokens,
)
from tilewright.kernels.delta_rule.chunk_kernels import LOWEST_LOG_DECAY, log_decays, pair_decays
from tilewright.kernels.lang.dependent_launch import wait_for_predecessor
from tilewright.kernels.lang.grid import nth_tile, program_tiles


class PairGradients(NamedTuple):
    """What the first kernel leaves the second, for each chunk of each head."""

    matrices: Any  # [2 * tokens, tokens]: the gradients of K @ K.T and of Q @ K.T
    gates: Any  # float32 [2, tokens]: the pairs' shares of the gradients of g and of beta


@triton.jit
def _gate_row(pairs: PairGradients, block: tl.tensor, ROW: tl.constexpr, CHUNK: tl.constexpr) -> tl.tensor:
    return pairs.gates + (block.to(tl.int64) * 2 + ROW) * CHUNK + tl.arange(0, CHUNK)


@triton.jit
def _pair_gradients(
    chunk: Chunk,
    inputs: Inputs,
    scratch: Scratch,
    grad_out: View,
    grad_v: View,
    pairs: PairGradients,
    scale: tl.tensor,
    FORM: tl.constexpr,
) -> None:
    CHUNK: tl.constexpr = FORM.chunk
    VALUES: tl.constexpr = FORM.value_block
    row, column = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    g, beta = load_gates(inputs.g, chunk, CHUNK), load_factor(scratch.factors, chunk, BETA, CHUNK)[None, :]
    q_norm = load_factor(scratch.factors, chunk, Q_NORM, CHUNK)
    k_norm = load_factor(scratch.factors, chunk, K_NORM, CHUNK)
    grad_qk, grad_kk = tl.zeros((CHUNK, CHUNK), tl.float32), tl.zeros((CHUNK, CHUNK), tl.float32)
    for left in tl.range(0, FORM.value_width, VALUES, num_stages=FORM.stages):
        errors = load_rows(scratch.errors, chunk.block, left, FORM.value_width, VALUES, CHUNK)
        grad_qk = matmul(load_tokens(grad_out, chunk, chunk.head, left, CHUNK, VALUES), errors, FORM, grad_qk)
        grad_kk = matmul(load_tokens(grad_v, chunk, chunk.head, left, CHUNK, VALUES), errors, FORM, grad_kk)

    q = load_tokens(inputs.q, chunk, chunk.key_head, 0, CHUNK, FORM.key_width)
    k = load_tokens(inputs.k, chunk, chunk.key_head, 0, CHUNK, FORM.key_width)
    weights = pair_decays(*log_decays(g), grad_kk) * k_norm[None, :]
    grad_qk *= weights * (q_norm * scale)[:, None]
    grad_kk = tl.where(row > column, grad_kk * weights * -k_norm[:, None], 0.0)
    store_rows(pairs.matrices, chunk.block, 0, 2 * CHUNK, grad_kk * beta)
    store_rows(pairs.matrices, chunk.block, CHUNK, 2 * CHUNK, grad_qk * beta)

    paths = grad_qk * matmul(q, k.T, FORM) + grad_kk * matmul(k, k.T, FORM)  # each lacks its column's beta
    tl.store(_gate_row(pairs, chunk.block, 1, CHUNK), tl.sum(paths, 0))
    paths = tl.where(row > column, paths * beta, 0.0)
    arriving_less_leaving = tl.sum(paths, 1) - tl.sum(paths, 0)
    tl.store(_gate_row(pairs, chunk.block, 0, CHUNK), arriving_less_leaving)


@triton.jit
def tilewright_delta_rule_pair_gradients(
    inputs: Inputs,
    scratch: Scratch,
    grad_out: View,
    grad_v: View,
    pairs: PairGradients,
    scale: tl.tensor,
    sizes: Sizes,
    tiles: tl.tensor | None,
    FORM: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    wait_for_predecessor(PDL)
    for n in range(program_tiles(tiles)):
        chunk = chunk_at(nth_tile(n), sizes, FORM.chunk)
        if chunk.count > 0:
            _pair_gradients(chunk, inputs, scratch, grad_out, grad_v, pairs, scale, FORM)


@triton.jit
def _through_norm(grad: tl.tensor, x: tl.tensor, norm: tl.tensor, NORMALIZE: tl.constexpr) -> tl.tensor:
    """`grad` took the norm as a constant. This removes its part along x."""
    if NORMALIZE:
        unit = x.to(tl.float32) * norm[:, None]
        grad -= unit * tl.sum(grad * unit, 1, keep_dims=True)
    return grad


@triton.jit
def _gradients(
    chunk: Chunk,
    inputs: Inputs,
    scratch: Scratch,
    grad_out: View,
    grad_states: tl.core.base_value,
    pairs: PairGradients,
    grads: Inputs,
    FORM: tl.constexpr,
) -> None:
    CHUNK: tl.constexpr = FORM.chunk
    KEYS: tl.constexpr = FORM.key_width
    VALUES: tl.constexpr = FORM.value_block
    factors, block = scratch.factors, chunk.block

    reading, writing = tl.zeros((CHUNK, KEYS), tl.float32), tl.zeros((CHUNK, KEYS), tl.float32)
    overlap = tl.zeros((VALUES, VALUES), tl.float32)  # its trace is the dot product of the state and its gradient
    for left in tl.range(0, FORM.value_width, VALUES, num_stages=FORM.stages):
        state = load_rows(scratch.states, block, left, FORM.value_width, VALUES, KEYS)
        grad_state = load_rows(grad_states, block, left, FORM.value_width, VALUES, KEYS)
        errors = load_rows(scratch.errors, block, left, FORM.value_width, VALUES, CHUNK)
        reading = matmul(load_tokens(grads.v, chunk, chunk.head, left, CHUNK, VALUES), state, FORM, reading)
        writing = matmul(errors.T, grad_state, FORM, writing)
        overlap = matmul(state, grad_state.T, FORM, overlap)
    passing = tl.sum(diagonal(overlap)) * tl.load(factor_row(factors, chunk, DECAY, CHUNK))
    k, beta = load_tokens(inputs.k, chunk, chunk.key_head, 0, CHUNK, KEYS), load_factor(factors, chunk, BETA, CHUNK)
    reading *= -load_factor(factors, chunk, READ, CHUNK)[:, None]
    writing *= load_factor(factors, chunk, REMAINING, CHUNK)[:, None]
    arriving, leaving = tl.sum(reading * k.to(tl.float32), 1), tl.sum(writing * k.to(tl.float32), 1)
    dk = reading + writing * beta[:, None]
    q = load_tokens(inputs.q, chunk, chunk.key_head, 0, CHUNK, KEYS)
    grad_kk = load_rows(pairs.matrices, block, 0, 2 * CHUNK, CHUNK, CHUNK)
    grad_qk = load_rows(pairs.matrices, block, CHUNK, 2 * CHUNK, CHUNK, CHUNK)
    dk = matmul(grad_qk.T, q, FORM, matmul(grad_kk.T, k, FORM, matmul(grad_kk, k, FORM, dk)))
    store_tokens(grads.k, chunk, 0, _through_norm(dk, k, load_factor(factors, chunk, K_NORM, CHUNK), FORM.normalize))

    dq = tl.zeros((CHUNK, KEYS), tl.float32)
    for left in tl.range(0, FORM.value_width, VALUES, num_stages=FORM.stages):
        state = load_rows(scratch.states, block, left, FORM.value_width, VALUES, KEYS)
        dq = matmul(load_tokens(grad_out, chunk, chunk.head, left, CHUNK, VALUES), state, FORM, dq)
    dq *= load_factor(factors, chunk, QUERY, CHUNK)[:, None]
    arriving += tl.sum(dq * q.to(tl.float32), 1)
    dq = matmul(grad_qk, k, FORM, dq)
    store_tokens(grads.q, chunk, 0, _through_norm(dq, q, load_factor(factors, chunk, Q_NORM, CHUNK), FORM.normalize))

    store_gates(grads.beta, chunk, leaving + tl.load(_gate_row(pairs, block, 1, CHUNK)))
    arriving += tl.load(_gate_row(pairs, block, 0, CHUNK))
    is_later = tl.arange(0, CHUNK)[:, None] >= tl.arange(0, CHUNK)[None, :]
    dg = tl.sum(tl.where(is_later, arriving[:, None], (leaving * beta)[:, None]), 0) + passing
    store_gates(grads.g, chunk, tl.where(load_gates(inputs.g, chunk, CHUNK) <= LOWEST_LOG_DECAY, 0.0, dg))


@triton.jit
def tilewright_delta_rule_gradients(
    inputs: Inputs,
    scratch: Scratch,
    grad_out: View,
    grad_states: tl.core.base_value,
    pairs: PairGradients,
    grads: Inputs,  # that of v is read. Those of q and k have a head for each value head
    sizes: Sizes,
    tiles: tl.tensor | None,
    FORM: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    wait_for_predecessor(PDL)
    for n in range(program_tiles(tiles)):
        chunk = chunk_at(nth_tile(n), sizes, FORM.chunk)
        if chunk.count > 0:
            _gradients(chunk, inputs, scratch, grad_out, grad_states, pairs, grads, FORM)
