"""How the kernel reads an operand [batch, lines, K], whose lines are x's rows or the weights' columns."""

from __future__ import annotations

from typing import Any, NamedTuple

import triton
import triton.language as tl

from tilewright.kernels.gemm.packed import load_packed
from tilewright.kernels.gemm.windows import load_windows, place, window_cursor

RAGGED_LIMIT = tl.constexpr(2**30)


class PointerOperand(NamedTuple):
    pointer: Any
    batch_stride: Any
    line_stride: Any
    k_stride: Any
    lines: Any
    k: Any
    gather: Any = None  # see `gather_row_index`
    kind: Any = tl.constexpr("pointer")


class TmaOperand(NamedTuple):
    descriptor: Any
    batch_step: Any  # 0 for a matrix that the whole batch shares
    k_major: Any
    paired: Any = tl.constexpr(False)  # the descriptor interleaves the lines of two matrices
    kind: Any = tl.constexpr("tma")


class PointerCursor(NamedTuple):
    batch: Any
    lines: Any
    in_lines: Any
    k_start: Any
    k_size: Any


class BlockCursor(NamedTuple):
    """The corner of a tile that is loaded by TMA, or is packed."""

    outer: Any  # the coordinates before the matrix's own two
    line: Any
    k_start: Any


@triton.jit
def ragged_cursor(span: tl.tuple, line: tl.tensor, ALONG_K: tl.constexpr) -> tl.tuple:
    """Coordinates in a ragged descriptor, for a span of lines or of K.

    The span is shifted to the very end of its dimension, so that the hardware's bounds check cuts it off.
    The two outer coordinates shift the address back.
    """
    outer, start = (RAGGED_LIMIT, span.start + span.size), RAGGED_LIMIT - span.size
    return BlockCursor(outer, line, start) if ALONG_K else BlockCursor(outer, start + line, 0)


@triton.jit
def gather_row_index(index: tl.tensor, rows: tl.tensor, inside: tl.tensor) -> tl.tensor:
    """`index[rows]`, or for a number `rows // index`, or for a Block of windows.py each row's offset."""
    if hasattr(index, "__len__"):
        return place(index, rows.to(tl.int32))[0].to(rows.dtype)
    elif isinstance(index, tl.tensor) and index.dtype.is_ptr():
        return tl.load(index + rows, inside, other=0).to(rows.dtype)
    else:
        return rows // index


@triton.jit
def tile_cursor(
    matrix: tl.tuple,
    batch: tl.tensor,
    first: tl.tensor,
    line_span: tl.tuple,  # None unless that side is ragged
    k_span: tl.tuple,
    LINES: tl.constexpr,
    INDEX: tl.constexpr,
) -> tl.tuple:
    """The part of a tile's address that all its steps along K share."""
    if matrix.kind == "packed":
        cursor = BlockCursor((batch.to(INDEX),), first, 0)  # type: tl.tuple
    elif matrix.kind == "windows":
        cursor = window_cursor(matrix, batch, first, LINES)
    elif matrix.kind == "pointer":
        lines = first.to(INDEX) + tl.arange(0, LINES)
        inside = lines < (matrix.lines if line_span is None else line_span.size)
        if line_span is not None:
            lines = lines + line_span.start
        if matrix.gather is not None:
            lines = gather_row_index(matrix.gather, lines, inside)
            inside = inside & (lines >= 0) & (lines < matrix.lines)
        k_start, k_size = (0, matrix.k) if k_span is None else k_span
        cursor = PointerCursor(batch.to(INDEX), lines, inside, k_start, k_size)
    elif line_span is not None:
        cursor = ragged_cursor(line_span, first, False)
    elif k_span is not None and matrix.k_major:  # its spans are whole steps
        cursor = BlockCursor((0,), first, k_span.start)
    elif k_span is not None:
        cursor = ragged_cursor(k_span, first, True)
    else:
        cursor = BlockCursor((batch * matrix.batch_step,), first, 0)
    return cursor


@triton.jit
def load_tile(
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
    """One step's tile, to be passed to `oriented`. Elements outside the matrix or the span are zero."""
    BLOCK_K: tl.constexpr = TILING.block_k
    if matrix.kind == "packed":
        if matrix.k_major:
            tile = load_packed(matrix, cursor.outer + (cursor.line, k), LINES, BLOCK_K, TILING.shuffled, DTYPE, CACHE)
        else:
            tile = load_packed(matrix, cursor.outer + (k, cursor.line), BLOCK_K, LINES, False, DTYPE, CACHE)
    elif matrix.kind == "windows":
        tile = load_windows(matrix, cursor, k, BLOCK_K, 0 if K_FIRST else 1)
    elif matrix.kind == "pointer":
        K_AXIS: tl.constexpr = 0 if K_FIRST else 1
        ks = (k.to(cursor.batch.dtype) + tl.arange(0, BLOCK_K)).expand_dims(1 - K_AXIS)
        tile = load_by_pointer(matrix, cursor, ks, K_AXIS, CACHE, EVICTION)
    elif matrix.paired:
        tile = matrix.descriptor.load(cursor.outer + (cursor.line // 2, 0, k)).reshape(LINES, BLOCK_K)
    elif matrix.k_major:
        tile = matrix.descriptor.load(cursor.outer + (cursor.line, k)).reshape(LINES, BLOCK_K)
    else:
        tile = matrix.descriptor.load(cursor.outer + (cursor.k_start + k, cursor.line)).reshape(BLOCK_K, LINES)
    return tile


@triton.jit
def load_by_pointer(
    matrix: tl.tuple, cursor: tl.tuple, ks: tl.tensor, K_AXIS: tl.constexpr, CACHE: tl.constexpr, EVICTION: tl.constexpr
) -> tl.tensor:
    inside = cursor.in_lines.expand_dims(K_AXIS) & (ks < cursor.k_size)
    ks = ks + cursor.k_start
    # Strides are applied here, because a persistent loop loses the alignment of the values that it carries,
    # and would then not pipeline the load.
    starts = cursor.batch * matrix.batch_stride + cursor.lines * matrix.line_stride
    offsets = starts.expand_dims(K_AXIS) + ks * matrix.k_stride
    return tl.load(matrix.pointer + offsets, inside, other=0.0, cache_modifier=CACHE, eviction_policy=EVICTION)


@triton.jit
def oriented(matrix: tl.tuple, tile: tl.tensor, K_FIRST: tl.constexpr) -> tl.tensor:
    """The tile as [K, lines] or as [lines, K]."""
    IS_ORIENTED: tl.constexpr = matrix.kind == "pointer" or matrix.kind == "windows"
    return tl.trans(tile) if not IS_ORIENTED and matrix.k_major == K_FIRST else tile
