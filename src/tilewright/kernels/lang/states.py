"""Combine steps that reductions and row operators share. Each takes two states and returns one."""

from __future__ import annotations

from typing import Any

import triton
import triton.language as tl
from triton.language.extra import libdevice

from tilewright.kernels.lang import math as tm


def fold(state: tl.tuple, axis: Any, combine: Any, _semantic: Any = None, _generator: Any = None) -> tl.tuple:
    """`tl.reduce` with the axis kept, for a `combine` that came as a constexpr parameter, which it cannot unwrap."""
    function = getattr(combine, "value", combine)
    return tl.reduce(state, axis, function, keep_dims=True, _semantic=_semantic, _generator=_generator)


fold.__triton_builtin__ = True  # type: ignore[attr-defined]


@triton.jit
def broadcast_each(values: tl.tuple, SHAPE: tl.constexpr) -> tl.tuple:
    state = ()  # type: tl.tuple
    for i in tl.static_range(len(values)):
        state = state + (tl.broadcast_to(values[i], SHAPE),)
    return state


@triton.jit
def add(a: tl.tensor, b: tl.tensor) -> tl.tuple:
    return (a + b,)


@triton.jit
def add_pairs(a0: tl.tensor, a1: tl.tensor, b0: tl.tensor, b1: tl.tensor) -> tl.tuple:
    return a0 + b0, a1 + b1


@triton.jit
def largest(a: tl.tensor, b: tl.tensor) -> tl.tuple:
    return (tm.maximum(a, b),)


@triton.jit
def smallest(a: tl.tensor, b: tl.tensor) -> tl.tuple:
    return (tm.minimum(a, b),)


@triton.jit
def moments(
    count_a: tl.tensor,
    mean_a: tl.tensor,
    spread_a: tl.tensor,
    count_b: tl.tensor,
    mean_b: tl.tensor,
    spread_b: tl.tensor,
) -> tl.tuple:
    """A spread is the sum of squares about the mean, which stays exact far from zero (Chan's update)."""
    count = count_a + count_b
    share = count_b / tl.maximum(count, 1)
    gap = mean_b - mean_a
    mean = tl.where(count_b == 0, mean_a, mean_a + gap * share)
    return count, mean, spread_a + spread_b + gap * (share * count_a) * gap


@triton.jit
def symmetric_moments(
    count_a: tl.tensor,
    mean_a: tl.tensor,
    spread_a: tl.tensor,
    count_b: tl.tensor,
    mean_b: tl.tensor,
    spread_b: tl.tensor,
) -> tl.tuple:
    """`moments`, with the same bits whichever state comes first."""
    swap = (count_a < count_b) | ((count_a == count_b) & (mean_a > mean_b))
    return moments(
        tl.where(swap, count_b, count_a),
        tl.where(swap, mean_b, mean_a),
        tl.where(swap, spread_b, spread_a),
        tl.where(swap, count_a, count_b),
        tl.where(swap, mean_a, mean_b),
        tl.where(swap, spread_a, spread_b),
    )


@triton.jit
def exponentials(peak_a: tl.tensor, total_a: tl.tensor, peak_b: tl.tensor, total_b: tl.tensor) -> tl.tuple:
    """A state stands for total * exp(peak)."""
    decay = libdevice.exp(tl.where(peak_a == peak_b, 0, -tl.abs(peak_a - peak_b)))
    return tm.maximum(peak_a, peak_b), tl.where(peak_a > peak_b, total_a + total_b * decay, total_a * decay + total_b)
