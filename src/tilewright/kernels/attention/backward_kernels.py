"""The two backward kernels. Each recomputes the weights and owns what it writes, so the sums repeat bit for bit.

The first also leaves `statistics` for the second: each row's log sum as `weights_of` takes it, and its pull, which is
the product of its result with that result's gradient.
"""

from __future__ import annotations

import triton
import triton.language as tl

from tilewright.kernels.attention.access import (
    address,
    load_lines,
    load_rows,
    padded,
    place_of,
    store_rows,
)
from tilewright.kernels.attention.forward_kernels import at_least_one, hide_keys, query_tile
from tilewright.kernels.attention.visibility import (
    NOWHERE,
    SCANNED_ROWS,
    add_mask,
    hide,
    scores_of,
    span_of,
    weights_of,
)


@triton.jit
def for_queries(
    work: tl.tuple, tensors: tl.tuple, call: tl.tuple, TILE: tl.constexpr, FORM: tl.constexpr, INDEX: tl.constexpr
) -> None:
    lane, rank = work
    q, k, v, grad, out, log_sums, for_q, statistics = tensors
    sizes, sight, scale = call
    KEYS: tl.constexpr = TILE.keys
    rows, keys = sizes[2] * sizes[3], sizes[4]
    row, place, outer, view = query_tile(lane, rank, sizes, sight, TILE.rows, INDEX)
    queries, grads = load_rows(q, place, FORM.depth, INDEX), load_rows(grad, place, FORM.value_depth, INDEX)
    pull = tl.sum(load_rows(out, place, FORM.value_depth, INDEX).to(tl.float32) * grads.to(tl.float32), 1)
    level = tl.load(address(log_sums, place, INDEX))
    level = tl.where(level == float("-inf"), 0.0, level)  # another kernel's mark of a row that saw nothing
    if FORM.folded:
        level /= scale
    tl.store(address(statistics[0], place, INDEX), level, row < rows)
    tl.store(address(statistics[1], place, INDEX), pull, row < rows)

    total = tl.zeros(queries.shape, tl.float32)
    for start in range(outer[0], at_least_one(*outer), KEYS):
        at = (place[0], lane % sizes[1], start)
        key_tile = load_lines(k, at, keys, KEYS, FORM.depth, INDEX)
        values = load_lines(v, at, keys, KEYS, FORM.value_depth, INDEX)
        scores = scores_of(queries, key_tile, scale, FORM.folded)
        for_weights = tl.dot(grads, tl.trans(values), input_precision="ieee")
        scores = hide_keys(scores, start, view, sight, keys, INDEX)
        for_scores = weights_of(scores, level[:, None], scale, FORM.folded) * (for_weights - pull[:, None])
        total = tl.dot(for_scores.to(key_tile.dtype), key_tile, total, input_precision="ieee")
    store_rows(for_q, place, row < rows, total * scale, FORM.depth, INDEX)


@triton.jit
def for_keys(
    work: tl.tuple, tensors: tl.tuple, call: tl.tuple, TILE: tl.constexpr, FORM: tl.constexpr, INDEX: tl.constexpr
) -> None:
    """Tiles are [keys, queries]. A query past the end reads as zero, and so adds nothing."""
    lane, rank = work
    q, k, v, grad, gradients, statistics = tensors
    sizes, sight, scale = call
    ROWS: tl.constexpr = TILE.rows
    KEYS: tl.constexpr = TILE.keys
    _, key_heads, group, length, keys = sizes
    batch, key_head, first = lane // key_heads, lane % key_heads, rank * KEYS
    key = first + tl.arange(0, KEYS)
    outer, inner, reads_mask = _watchers(sight, lane, (first, tl.minimum(first + KEYS, keys)), sizes, INDEX)
    key_tile = load_lines(k, (batch, key_head, first), keys, KEYS, FORM.depth, INDEX)
    values = load_lines(v, (batch, key_head, first), keys, KEYS, FORM.value_depth, INDEX)

    for_k = tl.zeros((KEYS, padded(FORM.depth)), tl.float32)
    for_v = tl.zeros((KEYS, padded(FORM.value_depth)), tl.float32)
    for step in range(at_least_one(0, tl.cdiv(tl.maximum(outer[1] - outer[0], 0), ROWS) * group)):
        head, start = key_head * group + step % group, outer[0] + step // group * ROWS
        queries = load_lines(q, (batch, head, start), length, ROWS, FORM.depth, INDEX)
        grads = load_lines(grad, (batch, head, start), length, ROWS, FORM.value_depth, INDEX)
        query = start + tl.arange(0, ROWS)
        level = tl.load(address(statistics[0], (batch, head, query), INDEX), query < length, other=0.0)
        pull = tl.load(address(statistics[1], (batch, head, query), INDEX), query < length, other=0.0)

        scores = scores_of(key_tile, queries, scale, FORM.folded)
        for_weights = tl.dot(values, tl.trans(grads), input_precision="ieee")
        place = (batch, head, tl.minimum(query, length - 1)[None, :])
        scores = add_mask(scores, sight, place + (key[:, None],), keys, reads_mask, INDEX)
        if (start < inner[0]) | (start + ROWS > inner[1]):
            span = span_of(sight, place, keys, INDEX)
            scores = hide(scores, key[:, None], span[0], tl.where(query[None, :] < length, span[1], 0))
        weights = weights_of(scores, level[None, :], scale, FORM.folded)
        for_v = tl.dot(weights.to(grads.dtype), grads, for_v, input_precision="ieee")
        for_scores = weights * (for_weights - pull[None, :])
        for_k = tl.dot(for_scores.to(queries.dtype), queries, for_k, input_precision="ieee")
    store_rows(gradients[0], (batch, key_head, key), key < keys, for_k * scale, FORM.depth, INDEX)
    store_rows(gradients[1], (batch, key_head, key), key < keys, for_v, FORM.value_depth, INDEX)


@triton.jit
def _watchers(sight: tl.tuple, lane: tl.tensor, tile: tl.tuple, sizes: tl.tuple, INDEX: tl.constexpr) -> tl.tuple:
    """For an interval of keys: the queries that see any of it, those that see all of it plainly, and whether to read
    the mask.
    """
    begin, end = tl.maximum(tile[0] - sight[1], 0), tl.minimum(tile[1] - sight[0], sizes[3])
    inner, reads_mask = (tile[1] - 1 - sight[1], tile[0] + 1 - sight[0]), begin * 0
    if len(sight) > 2:
        first_row, stop_row = begin * sizes[2], end * sizes[2]
        begin, end, last_partial = tl.cast(NOWHERE, tl.int32), end * 0, end * 0 - 1
        for start in range(first_row, stop_row, SCANNED_ROWS):
            place = place_of(lane, tl.minimum(start + tl.arange(0, SCANNED_ROWS), stop_row - 1), sizes)
            first, stop, irregular = span_of(sight, place, sizes[4], INDEX)
            sees = (first < tile[1]) & (stop > tile[0])
            partial = (first > tile[0]) | (stop < tile[1]) | (irregular != 0)
            begin = tl.minimum(begin, tl.min(tl.where(sees, place[2], NOWHERE)))
            end = tl.maximum(end, tl.max(tl.where(sees, place[2] + 1, 0)))
            last_partial = tl.maximum(last_partial, tl.max(tl.where(partial, place[2], -1)))
            reads_mask = tl.maximum(reads_mask, tl.max(tl.where(sees, irregular, 0)))
        inner = (last_partial + 1, inner[1])
    return (begin, end), inner, reads_mask
