"""Quotients and remainders."""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice

from tilewright.core import Decline, Number, Planner, Spec
from tilewright.core.dtypes import FLOATS, NUMERIC
from tilewright.kernels.lang import math as tm
from tilewright.kernels.lang.casts import round_to
from tilewright.kernels.pointwise.forms import EITHER_SIDE, binary, forms, pointwise
from tilewright.kernels.pointwise.formula import Destination, Formula, Promote, Value, formula

aten = torch.ops.aten


@formula(FLOATS, Promote.FLOAT, exact_numbers=True)
def true_divide(x: Value, y: Value, INVERTED: tl.constexpr) -> Value:
    return x * y if INVERTED else tm.divide(x, y)


@formula(NUMERIC)
def trunc_divide(x: Value, y: Value, DTYPE: tl.constexpr) -> Value:
    # PyTorch rounds a 16-bit quotient before it truncates, which can round it up to the next integer.
    return libdevice.trunc(round_to(tm.divide(x, y), DTYPE)) if x.dtype.is_floating() else _divmod(x, y)[0]


@formula(FLOATS, exact_numbers=True)
def trunc_divide_by_number(x: Value, y: Value, INVERTED: tl.constexpr) -> Value:
    return libdevice.trunc(x * y if INVERTED else tm.divide(x, y))


def _floor_divide(x: Value, y: Value) -> Value:
    if x.dtype.is_floating():
        # Python's algorithm. floor(x / y) can be one too high after rounding, but x - mod is a multiple of y.
        mod = libdevice.fmod(x, y)
        inexact = tm.divide(x - mod, y) - _floor_differs(mod, y).to(x.dtype)
        floored = tl.floor(inexact)
        floored = floored + (inexact - floored > 0.5).to(x.dtype)
        quotient = tm.divide(x, y)
        floored = tl.where(inexact == 0, libdevice.copysign(floored, quotient), floored)
        result = tl.where(y == 0, quotient, floored)
    else:
        quotient, mod = _divmod(x, y)
        result = quotient - _floor_differs(mod, y).to(x.dtype)
    return result


floor_divide = Formula(_floor_divide, NUMERIC)
floor_divide_by_number = Formula(_floor_divide, FLOATS, exact_numbers=True)


@forms(aten.div, host_scalars=EITHER_SIDE)
def div(p: Planner, x: Spec | Number, y: Spec | Number, rounding: str | None = None, out: Destination = None) -> Spec:
    by_number = isinstance(y, Number) and (x.dtype in FLOATS or y.dtype in FLOATS)
    if rounding == "floor":
        return (floor_divide_by_number if by_number else floor_divide)(p, x, y, out=out)
    if rounding == "trunc" and not by_number:
        return trunc_divide(p, x, y, out=out)
    # PyTorch's GPU kernels multiply by a scalar's reciprocal. That can change the last bit, and so trunc's result by 1.
    inverted = False
    if isinstance(y, Number) and p.target.device_type != "cpu":
        y, inverted = y._replace(inverted=True), True
    if rounding is None:
        return true_divide(p, x, y, inverted, out=out)
    if rounding == "trunc":
        return trunc_divide_by_number(p, x, y, inverted, out=out)
    raise Decline("the rounding mode is unknown")


@forms(aten.floor_divide, host_scalars=EITHER_SIDE)
def div_floor(p: Planner, x: Spec | Number, y: Spec | Number, out: Destination = None) -> Spec:
    return div(p, x, y, "floor", out)


@binary(aten.fmod, NUMERIC)
def fmod(x: Value, y: Value) -> Value:
    return libdevice.fmod(x, y) if x.dtype.is_floating() else _divmod(x, y)[1]


@binary(aten.remainder, NUMERIC)
def remainder(x: Value, y: Value) -> Value:
    mod = libdevice.fmod(x, y) if x.dtype.is_floating() else _divmod(x, y)[1]
    return tl.where(_floor_differs(mod, y), mod + y, mod)


@pointwise(aten.reciprocal, FLOATS, Promote.FLOAT)
def reciprocal(x: Value) -> Value:
    return tm.reciprocal(x)


@triton.jit
def _divmod(x: Value, y: Value) -> tl.tuple:
    """The quotient of integers, rounded towards zero, and its remainder.

    A 64-bit division is a subroutine of some 80 instructions, and the compiler would call another for `%`. A scalar
    divisor is therefore inverted once, and each element costs a multiplication. For 32 bits the compiler does that.
    """
    if x.dtype != tl.int64 or y.type.is_block():
        quotient = x // y
        mod = x - quotient * y
    else:
        dividend, divisor = tl.abs(x).to(tl.uint64), tl.abs(y).to(tl.uint64)
        # The dividend is at most 2**63, so this estimate is exact or one too small.
        quotient = tl.umulhi(dividend, tl.full((), 2**64 - 1, tl.uint64) // divisor)
        mod = dividend - quotient * divisor
        quotient, mod = quotient + (mod >= divisor).to(tl.uint64), tl.where(mod >= divisor, mod - divisor, mod)
        quotient, mod = quotient.to(tl.int64), mod.to(tl.int64)
        quotient, mod = tl.where((x < 0) != (y < 0), -quotient, quotient), tl.where(x < 0, -mod, mod)
    return quotient, mod


@triton.jit
def _floor_differs(mod: Value, divisor: Value) -> Value:
    """Whether rounding down differs from rounding towards zero."""
    return (mod != 0) & ((mod < 0) != (divisor < 0))
