"""The pointwise kernel.

A WALK function maps a tile index to coordinates and a mask, and `evaluate` loads, computes and stores at them.
Dimensions are merged, and ordered from fastest to slowest. `operands` holds the outputs and then the inputs, and
`strides` has one tuple for each operand, which is empty for a scalar.
"""

from __future__ import annotations

import triton
import triton.language as tl

from tilewright.kernels.hints import named_after
from tilewright.kernels.lang.casts import cast, round_to
from tilewright.kernels.lang.dependent_launch import wait_for_predecessor
from tilewright.kernels.lang.indexing import offset_of, unravel


@triton.jit(repr=named_after("FORMULA"))
def pointwise(
    operands: tl.tuple,
    strides: tl.tuple,
    sizes: tl.tuple,
    tiles: tl.tensor,
    statics: tl.tuple,
    FORMULA: tl.constexpr,
    DTYPES: tl.constexpr,  # the dtype that each operand is rounded to, after its load or before its store
    OUTPUTS: tl.constexpr,
    WALK: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    INDEX: tl.constexpr,
    LOOP: tl.constexpr,  # there are more tiles than programs
    PDL: tl.constexpr,
) -> None:
    """Tiles go from last to first. Most kernels go forwards, so the end of an input is the likeliest to be in L2."""
    wait_for_predecessor(PDL)
    first = tl.program_id(0)
    for turn in range(first, tiles if LOOP else first + 1, tl.num_programs(0) if LOOP else 1):
        tile = tiles - 1 - turn
        coordinates, mask = WALK(tl.cast(tile, INDEX), sizes, ROWS, COLUMNS)
        evaluate(operands, strides, coordinates, mask, statics, FORMULA, DTYPES, OUTPUTS)
        if len(sizes) == 1 and COLUMNS > 1:  # noqa: SIM102 (only the outer test is made at compile time)
            if (tile == tiles - 1) & (sizes[0] % COLUMNS != 0):
                evaluate_tail(operands, strides, sizes[0].to(INDEX), statics, FORMULA, DTYPES, OUTPUTS, COLUMNS)


@triton.jit
def by_vectors(tile: tl.tensor, sizes: tl.tuple, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tuple:
    """A tile is ROWS consecutive vectors of COLUMNS elements. It wraps into outer dimensions, so no lane idles."""
    vector = tile * ROWS + tl.arange(0, ROWS)[:, None]
    counts = (sizes[0] // COLUMNS,) + sizes[1:]
    index = unravel(vector, counts)
    column = index[0] * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    return (column,) + index[1:], index[len(sizes) - 1] < counts[len(sizes) - 1]


@triton.jit
def by_blocks(tile: tl.tensor, sizes: tl.tuple, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tuple:
    """A 2-D tile over dimensions 0 and 1, so that transposed and untransposed operands are both coalesced."""
    index = unravel(tile, (tl.cdiv(sizes[0], COLUMNS), tl.cdiv(sizes[1], ROWS)) + sizes[2:])
    column = index[0] * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    row = index[1] * ROWS + tl.arange(0, ROWS)[:, None]
    return (column, row) + index[2:], (column < sizes[0]) & (row < sizes[1])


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
def evaluate_tail(
    operands: tl.tuple,
    strides: tl.tuple,
    length: tl.tensor,
    statics: tl.tuple,
    FORMULA: tl.constexpr,
    DTYPES: tl.constexpr,
    OUTPUTS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Handles the elements after the last whole vector, so that one vectorised binary serves every length."""
    tail = length // COLUMNS * COLUMNS + tl.arange(0, COLUMNS)
    evaluate(operands, strides, (tail,), tail < length, statics, FORMULA, DTYPES, OUTPUTS)
