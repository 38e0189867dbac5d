"""Moves rows between tokens' order and groups' order, around a product with ragged rows.

A token has `per_token` slots, each of which is one row of the product or is empty.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import triton
import triton.language as tl

from tilewright.core import Planner, Spec, cdiv
from tilewright.kernels.gemm.matrices import Indexed, padded_like
from tilewright.kernels.gemm.row_matrices import pointers, row_matrix, row_tile
from tilewright.kernels.hints import EVICT_FIRST, index_dtype
from tilewright.kernels.lang.casts import cast, widen
from tilewright.kernels.lang.dependent_launch import wait_for_predecessor
from tilewright.kernels.lang.grid import capped_grid

_SLOTS_IN_FLIGHT = 8
# Pins for a layer's products that do not scatter. A caller's pin of this field is meant for the ones that do.
NO_SCATTER = (("fused_scatter", False),)


class Scatter(NamedTuple):
    """Slot s is filled if `0 <= sources[s] < limit`. All tensors are contiguous."""

    per_token: int
    sources: Spec  # each slot's row or, without `slots`, its group: its row is then itself
    limit: Spec | int  # one number, which may be on the device
    slots: Any = None  # each row's slot
    factors: Any = None  # each slot's
    scratch: Any = None  # a buffer that the product's rows may take


def as_column(factors: Spec) -> Spec:
    """Contiguous factors, one for each row of a matrix."""
    return factors._replace(shape=(1, factors.numel, 1), strides=(0, 1, 0))


@triton.jit
def _is_filled(source_row: tl.tensor, limit: tl.tensor) -> tl.tensor:
    return (source_row >= 0) & (source_row < (tl.load(limit) if limit.dtype.is_ptr() else limit))


@triton.jit
def tilewright_sum_slots(
    out: tl.tuple,
    source: tl.tuple,
    sources: tl.tensor,
    limit: tl.tensor,
    factors: tl.tensor,  # or None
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
    across = tl.cdiv(out.width, COLUMNS)
    for tile in range(tl.program_id(0), tiles, tl.num_programs(0)):
        token, columns = tl.cast(tile // across, INDEX), tl.cast(tile % across, INDEX) * COLUMNS + tl.arange(0, COLUMNS)
        total = widen(tl.zeros((COLUMNS,), source.pointer.dtype.element_ty))
        for first in range(0, per_token, IN_FLIGHT):
            terms, scales = (), ()  # type: tl.tuple, tl.tuple
            for ahead in tl.static_range(IN_FLIGHT):
                slot, exists = token * per_token + first + ahead, first + ahead < per_token
                source_row = tl.load(sources + slot, exists, other=-1)
                filled = _is_filled(source_row, limit)
                row = pointers(source, slot if IN_SLOTS else source_row.to(INDEX), columns)
                factor = tl.cast(1, tl.float32) if factors is None else tl.load(factors + slot, filled, other=0)
                terms, scales = terms + (tl.load(row, filled & (columns < out.width), other=0),), scales + (factor,)
            for ahead in tl.static_range(IN_FLIGHT):
                total = tl.fma(terms[ahead].to(total.dtype), scales[ahead].to(total.dtype), total)
        tl.store(pointers(out, token, columns), cast(total, out.pointer.dtype.element_ty), columns < out.width)


def sum_slots(p: Planner, out: Spec, rows: Spec, scatter: Scatter, *, in_slots: bool = False) -> None:
    """`out[token]` is the sum of its slots' `rows`, each times its factor. With `in_slots`, row s is slot s."""
    columns, warps = row_tile(p, out)
    tiles = out.shape[1] * cdiv(out.shape[2], columns)
    p.launch(
        tilewright_sum_slots,
        capped_grid(p, tiles),
        row_matrix(out),
        row_matrix(rows),
        scatter.sources,
        scatter.limit,
        scatter.factors,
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
    tiles: tl.tensor,
    out_rows: tl.tensor,
    source_rows: tl.tensor,
    limit: tl.tensor,  # or None
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    INDEX: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """An index out of range gives zeros. With a `limit`, it writes only the zeros of the slots that are empty."""
    wait_for_predecessor(PDL)
    down = tl.cdiv(out_rows, ROWS)
    for tile in range(tl.program_id(0), tiles, tl.num_programs(0)):
        # Down one band of columns at a time, so that the source's band stays in L2 for the rows that repeat.
        rows = tl.cast(tile % down, INDEX) * ROWS + tl.arange(0, ROWS)
        columns = tl.cast(tile // down, INDEX) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
        source_row, rows = tl.load(index + rows, rows < out_rows, other=0)[:, None], rows[:, None]
        inside = (rows < out_rows) & (columns < out.width)
        if limit is not None:
            tl.store(pointers(out, rows, columns), 0, inside & ~_is_filled(source_row, limit))
        else:
            row = pointers(source, source_row.to(INDEX), columns)
            values = tl.load(row, inside & _is_filled(source_row, source_rows), other=0.0)
            tl.store(pointers(out, rows, columns), values, inside, eviction_policy=EVICT_FIRST)


def gather_rows(p: Planner, x: Indexed) -> Spec:
    assert isinstance(x.row_index, Spec)
    out = padded_like(p, x.tensor._replace(shape=(1, x.row_index.numel, x.tensor.shape[2])))
    _move_rows(p, out, x.tensor, x.row_index, None)
    return out


def zero_empty_slots(p: Planner, out: Spec, scatter: Scatter) -> None:
    _move_rows(p, out, out, scatter.sources, scatter.limit)


def _move_rows(p: Planner, out: Spec, source: Spec, index: Spec, limit: Spec | int | None) -> None:
    (columns, warps), rows = row_tile(p, out), 4
    tiles = cdiv(out.shape[1], rows) * cdiv(out.shape[2], columns)
    p.launch(
        tilewright_gather_rows,
        capped_grid(p, tiles),
        row_matrix(out),
        row_matrix(source),
        index,
        tiles,
        out.shape[1],
        source.shape[1],
        limit,
        ROWS=rows,
        COLUMNS=columns,
        INDEX=index_dtype(out.shape[1], [out, source]),
        num_warps=warps,
    )
