"""The row kernel: it reduces each row to statistics, then maps the row's elements with them.

A tile is [ROWS, COLUMNS]. `operands` holds the outputs and then the inputs. For each operand, `strides` has a pair
of column strides and row strides, or is empty for a scalar.

A long row that starts or ends inside a vector is peeled. Its body starts at its first whole vector, and has the same
number of whole vectors in every row. The elements before and after the body form one small tile, the row's edges.
"""

from __future__ import annotations

import triton
import triton.language as tl

from tilewright.kernels.hints import EVICT_FIRST, named_after
from tilewright.kernels.lang.casts import cast, widen
from tilewright.kernels.lang.dependent_launch import wait_for_predecessor
from tilewright.kernels.lang.indexing import offset_of, unravel
from tilewright.kernels.lang.states import broadcast_each

# What one launch does. A row that fits in a tile is RESIDENT in registers, and is read once. A longer row is STREAMED:
# one program reads it twice. If such rows are few, each is split across programs: a SPLIT_REDUCE launch writes partial
# statistics, the reduction kernel combines them, and a SPLIT_MAP launch writes the results.
RESIDENT, STREAMED, SPLIT_REDUCE, SPLIT_MAP = map(tl.constexpr, range(4))


@triton.jit(repr=named_after("MAP"))
def rows(
    operands: tl.tuple,
    strides: tl.tuple,
    sizes: tl.tuple,  # of the row dimensions
    width: tl.tensor,  # the length of a row, or of a peeled row's body
    edge_width: tl.tensor,  # the length of a peeled row's edges: at least one vector, and less than two
    schedule: tl.tuple,
    partials: tl.tuple,  # one buffer for each statistic: [row, split] in SPLIT_REDUCE, and [row] in SPLIT_MAP
    column_sums: tl.tuple,  # [program, column] sums over the rows, of each value that MAP returns after the outputs
    start: tl.tuple,
    params: tl.tuple,
    REDUCE: tl.constexpr,
    COMBINE: tl.constexpr,
    MAP: tl.constexpr,
    OUTPUTS: tl.constexpr,
    PADDING: tl.constexpr,
    PHASE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    PEEL: tl.constexpr,  # the elements in a vector if rows are peeled, and otherwise 0
    INDEX: tl.constexpr,
    LOOP: tl.constexpr,  # a program takes several tiles
    STAGES: tl.constexpr,  # of that loop's software pipeline
    PDL: tl.constexpr,
) -> None:
    wait_for_predecessor(PDL)
    programs, splits = schedule  # `splits` programs share each tile of rows
    first = tl.program_id(0)
    sums = ()  # type: tl.tuple
    for i in tl.static_range(len(column_sums)):
        sums = sums + (tl.zeros((ROWS, COLUMNS), column_sums[i].dtype.element_ty),)

    for program in tl.range(
        first, programs if LOOP else first + 1, tl.num_programs(0) if LOOP else 1, num_stages=STAGES
    ):
        tile, split = tl.cast(program, INDEX), tl.cast(0, INDEX)
        if PHASE >= SPLIT_REDUCE:
            tile, split = tile // splits, tile % splits
        index = unravel(tile, (tl.cdiv(sizes[0], ROWS),) + sizes[1:])
        lanes = tl.arange(0, ROWS)[:, None]
        row = (index[0] * ROWS + lanes,) + index[1:]
        row_mask = row[0] < sizes[0]
        bounds = (row, row_mask, width)
        flat_row = tile * ROWS + lanes
        if PEEL:
            edges, edge_mask = _load_edges(operands, strides, bounds, edge_width, OUTPUTS, PADDING, PEEL)

        if PHASE != STREAMED and PHASE != SPLIT_REDUCE:
            values, mask, columns = _load(operands, strides, bounds, split, OUTPUTS, PADDING, COLUMNS, PEEL, "")
            if PHASE == RESIDENT:
                statistics = REDUCE(values, mask, columns, params)  # type: tl.tuple
            else:
                statistics = ()
                for i in tl.static_range(len(partials)):
                    statistics = statistics + (tl.load(partials[i] + flat_row),)
            results = MAP(values, statistics, params)
            _store(operands, strides, bounds, split, results, OUTPUTS, COLUMNS, PEEL, "")
            if len(column_sums) > 0:
                sums = _add_rows(sums, results[OUTPUTS:], row_mask)
        else:
            steps = tl.cdiv(width, COLUMNS).to(INDEX)
            statistics = broadcast_each(start, (ROWS, 1))
            for step in range(split, steps, splits if PHASE == SPLIT_REDUCE else 1):
                values, mask, columns = _load(operands, strides, bounds, step, OUTPUTS, PADDING, COLUMNS, PEEL, "")
                statistics = COMBINE(*statistics, *REDUCE(values, mask, columns, params))
            if PEEL:  # noqa: SIM102 (only the outer test is made at compile time)
                if split == 0:
                    statistics = COMBINE(*statistics, *REDUCE(edges, edge_mask, edge_width, params))
            if PHASE == SPLIT_REDUCE:
                for i in tl.static_range(len(partials)):
                    tl.store(partials[i] + flat_row * splits + split, statistics[i])
            else:
                for back in range(0, steps):  # backwards, since the end of the row is most likely still cached
                    at = steps - 1 - back
                    values = _load(operands, strides, bounds, at, OUTPUTS, PADDING, COLUMNS, PEEL, EVICT_FIRST)[0]
                    results = MAP(values, statistics, params)
                    _store(operands, strides, bounds, at, results, OUTPUTS, COLUMNS, PEEL, EVICT_FIRST)

        if PEEL and PHASE != SPLIT_REDUCE:  # noqa: SIM102 (only the outer test is made at compile time)
            if split == 0:
                _store_edges(operands, strides, bounds, edge_mask, MAP(edges, statistics, params), OUTPUTS, PEEL)

    column = tl.arange(0, COLUMNS)
    for i in tl.static_range(len(column_sums)):
        tl.store(column_sums[i] + first * width + column, tl.sum(sums[i], 0), column < width)


@triton.jit
def _add_rows(sums: tl.tuple, terms: tl.tuple, row_mask: tl.tensor) -> tl.tuple:
    added = ()  # type: tl.tuple
    for i in tl.static_range(len(sums)):
        added = added + (sums[i] + tl.where(row_mask, terms[i], 0),)
    return added


@triton.jit
def _offsets(
    row: tl.tuple, column: tl.tensor, column_strides: tl.tuple, row_strides: tl.tuple, PEEL: tl.constexpr
) -> tl.tuple:
    """Returns the offset of the row, or of a peeled row's body, and the columns' offsets from there."""
    row_offset = offset_of(row, row_strides)
    # In a peeled launch, a column stride is either a constexpr 1 or it is 0.
    if PEEL and not isinstance(column_strides[0], tl.tensor) and column_strides[0] == 1:
        row_offset = tl.cdiv(row_offset, PEEL) * PEEL
    return row_offset, offset_of((column,), column_strides)


@triton.jit
def _edge_offsets(
    row: tl.tuple, width: tl.tensor, column_strides: tl.tuple, row_strides: tl.tuple, PEEL: tl.constexpr
) -> tl.tensor:
    """The first lanes take the elements before the body, and the others take those after it."""
    row_offset, lane = offset_of(row, row_strides), tl.arange(0, 2 * PEEL)[None, :]
    column = tl.where(lane < (-row_offset & (PEEL - 1)), lane, lane + width.to(row_offset.dtype))
    return row_offset + offset_of((column,), column_strides)


@triton.jit
def _load(
    operands: tl.tuple,
    strides: tl.tuple,
    bounds: tl.tuple,
    step: tl.tensor,
    OUTPUTS: tl.constexpr,
    PADDING: tl.constexpr,
    COLUMNS: tl.constexpr,
    PEEL: tl.constexpr,
    EVICTION: tl.constexpr,
) -> tl.tuple:
    """Returns the inputs' values in one step's columns, the column mask, and the number of columns in the mask."""
    row, row_mask, width = bounds
    column = step * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    values = ()  # type: tl.tuple
    for i in tl.static_range(OUTPUTS, len(operands)):
        value = operands[i]
        if len(strides[i]) > 0:
            row_offset, column_offset = _offsets(row, column, *strides[i], PEEL)
            value, mask = tl.broadcast(value + row_offset + column_offset, row_mask)
            if value.shape[1] > 1:
                mask = mask & (column < width)
            value = widen(tl.load(value, mask, other=PADDING, eviction_policy=EVICTION))
        values = values + (value,)
    return values, column < width, tl.minimum(width - step * COLUMNS, COLUMNS)


@triton.jit
def _store(
    operands: tl.tuple,
    strides: tl.tuple,
    bounds: tl.tuple,
    step: tl.tensor,
    results: tl.tuple,
    OUTPUTS: tl.constexpr,
    COLUMNS: tl.constexpr,
    PEEL: tl.constexpr,
    EVICTION: tl.constexpr,
) -> None:
    row, row_mask, width = bounds
    column = step * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    for i in tl.static_range(OUTPUTS):
        row_offset, column_offset = _offsets(row, column, *strides[i], PEEL)
        out, result = operands[i] + row_offset, cast(results[i], operands[i].dtype.element_ty)
        if result.shape[1] > 1:
            tl.store(out + column_offset, result, row_mask & (column < width), eviction_policy=EVICTION)
        else:  # a statistic, with one value for each row
            tl.store(out, result, row_mask & (step == 0))


@triton.jit
def _load_edges(
    operands: tl.tuple,
    strides: tl.tuple,
    bounds: tl.tuple,
    edge_width: tl.tensor,
    OUTPUTS: tl.constexpr,
    PADDING: tl.constexpr,
    PEEL: tl.constexpr,
) -> tl.tuple:
    """Returns the inputs' values at the edges of a peeled row, and the column mask."""
    row, row_mask, width = bounds
    edge_mask = tl.arange(0, 2 * PEEL)[None, :] < edge_width
    values = ()  # type: tl.tuple
    for i in tl.static_range(OUTPUTS, len(operands)):
        value = operands[i]
        if len(strides[i]) > 0:
            value, mask = tl.broadcast(value + _edge_offsets(row, width, *strides[i], PEEL), row_mask)
            if value.shape[1] > 1:
                mask = mask & edge_mask
            value = widen(tl.load(value, mask, other=PADDING))
        values = values + (value,)
    return values, edge_mask


@triton.jit
def _store_edges(
    operands: tl.tuple,
    strides: tl.tuple,
    bounds: tl.tuple,
    edge_mask: tl.tensor,
    results: tl.tuple,
    OUTPUTS: tl.constexpr,
    PEEL: tl.constexpr,
) -> None:
    row, row_mask, width = bounds
    for i in tl.static_range(OUTPUTS):
        if results[i].shape[1] > 1:  # a statistic is stored with the body
            out = operands[i] + _edge_offsets(row, width, *strides[i], PEEL)
            tl.store(out, cast(results[i], operands[i].dtype.element_ty), row_mask & edge_mask)
