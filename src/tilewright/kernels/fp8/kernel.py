"""Reads a tile once, applies a prologue, and writes it in FP8 both as it is and transposed.

FP8 matrix instructions take both operands along K, so a tensor needs a copy for each product that it enters. The
copies are padded to whole tiles, so no store has a mask.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import triton
import triton.language as tl

from tilewright.kernels.fp8.prologues import BLOCK, Place, Routed
from tilewright.kernels.hints import named_after
from tilewright.kernels.lang import fp8
from tilewright.kernels.lang.dependent_launch import wait_for_predecessor

_ONE, _MANTISSA = tl.constexpr(0x3F800000), tl.constexpr(0x7FFFFF)  # of float32
# Triton converts two at a time. If a pair then goes both into a word and elsewhere, ptxas 12.8 can lose it.
_FOUR_TO_E4M3 = tl.constexpr("""{
    .reg .b16 low, high;
    cvt.rn.satfinite.e4m3x2.f32 low, $2, $1; cvt.rn.satfinite.e4m3x2.f32 high, $4, $3;
    mov.b32 $0, {low, high};
}""")


class Copy(NamedTuple):
    """Bytes [batch, lines, K], and their scales. If each line has scales of its own, those of a block are adjacent."""

    pointer: Any
    batch_stride: Any
    line_stride: Any
    scales: Any
    scale_batch_stride: Any
    scale_line_stride: Any  # from one block of lines to the next
    scale_k_stride: Any
    by_line: Any  # a constexpr


class TileCounts(NamedTuple):
    rows: Any
    columns: Any  # of each of the prologue's results
    total: Any


@triton.jit
def _scale_for(amax: tl.tensor, LARGEST: tl.constexpr) -> tl.tuple:
    """The least normal power of two that brings `amax` within LARGEST, and its inverse. Both are NaN if there is none.

    A power of two makes scaling exact, so both copies round a value alike.
    """
    headroom = tl.full((), LARGEST, tl.float32).to(tl.int32, bitcast=True) - _ONE
    bits = (tl.maximum(amax.to(tl.int32, bitcast=True) - headroom, 1) + _MANTISSA) & ~_MANTISSA
    scale, inverse = bits.to(tl.float32, bitcast=True), (-bits + 2 * _ONE).to(tl.float32, bitcast=True)
    return tl.where(amax < float("inf"), scale, float("nan")), tl.where(amax < float("inf"), inverse, float("nan"))


@triton.jit
def _write(
    out: Copy,
    tile: tl.tensor,
    batch: tl.tensor,
    line: tl.tensor,
    k: tl.tensor,
    K_AXIS: tl.constexpr,
    FP8: tl.constexpr,
    BY_PTX: tl.constexpr,
    FORMAT: tl.constexpr,
    LARGEST: tl.constexpr,
) -> None:
    """A maximum skips a NaN, which stays one in FP8. A block's starts from its rows', which the other copy has."""
    lanes = tl.arange(0, BLOCK)
    scales = out.scales + batch * out.scale_batch_stride + line * out.scale_line_stride + k * out.scale_k_stride
    if out.by_line:
        scale, inverse = _scale_for(tl.max(tl.abs(tile), K_AXIS), LARGEST)
        tl.store(scales + lanes, scale)
        scaled = tile * tl.expand_dims(inverse, K_AXIS)
    else:
        scale, inverse = _scale_for(tl.max(tl.max(tl.abs(tile), 1), 0), LARGEST)
        tl.store(scales, scale)
        scaled = tile * inverse
    if FORMAT is not None:
        values = fp8.encode(scaled, FORMAT)
    elif BY_PTX:
        values = tl.inline_asm_elementwise(_FOUR_TO_E4M3, "=r,r,r,r,r", [scaled], tl.uint8, True, 4)
    else:
        values = scaled.to(FP8).to(tl.uint8, bitcast=True)
    first = out.pointer + batch * out.batch_stride + k * BLOCK
    lines = line * BLOCK + lanes
    tl.store(first + lines[:, None] * out.line_stride + lanes[None, :], values if K_AXIS == 1 else values.T)


@triton.jit(repr=named_after("PROLOGUE", "tilewright_quantize"))
def quantize(
    inputs: tl.tuple,
    upright: Copy,  # or None
    transposed: Copy,  # or None
    height: tl.tensor,
    counts: TileCounts,
    slots: tl.tensor,  # each row's slot, which is negative for padding. Or None
    per_token: tl.tensor,  # if given, a row is read from its slot's token
    factors: tl.tensor,  # each slot's routing weight, or None
    dots: tl.tensor,  # [column tiles, rows], for the routing weights' gradient. Or None
    column_sums: tl.tuple,  # a RowMatrix with a row for each row of tiles, for a bias's gradient. Or None
    PROLOGUE: tl.constexpr,
    FORWARD: tl.constexpr,
    BACKWARD: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    FP8: tl.constexpr,  # the dtype, or None where the target cannot convert to it
    BY_PTX: tl.constexpr,
    FORMAT: tl.constexpr,  # in the dtype's place, for the conversion in software
    LARGEST: tl.constexpr,
    INDEX: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    wait_for_predecessor(PDL)
    lanes = tl.arange(0, BLOCK)
    for number in range(tl.program_id(0), counts.total, tl.num_programs(0)):
        column, outer = tl.cast(number % counts.columns, INDEX), tl.cast(number // counts.columns, INDEX)
        batch, row = outer // counts.rows, outer % counts.rows
        rows = row * BLOCK + lanes
        if slots is None:
            at = Place(batch, rows, rows < height, column)
        else:
            slot = tl.load(slots + rows).to(INDEX)
            at = Place(batch, rows if per_token is None else slot // per_token, slot >= 0, column)
        if factors is None:
            tiles = PROLOGUE(inputs, at, None, FORWARD, BACKWARD, INTERLEAVED)
        else:
            row_dots = rows if dots is None else dots + column * counts.rows * BLOCK + rows
            routed = Routed(tl.load(factors + slot, at.in_rows, other=0).to(tl.float32), row_dots)
            tiles = PROLOGUE(inputs, at, routed, FORWARD, BACKWARD, INTERLEAVED)

        for i in tl.static_range(len(tiles)):
            across = column + i * counts.columns
            if column_sums is not None:
                sums = column_sums.pointer + row * column_sums.row_stride + across * BLOCK
                tl.store(sums + lanes, tl.sum(tiles[i], 0))
            if upright is not None:
                _write(upright, tiles[i], batch, row, across, 1, FP8, BY_PTX, FORMAT, LARGEST)
            if transposed is not None:
                _write(transposed, tiles[i], batch, across, row, 0, FP8, BY_PTX, FORMAT, LARGEST)
