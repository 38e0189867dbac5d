"""The one row kernel: measure each row, then map its elements with what was measured.

A tile is [ROWS, COLUMNS]. `operands` holds the outputs and then the inputs. Each has a pair of `strides`, over the
columns and over the row dimensions; a number has none.
"""

from __future__ import annotations

from typing import Any

import triton
import triton.language as tl

from tilewright.kernels.hints import LAST_USE
from tilewright.kernels.lang.casts import cast, widen
from tilewright.kernels.lang.dependent_launch import wait_for_predecessor
from tilewright.kernels.lang.indexing import offset_of, unravel
from tilewright.kernels.lang.states import broadcast_each

# What one launch does. A row that fits a tile is RESIDENT, and is read once. A longer one is STREAMED
# twice by one program or, where rows are few, MEASURED in pieces by one launch and MAPPED by a later one.
RESIDENT, STREAMED, MEASURED, MAPPED = map(tl.constexpr, range(4))


def _name_in_profiles(specialisation: Any) -> str:
    return f"tilewright_{specialisation.constants['MAP'].__name__.strip('_')}"


@triton.jit(repr=_name_in_profiles)
def rows(
    operands: tl.tuple,
    strides: tl.tuple,
    sizes: tl.tuple,  # of the row dimensions
    width: tl.tensor,
    schedule: tl.tuple,  # (programs, programs for each tile of rows)
    partials: tl.tuple,  # each statistic, by row and piece when MEASURED and by row when MAPPED
    column_sums: tl.tuple,  # by program and column, of what MAP returns after the outputs
    start: tl.tuple,
    params: tl.tuple,
    MEASURE: tl.constexpr,
    MERGE: tl.constexpr,
    MAP: tl.constexpr,
    OUTPUTS: tl.constexpr,
    PADDING: tl.constexpr,
    PHASE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    INDEX: tl.constexpr,
    LOOP: tl.constexpr,
    STAGES: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    wait_for_predecessor(PDL)
    programs, sharers = schedule
    first = tl.program_id(0)
    totals = ()  # type: tl.tuple
    for i in tl.static_range(len(column_sums)):
        totals = totals + (tl.zeros((ROWS, COLUMNS), column_sums[i].dtype.element_ty),)

    for program in tl.range(
        first, programs if LOOP else first + 1, tl.num_programs(0) if LOOP else 1, num_stages=STAGES
    ):
        tile, share = tl.cast(program, INDEX), tl.cast(0, INDEX)
        if PHASE >= MEASURED:
            tile, share = tile // sharers, tile % sharers
        place = unravel(tile, (tl.cdiv(sizes[0], ROWS),) + sizes[1:])
        lanes = tl.arange(0, ROWS)[:, None]
        row = (place[0] * ROWS + lanes,) + place[1:]
        view = (row, row[0] < sizes[0], width)
        slots = tile * ROWS + lanes

        if PHASE != STREAMED and PHASE != MEASURED:
            values, mask, columns = _read(operands, strides, view, share, OUTPUTS, PADDING, COLUMNS, "")
            if PHASE == RESIDENT:
                statistics = MEASURE(values, mask, columns, params)  # type: tl.tuple
            else:
                statistics = ()
                for i in tl.static_range(len(partials)):
                    statistics = statistics + (tl.load(partials[i] + slots),)
            results = MAP(values, statistics, params)
            _write(operands, strides, view, share, results, OUTPUTS, COLUMNS, "")
            if len(column_sums) > 0:
                totals = _add_rows(totals, results[OUTPUTS:], view[1])
        else:
            steps = tl.cdiv(width, COLUMNS).to(INDEX)
            statistics = broadcast_each(start, (ROWS, 1))
            for step in range(share, steps, sharers if PHASE == MEASURED else 1):
                values, mask, columns = _read(operands, strides, view, step, OUTPUTS, PADDING, COLUMNS, "")
                statistics = MERGE(*statistics, *MEASURE(values, mask, columns, params))
            if PHASE == MEASURED:
                for i in tl.static_range(len(partials)):
                    tl.store(partials[i] + slots * sharers + share, statistics[i])
            else:
                for back in range(0, steps):  # from the end, which the cache is likeliest to hold
                    at = steps - 1 - back
                    values, mask, columns = _read(operands, strides, view, at, OUTPUTS, PADDING, COLUMNS, LAST_USE)
                    results = MAP(values, statistics, params)
                    _write(operands, strides, view, at, results, OUTPUTS, COLUMNS, LAST_USE)

    column = tl.arange(0, COLUMNS)
    for i in tl.static_range(len(column_sums)):
        tl.store(column_sums[i] + first * width + column, tl.sum(totals[i], 0), column < width)


@triton.jit
def _add_rows(totals: tl.tuple, terms: tl.tuple, in_rows: tl.tensor) -> tl.tuple:
    added = ()  # type: tl.tuple
    for i in tl.static_range(len(totals)):
        added = added + (totals[i] + tl.where(in_rows, terms[i], 0),)
    return added


@triton.jit
def _read(
    operands: tl.tuple,
    strides: tl.tuple,
    view: tl.tuple,
    step: tl.tensor,
    OUTPUTS: tl.constexpr,
    PADDING: tl.constexpr,
    COLUMNS: tl.constexpr,
    EVICTION: tl.constexpr,
) -> tl.tuple:
    row, in_rows, width = view
    column = step * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    values = ()  # type: tl.tuple
    for i in tl.static_range(OUTPUTS, len(operands)):
        value = operands[i]
        if len(strides[i]) > 0:
            value = value + offset_of(row, strides[i][1]) + offset_of((column,), strides[i][0])
            value, mask = tl.broadcast(value, in_rows)
            if value.shape[1] > 1:
                mask = mask & (column < width)
            value = widen(tl.load(value, mask, other=PADDING, eviction_policy=EVICTION))
        values = values + (value,)
    return values, column < width, tl.minimum(width - step * COLUMNS, COLUMNS)


@triton.jit
def _write(
    operands: tl.tuple,
    strides: tl.tuple,
    view: tl.tuple,
    step: tl.tensor,
    results: tl.tuple,
    OUTPUTS: tl.constexpr,
    COLUMNS: tl.constexpr,
    EVICTION: tl.constexpr,
) -> None:
    row, in_rows, width = view
    column = step * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    for i in tl.static_range(OUTPUTS):
        target = operands[i] + offset_of(row, strides[i][1])
        if results[i].shape[1] > 1:
            target = target + offset_of((column,), strides[i][0])
            result = cast(results[i], target.dtype.element_ty)
            tl.store(target, result, in_rows & (column < width), eviction_policy=EVICTION)
        else:  # one value for each row
            tl.store(target, cast(results[i], target.dtype.element_ty), in_rows & (step == 0))
