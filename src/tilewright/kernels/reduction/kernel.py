"""The reduction kernel.

A tile is [SLOW, FAST, VECTOR], and its last two axes follow memory. In an INNER reduction those two cover the reduced
dimensions and the first covers the kept ones. In an outer reduction it is the other way round. Each lane accumulates
its own state, and the lanes are combined once, at the end, in a fixed order.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import triton
import triton.language as tl

from tilewright.kernels.hints import EVICT_FIRST, named_after
from tilewright.kernels.lang.casts import cast, round_to
from tilewright.kernels.lang.dependent_launch import wait_for_predecessor
from tilewright.kernels.lang.indexing import offset_of, unravel
from tilewright.kernels.lang.states import broadcast_each, fold


class Axes(NamedTuple):
    """The kept or the reduced dimensions, merged and fastest first."""

    sizes: tuple[Any, ...]
    strides: Sequence[Any]  # one tuple for each tensor


@triton.jit(repr=named_after("COMBINE", "tilewright_reduce"))
def reduce(
    outputs: tl.tuple,
    output_strides: tl.tuple,  # over the kept dimensions, and then over the splits
    inputs: tl.tuple,
    kept: Axes,
    reduced: Axes,
    schedule: tl.tuple,
    start: tl.tuple,
    params: tl.tuple,
    TRANSFORM: tl.constexpr,
    STEP: tl.constexpr,
    COMBINE: tl.constexpr,
    FINISH: tl.constexpr,
    DTYPES: tl.constexpr,  # the dtype that each input is rounded to
    INNER: tl.constexpr,
    TILE: tl.constexpr,
    UNALIGNED: tl.constexpr,  # there is one input, whose contiguous rows may start and end inside a vector
    TAIL: tl.constexpr,  # that input itself ends inside a vector
    INDEX: tl.constexpr,
    LOOP: tl.constexpr,  # there are more tiles and splits than programs
    PDL: tl.constexpr,
) -> None:
    wait_for_predecessor(PDL)
    tiles, splits, steps = schedule  # tiles cover the kept dimensions, and steps the reduced ones
    first = tl.program_id(0)
    for program in range(first, tiles * splits if LOOP else first + 1, tl.num_programs(0) if LOOP else 1):
        split, tile = tl.cast(program // tiles, INDEX), tl.cast(program % tiles, INDEX)
        _, row, row_mask = _locate(tile, kept.sizes, not INNER, TILE)
        state = broadcast_each(start, TILE)

        for step in range(split, steps, splits):
            position, column, column_mask = _locate(tl.cast(step, INDEX), reduced.sizes, INNER, TILE)
            if UNALIGNED:
                values, position, mask = _load_unaligned(
                    inputs[0], tl.cast(step, INDEX), position, row, row_mask, kept, reduced, DTYPES[0], TILE, TAIL
                )
            else:
                mask = row_mask & column_mask
                values = _load(inputs, row, column, mask, kept, reduced, DTYPES)
            state = _accumulate(state, values, position, tl.broadcast_to(mask, TILE), params, TRANSFORM, STEP)

        state = fold(fold(state, 2, COMBINE), 1, COMBINE) if INNER else fold(state, 0, COMBINE)
        if TAIL:  # noqa: SIM102 (only the outer test is made at compile time)
            if program == tiles - 1:
                tail, at, tail_mask = _load_tail(inputs[0], row, row_mask, kept, reduced.sizes[0], DTYPES[0], TILE[2])
                tail = _accumulate(broadcast_each(start, at.shape), tail, at, tail_mask, params, TRANSFORM, STEP)
                state = COMBINE(*state, *fold(tail, 2, COMBINE))
        results = FINISH(state, params)
        for i in tl.static_range(len(outputs)):
            out = outputs[i] + offset_of(row + (split,), output_strides[i])
            tl.store(tl.broadcast_to(out, results[i].shape), cast(results[i], out.dtype.element_ty), row_mask)


@triton.jit
def _accumulate(
    state: tl.tuple,
    values: tl.tuple,
    position: tl.tensor,
    mask: tl.tensor,
    params: tl.tuple,
    TRANSFORM: tl.constexpr,
    STEP: tl.constexpr,
) -> tl.tuple:
    """A masked lane keeps its state. That compiles to a predicate, whereas padding the input costs an instruction."""
    transformed = TRANSFORM(values, position, params)
    element, updated = (), ()  # type: tl.tuple, tl.tuple
    for i in tl.static_range(len(state)):
        element = element + (tl.broadcast_to(transformed[i].to(state[i].dtype), mask.shape),)
    stepped = STEP(*state, *element)
    for i in tl.static_range(len(state)):
        updated = updated + (tl.where(mask, stepped[i], state[i]),)
    return updated


@triton.jit
def _locate(tile: tl.tensor, sizes: tl.tuple, FOLLOWS_MEMORY: tl.constexpr, TILE: tl.constexpr) -> tl.tuple:
    """Returns the linear positions, coordinates and mask of one tile of the kept or of the reduced dimensions."""
    if FOLLOWS_MEMORY:
        VECTOR: tl.constexpr = TILE[2]
        vector = tile * TILE[1] + tl.arange(0, TILE[1])[None, :, None]
        lane = tl.arange(0, VECTOR)[None, None, :]
        counts = (sizes[0] // VECTOR,) + sizes[1:]
        index = unravel(vector, counts)
        position, coordinates = vector * VECTOR + lane, (index[0] * VECTOR + lane,) + index[1:]
    else:
        position, counts = tile * TILE[0] + tl.arange(0, TILE[0])[:, None, None], sizes
        index = unravel(position, counts)
        coordinates = index
    return position, coordinates, index[len(sizes) - 1] < counts[len(sizes) - 1]


@triton.jit
def _load(
    inputs: tl.tuple, row: tl.tuple, column: tl.tuple, mask: tl.tensor, kept: Axes, reduced: Axes, DTYPES: tl.constexpr
) -> tl.tuple:
    values = ()  # type: tl.tuple
    for i in tl.static_range(len(inputs)):
        pointers = inputs[i] + offset_of(row, kept.strides[i]) + offset_of(column, reduced.strides[i])
        value = tl.load(tl.broadcast(pointers, mask)[0], mask, eviction_policy=EVICT_FIRST)
        values = values + (round_to(value, DTYPES[i]),)
    return values


@triton.jit
def _load_unaligned(
    x: tl.tensor,
    step: tl.tensor,
    position: tl.tensor,
    row: tl.tuple,
    row_mask: tl.tensor,
    kept: Axes,
    reduced: Axes,
    DTYPE: tl.constexpr,
    TILE: tl.constexpr,
    TAIL: tl.constexpr,
) -> tl.tuple:
    """Loads the aligned vectors that overlap each row, and masks out the elements that are not in the row."""
    VECTOR: tl.constexpr = TILE[2]
    offset = offset_of(row, kept.strides[0])
    misalignment = offset % VECTOR
    first_lane = (step * TILE[1] + tl.arange(0, TILE[1])[None, :, None]) * VECTOR
    stop = reduced.sizes[0]
    if TAIL:  # a whole vector there would read past the tensor's end, so `_load_tail` takes those elements
        stop = tl.minimum(stop, _end_offset(row, kept, stop) // VECTOR * VECTOR - offset)
    readable = row_mask & (first_lane < stop + misalignment)
    value = round_to(tl.load(x + offset // VECTOR * VECTOR + position, readable, eviction_policy=EVICT_FIRST), DTYPE)
    position = position - misalignment
    UNSIGNED: tl.constexpr = tl.uint32 if position.dtype == tl.int32 else tl.uint64  # one comparison checks both ends
    return (value,), position, position.to(UNSIGNED) < stop.to(UNSIGNED)


@triton.jit
def _load_tail(
    x: tl.tensor,
    row: tl.tuple,
    row_mask: tl.tensor,
    kept: Axes,
    length: tl.tensor,
    DTYPE: tl.constexpr,
    VECTOR: tl.constexpr,
) -> tl.tuple:
    """Loads the elements after the tensor's last whole vector. They all belong to its last row."""
    end = _end_offset(row, kept, length)
    offset = end // VECTOR * VECTOR + tl.arange(0, VECTOR)[None, None, :]
    position = offset - offset_of(row, kept.strides[0])
    mask = row_mask & (offset < end) & (position < length)
    value = round_to(tl.load(x + offset, offset < end), DTYPE)
    return (tl.broadcast_to(value, mask.shape),), tl.broadcast_to(position, mask.shape), mask


@triton.jit
def _end_offset(row: tl.tuple, kept: Axes, length: tl.tensor) -> tl.tensor:
    """Returns the offset just past the last element of an UNALIGNED input."""
    end = length.to(row[0].dtype)
    for dim in tl.static_range(len(row)):
        end += (kept.sizes[dim] - 1).to(end.dtype) * kept.strides[0][dim]
    return end


@triton.jit
def no_transform(values: tl.tuple, position: tl.tensor, params: tl.tuple) -> tl.tuple:
    return values


@triton.jit
def no_finish(state: tl.tuple, params: tl.tuple) -> tl.tuple:
    return state
