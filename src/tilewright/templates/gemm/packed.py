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
from tilewright.lang import fp8
from tilewright.targets import Target
from tilewright.templates.gemm.problem import Packing

# Decoding ignores `overflow`. It follows torch's version, which would then be in every product's key in a bundle.
_E4M3 = tl.constexpr(replace(fp8.describe(torch.float8_e4m3fn), overflow=0))


class Packed(NamedTuple):
    """A batch of matrices that are packed along their columns."""

    packing: Packing
    values: Spec  # [batch, rows, bytes], each row contiguous
    scales: Spec  # [batch, rows or blocks of them, blocks of columns]
    k_major: bool = True  # its rows are the operand's lines
    paired: bool = False  # they are read from its two halves in turn

    @property
    def columns(self) -> int:
        return self.values.shape[2] * (2 if self.packing is Packing.MXFP4 else 1)

    @property
    def shape(self) -> Shape:
        """As an operand: [batch, lines, K]."""
        sides = self.values.shape[1], self.columns
        return self.values.shape[0], *(sides if self.k_major else sides[::-1])

    @property
    def aligned(self) -> bool:
        (batch, row, _), width = self.values.strides, self.values.shape[2]
        return self.values.aligned and (batch | row | width) % ALIGNMENT == 0

    def argument(self, target: Target) -> tuple[Any, ...]:
        converts = self.values.dtype in target.gemm.fp8_dtypes and not target.interpreted
        source, vector = (
            self.values if converts else self.values.reinterpret(torch.uint8),
            ALIGNMENT if self.aligned else 1,
        )
        sizes = [Multiple(size, vector) for size in (*self.values.strides[:2], self.values.shape[2])]
        rows = self.values.shape[1]
        return source, *sizes, rows // 2 if self.paired else 0, rows, self.scales, *self.scales.strides


def can_shuffle(w: Spec | Packed) -> bool:
    return isinstance(w, Packed) and w.packing is Packing.MXFP4 and w.k_major and w.aligned


@triton.jit
def decode(
    packed: tl.tuple,
    batch: tl.tensor,
    first_row: tl.tensor,
    first_column: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    SHUFFLED: tl.constexpr,
    DTYPE: tl.constexpr,
    CACHE: tl.constexpr,
) -> tl.tensor:
    """A tile as it is stored, or with its columns shuffled. What lies outside the matrix is zero."""
    values, batch_stride, row_stride, width, half, row_count, scales = packed[:7]
    NIBBLES: tl.constexpr = scales.dtype.element_ty == tl.uint8
    PER_BYTE: tl.constexpr = 2 if NIBBLES else 1
    BLOCK: tl.constexpr = 32 if NIBBLES else 128
    SHARING: tl.constexpr = min(BLOCK, COLUMNS)  # columns of the tile that have one scale

    rows = first_row + tl.arange(0, ROWS)[:, None]
    in_rows, rows = rows < row_count, tl.where(half > 0, (rows >> 1) + (rows & 1) * half, rows).to(batch.dtype)
    source = values + (batch * batch_stride + rows * row_stride)
    if SHUFFLED:
        source, width_read = source.to(tl.pointer_type(tl.uint32)), width // 4
    else:
        width_read = width
    READ: tl.constexpr = COLUMNS // (8 if SHUFFLED else PER_BYTE)
    places = first_column // COLUMNS * READ + tl.arange(0, READ)[None, :]
    stored = tl.load(source + places, in_rows & (places < width_read), other=0.0, cache_modifier=CACHE)

    blocks = first_column // BLOCK + tl.arange(0, COLUMNS // SHARING)[None, :]
    source = scales + (batch * packed[7] + (rows if NIBBLES else rows // BLOCK) * packed[8] + blocks * packed[9])
    inside = in_rows & (blocks * (BLOCK // PER_BYTE) < width)
    factors = _load_bytes(source, inside) if NIBBLES else tl.load(source, inside, other=0)
    if NIBBLES:
        tile = (_from_words(stored) if SHUFFLED else _from_bytes(stored)) * tl.full((), 2.0**126, tl.bfloat16)
        # 255 stands for NaN. Its bits would be infinity, which times zero is what makes it so.
        powers = (factors.to(tl.uint16) << 7).to(tl.bfloat16, bitcast=True)
        factors = powers * tl.zeros((), tl.bfloat16) + powers
    else:
        FORMAT: tl.constexpr = _E4M3.value
        tile = fp8.decode(stored, FORMAT) if stored.dtype == tl.uint8 else stored.to(tl.float32)
    factors = tl.broadcast_to(factors[:, :, None], (ROWS, COLUMNS // SHARING, SHARING)).reshape(ROWS, COLUMNS)
    if SHUFFLED:
        factors = tl.trans(shuffle(tl.trans(factors)))
    return (tile * factors).to(DTYPE)


@triton.jit
def _load_bytes(source: tl.tensor, inside: tl.tensor) -> tl.tensor:
    """By the aligned words that hold them, since nothing narrower is loaded ahead of its use."""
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
    """A third less work than byte by byte, and the columns come out in `shuffle`'s order."""
    ROWS: tl.constexpr = words.shape[0]
    EACH: tl.constexpr = words.shape[1] // 4
    low, high = words, words >> 8
    even = tl.join(_as_bfloat16(low, 0), _as_bfloat16(high, 0))
    odd = tl.join(_as_bfloat16(low, 4), _as_bfloat16(high, 4))
    nibbles = tl.join(even, odd).reshape(ROWS, 4, EACH, 2, 4)
    return nibbles.permute(0, 2, 4, 1, 3).reshape(ROWS, 32 * EACH)


@triton.jit
def shuffle(x: tl.tensor) -> tl.tensor:
    """Reorders the K of a [K, lines] tile. A sum does not mind, if both of its operands agree.

    Four lanes of a matrix instruction share a row, and take its pairs in turn. In this order each lane's pairs
    come from one quarter of the row, and each pair from one word's two halves.
    """
    return x.reshape(4, x.shape[0] // 32, 2, 4, x.shape[1]).permute(1, 3, 0, 2, 4).reshape(x.shape)
