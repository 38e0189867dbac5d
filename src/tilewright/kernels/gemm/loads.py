"""How the kernel reads an operand, which matrices.py passes as one of:

(POINTER, pointer, three strides, lines, K), and then an index if its lines are gathered
(TMA, K_MAJOR, descriptor, the step between batches)
(PACKED, K_MAJOR, what packed.decode takes...)
"""

from __future__ import annotations

import triton
import triton.language as tl

from tilewright.kernels.gemm.packed import decode

POINTER, TMA, PACKED = map(tl.constexpr, range(3))
RAGGED_LIMIT = tl.constexpr(2**30)


@triton.jit
def ragged_place(span: tl.tuple, row: tl.tensor) -> tl.tuple:
    """A ragged descriptor's first three coordinates, for a row of the span.

    The span is slid to the very end of the third dimension, so that the hardware's own bounds check cuts it off.
    The other two bring the address back.
    """
    return tl.cast(RAGGED_LIMIT, tl.int32), span[0] + span[1], RAGGED_LIMIT - span[1] + row


@triton.jit
def through(index: tl.tensor, rows: tl.tensor, inside: tl.tensor) -> tl.tensor:
    """See matrices.Indexed."""
    return tl.load(index + rows, inside, other=0).to(rows.dtype) if index.dtype.is_ptr() else rows // index


@triton.jit
def aim(
    matrix: tl.tuple,
    batch: tl.tensor,
    first: tl.tensor,
    line_span: tl.tuple,
    depth_span: tl.tuple,
    LINES: tl.constexpr,
    INDEX: tl.constexpr,
) -> tl.tuple:
    """A cursor on one tile's lines: all that its steps along K share."""
    if matrix[0] == PACKED:
        cursor = (batch.to(INDEX), first)  # type: tl.tuple
    elif matrix[0] == POINTER:
        lines = first.to(INDEX) + tl.arange(0, LINES)
        inside = lines < (line_span[1] if len(line_span) > 0 else matrix[5])
        if len(line_span) > 0:
            lines = lines + line_span[0]
        if len(matrix) > 7:
            lines = through(matrix[7], lines, inside)
            inside = inside & (lines >= 0) & (lines < matrix[5])
        cursor = (batch.to(INDEX), lines, inside) + depth_span
    elif len(line_span) > 0:
        cursor = ragged_place(line_span, first)
    elif len(depth_span) > 0:
        cursor = ragged_place(depth_span, 0) + (first,)
    else:
        cursor = (batch * matrix[3], first)
    return cursor


@triton.jit
def load(
    matrix: tl.tuple,
    cursor: tl.tuple,
    k: tl.tensor,
    LINES: tl.constexpr,
    TILING: tl.constexpr,
    K_FIRST: tl.constexpr,
    DTYPE: tl.constexpr,
    CACHE: tl.constexpr,
    EVICTION: tl.constexpr,
) -> tl.tensor:
    """One step's tile, for `oriented`. What lies outside the matrix or the span is zero."""
    DEPTH: tl.constexpr = TILING.depth
    if matrix[0] == PACKED:
        if matrix[1]:
            tile = decode(matrix[2:], cursor + (k,), LINES, DEPTH, TILING.shuffled, DTYPE, CACHE)
        else:
            tile = decode(matrix[2:], (cursor[0], k, cursor[1]), DEPTH, LINES, False, DTYPE, CACHE)
    elif matrix[0] == POINTER:
        ALONG: tl.constexpr = 0 if K_FIRST else 1
        depths = (k.to(cursor[0].dtype) + tl.arange(0, DEPTH)).expand_dims(1 - ALONG)
        tile = by_pointer(matrix, cursor, depths, ALONG, CACHE, EVICTION)
    else:
        if len(cursor) == 4:
            block = matrix[2].load([cursor[0], cursor[1], cursor[2] + k, cursor[3]])
        elif len(cursor) == 3:
            block = matrix[2].load([cursor[0], cursor[1], cursor[2], k])
        elif len(matrix[2].block_shape) == 4:  # two matrices, read a line from each in turn
            block = matrix[2].load([cursor[0], cursor[1] // 2, 0, k])
        else:
            block = matrix[2].load([cursor[0], cursor[1], k] if matrix[1] else [cursor[0], k, cursor[1]])
        tile = block.reshape(LINES, DEPTH) if matrix[1] else block.reshape(DEPTH, LINES)
    return tile


@triton.jit
def by_pointer(
    matrix: tl.tuple,
    cursor: tl.tuple,
    depths: tl.tensor,
    ALONG: tl.constexpr,  # the axis of K
    CACHE: tl.constexpr,
    EVICTION: tl.constexpr,
) -> tl.tensor:
    inside = cursor[2].expand_dims(ALONG) & (depths < (cursor[4] if len(cursor) > 3 else matrix[6]))
    if len(cursor) > 3:
        depths = depths + cursor[3]
    # Strides are applied here: a persistent loop forgets the alignment of what it carries, and loads nothing ahead.
    offsets = (cursor[0] * matrix[2] + cursor[1] * matrix[3]).expand_dims(ALONG) + depths * matrix[4]
    return tl.load(matrix[1] + offsets, inside, other=0.0, cache_modifier=CACHE, eviction_policy=EVICTION)


@triton.jit
def oriented(matrix: tl.tuple, tile: tl.tensor, K_FIRST: tl.constexpr) -> tl.tensor:
    """As [K, lines] or as [lines, K]."""
    return tl.trans(tile) if matrix[0] != POINTER and matrix[1] == K_FIRST else tile
