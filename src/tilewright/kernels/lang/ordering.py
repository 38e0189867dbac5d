"""Unsigned sort keys that reproduce PyTorch's ordering, and a bitonic sorting network over them."""

from __future__ import annotations

import triton
import triton.language as tl


@triton.jit
def sort_key(x: tl.tensor, mask: tl.tensor, DESCENDING: tl.constexpr) -> tl.tensor:
    """Maps `x` to a key of as many bits, held in a uint32 or uint64. The lowest key sorts first.

    Every NaN counts as the largest value, and the two zeros are equal. Masked-out elements get the highest key.
    A real value can have that key too, so callers must break ties by position.
    """
    BITS: tl.constexpr = x.dtype.primitive_bitwidth
    KEY: tl.constexpr = tl.uint64 if BITS == 64 else tl.uint32
    RAW: tl.constexpr = tl.uint8 if BITS == 8 else tl.uint16 if BITS == 16 else KEY
    sign = tl.full((), 1 << (BITS - 1), KEY)
    highest = tl.full((), (1 << BITS) - 1, KEY)
    key = x.to(RAW, bitcast=True).to(KEY)
    if x.dtype.is_floating():
        infinity = tl.full((), (1 << (BITS - 1)) - (1 << x.dtype.fp_mantissa_width), KEY)
        magnitude = key & (sign - 1)
        before_zero = key < sign if DESCENDING else key >= sign
        key = tl.where(before_zero, sign - magnitude, sign + magnitude)
        key = tl.where(magnitude > infinity, 0 if DESCENDING else highest, key)
    else:
        if x.dtype.is_int_signed():
            key = key ^ sign
        if DESCENDING:
            key = key ^ highest
    return tl.where(mask, key, highest)


@triton.jit
def sorted_positions(keys: tl.tensor, BITS: tl.constexpr, LEVELS: tl.constexpr) -> tl.tensor:
    """The stable argsort of each row of 2**LEVELS keys of BITS bits, by a bitonic network."""
    positions = tl.broadcast_to(tl.arange(0, 1 << LEVELS)[None, :], keys.shape)
    # Breaking ties by position makes the sort stable. Key and position are packed into one word if they fit.
    if BITS + LEVELS <= 64:
        WORD: tl.constexpr = tl.uint32 if BITS + LEVELS <= 32 else tl.uint64
        items = ((keys.to(WORD) << LEVELS) | positions.to(WORD),)  # type: tl.tuple
    else:
        items = (keys, positions)
    for level in tl.static_range(1, LEVELS + 1):
        for step in tl.static_range(level):
            items = _exchange(items, 1 << level, 1 << (level - 1 - step))
    return (items[len(items) - 1] & ((1 << LEVELS) - 1)).to(tl.int32)


@triton.jit
def _exchange(items: tl.tuple, RUN: tl.constexpr, DISTANCE: tl.constexpr) -> tl.tuple:
    """One compare-and-swap stage between elements DISTANCE apart: ascending in even runs, descending in odd ones."""
    column = tl.arange(0, items[0].shape[1])[None, :]
    wants_higher = ((column & RUN) != 0) != ((column & DISTANCE) != 0)
    if len(items) == 1:
        (word,) = items
        other = _partner(word, DISTANCE)
        result = (tl.where((other > word) == wants_higher, other, word),)  # type: tl.tuple
    else:
        key, position = items
        other_key, other_position = _partner(key, DISTANCE), _partner(position, DISTANCE)
        swap = ((other_key > key) | ((other_key == key) & (other_position > position))) == wants_higher
        result = (tl.where(swap, other_key, key), tl.where(swap, other_position, position))
    return result


@triton.jit
def _partner(x: tl.tensor, DISTANCE: tl.constexpr) -> tl.tensor:
    """Returns x[i ^ DISTANCE] as the pair's sum minus x[i], which the compiler simplifies to a move or a shuffle."""
    pairs = tl.reshape(x, (x.shape[0] * x.shape[1] // (2 * DISTANCE), 2, DISTANCE))
    return tl.reshape(tl.sum(pairs, 1, keep_dims=True) - pairs, x.shape)
