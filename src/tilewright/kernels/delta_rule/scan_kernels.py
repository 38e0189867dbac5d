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
    QUERY,
    READ,
    WRITE,
    Chunk,
    Inputs,
    Sizes,
    View,
    elements,
    factor_row,
    first_chunk,
    later_chunk,
    load_factor,
    load_rows,
    load_state,
    load_tokens,
    matmul,
    store_rows,
    store_state,
    store_tokens,
)
from tilewright.kernels.delta_rule.chunk_kernels import NORM_EPS
from tilewright.kernels.delta_rule.problem import Saved
from tilewright.kernels.lang.dependent_launch import wait_for_predecessor


class Ends(NamedTuple):
    """The states, or their gradients, before and after each sequence. Each is a View or None."""

    initial: Any
    final: Any


@triton.jit
def _locate(sizes: Sizes, FORM: tl.constexpr) -> tl.tuple:
    """Returns the program's sequence, head and first value. Neighbours share a head, and so its keys in L2."""
    BLOCKS: tl.constexpr = FORM.value_width // FORM.value_block
    program = tl.program_id(0)
    return program // BLOCKS // sizes.heads, program // BLOCKS % sizes.heads, program % BLOCKS * FORM.value_block


@triton.jit
def _steps(start: Chunk, CHUNK: tl.constexpr) -> tl.tensor:
    """If a loop can be skipped, ptxas may serialise its matrix instructions. An empty document has an empty chunk."""
    steps = tl.maximum(tl.cdiv(start.count, CHUNK), 1)
    tl.assume(steps > 0)
    return steps


@triton.jit
def _load_shared(inputs: Inputs, saved: Saved, chunk: Chunk, FORM: tl.constexpr) -> tl.tuple:
    """What both scans read of a chunk. The decay is loaded as a vector, since Triton pipelines no scalar load."""
    CHUNK: tl.constexpr = FORM.chunk
    q = load_tokens(inputs.q, chunk, chunk.key_head, 0, CHUNK, FORM.key_width)
    k = load_tokens(inputs.k, chunk, chunk.key_head, 0, CHUNK, FORM.key_width)
    inverse = load_rows(saved.matrices, chunk.block, 0, 2 * CHUNK, CHUNK, CHUNK)
    scores = load_rows(saved.matrices, chunk.block, CHUNK, 2 * CHUNK, CHUNK, CHUNK)
    read = load_factor(saved.factors, chunk, READ, CHUNK)[None, :]
    query = load_factor(saved.factors, chunk, QUERY, CHUNK)[None, :]
    write = load_factor(saved.factors, chunk, WRITE, CHUNK)[None, :]
    decay = tl.load(factor_row(saved.factors, chunk, DECAY, CHUNK) + tl.arange(0, FORM.value_block) % CHUNK)[:, None]
    return q, k, inverse, scores, read, query, write, decay


@triton.jit
def delta_rule_scan(
    inputs: Inputs, saved: Saved, out: View, ends: Ends, sizes: Sizes, FORM: tl.constexpr, PDL: tl.constexpr
) -> None:
    CHUNK: tl.constexpr = FORM.chunk
    wait_for_predecessor(PDL)
    sequence, head, left = _locate(sizes, FORM)
    start = first_chunk(sequence, head, sizes, CHUNK)
    key, value = tl.arange(0, FORM.key_width)[None, :], left + tl.arange(0, FORM.value_block)[:, None]
    state = load_state(ends.initial, sequence, head, key, value, inputs.k.width)
    for step in tl.range(_steps(start, CHUNK), num_stages=FORM.stages):
        chunk = later_chunk(start, step, sizes, CHUNK)
        q, k, inverse, scores, read, query, write, decay = _load_shared(inputs, saved, chunk, FORM)
        v = load_tokens(inputs.v, chunk, head, left, CHUNK, FORM.value_block)
        rounded = state.to(FORM.operand)
        errors = matmul(v.T.to(tl.float32) - matmul(rounded, k.T, FORM) * read, inverse.T, FORM)
        result = matmul(errors, scores.T, FORM, matmul(rounded, q.T, FORM) * query)
        store_tokens(out, chunk, left, result.T)
        if saved.states is not None:
            store_rows(saved.states, chunk.block, left, FORM.value_width, rounded)
            store_rows(saved.errors, chunk.block, left, FORM.value_width, errors)
        state = matmul(errors * write, k, FORM, state * decay)
    store_state(ends.final, sequence, head, key, value, state, inputs.k.width)


@triton.jit
def delta_rule_scan_backward(
    inputs: Inputs,
    saved: Saved,
    grad_out: View,
    grad_v: View,
    grad_states: Any,  # like `saved.states`, but of the state at each chunk's end
    grad_ends: Ends,
    sizes: Sizes,
    FORM: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    CHUNK: tl.constexpr = FORM.chunk
    wait_for_predecessor(PDL)
    sequence, head, left = _locate(sizes, FORM)
    start = first_chunk(sequence, head, sizes, CHUNK)
    key, value = tl.arange(0, FORM.key_width)[None, :], left + tl.arange(0, FORM.value_block)[:, None]
    grad_state = load_state(grad_ends.final, sequence, head, key, value, inputs.k.width)
    steps = _steps(start, CHUNK)
    for step in tl.range(steps, num_stages=FORM.stages):
        chunk = later_chunk(start, steps - 1 - step, sizes, CHUNK)
        q, k, inverse, scores, read, query, write, decay = _load_shared(inputs, saved, chunk, FORM)
        do = load_tokens(grad_out, chunk, head, left, CHUNK, FORM.value_block).T
        rounded = grad_state.to(FORM.operand)
        store_rows(grad_states, chunk.block, left, FORM.value_width, rounded)
        dv = matmul(matmul(do, scores, FORM, matmul(rounded, k.T, FORM) * write), inverse, FORM)
        store_tokens(grad_v, chunk, left, dv.T)
        grad_state = matmul(do.to(tl.float32) * query, q, FORM, grad_state * decay)
        grad_state = matmul(dv * -read, k, FORM, grad_state)
    store_state(grad_ends.initial, sequence, head, key, value, grad_state, inputs.k.width)


@triton.jit
def delta_rule_recurrent(
    inputs: Inputs, out: View, ends: Ends, sizes: Sizes, scale: tl.tensor, FORM: tl.constexpr, PDL: tl.constexpr
) -> None:
    """The recurrence itself, in float32."""
    wait_for_predecessor(PDL)
    batch, head, left = _locate(sizes, FORM)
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
