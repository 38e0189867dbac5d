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


@pointwise(aten.exp, FLOATS, Promote.FLOAT)
def exp(x: Value) -> Value:
    return libdevice.exp(x)


@pointwise(aten.exp2, FLOATS, Promote.FLOAT)
def exp2(x: Value) -> Value:
    return libdevice.exp2(x)


@pointwise(aten.expm1, FLOATS, Promote.FLOAT)
def expm1(x: Value) -> Value:
    return libdevice.expm1(x)


@pointwise(aten.log, FLOATS, Promote.FLOAT)
def log(x: Value) -> Value:
    return libdevice.log(x)


@pointwise(aten.log2, FLOATS, Promote.FLOAT)
def log2(x: Value) -> Value:
    return libdevice.log2(x)


@pointwise(aten.log10, FLOATS, Promote.FLOAT)
def log10(x: Value) -> Value:
    return libdevice.log10(x)


@pointwise(aten.log1p, FLOATS, Promote.FLOAT)
def log1p(x: Value) -> Value:
    return libdevice.log1p(x)


@pointwise(aten.sin, FLOATS, Promote.FLOAT)
def sin(x: Value) -> Value:
    return libdevice.sin(x)


@pointwise(aten.cos, FLOATS, Promote.FLOAT)
def cos(x: Value) -> Value:
    return libdevice.cos(x)


@pointwise(aten.tan, FLOATS, Promote.FLOAT)
def tan(x: Value) -> Value:
    return libdevice.tan(x)


@pointwise(aten.asin, FLOATS, Promote.FLOAT)
def asin(x: Value) -> Value:
    return libdevice.asin(x)


@pointwise(aten.acos, FLOATS, Promote.FLOAT)
def acos(x: Value) -> Value:
    return libdevice.acos(x)


@pointwise(aten.atan, FLOATS, Promote.FLOAT)
def atan(x: Value) -> Value:
    return libdevice.atan(x)


@pointwise(aten.sinh, FLOATS, Promote.FLOAT)
def sinh(x: Value) -> Value:
    return libdevice.sinh(x)


@pointwise(aten.cosh, FLOATS, Promote.FLOAT)
def cosh(x: Value) -> Value:
    return libdevice.cosh(x)


@pointwise(aten.tanh, FLOATS, Promote.FLOAT)
def tanh(x: Value) -> Value:
    return libdevice.tanh(x)


@pointwise(aten.asinh, FLOATS, Promote.FLOAT)
def asinh(x: Value) -> Value:
    return libdevice.asinh(x)


@pointwise(aten.acosh, FLOATS, Promote.FLOAT)
def acosh(x: Value) -> Value:
    return libdevice.acosh(x)


@pointwise(aten.atanh, FLOATS, Promote.FLOAT)
def atanh(x: Value) -> Value:
    return libdevice.atanh(x)


@pointwise(aten.erf, FLOATS, Promote.FLOAT)
def erf(x: Value) -> Value:
    return libdevice.erf(x)


@pointwise(aten.erfc, FLOATS, Promote.FLOAT)
def erfc(x: Value) -> Value:
    return libdevice.erfc(x)


@pointwise(aten.erfinv, FLOATS, Promote.FLOAT)
def erfinv(x: Value) -> Value:
    return libdevice.erfinv(x)


@pointwise(aten.lgamma, FLOATS, Promote.FLOAT)
def lgamma(x: Value) -> Value:
    return libdevice.lgamma(x)


@pointwise(aten.i0, FLOATS, Promote.FLOAT)
def i0(x: Value) -> Value:
    return tl.where(tm.is_infinite(x), math.nan, libdevice.cyl_bessel_i0(x))


@binary(aten.atan2, FLOATS, Promote.FLOAT)
def atan2(y: Value, x: Value) -> Value:
    return libdevice.atan2(y, x)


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
