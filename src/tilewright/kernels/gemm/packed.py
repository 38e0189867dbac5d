"""Weights in fewer than 16 bits, decoded a tile at a time on their way to the matrix instruction.

The portable kernel loads them by pointer. By TMA, Triton 3.6's pipeline gave a wrong result in about one run in ten.
"""

from __future__ import annotations

from functools import cache
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from tilewright.core import Multiple, Spec
from tilewright.core.spec import ALIGNMENT, Shape
from tilewright.kernels.gemm import formats
from tilewright.kernels.gemm.formats import Decoding
from tilewright.kernels.gemm.problem import WeightFormat
from tilewright.kernels.hints import EVICT_FIRST, ONE, reach
from tilewright.targets import Target

_OUTER_HEADER, _OUTER_GROUP = tl.constexpr(formats.OUTER_HEADER), tl.constexpr(formats.OUTER_GROUP)
_LONGEST_RUN = 2**20

_decoding = cache(Decoding)  # constants are told apart by identity


class PackedTensors(NamedTuple):
    stored: Any  # bytes
    scales: Any
    outer_scales: Any  # the scales again if there are none


class PackedOperand(NamedTuple):
    """`Packed`, as a kernel takes it."""

    tensors: PackedTensors
    batch_stride: Any
    row_stride: Any
    row_bytes: Any
    half: Any  # the first row of the second half if the rows are paired, and otherwise 0
    rows: Any
    scale_batch_stride: Any
    scale_row_stride: Any
    scale_column_stride: Any
    scale_row_shift: Any
    k_major: Any
    how: Any  # a Decoding
    kind: Any = tl.constexpr("packed")


class Packed(NamedTuple):
    """A batch of matrices that are packed along their columns. operators/packed_weight.py describes the tensors."""

    packing: WeightFormat
    values: Spec  # [batch, rows, bytes], each row contiguous
    scales: Spec  # [batch, blocks of rows, groups]. Contiguous and aligned if it has zeros or outer scales
    group: int  # the columns that share a scale, or 0 for all
    scale_row_shift: int = 0  # 2 ** this many rows share one
    has_zeros: bool = False  # each in the element after its scale
    outer_scales: Spec | None = None
    k_major: bool = True  # its rows are the operand's lines
    paired: bool = False  # the rows of its two halves are read alternately

    @property
    def columns(self) -> int:
        return self.values.shape[2] * (8 // self.packing.bits)

    @property
    def shape(self) -> Shape:
        """As an operand: [batch, lines, K]."""
        sides = self.values.shape[1], self.columns
        return self.values.shape[0], *(sides if self.k_major else sides[::-1])

    @property
    def aligned(self) -> bool:
        (batch, row, _), width = self.values.strides, self.values.shape[2]
        return self.values.aligned and (batch | row | width) % ALIGNMENT == 0

    @property
    def run(self) -> int:
        return self.group & -self.group or _LONGEST_RUN

    @property
    def scales_in_words(self) -> bool:
        scales = self.scales
        return self.has_zeros or (scales.aligned and bool((reach(scales) + 1) * scales.dtype.itemsize % 4 == 0))

    def decoding(self, target: Target) -> Decoding:
        return _decoding(
            format=self.packing.value,
            bits=self.packing.bits,
            high_first=self.packing is WeightFormat.NF4,
            group=self.group,
            run=self.run,
            has_zeros=self.has_zeros,
            has_outer_scales=self.outer_scales is not None,
            scales_in_words=self.scales.dtype.itemsize < 4 and self.scales_in_words,
            converts_fp8=torch.float8_e4m3fn in target.gemm.fp8_dtypes and not target.interpreted,
            has_ptx=target.has_ptx,
        )

    def argument(self, target: Target) -> PackedOperand:
        vector = ALIGNMENT if self.aligned else 1
        (_, rows, row_bytes), (batch_stride, row_stride, _) = self.values.shape, self.values.strides
        scale_batch_stride, scale_row_stride, scale_step = self.scales.strides
        return PackedOperand(
            PackedTensors(self.values, self.scales, self.outer_scales or self.scales),
            batch_stride=Multiple(batch_stride, vector),
            row_stride=Multiple(row_stride, vector),
            row_bytes=Multiple(row_bytes, vector),
            half=rows // 2 if self.paired else 0,
            rows=rows,
            scale_batch_stride=scale_batch_stride,
            scale_row_stride=scale_row_stride,
            scale_column_stride=tl.constexpr(2) if self.has_zeros else ONE if scale_step == 1 else scale_step,
            scale_row_shift=self.scale_row_shift if self.packing is WeightFormat.FP8 else tl.constexpr(0),
            k_major=tl.constexpr(self.k_major),
            how=tl.constexpr(self.decoding(target)),
        )


def can_shuffle(w: Spec | Packed) -> bool:
    return isinstance(w, Packed) and w.packing.bits == 4 and w.k_major and w.aligned


@triton.jit
def stored_rows(w: PackedOperand, lines: tl.tensor) -> tl.tensor:
    return tl.where(w.half > 0, (lines >> 1) + (lines & 1) * w.half, lines)


@triton.jit
def scale_pointers(
    w: PackedOperand, tensors: PackedTensors, batch: tl.tensor, rows: tl.tensor, columns: tl.tensor
) -> tl.tuple:
    """Returns pointers to all that must be loaded to get the scales of the weights at these places."""
    HOW: tl.constexpr = w.how
    groups = columns * 0 if HOW.group == 0 else (columns.to(tl.uint32) // HOW.group).to(tl.int32)
    offsets = batch * w.scale_batch_stride + (rows >> w.scale_row_shift) * w.scale_row_stride
    offsets += groups * w.scale_column_stride
    scales = tensors.scales + offsets
    if HOW.has_outer_scales:
        return scales, tensors.outer_scales + (_OUTER_HEADER + offsets // _OUTER_GROUP)
    elif HOW.has_zeros and tensors.scales.dtype.element_ty == tl.float32:
        return scales, scales + 1
    elif HOW.has_zeros:
        return (scales.to(tl.pointer_type(tl.uint32)),)
    else:
        return (scales,)


@triton.jit
def load_scales(pointers: tl.tuple, inside: tl.tensor, BY_WORDS: tl.constexpr) -> tl.tuple:
    """Returns each scale's bits at the bottom of a word. Triton pipelines no load of less than a word."""
    found = ()  # type: tl.tuple
    for i in tl.static_range(len(pointers)):
        if BY_WORDS:
            bits = in_word(tl.load(word_pointers(pointers[i]), inside, other=0), pointers[i])
        else:
            bits = tl.load(_as_integers(pointers[i]), inside, other=0).to(tl.uint32)
        found = found + (bits,)
    return found


@triton.jit
def _as_integers(pointers: tl.tensor) -> tl.tensor:
    BITS: tl.constexpr = pointers.dtype.element_ty.primitive_bitwidth
    return pointers.to(tl.pointer_type(tl.uint8 if BITS == 8 else tl.uint16 if BITS == 16 else tl.uint32))


@triton.jit
def word_pointers(pointers: tl.tensor) -> tl.tensor:
    """Returns pointers to the aligned words that hold the elements."""
    if pointers.dtype.element_ty.primitive_bitwidth == 32:
        return pointers.to(tl.pointer_type(tl.uint32))
    else:
        return (pointers.to(tl.int64) & -4).to(tl.pointer_type(tl.uint32))


@triton.jit
def in_word(words: tl.tensor, pointers: tl.tensor) -> tl.tensor:
    """Each element, moved to the bottom of its word."""
    if pointers.dtype.element_ty.primitive_bitwidth < 32:
        words = words >> (pointers.to(tl.int64).to(tl.uint32) & 3) * 8
    return words


@triton.jit
def scales_and_zeros(w: PackedOperand, tensors: PackedTensors, bits: tl.tuple) -> tl.tuple:
    """Turns the bits from `load_scales` into scales and zero points."""
    HOW: tl.constexpr = w.how
    DTYPE: tl.constexpr = tensors.scales.dtype.element_ty
    scales, zeros = _from_bits(bits[0], DTYPE), (bits[0] * 0 + 8).to(tl.float32)
    if HOW.has_outer_scales:
        inner = _rounded_product(tl.load(tensors.outer_scales + scales), bits[1].to(tl.float32, bitcast=True))
        scales = inner + tl.load(tensors.outer_scales + _OUTER_HEADER - 1)
    elif HOW.has_zeros:
        zeros = _from_bits(bits[1] if len(bits) > 1 else bits[0] >> 16, DTYPE)
    return scales, zeros


@triton.jit
def _rounded_product(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    """The compiler would fuse a plain product into the sum that follows, which bitsandbytes rounds apart."""
    return tl.fma(x, y, x * 0)


@triton.jit
def _from_bits(bits: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    WIDTH: tl.constexpr = DTYPE.primitive_bitwidth
    return bits.to(tl.uint8 if WIDTH == 8 else tl.uint16 if WIDTH == 16 else tl.uint32).to(DTYPE, bitcast=True)


@triton.jit
def fetch(
    w: PackedOperand,
    tensors: PackedTensors,
    batch: tl.tensor,
    rows: tl.tensor,  # [ROWS, 1], as they are stored
    in_rows: tl.tensor,
    first_column: tl.tensor,  # for all rows, or for each
    end: tl.tensor,  # of the columns
    COLUMNS: tl.constexpr,
    RUN: tl.constexpr,
    BY_WORDS: tl.constexpr,  # for aligned rows
    PIPELINED: tl.constexpr,
    CACHE: tl.constexpr,
) -> tl.tuple:
    """A tile as it is stored, and the bits of a scale for each RUN of its columns. What lies outside is zero."""
    HOW: tl.constexpr = w.how
    UNIT: tl.constexpr = 4 if BY_WORDS else 1
    READ: tl.constexpr = COLUMNS * HOW.bits // (8 * UNIT)
    EVICTION: tl.constexpr = EVICT_FIRST if CACHE == "" and not PIPELINED else ""
    source = tensors.stored + (batch * w.batch_stride + rows * w.row_stride)
    if BY_WORDS:
        source = source.to(tl.pointer_type(tl.uint32))
    places = first_column // COLUMNS * READ + tl.arange(0, READ)[None, :]
    in_rows = tl.cast(in_rows, tl.int1)
    inside = in_rows & (places < end // (8 * UNIT // HOW.bits))
    stored = tl.load(source + places, inside, 0, cache_modifier=CACHE, eviction_policy=EVICTION)

    columns = first_column + tl.arange(0, COLUMNS // RUN)[None, :] * RUN
    if not PIPELINED:  # as one vector, so that each thread gets the scales of the runs that it has loaded
        rows, in_rows, columns = (
            _flattened(rows, columns),
            _flattened(in_rows, rows + columns),
            _flattened(columns, rows),
        )
    pointers = scale_pointers(w, tensors, batch, rows, columns)
    return stored, load_scales(pointers, in_rows & (columns < end), PIPELINED and HOW.scales_in_words)


@triton.jit
def _flattened(x: tl.tensor, other: tl.tensor) -> tl.tensor:
    x, _ = tl.broadcast(x, other)
    return x.reshape(x.numel)


@triton.jit
def weights_of(w: PackedOperand, tensors: PackedTensors, fetched: tl.tuple, DTYPE: tl.constexpr) -> tl.tensor:
    """Decodes what `fetch` returned. 4-bit weights that were loaded as words come in the order of `pair_up`."""
    stored, bits = fetched
    scales, zeros = scales_and_zeros(w, tensors, bits)
    return formats.decode(stored, _spread(scales, stored), _spread(zeros, stored), DTYPE, w.how)


@triton.jit
def _spread(x: tl.tensor, like: tl.tensor) -> tl.tensor:
    ROWS: tl.constexpr = like.shape[0]
    RUNS: tl.constexpr = x.numel // ROWS
    return tl.broadcast_to(x.reshape(ROWS, RUNS)[:, :, None], ROWS, RUNS, like.shape[1] // RUNS).reshape(like.shape)


@triton.jit
def load_packed(
    w: PackedOperand,
    corner: tl.tuple,  # (batch, first row, first column)
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    SHUFFLED: tl.constexpr,
    DTYPE: tl.constexpr,
    CACHE: tl.constexpr,
) -> tl.tensor:
    """A tile in the order in which it is stored, or in that of `shuffle`."""
    batch, first_row, first_column = corner
    lines = first_row + tl.arange(0, ROWS)[:, None]
    rows, in_rows = stored_rows(w, lines).to(batch.dtype), lines < w.rows
    RUN: tl.constexpr = min(w.how.run, COLUMNS)
    end = w.row_bytes * (8 // w.how.bits)
    fetched = fetch(w, w.tensors, batch, rows, in_rows, first_column, end, COLUMNS, RUN, SHUFFLED, True, CACHE)
    tile = weights_of(w, w.tensors, fetched, DTYPE)
    return deal(tile, 2) if SHUFFLED else tile


@triton.jit
def prefetch_lines(
    w: PackedOperand, cursor: tl.tuple, step: tl.tensor, LINES: tl.constexpr, BLOCK_K: tl.constexpr
) -> None:
    """Brings the next four steps of a quarter of the lines into L2. Memory is slow to give a step's few bytes."""
    BYTES: tl.constexpr = BLOCK_K * w.how.bits // 8
    thread = tl.arange(0, LINES)
    lines = tl.minimum(cursor.line + step % 4 * (LINES // 4) + thread // 4, w.rows - 1)
    offsets = tl.minimum((step + 1 + thread % 4) * BYTES, w.row_bytes - 1)
    starts = (
        w.tensors.stored
        + cursor.outer[0] * w.batch_stride
        + stored_rows(w, lines).to(cursor.outer[0].dtype) * w.row_stride
    )
    tl.inline_asm_elementwise("prefetch.global.L2 [$1];", "=r,l", [(starts + offsets).to(tl.int64)], tl.int32, False, 1)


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
    """A [K, lines] tile in the order in which a warp group decodes nibbles with no exchange between lanes."""
    return tl.trans(deal(pair_up(tl.trans(x)), 2))
