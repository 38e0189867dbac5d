"""The one GEMM kernel, and the kernel that adds up its partial products when K is split.

`x` is [batch, M, K]. Each of `weights` is [batch, N, K] and gets an accumulator: there are two where a gate's
halves lie apart, or where a tile has a narrower one at its side. matrices.py says how these are passed, and
epilogue.py how the results are.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import triton
import triton.language as tl

from tilewright.lang.indexing import unravel
from tilewright.templates.gemm.epilogue import finish
from tilewright.templates.gemm.matrices import aim, load, oriented

_SPLITS_IN_FLIGHT = tl.constexpr(8)


@dataclass(frozen=True)
class Tiling:
    """What a binary knows of its config and its arithmetic."""

    rows: int
    widths: tuple[int, ...]  # of each accumulator
    columns: int  # from one tile to the next
    depth: int
    stages: int
    loop: bool  # a program takes several tiles
    persistent: bool  # and loads for the next one during this one's epilogue
    swapped: bool  # the weights are the left operand, so that few rows still fill a wide matrix instruction
    subtiles: int
    xcds: int
    w_cache_modifier: str
    interleaved: bool  # even columns are a gate for the odd ones
    precision: str
    promote_every: int | None  # fp8 terms that the matrix unit may add at its own, lower precision


def _name_in_profiles(specialisation: Any) -> str:
    tiling = specialisation.constants["TILING"]
    return f"tilewright_gemm_{tiling.rows}x{tiling.columns}x{tiling.depth}{'_tma' * tiling.persistent}"


@triton.jit(repr=_name_in_profiles)
def gemm(
    x: tl.tuple,
    weights: tl.tuple,
    results: tl.tuple,
    side_results: tl.tuple,  # the same, in blocks as wide as a second accumulator that lies beside the first
    schedule: tl.tuple,  # (tiles, steps along K in each split)
    # A level that has only one member is empty, which spares a small product its divisions.
    layers: tl.tuple,  # (tiles in one split of one matrix,)
    splits: tl.tuple,  # (splits,)
    order: tl.tuple,  # (tiles along M, tiles along N, group_m)
    EPILOGUE: tl.constexpr,
    ACTIVATION: tl.constexpr,
    TILING: tl.constexpr,
    ACCUMULATOR: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    tiles, steps = schedule
    tl.assume(steps > 0)  # or the flattened loop is compiled twice
    first = tl.program_id(0)
    for tile in tl.range(
        first, tiles if TILING.loop else first + 1, tl.num_programs(0) if TILING.loop else 1, flatten=TILING.persistent
    ):
        column, layer = _divide(_across_xcds(tl.cast(tile, tl.int32), tiles, TILING.xcds), layers)
        split, batch = _divide(layer, splits) if len(splits) > 0 else (0, layer)
        row = tl.cast(0, tl.int32)
        if len(order) > 0:
            row, column = _in_groups(column, *order)
        row, column = row * TILING.rows, column * TILING.columns

        cursors = (aim(x, batch, row, TILING.rows, INDEX),)  # type: tl.tuple
        for i in tl.static_range(len(weights)):
            beside = TILING.widths[0] * (i if len(side_results) > 0 else 0)
            cursors = cursors + (aim(weights[i], batch, column + beside, TILING.widths[i], INDEX),)
        if TILING.rows == 1:
            products = _accumulate_one_row(x, weights, cursors, split * steps, steps, TILING, ACCUMULATOR)
        else:
            products = _accumulate(x, weights, cursors, split * steps, steps, TILING, ACCUMULATOR)
        if TILING.interleaved:
            products = tl.split(products[0].reshape(TILING.rows, TILING.columns // 2, 2))
            column = column // 2
        if len(side_results) > 0:
            finish(products[1:], side_results, layer, row, column + TILING.widths[0], EPILOGUE, ACTIVATION, 1, INDEX)
            products = products[:1]
        finish(products, results, layer, row, column, EPILOGUE, ACTIVATION, TILING.subtiles, INDEX)


@triton.jit
def _divide(number: tl.tensor, size: tl.tuple) -> tl.tuple:
    """The remainder and the quotient."""
    return unravel(number, size + size) if len(size) > 0 else (number, tl.cast(0, tl.int32))


@triton.jit
def _across_xcds(tile: tl.tensor, tiles: tl.tensor, XCDS: tl.constexpr) -> tl.tensor:
    """AMD deals programs to its chiplets in turn. This gives each chiplet, and so each L2, a run of tiles."""
    if XCDS > 1:
        xcd = tile % XCDS
        tile = xcd * (tiles // XCDS) + tl.minimum(xcd, tiles % XCDS) + tile // XCDS
    return tile


@triton.jit
def _in_groups(place: tl.tensor, row_tiles: tl.tensor, column_tiles: tl.tensor, group_m: tl.tensor) -> tl.tuple:
    """Walks down `group_m` rows of tiles before it moves right, so that concurrent tiles share operands in L2."""
    within, group = unravel(place, (group_m * column_tiles, row_tiles))
    row, column = unravel(within, (tl.minimum(row_tiles - group * group_m, group_m), column_tiles))
    return group * group_m + row, column


@triton.jit
def _accumulate(
    x: tl.tuple,
    weights: tl.tuple,
    cursors: tl.tuple,
    first_step: tl.tensor,
    steps: tl.tensor,
    TILING: tl.constexpr,
    ACCUMULATOR: tl.constexpr,
) -> tl.tuple:
    SWAPPED: tl.constexpr = TILING.swapped
    W_CACHE: tl.constexpr = TILING.w_cache_modifier
    totals = ()  # type: tl.tuple
    for i in tl.static_range(len(weights)):
        shaped = tl.full(
            (TILING.widths[i], TILING.rows) if SWAPPED else (TILING.rows, TILING.widths[i]), 0, ACCUMULATOR
        )
        totals = totals + (shaped,)

    for step in range(steps):
        k = (first_step + step) * TILING.depth
        # Loads that come before the first use of any share one barrier.
        blocks = (load(x, cursors[0], k, TILING.depth, SWAPPED, ""),)  # type: tl.tuple
        for i in tl.static_range(len(weights)):
            blocks = blocks + (load(weights[i], cursors[1 + i], k, TILING.depth, not SWAPPED, W_CACHE),)
        a = oriented(x, blocks[0], SWAPPED)
        added = ()  # type: tl.tuple
        for i in tl.static_range(len(weights)):
            b = oriented(weights[i], blocks[1 + i], not SWAPPED)
            added = added + (_dot(b, a, totals[i], TILING) if SWAPPED else _dot(a, b, totals[i], TILING),)
        totals = added

    products = ()  # type: tl.tuple
    for i in tl.static_range(len(weights)):
        products = products + (tl.trans(totals[i]) if SWAPPED else totals[i],)
    return products


@triton.jit
def _accumulate_one_row(
    x: tl.tuple,
    weights: tl.tuple,
    cursors: tl.tuple,
    first_step: tl.tensor,
    steps: tl.tensor,
    TILING: tl.constexpr,
    ACCUMULATOR: tl.constexpr,
) -> tl.tuple:
    """Straight from memory to registers, with no matrix instruction and no pipeline to fill."""
    W_CACHE: tl.constexpr = TILING.w_cache_modifier
    totals = ()  # type: tl.tuple
    for _ in tl.static_range(len(weights)):
        totals = totals + (tl.full((TILING.columns, TILING.depth), 0, ACCUMULATOR),)

    for step in tl.range(steps, num_stages=TILING.stages):
        k = (first_step + step) * TILING.depth
        a = load(x, cursors[0], k, TILING.depth, False, "").to(ACCUMULATOR)
        added = ()  # type: tl.tuple
        for i in tl.static_range(len(weights)):
            b = load(weights[i], cursors[1 + i], k, TILING.depth, False, W_CACHE).to(ACCUMULATOR)
            added = added + (totals[i] + a * b,)
        totals = added

    products = ()  # type: tl.tuple
    for i in tl.static_range(len(weights)):
        products = products + (tl.sum(totals[i], 1)[None, :],)
    return products


@triton.jit
def _dot(left: tl.tensor, right: tl.tensor, total: tl.tensor, TILING: tl.constexpr) -> tl.tensor:
    if TILING.precision == "tf32":
        left, right = _nearest_tf32(left), _nearest_tf32(right)
    return tl.dot(
        left,
        right,
        total,
        input_precision=TILING.precision,
        max_num_imprecise_acc=TILING.promote_every,
        out_dtype=total.dtype,
    )


@triton.jit
def _nearest_tf32(x: tl.tensor) -> tl.tensor:
    """The matrix unit would truncate, which shrinks every product."""
    rounded = (x.to(tl.int32, bitcast=True) + 0x1000) & -0x2000
    return tl.where(x == x, rounded.to(tl.float32, bitcast=True), x)


@triton.jit
def tilewright_gemm_sum(
    partials: tl.tuple,  # for each product, [batch, splits, M, N]
    results: tl.tuple,
    schedule: tl.tuple,  # (tiles, tiles along M, tiles along N, splits)
    EPILOGUE: tl.constexpr,
    ACTIVATION: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    INDEX: tl.constexpr,
    LOOP: tl.constexpr,
) -> None:
    """Adds the splits in order, so the result repeats bit for bit."""
    tiles, row_tiles, column_tiles, splits = schedule
    m, n = results[0]
    first = tl.program_id(0)
    for tile in range(first, tiles if LOOP else first + 1, tl.num_programs(0) if LOOP else 1):
        column, row, batch = unravel(tl.cast(tile, tl.int32), (column_tiles, row_tiles, tiles))
        row, column = row * ROWS, column * COLUMNS
        rows, columns = row + tl.arange(0, ROWS)[:, None], column + tl.arange(0, COLUMNS)[None, :]
        inside = (rows < m) & (columns < n)
        products = ()  # type: tl.tuple
        for i in tl.static_range(len(partials)):
            total = tl.zeros((ROWS, COLUMNS), partials[i].dtype.element_ty)
            for start in range(0, splits, _SPLITS_IN_FLIGHT):
                for ahead in tl.static_range(_SPLITS_IN_FLIGHT):
                    layer = batch.to(INDEX) * splits + start + ahead
                    source = partials[i] + (layer * m + rows) * n + columns
                    total += tl.load(source, inside & (start + ahead < splits), other=0)
            products = products + (total,)
        finish(products, results, batch, row, column, EPILOGUE, ACTIVATION, 1, INDEX)
