"""`row_product` for packed weights."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import triton
import triton.language as tl

from tilewright.core import Planner, Spec, are_multiples, cdiv
from tilewright.core.sizes import minimum
from tilewright.kernels.decode.layers import Layers, lines_of, of_tile, result_of
from tilewright.kernels.decode.norm import Norm
from tilewright.kernels.decode.packed_layers import fitting_warps, packed_layers_of, tensors_of
from tilewright.kernels.decode.row_product import Row, load_chunks, prologue
from tilewright.kernels.gemm import packed, packed_row
from tilewright.kernels.gemm.packed import Packed, PackedOperand
from tilewright.kernels.gemm.packed_row import CARRIED
from tilewright.kernels.gemm.product import operands_index_dtype
from tilewright.kernels.hints import register_budget
from tilewright.kernels.lang.dependent_launch import release_successor, wait_for_predecessor
from tilewright.kernels.lang.grid import capped_grid
from tilewright.targets.target import REGISTERS_PER_SM

# Timed on an H100, in chains of Qwen3-8B's layers.
_WARPS, _CHUNKS_PER_LINE = (1, 2, 4, 8, 16), 1.5  # a longer line gets more warps
_LAYER_WARPS, _GATE_WARPS = 8, 4  # with more, too few programs share an SM to hide each one's sums
_VECTORS_PER_THREAD, _REGISTERS = 8, 128
_MORE_REGISTERS = 168  # where a thread has a vector of each line, and programs are small
_LEAST_LINES = 2  # so many fill a matrix instruction


@triton.jit
def tilewright_packed_row_product(
    row: Row,
    norm: Norm,
    w: PackedOperand,
    layers: Layers,
    tiles: tl.tensor,
    GATE: tl.constexpr,
    DEPTH: tl.constexpr,
    LINES: tl.constexpr,
    WARPS: tl.constexpr,
    WHOLE: tl.constexpr,  # every tile has all its lines
    INDEX: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    DTYPE: tl.constexpr = row.x.dtype.element_ty
    BITS: tl.constexpr = w.how.bits
    PART: tl.constexpr = WARPS * 32 * 8  # of x: a vector for each thread
    CHUNK: tl.constexpr = PART * 16 // BITS  # of the weights, likewise
    PADDED: tl.constexpr = (DEPTH + CHUNK - 1) // CHUNK * CHUNK
    release_successor(PDL)
    fetched = _fetch(w, layers, tl.program_id(0), tiles, DEPTH, LINES, CHUNK, WHOLE, INDEX)
    inner_weight = load_chunks(row.inner_weight, True, DEPTH, PART, "")
    outer_weight = load_chunks(row.outer_weight, True, DEPTH, PART, "")
    wait_for_predecessor(PDL)

    normed, rstd = prologue(row, inner_weight, outer_weight, norm, DEPTH, PART)
    parts, x = (), ()  # type: tl.tuple, tl.tuple
    for i in tl.static_range(PADDED // PART):
        parts = parts + ((normed[i] * tl.sum(rstd)).to(DTYPE) if i < len(normed) else tl.zeros((1, PART), DTYPE),)
    for first in tl.static_range(0, len(parts), CHUNK // PART):
        chunk = _by_thread(_end_to_end(parts[first : first + CHUNK // PART]), WARPS)
        x = x + (packed_row.row_operand(chunk, WARPS, BITS, CARRIED),)

    for tile in tl.range(tl.program_id(0), tiles, tl.num_programs(0), num_stages=1):
        firsts = layers.first_tiles
        line, width = lines_of(layers, tile, LINES)
        addends = [tl.load(of_tile(addend, firsts, tile) + line, line < width) for addend in layers.addends]
        tensors, by_warp = tensors_of(layers, tile), ()  # type: tl.tuple, tl.tuple
        for operand in tl.static_range(len(fetched)):
            sums = packed_row.no_sums(WARPS, LINES)
            for i in tl.static_range(len(x)):
                weights = packed.weights_of(w, tensors[operand], fetched[operand][i], DTYPE)
                sums = packed_row.add_products(sums, weights, x[i], CARRIED)
            by_warp = by_warp + (sums,)
        fetched = _fetch(w, layers, tile + tl.num_programs(0), tiles, DEPTH, LINES, CHUNK, WHOLE, INDEX)
        totals = [packed_row.line_sums(each) for each in by_warp]
        result = result_of(totals, addends, GATE)
        tl.store(of_tile(layers.outs, firsts, tile) + line, result.to(DTYPE), line < width)


@triton.jit
def _end_to_end(parts: tl.tuple) -> tl.tensor:
    if len(parts) == 1:
        return parts[0].reshape(parts[0].numel)
    else:
        HALF: tl.constexpr = len(parts) // 2
        both = tl.join(_end_to_end(parts[:HALF]), _end_to_end(parts[HALF:]))
        return both.permute(1, 0).reshape(both.numel)


@triton.jit
def _by_thread(x: tl.tensor, WARPS: tl.constexpr) -> tl.tensor:
    """The same values. Splitting gives each thread its own run of them, which it then keeps in registers."""
    return _rejoined(x.reshape(WARPS * 32, x.numel // (WARPS * 32)))


@triton.jit
def _rejoined(x: tl.tensor) -> tl.tensor:
    if x.shape[1] == 8:
        return x
    else:
        first, second = tl.split(x.reshape(x.shape[0], 2, x.shape[1] // 2).permute(0, 2, 1))
        return tl.join(_rejoined(first), _rejoined(second)).permute(0, 2, 1).reshape(x.shape)


@triton.jit
def _fetch(
    w: PackedOperand,
    layers: Layers,
    tile: tl.tensor,
    tiles: tl.tensor,
    DEPTH: tl.constexpr,
    LINES: tl.constexpr,
    CHUNK: tl.constexpr,
    WHOLE: tl.constexpr,
    INDEX: tl.constexpr,
) -> tl.tuple:
    """Each operand's chunks."""
    RUN: tl.constexpr = 128 // w.how.bits
    line, width = lines_of(layers, tile, LINES)
    rows, tensors, operands = line.to(INDEX)[:, None], tensors_of(layers, tile), ()  # type: Any, Any, tl.tuple
    inside = tile < tiles if WHOLE else (line < width)[:, None]
    for i in tl.static_range(len(tensors)):
        chunks = ()  # type: tl.tuple
        for first in tl.static_range(0, DEPTH, CHUNK):
            chunks = chunks + (packed.fetch(w, tensors[i], 0, rows, inside, first, DEPTH, CHUNK, RUN, True, False, ""),)
        operands = operands + (chunks,)
    return operands


def launch(
    p: Planner,
    outs: Sequence[Spec],
    row: Row,
    norm: Norm,
    weights: Sequence[Packed],
    addends: Sequence[Spec],
    gate: Any,
) -> None:
    """Every tensor is contiguous, and the weights' rows are aligned. With a `gate`, two weights make one result."""
    depth = int(row.x.shape[-1])
    lines, warps = _tile(p, depth * weights[0].packing.bits // 8, operands=2 if gate else 1)
    w, layers, tiles = packed_layers_of(p.target, outs, weights, addends, lines, bool(gate))
    registers = _MORE_REGISTERS if lines == _VECTORS_PER_THREAD and warps <= 4 else _REGISTERS
    programs = p.target.cores * max(REGISTERS_PER_SM // (registers * 32 * warps), 1)
    p.release_early()
    p.launch(
        tilewright_packed_row_product,
        capped_grid(p, minimum(programs, tiles)),
        row,
        norm,
        w,
        layers,
        tiles,
        GATE=gate,
        DEPTH=depth,
        LINES=lines,
        WARPS=warps,
        WHOLE=are_multiples(lines, *layers.widths),
        INDEX=operands_index_dtype(weights),
        num_warps=warps,
        options=register_budget(p.target, registers),
    )


def _tile(p: Planner, line_bytes: int, operands: int) -> tuple[int, int]:
    """Returns a program's lines of each operand, and its warps."""
    vectors = cdiv(line_bytes, 16 * 32)
    warps = next((count for count in _WARPS if vectors <= count * _CHUNKS_PER_LINE), _WARPS[-1])
    fewer = _GATE_WARPS if operands > 1 else _LAYER_WARPS
    if warps > fewer and cdiv(vectors, fewer) * operands * _LEAST_LINES <= _VECTORS_PER_THREAD:
        warps = fewer
    warps = fitting_warps(p.target, warps)
    if p.target.interpreted:  # where time goes by the count of programs
        return 64, warps
    lines = max(_VECTORS_PER_THREAD // (cdiv(vectors, warps) * operands), _LEAST_LINES)
    return 1 << (lines.bit_length() - 1), warps
