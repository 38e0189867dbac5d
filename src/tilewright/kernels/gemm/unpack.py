"""Writes packed weights out in full. With many rows, that costs less than decoding them for every tile."""

from __future__ import annotations

import torch
import triton
import triton.language as tl

from tilewright.core import Planner, Spec, cdiv
from tilewright.kernels.gemm.matrices import padded_like, transposed
from tilewright.kernels.gemm.packed import Packed, PackedOperand, load_packed
from tilewright.kernels.gemm.product import operands_index_dtype
from tilewright.kernels.gemm.row_matrices import RowMatrix, pointers, row_matrix
from tilewright.kernels.lang.dependent_launch import wait_for_predecessor
from tilewright.kernels.lang.grid import capped_grid

_TILE, _INTERPRETED_TILE = (8, 512), (64, 512)


@triton.jit
def tilewright_unpack(
    out: RowMatrix,  # with the rows of all matrices
    w: PackedOperand,
    tiles: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    INDEX: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    wait_for_predecessor(PDL)
    down, across = tl.cdiv(w.rows, ROWS), tl.cdiv(out.width, COLUMNS)
    for tile in tl.range(tl.program_id(0), tiles, tl.num_programs(0), num_stages=1):
        batch, row, column = (
            tl.cast(tile // across // down, INDEX),
            tile // across % down * ROWS,
            tile % across * COLUMNS,
        )
        weights = load_packed(w, (batch, row, column), ROWS, COLUMNS, False, out.pointer.dtype.element_ty, "")
        rows, columns = row + tl.arange(0, ROWS)[:, None], column + tl.arange(0, COLUMNS)[None, :]
        tl.store(pointers(out, batch * w.rows + rows, columns), weights, (rows < w.rows) & (columns < out.width))


def unpack_into(p: Planner, out: Spec, w: Packed) -> None:
    """`out` is [batch, rows, columns], with one stride through all its rows."""
    (batch, rows, columns), tile = out.shape, _INTERPRETED_TILE if p.target.interpreted else _TILE
    tiles = batch * cdiv(rows, tile[0]) * cdiv(columns, tile[1])
    p.launch(
        tilewright_unpack,
        capped_grid(p, tiles),
        row_matrix(out._replace(shape=(1, batch * rows, columns))),
        w.argument(p.target),
        tiles,
        ROWS=tile[0],
        COLUMNS=tile[1],
        INDEX=operands_index_dtype(out, w),
    )


def unpacked(p: Planner, w: Packed, dtype: torch.dtype) -> Spec:
    """The operand in new memory. Paired rows come out interleaved."""
    out = padded_like(p, w.values._replace(dtype=dtype, shape=(*w.values.shape[:2], w.columns)))
    unpack_into(p, out, w)
    p.hold_successor()
    return out if w.k_major else transposed(out)
