"""The forward kernel, and the one that merges its splits of the keys.

A row's state is (its highest score, the sum of its weights, the weighted sum of values), with weights taken relative
to that score. `results` is (out, the log of each row's sum, sinks), of which the last two may be empty.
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
from tilewright.kernels.attention.visibility import (
    LOG2_E,
    add_mask,
    hide,
    reach_of,
    scores_of,
    sequence_start,
    span_of,
    weights_of,
)
from tilewright.kernels.lang.dependent_launch import wait_for_predecessor


@triton.jit
def forward(
    work: tl.tuple, tensors: tl.tuple, call: tl.tuple, TILE: tl.constexpr, FORM: tl.constexpr, INDEX: tl.constexpr
) -> None:
    """`partials` may stand in for the results: (splits, the steps in each or 0 to share them out, states)."""
    lane, rank = work
    q, k, v, results, partials = tensors
    sizes, sight, scale = call
    ROWS: tl.constexpr = TILE.rows
    KEYS: tl.constexpr = TILE.keys
    rows, keys = sizes[2] * sizes[3], sizes[4]
    if len(partials) > 0:
        lane, split = lane // partials[0], lane % partials[0]
    row, place, outer, view = query_tile(lane, rank, sizes, sight, ROWS, INDEX)
    begin, end = outer
    if FORM.anchored:  # a row then meets the same tiles of keys whatever pads it, and whichever rows are beside it
        begin -= (begin - sequence_start(sight, lane, sizes, INDEX)) & (KEYS - 1)
    if len(partials) > 0:
        even = tl.cdiv(tl.cdiv(tl.maximum(end - begin, 0), KEYS), partials[0])
        share = tl.where(partials[1] > 0, partials[1], even) * KEYS
        begin += split * share
        end = tl.minimum(end, begin + share)

    queries = load_rows(q, place, FORM.depth, INDEX)
    top = tl.full((ROWS,), float("-inf"), tl.float32)
    total = tl.zeros((ROWS,), tl.float32)
    mixed = tl.zeros((ROWS, padded(FORM.value_depth)), tl.float32)
    for start in range(begin, at_least_one(begin, end), KEYS):
        at = (place[0], lane % sizes[1], start)
        scores = scores_of(queries, load_lines(k, at, keys, KEYS, FORM.depth, INDEX), scale, FORM.folded)
        scores = hide_keys(scores, start, view, sight, keys, INDEX)
        previous, top = top, tl.maximum(top, tl.max(scores, 1))
        level = _finite(top)
        weights = weights_of(scores, level[:, None], scale, FORM.folded)
        shrink = tl.exp2((previous - level) * (scale * LOG2_E if FORM.folded else LOG2_E))
        total = tl.fma(total, shrink, tl.sum(weights, 1))
        values = load_lines(v, at, keys, KEYS, FORM.value_depth, INDEX)
        mixed = tl.dot(weights.to(values.dtype), values, mixed * shrink[:, None], input_precision="ieee")

    if FORM.folded:
        top *= scale
    if len(partials) > 0:
        slot = (lane.to(INDEX) * rows + row) * partials[0] + split
        at_top, at_total, at_mixed = _state_at(partials[2], slot, mixed.shape[1])
        tl.store(at_top, top, row < rows)
        tl.store(at_total, total, row < rows)
        tl.store(at_mixed, mixed, (row < rows)[:, None])
    else:
        _finish((top, total, mixed), results, place, row < rows, FORM.value_depth, INDEX)


@triton.jit
def at_least_one(begin: tl.tensor, end: tl.tensor) -> tl.tensor:
    """A step past the end sees nothing. If a loop can be skipped, ptxas may run each matrix instruction alone."""
    end = tl.maximum(end, begin + 1)
    tl.assume(begin < end)
    return end


@triton.jit
def query_tile(
    lane: tl.tensor,
    rank: tl.tensor,
    sizes: tl.tuple,
    sight: tl.tuple,
    ROWS: tl.constexpr,
    INDEX: tl.constexpr,
) -> tl.tuple:
    """The last tile comes first, since under a causal mask it is the longest. Rows past the end repeat the last."""
    group, final = sizes[2], sizes[2] * sizes[3] - 1
    first = (final // ROWS - rank) * ROWS
    row = first + tl.arange(0, ROWS)
    place = place_of(lane, tl.minimum(row, final), sizes)
    span = span_of(sight, place, sizes[4], INDEX)
    ends = (first // group, tl.minimum(first + ROWS - 1, final) // group)
    outer, inner, reads_mask = reach_of(sight, span, ends, sizes[4], INDEX)
    return row, place, outer, (place, span, inner, reads_mask)


@triton.jit
def hide_keys(
    scores: tl.tensor, start: tl.tensor, view: tl.tuple, sight: tl.tuple, keys: tl.tensor, INDEX: tl.constexpr
) -> tl.tensor:
    """For scores of [rows, keys from `start`]."""
    place, span, inner, reads_mask = view
    step = tl.arange(0, scores.shape[1])[None, :]
    cells = (place[0], place[1][:, None], place[2][:, None], start + step)
    scores = add_mask(scores, sight, cells, keys, reads_mask, INDEX)
    if (start < inner[0]) | (start + scores.shape[1] > inner[1]):
        scores = hide(scores, step, span[0][:, None] - start, span[1][:, None] - start)
    return scores


@triton.jit(repr=lambda _: "tilewright_attention_merge")
def merge(
    states: tl.tuple,
    results: tl.tuple,
    sizes: tl.tuple,
    splits: tl.tensor,
    AT_ONCE: tl.constexpr,
    DEPTH: tl.constexpr,
    INDEX: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A program takes one row. An empty split changes no bit of it."""
    wait_for_predecessor(PDL)
    rows = sizes[2] * sizes[3]
    for number in range(tl.program_id(0), sizes[0] * sizes[1] * rows, tl.num_programs(0)):
        top = tl.full((1,), float("-inf"), tl.float32)
        total, mixed = tl.zeros((1,), tl.float32), tl.zeros((1, padded(DEPTH)), tl.float32)
        for start in range(0, splits, AT_ONCE):
            split = start + tl.arange(0, AT_ONCE)
            at_top, at_total, at_mixed = _state_at(states, tl.cast(number, INDEX) * splits + split, padded(DEPTH))
            tops, totals = tl.load(at_top, split < splits, float("-inf")), tl.load(at_total, split < splits, 0.0)
            parts = tl.load(at_mixed, (split < splits)[:, None], 0.0)
            previous, top = top, tl.maximum(top, tl.max(tops))
            shrink, weights = tl.exp(previous - _finite(top)), tl.exp(tops - _finite(top))
            total = total * shrink + tl.sum(totals * weights)
            mixed = mixed * shrink[:, None] + tl.sum(parts * weights[:, None], 0, keep_dims=True)
        row = number % rows + tl.arange(0, 1)
        _finish((top, total, mixed), results, place_of(number // rows, row, sizes), row < rows, DEPTH, INDEX)


@triton.jit
def _state_at(states: tl.tuple, slot: tl.tensor, WIDTH: tl.constexpr) -> tl.tuple:
    """`states` is (pairs of top and total, rows of mixed values)."""
    return states[0] + slot * 2, states[0] + slot * 2 + 1, states[1] + slot[:, None] * WIDTH + tl.arange(0, WIDTH)


@triton.jit
def _finite(top: tl.tensor) -> tl.tensor:
    """A row that has seen nothing must get weights of zero, and -inf less -inf is NaN."""
    return tl.where(top == float("-inf"), 0.0, top)


@triton.jit
def _finish(
    state: tl.tuple, results: tl.tuple, place: tl.tuple, live: tl.tensor, DEPTH: tl.constexpr, INDEX: tl.constexpr
) -> None:
    """A row that saw nothing gives zeros and a log sum of zero, as in PyTorch."""
    top, total, mixed = state
    out, log_sums, sinks = results
    shrink = 1.0
    if len(sinks) > 0:
        sink = tl.load(address(sinks, (place[1],), INDEX)).to(tl.float32)
        previous, top = top, tl.maximum(top, sink)
        shrink = tl.exp(previous - _finite(top))
        total = total * shrink + tl.exp(sink - _finite(top))
    total = tl.where(total == 0, 1.0, total)
    store_rows(out, place, live, mixed * (shrink / total)[:, None], DEPTH, INDEX)
    if len(log_sums) > 0:
        tl.store(address(log_sums, place, INDEX), _finite(top) + tl.log(total), live)
