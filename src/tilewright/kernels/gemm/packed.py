"""Weights in fewer than 16 bits, decoded a tile at a time on their way to the matrix instruction.

They are loaded by pointer. By TMA, Triton 3.6's pipeline gave a wrong result in about one run in ten on an H200.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from tilewright.core import Multiple, Spec
from tilewright.core.spec import ALIGNMENT, Shape
from tilewright.kernels.gemm.problem import WeightFormat
from tilewright.kernels.hints import EVICT_FIRST, ONE, reach
from tilewright.kernels.lang import fp8
from tilewright.targets import Target

# Decoding ignores `overflow`. It follows torch's version, which would then be in every product's key in a bundle.
_E4M3 = tl.constexpr(replace(fp8.describe(torch.float8_e4m3fn), overflow=0))


class PackedOperand(NamedTuple):
    """`Packed`, as the kernel takes it."""

    pointer: Any
    batch_stride: Any
    row_stride: Any
    row_bytes: Any
    half: Any  # the first row of the second half if the rows are paired, and otherwise 0
    rows: Any
    scales: Any
    scale_batch_stride: Any
    scale_row_stride: Any
    scale_column_stride: Any
    scales_in_words: Any  # aligned 32-bit words cover the scales exactly, so loading them reads nothing outside
    k_major: Any
    kind: Any = tl.constexpr("packed")


class Packed(NamedTuple):
    """A batch of matrices that are packed along their columns."""

    packing: WeightFormat
    values: Spec  # [batch, rows, bytes], each row contiguous
    scales: Spec  # [batch, rows or blocks of them, blocks of columns]
    k_major: bool = True  # its rows are the operand's lines
    paired: bool = False  # the rows of its two halves are read alternately

    @property
    def columns(self) -> int:
        return self.values.shape[2] * (2 if self.packing is WeightFormat.MXFP4 else 1)

    @property
    def shape(self) -> Shape:
        """As an operand: [batch, lines, K]."""
        sides = self.values.shape[1], self.columns
        return self.values.shape[0], *(sides if self.k_major else sides[::-1])

    @property
    def aligned(self) -> bool:
        (batch, row, _), width = self.values.strides, self.values.shape[2]
        return self.values.aligned and (batch | row | width) % ALIGNMENT == 0

    def argument(self, target: Target) -> PackedOperand:
        values, scales, vector = self.values, self.scales, ALIGNMENT if self.aligned else 1
        converts = values.dtype in target.gemm.fp8_dtypes and not target.interpreted
        (_, rows, row_bytes), (batch_stride, row_stride, _) = values.shape, values.strides
        scale_batch_stride, scale_row_stride, scale_column_stride = scales.strides
        return PackedOperand(
            pointer=values if converts else values.reinterpret(torch.uint8),
            batch_stride=Multiple(batch_stride, vector),
            row_stride=Multiple(row_stride, vector),
            row_bytes=Multiple(row_bytes, vector),
            half=rows // 2 if self.paired else 0,
            rows=rows,
            scales=scales,
            scale_batch_stride=scale_batch_stride,
            scale_row_stride=scale_row_stride,
            scale_column_stride=ONE if scale_column_stride == 1 else scale_column_stride,
            scales_in_words=tl.constexpr(scales.aligned and (reach(scales) + 1) % 4 == 0),
            k_major=tl.constexpr(self.k_major),
        )


def can_shuffle(w: Spec | Packed) -> bool:
    return isinstance(w, Packed) and w.packing is WeightFormat.MXFP4 and w.k_major and w.aligned


@triton.jit
def fetch(
    w: tl.tuple,
    corner: tl.tuple,  # (batch, first row, first column)
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    RUN: tl.constexpr,
    BY_WORDS: tl.constexpr,  # for MXFP4 whose rows are aligned
    PIPELINED: tl.constexpr,
    CACHE: tl.constexpr,
) -> tl.tuple:
    """A tile as it is stored, and a scale for each RUN of its columns. What lies outside the matrix is zero."""
    batch, first_row, first_column = corner
    NIBBLES: tl.constexpr = w.scales.dtype.element_ty == tl.uint8
    PER_BYTE: tl.constexpr = 2 if NIBBLES else 1
    BLOCK: tl.constexpr = 32 if NIBBLES else 128
    EVICTION: tl.constexpr = EVICT_FIRST if CACHE == "" and not PIPELINED else ""

    rows = first_row + tl.arange(0, ROWS)[:, None]
    in_rows, rows = rows < w.rows, tl.where(w.half > 0, (rows >> 1) + (rows & 1) * w.half, rows).to(batch.dtype)
    source = w.pointer + (batch * w.batch_stride + rows * w.row_stride)
    if BY_WORDS:
        source = source.to(tl.pointer_type(tl.uint32))
    READ: tl.constexpr = COLUMNS // (8 if BY_WORDS else PER_BYTE)
    columns = first_column // COLUMNS * READ + tl.arange(0, READ)[None, :]
    inside = in_rows & (columns < (w.row_bytes // 4 if BY_WORDS else w.row_bytes))
    stored = tl.load(source + columns, inside, 0.0, cache_modifier=CACHE, eviction_policy=EVICTION)

    blocks = first_column // BLOCK + tl.arange(0, COLUMNS // RUN)[None, :] // (BLOCK // RUN)
    offsets = batch * w.scale_batch_stride + (rows if NIBBLES else rows // BLOCK) * w.scale_row_stride
    source = w.scales + (offsets + blocks * w.scale_column_stride)
    inside = in_rows & (blocks * (BLOCK // PER_BYTE) < w.row_bytes)
    IN_WORDS: tl.constexpr = NIBBLES and PIPELINED and w.scales_in_words
    return stored, _load_bytes(source, inside) if IN_WORDS else tl.load(source, inside, other=0)


@triton.jit
def decode(
    w: tl.tuple,
    corner: tl.tuple,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    SHUFFLED: tl.constexpr,
    DTYPE: tl.constexpr,
    CACHE: tl.constexpr,
) -> tl.tensor:
    """A tile in the order in which it is stored, or in that of `shuffle`."""
    RUN: tl.constexpr = min(32 if w.scales.dtype.element_ty == tl.uint8 else 128, COLUMNS)
    stored, scales = fetch(w, corner, ROWS, COLUMNS, RUN, SHUFFLED, True, CACHE)
    tile = scaled(stored, scales, DTYPE)
    return deal(tile, 2) if SHUFFLED else tile


@triton.jit
def scaled(stored: tl.tensor, scales: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """The weights that `fetch`'s results stand for. Those of words come in the order of `pair_up`."""
    if scales.dtype.is_int():
        tile = _from_words(stored) if stored.dtype == tl.uint32 else _from_bytes(stored)
        tile *= tl.full((), 2.0**126, tl.bfloat16)
        # A scale byte is a bfloat16's exponent, but for two: 0 stands for the subnormal 2**-127, and 255 for NaN.
        # 255 would read as infinity, which the multiplication by zero turns into NaN.
        powers = tl.maximum(scales.to(tl.uint32) << 7, 0x40).to(tl.uint16).to(tl.bfloat16, bitcast=True)
        scales = powers * tl.zeros((), tl.bfloat16) + powers
    else:
        FORMAT: tl.constexpr = _E4M3.value
        tile = fp8.decode(stored, FORMAT) if stored.dtype == tl.uint8 else stored.to(tl.float32)
    RUNS: tl.constexpr = (tile.shape[0], scales.shape[1], tile.shape[1] // scales.shape[1])
    return (tile * tl.broadcast_to(scales[:, :, None], RUNS).reshape(tile.shape)).to(DTYPE)


@triton.jit
def _load_bytes(source: tl.tensor, inside: tl.tensor) -> tl.tensor:
    """By the aligned words that hold them, because Triton does not pipeline narrower loads."""
    address = source.to(tl.int64)
    words = tl.load((address & -4).to(tl.pointer_type(tl.uint32)), inside, other=0)
    return (words >> ((address.to(tl.uint32) & 3) * 8)) & 0xFF


@triton.jit
def _as_bfloat16(nibbles: tl.tensor, SHIFT: tl.constexpr) -> tl.tensor:
    """The nibbles at bit SHIFT of each half of a word, along a new last axis, each times 2**-126.

    A nibble's sign goes to a bfloat16's, and its other bits to the bottom of the exponent and the top of the
    mantissa, which is right for the subnormal 0.5 too. One multiplication does both shifts.
    """
    placed = ((nibbles & (0x000F000F << SHIFT)) * (0x1040 >> SHIFT)) & 0x81C081C0
    return tl.join(placed.to(tl.uint16), (placed >> 16).to(tl.uint16)).to(tl.bfloat16, bitcast=True)


@triton.jit
def _from_bytes(pairs: tl.tensor) -> tl.tensor:
    return _as_bfloat16(pairs.to(tl.uint32) * 0x1001, 0).reshape(pairs.shape[0], 2 * pairs.shape[1])


@triton.jit
def _from_words(words: tl.tensor) -> tl.tensor:
    """A third less work than byte by byte."""
    low, high = words, words >> 8
    even = tl.join(_as_bfloat16(low, 0), _as_bfloat16(high, 0))
    odd = tl.join(_as_bfloat16(low, 4), _as_bfloat16(high, 4))
    return tl.join(even, odd).permute(0, 1, 3, 4, 2).reshape(words.shape[0], 8 * words.shape[1])


# These permute the K of a [lines, K] tile. The product is unchanged if both operands are permuted alike.


@triton.jit
def pair_up(x: tl.tensor) -> tl.tensor:
    """Of every eight, the two that lie at the same place in a word's halves become neighbours."""
    return x.reshape(x.shape[0], x.shape[1] // 8, 2, 4).permute(0, 1, 3, 2).reshape(x.shape)


@triton.jit
def deal(x: tl.tensor, EACH: tl.constexpr) -> tl.tensor:
    """Four lanes of a matrix instruction share a line, and take EACH of it in turn. This leaves each one a quarter."""
    return x.reshape(x.shape[0], 4, x.shape[1] // (4 * EACH), EACH).permute(0, 2, 1, 3).reshape(x.shape)


@triton.jit
def shuffle(x: tl.tensor) -> tl.tensor:
    """A [K, lines] tile in the order in which a warp group decodes MXFP4 with no exchange between lanes."""
    return tl.trans(deal(pair_up(tl.trans(x)), 2))
