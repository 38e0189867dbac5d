"""The general kernel, in which a thread finds its pixel's taps at run time and loops over them.

An operator has two functions of one axis. WINDOW takes a result's coordinate and the axis, and returns whatever all its
taps share. TAP takes that, a tap's number and the axis, and returns a position, whether it is valid, and a weight.
"""

from __future__ import annotations

import triton
import triton.language as tl

from tilewright.kernels.hints import named_after
from tilewright.kernels.lang.dependent_launch import wait_for_predecessor
from tilewright.kernels.lang.indexing import offset_of
from tilewright.kernels.windows.combiners import Tap, initial_state
from tilewright.kernels.windows.tiles import Rows, Strides, locate, planes_of


@triton.jit(repr=named_after("STEP", "tilewright_windows"))
def windows(
    outputs: tl.tuple,
    sources: tl.tuple,
    output_strides: Strides,
    source_strides: Strides,
    rows: Rows,
    axes: tl.tuple,  # the operator's own record for each
    taps: tl.tuple,  # the most along each of three axes. It is 1 for an axis that the operator lacks
    WINDOW: tl.constexpr,
    TAP: tl.constexpr,
    STEP: tl.constexpr,
    FINISH: tl.constexpr,
    START: tl.constexpr,
    DESCENDING: tl.constexpr,
    UNROLL: tl.constexpr,  # for each of the three loops
    LANES: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    INDEX: tl.constexpr,
    LOOP: tl.constexpr,  # there are more tiles than programs
    PDL: tl.constexpr,
) -> None:
    wait_for_predecessor(PDL)
    first = tl.program_id(0)
    for tile in range(first, rows.tiles if LOOP else first + 1, tl.num_programs(0) if LOOP else 1):
        coordinates, channel, batch, mask = locate(tl.cast(tile, INDEX), rows, LANES, ROWS, COLUMNS)
        planes = planes_of(sources, source_strides, channel, batch)
        spans = ()  # type: tl.tuple
        for axis in tl.static_range(len(axes)):
            spans = spans + (WINDOW(coordinates[axis], axes[axis]),)

        state = initial_state(planes[0], START)
        root = ((), tl.full(mask.shape, True, tl.int1), tl.full(mask.shape, 1, state[0].dtype))
        for k in tl.range(taps[2], loop_unroll_factor=UNROLL[2]):
            sheet = _descend(root, k, spans, axes, taps, 2, TAP, DESCENDING)
            for j in tl.range(taps[1], loop_unroll_factor=UNROLL[1]):
                line = _descend(sheet, j, spans, axes, taps, 1, TAP, DESCENDING)
                for i in tl.range(taps[0], loop_unroll_factor=UNROLL[0]):
                    positions, valid, weight = _descend(line, i, spans, axes, taps, 0, TAP, DESCENDING)
                    offset = offset_of(positions, source_strides.axes)
                    loaded = [tl.load(plane + offset, valid, other=0) for plane in planes]
                    state = STEP(state, Tap(loaded, valid, weight, positions), coordinates, axes)

        results = FINISH(state, coordinates, axes)
        targets = planes_of(outputs, output_strides, channel, batch)
        for n in tl.static_range(len(outputs)):
            tl.store(targets[n] + offset_of(coordinates, output_strides.axes), results[n], mask)


@triton.jit
def _descend(
    outer: tl.tuple,
    number: tl.tensor,
    spans: tl.tuple,
    axes: tl.tuple,
    taps: tl.tuple,
    AXIS: tl.constexpr,
    TAP: tl.constexpr,
    DESCENDING: tl.constexpr,
) -> tl.tuple:
    """Adds a choice of tap along one axis to the positions, validity and weight of the slower axes."""
    if len(axes) <= AXIS:
        return outer
    else:
        positions, valid, weight = outer
        position, inside, factor = TAP(spans[AXIS], taps[AXIS] - 1 - number if DESCENDING else number, axes[AXIS])
        return (position,) + positions, valid & inside, weight * factor


@triton.jit
def only_tap(position: tl.tensor, number: tl.tensor, axis: tl.tuple) -> tl.tuple:
    """The TAP function where WINDOW returns the one position to read."""
    return position, tl.full(position.shape, True, tl.int1), 1


@triton.jit
def within_range(span: tl.tuple, number: tl.tensor, axis: tl.tuple) -> tl.tuple:
    """The TAP function where WINDOW returns a range of positions, which all have a weight of 1."""
    first, end = span
    return first + number, first + number < end, 1
