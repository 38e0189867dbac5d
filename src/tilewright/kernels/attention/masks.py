"""Reads the caller's mask.

A survey finds the interval of keys that each row shows. Causal, window and padding masks say no more than that. Only
a row with holes or real biases is irregular, and makes the other kernels look at its cells. For a bool mask they look
at a copy packed into bits, which takes far fewer registers than a tile of bytes.
"""

from __future__ import annotations

import triton
import triton.language as tl

from tilewright.kernels.attention.access import View, address
from tilewright.kernels.lang.dependent_launch import wait_for_predecessor

NOWHERE = tl.constexpr(2**30)  # past every key and query
HAS_LOW_BIAS, IRREGULAR = tl.constexpr(1), tl.constexpr(2)  # a surveyed row's flags
WORD_BITS = tl.constexpr(32)
# PyTorch and transformers hide a key with float16's lowest value, or a lower one. Beside a key that has no bias, its
# weight is zero.
_LOW_BIAS = tl.constexpr(-65504.0)


@triton.jit(repr=lambda _: "tilewright_attention_survey")
def survey(
    mask: View,
    spans: View,
    bits: View | None,
    shape: tl.tuple,
    hidden_bias: tl.tensor,
    TILE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """`spans` gets each row's first key, one past its last, and its flags. `bits` gets the irregular rows."""
    wait_for_predecessor(PDL)
    ROWS: tl.constexpr = TILE.rows
    batch, heads, q_len, kv_len = shape
    for tile in range(tl.program_id(0), tl.cdiv(batch * heads * q_len, ROWS), tl.num_programs(0)):
        row = tl.minimum(tile * ROWS + tl.arange(0, ROWS), batch * heads * q_len - 1)[:, None]
        rows = (row // q_len // heads, row // q_len % heads, row % q_len)
        begin = tl.full((ROWS, 1), NOWHERE, tl.int32)
        end, unbiased, flags = begin * 0, begin * 0, begin * 0
        for start in range(0, kv_len, TILE.keys):
            step = tl.arange(0, TILE.keys)[None, :]
            cells = address(mask, rows + (start,)) + step.to(mask.index_dtype) * mask.strides[3]
            if bits is None:
                bias = tl.load(cells, step < kv_len - start, other=float("-inf")).to(tl.float32)
                shown, kind = bias == 0, tl.where(bias <= _LOW_BIAS, HAS_LOW_BIAS, IRREGULAR)
                flags = tl.maximum(flags, tl.max(tl.where(shown | (bias <= hidden_bias), 0, kind), 1, keep_dims=True))
            else:
                shown = tl.load(cells, step < kv_len - start, other=0) != 0
            begin = tl.minimum(begin, start + tl.min(tl.where(shown, step, NOWHERE), 1, keep_dims=True))
            end = tl.maximum(end, start + tl.max(tl.where(shown, step, -NOWHERE), 1, keep_dims=True) + 1)
            unbiased += tl.sum(shown.to(tl.int32), 1, keep_dims=True)
        whole, has_holes = flags == IRREGULAR, unbiased < end - begin
        tl.store(address(spans, rows), tl.where(whole, 0, begin))
        tl.store(address(spans, rows) + 1, tl.where(whole, kv_len, end))
        tl.store(address(spans, rows) + 2, tl.where(has_holes, flags | IRREGULAR, flags))
        if bits is not None:  # noqa: SIM102 (only this test is made at compile time)
            if tl.max(has_holes.to(tl.int32)) != 0:
                _pack(mask, bits, rows, has_holes, kv_len, TILE.keys // WORD_BITS)


@triton.jit
def _pack(mask: View, bits: View, rows: tl.tuple, wanted: tl.tensor, kv_len: tl.tensor, WORDS: tl.constexpr) -> None:
    bit = tl.arange(0, WORD_BITS)
    for first in range(0, tl.cdiv(kv_len, WORD_BITS), WORDS):
        word = first + tl.arange(0, WORDS)[None, :]
        key = word[:, :, None] * WORD_BITS + bit
        cells = (rows[0][:, :, None], rows[1][:, :, None], rows[2][:, :, None], key)
        shown = tl.load(address(mask, cells), key < kv_len, other=0) != 0
        tl.store(address(bits, rows) + word, tl.sum(shown.to(tl.int32) << bit, 2), wanted & (word * WORD_BITS < kv_len))


@triton.jit
def add_bias(scores: tl.tensor, mask: View, rows: tl.tuple, key: tl.tensor, kv_len: tl.tensor) -> tl.tensor:
    """`rows` and `key` broadcast to the scores."""
    cells = address(mask, (rows.batch, rows.head, rows.query, key))
    scores += tl.load(cells, (key >= 0) & (key < kv_len), other=float("-inf")).to(tl.float32)
    # An empty product gives the sum the matrix unit's layout. The load's would spread to the whole softmax.
    left, right = tl.zeros((scores.shape[0], 16), tl.float16), tl.zeros((16, scores.shape[1]), tl.float16)
    return tl.dot(left, right, scores)


@triton.jit
def hide_holes(
    scores: tl.tensor,
    bits: View,
    rows: tl.tuple,
    irregular: tl.tensor,
    start: tl.tensor,
    step: tl.tensor,
    kv_len: tl.tensor,
) -> tl.tensor:
    """The keys are `start + step`. All arguments broadcast to the scores. Keys outside the sequence get any answer."""
    words, first, from_start = address(bits, rows), start >> 5, -1 << (start & 31)
    low, shown = _load_word(words, first, irregular, kv_len), tl.zeros(scores.shape, tl.int32)
    for index in tl.static_range((step.numel + 31) // 32):
        high = _load_word(words, first + index + 1, irregular, kv_len)
        shown = tl.where(step >> 5 == index, (low & from_start) | (high & ~from_start), shown)
        low = high
    return tl.where((shown >> ((start + step) & 31)) & 1 != 0, scores, float("-inf"))


@triton.jit
def _load_word(words: tl.tensor, index: tl.tensor, irregular: tl.tensor, kv_len: tl.tensor) -> tl.tensor:
    is_stored = (irregular != 0) & (index >= 0) & (index * WORD_BITS < kv_len)
    return tl.load(words + index, is_stored, other=-1)
