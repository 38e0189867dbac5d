"""Moves rows between tokens' order and groups' order, around a product with ragged rows.

A token has `per_token` slots, each of which is one row of the product or is empty.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import triton
import triton.language as tl

from tilewright.core import Multiple, Planner, Spec, cdiv
from tilewright.core.spec import ALIGNMENT
from tilewright.kernels.gemm.epilogue import in_vectors
from tilewright.kernels.gemm.matrices import Indexed, moving_strides, padded_like
from tilewright.kernels.hints import ONE, index_dtype
from tilewright.kernels.lang.casts import cast, widen
from tilewright.kernels.lang.dependent_launch import wait_for_predecessor

_SLOTS_IN_FLIGHT = 8


class Scatter(NamedTuple):
    """Slot s is filled if `0 <= places[s] < limit`. All tensors are contiguous."""

    per_token: int
    places: Spec  # each slot's row or, without `slots`, its group: its row is then itself
    limit: Spec | int  # one number, which may be on the device
    slots: Any = None  # each row's slot
    factors: Any = None  # each slot's
    scratch: Any = None  # a buffer that the product's rows may take


def as_column(factors: Spec) -> Spec:
    """Contiguous factors, one for each row of a matrix."""
    return factors._replace(shape=(1, factors.numel, 1), strides=(0, 1, 0))


def rows_argument(x: Spec) -> tuple[Any, ...]:
    """(pointer, row stride, column stride, width), of a batch of one matrix."""
    _, row, column = moving_strides(x)
    vector = ALIGNMENT // x.dtype.itemsize if in_vectors(x) else 1
    return x, Multiple(row, vector), ONE if column == 1 else column, Multiple(x.shape[2], vector)


@triton.jit
def pointers(x: tl.tuple, rows: tl.tensor, columns: tl.tensor) -> tl.tensor:
    return x[0] + (rows * x[1] + columns * x[2])


@triton.jit
def _is_filled(place: tl.tensor, limit: tl.tensor) -> tl.tensor:
    return (place >= 0) & (place < (tl.load(limit) if limit.dtype.is_ptr() else limit))


@triton.jit
def tilewright_sum_slots(
    out: tl.tuple,
    source: tl.tuple,
    places: tl.tensor,
    limit: tl.tensor,
    factors: tl.tuple,
    per_token: tl.tensor,
    tiles: tl.tensor,
    IN_SLOTS: tl.constexpr,
    IN_FLIGHT: tl.constexpr,
    COLUMNS: tl.constexpr,
    INDEX: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Each token adds its own rows, in its slots' order: no atomics, and the same bits in any batch."""
    wait_for_predecessor(PDL)
    across = tl.cdiv(out[3], COLUMNS)
    for tile in range(tl.program_id(0), tiles, tl.num_programs(0)):
        token, columns = tl.cast(tile // across, INDEX), tl.cast(tile % across, INDEX) * COLUMNS + tl.arange(0, COLUMNS)
        total = widen(tl.zeros((COLUMNS,), source[0].dtype.element_ty))
        for first in range(0, per_token, IN_FLIGHT):
            terms = ()  # type: tl.tuple
            for ahead in tl.static_range(IN_FLIGHT):
                slot, exists = token * per_token + first + ahead, first + ahead < per_token
                place = tl.load(places + slot, exists, other=-1)
                filled = _is_filled(place, limit)
                row = pointers(source, slot if IN_SLOTS else place.to(INDEX), columns)
                factor = tl.load(factors[0] + slot, filled, other=0) if len(factors) > 0 else tl.cast(1, tl.float32)
                terms = terms + ((tl.load(row, filled & (columns < out[3]), other=0), factor),)
            for ahead in tl.static_range(IN_FLIGHT):
                total = tl.fma(terms[ahead][0].to(total.dtype), terms[ahead][1].to(total.dtype), total)
        tl.store(pointers(out, token, columns), cast(total, out[0].dtype.element_ty), columns < out[3])


def sum_rows(p: Planner, out: Spec, rows: Spec, scatter: Scatter, *, in_slots: bool = False) -> None:
    """`out[token]` is the sum of its slots' `rows`, each times its factor. With `in_slots`, row s is slot s."""
    columns, warps = row_tile(p, out)
    tiles = out.shape[1] * cdiv(out.shape[2], columns)
    p.launch(
        tilewright_sum_slots,
        (min(tiles, p.target.max_grid[0]),),
        rows_argument(out),
        rows_argument(rows),
        scatter.places,
        scatter.limit,
        (scatter.factors,) if scatter.factors else (),
        scatter.per_token,
        tiles,
        IN_SLOTS=in_slots or scatter.slots is None,
        IN_FLIGHT=max(min(scatter.per_token, _SLOTS_IN_FLIGHT), 1),
        COLUMNS=columns,
        INDEX=index_dtype(rows.shape[1], [out, rows]),
        num_warps=warps,
    )


@triton.jit
def tilewright_gather_rows(
    out: tl.tuple,
    source: tl.tuple,
    index: tl.tensor,
    counts: tl.tuple,  # (tiles, rows of out, rows of the source)
    limit: tl.tuple,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    INDEX: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """An index out of range gives zeros. With a `limit`, it writes only the zeros of the slots that are empty."""
    wait_for_predecessor(PDL)
    across = tl.cdiv(out[3], COLUMNS)
    for tile in range(tl.program_id(0), counts[0], tl.num_programs(0)):
        rows = tl.cast(tile // across, INDEX) * ROWS + tl.arange(0, ROWS)
        columns = tl.cast(tile % across, INDEX) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
        place, rows = tl.load(index + rows, rows < counts[1], other=0)[:, None], rows[:, None]
        inside = (rows < counts[1]) & (columns < out[3])
        if len(limit) > 0:
            tl.store(pointers(out, rows, columns), 0, inside & ~_is_filled(place, limit[0]))
        else:
            values = tl.load(
                pointers(source, place.to(INDEX), columns), inside & _is_filled(place, counts[2]), other=0.0
            )
            tl.store(pointers(out, rows, columns), values, inside)


def gather_rows(p: Planner, x: Indexed) -> Spec:
    assert isinstance(x.places, Spec)
    out = padded_like(p, x.tensor._replace(shape=(1, x.places.numel, x.tensor.shape[2])))
    _move_rows(p, out, x.tensor, x.places, ())
    return out


def zero_empty_slots(p: Planner, out: Spec, scatter: Scatter) -> None:
    _move_rows(p, out, out, scatter.places, (scatter.limit,))


def _move_rows(p: Planner, out: Spec, source: Spec, index: Spec, limit: tuple[Any, ...]) -> None:
    (columns, warps), rows = row_tile(p, out), 4
    tiles = cdiv(out.shape[1], rows) * cdiv(out.shape[2], columns)
    p.launch(
        tilewright_gather_rows,
        (min(tiles, p.target.max_grid[0]),),
        rows_argument(out),
        rows_argument(source),
        index,
        (tiles, out.shape[1], source.shape[1]),
        limit,
        ROWS=rows,
        COLUMNS=columns,
        INDEX=index_dtype(out.shape[1], [out, source]),
        num_warps=warps,
    )


def row_tile(p: Planner, x: Spec) -> tuple[int, int]:
    """(columns, warps): one vector for each thread."""
    warps = p.target.pointwise.warps
    return warps * p.target.warp_size * (p.target.vector_bytes // x.dtype.itemsize), warps
