"""A product's operands, each [batch, lines, K]: how the planner passes one, and how the kernel reads it.

By pointer it is (pointer, three strides, lines, K). By TMA it is (descriptor, the step between batches, K_MAJOR).
These are flat because Triton 3.6 loses a constexpr in a tuple that has a run-time value as its sibling.
"""

from __future__ import annotations

from math import gcd
from typing import Any

import triton
import triton.language as tl

from tilewright.core import Descriptor, Multiple, Planner, Spec
from tilewright.core.spec import ALIGNMENT
from tilewright.templates.gemm.problem import Layout
from tilewright.templates.hints import ONE
from tilewright.templates.pointwise.copying import copy_bits

_LINES, _K = 1, 2


def layout_of(matrix: Spec) -> Layout:
    fast, strides = _fast_axis(matrix), moving_strides(matrix)
    slow, vector = _LINES + _K - fast, ALIGNMENT // matrix.dtype.itemsize
    in_vectors = gcd(strides[0], strides[slow], matrix.shape[fast]) % vector == 0
    apart = matrix.shape[slow] == 1 or strides[slow] >= matrix.shape[fast]
    if matrix.aligned and strides[fast] == 1 and in_vectors and apart and matrix.numel:
        return Layout.K_MAJOR if fast == _K else Layout.LINE_MAJOR
    return Layout.UNALIGNED


def moving_strides(x: Spec) -> list[int]:
    """With 0 where there is nowhere to go, since PyTorch leaves such a stride arbitrary."""
    return [stride if size > 1 else 0 for size, stride in zip(x.shape, x.strides)]


def _fast_axis(matrix: Spec) -> int:
    _, line, k = moving_strides(matrix)
    return _LINES if line and (not k or line < k) else _K


def by_pointer(matrix: Spec) -> tuple[Any, ...]:
    fast = _fast_axis(matrix)
    vector = 1 if layout_of(matrix) is Layout.UNALIGNED else ALIGNMENT // matrix.dtype.itemsize
    strides: list[Any] = moving_strides(matrix)
    sizes: list[Any] = list(matrix.shape)
    if strides[fast] == 1:
        strides[fast], sizes[fast] = ONE, Multiple(sizes[fast], vector)
    return matrix, *[Multiple(stride, vector) for stride in strides], sizes[_LINES], sizes[_K]


def realigned(p: Planner, matrix: Spec) -> Spec:
    """The matrix, or if it is unaligned, a copy in padded rows."""
    if layout_of(matrix) is not Layout.UNALIGNED:
        return matrix
    k_major, vector = _fast_axis(matrix) == _K, ALIGNMENT // matrix.dtype.itemsize
    stored = _as_stored(matrix, k_major)
    batch, rows, width = stored.shape
    padded = p.empty((batch, rows, -(-width // vector) * vector), matrix.dtype).narrow(2, 0, width)
    return _as_stored(copy_bits(p, padded, stored), k_major)


def by_descriptor(matrix: Spec, lines: int, depth: int) -> tuple[Any, ...]:
    k_major = matrix.strides[_K] == 1 and (matrix.shape[_K] > 1 or matrix.strides[_LINES] != 1)
    stored, block = _as_stored(matrix, k_major), (lines, depth) if k_major else (depth, lines)
    return descriptor(stored, *block), int(stored.shape[0] > 1), tl.constexpr(k_major)


def _as_stored(matrix: Spec, k_major: bool) -> Spec:
    """With its fast axis last, and a batch that is broadcast cut to one."""
    return (matrix if k_major else transposed(matrix)).narrow(0, 0, matrix.shape[0] if matrix.strides[0] else 1)


def descriptor(x: Spec, rows: int, columns: int) -> Descriptor:
    batch, row, _ = moving_strides(x)
    row = row or -(-x.shape[2] // ALIGNMENT) * ALIGNMENT
    return Descriptor(x, x.shape, (batch or row, row, 1), (1, rows, columns))


def as_matrices(x: Spec) -> Spec:
    """With leading dimensions of size 1 added, to make three."""
    missing = 3 - len(x.shape)
    return Spec(x.slot, x.dtype, (1,) * missing + x.shape, (0,) * missing + x.strides, *x[4:])


def transposed(x: Spec) -> Spec:
    (batch, rows, columns), strides = x.shape, x.strides
    return Spec(x.slot, x.dtype, (batch, columns, rows), (strides[0], strides[2], strides[1]), *x[4:])


@triton.jit
def aim(matrix: tl.tuple, batch: tl.tensor, first: tl.tensor, LINES: tl.constexpr, INDEX: tl.constexpr) -> tl.tuple:
    """A cursor on one tile's lines: all that its steps along K share."""
    if len(matrix) == 3:
        cursor = (batch * matrix[1], first)
    else:
        lines = first.to(INDEX) + tl.arange(0, LINES)
        cursor = (batch.to(INDEX) * matrix[1] + lines * matrix[2], lines < matrix[4])
    return cursor


@triton.jit
def load(
    matrix: tl.tuple, cursor: tl.tuple, k: tl.tensor, DEPTH: tl.constexpr, K_FIRST: tl.constexpr, CACHE: tl.constexpr
) -> tl.tensor:
    """One step's tile, for `oriented`. What lies outside the matrix is zero."""
    if len(matrix) == 3:
        block = matrix[0].load([cursor[0], cursor[1], k] if matrix[2] else [cursor[0], k, cursor[1]])
        tile = block.reshape(block.shape[1], block.shape[2])
    else:
        ALONG: tl.constexpr = 0 if K_FIRST else 1
        depths = (k.to(cursor[0].dtype) + tl.arange(0, DEPTH)).expand_dims(1 - ALONG)
        source = matrix[0] + (cursor[0].expand_dims(ALONG) + depths * matrix[3])
        inside = cursor[1].expand_dims(ALONG) & (depths < matrix[5])
        tile = tl.load(source, inside, other=0.0, cache_modifier=CACHE)
    return tile


@triton.jit
def oriented(matrix: tl.tuple, tile: tl.tensor, K_FIRST: tl.constexpr) -> tl.tensor:
    """As [K, lines] or as [lines, K]."""
    return tl.trans(tile) if len(matrix) == 3 and matrix[2] == K_FIRST else tile
