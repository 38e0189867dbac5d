"""Arithmetic on two 16-bit floats in each 32-bit word.

Given tensors of 16-bit floats, the compiler pairs them up itself, but then often swaps the halves and swaps them back.
So on NVIDIA these are single instructions, which bfloat16 has from sm80 on.
"""

from __future__ import annotations

import triton
import triton.language as tl


@triton.jit
def halves(words: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Unpacks each word's two floats along a new last axis."""
    return tl.join(_half(words, DTYPE), _half(words >> 16, DTYPE))


@triton.jit
def twice(x: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Puts `x` in both halves of a word. DTYPE must hold it exactly, so a shift can replace a slower conversion."""
    if DTYPE.is_bf16() and x.dtype != DTYPE:
        return (x.to(tl.float32).to(tl.uint32, bitcast=True) >> 16) * 0x10001
    else:
        return _bits(x.to(DTYPE)) * 0x10001


@triton.jit
def fma(a: tl.tensor, b: tl.tensor, c: tl.tensor, DTYPE: tl.constexpr, PTX: tl.constexpr) -> tl.tensor:
    b, c = tl.cast(b, tl.uint32), tl.cast(c, tl.uint32)
    if PTX:
        code: tl.constexpr = "fma.rn.bf16x2 $0, $1, $2, $3;" if DTYPE.is_bf16() else "fma.rn.f16x2 $0, $1, $2, $3;"
        return tl.inline_asm_elementwise(code, "=r,r,r,r", [a, b, c], tl.uint32, True, 1)
    else:
        return _fma_of_low(a, b, c, DTYPE) | _fma_of_low(a >> 16, b >> 16, c >> 16, DTYPE) << 16


@triton.jit
def multiply(a: tl.tensor, b: tl.tensor, DTYPE: tl.constexpr, PTX: tl.constexpr) -> tl.tensor:
    return fma(a, b, 0x80008000, DTYPE, PTX)  # adding -0 changes nothing


@triton.jit
def masked_into(words: tl.tensor, MASK: tl.constexpr, OTHER: tl.constexpr, PTX: tl.constexpr) -> tl.tensor:
    """`words & MASK | OTHER`. With two constants the compiler would take two instructions."""
    if PTX:
        constants = [tl.cast(MASK, tl.uint32), tl.cast(OTHER, tl.uint32)]
        code: tl.constexpr = "lop3.b32 $0, $1, $2, $3, 0xEA;"
        return tl.inline_asm_elementwise(code, "=r,r,r,r", [words, constants[0], constants[1]], tl.uint32, True, 1)
    else:
        return words & MASK | OTHER


@triton.jit
def _fma_of_low(a: tl.tensor, b: tl.tensor, c: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    wide = [_half(x, DTYPE).to(tl.float32) for x in (a, b, c)]
    return _bits((wide[0] * wide[1] + wide[2]).to(DTYPE))


@triton.jit
def _half(words: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    return words.to(tl.uint16).to(DTYPE, bitcast=True)


@triton.jit
def _bits(x: tl.tensor) -> tl.tensor:
    return x.to(tl.uint16, bitcast=True).to(tl.uint32)
