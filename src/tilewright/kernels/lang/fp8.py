"""Conversions between float32 and 8-bit floats, which are held as bytes.

The hardware conversions saturate where PyTorch gives NaN or infinity, and each chip has only some of the
four formats. Integer arithmetic gives PyTorch's bits on every chip.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cache

import torch
import triton
import triton.language as tl

from tilewright.compat import outside_modes


@dataclass(frozen=True)
class Format:
    mantissa_bits: int
    bias: int
    largest: int  # the byte of the largest finite value
    overflow: int  # the byte that larger values become
    has_infinity: bool
    unsigned_zero: bool  # a fnuz format: it has no -0, and the byte 0x80 is its only NaN


@cache
def describe(dtype: torch.dtype) -> Format:
    """Reads the format from PyTorch, because its versions differ on whether e4m3fn saturates."""
    info = torch.finfo(dtype)
    with outside_modes():  # an import calls this, and may be inside a trace
        samples = torch.tensor([1.0, info.max, math.inf, -0.0], dtype=torch.float32, device="cpu").to(dtype)
        (one, largest, overflow, minus_zero), has_infinity = samples.view(torch.uint8).tolist(), math.isinf(samples[2])
    bias = 1 - round(math.log2(info.smallest_normal))
    return Format((one // bias).bit_length() - 1, bias, largest, overflow, has_infinity, minus_zero == 0)


@triton.jit
def encode(x: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    """Converts float32 to an fp8 byte, rounding to nearest even."""
    DROPPED: tl.constexpr = 23 - FORMAT.mantissa_bits
    bits = x.to(tl.int32, bitcast=True)
    magnitude = bits & 0x7FFFFFFF
    tie_break = (magnitude >> DROPPED) & 1
    normal = (magnitude + (((FORMAT.bias - 127) << 23) + (1 << (DROPPED - 1)) - 1) + tie_break) >> DROPPED
    # Adding a float whose ulp is the smallest fp8 subnormal makes the hardware round to a multiple of that ulp.
    subnormal = (tl.abs(x) + 2.0 ** (DROPPED + 1 - FORMAT.bias)).to(tl.int32, bitcast=True) & 0xFF
    byte = tl.where(magnitude < (128 - FORMAT.bias) << 23, subnormal, normal)
    byte = tl.where(byte > FORMAT.largest, FORMAT.overflow, byte)
    byte = tl.where(x != x, 0x80 if FORMAT.unsigned_zero else 0x7F, byte)
    sign = (bits >> 24) & 0x80
    if FORMAT.unsigned_zero:
        sign = tl.where(byte == 0, 0, sign)
    return (byte | sign).to(tl.uint8)


@triton.jit
def decode(byte: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    """Converts an fp8 byte to float32, exactly."""
    bits = byte.to(tl.int32)
    magnitude = bits & 0x7F
    # Shift the fields into float32's positions, then correct the exponent bias. This also works for subnormals.
    moved = ((bits & 0x80) << 24) | (magnitude << (23 - FORMAT.mantissa_bits))
    x = moved.to(tl.float32, bitcast=True) * 2.0 ** (127 - FORMAT.bias)
    x = tl.where(bits == 0x80 if FORMAT.unsigned_zero else magnitude > FORMAT.largest, float("nan"), x)
    if FORMAT.has_infinity:
        x = tl.where(magnitude == FORMAT.overflow, tl.where(bits < 0x80, float("inf"), float("-inf")), x)
    return x
