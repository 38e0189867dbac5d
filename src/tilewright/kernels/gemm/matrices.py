"""A product's operands, each [batch, lines, K], as the planner sees them and passes them to loads.py."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import triton.language as tl

from tilewright.core import Descriptor, Multiple, Planner, Spec, are_multiples, cdiv
from tilewright.core.spec import ALIGNMENT
from tilewright.kernels.gemm.loads import RAGGED_LIMIT, PointerOperand, TmaOperand
from tilewright.kernels.gemm.packed import Packed, PackedOperand
from tilewright.kernels.gemm.problem import Layout
from tilewright.kernels.gemm.windows import Block, WindowOperand, Windows
from tilewright.kernels.hints import ONE
from tilewright.kernels.pointwise.copying import copy_bits
from tilewright.kernels.views import view

LINES, K = 1, 2


class Indexed(NamedTuple):
    """A tensor whose rows are reached through an index: row i is `row_index[i]`, or `i // row_index`."""

    tensor: Spec
    row_index: Spec | int | Block  # a Spec is contiguous. A Block, for an output, gives each row's offset in rows


def layout_of(matrix: Spec | Packed | Windows, ragged: int | None = None) -> Layout:
    """Groups start anywhere, so a matrix that runs along its `ragged` axis is unaligned."""
    if isinstance(matrix, Packed):
        return Layout.UNALIGNED if not matrix.aligned else Layout.K_MAJOR if matrix.k_major else Layout.LINE_MAJOR
    if isinstance(matrix, Windows):
        return Layout.UNALIGNED if matrix.vector == 1 else Layout.K_MAJOR if matrix.k_major else Layout.LINE_MAJOR
    fast, strides = _fast_axis(matrix), moving_strides(matrix)
    slow, vector = LINES + K - fast, ALIGNMENT // matrix.dtype.itemsize
    is_whole = are_multiples(vector, strides[0], strides[slow], matrix.shape[fast])
    apart = matrix.shape[slow] == 1 or strides[slow] >= matrix.shape[fast]
    if matrix.aligned and strides[fast] == 1 and is_whole and apart and matrix.numel and fast != ragged:
        return Layout.K_MAJOR if fast == K else Layout.LINE_MAJOR
    return Layout.UNALIGNED


def moving_strides(x: Spec) -> tuple[int, int, int]:
    """`hints.moving_strides` for three dimensions. It is unrolled, since each plan calls it many times."""
    (batches, rows, columns), (batch, row, column) = x.shape, x.strides
    return batch if batches > 1 else 0, row if rows > 1 else 0, column if columns > 1 else 0


def in_vectors(x: Spec) -> bool:
    """Whether each row of these matrices is contiguous, and starts and ends on a vector."""
    batch, row, column = moving_strides(x)
    return x.aligned and column == 1 and are_multiples(ALIGNMENT // x.dtype.itemsize, batch, row, x.shape[2])


def _fast_axis(matrix: Spec) -> int:
    _, line, k = moving_strides(matrix)
    return LINES if line and (not k or line < k) else K


def by_pointer(p: Planner, matrix: Spec | Indexed | Packed | Windows) -> PointerOperand | PackedOperand | WindowOperand:
    if isinstance(matrix, Windows):
        return matrix.argument()
    if isinstance(matrix, Packed):
        return matrix.argument(p.target)
    return _by_pointer(*matrix) if isinstance(matrix, Indexed) else _by_pointer(matrix)


def _by_pointer(matrix: Spec, gather: Any = None) -> PointerOperand:
    fast = _fast_axis(matrix)
    vector = 1 if layout_of(matrix) is Layout.UNALIGNED else ALIGNMENT // matrix.dtype.itemsize
    strides: list[Any] = list(moving_strides(matrix))
    sizes: list[Any] = list(matrix.shape)
    if strides[fast] == 1:
        strides[fast], sizes[fast] = ONE, Multiple(sizes[fast], vector)
    batch_stride, line_stride, k_stride = [Multiple(stride, vector) for stride in strides]
    return PointerOperand(matrix, batch_stride, line_stride, k_stride, sizes[LINES], sizes[K], gather)


def realigned(p: Planner, matrix: Spec, ragged: int | None = None, k_major: bool | None = None) -> Spec:
    """The matrix or, if it is unaligned or does not run as `k_major` asks, a copy in padded rows."""
    layout = layout_of(matrix, ragged)
    if layout is not Layout.UNALIGNED and k_major in (None, layout is Layout.K_MAJOR):
        return matrix
    if k_major is None:
        k_major = ragged == LINES if ragged else _fast_axis(matrix) == K
    stored = _as_stored(matrix, k_major)
    return _as_stored(copy_bits(p, padded_like(p, stored), stored), k_major)


def padded_like(p: Planner, x: Spec) -> Spec:
    """New matrices whose rows each start on a vector."""
    (batch, rows, width), vector = x.shape, ALIGNMENT // x.dtype.itemsize
    return p.empty((batch, rows, cdiv(width, vector) * vector), x.dtype).narrow(2, 0, width)


def by_descriptor(matrix: Spec, lines: int, block_k: int, ragged: int | None, tf32: bool = False) -> TmaOperand:
    k_major = matrix.strides[K] == 1 and (matrix.shape[K] > 1 or matrix.strides[LINES] != 1)
    stored, block = _as_stored(matrix, k_major), (lines, block_k) if k_major else (block_k, lines)
    blocks = descriptor(stored, *block, ragged=bool(ragged))
    return TmaOperand(
        blocks._replace(rounds_to_tf32=True) if tf32 else blocks, int(stored.shape[0] > 1), tl.constexpr(k_major)
    )


def can_pair(weights: Sequence[Spec | Packed]) -> bool:
    """Whether these are two halves of one K-major tensor, which a single descriptor can interleave."""
    specs = [w for w in weights if isinstance(w, Spec) and layout_of(w) is Layout.K_MAJOR]
    if len(specs) != 2:
        return False
    gate, up = specs
    return gate.offset < up.offset and gate._replace(offset=up.offset) == up


def by_paired_descriptor(gate: Spec, up: Spec, lines: int, block_k: int, interleaved: bool = True) -> TmaOperand:
    """One wide matrix instruction reads x from shared memory once, where two narrow ones would saturate it."""
    stored = _as_stored(gate, k_major=True)
    single = descriptor(stored, lines, block_k)
    (batch, rows, k), strides = single.shape, single.strides
    apart = (up.offset - gate.offset) // gate.dtype.itemsize
    if interleaved:
        paired = Descriptor(stored, (batch, rows, 2, k), (*strides[:2], apart, 1), (1, lines // 2, 2, block_k))
    else:
        paired = Descriptor(stored, (batch, 2, rows, k), (strides[0], apart, *strides[1:]), (1, 2, lines // 2, block_k))
    return TmaOperand(paired, int(batch > 1), k_major=tl.constexpr(True), paired=tl.constexpr(True))


def _as_stored(matrix: Spec, k_major: bool) -> Spec:
    """Puts the fast axis last, and cuts a broadcast batch to one matrix."""
    return (matrix if k_major else transposed(matrix)).narrow(0, 0, matrix.shape[0] if matrix.strides[0] else 1)


def descriptor(x: Spec, rows: int, columns: int, *, ragged: bool = False) -> Descriptor:
    batch, row, _ = moving_strides(x)
    row = row or cdiv(x.shape[2], ALIGNMENT) * ALIGNMENT
    if not ragged:
        return Descriptor(x, x.shape, (batch or row, row, 1), (1, rows, columns))
    # See loads.ragged_cursor. The first dimension takes RAGGED_LIMIT rows off the address, which wraps at 2**64.
    limit = RAGGED_LIMIT.value
    shape, strides = (limit + 1, limit + 1, limit, x.shape[2]), (2**64 // limit - row, row, row, 1)
    return Descriptor(x, shape, strides, (1, 1, rows, columns))


def as_matrices(x: Spec) -> Spec:
    """Adds leading dimensions of size 1, to make three."""
    missing = 3 - len(x.shape)
    return view(x, (1,) * missing + x.shape, (0,) * missing + x.strides)


def transposed(x: Spec) -> Spec:
    (batch, rows, columns), strides = x.shape, x.strides
    return view(x, (batch, columns, rows), (strides[0], strides[2], strides[1]))
