"""The two backward kernels. Each recomputes the weights and owns what it writes, so the sums repeat bit for bit.

The dq kernel stores (shift, log2_norm, delta) for each row. A weight is exp2((score - shift) * qk_scale + log2_norm),
and delta is the dot product of the row's result with its gradient. Ordinarily the shift is the lse and log2_norm is 0.
A large lse has rounded away the log of the sum, so such a row's maximum and sum are computed again and kept apart.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import triton
import triton.language as tl

from tilewright.kernels.attention.access import (
    Rows,
    View,
    address,
    block_rows,
    load_block,
    load_block_pieces,
    load_row_pieces,
    load_rows,
    store_rows,
)
from tilewright.kernels.attention.dropout import dropped, is_kept, load_seeds
from tilewright.kernels.attention.forward_kernels import add_sink, at_least_one, finite, softmax_step
from tilewright.kernels.attention.products import (
    add_products,
    chunked_products,
    inner_products,
    matmul,
    shared_by_columns,
    zeros_for,
)
from tilewright.kernels.attention.softcap import capped, gradient_scale, through_cap
from tilewright.kernels.attention.visibility import Inputs, add_mask, mask_keys, queries_seeing, query_tile, span_of
from tilewright.kernels.lang.dependent_launch import wait_for_predecessor
from tilewright.kernels.lang.math import LOG2_E


class Gradients(NamedTuple):
    out: View
    q: tl.tuple  # of Views, one for each piece of the head
    k: Any  # likewise. A launch of the dkdv kernel may leave this or v to another
    v: View | None
    by_row: View  # each row's share of its sink's gradient or, without sinks, its delta
    stats: View  # [batch, heads, queries, 4], so that one vector load brings a row's three statistics
    saved: Any = None  # the forward's Results, which only the dq kernel reads
    splits: Any = None  # programs that share a tile of keys. Each writes float32 sums to a batch of its own


@triton.jit
def backward_dq(kv_id: tl.tensor, rank: tl.tensor, inputs: Inputs, grads: Gradients, FORM: tl.constexpr) -> None:
    tile = query_tile(inputs, kv_id, rank, FORM)
    rows, unit = tile.rows, inputs.scale if FORM.fold_scale else 1.0  # the scale that the scores still lack
    begin, end = tile.outer
    q, do, seeds = load_row_pieces(inputs.q, rows), load_rows(grads.out, rows), load_seeds(inputs.dropout, rows)
    shift, log2_norm, delta = _statistics(q, do, seeds, inputs, grads, tile, FORM)

    dq = zeros_for(q)
    for start in range(begin, at_least_one(begin, end), FORM.keys):
        k, unmasked, scores, dp = _products(q, do, seeds, inputs, grads, tile, start, FORM)
        p = tl.exp2(tl.fma(scores - shift[:, None], unit * LOG2_E, log2_norm[:, None]))
        dq = add_products(dq, through_cap(p * (dp - delta[:, None]), unmasked, inputs.cap_scale), k)
    scale, has_keys = gradient_scale(inputs.scale, inputs.cap_scale), inputs.first_key < inputs.sizes.kv_len
    _store_gradient(grads.q, rows, tile.valid, dq, scale, has_keys, FORM)


@triton.jit
def backward_statistics(
    kv_id: tl.tensor, rank: tl.tensor, inputs: Inputs, grads: Gradients, FORM: tl.constexpr
) -> None:
    """The dq kernel's first half, for a backward that computes all three gradients together."""
    tile = query_tile(inputs, kv_id, rank, FORM)
    _statistics(None, load_rows(grads.out, tile.rows), load_seeds(inputs.dropout, tile.rows), inputs, grads, tile, FORM)


@triton.jit
def _statistics(
    q: tl.tuple | None,
    do: tl.tensor,
    seeds: tl.tensor,
    inputs: Inputs,
    grads: Gradients,
    tile: tl.tuple,
    FORM: tl.constexpr,
) -> tl.tuple:
    """Stores and returns them. Only a large lse needs q, which is loaded then if it is not given."""
    rows, unit = tile.rows, inputs.scale if FORM.fold_scale else 1.0
    begin, end = tile.outer
    delta = tl.sum(load_rows(grads.saved.out, rows).to(tl.float32) * do.to(tl.float32), 1)
    lse = finite(tl.load(address(grads.saved.lse, rows)))  # some of PyTorch's kernels save -inf for an empty row
    sink = float("-inf")
    if grads.saved.sinks is not None:
        sink = tl.load(address(grads.saved.sinks, (rows.head,))).to(tl.float32)
    shift, log2_norm, sink_weight = lse / unit, tl.zeros_like(lse), tl.exp(sink - lse)

    large = tl.abs(lse) > (16.0 if do.dtype == tl.float32 else 256.0)  # above this, its rounding shows in the dtype
    if tl.max(large.to(tl.int32)) != 0:
        key_max, row_sum, dp_sum = log2_norm - float("inf"), log2_norm, log2_norm
        queries = load_row_pieces(inputs.q, rows) if q is None else q
        for start in range(begin, at_least_one(begin, end), FORM.keys):
            _k, _unmasked, scores, dp = _products(queries, do, seeds, inputs, grads, tile, start, FORM)
            key_max, p, alpha = softmax_step(scores, key_max, unit * LOG2_E)
            row_sum, dp_sum = row_sum * alpha + tl.sum(p, 1), dp_sum * alpha + tl.sum(p * dp, 1)
        row_max, row_sum, alpha = add_sink(key_max * unit, row_sum, sink)
        # If the given lse is higher by more than rounding, it covers other keys too, as in ring attention. Keep it.
        large &= row_max + tl.log(row_sum) >= lse - tl.abs(lse) * 2.0**-20
        shift = tl.where(large, finite(key_max), shift)
        log2_norm = tl.where(large, (key_max * unit - row_max) * LOG2_E - tl.log2(row_sum), 0.0)
        delta = tl.where(large, tl.div_rn(dp_sum * alpha, row_sum), delta)  # cancels dp exactly in a one-hot row
        sink_weight = tl.where(large, tl.exp(sink - row_max) / row_sum, sink_weight)
    stats = (shift, log2_norm, delta, delta)
    for column in tl.static_range(4):  # on RDNA, Triton 3.6 aborts if a tile of four columns takes a product's layout
        tl.store(address(grads.stats, rows) + column, stats[column], tile.valid)
    tl.store(address(grads.by_row, rows), delta if grads.saved.sinks is None else -sink_weight * delta, tile.valid)
    return shift, log2_norm, delta


@triton.jit
def _products(
    q: tl.tuple,
    do: tl.tensor,
    seeds: tl.tensor,
    inputs: Inputs,
    grads: Gradients,
    tile: tl.tuple,
    start: tl.tensor,
    FORM: tl.constexpr,
) -> tl.tuple:
    """Return the keys from `start`, their scores before and after the mask, and the gradients of their weights."""
    at, extent = (tile.rows.batch, tile.kv_head, start), (inputs.first_key, inputs.sizes.kv_len)
    if FORM.chunked:
        keys, valid = block_rows(at, extent, FORM.keys)
        products = chunked_products(inputs.q, tile.rows, tile.valid, inputs.k, keys, valid)
        dp = chunked_products((grads.out,), tile.rows, tile.valid, (inputs.v,), keys, valid)
        k = load_block_pieces(inputs.k, at, extent, FORM.keys)
    else:
        k, v = load_block_pieces(inputs.k, at, extent, FORM.keys), load_block(inputs.v, at, extent, FORM.keys)
        products, dp = inner_products(q, k), matmul(do, v.T)
    if FORM.shares_columns:
        products, dp = shared_by_columns(products, dp, start)
    if inputs.dropout is not None:
        dp = dropped(dp * inputs.dropout.scale, inputs.dropout, seeds, start)
    unmasked = capped(products, inputs.cap_scale, FORM.fast_tanh)
    return k, unmasked, mask_keys(unmasked, inputs, tile, start, FORM), dp


@triton.jit
def _store_gradient(
    pieces: tl.tuple,
    rows: tl.tuple,
    valid: tl.tensor,
    sums: tl.tuple,
    scale: tl.tensor,
    attends: tl.tensor,
    FORM: tl.constexpr,
) -> None:
    """The tokens outside all documents may hold anything, NaN included, and still get zeros."""
    for piece in tl.static_range(len(pieces)):
        gradient = sums[piece] * scale
        store_rows(pieces[piece], rows, valid, tl.where(attends, gradient, 0.0) if FORM.packed else gradient)


@triton.jit
def backward_dkdv(index: tl.tensor, rank: tl.tensor, inputs: Inputs, grads: Gradients, FORM: tl.constexpr) -> None:
    """Tiles are [keys, queries]. A query outside the sequence reads as zero, and so adds nothing."""
    ROWS: tl.constexpr = FORM.rows
    batches, kv_heads, group, q_len, kv_len = inputs.sizes
    splits = grads.splits if FORM.split else 1
    kv_id, split = index // splits, index % splits
    batch, kv_head, first = kv_id // kv_heads, kv_id % kv_heads, inputs.first_key + rank * FORM.keys
    if FORM.packed:  # the last tile stops at the document's end, past which a descriptor could leave its tensor
        first -= (inputs.first_key - kv_len) & (FORM.keys - 1)
    key, qk_scale = first + tl.arange(0, FORM.keys), (inputs.scale if FORM.fold_scale else 1.0) * LOG2_E
    is_key = key >= inputs.first_key if FORM.packed else key < kv_len
    begin, end, inner_begin, inner_end, reads_mask = queries_seeing(inputs, kv_id, first, FORM)
    k = load_block_pieces(inputs.k, (batch, kv_head, first), (inputs.first_key, kv_len), FORM.keys)
    v = load_block(inputs.v, (batch, kv_head, first), (inputs.first_key, kv_len), FORM.keys)

    dk, dv = zeros_for(k), tl.zeros(v.shape, tl.float32)
    steps, extent = tl.cdiv(tl.maximum(end - begin, 0), ROWS) * group, (inputs.first_query, q_len)
    for turn in range(at_least_one(0, tl.cdiv(steps - split, splits))):
        step = turn * splits + split
        head, start = kv_head * group + step % group, begin + step // group * ROWS
        if FORM.split:  # the one step of a split that has none must not reach the next document
            start = tl.where(step < steps, start, -ROWS)
        at, query = (batch, head, start), start + tl.arange(0, ROWS)
        valid = (query >= inputs.first_query) & (query < q_len) if FORM.packed or FORM.split else query < q_len
        if FORM.chunked:
            keys = (batch, kv_head, key)
            products = chunked_products(inputs.k, keys, is_key, inputs.q, (batch, head, query), valid)
            dp = chunked_products((inputs.v,), keys, is_key, (grads.out,), (batch, head, query), valid)
        q, do = load_block_pieces(inputs.q, at, extent, ROWS), load_block(grads.out, at, extent, ROWS)
        stats = address(grads.stats, (batch, head, query))[:, None] + tl.arange(0, 4)
        even, odd = tl.load(stats, valid[:, None], 0.0).reshape(ROWS, 2, 2).split()
        shift, delta = even.split()
        log2_norm, _padding = odd.split()

        if not FORM.chunked:
            products, dp = inner_products(k, q), matmul(v, do.T)
        if FORM.shares_columns:
            products, dp = shared_by_columns(products, dp, start)
        unmasked = capped(products, inputs.cap_scale, FORM.fast_tanh)
        nearest = tl.minimum(query, q_len - 1)
        rows = Rows(batch, head, (tl.maximum(nearest, 0) if FORM.packed or FORM.split else nearest)[None, :])
        scores = add_mask(unmasked, inputs, rows, first, tl.arange(0, FORM.keys)[:, None], reads_mask, FORM)
        if (start < inner_begin) | (start + ROWS > inner_end):
            low, high, _irregular = span_of(inputs, rows)
            high = tl.where(valid[None, :], high, 0)
            scores = tl.where((key[:, None] >= low) & (key[:, None] < high), scores, float("-inf"))
        p = tl.exp2(tl.fma(scores - shift[None, :], qk_scale, log2_norm[None, :]))
        weights = p
        if inputs.dropout is not None:
            kept = is_kept(inputs.dropout, load_seeds(inputs.dropout, rows), key[:, None])
            weights, dp = tl.where(kept, p, 0.0), tl.where(kept, dp * inputs.dropout.scale, 0.0)
        if grads.v is not None:
            dv = matmul(weights.to(do.dtype), do, dv)
        if grads.k is not None:
            dk = add_products(dk, through_cap(p * (dp - delta[None, :]), unmasked, inputs.cap_scale), q)

    written, has_queries = (split * batches + batch, kv_head, key), inputs.first_query < q_len
    if grads.k is not None:
        scale = gradient_scale(inputs.scale, inputs.cap_scale)
        _store_gradient(grads.k, written, is_key, dk, scale, has_queries, FORM)
    if grads.v is not None:
        scale = 1.0 if inputs.dropout is None else inputs.dropout.scale
        _store_gradient((grads.v,), written, is_key, (dv,), scale, has_queries, FORM)


@triton.jit(repr=lambda _: "tilewright_attention_add_splits")
def add_splits(
    sums: tl.tuple, totals: tl.tuple, sizes: tl.tuple, splits: tl.tensor, KEYS: tl.constexpr, PDL: tl.constexpr
) -> None:
    """Adds up, in order, what the splits of the dkdv kernel wrote for v and for each piece of k."""
    wait_for_predecessor(PDL)
    tiles = tl.cdiv(sizes.kv_len, KEYS)
    for tile in range(tl.program_id(0), sizes.batch * sizes.kv_heads * tiles, tl.num_programs(0)):
        batch, head = tile // tiles // sizes.kv_heads, tile // tiles % sizes.kv_heads
        key = tile % tiles * KEYS + tl.arange(0, KEYS)
        nearest = tl.minimum(key, sizes.kv_len - 1)
        for index in tl.static_range(len(sums)):
            total = load_rows(sums[index], (batch, head, nearest)).to(tl.float32)
            for split in range(1, splits):
                total += load_rows(sums[index], (split * sizes.batch + batch, head, nearest))
            store_rows(totals[index], (batch, head, key), key < sizes.kv_len, total)
