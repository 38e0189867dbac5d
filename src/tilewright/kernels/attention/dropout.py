"""Dropout of the weights. Each query has a random 32-bit seed, and a weight's bits are a hash of that and of its key.

A hash suits any tile, origin and transpose, so the three passes agree. Philox gives four neighbours' numbers at once,
which no two of their layouts share.
"""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from tilewright.kernels.attention.access import View, address

# The golden ratio, and the multipliers of MurmurHash3's finaliser.
KEY_STEP, MULTIPLIER_0, MULTIPLIER_1 = tl.constexpr(0x9E3779B9), tl.constexpr(0x85EBCA6B), tl.constexpr(0xC2B2AE35)
SHIFT = tl.constexpr(15)


class Dropout(NamedTuple):
    seeds: View  # int32 [batch, heads, queries]
    threshold: tl.tensor  # int32: a weight is kept if its bits, read as signed, are at least this
    scale: tl.tensor  # of those that are kept


def threshold_for(p: float) -> int:
    return min(round(p * 2**32), 2**32 - 1) - 2**31


def scale_for(p: float) -> float:
    return 1 / (1 - p) if p < 1 else 0.0


@triton.jit
def is_kept(dropout: Dropout, seed: tl.tensor, key: tl.tensor) -> tl.tensor:
    """`seed` and `key` broadcast to the weights."""
    bits = (seed.to(tl.uint32) ^ (key.to(tl.uint32) * KEY_STEP)) * MULTIPLIER_0
    return ((bits ^ (bits >> SHIFT)) * MULTIPLIER_1).to(tl.int32) >= dropout.threshold


@triton.jit
def load_seeds(dropout: Dropout | None, rows: tl.tuple) -> tl.tensor:
    return 0 if dropout is None else tl.load(address(dropout.seeds, rows))


@triton.jit
def dropped(x: tl.tensor, dropout: Dropout | None, seeds: tl.tensor, start: tl.tensor) -> tl.tensor:
    """Zeroes the dropped elements of a tile [queries, keys from `start`]. The caller applies the scale."""
    if dropout is not None:
        x = tl.where(is_kept(dropout, seeds[:, None], start + tl.arange(0, x.shape[1])[None, :]), x, 0.0)
    return x
