"""Unsigned keys that order as PyTorch sorts, and a sorting network over them."""

from __future__ import annotations

import triton
import triton.language as tl


@triton.jit
def sort_key(x: tl.tensor, exists: tl.tensor, DESCENDING: tl.constexpr) -> tl.tensor:
    """The lowest key comes first. It has no more bits than `x`, held in 32 or 64.

    Every NaN is the largest value, and the two zeros tie. What does not exist has the highest key, which a real
    value may share: padding must lose that tie by its position.
    """
    BITS: tl.constexpr = x.dtype.primitive_bitwidth
    KEY: tl.constexpr = tl.uint64 if BITS == 64 else tl.uint32
    RAW: tl.constexpr = tl.uint8 if BITS == 8 else tl.uint16 if BITS == 16 else KEY
    sign = tl.full((), 1 << (BITS - 1), KEY)
    highest = tl.full((), (1 << BITS) - 1, KEY)
    key = x.to(RAW, bitcast=True).to(KEY)
    if x.dtype.is_floating():
        infinity = tl.full((), (1 << (BITS - 1)) - (1 << x.dtype.fp_mantissa_width), KEY)
        size = key & (sign - 1)
        early = key < sign if DESCENDING else key >= sign
        key = tl.where(size > infinity, 0 if DESCENDING else highest, tl.where(early, sign - size, sign + size))
    else:
        if x.dtype.is_int_signed():
            key = key ^ sign
        if DESCENDING:
            key = key ^ highest
    return tl.where(exists, key, highest)


@triton.jit
def sorted_positions(keys: tl.tensor, BITS: tl.constexpr, LEVELS: tl.constexpr) -> tl.tensor:
    """The stable argsort of each row of 2**LEVELS keys of BITS bits, by a bitonic network."""
    positions = tl.broadcast_to(tl.arange(0, 1 << LEVELS)[None, :], keys.shape)
    # With its position each key is distinct. The two share a word if they fit one.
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
    """Orders the items that are DISTANCE apart: upwards in even runs, and downwards in odd ones."""
    place = tl.arange(0, items[0].shape[1])[None, :]
    wants_higher = ((place & RUN) != 0) != ((place & DISTANCE) != 0)
    key = _partner(items[0], DISTANCE)
    if len(items) == 1:
        result = (tl.where((key > items[0]) == wants_higher, key, items[0]),)  # type: tl.tuple
    else:
        position = _partner(items[1], DISTANCE)
        swap = ((key > items[0]) | ((key == items[0]) & (position > items[1]))) == wants_higher
        result = (tl.where(swap, key, items[0]), tl.where(swap, position, items[1]))
    return result


@triton.jit
def _partner(x: tl.tensor, DISTANCE: tl.constexpr) -> tl.tensor:
    """A pair's sum less one of them is the other. The compiler cancels the two, and leaves a move or a shuffle."""
    pairs = tl.reshape(x, (x.shape[0] * x.shape[1] // (2 * DISTANCE), 2, DISTANCE))
    return tl.reshape(tl.sum(pairs, 1, keep_dims=True) - pairs, x.shape)
