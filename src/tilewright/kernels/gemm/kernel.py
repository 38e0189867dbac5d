"""The one GEMM kernel, and the kernel that adds up its partial products when K is split.

`x` is [batch, M, K]. Each of `weights` is [batch, N, K] and gets an accumulator: there are two where a gate's
halves lie apart. loads.py says how these are passed, schedule.py how tiles are numbered, and epilogue.py what
the results are.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import triton
import triton.language as tl

from tilewright.kernels.gemm.epilogue import finish
from tilewright.kernels.gemm.loads import PACKED, aim, load, oriented
from tilewright.kernels.gemm.one_row import accumulate_one_packed_row, accumulate_one_row
from tilewright.kernels.gemm.packed import shuffle
from tilewright.kernels.gemm.schedule import locate, survey
from tilewright.kernels.lang.dependent_launch import wait_for_predecessor

_SPLITS_IN_FLIGHT = tl.constexpr(8)


@dataclass(frozen=True)
class Tiling:
    """What a binary knows of its config and its arithmetic."""

    rows: int
    columns: int  # of each accumulator
    depth: int
    persistent: bool  # a program loads for its next tile during this one's epilogue
    swapped: bool  # the weights are the left operand, so that few rows still fill a wide matrix instruction
    shuffled: bool  # K is taken in the order in which MXFP4 is quickest to decode
    run: int  # see resources.run_of
    subtiles: int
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
    schedule: tl.tuple,
    groups: tl.tuple,
    EPILOGUE: tl.constexpr,
    ACTIVATION: tl.constexpr,
    WALK: tl.constexpr,
    TILING: tl.constexpr,
    DTYPE: tl.constexpr,
    INDEX: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    wait_for_predecessor(PDL)
    surveyed = survey(schedule, groups, WALK)
    first = tl.program_id(0)
    last = surveyed[0] if WALK.loop else first + 1
    if WALK.grouping == "ragged rows":  # the grid is then only an upper bound
        last = tl.minimum(last, surveyed[0])
    tl.assume(schedule[5] > 0)  # or the flattened loop is compiled twice
    for tile in tl.range(first, last, tl.num_programs(0) if WALK.loop else 1, flatten=TILING.persistent):
        batch, split, row, column, steps, row_span, depth_span = locate(tile, surveyed, schedule, groups, WALK)
        cursors = (aim(x, batch, row, row_span, depth_span, TILING.rows, INDEX),)  # type: tl.tuple
        for i in tl.static_range(len(weights)):
            cursors = cursors + (aim(weights[i], batch, column, (), depth_span, TILING.columns, INDEX),)
        if TILING.run > 1 and weights[0][0] == PACKED:
            products = accumulate_one_packed_row(x, weights, cursors, split * steps, steps, TILING, DTYPE)
        elif TILING.rows == 1:
            products = accumulate_one_row(x, weights, cursors, split * steps, steps, TILING, DTYPE)
        else:
            products = _accumulate(x, weights, cursors, split * steps, steps, TILING, DTYPE)

        if WALK.split:
            batch = _first_layer(batch, schedule[4], row_span) + split
        if TILING.interleaved:
            products = tl.split(products[0].reshape(TILING.rows, TILING.columns // 2, 2))
            column = column // 2
        finish(products, results, batch, row, column, row_span, EPILOGUE, ACTIVATION, TILING.subtiles, INDEX)


@triton.jit
def _first_layer(batch: tl.tensor, splits: tl.tensor, row_span: tl.tuple) -> tl.tensor:
    """Of a matrix's partial products. Groups of rows all lie in one matrix."""
    return batch * (0 if len(row_span) > 0 else splits)


@triton.jit
def _accumulate(
    x: tl.tuple,
    weights: tl.tuple,
    cursors: tl.tuple,
    first_step: tl.tensor,
    steps: tl.tensor,
    TILING: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tl.tuple:
    SWAPPED: tl.constexpr = TILING.swapped
    SHAPE: tl.constexpr = (TILING.columns, TILING.rows) if SWAPPED else (TILING.rows, TILING.columns)
    ACCUMULATOR: tl.constexpr = tl.float64 if DTYPE.is_fp64() else tl.float32
    W_CACHE: tl.constexpr = TILING.w_cache_modifier
    totals = ()  # type: tl.tuple
    for _ in tl.static_range(len(weights)):
        totals = totals + (tl.zeros(SHAPE, ACCUMULATOR),)

    for step in range(steps):
        k = (first_step + step) * TILING.depth
        # Loads that come before the first use of any share one barrier.
        blocks = (load(x, cursors[0], k, TILING.rows, TILING, SWAPPED, DTYPE, "", ""),)  # type: tl.tuple
        for i in tl.static_range(len(weights)):
            blocks = blocks + (
                load(weights[i], cursors[1 + i], k, TILING.columns, TILING, not SWAPPED, DTYPE, W_CACHE, ""),
            )
        a = oriented(x, blocks[0], SWAPPED)
        if TILING.shuffled:
            a = shuffle(a)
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
    schedule: tl.tuple,
    groups: tl.tuple,
    splits: tl.tensor,
    EPILOGUE: tl.constexpr,
    ACTIVATION: tl.constexpr,
    WALK: tl.constexpr,
    INDEX: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Adds the splits in order, so the result repeats bit for bit."""
    wait_for_predecessor(PDL)
    surveyed = survey(schedule, groups, WALK)
    m, n = results[0]
    for tile in range(tl.program_id(0), surveyed[0], tl.num_programs(0)):
        batch, _split, row, column, _steps, span, _depth_span = locate(tile, surveyed, schedule, groups, WALK)
        rows, columns = row + tl.arange(0, WALK.rows)[:, None], column + tl.arange(0, WALK.columns)[None, :]
        inside = (rows < (span[1] if len(span) > 0 else m)) & (columns < n)
        if len(span) > 0:
            rows = rows + span[0]
        products = ()  # type: tl.tuple
        for i in tl.static_range(len(partials)):
            total = tl.zeros(inside.shape, partials[i].dtype.element_ty)
            for start in range(0, splits, _SPLITS_IN_FLIGHT):
                for ahead in tl.static_range(_SPLITS_IN_FLIGHT):
                    layer = _first_layer(batch.to(INDEX), splits, span) + start + ahead
                    source = partials[i] + (layer * m + rows) * n + columns
                    total += tl.load(source, inside & (start + ahead < splits), other=0)
            products = products + (total,)
        finish(products, results, batch, row, column, span, EPILOGUE, ACTIVATION, 1, INDEX)
