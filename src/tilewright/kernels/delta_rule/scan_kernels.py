"""The kernels that carry a state, or its gradient, along a sequence. A program owns some of the state's values.

In the chunked scans every tile is transposed, with values as rows. Each product's result is then the left operand of
the next, which matrix units take from registers, and the right operand always comes straight from memory.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import triton
import triton.language as tl

from tilewright.kernels.delta_rule.access import (
    DECAY,
    FACTOR_ROWS,
    QUERY,
    READ,
    WRITE,
    Chunk,
    Inputs,
    Scratch,
    Sizes,
    View,
    elements,
    factor_row,
    first_chunk,
    later_chunk,
    load_rows,
    load_state,
    load_tokens,
    matmul,
    store_rows,
    store_state,
    store_tokens,
)
from tilewright.kernels.delta_rule.chunk_kernels import NORM_EPS
from tilewright.kernels.lang.dependent_launch import wait_for_predecessor
from tilewright.kernels.lang.grid import nth_tile, program_tiles


class Ends(NamedTuple):
    """The states, or their gradients, before and after each sequence. Each is a View or None."""

    initial: Any
    final: Any


@triton.jit
def _locate(tile: tl.tensor, sizes: Sizes, FORM: tl.constexpr) -> tl.tuple:
    """Returns the tile's sequence, head and first value. Neighbours share a head, and so its keys in L2."""
    BLOCKS: tl.constexpr = FORM.value_width // FORM.value_block
    return tile // BLOCKS // sizes.heads, tile // BLOCKS % sizes.heads, tile % BLOCKS * FORM.value_block


@triton.jit
def _steps(start: Chunk, CHUNK: tl.constexpr) -> tl.tensor:
    """If a loop can be skipped, ptxas may serialise its matrix instructions. An empty document has an empty chunk."""
    steps = tl.maximum(tl.cdiv(start.count, CHUNK), 1)
    tl.assume(steps > 0)
    return steps


@triton.jit
def _load_operands(inputs: Inputs, scratch: Scratch, chunk: Chunk, FORM: tl.constexpr) -> tl.tuple:
    CHUNK: tl.constexpr = FORM.chunk
    q = load_tokens(inputs.q, chunk, chunk.key_head, 0, CHUNK, FORM.key_width)
    k = load_tokens(inputs.k, chunk, chunk.key_head, 0, CHUNK, FORM.key_width)
    inverse = load_rows(scratch.matrices, chunk.block, 0, 2 * CHUNK, CHUNK, CHUNK)
    return q, k, inverse, load_rows(scratch.matrices, chunk.block, CHUNK, 2 * CHUNK, CHUNK, CHUNK)


@triton.jit
def _factor(scratch: Scratch, chunk: Chunk, ROW: tl.constexpr, FORM: tl.constexpr) -> tl.tensor:
    """[1, tokens]. Each is loaded where it is used, since it takes a thread 16 registers."""
    return load_rows(scratch.factors, chunk.block, ROW, FACTOR_ROWS, 1, FORM.chunk)


@triton.jit
def _decay(factors: tl.tensor, chunk: Chunk, FORM: tl.constexpr) -> tl.tensor:
    """[values, 1], since Triton pipelines no scalar load."""
    return tl.load(factor_row(factors, chunk, DECAY, FORM.chunk) + tl.arange(0, FORM.value_block) % FORM.chunk)[:, None]


@triton.jit
def tilewright_delta_rule_scan(
    inputs: Inputs,
    scratch: Scratch,
    factors: tl.tensor,
    out: View | None,
    ends: Ends,
    sizes: Sizes,
    tiles: tl.tensor | None,
    FORM: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Writes `out` or, for the backward, the states and errors in `scratch`."""
    CHUNK: tl.constexpr = FORM.chunk
    wait_for_predecessor(PDL)
    for n in range(program_tiles(tiles)):
        sequence, head, left = _locate(nth_tile(n), sizes, FORM)
        start = first_chunk(sequence, head, sizes, CHUNK)
        key, value = tl.arange(0, FORM.key_width)[None, :], left + tl.arange(0, FORM.value_block)[:, None]
        state = load_state(ends.initial, sequence, head, key, value, inputs.k.width)
        for step in tl.range(_steps(start, CHUNK), num_stages=FORM.stages):
            chunk = later_chunk(start, step, sizes, CHUNK)
            q, k, inverse, scores = _load_operands(inputs, scratch, chunk, FORM)
            rounded = state.to(FORM.operand)
            if scratch.states is not None:  # each TMA store waits for the one before, so products lie between them
                store_rows(scratch.states, chunk.block, left, FORM.value_width, rounded)
            predicted = matmul(rounded, k.T, FORM) * _factor(scratch, chunk, READ, FORM)
            v = load_tokens(inputs.v, chunk, head, left, CHUNK, FORM.value_block)
            errors = matmul(v.T.to(tl.float32) - predicted, inverse.T, FORM)
            written, errors = (errors * _factor(scratch, chunk, WRITE, FORM)).to(FORM.operand), errors.to(FORM.operand)
            if scratch.errors is not None:
                store_rows(scratch.errors, chunk.block, left, FORM.value_width, errors)
            else:
                result = matmul(rounded, q.T, FORM) * _factor(scratch, chunk, QUERY, FORM)
                store_tokens(out, chunk, left, matmul(errors, scores.T, FORM, result).T)
            state = matmul(written, k, FORM, state * _decay(factors, chunk, FORM))
        store_state(ends.final, sequence, head, key, value, state, inputs.k.width)


@triton.jit
def tilewright_delta_rule_scan_backward(
    inputs: Inputs,
    scratch: Scratch,
    factors: tl.tensor,
    grad_out: View,
    grad_v: View,
    grad_states: tl.core.base_value,  # like `scratch.states`, but of the state at each chunk's end
    grad_ends: Ends,
    sizes: Sizes,
    tiles: tl.tensor | None,
    FORM: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    CHUNK: tl.constexpr = FORM.chunk
    wait_for_predecessor(PDL)
    for n in range(program_tiles(tiles)):
        sequence, head, left = _locate(nth_tile(n), sizes, FORM)
        start = first_chunk(sequence, head, sizes, CHUNK)
        key, value = tl.arange(0, FORM.key_width)[None, :], left + tl.arange(0, FORM.value_block)[:, None]
        grad_state = load_state(grad_ends.final, sequence, head, key, value, inputs.k.width)
        steps = _steps(start, CHUNK)
        for step in tl.range(steps, num_stages=FORM.stages):
            chunk = later_chunk(start, steps - 1 - step, sizes, CHUNK)
            q, k, inverse, scores = _load_operands(inputs, scratch, chunk, FORM)
            do = load_tokens(grad_out, chunk, head, left, CHUNK, FORM.value_block).T
            rounded = grad_state.to(FORM.operand)
            store_rows(grad_states, chunk.block, left, FORM.value_width, rounded)
            grad_errors = matmul(do, scores, FORM, matmul(rounded, k.T, FORM) * _factor(scratch, chunk, WRITE, FORM))
            dv = matmul(grad_errors, inverse, FORM)
            store_tokens(grad_v, chunk, left, dv.T)
            grad_state = matmul(
                dv * -_factor(scratch, chunk, READ, FORM), k, FORM, grad_state * _decay(factors, chunk, FORM)
            )
            grad_state = matmul(do.to(tl.float32) * _factor(scratch, chunk, QUERY, FORM), q, FORM, grad_state)
        store_state(grad_ends.initial, sequence, head, key, value, grad_state, inputs.k.width)


@triton.jit
def tilewright_delta_rule_recurrent(
    inputs: Inputs,
    out: View,
    ends: Ends,
    scale: tl.tensor,
    sizes: Sizes,
    tiles: tl.tensor | None,
    FORM: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """The recurrence itself, in float32."""
    wait_for_predecessor(PDL)
    for n in range(program_tiles(tiles)):
        batch, head, left = _locate(nth_tile(n), sizes, FORM)
        key, value = tl.arange(0, FORM.key_width)[:, None], left + tl.arange(0, FORM.value_block)[None, :]
        state = load_state(ends.initial, batch, head, key, value, inputs.k.width)
        for token in range(sizes.length):
            at, key_at = (batch, head, token), (batch, head // sizes.group, token)
            q = tl.load(elements(inputs.q, key_at, 0, key), key < inputs.k.width, 0.0).to(tl.float32)
            k = tl.load(elements(inputs.k, key_at, 0, key), key < inputs.k.width, 0.0).to(tl.float32)
            v = tl.load(elements(inputs.v, at, 0, value), value < out.width, 0.0).to(tl.float32)
            g, beta = tl.load(elements(inputs.g, at, 0, 0)), tl.load(elements(inputs.beta, at, 0, 0))
            if FORM.normalize:
                q *= tl.rsqrt(tl.sum(q * q, 0, keep_dims=True) + NORM_EPS)
                k *= tl.rsqrt(tl.sum(k * k, 0, keep_dims=True) + NORM_EPS)
            state *= tl.exp(g.to(tl.float32))
            state += k * ((v - tl.sum(state * k, 0, keep_dims=True)) * beta.to(tl.float32))
            result = tl.sum(state * (q * scale), 0, keep_dims=True)
            tl.store(elements(out, at, 0, value), result.to(out.base.dtype.element_ty), value < out.width)
        store_state(ends.final, batch, head, key, value, state, inputs.k.width)
