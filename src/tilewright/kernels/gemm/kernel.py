"""The one GEMM kernel, and the kernel that adds up its partial products when K is split.

`x` is [batch, M, K]. Each of `weights` is [batch, N, K] and gets an accumulator: there are two where a gate's
halves are separate tensors. loads.py, schedule.py and epilogue.py define the arguments' records.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import triton
import triton.language as tl

from tilewright.kernels.gemm.epilogue import finish
from tilewright.kernels.gemm.loads import load_tile, oriented, tile_cursor
from tilewright.kernels.gemm.one_row import accumulate_one_packed_row, accumulate_one_row
from tilewright.kernels.gemm.packed import prefetch_lines, shuffle
from tilewright.kernels.gemm.scaled import SCALE_BLOCK, BlockScales, block_scale_pointers
from tilewright.kernels.gemm.schedule import Span, count_tiles, locate
from tilewright.kernels.lang.dependent_launch import wait_for_predecessor

_SPLITS_IN_FLIGHT = tl.constexpr(8)


@dataclass(frozen=True)
class Tiling:
    """The compile-time part of a config, and of the arithmetic."""

    block_m: int
    block_n: int  # of each accumulator
    block_k: int
    persistent: bool  # a program loads for its next tile during this one's epilogue
    swapped: bool  # the weights are the left operand, so that few rows still fill a wide matrix instruction
    shuffled: bool  # K is taken in the order in which nibbles are quickest to decode
    vector: int  # see resources.one_row_vector
    unrolled: bool  # one row meets packed weights, in steps that are unrolled
    depth: int  # K if they are, and otherwise 0, so that every K shares a binary
    steps: int  # likewise, the steps of each split
    prefetches: bool  # the packed weights of later steps, into L2
    subtiles: int
    w_cache_modifier: str
    interleaved: bool  # even columns are a gate for the odd ones
    precision: str
    promote_every: int | None  # fp8 terms that the tensor cores may add at its own, lower precision


def _name_in_profiles(specialisation: Any) -> str:
    tiling = specialisation.constants["TILING"]
    return f"tilewright_gemm_{tiling.block_m}x{tiling.block_n}x{tiling.block_k}{'_tma' * tiling.persistent}"


@triton.jit(repr=_name_in_profiles)
def gemm(
    x: tl.tuple,
    weights: tl.tuple,
    epilogue: tl.tuple,
    schedule: tl.tuple,
    groups: tl.tuple,  # or None
    scales: BlockScales,  # or None
    EPILOGUE: tl.constexpr,
    ACTIVATION: tl.constexpr,
    ORDER: tl.constexpr,
    TILING: tl.constexpr,
    DTYPE: tl.constexpr,
    INDEX: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    wait_for_predecessor(PDL)
    counts = count_tiles(schedule, groups, ORDER)
    first = tl.program_id(0)
    last = counts.tiles if ORDER.loop else first + 1
    if ORDER.grouping == "ragged rows":  # the grid is then only an upper bound
        last = tl.minimum(last, counts.tiles)
    tl.assume(schedule.k_steps > 0)  # without this, Triton compiles the flattened loop twice
    for tile in tl.range(first, last, tl.num_programs(0) if ORDER.loop else 1, flatten=TILING.persistent):
        batch, split, row, column, steps, span = locate(tile, counts, schedule, groups, ORDER)
        row_span = span if ORDER.ragged_rows else None
        if scales is not None and ORDER.grouping == "ragged depth":  # so that the compiler knows it to be aligned
            span = Span(span.start // SCALE_BLOCK * SCALE_BLOCK, span.size // SCALE_BLOCK * SCALE_BLOCK)
        k_span = span if ORDER.grouping == "ragged depth" else None
        x_cursor = tile_cursor(x, batch, row, row_span, k_span, TILING.block_m, INDEX)
        cursors = [tile_cursor(w, batch, column, None, k_span, TILING.block_n, INDEX) for w in weights]
        if TILING.unrolled:
            products = accumulate_one_packed_row(x, x_cursor, weights, cursors[0], split, TILING)
        elif TILING.block_m == 1:
            products = accumulate_one_row(x, x_cursor, weights, cursors, split * steps, steps, TILING, DTYPE)
        else:
            products = _accumulate(x, x_cursor, weights, cursors, scales, split * steps, steps, TILING, DTYPE)

        if ORDER.split:
            batch = _first_partial(batch, schedule.splits, ORDER) + split
        if TILING.interleaved:
            products = tl.split(products[0].reshape(TILING.block_m, TILING.block_n // 2, 2))
            column = column // 2
        finish(products, epilogue, batch, row, column, row_span, EPILOGUE, ACTIVATION, TILING.subtiles, INDEX)


@triton.jit
def _first_partial(batch: tl.tensor, splits: tl.tensor, ORDER: tl.constexpr) -> tl.tensor:
    """The index of a matrix's first partial product. Groups of rows all lie in one matrix."""
    return batch * (0 if ORDER.ragged_rows else splits)


@triton.jit
def _accumulate(
    x: tl.tuple,
    x_cursor: tl.tuple,
    weights: tl.tuple,
    cursors: tl.tuple,
    scales: BlockScales,
    first_step: tl.tensor,
    steps: tl.tensor,
    TILING: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tl.tuple:
    SWAPPED: tl.constexpr = TILING.swapped
    SHAPE: tl.constexpr = (TILING.block_n, TILING.block_m) if SWAPPED else (TILING.block_m, TILING.block_n)
    ACCUMULATOR: tl.constexpr = tl.float64 if DTYPE.is_fp64() else tl.float32
    W_CACHE: tl.constexpr = TILING.w_cache_modifier
    totals = [tl.zeros(SHAPE, ACCUMULATOR) for _ in weights]  # type: tl.tuple

    for step in range(steps):
        k = (first_step + step) * TILING.block_k
        # All loads come before the first use of any, so that they share one barrier.
        a = load_tile(x, x_cursor, k, TILING.block_m, TILING, SWAPPED, DTYPE, "", "")
        tiles, added = (), ()  # type: tl.tuple, tl.tuple
        for i in tl.static_range(len(cursors)):
            b = load_tile(weights[i], cursors[i], k, TILING.block_n, TILING, not SWAPPED, DTYPE, W_CACHE, "")
            tiles = tiles + (b,)
        if TILING.prefetches:
            prefetch_lines(weights[0], cursors[0], first_step + step, TILING.block_n, TILING.block_k)
        a = oriented(x, a, SWAPPED)
        if TILING.shuffled:
            a = shuffle(a)
        for i in tl.static_range(len(cursors)):
            b = oriented(weights[i], tiles[i], not SWAPPED)
            total = totals[i] if scales is None else tl.zeros(SHAPE, ACCUMULATOR)
            total = _dot(b, a, total, TILING) if SWAPPED else _dot(a, b, total, TILING)
            if scales is not None:
                total = tl.fma(total, _scales_at(scales, x_cursor, cursors[i], k, SWAPPED), totals[i])
            added = added + (total,)
        totals = added
    return [tl.trans(total) if SWAPPED else total for total in totals]


@triton.jit
def _scales_at(
    scales: BlockScales, x_cursor: tl.tuple, w_cursor: tl.tuple, k: tl.tensor, SWAPPED: tl.constexpr
) -> tl.tensor:
    inside, k = k < x_cursor.k_size, x_cursor.k_start + k
    of_x = tl.load(block_scale_pointers(scales.x, x_cursor.batch, x_cursor.lines, k), inside, other=0)
    of_w = tl.load(block_scale_pointers(scales.w, w_cursor.batch, w_cursor.lines // SCALE_BLOCK, k), inside, other=0)
    return of_w[:, None] * of_x[None, :] if SWAPPED else of_x[:, None] * of_w[None, :]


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
    """The tensor cores would truncate, which shrinks every product."""
    rounded = (x.to(tl.int32, bitcast=True) + 0x1000) & -0x2000
    return tl.where(x == x, rounded.to(tl.float32, bitcast=True), x)


@triton.jit
def tilewright_gemm_sum(
    partials: tl.tuple,  # for each product, [batch, splits, M, N]
    epilogue: tl.tuple,
    schedule: tl.tuple,
    groups: tl.tuple,
    splits: tl.tensor,
    EPILOGUE: tl.constexpr,
    ACTIVATION: tl.constexpr,
    ORDER: tl.constexpr,
    INDEX: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Adds the splits in order, so the result repeats bit for bit."""
    wait_for_predecessor(PDL)
    counts = count_tiles(schedule, groups, ORDER)
    for tile in range(tl.program_id(0), counts.tiles, tl.num_programs(0)):
        at = locate(tile, counts, schedule, groups, ORDER)
        span = at.span if ORDER.ragged_rows else None
        rows, columns = at.row + tl.arange(0, ORDER.block_m)[:, None], at.column + tl.arange(0, ORDER.block_n)[None, :]
        inside = (rows < (epilogue.m if span is None else span.size)) & (columns < epilogue.n)
        if span is not None:
            rows = rows + span.start
        products = ()  # type: tl.tuple
        for i in tl.static_range(len(partials)):
            total = tl.zeros(inside.shape, partials[i].dtype.element_ty)
            for start in range(0, splits, _SPLITS_IN_FLIGHT):
                for ahead in tl.static_range(_SPLITS_IN_FLIGHT):
                    partial = _first_partial(at.batch.to(INDEX), splits, ORDER) + start + ahead
                    source = partials[i] + (partial * epilogue.m + rows) * epilogue.n + columns
                    total += tl.load(source, inside & (start + ahead < splits), other=0)
            products = products + (total,)
        finish(products, epilogue, at.batch, at.row, at.column, span, EPILOGUE, ACTIVATION, 1, INDEX)
