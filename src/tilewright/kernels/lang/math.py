"""Arithmetic where Triton's own operator is approximate, or differs from PyTorch's on NaN or zero."""

from __future__ import annotations

import math

import triton
import triton.language as tl
from triton.language.extra import libdevice

LOG2_E = tl.constexpr(1.4426950408889634)
PI = tl.constexpr(math.pi)
_SQRT_HALF = tl.constexpr(0.5**0.5)


@triton.jit
def divide(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    """Correctly rounded division. Triton's `/` on float32 may be off by 2 ulp."""
    x, y = tl.broadcast(x, y)
    return tl.div_rn(x, y) if x.dtype == tl.float32 else x / y


@triton.jit
def reciprocal(x: tl.tensor) -> tl.tensor:
    return divide(tl.full((), 1, x.dtype), x)


@triton.jit
def sqrt(x: tl.tensor) -> tl.tensor:
    return tl.sqrt_rn(x) if x.dtype == tl.float32 else libdevice.sqrt(x)


@triton.jit
def negate(x: tl.tensor) -> tl.tensor:
    """`-x` is `0 - x` in some Triton versions, which loses the sign of zero."""
    return x * -1.0 if x.dtype.is_floating() else 0 - x


@triton.jit
def maximum(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return tl.maximum(x, y, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def minimum(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return tl.minimum(x, y, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def is_infinite(x: tl.tensor) -> tl.tensor:
    return tl.abs(x) == float("inf")


@triton.jit
def sign_bit(x: tl.tensor) -> tl.tensor:
    return x.to(tl.int32 if x.dtype == tl.float32 else tl.int64, bitcast=True) < 0


@triton.jit
def divide_for(x: tl.tensor, y: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Divides for a result of DTYPE. Rounding to 16 bits hides the error of the faster, approximate division."""
    return x / y if DTYPE.primitive_bitwidth == 16 else divide(x, y)


@triton.jit
def sigmoid(x: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    return divide_for(tl.full((), 1, x.dtype), 1 + exp(negate(x), DTYPE.primitive_bitwidth == 16), DTYPE)


@triton.jit
def exp(x: tl.tensor, FAST: tl.constexpr) -> tl.tensor:
    return tl.exp(x) if FAST else libdevice.exp(x)


@triton.jit
def shifted_exp(x: tl.tensor, row_max: tl.tensor, FAST: tl.constexpr) -> tl.tensor:
    """exp(x - row_max). One block of a row may be all -inf, and must then give zeros and not NaN."""
    return exp(x - tl.where(row_max == float("-inf"), 0, row_max), FAST)


@triton.jit
def normal_cdf(x: tl.tensor, FAST: tl.constexpr) -> tl.tensor:
    if not FAST:
        erf = libdevice.erf(x * _SQRT_HALF)
    else:
        # libdevice's erf makes a kernel on 16-bit data compute-bound. This minimax fit of log2(erfc(|x| / sqrt(2)))
        # gives the cdf to within 2e-7. It tends to -inf as |x| grows, so the input needs no clamp.
        a = tl.abs(x)
        fit = (a * -9.1421919e-07 + 1.5179548e-05) * a - 6.5601722e-05
        fit = ((fit * a - 4.4038211e-04) * a + 7.4713733e-03) * a - 5.2780483e-02
        erf = libdevice.copysign(1 - tl.exp2(((fit * a - 4.5911744e-01) * a - 1.1511146) * a), x)
    return 0.5 + 0.5 * erf


@triton.jit
def fast_atan(x: tl.tensor) -> tl.tensor:
    """For 16-bit results. libdevice's has a branch at each division, so a thread's elements cannot overlap."""
    slope = tl.abs(x)
    return libdevice.copysign(_first_quadrant_angle(tl.where(slope > 1, 1 / slope, slope), slope > 1), x)


@triton.jit
def fast_atan2(y: tl.tensor, x: tl.tensor) -> tl.tensor:
    """For 16-bit results, like `fast_atan`."""
    rise, run = tl.abs(y), tl.abs(x)
    steep = rise > run
    ratio = tl.where(steep, run, rise) / tl.where(steep, rise, run)
    ratio = tl.where(rise == run, tl.where(rise == 0, 0.0, 1.0), ratio)  # 0 / 0 and inf / inf would be NaN
    angle = _first_quadrant_angle(ratio, steep)
    return libdevice.copysign(tl.where(sign_bit(x), PI - angle, angle), y)


@triton.jit
def _first_quadrant_angle(ratio: tl.tensor, steep: tl.tensor) -> tl.tensor:
    """atan(ratio), or atan(1 / ratio) where steep. This minimax fit on [0, 1] has a relative error of 1.1e-7."""
    square = ratio * ratio
    fit = ((square * -4.82252624e-03 + 2.47340375e-02) * square - 6.02030977e-02) * square + 9.96847111e-02
    fit = ((fit * square - 1.40413272e-01) * square + 1.99742140e-01) * square - 3.33323916e-01
    angle = fit * square * ratio + ratio
    return tl.where(steep, PI / 2 - angle, angle)
