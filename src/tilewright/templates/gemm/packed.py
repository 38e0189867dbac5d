"""Weights in fewer than 16 bits, decoded a tile at a time on their way to the matrix instruction."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from tilewright.core import Descriptor, Multiple, Spec
from tilewright.core.spec import ALIGNMENT, Shape
from tilewright.lang import fp8
from tilewright.targets import Target
from tilewright.templates.gemm.problem import Packing

_E4M3 = tl.constexpr(fp8.describe(torch.float8_e4m3fn))


class Packed(NamedTuple):
    """Some of the rows of a batch of matrices that are packed along their columns."""

    packing: Packing
    values: Spec  # [batch, rows, bytes], each row contiguous
    scales: Spec  # [batch, rows or blocks of them, blocks of columns]
    rows: range
    k_major: bool = True  # its rows are the operand's lines

    @property
    def columns(self) -> int:
        return self.values.shape[2] * (2 if self.packing is Packing.MXFP4 else 1)

    @property
    def shape(self) -> Shape:
        """As an operand: [batch, lines, K]."""
        sides = len(self.rows), self.columns
        return self.values.shape[0], *(sides if self.k_major else sides[::-1])

    @property
    def aligned(self) -> bool:
        (batch, row, _), width = self.values.strides, self.values.shape[2]
        return self.values.aligned and (batch | row | width) % ALIGNMENT == 0 and min(batch, row) >= width > 0

    def bytes_of(self, lines: int, depth: int) -> tuple[int, int]:
        """The stored block that holds a tile."""
        rows, columns = (lines, depth) if self.k_major else (depth, lines)
        return rows, columns * self.values.shape[2] // self.columns

    def readable(self, target: Target) -> Spec:
        """As bytes, where the chip has no conversion of its own."""
        converts = self.values.dtype in target.gemm.fp8_dtypes and not target.interpreted
        return self.values if converts else self.values.reinterpret(torch.uint8)

    def argument(self, source: Spec | Descriptor) -> tuple[Any, ...]:
        vector = ALIGNMENT if self.aligned else 1
        sizes = [Multiple(size, vector) for size in (*self.values.strides[:2], self.values.shape[2])]
        return source, *sizes, self.rows.start, len(self.rows), self.scales, *self.scales.strides


@triton.jit
def decode(
    packed: tl.tuple,
    batch: tl.tensor,
    first_row: tl.tensor,
    first_column: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DTYPE: tl.constexpr,
    CACHE: tl.constexpr,
) -> tl.tensor:
    """A tile as it is stored. What lies outside the matrix is zero."""
    values, batch_stride, row_stride, width, start, row_count, scales = packed[:7]
    NIBBLES: tl.constexpr = scales.dtype.element_ty == tl.uint8
    PER_BYTE: tl.constexpr = 2 if NIBBLES else 1
    BLOCK: tl.constexpr = 32 if NIBBLES else 128
    SHARING: tl.constexpr = min(BLOCK, COLUMNS)  # columns of the tile that have one scale

    rows = first_row + tl.arange(0, ROWS)[:, None]
    in_rows, rows = rows < row_count, (start + rows).to(batch.dtype)
    if isinstance(values, tl.tensor):
        places = first_column // COLUMNS * (COLUMNS // PER_BYTE) + tl.arange(0, COLUMNS // PER_BYTE)[None, :]
        source = values + (batch * batch_stride + rows * row_stride + places)
        stored = tl.load(source, in_rows & (places < width), other=0.0, cache_modifier=CACHE)
    else:
        stored = values.load([batch.to(tl.int32), start + first_row, first_column // PER_BYTE])
        stored = stored.reshape(ROWS, COLUMNS // PER_BYTE)

    blocks = first_column // BLOCK + tl.arange(0, COLUMNS // SHARING)[None, :]
    source = scales + (batch * packed[7] + (rows if NIBBLES else rows // BLOCK) * packed[8] + blocks * packed[9])
    factors = tl.load(source, in_rows & (blocks * (BLOCK // PER_BYTE) < width), other=0)
    if NIBBLES:
        tile = _from_e2m1(stored)
        # 255 stands for NaN. Its bits would be infinity, which times zero is what makes it so.
        powers = (factors.to(tl.uint16) << 7).to(tl.bfloat16, bitcast=True)
        factors = powers * tl.zeros((), tl.bfloat16) + powers
    else:
        FORMAT: tl.constexpr = _E4M3.value
        tile = fp8.decode(stored, FORMAT) if stored.dtype == tl.uint8 else stored.to(tl.float32)
    factors = tl.broadcast_to(factors[:, :, None], (ROWS, COLUMNS // SHARING, SHARING)).reshape(ROWS, COLUMNS)
    return (tile * factors).to(DTYPE)


@triton.jit
def _from_e2m1(pairs: tl.tensor) -> tl.tensor:
    """Both nibbles of a byte at once, the low one first.

    A nibble's sign goes to a bfloat16's, and its other bits to the bottom of the exponent and the top of the
    mantissa. That is its value times 2**-126, the subnormal 0.5 included.
    """
    apart = (pairs.to(tl.uint32) * 0x1001) & 0x000F000F
    placed = (apart * 0x1040) & 0x81C081C0
    halves = tl.join(placed.to(tl.uint16), (placed >> 16).to(tl.uint16)).to(tl.bfloat16, bitcast=True)
    return halves.reshape(pairs.shape[0], 2 * pairs.shape[1]) * tl.full((), 2.0**126, tl.bfloat16)
