"""Exponentials, logarithms, trigonometry and special functions."""

from __future__ import annotations

import math

import torch
import triton.language as tl
from triton.language.extra import libdevice

from tilewright.core.dtypes import FLOATS
from tilewright.kernels.lang import math as tm
from tilewright.kernels.pointwise import Promote, Value, binary, pointwise

aten = torch.ops.aten


def _declare_libdevice_function(name: str) -> None:
    NAME = tl.constexpr(name)

    @pointwise(getattr(aten, name), FLOATS, Promote.FLOAT)
    def function(x: Value) -> Value:
        return getattr(libdevice, NAME.value)(x)

    function.jit.__name__ = name  # profiles and printed plans show this name


# Each of these operators is libdevice's function of the same name.
for _name in (
    *("exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "erf", "erfc", "erfinv", "lgamma"),
    *("sin", "cos", "tan", "asin", "acos", "sinh", "cosh", "tanh", "asinh", "acosh", "atanh"),
):
    _declare_libdevice_function(_name)


@pointwise(aten.i0, FLOATS, Promote.FLOAT)
def i0(x: Value) -> Value:
    return tl.where(tm.is_infinite(x), math.nan, libdevice.cyl_bessel_i0(x))


@pointwise(aten.atan, FLOATS, Promote.FLOAT)
def atan(x: Value, DTYPE: tl.constexpr) -> Value:
    return tm.fast_atan(x) if DTYPE.primitive_bitwidth == 16 else libdevice.atan(x)


@binary(aten.atan2, FLOATS, Promote.FLOAT)
def atan2(y: Value, x: Value, DTYPE: tl.constexpr) -> Value:
    return tm.fast_atan2(y, x) if DTYPE.primitive_bitwidth == 16 else libdevice.atan2(y, x)


@pointwise(aten.sinc, FLOATS, Promote.FLOAT)
def sinc(x: Value) -> Value:
    return tl.where(x == 0, 1, tm.divide(libdevice.sin(x * math.pi), x * math.pi))


@pointwise(aten.logaddexp, FLOATS)
def logaddexp(x: Value, y: Value) -> Value:
    total = tm.maximum(x, y) + libdevice.log1p(libdevice.exp(-tl.abs(x - y)))
    return tl.where(tm.is_infinite(x) & (x == y), x, total)


@pointwise(aten.logaddexp2, FLOATS)
def logaddexp2(x: Value, y: Value) -> Value:
    total = tm.maximum(x, y) + libdevice.log1p(libdevice.exp2(-tl.abs(x - y))) * 1.4426950408889634
    return tl.where(tm.is_infinite(x) & (x == y), x, total)


@binary(aten.xlogy, FLOATS, Promote.FLOAT)
def xlogy(x: Value, y: Value) -> Value:
    return tl.where((x == 0) & (y == y), 0, x * libdevice.log(y))


@binary(aten.special_xlog1py, FLOATS, Promote.FLOAT)
def xlog1py(x: Value, y: Value) -> Value:
    return tl.where((x == 0) & (y == y), 0, x * libdevice.log1p(y))


@pointwise(aten.special_entr, FLOATS, Promote.FLOAT)
def entr(x: Value) -> Value:
    return tl.where(x < 0, -math.inf, tl.where(x == 0, 0, tm.negate(x) * libdevice.log(x)))
