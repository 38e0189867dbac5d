"""The template's products that load packed weights straight into registers: of one row, and of a few."""

from __future__ import annotations

import triton
import triton.language as tl

from tilewright.kernels.gemm import packed, packed_row, packed_rows


@triton.jit
def accumulate_packed_row(
    x: tl.tuple, x_cursor: tl.tuple, weights: tl.tuple, cursor: tl.tuple, split: tl.tensor, TILING: tl.constexpr
) -> tl.tuple:
    """K is a constant and the steps are unrolled, since masks and addresses would take a third of the instructions."""
    VECTOR: tl.constexpr = TILING.vector
    BLOCK_K: tl.constexpr = TILING.block_k
    DEPTH: tl.constexpr = TILING.depth
    STEPS: tl.constexpr = TILING.steps
    WARPS: tl.constexpr = BLOCK_K // (32 * VECTOR)
    EACH: tl.constexpr = 8 if weights[0].how.format == "mxfp4" else packed_row.CARRIED  # its scales load as bytes
    batch, rows = cursor.outer[0], _stored_rows(weights[0], cursor, TILING.block_n)[:, None]
    row = x.pointer + (x_cursor.batch * x.batch_stride + x_cursor.lines * x.line_stride)[:, None]
    totals = [packed_row.no_sums(WARPS, TILING.block_n) for _ in weights]  # type: tl.tuple
    for step in tl.static_range(STEPS):
        k = (split * STEPS + step) * BLOCK_K
        columns = k + tl.arange(0, 32 * WARPS)[:, None] * VECTOR
        vectors = packed_row.load_vectors(row + columns, x_cursor.in_lines[:, None] & (columns < DEPTH), VECTOR)
        operand, added = packed_row.row_operand(vectors, WARPS, 128 // VECTOR, EACH), ()  # type: tl.tensor, tl.tuple
        for i in tl.static_range(len(totals)):
            w = packed.fetch(
                weights[i], weights[i].tensors, batch, rows, True, k, DEPTH, BLOCK_K, VECTOR, True, False, ""
            )
            tile = packed.weights_of(weights[i], weights[i].tensors, w, operand.dtype)
            added = added + (packed_row.add_products(totals[i], tile, operand, EACH),)
        totals = added
    return [packed_row.line_sums(total)[None, :] for total in totals]


@triton.jit
def accumulate_packed_rows(
    x: tl.tuple, x_cursor: tl.tuple, weights: tl.tuple, cursor: tl.tuple, split: tl.tensor, TILING: tl.constexpr
) -> tl.tuple:
    WARPS: tl.constexpr = TILING.block_k // (4 * TILING.vector)
    start = split * TILING.steps * TILING.block_k
    batch, end = cursor.outer[0], tl.minimum(start + TILING.steps * TILING.block_k, TILING.depth)
    rows = packed_rows.by_thread(_stored_rows(weights[0], cursor, TILING.block_n), WARPS)
    fetched = [packed_rows.fetch_step(w, w.tensors, batch, rows, start, end, WARPS) for w in weights]
    x_rows = x.pointer + (
        x_cursor.batch * x.batch_stride + packed_rows.by_thread(x_cursor.lines, WARPS) * x.line_stride
    )
    in_x, tensors = packed_rows.by_thread(x_cursor.in_lines, WARPS), [w.tensors for w in weights]
    totals = packed_rows.products(weights, tensors, fetched, batch, rows, x_rows, in_x, start, end, WARPS)
    return [tl.trans(total) for total in totals]


@triton.jit
def _stored_rows(w: tl.tuple, cursor: tl.tuple, LINES: tl.constexpr) -> tl.tensor:
    """Lines past the last repeat it, which spares a mask."""
    return packed.stored_rows(w, tl.minimum(cursor.line + tl.arange(0, LINES), w.rows - 1)).to(cursor.outer[0].dtype)
