"""Linear layers of a few rows, in one launch.

A program takes a few whole lines of weights, which it brings into L2 while the kernel before it still runs. Its warps
share out each step's columns, so even a narrow layer has a program for every SM and needs no second launch.
"""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import Any, NamedTuple

import triton
import triton.language as tl

from tilewright.core import Planner, Spec
from tilewright.kernels.decode.layers import Layers, addends_have_rows, layers_of, lines_of, of_tile, result_of
from tilewright.kernels.hints import index_dtype
from tilewright.kernels.lang.dependent_launch import prefetch, release_successor, wait_for_predecessor
from tilewright.kernels.lang.grid import capped_grid

MAX_ROWS = 32
_WARPS = 4
_PREFETCHED_COLUMNS = 1024  # with four times as many, early programs push each other's weights out of L2


class _Tile(NamedTuple):
    lines: int
    columns: int  # of a warp in one step
    stages: int


# Timed on an H100. Every program reads all of x, so more rows need more lines.
_NARROW, _WIDE = _Tile(16, 128, 3), _Tile(32, 64, 5)


@triton.jit
def tilewright_few_rows_product(
    x: tl.tensor,
    rows: tl.tensor,
    layers: Layers,
    adds_rows: tl.tensor,  # 1 if an addend has a row for each of x's, and 0 if it is a bias
    tiles: tl.tensor,
    GATE: tl.constexpr,
    DEPTH: tl.constexpr,
    ROWS: tl.constexpr,
    LINES: tl.constexpr,
    SLICES: tl.constexpr,  # of a step's columns, one for each warp
    SLICE: tl.constexpr,
    PIECE: tl.constexpr,  # the columns that each thread prefetches
    INDEX: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    release_successor(PDL)
    for tile in tl.range(tl.program_id(0), tiles, tl.num_programs(0), num_stages=1):
        firsts, row = layers.first_tiles, tl.arange(0, ROWS)
        line, width = lines_of(layers, tile, LINES)
        starts = [of_tile(w, firsts, tile) + tl.minimum(line, width - 1).to(INDEX) * DEPTH for w in layers.weights]
        if PIECE > 0:
            for i in tl.static_range(len(starts)):
                prefetch(starts[i][:, None] + tl.arange(0, SLICES * 32 // LINES)[None, :] * PIECE, PIECE * 2, PDL)
        wait_for_predecessor(PDL)

        is_inside = (line < width)[:, None] & (row < rows)[None, :]
        at = line[:, None] + row[None, :] * (width * adds_rows)
        addends = [tl.load(of_tile(addend, firsts, tile) + at, is_inside) for addend in layers.addends]
        totals = [_total(sums) for sums in _sums_by_slice(starts, x, rows, DEPTH, ROWS, SLICES, SLICE)]
        result = result_of(totals, addends, GATE)
        out = of_tile(layers.outs, firsts, tile) + line[:, None] + row[None, :] * width
        tl.store(out, result.to(x.dtype.element_ty), is_inside)


@triton.jit
def _sums_by_slice(
    starts: tl.tuple,
    x: tl.tensor,
    rows: tl.tensor,
    DEPTH: tl.constexpr,
    ROWS: tl.constexpr,
    SLICES: tl.constexpr,
    SLICE: tl.constexpr,
) -> tl.tuple:
    """[slices, lines, rows] for each operand."""
    STEP: tl.constexpr = SLICES * SLICE
    row, columns = (
        tl.arange(0, ROWS)[None, None, :],
        tl.arange(0, SLICES)[:, None] * SLICE + tl.arange(0, SLICE)[None, :],
    )
    sums = [tl.zeros((SLICES, start.shape[0], ROWS), tl.float32) for start in starts]  # type: tl.tuple
    for first in range(0, DEPTH, STEP):
        column = first + columns
        is_inside = column < (DEPTH if DEPTH % STEP else first + STEP)
        xs = tl.load(x + row * DEPTH + column[:, :, None], (row < rows) & is_inside[:, :, None], 0.0)
        stepped = ()  # type: tl.tuple
        for i in tl.static_range(len(starts)):
            w = tl.load(starts[i][None, :, None] + column[:, None, :], is_inside[:, None, :], 0.0)
            stepped = stepped + (tl.dot(w, xs, sums[i]),)
        sums = stepped
    return sums


@triton.jit
def _total(sums: tl.tensor) -> tl.tensor:
    """Adds the four slices. `tl.sum` across warps takes four times the instructions of this one change of layout."""
    even, odd = tl.split(sums.permute(1, 2, 0).reshape(sums.shape[1], sums.shape[2], 2, 2))
    first, second = tl.split(even + odd)
    return first + second


def launch(
    p: Planner, outs: Sequence[Spec], x: Spec, weights: Sequence[Spec], addends: Sequence[Spec], gate: Any
) -> None:
    """Every tensor is contiguous, and of a 16-bit dtype. With a `gate`, two weights make one result."""
    rows, depth = prod(x.shape[:-1]), int(x.shape[-1])
    tile_rows = 16 if rows <= 16 else 32
    lines, columns, stages = _NARROW if tile_rows == 16 and depth % (_WARPS * _NARROW.columns) == 0 else _WIDE
    stage_bytes = (tile_rows + lines * (2 if gate else 1)) * _WARPS * columns * x.dtype.itemsize
    layers, tiles = layers_of(outs, weights, addends, lines, is_gated=bool(gate))
    in_vectors = depth % 8 == 0 and all([w.aligned for w in weights])
    piece = min(depth, _PREFETCHED_COLUMNS) * lines // (_WARPS * 32) // 8 * 8 if in_vectors else 0
    p.release_early()
    p.launch(
        tilewright_few_rows_product,
        capped_grid(p, tiles),
        x,
        rows,
        layers,
        int(addends_have_rows(addends)),
        tiles,
        GATE=gate,
        DEPTH=depth,
        ROWS=tile_rows,
        LINES=lines,
        SLICES=_WARPS,
        SLICE=columns,
        PIECE=piece,
        INDEX=index_dtype(0, weights),
        num_warps=_WARPS,
        options=(("num_stages", min(stages, p.target.shared_bytes // stage_bytes + 1)),),
    )
