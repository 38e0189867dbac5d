"""The formats of packed weights. Each is a function from stored bits and a scale to weights.

A weight is its code's value times its scale, rounded once. The functions work element by element, so every kernel can
call them on tiles in its own layout. Those of 4-bit formats take words, and return the weights at nibbles J and J + 4
along a new last axis: that pair lies at the same place in a word's halves, so one instruction serves both.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import torch
import triton
import triton.language as tl

from tilewright.kernels.lang import fp8, pairs

FP4_VALUES = tuple([sign * magnitude for sign in (1.0, -1.0) for magnitude in (0, 0.5, 1, 1.5, 2, 3, 4, 6)])
# Quantiles of the normal distribution, from the QLoRA paper.
NF4_VALUES = (
    *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453),
    *(-0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0),
    *(0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224),
    *(0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
)
OUTER_HEADER, OUTER_GROUP = 257, 256  # see PackedWeight.outer_scales

_NF4 = tl.constexpr(NF4_VALUES)
# Decoding ignores `overflow`. It follows torch's version, which would then be in every product's key in a bundle.
_E4M3 = tl.constexpr(replace(fp8.describe(torch.float8_e4m3fn), overflow=0))
_FOUR_FP8 = tl.constexpr("""{
    .reg .b16 a, b, c, d;
    .reg .b32 low, high;
    mov.b32 {a, b}, $4; cvt.rn.f16x2.e4m3x2 low, a; cvt.rn.f16x2.e4m3x2 high, b;
    mov.b32 {a, b}, low; mov.b32 {c, d}, high;
    cvt.f32.f16 $0, a; cvt.f32.f16 $1, b; cvt.f32.f16 $2, c; cvt.f32.f16 $3, d;
}""")


@dataclass(frozen=True)
class Decoding:
    """What a binary knows of its packed weights."""

    format: str  # a WeightFormat
    bits: int
    high_first: bool  # of a byte's nibbles
    group: int  # the columns that share a scale, or 0 for all
    run: int  # the largest power of two whose aligned runs of columns lie in one group
    has_zeros: bool
    has_outer_scales: bool
    scales_in_words: bool  # aligned 32-bit words cover the scales exactly, so loading those reads nothing outside
    converts_fp8: bool  # in hardware
    has_ptx: bool


@triton.jit
def decode(stored: tl.tensor, scale: tl.tensor, zero: tl.tensor, DTYPE: tl.constexpr, HOW: tl.constexpr) -> tl.tensor:
    """The weights of a tile of bytes or words, each with its scale. Words of nibbles come in `pair_up`'s order."""
    if HOW.bits == 8:
        tile = _fp8(stored, scale, HOW).to(DTYPE)
    elif stored.dtype == tl.uint32:
        FLIP: tl.constexpr = 1 if HOW.high_first else 0
        found = ()  # type: tl.tuple
        for column in tl.static_range(4):
            found = found + (_pair(stored, column ^ FLIP, scale, zero, DTYPE, HOW),)
        tile = _four(*found).permute(0, 1, 3, 4, 2)
    else:
        byte = stored.to(tl.uint32)
        tile = _pair(byte >> 4 | byte << 16 if HOW.high_first else byte * 0x1001, 0, scale, zero, DTYPE, HOW)
    return tile.reshape(tile.shape[0], tile.numel // tile.shape[0])


@triton.jit
def _four(a: tl.tensor, b: tl.tensor, c: tl.tensor, d: tl.tensor) -> tl.tensor:
    """Stacks them in this order, along two new axes."""
    return tl.join(tl.join(a, c), tl.join(b, d))


@triton.jit
def _pair(
    words: tl.tensor, J: tl.constexpr, scale: tl.tensor, zero: tl.tensor, DTYPE: tl.constexpr, HOW: tl.constexpr
) -> tl.tensor:
    if HOW.format == "int4":
        return _int4(words, J, scale, zero, DTYPE, HOW.has_ptx)
    elif HOW.format == "nf4":
        return _nf4(words, J, scale, HOW.has_ptx).to(DTYPE)
    else:
        return _mxfp4(words, J, scale, HOW.has_ptx).to(DTYPE)


@triton.jit
def _fp8(stored: tl.tensor, scale: tl.tensor, HOW: tl.constexpr) -> tl.tensor:
    if stored.dtype != tl.uint32:
        return _fp8_value(stored, HOW) * scale
    else:
        if HOW.has_ptx and HOW.converts_fp8:  # Triton would take the word apart and put it together again
            values = tl.inline_asm_elementwise(_FOUR_FP8, "=r,=r,=r,=r,r", [stored], (tl.float32,) * 4, True, 1)
        else:
            values = [_fp8_value((stored >> shift).to(tl.uint8), HOW) for shift in (0, 8, 16, 24)]
        return _four(values[0] * scale, values[1] * scale, values[2] * scale, values[3] * scale)


@triton.jit
def _fp8_value(codes: tl.tensor, HOW: tl.constexpr) -> tl.tensor:
    FORMAT: tl.constexpr = _E4M3.value
    return codes.to(tl.float8e4nv, bitcast=True).to(tl.float32) if HOW.converts_fp8 else fp8.decode(codes, FORMAT)


@triton.jit
def _int4(
    words: tl.tensor, J: tl.constexpr, scale: tl.tensor, zero: tl.tensor, DTYPE: tl.constexpr, PTX: tl.constexpr
) -> tl.tensor:
    """A nibble becomes the mantissa of a float whose unit in the last place is 1."""
    HALF: tl.constexpr = tl.bfloat16 if DTYPE.is_bf16() else tl.float16
    ONE: tl.constexpr = 0x3F803F80 if DTYPE.is_bf16() else 0x3C003C00
    BIAS: tl.constexpr = 0x43004300 if DTYPE.is_bf16() else 0x64006400
    offset = pairs.fma(pairs.twice(zero, HALF), ONE | 0x80008000, BIAS | 0x80008000, HALF, PTX)
    value = pairs.fma(pairs.masked_into(words >> 4 * J, 0x000F000F, BIAS, PTX), ONE, offset, HALF, PTX)
    if scale.dtype == HALF and DTYPE == HALF:
        return pairs.halves(pairs.multiply(value, pairs.twice(scale, HALF), HALF, PTX), HALF)
    elif scale.dtype == tl.float16 and DTYPE.is_bf16():
        # The scale's last three bits give an exact product, so the sum rounds only once.
        wide = scale.to(tl.float32)
        head = (wide.to(tl.uint32, bitcast=True) & 0xFFFF0000).to(tl.float32, bitcast=True)
        tail = pairs.multiply(value, pairs.twice(wide - head, HALF), HALF, PTX)
        return pairs.halves(pairs.fma(value, pairs.twice(head, HALF), tail, HALF, PTX), HALF)
    else:
        return (pairs.halves(value, HALF).to(tl.float32) * tl.join(scale, scale).to(tl.float32)).to(DTYPE)


@triton.jit
def _nf4(words: tl.tensor, J: tl.constexpr, scale: tl.tensor, PTX: tl.constexpr) -> tl.tensor:
    return tl.join(_nf4_value(words >> 4 * J, PTX) * scale, _nf4_value(words >> 4 * J + 16, PTX) * scale)


@triton.jit
def _nf4_value(codes: tl.tensor, PTX: tl.constexpr) -> tl.tensor:
    """Looks up the lowest nibble. With PTX each lane holds one value, and a look-up is a single shuffle."""
    if PTX:
        lane = tl.inline_asm_elementwise("mov.u32 $0, %laneid;", "=r", [], tl.uint32, True, 1)
        shuffle: tl.constexpr = "shfl.sync.idx.b32 $0, $1, $2, 31, -1;"
        return tl.inline_asm_elementwise(shuffle, "=r,r,r", [_nf4_among(lane, 0, 16), codes], tl.float32, True, 1)
    else:
        return _nf4_among(codes, 0, 16)


@triton.jit
def _nf4_among(codes: tl.tensor, FIRST: tl.constexpr, COUNT: tl.constexpr) -> tl.tensor:
    if COUNT == 1:
        return tl.cast(_NF4.value[FIRST], tl.float32)
    else:
        HALF: tl.constexpr = COUNT // 2
        return tl.where(codes & HALF == 0, _nf4_among(codes, FIRST, HALF), _nf4_among(codes, FIRST + HALF, HALF))


@triton.jit
def _mxfp4(words: tl.tensor, J: tl.constexpr, scale: tl.tensor, PTX: tl.constexpr) -> tl.tensor:
    """A nibble's sign goes to a bfloat16's, and its other bits to the bottom of the exponent and the top of the
    mantissa. That is its value times 2**-126, for the subnormal 0.5 too. One multiplication does both shifts.
    """
    SHIFT: tl.constexpr = 4 * (J % 2)
    placed = ((words >> 8 * (J // 2)) & (0x000F000F << SHIFT)) * (0x1040 >> SHIFT) & 0x81C081C0
    # A scale byte is a bfloat16's exponent, but for two: 0 stands for the subnormal 2**-127, and 255 for NaN.
    # 255 would read as infinity, which the multiplication by zero turns into NaN.
    power = tl.maximum(scale.to(tl.uint32) * 0x800080, 0x400040)
    value = pairs.multiply(placed, 0x7E807E80, tl.bfloat16, PTX)  # by 2**126
    return pairs.halves(
        pairs.multiply(value, pairs.fma(power, 0, power, tl.bfloat16, PTX), tl.bfloat16, PTX), tl.bfloat16
    )
