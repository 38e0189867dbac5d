"""The kernel for taps that repeat with a short period, as in small pools and in upsampling by a power of two.

A thread loads a patch of the source once, and computes a block of results from it in registers. Where the fastest axis
is contiguous, it loads and stores along that axis in vectors. `periods.py` makes the tables.
"""

from __future__ import annotations

import triton
import triton.language as tl

from tilewright.kernels.hints import named_after
from tilewright.kernels.lang.dependent_launch import wait_for_predecessor
from tilewright.kernels.lang.indexing import offset_of
from tilewright.kernels.windows.combiners import Tap, initial_state
from tilewright.kernels.windows.tiles import Rows, Strides, locate, planes_of


@triton.jit(repr=named_after("STEP", "tilewright_stencil"))
def stencil(
    outputs: tl.tuple,
    sources: tl.tuple,
    output_strides: Strides,
    source_strides: Strides,
    rows: Rows,
    axes: tl.tuple,
    output_sizes: tl.tuple,
    source_sizes: tl.tuple,
    BLOCK: tl.constexpr,  # its results along each axis
    ADVANCE: tl.constexpr,  # how far the patch moves from one block to the next, along each axis
    LOAD_WIDTHS: tl.constexpr,
    LOAD_SHIFTS: tl.constexpr,  # from the block's position in the source, for each load along each axis
    STORE_WIDTH: tl.constexpr,
    RESULT_SHIFTS: tl.constexpr,  # from the block's first result, for each result along each axis
    TAP_BOUNDS: tl.constexpr,  # where each result's taps start in the next two, and where the last one's end
    TAP_ELEMENTS: tl.constexpr,  # of the patch, in the order that they are loaded
    TAP_WEIGHTS: tl.constexpr,
    CLAMP: tl.constexpr,  # a position outside the source stands for the nearest inside. Otherwise it is not valid
    STEP: tl.constexpr,
    FINISH: tl.constexpr,
    START: tl.constexpr,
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
        block, channel, batch, mask = locate(tl.cast(tile, INDEX), rows, LANES, ROWS, COLUMNS)
        planes = planes_of(sources, source_strides, channel, batch)
        targets = planes_of(outputs, output_strides, channel, batch)

        patch = ()  # type: tl.tuple
        for n in tl.static_range(len(LOAD_WIDTHS)):
            positions = ()  # type: tl.tuple
            for axis in tl.static_range(len(axes)):
                positions = positions + (block[axis] * ADVANCE[axis] + LOAD_SHIFTS[n * len(axes) + axis],)
            patch = patch + _load(planes, source_strides, positions, source_sizes, LOAD_WIDTHS[n], CLAMP)

        start = initial_state(planes[0], START)
        vector = ()  # type: tl.tuple
        for n in tl.static_range(len(TAP_BOUNDS) - 1):
            coordinates = ()  # type: tl.tuple
            for axis in tl.static_range(len(axes)):
                coordinates = coordinates + (block[axis] * BLOCK[axis] + RESULT_SHIFTS[n * len(axes) + axis],)
            state = start
            for t in tl.static_range(tl.constexpr(TAP_BOUNDS[n]), tl.constexpr(TAP_BOUNDS[n + 1])):
                loaded, valid, positions = patch[TAP_ELEMENTS[t]]
                state = STEP(state, Tap(loaded, valid, TAP_WEIGHTS[t], positions), coordinates, axes)
            if n % STORE_WIDTH == 0:
                vector, corner = (), coordinates
            vector = vector + (FINISH(state, coordinates, axes),)
            if len(vector) == STORE_WIDTH:
                _store(targets, output_strides, corner, output_sizes, vector, mask)


@triton.jit
def _load(
    planes: tl.tuple, strides: Strides, positions: tl.tuple, sizes: tl.tuple, WIDTH: tl.constexpr, CLAMP: tl.constexpr
) -> tl.tuple:
    """Returns the values, validity and positions of each element of a vector, which is wholly inside or outside."""
    if CLAMP:
        clamped = (positions[0],) if WIDTH > 1 else ()  # a vector is inside, and clamping would hide its alignment
        for axis in tl.static_range(len(clamped), len(sizes)):
            clamped = clamped + (tl.minimum(tl.maximum(positions[axis], 0), sizes[axis] - 1),)
        positions = clamped
        valid = tl.full(positions[0].shape, True, tl.int1)
    else:
        valid = _inside(positions, sizes)
    offset = offset_of(positions, strides.axes)
    if WIDTH == 1:
        return (([tl.load(plane + offset, valid, other=0) for plane in planes], valid, positions),)
    else:
        vectors = [_split(tl.load(plane + offset + tl.arange(0, WIDTH), valid, other=0)) for plane in planes]
        elements = ()  # type: tl.tuple
        for i in tl.static_range(WIDTH):
            elements = elements + (([vector[i] for vector in vectors], valid, (positions[0] + i,) + positions[1:]),)
        return elements


@triton.jit
def _store(
    targets: tl.tuple, strides: Strides, corner: tl.tuple, sizes: tl.tuple, results: tl.tuple, mask: tl.tensor
) -> None:
    """Stores the results of adjacent pixels as one vector in each output."""
    mask = mask & _inside(corner, sizes)
    for n in tl.static_range(len(targets)):
        pointers = targets[n] + offset_of(corner, strides.axes)
        if len(results) == 1:
            tl.store(pointers, results[0][n], mask)
        else:
            tl.store(pointers + tl.arange(0, len(results)), _join([result[n] for result in results]), mask)


@triton.jit
def _inside(positions: tl.tuple, sizes: tl.tuple) -> tl.tensor:
    UNSIGNED: tl.constexpr = tl.uint32 if positions[0].dtype == tl.int32 else tl.uint64  # which tests both bounds
    inside = positions[0].to(UNSIGNED) < sizes[0].to(UNSIGNED)
    for axis in tl.static_range(1, len(sizes)):
        inside = inside & (positions[axis].to(UNSIGNED) < sizes[axis].to(UNSIGNED))
    return inside


@triton.jit
def _split(vector: tl.tensor) -> tl.tuple:
    """Returns each column, of which there are at most 16. They stay in their registers."""
    parts = (vector,)  # type: tl.tuple
    for _ in tl.static_range(4):
        if parts[0].shape[1] > 1:
            pairs = [tl.split(part.reshape(part.shape[0], part.shape[1] // 2, 2)) for part in parts]
            parts = [pair[0] for pair in pairs] + [pair[1] for pair in pairs]
    return parts


@triton.jit
def _join(elements: tl.tuple) -> tl.tensor:
    """The inverse of `_split`."""
    parts = elements
    for _ in tl.static_range(4):
        if len(parts) > 1:
            joined = ()  # type: tl.tuple
            for i in tl.static_range(len(parts) // 2):
                joined = joined + (tl.join(parts[i], parts[i + len(parts) // 2]),)
            parts = joined
    return parts[0].reshape(elements[0].shape[0], len(elements))
