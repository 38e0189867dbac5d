"""Bitwise and logical operators."""

from __future__ import annotations

import torch
import triton
import triton.language as tl

from tilewright.core.dtypes import INTEGERS, INTEGRAL
from tilewright.kernels.pointwise import Promote, Value, binary, pointwise

aten = torch.ops.aten


@binary(aten.bitwise_and, INTEGRAL, exact_numbers=True, casts_out=False)
def bitwise_and(x: Value, y: Value) -> Value:
    return x & y


@binary(aten.bitwise_or, INTEGRAL, exact_numbers=True, casts_out=False)
def bitwise_or(x: Value, y: Value) -> Value:
    return x | y


@binary(aten.bitwise_xor, INTEGRAL, exact_numbers=True, casts_out=False)
def bitwise_xor(x: Value, y: Value) -> Value:
    return x ^ y


@pointwise(aten.bitwise_not, INTEGRAL, Promote.NONE)
def bitwise_not(x: Value) -> Value:
    return x == 0 if x.dtype == tl.int1 else x ^ (tl.full((), 0, x.dtype) - 1)


@binary((aten.bitwise_left_shift, aten.__lshift__, aten.__ilshift__), INTEGERS, casts_out=False)
def left_shift(x: Value, count: Value) -> Value:
    return tl.where(_shifts_out(count), 0, x << count)


@binary((aten.bitwise_right_shift, aten.__rshift__, aten.__irshift__), INTEGERS, casts_out=False)
def right_shift(x: Value, count: Value) -> Value:
    sign_fill = 0 - (x < 0).to(x.dtype)
    return tl.where(_shifts_out(count), sign_fill, x >> count)


@triton.jit
def _shifts_out(count: Value) -> Value:
    """A negative or too large shift count is undefined in Triton. In PyTorch it shifts out every bit."""
    return (count < 0) | (count >= count.dtype.primitive_bitwidth)


@pointwise(aten.logical_and, returns=[torch.bool])
def logical_and(x: Value, y: Value) -> Value:
    return (x != 0) & (y != 0)


@pointwise(aten.logical_or, returns=[torch.bool])
def logical_or(x: Value, y: Value) -> Value:
    return (x != 0) | (y != 0)


@pointwise(aten.logical_xor, returns=[torch.bool])
def logical_xor(x: Value, y: Value) -> Value:
    return (x != 0) ^ (y != 0)


@pointwise(aten.logical_not, returns=[torch.bool])
def logical_not(x: Value) -> Value:
    return x == 0
