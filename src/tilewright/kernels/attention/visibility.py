"""Which keys a query sees, and its scores for them.

Every row sees an interval of keys. `sight` is (low, high), which lets query i see keys i + low to i + high. With a
mask it goes on with (spans, mask): a survey has narrowed each row to the keys that the mask shows. Causal, window and
padding masks say no more than that, so only a row marked irregular makes a kernel read the mask itself.
"""

from __future__ import annotations

import triton
import triton.language as tl

from tilewright.kernels.attention.access import address, place_of
from tilewright.kernels.lang.dependent_launch import wait_for_predecessor

LOG2_E = tl.constexpr(1.4426950408889634)
NOWHERE = tl.constexpr(2**30)  # past every key and query
# PyTorch and transformers write "hidden" as float16's lowest value, or a lower one. Beside a key with no bias, such a
# key's weight is zero.
_HIDDEN_BIAS = tl.constexpr(-65504.0)
SCANNED_ROWS = tl.constexpr(1024)


@triton.jit
def tilewright_attention_survey(
    mask: tl.tuple,
    spans: tl.tensor,  # [rows, 3]: the first key, one past the last, and whether the row is irregular
    sizes: tl.tuple,  # (rows, heads, queries, keys) of the mask
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    INDEX: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    wait_for_predecessor(PDL)
    rows, heads, queries, keys = sizes
    for tile in range(tl.program_id(0), tl.cdiv(rows, ROWS), tl.num_programs(0)):
        row = tl.minimum(tile * ROWS + tl.arange(0, ROWS), rows - 1)[:, None]
        place = (row // queries // heads, row // queries % heads, row % queries)
        first = tl.full((ROWS, 1), NOWHERE, tl.int32)
        stop, shown, biased = first * 0, first * 0, first * 0
        for start in range(0, keys, KEYS):
            key = start + tl.arange(0, KEYS)[None, :]
            bias = _bias(mask, place + (key,), key < keys, INDEX)
            plain = bias == 0
            first = tl.minimum(first, tl.min(tl.where(plain, key, NOWHERE), 1, keep_dims=True))
            stop = tl.maximum(stop, tl.max(tl.where(plain, key + 1, 0), 1, keep_dims=True))
            shown += tl.sum(plain.to(tl.int32), 1, keep_dims=True)
            if mask[0].dtype.element_ty.is_floating():
                # 2 for a real bias, and 1 for a low one, which counts only in a row that has nothing higher.
                kind = tl.where(plain | (bias == float("-inf")), 0, tl.where(bias <= _HIDDEN_BIAS, 1, 2))
                biased = tl.maximum(biased, tl.max(kind, 1, keep_dims=True))
        whole = biased > tl.minimum(shown, 1)
        irregular = whole | (shown < stop - first)
        at = spans + row.to(INDEX) * 3
        tl.store(at, tl.where(whole, 0, first))
        tl.store(at + 1, tl.where(whole, keys, stop))
        tl.store(at + 2, irregular.to(tl.int32))


@triton.jit
def _bias(mask: tl.tuple, cells: tl.tuple, inside: tl.tensor, INDEX: tl.constexpr) -> tl.tensor:
    pointers = address(mask, cells, INDEX)
    if pointers.dtype.element_ty.is_floating():
        bias = tl.load(pointers, inside, other=float("-inf")).to(tl.float32)
    else:
        bias = tl.where(tl.load(pointers, inside, other=0) != 0, 0.0, float("-inf"))
    return bias


@triton.jit
def span_of(sight: tl.tuple, place: tl.tuple, keys: tl.tensor, INDEX: tl.constexpr) -> tl.tuple:
    """Each row's first key, one past its last, and whether it is irregular."""
    query = place[2]
    first, stop, irregular = tl.maximum(query + sight[0], 0), tl.minimum(query + sight[1] + 1, keys), query * 0
    if len(sight) > 2:
        at = address(sight[2], place, INDEX)
        first, stop, irregular = tl.maximum(first, tl.load(at)), tl.minimum(stop, tl.load(at + 1)), tl.load(at + 2)
    return first, stop, irregular


@triton.jit
def reach_of(sight: tl.tuple, span: tl.tuple, ends: tl.tuple, keys: tl.tensor, INDEX: tl.constexpr) -> tl.tuple:
    """For a tile of rows: the interval that any of them sees, the one that all see plainly, and whether to read the
    mask. `ends` are its first and last queries.
    """
    if len(sight) > 2:
        first, stop, irregular = span
        reads_mask = tl.max(irregular)
        outer = (tl.min(first), tl.max(stop))
        inner = (tl.where(reads_mask != 0, NOWHERE, tl.max(first)), tl.min(stop))
    else:
        top, bottom = span_of(sight, (0, 0, ends[0]), keys, INDEX), span_of(sight, (0, 0, ends[1]), keys, INDEX)
        outer, inner, reads_mask = (top[0], bottom[1]), (bottom[0], top[1]), top[2]
    return outer, inner, reads_mask


@triton.jit
def sequence_start(sight: tl.tuple, lane: tl.tensor, sizes: tl.tuple, INDEX: tl.constexpr) -> tl.tensor:
    """The first key that any regular row of the lane sees: where left padding ends."""
    rows = sizes[2] * sizes[3]
    origin = tl.cast(NOWHERE, tl.int32)
    for start in range(0, rows if len(sight) > 2 else 1, SCANNED_ROWS):
        place = place_of(lane, tl.minimum(start + tl.arange(0, SCANNED_ROWS), rows - 1), sizes)
        first, _stop, irregular = span_of(sight, place, sizes[4], INDEX)
        origin = tl.minimum(origin, tl.min(tl.where(irregular != 0, NOWHERE, first)))
    return origin


@triton.jit
def add_mask(
    scores: tl.tensor, sight: tl.tuple, cells: tl.tuple, keys: tl.tensor, reads_mask: tl.tensor, INDEX: tl.constexpr
) -> tl.tensor:
    """`cells` is (batch, head, query, key), and broadcasts to the scores."""
    if len(sight) > 2:  # noqa: SIM102 (only this test is made at compile time)
        if reads_mask != 0:
            scores += _bias(sight[3], cells, (cells[3] >= 0) & (cells[3] < keys), INDEX)
            # An empty product gives the sum the matrix unit's layout. The load's would spread to the whole softmax.
            nothing = (tl.zeros((scores.shape[0], 16), tl.float16), tl.zeros((16, scores.shape[1]), tl.float16))
            scores = tl.dot(nothing[0], nothing[1], scores)
    return scores


@triton.jit
def hide(scores: tl.tensor, step: tl.tensor, first: tl.tensor, stop: tl.tensor) -> tl.tensor:
    return tl.where((step >= first) & (step < stop), scores, float("-inf"))


@triton.jit
def scores_of(left: tl.tensor, right: tl.tensor, scale: tl.tensor, FOLDED: tl.constexpr) -> tl.tensor:
    """FOLDED scores lack their scale, which `weights_of` applies for nothing."""
    products = tl.dot(left, tl.trans(right), input_precision="ieee")
    return products if FOLDED else products * scale


@triton.jit
def weights_of(scores: tl.tensor, level: tl.tensor, scale: tl.tensor, FOLDED: tl.constexpr) -> tl.tensor:
    """exp(scores - level). The single multiply-add would overflow on the huge scores that a mask can make."""
    rate = scale * LOG2_E
    return tl.exp2(scores * rate - level * rate if FOLDED else (scores - level) * LOG2_E)
