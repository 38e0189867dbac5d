"""The one reduction kernel.

A tile is [SLOW, FAST, VECTOR], and follows memory along its last two axes. In an INNER reduction those run
over the reduced dimensions and the first over the kept ones; in an outer reduction it is the other way round.
Each lane keeps a state of its own, and lanes meet once, at the end, in a fixed order.
"""

from __future__ import annotations

from typing import Any

import triton
import triton.language as tl

from tilewright.kernels.hints import LAST_USE
from tilewright.kernels.lang.casts import cast, round_to
from tilewright.kernels.lang.dependent_launch import wait_for_predecessor
from tilewright.kernels.lang.indexing import offset_of, unravel
from tilewright.kernels.lang.states import broadcast_each, fold


def _name_in_profiles(specialisation: Any) -> str:
    return f"tilewright_reduce_{specialisation.constants['COMBINE'].__name__.strip('_')}"


@triton.jit(repr=_name_in_profiles)
def reduce(
    outputs: tl.tuple,
    output_strides: tl.tuple,  # over the kept dimensions, and then the splits
    inputs: tl.tuple,
    kept: tl.tuple,  # (sizes, each input's strides)
    reduced: tl.tuple,  # likewise
    schedule: tl.tuple,  # (tiles of kept elements, splits, steps over the reduced ones)
    start: tl.tuple,
    params: tl.tuple,
    LIFT: tl.constexpr,
    STEP: tl.constexpr,
    COMBINE: tl.constexpr,
    FINISH: tl.constexpr,
    DTYPES: tl.constexpr,  # what each input is rounded to
    INNER: tl.constexpr,
    TILE: tl.constexpr,
    RAGGED: tl.constexpr,  # rows start and end anywhere inside a vector
    TAIL: tl.constexpr,  # and so does the tensor
    INDEX: tl.constexpr,
    LOOP: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    wait_for_predecessor(PDL)
    tiles, splits, steps = schedule
    first = tl.program_id(0)
    for program in range(first, tiles * splits if LOOP else first + 1, tl.num_programs(0) if LOOP else 1):
        split, tile = tl.cast(program // tiles, INDEX), tl.cast(program % tiles, INDEX)
        _, row, in_rows = _place(tile, kept[0], not INNER, TILE)
        state = broadcast_each(start, TILE)

        for step in range(split, steps, splits):
            read = _read(tl.cast(step, INDEX), inputs, row, in_rows, kept, reduced, DTYPES, INNER, TILE, RAGGED, TAIL)
            state = _advance(state, read, params, LIFT, STEP)

        state = fold(fold(state, 2, COMBINE), 1, COMBINE) if INNER else fold(state, 0, COMBINE)
        if TAIL:  # noqa: SIM102 (only this test is made at compile time)
            if program == tiles - 1:
                read = _read_tail(inputs[0], row, in_rows, kept, reduced[0][0], DTYPES[0], TILE[2])
                tail = _advance(broadcast_each(start, read[2].shape), read, params, LIFT, STEP)
                state = COMBINE(*state, *fold(tail, 2, COMBINE))
        results = FINISH(state, params)
        for i in tl.static_range(len(outputs)):
            target = outputs[i] + offset_of(row + (split,), output_strides[i])
            tl.store(tl.broadcast_to(target, results[i].shape), cast(results[i], target.dtype.element_ty), in_rows)


@triton.jit
def _advance(state: tl.tuple, read: tl.tuple, params: tl.tuple, LIFT: tl.constexpr, STEP: tl.constexpr) -> tl.tuple:
    """A lane with no element keeps its state. That is only a predicate, where padding its input is an instruction."""
    values, position, valid = read
    lifted = LIFT(values, position, params)
    element, advanced = (), ()  # type: tl.tuple, tl.tuple
    for i in tl.static_range(len(state)):
        element = element + (tl.broadcast_to(lifted[i].to(state[i].dtype), valid.shape),)
    stepped = STEP(*state, *element)
    for i in tl.static_range(len(state)):
        advanced = advanced + (tl.where(valid, stepped[i], state[i]),)
    return advanced


@triton.jit
def _place(tile: tl.tensor, sizes: tl.tuple, FOLLOWS_MEMORY: tl.constexpr, TILE: tl.constexpr) -> tl.tuple:
    """The positions, coordinates and mask of one tile of the kept or of the reduced dimensions."""
    if FOLLOWS_MEMORY:
        vector = tile * TILE[1] + tl.arange(0, TILE[1])[None, :, None]
        lane = tl.arange(0, TILE[2])[None, None, :]
        counts = (sizes[0] // TILE[2],) + sizes[1:]
        place = unravel(vector, counts)
        position, coordinates = vector * TILE[2] + lane, (place[0] * TILE[2] + lane,) + place[1:]
    else:
        position, counts = tile * TILE[0] + tl.arange(0, TILE[0])[:, None, None], sizes
        place = unravel(position, counts)
        coordinates = place
    return position, coordinates, place[len(sizes) - 1] < counts[len(sizes) - 1]


@triton.jit
def _read(
    step: tl.tensor,
    inputs: tl.tuple,
    row: tl.tuple,
    in_rows: tl.tensor,
    kept: tl.tuple,
    reduced: tl.tuple,
    DTYPES: tl.constexpr,
    INNER: tl.constexpr,
    TILE: tl.constexpr,
    RAGGED: tl.constexpr,
    TAIL: tl.constexpr,
) -> tl.tuple:
    """The inputs' values at one step, their positions among the reduced elements, and which of them count."""
    position, column, in_columns = _place(step, reduced[0], INNER, TILE)
    if RAGGED:
        # Whole aligned vectors are read, and the neighbours are dropped. `_read_tail` takes what ends the tensor.
        offset = offset_of(row, kept[1][0])
        skipped = offset % TILE[2]
        first_lane = (step * TILE[1] + tl.arange(0, TILE[1])[None, :, None]) * TILE[2]
        stop = reduced[0][0]
        if TAIL:
            stop = tl.minimum(stop, _end(row, kept, stop) // TILE[2] * TILE[2] - offset)
        readable = in_rows & (first_lane < stop + skipped)
        values = (
            round_to(
                tl.load(inputs[0] + offset // TILE[2] * TILE[2] + position, readable, eviction_policy=LAST_USE),
                DTYPES[0],
            ),
        )  # type: tl.tuple
        position = position - skipped
        UNSIGNED: tl.constexpr = tl.uint32 if position.dtype == tl.int32 else tl.uint64  # one test for both ends
        valid = position.to(UNSIGNED) < stop.to(UNSIGNED)
    else:
        valid = in_rows & in_columns
        values = ()
        for i in tl.static_range(len(inputs)):
            value = inputs[i] + offset_of(row, kept[1][i]) + offset_of(column, reduced[1][i])
            values = values + (
                round_to(tl.load(tl.broadcast(value, valid)[0], valid, eviction_policy=LAST_USE), DTYPES[i]),
            )
    return values, position, tl.broadcast_to(valid, TILE)


@triton.jit
def _read_tail(
    x: tl.tensor,
    row: tl.tuple,
    in_rows: tl.tensor,
    kept: tl.tuple,
    length: tl.tensor,
    DTYPE: tl.constexpr,
    LANES: tl.constexpr,
) -> tl.tuple:
    """As `_read`, for the tensor's last elements, which are less than a vector and all in its last row."""
    end = _end(row, kept, length)
    offset = end // LANES * LANES + tl.arange(0, LANES)[None, None, :]
    position = offset - offset_of(row, kept[1][0])
    valid = in_rows & (offset < end) & (position < length)
    value = round_to(tl.load(x + offset, offset < end), DTYPE)
    return (tl.broadcast_to(value, valid.shape),), tl.broadcast_to(position, valid.shape), valid


@triton.jit
def _end(row: tl.tuple, kept: tl.tuple, length: tl.tensor) -> tl.tensor:
    """One past the furthest element of a ragged tensor."""
    end = length.to(row[0].dtype)
    for dim in tl.static_range(len(row)):
        end += (kept[0][dim] - 1).to(end.dtype) * kept[1][0][dim]
    return end


@triton.jit
def as_read(values: tl.tuple, position: tl.tensor, params: tl.tuple) -> tl.tuple:
    return values


@triton.jit
def as_reduced(state: tl.tuple, params: tl.tuple) -> tl.tuple:
    return state
