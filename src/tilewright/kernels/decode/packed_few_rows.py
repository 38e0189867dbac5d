"""`few_rows` for packed weights. A program loads its first weights while the kernel before it still runs."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import Any

import triton
import triton.language as tl

from tilewright.core import Planner, Spec
from tilewright.core.sizes import minimum
from tilewright.kernels.decode.layers import Layers, added, lines_of, of_tile
from tilewright.kernels.decode.packed_layers import packed_layers_of, tensors_of
from tilewright.kernels.gemm import packed_rows
from tilewright.kernels.gemm.packed import Packed, PackedOperand
from tilewright.kernels.gemm.product import index_dtype
from tilewright.kernels.hints import next_power_of_2, register_budget
from tilewright.kernels.lang.dependent_launch import release_successor, wait_for_predecessor

X = {"lines": 32, "warps": 8, "regs": 255}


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
        if len(layers.addends) > 0:
            at = line[:, None] + row[None, :] * (width * adds_rows)
            totals = added(
                totals, [tl.load(of_tile(addend, firsts, tile) + at, is_inside) for addend in layers.addends]
            )
        result = totals[0] if GATE is None else GATE(*totals)
        out = of_tile(layers.outs, firsts, tile) + line[:, None] + row[None, :] * width
        tl.store(out, result.to(x.dtype.element_ty), is_inside)


def launch(
    p: Planner, outs: Sequence[Spec], x: Spec, weights: Sequence[Packed], addends: Sequence[Spec], gate: Any
) -> None:
    """Every tensor is contiguous, and the weights' rows are aligned. With a `gate`, two weights make one result."""
    rows, lines = prod(x.shape[:-1]), max(X["lines"] // (2 if gate else 1), 16)
    w, layers, tiles = packed_layers_of(p.target, outs, weights, addends, lines, bool(gate))
    p.release_early()
    p.launch(
        tilewright_packed_few_rows_product,
        (minimum(tiles, p.target.max_grid[0]),),
        x,
        rows,
        w,
        layers,
        int(bool(addends) and len(addends[0].shape) > 1),
        tiles,
        GATE=gate,
        DEPTH=int(x.shape[-1]),
        ROWS=max(next_power_of_2(int(rows)), 8),
        LINES=lines,
        WARPS=X["warps"],
        INDEX=index_dtype(weights),
        num_warps=X["warps"],
        options=register_budget(p.target, X["regs"]),
    )
