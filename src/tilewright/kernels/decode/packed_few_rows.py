"""`few_rows` for packed weights. A program loads its first weights while the kernel before it still runs."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import Any

import triton
import triton.language as tl

from tilewright.core import Planner, Spec
from tilewright.kernels.decode import packed_rows
from tilewright.kernels.decode.layers import Layers, addends_have_rows, lines_of, of_tile, result_of
from tilewright.kernels.decode.packed_layers import fitting_warps, packed_layers_of, tensors_of
from tilewright.kernels.gemm.packed import Packed, PackedOperand
from tilewright.kernels.gemm.product import operands_index_dtype
from tilewright.kernels.hints import register_budget
from tilewright.kernels.lang.dependent_launch import release_successor, wait_for_predecessor
from tilewright.kernels.lang.grid import capped_grid


@triton.jit
def tilewright_packed_few_rows_product(
    x: tl.tensor,
    rows: tl.tensor,
    w: PackedOperand,
    layers: Layers,
    adds_rows: tl.tensor,  # 1 if an addend has a row for each of x's, and 0 if it is a bias
    tiles: tl.tensor,
    GATE: tl.constexpr,
    DEPTH: tl.constexpr,
    ROWS: tl.constexpr,
    LINES: tl.constexpr,
    WARPS: tl.constexpr,
    INDEX: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    release_successor(PDL)
    for tile in tl.range(tl.program_id(0), tiles, tl.num_programs(0), num_stages=1):
        firsts, row, tensors = layers.first_tiles, tl.arange(0, ROWS), tensors_of(layers, tile)
        line, width = lines_of(layers, tile, LINES)
        stored = packed_rows.by_thread(tl.minimum(line, width - 1).to(INDEX), WARPS)
        fetched = [packed_rows.fetch_step(w, each, 0, stored, 0, DEPTH, WARPS) for each in tensors]
        wait_for_predecessor(PDL)

        x_row = packed_rows.by_thread(row, WARPS)
        totals = packed_rows.products(
            (w, w), tensors, fetched, 0, stored, x + x_row * DEPTH, x_row < rows, 0, DEPTH, WARPS
        )
        is_inside = (line < width)[:, None] & (row < rows)[None, :]
        at = line[:, None] + row[None, :] * (width * adds_rows)
        addends = [tl.load(of_tile(addend, firsts, tile) + at, is_inside) for addend in layers.addends]
        result = result_of(totals, addends, GATE)
        out = of_tile(layers.outs, firsts, tile) + line[:, None] + row[None, :] * width
        tl.store(out, result.to(x.dtype.element_ty), is_inside)


def launch(
    p: Planner, outs: Sequence[Spec], x: Spec, weights: Sequence[Packed], addends: Sequence[Spec], gate: Any
) -> None:
    """Every tensor is contiguous, and the weights' rows are aligned. With a `gate`, two weights make one result."""
    rows = prod(x.shape[:-1])
    lines, warps, registers = _tile(rows, sum([w.shape[1] for w in weights]), weights[0].packing.bits, p.target.cores)
    lines, warps = lines // (2 if gate else 1), fitting_warps(p.target, warps)
    w, layers, tiles = packed_layers_of(p.target, outs, weights, addends, lines, bool(gate))
    p.release_early()
    p.launch(
        tilewright_packed_few_rows_product,
        capped_grid(p, tiles),
        x,
        rows,
        w,
        layers,
        int(addends_have_rows(addends)),
        tiles,
        GATE=gate,
        DEPTH=int(x.shape[-1]),
        ROWS=8 if rows <= 8 else 16 if rows <= 16 else 32,
        LINES=lines,
        WARPS=warps,
        INDEX=operands_index_dtype(weights),
        num_warps=warps,
        options=register_budget(p.target, registers),
    )


def _tile(rows: int, width: int, bits: int, sms: int) -> tuple[int, int, int]:
    """A program's lines of all operands, its warps and a thread's registers. They were timed on an H100.

    Every program reads all of x, so more rows need more lines. A narrow layer needs more warps to fill the SMs.
    """
    is_wide = width > 32 * sms
    if rows <= 16:
        return 32, 8 if is_wide else 16, 128
    return (32, 16, 128) if bits == 8 else (64 if is_wide else 32, 8, 255)
