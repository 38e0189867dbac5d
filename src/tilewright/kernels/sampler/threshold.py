"""Searches an unsorted array for its k-th largest value."""

from __future__ import annotations

import triton
import triton.language as tl


@triton.jit
def kth_threshold(
    values: tl.tensor,
    length: tl.tensor,
    k: tl.tensor,
    slack: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """A threshold that keeps the k largest values, those tied with the last, and up to `slack` others.

    It is never below `low`, and no value may be above `high`. Each step moves one of these bounds to a value of the
    array, so a group of ties costs one step.
    """
    goal = k + slack * 0.5
    count_low, count_high = length.to(tl.float32), 0.5  # the values from `low` on, and those beyond `high`
    high = tl.where(length - k <= slack, low, high)
    step = 0
    while low < high:
        # Counts fall about exponentially in the upper tail of logits. Every third step bisects, in case they do not.
        pivot = low + (high - low) * (tl.log2(count_low / goal) / tl.log2(count_low / count_high))
        pivot = tl.where((step % 3 != 2) & (pivot > low) & (pivot <= high), pivot, low + (high - low) * 0.5)
        count, above, below = _split_at(values, length, tl.where(pivot > low, pivot, high), BLOCK)
        if count >= k:
            low, count_low = above, count.to(tl.float32)
            high = tl.where(count - k <= slack, low, high)
        else:
            high, count_high = below, count.to(tl.float32)
        step += 1
    return low


@triton.jit
def _split_at(values: tl.tensor, length: tl.tensor, pivot: tl.tensor, BLOCK: tl.constexpr) -> tl.tuple:
    """The number of values from the pivot on, the lowest of them, and the highest of the others."""
    count = tl.zeros((BLOCK,), tl.int32)
    above, below = tl.full((BLOCK,), float("inf"), tl.float32), tl.full((BLOCK,), float("-inf"), tl.float32)
    for start in range(0, length, BLOCK):
        slot = start + tl.arange(0, BLOCK)
        x = tl.load(values + slot, slot < length, other=float("-inf"))
        count += (x >= pivot).to(tl.int32)
        above = tl.where(x >= pivot, tl.minimum(above, x), above)
        below = tl.where(x >= pivot, below, tl.maximum(below, x))
    return tl.reduce((count, above, below), 0, _merge_splits)


@triton.jit
def _merge_splits(
    count_a: tl.tensor,
    above_a: tl.tensor,
    below_a: tl.tensor,
    count_b: tl.tensor,
    above_b: tl.tensor,
    below_b: tl.tensor,
) -> tl.tuple:
    return count_a + count_b, tl.minimum(above_a, above_b), tl.maximum(below_a, below_b)
