"""Linear layers of a single row, with the norms and the residual sum before them, in one launch.

A program holds a few whole lines of weights in registers, and loads them while the kernel before it still runs. Each
program computes the norms again, which takes less time than a launch of their own.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import triton
import triton.language as tl

from tilewright.core import Planner, Spec, cdiv
from tilewright.kernels.decode.norm import Norm, inverse_rms, normalized
from tilewright.kernels.hints import EVICT_FIRST, index_dtype
from tilewright.kernels.lang.casts import round_to
from tilewright.kernels.lang.dependent_launch import release_successor, wait_for_predecessor

MAX_DEPTH = 32768  # a longer line does not fit in registers
_WARPS = (2, 4, 8, 16)
_CHUNKS_PER_LINE = 4  # a longer line gets more warps
_VECTORS_PER_THREAD = 8  # of weights
_MAX_LINES = 8


class Row(NamedTuple):
    """The products take `norm(norm(x) + residual)`, less the parts that are None."""

    x: Any
    inner_weight: Any
    residual: Any
    outer_weight: Any
    summed: Any  # gets the value inside the outer norm


class Layers(NamedTuple):
    """Each of the last four has an item for each result. A gated result has two operands, and any other has one."""

    weights: Any  # for each operand, an item for each result
    addends: Any  # likewise, or empty
    outs: Any
    widths: Any
    first_tiles: Any


@triton.jit
def tilewright_row_product(
    row: Row,
    norm: Norm,
    layers: Layers,
    tiles: tl.tensor,
    GATE: tl.constexpr,
    DEPTH: tl.constexpr,
    LINES: tl.constexpr,
    CHUNK: tl.constexpr,  # a vector for each thread
    VECTOR: tl.constexpr,
    INDEX: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    release_successor(PDL)
    for tile in tl.range(tl.program_id(0), tiles, tl.num_programs(0), num_stages=1):
        firsts = layers.first_tiles
        width = _of_tile(layers.widths, firsts, tile)
        line = (tile - _of_tile(firsts, firsts, tile)) * LINES + tl.arange(0, LINES)
        starts = tl.minimum(line, width - 1).to(INDEX)[:, None] * DEPTH
        weights = [_load_chunks(_of_tile(w, firsts, tile) + starts, DEPTH, CHUNK, EVICT_FIRST) for w in layers.weights]
        inner_weight = _load_chunks(row.inner_weight, DEPTH, CHUNK, "")
        outer_weight = _load_chunks(row.outer_weight, DEPTH, CHUNK, "")
        wait_for_predecessor(PDL)

        addends = [tl.load(_of_tile(addend, firsts, tile) + line, line < width) for addend in layers.addends]
        x = _prologue(row, inner_weight, outer_weight, norm, tile == 0, DEPTH, CHUNK)
        totals = [_dot(w, x, VECTOR) for w in weights]
        if len(addends) > 0:
            totals = _added(totals, addends)
        result = totals[0] if GATE is None else GATE(*totals)
        tl.store(_of_tile(layers.outs, firsts, tile) + line, result.to(row.x.dtype.element_ty), line < width)


@triton.jit
def _of_tile(items: tl.tuple, first_tiles: tl.tuple, tile: tl.tensor) -> tl.tensor:
    item = items[0]
    for i in tl.static_range(1, len(items)):
        item = tl.where(tile >= first_tiles[i], items[i], item)
    return item


@triton.jit
def _load_chunks(start: tl.tensor | None, DEPTH: tl.constexpr, CHUNK: tl.constexpr, EVICTION: tl.constexpr) -> tl.tuple:
    chunks = ()  # type: tl.tuple
    if start is not None:
        for first in tl.static_range(0, DEPTH, CHUNK):
            column = first + tl.arange(0, CHUNK)[None, :]
            if first + CHUNK <= DEPTH:
                chunks = chunks + (tl.load(start + column, eviction_policy=EVICTION),)
            else:
                chunks = chunks + (tl.load(start + column, column < DEPTH, 0.0, eviction_policy=EVICTION),)
    return chunks


@triton.jit
def _prologue(
    row: Row,
    inner_weight: tl.tuple,
    outer_weight: tl.tuple,
    norm: Norm,
    stores: tl.tensor,
    DEPTH: tl.constexpr,
    CHUNK: tl.constexpr,
) -> tl.tuple:
    DTYPE: tl.constexpr = row.x.dtype.element_ty
    x = [chunk.to(tl.float32) for chunk in _load_chunks(row.x, DEPTH, CHUNK, "")]  # type: tl.tuple
    residual = _load_chunks(row.residual, DEPTH, CHUNK, "")
    if row.inner_weight is not None:
        x = _normalized(x, inner_weight, norm, DEPTH, DTYPE)
    if row.residual is not None:
        x = [round_to(chunk, DTYPE) for chunk in _added(x, residual)]
        for i in tl.static_range(len(x)):
            column = i * CHUNK + tl.arange(0, CHUNK)[None, :]
            tl.store(row.summed + column, x[i].to(DTYPE), stores & (column < DEPTH))
    if row.outer_weight is not None:
        x = _normalized(x, outer_weight, norm, DEPTH, DTYPE)
    return x


@triton.jit
def _added(left: tl.tuple, right: tl.tuple) -> tl.tuple:
    sums = ()  # type: tl.tuple
    for i in tl.static_range(len(left)):
        sums = sums + (left[i] + right[i].to(tl.float32),)
    return sums


@triton.jit
def _normalized(x: tl.tuple, weight: tl.tuple, norm: Norm, DEPTH: tl.constexpr, DTYPE: tl.constexpr) -> tl.tuple:
    squares = x[0] * x[0]
    for i in tl.static_range(1, len(x)):
        squares += x[i] * x[i]
    rstd, chunks = inverse_rms(squares, DEPTH, norm), ()  # type: tl.tensor, tl.tuple
    for i in tl.static_range(len(x)):
        chunks = chunks + (normalized(x[i], rstd, weight[i], norm, DTYPE),)
    return chunks


@triton.jit
def _dot(weights: tl.tuple, x: tl.tuple, VECTOR: tl.constexpr) -> tl.tensor:
    """Each thread first sums its own vectors."""
    VECTORS: tl.constexpr = (weights[0].shape[0], weights[0].shape[1] // VECTOR, VECTOR)
    total = tl.zeros(VECTORS[:2], tl.float32)
    for i in tl.static_range(len(x)):
        total += tl.sum((weights[i].to(tl.float32) * x[i]).reshape(VECTORS), 2)
    return tl.sum(total, 1)


def launch(
    p: Planner,
    outs: Sequence[Spec],
    row: Row,
    norm: Norm,
    weights: Sequence[Spec],
    addends: Sequence[Spec],
    gate: Any,
) -> None:
    """Every tensor is contiguous. With a `gate`, two weights make one result."""
    depth, vector = int(row.x.shape[-1]), p.target.vector_bytes // row.x.dtype.itemsize
    lines, warps = _tile(p, depth, vector, operands=2 if gate else 1)
    widths = [out.shape[-1] for out in outs]
    *first_tiles, tiles = accumulate([cdiv(width, lines) for width in widths], initial=0)

    def by_operand(tensors: Sequence[Spec]) -> tuple[Any, ...]:
        return tuple([(x,) for x in tensors]) if gate or not tensors else (tuple(tensors),)

    p.release_early()
    p.launch(
        tilewright_row_product,
        (min(tiles, p.target.max_grid[0]),),
        row,
        norm,
        Layers(by_operand(weights), by_operand(addends), tuple(outs), tuple(widths), tuple(first_tiles)),
        tiles,
        GATE=gate,
        DEPTH=depth,
        LINES=lines,
        CHUNK=warps * p.target.warp_size * vector,
        VECTOR=vector,
        INDEX=index_dtype(0, weights),
        num_warps=warps,
    )


def _tile(p: Planner, depth: int, vector: int, operands: int) -> tuple[int, int]:
    """Returns a program's lines of each operand, and its warps."""
    vectors = cdiv(depth, vector * p.target.warp_size)
    warps = next((count for count in _WARPS if vectors <= count * _CHUNKS_PER_LINE), _WARPS[-1])
    if p.target.interpreted:  # where time goes by the count of programs
        return 64, warps
    lines = min(max(_VECTORS_PER_THREAD // (cdiv(vectors, warps) * operands), 1), _MAX_LINES)
    return 1 << (lines.bit_length() - 1), warps
