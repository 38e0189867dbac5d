"""How taps become a result. The state is a value and an index, of which most operators use only the value.

A step takes the state, a `Tap`, the result's coordinates and the axes. A finish takes the same without the tap, and
returns one value for each output.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import triton
import triton.language as tl

from tilewright.kernels.lang.casts import widen


class Combiner(NamedTuple):
    step: Any
    finish: Any
    start: float = 0
    descending: bool = False  # it takes the taps from the last to the first


class Tap(NamedTuple):
    loaded: Any  # one value from each source, which is zero unless `valid`
    valid: Any
    weight: Any
    positions: Any  # in the source, along each axis


@triton.jit
def initial_state(planes: tl.tensor, START: tl.constexpr) -> tl.tuple:
    return widen(tl.full(planes.shape, START, planes.dtype.element_ty)), tl.full(planes.shape, 0, tl.int32)


@triton.jit
def copy(state: tl.tuple, tap: Tap, coordinates: tl.tuple, axes: tl.tuple) -> tl.tuple:
    return tap.loaded[0], state[1]


@triton.jit
def weighted_sum(state: tl.tuple, tap: Tap, coordinates: tl.tuple, axes: tl.tuple) -> tl.tuple:
    return state[0] + widen(tap.loaded[0]) * tap.weight, state[1]


@triton.jit
def value_only(state: tl.tuple, coordinates: tl.tuple, axes: tl.tuple) -> tl.tuple:
    return (state[0],)


COPY = Combiner(copy, value_only)
WEIGHTED_SUM = Combiner(weighted_sum, value_only)
