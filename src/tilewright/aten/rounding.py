"""Rounding, frac, nextafter and frexp."""

from __future__ import annotations

import math

import torch
import triton.language as tl
from triton.language.extra import libdevice

from tilewright.core import Decline, Planner, Spec
from tilewright.core.dtypes import FLOATS, HALVES, NUMERIC
from tilewright.kernels.lang import math as tm
from tilewright.kernels.lang.casts import round_to
from tilewright.kernels.pointwise import Destination, Param, Promote, Value, forms, formula, pointwise

aten = torch.ops.aten


@pointwise(aten.ceil, NUMERIC, Promote.NONE)
def ceil(x: Value) -> Value:
    return tl.ceil(x) if x.dtype.is_floating() else x


@pointwise(aten.floor, NUMERIC, Promote.NONE)
def floor(x: Value) -> Value:
    return tl.floor(x) if x.dtype.is_floating() else x


@pointwise(aten.trunc, NUMERIC, Promote.NONE)
def trunc(x: Value) -> Value:
    return libdevice.trunc(x) if x.dtype.is_floating() else x


@formula(FLOATS, Promote.NONE)
def round_scaled(x: Value, scale: Param, NEGATIVE_DECIMALS: tl.constexpr, DTYPE: tl.constexpr) -> Value:
    scale = round_to(scale, DTYPE)
    if NEGATIVE_DECIMALS:
        result = libdevice.nearbyint(round_to(tm.divide(x, scale), DTYPE)) * scale
    else:
        result = tm.divide(libdevice.nearbyint(round_to(x * scale, DTYPE)), scale)
    return result


@formula(NUMERIC, Promote.NONE)
def round_half_even(x: Value) -> Value:
    return libdevice.nearbyint(x) if x.dtype.is_floating() else x


@forms(aten.round)
def round_decimals(p: Planner, x: Spec, decimals: int | None = None, out: Destination = None) -> Spec:
    if decimals is None:
        return round_half_even(p, x, out=out)
    if abs(decimals) > 22:
        raise Decline("the power of ten is not exact")
    # PyTorch's GPU kernel rounds intermediate values to the tensor's dtype, and its CPU kernel does not.
    if x.dtype in HALVES and p.target.device_type == "cpu":
        raise Decline("16-bit floats are rounded to decimals only on a GPU")
    return round_scaled(p, x, 10.0 ** abs(decimals), decimals < 0, out=out)


@pointwise(aten.frac, FLOATS, Promote.NONE)
def frac(x: Value) -> Value:
    return x - libdevice.trunc(x)


@pointwise(aten.nextafter, FLOATS)
def nextafter(x: Value, toward: Value, DTYPE: tl.constexpr) -> Value:
    x, toward = tl.broadcast(x, toward)
    BITS: tl.constexpr = tl.int16 if DTYPE.primitive_bitwidth == 16 else tl.int32 if tl.float32 == DTYPE else tl.int64
    # Adjacent floats of one sign have adjacent bit patterns. A step from zero takes the sign of `toward`.
    start = tl.where(x == 0, libdevice.copysign(x, toward), x)
    step = tl.where((x == 0) | ((x < toward) == (x > 0)), 1, -1).to(BITS)
    neighbour = (start.to(DTYPE).to(BITS, bitcast=True) + step).to(DTYPE, bitcast=True).to(x.dtype)
    return tl.where((x != x) | (toward != toward), math.nan, tl.where(x == toward, toward, neighbour))


@pointwise(aten.frexp, FLOATS, Promote.NONE, returns=[None, torch.int32])
def frexp(x: Value) -> tl.tuple:
    BITS: tl.constexpr = tl.int32 if x.dtype == tl.float32 else tl.int64
    FRACTION: tl.constexpr = x.dtype.fp_mantissa_width
    HALF: tl.constexpr = x.dtype.exponent_bias - 1  # the exponent field of 0.5
    tiny = tl.abs(x) < 2.0**-100  # these are scaled up first, so that subnormals become normal
    bits = tl.where(tiny, x * 2.0**64, x).to(BITS, bitcast=True)
    shift = ((bits >> FRACTION) & (2 * HALF + 3)) - HALF
    mantissa = (bits - (shift << FRACTION)).to(x.dtype, bitcast=True)
    regular = (x != 0) & (tl.abs(x) < math.inf)
    return tl.where(regular, mantissa, x), tl.where(regular, shift - tl.where(tiny, 64, 0), 0)
