"""Which keys a query sees, and its scores for them.

Every row sees an interval of keys, its span. It is the part of the band that lies in the row's sequence and, with a
mask, in the interval that the survey found.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import triton
import triton.language as tl

from tilewright.kernels.attention.access import Rows, View, address, locate_rows
from tilewright.kernels.attention.masks import HAS_LOW_BIAS, IRREGULAR, NOWHERE, add_bias, hide_holes
from tilewright.kernels.attention.problem import Sizes
from tilewright.kernels.hints import ZERO

_SCANNED_ROWS = tl.constexpr(1024)


class Inputs(NamedTuple):
    """Positions count from the start of the tensor. For one of several packed documents, the lengths are its ends."""

    q: tl.tuple  # of Views, one for each piece of the head
    k: tl.tuple
    v: View
    sizes: Sizes
    scale: tl.tensor
    cap_scale: tl.tensor | None  # see softcap.py
    low: tl.tensor  # the band: query i sees keys i + low to i + high
    high: tl.tensor
    mask: View | None = None  # a float mask, or the bits of a bool one
    spans: Any = None  # a View from the survey: each row's first key, one past its last, and its flags
    dropout: Any = None
    first_query: tl.tensor = ZERO
    first_key: tl.tensor = ZERO
    pages: Any = None  # if k and v are a paged cache. Keys then count from the start of their request
    first_entry: tl.tensor = ZERO  # the request's, in the table of pages


class QueryTile(NamedTuple):
    kv_head: tl.tensor
    row: tl.tensor
    valid: tl.tensor
    rows: Rows  # those past the end repeat the last one
    span: tl.tuple  # each row's interval of keys
    outer: tl.tuple  # the interval that any row sees
    inner: tl.tuple  # the interval that all rows see, which needs no masking
    reads_mask: tl.tensor


@triton.jit
def span_of(inputs: Inputs, rows: Rows) -> tl.tuple:
    """Return each row's first key, one past its last, and whether it is irregular."""
    begin = tl.maximum(rows.query + inputs.low, inputs.first_key)
    end = tl.minimum(rows.query + inputs.high + 1, inputs.sizes.kv_len)
    irregular = rows.query * 0
    if inputs.mask is not None:
        at = address(inputs.spans, rows)
        first, stop, flags = tl.maximum(begin, tl.load(at)), tl.minimum(end, tl.load(at + 1)), tl.load(at + 2)
        # If the band holds no key without a bias, those with a low bias share the weight.
        only_low = (flags & HAS_LOW_BIAS != 0) & (first >= stop)
        begin, end = tl.where(only_low, begin, first), tl.where(only_low, end, stop)
        irregular = tl.where(only_low, IRREGULAR, flags & IRREGULAR)
    return begin, end, irregular


@triton.jit
def query_tile(inputs: Inputs, kv_id: tl.tensor, rank: tl.tensor, FORM: tl.constexpr) -> QueryTile:
    """Rank 0 is the last tile, which under a causal mask is the longest."""
    group, last = inputs.sizes.group, inputs.sizes.group * inputs.sizes.q_len - 1
    ROWS: tl.constexpr = FORM.rows
    origin = inputs.first_query * group
    first = origin + ((last - origin) // ROWS - rank) * ROWS
    row = first + tl.arange(0, ROWS)
    rows = locate_rows(kv_id, tl.minimum(row, last), inputs.sizes)
    begin, end, irregular = span_of(inputs, rows)
    if inputs.mask is not None:
        reads_mask, outer = tl.max(irregular), (tl.min(begin), tl.max(end))
        inner = (tl.where(reads_mask != 0, NOWHERE, tl.max(begin)), tl.min(end))
    else:
        top_begin, top_end, reads_mask = span_of(inputs, Rows(0, 0, first // group))
        bottom_begin, bottom_end, _ = span_of(inputs, Rows(0, 0, tl.minimum(first + ROWS - 1, last) // group))
        outer, inner = (top_begin, bottom_end), (bottom_begin, top_end)
    if FORM.paged:
        outer = (outer[0] & -FORM.keys, outer[1])
    elif FORM.anchored:  # a row then meets the same tiles of keys whatever pads it, and whichever rows are beside it
        outer = (outer[0] - ((outer[0] - _sequence_start(inputs, kv_id)) & (FORM.keys - 1)), outer[1])
    elif FORM.packed:
        outer = (_whole_tiles_before(outer[0], outer[1], FORM.keys), outer[1])
    return QueryTile(kv_id % inputs.sizes.kv_heads, row, row <= last, rows, (begin, end), outer, inner, reads_mask)


@triton.jit
def queries_seeing(inputs: Inputs, kv_id: tl.tensor, first_key: tl.tensor, FORM: tl.constexpr) -> tl.tuple:
    """For a tile of keys, return the outer and inner intervals of queries, as in QueryTile, and `reads_mask`."""
    end_key = tl.minimum(first_key + FORM.keys, inputs.sizes.kv_len)
    begin = tl.maximum(first_key - inputs.high, inputs.first_query)
    end = tl.minimum(end_key - inputs.low, inputs.sizes.q_len)
    inner_begin, inner_end, reads_mask = end_key - 1 - inputs.high, first_key + 1 - inputs.low, begin * 0
    if inputs.mask is not None:
        begin, end, inner_begin, inner_end, reads_mask = _scan_spans(inputs, kv_id, (begin, end), (first_key, end_key))
    if FORM.packed:
        begin = _whole_tiles_before(begin, end, FORM.rows)
    return begin, end, inner_begin, inner_end, reads_mask


@triton.jit
def _scan_spans(inputs: Inputs, kv_id: tl.tensor, queries: tl.tuple, keys: tl.tuple) -> tl.tuple:
    """`queries_seeing` under a mask, given the queries that the band allows."""
    _batch, kv_heads, group, q_len, _kv_len = inputs.sizes
    heads = tl.where(inputs.spans.strides[1] == 0, 1, group)  # most masks are the same for every head
    begin = tl.full((_SCANNED_ROWS,), NOWHERE, tl.int32)
    end, inner_begin, inner_end, whole_rows, reads_mask = begin * 0, begin, begin * 0, begin * 0, begin * 0
    for head in range(kv_id % kv_heads * group, kv_id % kv_heads * group + heads):
        for start in range(queries[0], queries[1], _SCANNED_ROWS):
            query = start + tl.arange(0, _SCANNED_ROWS)
            low, high, irregular = span_of(inputs, Rows(kv_id // kv_heads, head, tl.minimum(query, queries[1] - 1)))
            sees = (query < queries[1]) & (low < keys[1]) & (high > keys[0])
            sees_all = sees & (low <= keys[0]) & (high >= keys[1]) & (irregular == 0)
            begin, end = _widened(begin, end, query, sees)
            inner_begin, inner_end = _widened(inner_begin, inner_end, query, sees_all)
            whole_rows += sees_all.to(tl.int32)
            reads_mask |= tl.where(sees, irregular, 0)
    first, stop = tl.min(inner_begin), tl.max(inner_end)
    is_unbroken = tl.sum(whole_rows) == tl.maximum(stop - first, 0) * heads
    stop = tl.where(stop == q_len, NOWHERE, stop)  # a query past the end adds nothing
    return tl.min(begin), tl.max(end), tl.where(is_unbroken, first, NOWHERE), stop, tl.max(reads_mask)


@triton.jit
def _widened(begin: tl.tensor, end: tl.tensor, position: tl.tensor, included: tl.tensor) -> tl.tuple:
    begin = tl.where(included, tl.minimum(begin, position), begin)
    return begin, tl.where(included, tl.maximum(end, position + 1), end)


@triton.jit
def _whole_tiles_before(begin: tl.tensor, end: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    """Move `begin` back so that the last tile stops at `end`, and `load_block` reads nothing of the next document."""
    return end - tl.cdiv(tl.maximum(end - begin, 1), TILE) * TILE


@triton.jit
def _sequence_start(inputs: Inputs, kv_id: tl.tensor) -> tl.tensor:
    """Return where left padding ends: the first key that any regular row of the KV head sees."""
    first, count = inputs.sizes.group * inputs.first_query, inputs.sizes.group * inputs.sizes.q_len
    origin = tl.cast(NOWHERE, tl.int32)
    for start in range(first, first + 1 if inputs.mask is None else count, _SCANNED_ROWS):
        rows = locate_rows(kv_id, tl.minimum(start + tl.arange(0, _SCANNED_ROWS), count - 1), inputs.sizes)
        begin, _end, irregular = span_of(inputs, rows)
        origin = tl.minimum(origin, tl.min(tl.where(irregular != 0, NOWHERE, begin)))
    return origin


@triton.jit
def add_mask(
    scores: tl.tensor,
    inputs: Inputs,
    rows: Rows,
    start: tl.tensor,
    step: tl.tensor,
    reads_mask: tl.tensor,
    FORM: tl.constexpr,
) -> tl.tensor:
    """Scale the scores, unless the scale is folded, and apply the mask. `rows` and the keys' `step` broadcast."""
    scores = scores if FORM.fold_scale else scores * inputs.scale
    if inputs.mask is not None:  # noqa: SIM102 (only this test is made at compile time)
        if reads_mask != 0:
            if FORM.has_bias:
                scores = add_bias(scores, inputs.mask, rows, start + step, inputs.sizes.kv_len)
            else:
                irregular = tl.load(address(inputs.spans, rows) + 2)
                scores = hide_holes(scores, inputs.mask, rows, irregular, start, step, inputs.sizes.kv_len)
    return scores


@triton.jit
def mask_keys(scores: tl.tensor, inputs: Inputs, tile: QueryTile, start: tl.tensor, FORM: tl.constexpr) -> tl.tensor:
    """Apply the mask and the spans to scores of [the tile's rows, keys from `start`]."""
    begin, end = tile.span
    inner_begin, inner_end = tile.inner
    step = tl.arange(0, scores.shape[1])[None, :]
    rows = Rows(tile.rows.batch, tile.rows.head[:, None], tile.rows.query[:, None])
    scores = add_mask(scores, inputs, rows, start, step, tile.reads_mask, FORM)
    if (start < inner_begin) | (start + scores.shape[1] > inner_end):
        scores = tl.where((step >= begin[:, None] - start) & (step < end[:, None] - start), scores, float("-inf"))
    return scores
