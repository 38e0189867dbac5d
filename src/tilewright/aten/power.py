"""Powers and roots."""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice

from tilewright.core import Decline, Number, Planner, Spec, dtypes
from tilewright.core.dtypes import FLOATS, INTEGERS, NUMERIC
from tilewright.core.layout import contiguous_strides
from tilewright.kernels.lang import math as tm
from tilewright.kernels.lang.casts import round_to
from tilewright.kernels.lang.powf import powf
from tilewright.kernels.pointwise import Destination, Promote, Value, forms, formula, pointwise

aten = torch.ops.aten


@pointwise(aten.sqrt, FLOATS, Promote.FLOAT)
def sqrt(x: Value) -> Value:
    return tm.sqrt(x)


@pointwise(aten.rsqrt, FLOATS, Promote.FLOAT)
def rsqrt(x: Value) -> Value:
    return libdevice.rsqrt(x)


@formula(NUMERIC)
def power(base: Value, exponent: Value, DTYPE: tl.constexpr) -> Value:
    if not DTYPE.is_floating():
        result = _integer_power(base, exponent)
    elif tl.float64 == DTYPE:
        result = libdevice.pow(base, exponent)
    else:
        result = powf(base, round_to(exponent, DTYPE))
    return result


@triton.jit
def _integer_power(base: Value, exponent: Value) -> Value:
    base, exponent = tl.broadcast(base, exponent)
    # A negative exponent gives 0 unless the base is 1 or -1, and for those only the exponent's parity matters.
    result = ((exponent >= 0) | (tl.abs(base) == 1)).to(base.dtype)
    bits = tl.where(exponent < 0, exponent & 1, exponent)
    for _ in range(base.dtype.primitive_bitwidth):
        result = tl.where(bits & 1 != 0, result * base, result)
        base = base * base
        bits = bits >> 1
    return result


# PyTorch special-cases these exponents, and its results differ from pow's at zero and infinity.
_SPECIAL_EXPONENTS = (0, 1, 2, 3, 0.5, -0.5, -1, -2)


@formula(NUMERIC)
def special_power(x: Value, EXPONENT: tl.constexpr, DTYPE: tl.constexpr) -> Value:
    if EXPONENT == 0:
        result = tl.full((), 1, x.dtype)
    elif EXPONENT == 1:
        result = x
    elif EXPONENT == 2:
        result = x * x
    elif EXPONENT == 3:
        result = round_to(x * x, DTYPE) * x
    elif EXPONENT == 0.5:
        result = tm.sqrt(x)
    elif EXPONENT == -0.5:
        result = libdevice.rsqrt(x)
    elif EXPONENT == -1:
        result = tm.reciprocal(x)
    else:
        result = tm.reciprocal(round_to(x * x, DTYPE))
    return result


@forms(aten.pow.Tensor_Scalar, aten.pow.Tensor_Scalar_out, aten.pow_.Scalar, static=["exponent"])
def pow_by_number(p: Planner, x: Spec, exponent: float, out: Destination = None) -> Spec:
    low, high = dtypes.limits(x.dtype) if x.dtype in NUMERIC else (0, -1)
    if x.dtype in INTEGERS and (exponent < 0 or isinstance(exponent, float)):
        raise Decline("an integer is raised to a negative or float number")
    if not low <= exponent <= high:
        raise Decline("the exponent does not fit the dtype")
    if exponent in _SPECIAL_EXPONENTS:
        return special_power(p, x, float(exponent), out=out)
    return power(p, x, exponent, out=out)


@forms(aten.pow.Scalar, aten.pow.Scalar_out)
def pow_of_number(p: Planner, base: Number, exponent: Spec, out: Destination = None) -> Spec:
    return power(p, base, exponent, out=out, strides=contiguous_strides(exponent.shape))


forms(aten.pow)(power)
