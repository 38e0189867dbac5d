"""The one pointwise kernel.

A walk turns a tile's number into coordinates and a mask, and `evaluate` does the rest for every walk.
Dimensions are merged and run from the fastest to the slowest. `operands` holds the outputs and then the
inputs, each with its own tuple of `strides`; a number has none.
"""

from __future__ import annotations

from typing import Any

import triton
import triton.language as tl

from tilewright.kernels.lang.casts import cast, round_to
from tilewright.kernels.lang.dependent_launch import wait_for_predecessor
from tilewright.kernels.lang.indexing import offset_of, unravel


def _name_in_profiles(specialisation: Any) -> str:
    return f"tilewright_{specialisation.constants['FORMULA'].__name__.strip('_')}"


@triton.jit(repr=_name_in_profiles)
def pointwise(
    operands: tl.tuple,
    strides: tl.tuple,
    sizes: tl.tuple,
    tiles: tl.tensor,
    statics: tl.tuple,
    FORMULA: tl.constexpr,
    DTYPES: tl.constexpr,  # each operand's value is rounded to its own, on the way in or out
    OUTPUTS: tl.constexpr,
    WALK: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    INDEX: tl.constexpr,
    LOOP: tl.constexpr,  # there are more tiles than programs
    PDL: tl.constexpr,
) -> None:
    wait_for_predecessor(PDL)
    first = tl.program_id(0)
    for tile in range(first, tiles if LOOP else first + 1, tl.num_programs(0) if LOOP else 1):
        coordinates, mask = WALK(tl.cast(tile, INDEX), sizes, ROWS, COLUMNS)
        evaluate(operands, strides, coordinates, mask, statics, FORMULA, DTYPES, OUTPUTS)
        if len(sizes) == 1 and COLUMNS > 1:  # noqa: SIM102 (this test is static, the next is not)
            if tile == tiles - 1:
                evaluate_rest(operands, strides, sizes[0].to(INDEX), statics, FORMULA, DTYPES, OUTPUTS, COLUMNS)


@triton.jit
def by_vectors(tile: tl.tensor, sizes: tl.tuple, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tuple:
    """Each row is a run of COLUMNS elements of dimension 0. Rows pass from line to line, so no lane idles."""
    vector = tile * ROWS + tl.arange(0, ROWS)[:, None]
    counts = (sizes[0] // COLUMNS,) + sizes[1:]
    place = unravel(vector, counts)
    column = place[0] * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    return (column,) + place[1:], place[len(sizes) - 1] < counts[len(sizes) - 1]


@triton.jit
def by_blocks(tile: tl.tensor, sizes: tl.tuple, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tuple:
    """A block of dimensions 0 and 1, which each operand reads along its own fast one."""
    place = unravel(tile, (tl.cdiv(sizes[0], COLUMNS), tl.cdiv(sizes[1], ROWS)) + sizes[2:])
    column = place[0] * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    row = place[1] * ROWS + tl.arange(0, ROWS)[:, None]
    return (column, row) + place[2:], (column < sizes[0]) & (row < sizes[1])


@triton.jit
def evaluate(
    operands: tl.tuple,
    strides: tl.tuple,
    coordinates: tl.tuple,
    mask: tl.tensor,
    statics: tl.tuple,
    FORMULA: tl.constexpr,
    DTYPES: tl.constexpr,
    OUTPUTS: tl.constexpr,
) -> None:
    values = ()  # type: tl.tuple
    for i in tl.static_range(OUTPUTS, len(operands)):
        value = operands[i]
        if len(strides[i]) > 0:
            value = value + offset_of(coordinates, strides[i])
        if value.dtype.is_ptr():
            value = tl.load(tl.broadcast(value, mask)[0], mask) if value.type.is_block() else tl.load(value)
        values = values + (round_to(value, DTYPES[i]),)

    results = FORMULA(*values, *statics)
    if OUTPUTS == 1:
        results = (results,)
    for i in tl.static_range(OUTPUTS):
        result = cast(cast(results[i], DTYPES[i]), operands[i].dtype.element_ty)
        tl.store(operands[i] + offset_of(coordinates, strides[i]), result, mask)


@triton.jit
def evaluate_rest(
    operands: tl.tuple,
    strides: tl.tuple,
    length: tl.tensor,
    statics: tl.tuple,
    FORMULA: tl.constexpr,
    DTYPES: tl.constexpr,
    OUTPUTS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """The elements past the last whole vector go apart, so that one vectorised binary serves every length."""
    rest = length // COLUMNS * COLUMNS + tl.arange(0, COLUMNS)
    evaluate(operands, strides, (rest,), rest < length, statics, FORMULA, DTYPES, OUTPUTS)
