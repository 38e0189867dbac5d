"""Conversions between dtypes, with PyTorch's rounding and wrapping."""

from __future__ import annotations

import triton
import triton.language as tl


@triton.jit
def cast(x: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    if x.dtype == DTYPE:
        result = x
    elif tl.int1 == DTYPE:
        result = widen(x) != 0
    elif DTYPE.is_floating() and DTYPE.primitive_bitwidth == 16:
        result = x.to(tl.float32).to(DTYPE)  # PyTorch also goes through float32, even from float64
    elif x.dtype.is_floating() and DTYPE.primitive_bitwidth < 32:
        # A direct conversion to a narrow integer saturates, but PyTorch's wraps around.
        result = widen(x).to(tl.int64 if tl.uint8 == DTYPE else tl.int32).to(DTYPE)
    else:
        result = widen(x).to(DTYPE)
    return result


@triton.jit
def widen(x: tl.tensor) -> tl.tensor:
    """Upcasts 16-bit floats to float32, in which all arithmetic on them is done."""
    if x.dtype.is_floating() and x.dtype.primitive_bitwidth == 16:
        x = x.to(tl.float32)
    return x


@triton.jit
def round_to(x: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Rounds `x` to DTYPE, and widens the result for further arithmetic."""
    return widen(cast(x, DTYPE))
