"""Binary search, for each element of a tensor."""

from __future__ import annotations

import triton
import triton.language as tl

from tilewright.core import Planner, Scalar, Spec
from tilewright.core.spec import specs_in
from tilewright.kernels.hints import needs_int64
from tilewright.kernels.lang.casts import round_to, widen
from tilewright.kernels.lang.dependent_launch import wait_for_predecessor
from tilewright.kernels.lang.grid import nth_tile, program_tiles
from tilewright.kernels.lang.indexing import offset_of
from tilewright.kernels.movement.walk import locate, plan_walk


@triton.jit
def bisect(table: tl.tensor, length: tl.tensor, x: tl.tensor, mask: tl.tensor, IS_BEFORE: tl.constexpr) -> tl.tensor:
    """Returns how many of the table's entries come before `x`.

    It probes the entries that PyTorch does, so the two agree even on a table that has NaN or is not sorted.
    """
    start, end = tl.zeros(x.shape, length.dtype), tl.where(mask, length, 0)
    span = length
    while span > 0:
        middle, is_open = start + ((end - start) >> 1), start < end
        is_before = IS_BEFORE(widen(tl.load(table + middle, is_open)), x)
        start, end = tl.where(is_open & is_before, middle + 1, start), tl.where(is_before, end, middle)
        span >>= 1
    return start


@triton.jit
def _left_of(entry: tl.tensor, x: tl.tensor) -> tl.tensor:
    return ~(entry >= x)


@triton.jit
def _not_right_of(entry: tl.tensor, x: tl.tensor) -> tl.tensor:
    return ~(entry > x)


@triton.jit
def tilewright_searchsorted(
    out: tl.tensor,
    values: tl.tensor,  # a pointer, or the one value
    tables: tl.tensor,
    strides: tl.tuple,  # of those three
    length: tl.tensor,
    sizes: tl.tuple,
    tiles: tl.tensor,
    IS_BEFORE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    INDEX: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    wait_for_predecessor(PDL)
    out_strides, value_strides, table_strides = strides
    for n in range(program_tiles(tiles)):
        tile = nth_tile(n)
        coordinates, mask = locate(tile, sizes, ROWS, INDEX)
        if values.dtype.is_ptr():
            x = tl.load(values + offset_of(coordinates, value_strides), mask)
        else:
            x = tl.broadcast_to(values, mask.shape)
        table = tables + offset_of(coordinates, table_strides)
        place = bisect(table, length, round_to(x, tables.dtype.element_ty), mask, IS_BEFORE)
        tl.store(out + offset_of(coordinates, out_strides), place, mask)


def launch_search(p: Planner, out: Spec, values: Spec | Scalar, tables: Spec, right: bool) -> None:
    """`tables` is contiguous, and is one table or has one for each row of `values`. Those are rounded to its dtype."""
    none = (0,) * len(out.shape)
    table_strides = (*tables.strides[:-1], 0) if len(tables.shape) > 1 else none
    value_strides = values.strides if isinstance(values, Spec) else none
    # An unaligned tensor keeps the walk to single elements, as each has a search of its own.
    walk = plan_walk(p, out.shape, [out._replace(aligned=False)], [value_strides, table_strides])
    args = (out, values, tables, (*walk.strides, *walk.extra_strides), tables.shape[-1])
    is_before = _not_right_of if right else _left_of
    walk.launch(
        p, tilewright_searchsorted, *args, wide=needs_int64(*specs_in((out, values, tables))), IS_BEFORE=is_before
    )
