"""Combine functions that reductions and row operators share. Each takes two unpacked states and returns one."""

from __future__ import annotations

from typing import Any

import triton
import triton.language as tl
from triton.language.extra import libdevice

from tilewright.kernels.lang import math as tm


def fold(state: tl.tuple, axis: Any, combine: Any, _semantic: Any = None, _generator: Any = None) -> tl.tuple:
    """`tl.reduce(keep_dims=True)` for a `combine` that is a constexpr parameter, which `tl.reduce` cannot unwrap."""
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
def maximum(a: tl.tensor, b: tl.tensor) -> tl.tuple:
    return (tm.maximum(a, b),)


@triton.jit
def minimum(a: tl.tensor, b: tl.tensor) -> tl.tuple:
    return (tm.minimum(a, b),)


@triton.jit
def welford(
    count_a: tl.tensor, mean_a: tl.tensor, m2_a: tl.tensor, count_b: tl.tensor, mean_b: tl.tensor, m2_b: tl.tensor
) -> tl.tuple:
    """Chan's parallel form of Welford's update. `m2` is the sum of squared deviations from the mean."""
    count = count_a + count_b
    # An empty `a` needs a weight of exactly 1, but `/` is approximate and n / n may miss it. The test of count_b lets
    # the compiler drop this select from the loop that adds single elements.
    weight = tl.where((count_a == 0) & (count_b != 1), 1, count_b / count)
    delta = mean_b - mean_a
    mean = tl.where(count_b == 0, mean_a, mean_a + delta * weight)
    return count, mean, m2_a + m2_b + delta * (weight * count_a) * delta


@triton.jit
def commutative_welford(
    count_a: tl.tensor, mean_a: tl.tensor, m2_a: tl.tensor, count_b: tl.tensor, mean_b: tl.tensor, m2_b: tl.tensor
) -> tl.tuple:
    """`welford` with its two states in a canonical order, so that swapping them gives the same bits."""
    swap = (count_a < count_b) | ((count_a == count_b) & (mean_a > mean_b))
    first = tl.where(swap, count_b, count_a), tl.where(swap, mean_b, mean_a), tl.where(swap, m2_b, m2_a)
    second = tl.where(swap, count_a, count_b), tl.where(swap, mean_a, mean_b), tl.where(swap, m2_a, m2_b)
    return welford(*first, *second)


@triton.jit
def online_softmax(max_a: tl.tensor, sum_a: tl.tensor, max_b: tl.tensor, sum_b: tl.tensor) -> tl.tuple:
    """A state is (max, sum of exp(x - max))."""
    rescale = libdevice.exp(tl.where(max_a == max_b, 0, -tl.abs(max_a - max_b)))  # inf - inf would be NaN
    return tm.maximum(max_a, max_b), tl.where(max_a > max_b, sum_a + sum_b * rescale, sum_a * rescale + sum_b)
