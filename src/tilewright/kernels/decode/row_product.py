"""Linear layers of a single row, with the norms and the residual sum before them, in one launch.

A program holds a few whole lines of weights in registers, and loads them while the kernel before it still runs. Each
program computes the norms again, which takes less time than a launch of their own.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from tilewright.core import Planner, Spec, cdiv
from tilewright.core.sizes import maximum, minimum
from tilewright.kernels.decode.layers import Layers, added, layers_of, lines_of, of_tile, result_of
from tilewright.kernels.decode.norm import Norm, inverse_rms, normalized
from tilewright.kernels.hints import EVICT_FIRST, index_dtype
from tilewright.kernels.lang.casts import round_to
from tilewright.kernels.lang.dependent_launch import release_successor, wait_for_predecessor
from tilewright.kernels.lang.grid import capped_grid

MAX_DEPTH = 32768  # a longer line does not fit in registers
# Timed on an H100, in the replayed steps of five models.
_WARPS, _CHUNKS_PER_LINE = (2, 4, 8, 16), 3  # a longer line gets more warps
_VECTORS_PER_THREAD, _MAX_LINES = 16, 8  # of weights
_WARPS_PER_SM, _TILES_PER_PROGRAM = 16, 8


class Row(NamedTuple):
    """The products take `norm(norm(x) + residual)`, less the parts that are None."""

    x: Any
    inner_weight: Any
    residual: Any
    outer_weight: Any
    summed: Any  # gets the value inside the outer norm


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
    weights = _load_weights(layers, tl.program_id(0), tiles, DEPTH, LINES, CHUNK, INDEX)
    inner_weight = load_chunks(row.inner_weight, True, DEPTH, CHUNK, "")
    outer_weight = load_chunks(row.outer_weight, True, DEPTH, CHUNK, "")
    wait_for_predecessor(PDL)

    x, rstd = prologue(row, inner_weight, outer_weight, norm, DEPTH, CHUNK)
    for tile in tl.range(tl.program_id(0), tiles, tl.num_programs(0), num_stages=1):
        firsts = layers.first_tiles
        line, width = lines_of(layers, tile, LINES)
        addends = [tl.load(of_tile(addend, firsts, tile) + line, line < width) for addend in layers.addends]
        by_thread = [_dot_by_thread(w, x, row.x.dtype.element_ty, VECTOR) for w in weights]
        weights = _load_weights(layers, tile + tl.num_programs(0), tiles, DEPTH, LINES, CHUNK, INDEX)
        totals = [tl.sum(sums, 1) * rstd for sums in by_thread]
        result = result_of(totals, addends, GATE)
        tl.store(of_tile(layers.outs, firsts, tile) + line, result.to(row.x.dtype.element_ty), line < width)


@triton.jit
def _load_weights(
    layers: Layers,
    tile: tl.tensor,
    tiles: tl.tensor,
    DEPTH: tl.constexpr,
    LINES: tl.constexpr,
    CHUNK: tl.constexpr,
    INDEX: tl.constexpr,
) -> tl.tuple:
    line, width = lines_of(layers, tile, LINES)
    PER_WORD: tl.constexpr = 2 if layers.weights[0][0].dtype.element_ty.is_int() else 1
    starts = tl.minimum(line, width - 1).to(INDEX)[:, None] * (DEPTH // PER_WORD)
    return [
        load_chunks(
            of_tile(w, layers.first_tiles, tile) + starts,
            tile < tiles,
            DEPTH // PER_WORD,
            CHUNK // PER_WORD,
            EVICT_FIRST,
        )
        for w in layers.weights
    ]


@triton.jit
def load_chunks(
    start: tl.tensor | None, valid: tl.tensor, DEPTH: tl.constexpr, CHUNK: tl.constexpr, EVICTION: tl.constexpr
) -> tl.tuple:
    chunks = ()  # type: tl.tuple
    if start is not None:
        for first in tl.static_range(0, DEPTH, CHUNK):
            column = first + tl.arange(0, CHUNK)[None, :]
            if first + CHUNK <= DEPTH:
                chunks = chunks + (tl.load(start + column, valid, eviction_policy=EVICTION),)
            else:
                chunks = chunks + (tl.load(start + column, (column < DEPTH) & valid, 0, eviction_policy=EVICTION),)
    return chunks


@triton.jit
def prologue(
    row: Row, inner_weight: tl.tuple, outer_weight: tl.tuple, norm: Norm, DEPTH: tl.constexpr, CHUNK: tl.constexpr
) -> tl.tuple:
    """Return the row, and a factor for its products. That factor finishes the outer norm, which so never rounds."""
    DTYPE: tl.constexpr = row.x.dtype.element_ty
    x = [chunk.to(tl.float32) for chunk in load_chunks(row.x, True, DEPTH, CHUNK, "")]  # type: tl.tuple
    residual, rstd = load_chunks(row.residual, True, DEPTH, CHUNK, ""), tl.full((1,), 1, tl.float32)
    if row.inner_weight is not None:
        inner_rstd, normed = inverse_rms(_squares(x), DEPTH, norm), ()  # type: tl.tensor, tl.tuple
        for i in tl.static_range(len(x)):
            normed = normed + (normalized(x[i], inner_rstd, inner_weight[i], norm, DTYPE),)
        x = normed
    if row.residual is not None:
        x = [round_to(chunk, DTYPE) for chunk in added(x, residual)]
        if tl.program_id(0) == 0:
            for i in tl.static_range(len(x)):
                column = i * CHUNK + tl.arange(0, CHUNK)[None, :]
                tl.store(row.summed + column, x[i].to(DTYPE), column < DEPTH)
    if row.outer_weight is not None:
        rstd = inverse_rms(_squares(x), DEPTH, norm).reshape(1)
        weighted = ()  # type: tl.tuple
        for i in tl.static_range(len(x)):
            weighted = weighted + (x[i] * (outer_weight[i].to(tl.float32) + norm.offset),)
        x = weighted
    return x, rstd


@triton.jit
def _squares(x: tl.tuple) -> tl.tensor:
    squares = x[0] * x[0]
    for i in tl.static_range(1, len(x)):
        squares += x[i] * x[i]
    return squares


@triton.jit
def _dot_by_thread(weights: tl.tuple, x: tl.tuple, DTYPE: tl.constexpr, VECTOR: tl.constexpr) -> tl.tensor:
    LINES: tl.constexpr = weights[0].shape[0]
    THREADS: tl.constexpr = x[0].shape[1] // VECTOR
    total = tl.zeros((LINES, THREADS), tl.float32)
    for i in tl.static_range(len(x)):
        if weights[i].dtype.is_int():
            even, odd = tl.split(x[i].reshape(1, weights[i].shape[1], 2))
            low, high = _unpacked(weights[i], DTYPE)
            terms = low * even + high * odd
        else:
            terms = weights[i].to(tl.float32) * x[i]
        total += tl.sum(terms.reshape(LINES, THREADS, terms.shape[1] // THREADS), 2)
    return total


@triton.jit
def _unpacked(words: tl.tensor, DTYPE: tl.constexpr) -> tl.tuple:
    if DTYPE.is_bf16():
        pair = [bits.to(tl.float32, bitcast=True) for bits in (words << 16, words & -65536)]
    else:
        pair = [bits.to(tl.int16).to(DTYPE, bitcast=True).to(tl.float32) for bits in (words, words >> 16)]
    return pair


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
    # Across the loop's steps, the compiler would give each 16-bit weight a register of its own.
    if row.x.dtype.itemsize == 2 and depth % 2 == 0 and all([w.aligned for w in weights]):
        weights = [w._replace(dtype=torch.int32) for w in weights]

    layers, tiles = layers_of(outs, weights, addends, lines, is_gated=bool(gate))
    # Early programs land unevenly on the SMs. A large product has several waves, of which the later ones even that out.
    programs = maximum(p.target.cores * max(_WARPS_PER_SM // warps, 1), cdiv(tiles, _TILES_PER_PROGRAM))
    p.release_early()
    p.launch(
        tilewright_row_product,
        capped_grid(p, minimum(programs, tiles)),
        row,
        norm,
        layers,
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
