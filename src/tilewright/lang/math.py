"""Arithmetic where Triton's own operator is approximate, or differs from PyTorch's on NaN or zero."""

from __future__ import annotations

import triton
import triton.language as tl
from triton.language.extra import libdevice


@triton.jit
def divide(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    """Correctly rounded; `/` on float32 may be two units off."""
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
    """As exact as a result of DTYPE shows: rounding to 16 bits hides the quicker division's error."""
    return x / y if DTYPE.primitive_bitwidth == 16 else divide(x, y)


@triton.jit
def sigmoid(x: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    return divide_for(tl.full((), 1, x.dtype), 1 + libdevice.exp(negate(x)), DTYPE)
