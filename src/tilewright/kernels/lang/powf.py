"""pow for float32, with no branch.

libdevice's powf branches on each element's special cases, so a thread's elements cannot overlap, and the kernel is
bound by arithmetic. Here all that depends on only one operand is computed once if that operand is a scalar.

Extra precision comes from products of 12-bit halves, which are exact whether or not the target fuses multiply-adds.
"""

from __future__ import annotations

import math

import triton
import triton.language as tl

_SQRT_HALF_BITS = tl.constexpr(0x3F3504F3)
_SCALE_HIGH = tl.constexpr(2955 / 1024)  # 2 / ln(2), to 12 bits
_SCALE_LOW = tl.constexpr(2 / math.log(2) - _SCALE_HIGH.value)
# Adding this rounds a float to an integer n, and leaves n plus two exponent biases in the low bits of the sum.
_ROUNDER = tl.constexpr(1.5 * 2**23 + 2 * 127)


@triton.jit
def powf(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    """Has C's results at zeros, infinities, NaN and negative bases."""
    # Any larger exponent overflows or underflows for every base but 1 and -1, as infinity does. NaN becomes finite.
    result = _exp2_of_product(*_log2(tl.abs(x)), tl.minimum(tl.maximum(y, -(2.0**40)), 2.0**40))

    is_integer = tl.floor(y) == y
    undefined = tl.where(y == 0, 1.0, math.nan)
    least_base = tl.where(is_integer, -math.inf, tl.where(y == y, 0.0, math.nan))
    result = tl.where((x >= least_base) | (x == 1), result, undefined)
    result = tl.where(x == 0, tl.where(y > 0, 0.0, tl.where(y < 0, math.inf, undefined)), result)
    result = tl.where(tl.abs(x) == math.inf, tl.where(y < 0, 0.0, tl.where(y > 0, math.inf, undefined)), result)
    sign_if_odd = (is_integer & (tl.floor(y * 0.5) * 2 != y)).to(tl.int32) << 31
    return _from_bits(_bits(result) | (_bits(x) & sign_if_odd))


@triton.jit
def _log2(x: tl.tensor) -> tl.tuple:
    """Returns log2 of a positive finite x, and the same to about 30 bits as a 12-bit high part and a low part."""
    subnormal = x < 2.0**-126
    bits = _bits(tl.where(subnormal, x * 2.0**24, x))
    exponent_bits = (bits - _SQRT_HALF_BITS) & -(1 << 23)
    exponent = exponent_bits.to(tl.float32) * 2.0**-23 + tl.where(subnormal, -24.0, 0.0)
    mantissa = _from_bits(bits - exponent_bits)  # from sqrt(1/2) to sqrt(2)

    # log2(mantissa) is 2 / ln(2) * atanh(s), where s = f / (f + 2).
    f = mantissa - 1
    inverse = ((-0.05713526 * f + 0.1281339) * f - 0.25038627) * f + 0.49995694  # 1 / (f + 2), to 13 bits
    f_high, s_high = _high_half(f), _high_half(f * inverse)
    residual = f - 2 * s_high - s_high * f_high - s_high * (f - f_high)
    s = s_high + residual * inverse
    square = s * s
    series = ((0.33648953 * square + 0.41192728) * square + 0.5770788) * square + 0.9617967  # a minimax fit
    # The low part of s is the residual over f + 2, and (1 - s) / 2 is a closer value of that inverse.
    rest = residual * (_SCALE_HIGH / 2 - _SCALE_HIGH / 2 * s) + s * (series * square + _SCALE_LOW)
    log = exponent + s_high * _SCALE_HIGH + rest
    high = _high_half(log)
    return log, high, exponent - high + s_high * _SCALE_HIGH + rest


@triton.jit
def _exp2_of_product(log: tl.tensor, high: tl.tensor, low: tl.tensor, y: tl.tensor) -> tl.tensor:
    """Returns 2 ** ((high + low) * y), where `high` has 12 bits and `log` is the rounded sum."""
    y_high = _high_half(y)
    rounded = tl.minimum(tl.maximum(log * y, -250.0), 250.0) + _ROUNDER
    # Unless the result overflows or underflows, the fraction is within a half of zero.
    fraction = tl.maximum(high * y_high - (rounded - _ROUNDER) + (high * (y - y_high) + low * y), -1.0)
    series = ((0.00015326473 * fraction + 0.0013390807) * fraction + 0.009618506) * fraction + 0.0555036
    power = ((series * fraction + 0.24022648) * fraction + 0.6931472) * fraction + 1  # a minimax fit
    # The power of two is applied as two normal factors, so that the result may be subnormal or infinite.
    first = _bits(rounded) >> 1 << 23
    return power * _from_bits(first) * _from_bits((_bits(rounded) << 23) - first)


@triton.jit
def _high_half(x: tl.tensor) -> tl.tensor:
    return _from_bits(_bits(x) & -(1 << 12))


@triton.jit
def _bits(x: tl.tensor) -> tl.tensor:
    return x.to(tl.int32, bitcast=True)


@triton.jit
def _from_bits(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.float32, bitcast=True)
