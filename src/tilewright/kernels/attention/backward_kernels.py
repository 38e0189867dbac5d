"""The two backward kernels. Each recomputes the weights and owns what it writes, so the sums repeat bit for bit.

The dq kernel stores (shift, log2_norm, delta) for each row. A weight is exp2((score - shift) * qk_scale + log2_norm),
and delta is the dot product of the row's result with its gradient. Ordinarily the shift is the lse and log2_norm is 0.
A large lse has rounded away the log of the sum, so such a row's maximum and sum are computed again and kept apart.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import triton
import triton.language as tl

from tilewright.kernels.attention.access import Rows, View, address, load_block, load_rows, matmul, store_rows
from tilewright.kernels.attention.forward_kernels import LOG2_E, add_sink, at_least_one, finite, softmax_step
from tilewright.kernels.attention.softcap import capped, gradient_scale, through_cap
from tilewright.kernels.attention.visibility import Inputs, add_mask, mask_keys, queries_seeing, query_tile, span_of


class Gradients(NamedTuple):
    out: View
    q: View
    k: View
    v: View
    by_row: View  # each row's share of its sink's gradient or, without sinks, its delta
    stats: View  # [batch, heads, queries, 4], so that one vector load brings a row's three statistics
    saved: Any = None  # the forward's Results, which only the dq kernel reads


@triton.jit
def backward_dq(kv_id: tl.tensor, rank: tl.tensor, inputs: Inputs, grads: Gradients, FORM: tl.constexpr) -> None:
    tile = query_tile(inputs, kv_id, rank, FORM.rows)
    rows, unit = tile.rows, inputs.scale if FORM.fold_scale else 1.0  # the scale that the scores still lack
    begin, end = tile.outer
    q, do = load_rows(inputs.q, rows), load_rows(grads.out, rows)
    delta = tl.sum(load_rows(grads.saved.out, rows).to(tl.float32) * do.to(tl.float32), 1)
    lse = finite(tl.load(address(grads.saved.lse, rows)))  # some of PyTorch's kernels save -inf for an empty row
    sink = float("-inf")
    if grads.saved.sinks is not None:
        sink = tl.load(address(grads.saved.sinks, (rows.head,))).to(tl.float32)
    shift, log2_norm, sink_weight = lse / unit, tl.zeros_like(lse), tl.exp(sink - lse)

    large = tl.abs(lse) > (16.0 if q.dtype == tl.float32 else 256.0)  # above this, its rounding shows in the dtype
    if tl.max(large.to(tl.int32)) != 0:
        key_max, row_sum, dp_sum = log2_norm - float("inf"), log2_norm, log2_norm
        for start in range(begin, at_least_one(begin, end), FORM.keys):
            _k, _unmasked, scores, dp = _products(q, do, inputs, tile, start, FORM)
            key_max, p, alpha = softmax_step(scores, key_max, unit * LOG2_E)
            row_sum, dp_sum = row_sum * alpha + tl.sum(p, 1), dp_sum * alpha + tl.sum(p * dp, 1)
        row_max, row_sum, alpha = add_sink(key_max * unit, row_sum, sink)
        # If the given lse is higher by more than rounding, it covers other keys too, as in ring attention. Keep it.
        large &= row_max + tl.log(row_sum) >= lse - tl.abs(lse) * 2.0**-20
        shift = tl.where(large, finite(key_max), shift)
        log2_norm = tl.where(large, (key_max * unit - row_max) * LOG2_E - tl.log2(row_sum), 0.0)
        delta = tl.where(large, tl.div_rn(dp_sum * alpha, row_sum), delta)  # cancels dp exactly in a one-hot row
        sink_weight = tl.where(large, tl.exp(sink - row_max) / row_sum, sink_weight)
    stats = tl.interleave(tl.join(shift, delta), tl.join(log2_norm, delta))
    tl.store(address(grads.stats, rows)[:, None] + tl.arange(0, 4), stats, tile.valid[:, None])
    tl.store(address(grads.by_row, rows), delta if grads.saved.sinks is None else -sink_weight * delta, tile.valid)

    dq = tl.zeros(q.shape, tl.float32)
    for start in range(begin, at_least_one(begin, end), FORM.keys):
        k, unmasked, scores, dp = _products(q, do, inputs, tile, start, FORM)
        p = tl.exp2(tl.fma(scores - shift[:, None], unit * LOG2_E, log2_norm[:, None]))
        dq = matmul(through_cap(p * (dp - delta[:, None]), unmasked, inputs.cap_scale).to(k.dtype), k, dq)
    store_rows(grads.q, rows, tile.valid, dq * gradient_scale(inputs.scale, inputs.cap_scale))


@triton.jit
def _products(
    q: tl.tensor, do: tl.tensor, inputs: Inputs, tile: tl.tuple, start: tl.tensor, FORM: tl.constexpr
) -> tl.tuple:
    """Return the keys from `start`, their scores before and after the mask, and the gradients of their weights."""
    at, kv_len = (tile.rows.batch, tile.kv_head, start), inputs.sizes.kv_len
    k, v = load_block(inputs.k, at, kv_len, FORM.keys), load_block(inputs.v, at, kv_len, FORM.keys)
    scores, dp = matmul(q, k.T), matmul(do, v.T)
    scores = capped(scores, inputs.cap_scale, FORM.fast_tanh)
    return k, scores, mask_keys(scores, inputs, tile, start, FORM), dp


@triton.jit
def backward_dkdv(kv_id: tl.tensor, rank: tl.tensor, inputs: Inputs, grads: Gradients, FORM: tl.constexpr) -> None:
    """Tiles are [keys, queries]. A query past the end reads as zero, and so adds nothing."""
    ROWS: tl.constexpr = FORM.rows
    _, kv_heads, group, q_len, kv_len = inputs.sizes
    batch, kv_head, first = kv_id // kv_heads, kv_id % kv_heads, rank * FORM.keys
    key, qk_scale = first + tl.arange(0, FORM.keys), (inputs.scale if FORM.fold_scale else 1.0) * LOG2_E
    begin, end, inner_begin, inner_end, reads_mask = queries_seeing(inputs, kv_id, first, FORM.keys)
    k = load_block(inputs.k, (batch, kv_head, first), kv_len, FORM.keys)
    v = load_block(inputs.v, (batch, kv_head, first), kv_len, FORM.keys)

    dk, dv = tl.zeros(k.shape, tl.float32), tl.zeros(v.shape, tl.float32)
    for step in range(at_least_one(0, tl.cdiv(tl.maximum(end - begin, 0), ROWS) * group)):
        head, start = kv_head * group + step % group, begin + step // group * ROWS
        q = load_block(inputs.q, (batch, head, start), q_len, ROWS)
        do = load_block(grads.out, (batch, head, start), q_len, ROWS)
        query = start + tl.arange(0, ROWS)
        stats = address(grads.stats, (batch, head, query))[:, None] + tl.arange(0, 4)
        even, odd = tl.load(stats, (query < q_len)[:, None], 0.0).reshape(ROWS, 2, 2).split()
        shift, delta = even.split()
        log2_norm, _padding = odd.split()

        scores, dp = matmul(k, q.T), matmul(v, do.T)
        rows = Rows(batch, head, tl.minimum(query, q_len - 1)[None, :])
        unmasked = capped(scores, inputs.cap_scale, FORM.fast_tanh)
        scores = add_mask(unmasked, inputs, rows, key[:, None], reads_mask, FORM)
        if (start < inner_begin) | (start + ROWS > inner_end):
            low, high, _irregular = span_of(inputs, rows)
            high = tl.where(query[None, :] < q_len, high, 0)
            scores = tl.where((key[:, None] >= low) & (key[:, None] < high), scores, float("-inf"))
        p = tl.exp2(tl.fma(scores - shift[None, :], qk_scale, log2_norm[None, :]))
        dv = matmul(p.to(do.dtype), do, dv)
        dk = matmul(through_cap(p * (dp - delta[None, :]), unmasked, inputs.cap_scale).to(q.dtype), q, dk)
    store_rows(grads.k, (batch, kv_head, key), key < kv_len, dk * gradient_scale(inputs.scale, inputs.cap_scale))
    store_rows(grads.v, (batch, kv_head, key), key < kv_len, dv)
