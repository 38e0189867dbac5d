"""How the kernels around a product, which work row by row, address a matrix and divide its rows."""

from __future__ import annotations

from typing import Any, NamedTuple

import triton
import triton.language as tl

from tilewright.core import Multiple, Planner, Spec
from tilewright.core.spec import ALIGNMENT
from tilewright.kernels.gemm.matrices import in_vectors, moving_strides
from tilewright.kernels.hints import ONE


class RowMatrix(NamedTuple):
    pointer: Any
    row_stride: Any
    column_stride: Any
    width: Any = None


def row_matrix(x: Spec) -> RowMatrix:
    """`x` is a batch of one matrix."""
    _, row, column = moving_strides(x)
    vector = ALIGNMENT // x.dtype.itemsize if in_vectors(x) else 1
    return RowMatrix(x, Multiple(row, vector), ONE if column == 1 else column, Multiple(x.shape[2], vector))


@triton.jit
def pointers(x: tl.tuple, rows: tl.tensor, columns: tl.tensor) -> tl.tensor:
    return x.pointer + (rows * x.row_stride + columns * x.column_stride)


def row_tile(p: Planner, x: Spec) -> tuple[int, int]:
    """Returns the columns and the warps of a tile that has one vector for each thread."""
    warps = p.target.pointwise.warps
    return warps * p.target.warp_size * (p.target.vector_bytes // x.dtype.itemsize), warps
