"""The forward kernel, and the one that merges its splits of the keys.

The online softmax keeps each row's maximum score, and relative to it the sum of the weights and of the weighted values.
"""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from tilewright.kernels.attention.access import (
    View,
    address,
    block_rows,
    load_block,
    load_block_pieces,
    load_row_pieces,
    locate_rows,
    store_rows,
)
from tilewright.kernels.attention.dropout import dropped, load_seeds
from tilewright.kernels.attention.pages import load_key_pieces, load_keys, locate_keys
from tilewright.kernels.attention.products import chunked_products, inner_products, matmul
from tilewright.kernels.attention.softcap import capped
from tilewright.kernels.attention.visibility import Inputs, mask_keys, query_tile
from tilewright.kernels.lang.dependent_launch import wait_for_predecessor
from tilewright.kernels.lang.math import LOG2_E


class Results(NamedTuple):
    out: View
    lse: View | None  # the log of each softmax's denominator
    sinks: View | None


class Partials(NamedTuple):
    stats: tl.tensor  # row_max and row_sum, for each split of each row
    acc: View  # [rows * splits, padded head_dim]
    splits: tl.tensor
    steps: tl.tensor  # tiles of keys in a split, or 0 to share them out evenly


@triton.jit
def forward(head: tl.tensor, rank: tl.tensor, inputs: Inputs, results: tl.tuple, FORM: tl.constexpr) -> None:
    """`results` is Partials if the keys are split, and Results if not."""
    ROWS: tl.constexpr = FORM.rows
    KEYS: tl.constexpr = FORM.keys
    kv_id = head // results.splits if FORM.split else head
    tile, extent = query_tile(inputs, kv_id, rank, FORM), (inputs.first_key, inputs.sizes.kv_len)
    begin, end = tile.outer
    if FORM.split:
        split, even = head % results.splits, tl.cdiv(tl.cdiv(tl.maximum(end - begin, 0), KEYS), results.splits)
        share = tl.where(results.steps > 0, results.steps, even) * KEYS
        begin += split * share
        end = tl.minimum(end, begin + share)

    q, seeds = load_row_pieces(inputs.q, tile.rows), load_seeds(inputs.dropout, tile.rows)
    row_max, row_sum = tl.full((ROWS,), float("-inf"), tl.float32), tl.zeros((ROWS,), tl.float32)
    offset, acc = row_max, tl.zeros((ROWS, inputs.v.width), tl.float32)
    for start in range(begin, at_least_one(begin, end), KEYS):
        at = (tile.rows.batch, tile.kv_head, start)
        if FORM.paged:
            located = locate_keys(inputs.pages, inputs.first_entry, start, end, KEYS)
            token = start + tl.arange(0, KEYS) + (inputs.sizes.q_len - inputs.sizes.kv_len)
            new = (token, token >= inputs.first_query)
            products = inner_products(q, load_key_pieces(inputs.k, inputs.pages, tile.kv_head, located, new))
        elif FORM.chunked:
            products = chunked_products(inputs.q, tile.rows, tile.valid, inputs.k, *block_rows(at, extent, KEYS))
        else:
            products = inner_products(q, load_block_pieces(inputs.k, at, extent, KEYS))
        scores = mask_keys(capped(products, inputs.cap_scale, FORM.fast_tanh), inputs, tile, start, FORM)
        if FORM.fold_scale:
            row_max, offset, p, alpha = fused_softmax_step(scores, row_max, offset, inputs.scale * LOG2_E)
        else:
            row_max, p, alpha = softmax_step(scores, row_max, LOG2_E)
        row_sum = tl.fma(row_sum, alpha, tl.sum(p, 1))
        if FORM.paged:
            v = load_keys(inputs.v, inputs.pages.new_v, tile.kv_head, located, new, inputs.pages.one_load)
        else:
            v = load_block(inputs.v, at, extent, KEYS)
        acc = matmul(dropped(p, inputs.dropout, seeds, start).to(v.dtype), v, acc * alpha[:, None])

    if inputs.dropout is not None:
        acc *= inputs.dropout.scale
    if FORM.fold_scale:
        row_max = scaled_max(row_max, offset, inputs.scale)
    if FORM.split:
        row = kv_id * inputs.sizes.group * inputs.sizes.q_len + tile.row
        store_partial(results, row, split, tile.valid, row_max, row_sum, acc)
    else:
        finish(results, tile.rows, tile.valid, row_max, row_sum, acc)


@triton.jit
def at_least_one(begin: tl.tensor, end: tl.tensor) -> tl.tensor:
    """If a loop can be skipped, ptxas may serialise its matrix instructions. A step past the end sees no key."""
    end = tl.maximum(end, begin + 1)
    tl.assume(begin < end)
    return end


@triton.jit
def softmax_step(scores: tl.tensor, previous_max: tl.tensor, qk_scale: tl.tensor) -> tl.tuple:
    """Return the new row_max, the tile's weights, and the factor that rescales the earlier sums."""
    row_max = tl.maximum(previous_max, tl.max(scores, 1))
    shift = finite(row_max)
    return row_max, tl.exp2((scores - shift[:, None]) * qk_scale), tl.exp2((previous_max - shift) * qk_scale)


@triton.jit
def fused_softmax_step(scores: tl.tensor, row_max: tl.tensor, previous: tl.tensor, qk_scale: tl.tensor) -> tl.tuple:
    """Like `softmax_step` with one fma for each score. It also returns the offset, row_max * qk_scale.

    The offset is rounded and the fma's product is not, so a row's largest exponent is that rounding error and not 0.
    A huge row therefore takes the next power of two for qk_scale, which makes its offset exact.
    """
    next_power_of_2 = ((qk_scale.to(tl.int32, bitcast=True) | 0x7FFFFF) + 1).to(tl.float32, bitcast=True)
    row_max = tl.maximum(row_max, tl.max(scores, 1))
    factor = tl.where(_is_huge(row_max, qk_scale), next_power_of_2, qk_scale)
    shift = finite(row_max) * factor
    p = tl.exp2(tl.fma(scores, factor[:, None], shift[:, None] * -1.0))  # Triton's negation would cost a subtraction
    return row_max, row_max * factor, p, tl.exp2(previous - shift)


@triton.jit
def scaled_max(row_max: tl.tensor, offset: tl.tensor, scale: tl.tensor) -> tl.tensor:
    """Returns the scaled maximum that the weights of `fused_softmax_step` are relative to, with its rounding."""
    return tl.where(_is_huge(row_max, scale * LOG2_E), row_max * scale, offset * (1 / LOG2_E))


@triton.jit
def _is_huge(row_max: tl.tensor, qk_scale: tl.tensor) -> tl.tensor:
    """Below this, the offset errs by at most 8, which float16 weights can absorb. Above it, distinct exponents are
    about 16 apart or more, so only the maximum and its ties have any weight, whatever the exact scale.
    """
    return tl.abs(row_max) >= 2.0**28 / qk_scale


@triton.jit
def finite(row_max: tl.tensor) -> tl.tensor:
    """A row that has seen no key must get weights of zero, and -inf minus -inf is NaN."""
    return tl.where(row_max == float("-inf"), 0.0, row_max)


@triton.jit
def add_sink(previous_max: tl.tensor, row_sum: tl.tensor, sink: tl.tensor) -> tl.tuple:
    """Return the new row_max and row_sum, and the factor that rescales the accumulator."""
    row_max = tl.maximum(previous_max, sink)
    alpha = tl.exp(previous_max - finite(row_max))
    return row_max, row_sum * alpha + tl.exp(sink - finite(row_max)), alpha


@triton.jit(repr=lambda _: "tilewright_attention_merge")
def merge(partials: Partials, results: Results, sizes: tl.tuple, SPLITS: tl.constexpr, PDL: tl.constexpr) -> None:
    """A program takes one row. An empty split changes no bit of it."""
    wait_for_predecessor(PDL)
    count = sizes.group * sizes.q_len
    for number in range(tl.program_id(0), sizes.batch * sizes.kv_heads * count, tl.num_programs(0)):
        row_max, row_sum = tl.full((1,), float("-inf"), tl.float32), tl.zeros((1,), tl.float32)
        acc = tl.zeros((1, results.out.width), tl.float32)
        for start in range(0, partials.splits, SPLITS):
            split = start + tl.arange(0, SPLITS)
            valid = split < partials.splits
            at_max, at_acc = _partial_at(partials, number, split)
            maxima, sums = tl.load(at_max, valid, float("-inf")), tl.load(at_max + 1, valid, 0.0)
            parts = tl.load(at_acc, valid[:, None], 0.0)
            previous, row_max = row_max, tl.maximum(row_max, tl.max(maxima))
            alpha, weights = tl.exp(previous - finite(row_max)), tl.exp(maxima - finite(row_max))
            row_sum = row_sum * alpha + tl.sum(sums * weights)
            acc = acc * alpha[:, None] + tl.sum(parts * weights[:, None], 0, keep_dims=True)
        row = number % count + tl.arange(0, 1)
        finish(results, locate_rows(number // count, row, sizes), row < count, row_max, row_sum, acc)


@triton.jit
def store_partial(
    partials: Partials,
    row: tl.tensor,
    split: tl.tensor,
    valid: tl.tensor,
    row_max: tl.tensor,
    row_sum: tl.tensor,
    acc: tl.tensor,
) -> None:
    at_max, at_acc = _partial_at(partials, row, split)
    tl.store(at_max, row_max, valid)
    tl.store(at_max + 1, row_sum, valid)
    tl.store(at_acc, acc, valid[:, None])


@triton.jit
def _partial_at(partials: Partials, row: tl.tensor, split: tl.tensor) -> tl.tuple:
    slot = tl.cast(row, partials.acc.index_dtype) * partials.splits + split
    return partials.stats + slot * 2, address(partials.acc, (slot,))[:, None] + tl.arange(0, partials.acc.width)


@triton.jit
def finish(
    results: Results, rows: tl.tuple, valid: tl.tensor, row_max: tl.tensor, row_sum: tl.tensor, acc: tl.tensor
) -> None:
    """A row that saw no key gives zeros and an lse of zero, as in PyTorch."""
    alpha = 1.0
    if results.sinks is not None:
        row_max, row_sum, alpha = add_sink(
            row_max, row_sum, tl.load(address(results.sinks, (rows.head,))).to(tl.float32)
        )
    row_sum = tl.where(row_sum == 0, 1.0, row_sum)
    store_rows(results.out, rows, valid, acc * (alpha / row_sum)[:, None])
    if results.lse is not None:
        tl.store(address(results.lse, rows), finite(row_max) + tl.log(row_sum), valid)
