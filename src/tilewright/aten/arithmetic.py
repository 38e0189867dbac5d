"""Elementwise sums, products and signs."""

from __future__ import annotations

import math

import torch
import triton.language as tl
from triton.language.extra import libdevice

from tilewright.core import Decline, Number, Planner, Spec
from tilewright.core.dtypes import ALL, FLOATS, INTEGRAL, NUMERIC
from tilewright.kernels.lang import math as tm
from tilewright.kernels.pointwise.forms import EITHER_SIDE, binary, forms, pointwise
from tilewright.kernels.pointwise.formula import Destination, Param, Promote, Value, formula

aten = torch.ops.aten


@binary(aten.add, exact_numbers=True)
def add(x: Value, y: Value, alpha: Param) -> Value:
    return x | (alpha & y) if x.dtype == tl.int1 else x + alpha * y


@formula(NUMERIC, exact_numbers=True)
def subtract(x: Value, y: Value, alpha: Param) -> Value:
    return x - alpha * y


@forms(aten.sub, host_scalars=EITHER_SIDE)
def sub(p: Planner, x: Spec | Number, y: Spec | Number, alpha: Number, out: Destination = None) -> Spec:
    if torch.bool in (x.dtype, y.dtype):
        raise Decline("bool cannot be subtracted")
    return subtract(p, x, y, alpha, out=out)


@forms(aten.rsub, host_scalars=EITHER_SIDE)
def rsub(p: Planner, x: Spec, y: Spec | Number, alpha: Number) -> Spec:
    return sub(p, y, x, alpha)


@binary(aten.mul, exact_numbers=True)
def mul(x: Value, y: Value) -> Value:
    return x & y if x.dtype == tl.int1 else x * y


@pointwise(aten.addcmul, NUMERIC)
def addcmul(x: Value, y: Value, z: Value, scale: Param) -> Value:
    return x + scale * (y * z)


@formula(FLOATS)
def add_quotient(x: Value, y: Value, z: Value, scale: Param) -> Value:
    return x + scale * tm.divide(y, z)


@forms(aten.addcdiv)
def addcdiv(p: Planner, x: Spec, y: Spec, z: Spec, scale: Number, out: Destination = None) -> Spec:
    if y.dtype in INTEGRAL and z.dtype in INTEGRAL:
        raise Decline("integers cannot be divided here")
    return add_quotient(p, x, y, z, scale, out=out)


@pointwise(aten.lerp, FLOATS, Promote.NONE, exact_numbers=True, host_scalars=["weight"])
def lerp(start: Value, end: Value, weight: Value) -> Value:
    # Interpolating from the nearer end gives exact results at weights 0 and 1.
    return tl.where(tl.abs(weight) < 0.5, start + weight * (end - start), end - (end - start) * (1 - weight))


@pointwise(aten.neg, NUMERIC, Promote.NONE)
def neg(x: Value) -> Value:
    return tm.negate(x)


@pointwise(aten.abs, NUMERIC, Promote.NONE)
def absolute(x: Value) -> Value:
    return tl.abs(x)


@pointwise((aten.sign, aten.sgn), ALL, Promote.NONE)
def sign(x: Value) -> Value:
    return x if x.dtype == tl.int1 else (x > 0).to(x.dtype) - (x < 0).to(x.dtype)


@binary(aten.copysign, FLOATS, Promote.FLOAT)
def copysign(x: Value, y: Value) -> Value:
    return libdevice.copysign(x, y)


@binary(aten.hypot, FLOATS)
def hypot(x: Value, y: Value) -> Value:
    return libdevice.hypot(x, y)


@pointwise(aten.deg2rad, FLOATS, Promote.FLOAT)
def deg2rad(x: Value) -> Value:
    return x * (math.pi / 180)


@pointwise(aten.rad2deg, FLOATS, Promote.FLOAT)
def rad2deg(x: Value) -> Value:
    return x * (180 / math.pi)
