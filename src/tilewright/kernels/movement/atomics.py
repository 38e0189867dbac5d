"""Atomic updates that Triton lacks, or that lose NaN there.

Each takes pointers, values and a mask of one shape, and a `spare` pointer to any one element.
"""

from __future__ import annotations

import triton
import triton.language as tl

from tilewright.kernels.lang import math as tm
from tilewright.kernels.lang.casts import cast, widen


@triton.jit
def amax(pointers: tl.tensor, x: tl.tensor, mask: tl.tensor, spare: tl.tensor) -> None:
    if x.dtype.primitive_bitwidth == 16:
        _compare_and_swap(pointers, x, mask, spare, tm.maximum)
    else:
        _extreme(pointers, x, mask, True)


@triton.jit
def amin(pointers: tl.tensor, x: tl.tensor, mask: tl.tensor, spare: tl.tensor) -> None:
    if x.dtype.primitive_bitwidth == 16:
        _compare_and_swap(pointers, x, mask, spare, tm.minimum)
    else:
        _extreme(pointers, x, mask, False)


@triton.jit
def prod(pointers: tl.tensor, x: tl.tensor, mask: tl.tensor, spare: tl.tensor) -> None:
    _compare_and_swap(pointers, x, mask, spare, _multiply)


@triton.jit
def _multiply(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return a * b


@triton.jit
def _extreme(pointers: tl.tensor, x: tl.tensor, mask: tl.tensor, LARGEST: tl.constexpr) -> None:
    # An element only moves one way, so even a stale read shows which updates to skip. That also keeps a stored NaN.
    current = tl.load(pointers, mask)
    mask &= (current == current) & ~(x <= current if LARGEST else x >= current)
    if x.dtype.is_floating():
        # Triton compares floats by their bits, so a NaN wins only if it has the sign of the winning infinity.
        BITS: tl.constexpr = x.dtype.primitive_bitwidth
        nan = tl.full((), (1 << (BITS - 1)) - 1 if LARGEST else -1, tl.int32 if BITS == 32 else tl.int64)
        x = tl.where(x == x, x, nan.to(x.dtype, bitcast=True))
    if LARGEST:
        tl.atomic_max(pointers, x, mask, sem="relaxed")
    else:
        tl.atomic_min(pointers, x, mask, sem="relaxed")


@triton.jit
def _compare_and_swap(
    pointers: tl.tensor, x: tl.tensor, pending: tl.tensor, spare: tl.tensor, COMBINE: tl.constexpr
) -> None:
    """`tl.atomic_cas` takes no mask, so a masked lane swaps the spare element for itself."""
    WIDTH: tl.constexpr = x.dtype.primitive_bitwidth
    BITS: tl.constexpr = tl.int16 if WIDTH == 16 else tl.int32 if WIDTH == 32 else tl.int64
    words = tl.where(pending, pointers, spare).to(tl.pointer_type(BITS))
    expected = tl.load(words)
    while tl.max(pending.to(tl.int32)) != 0:
        combined = cast(COMBINE(widen(expected.to(x.dtype, bitcast=True)), widen(x)), x.dtype)
        wanted = tl.where(pending, combined.to(BITS, bitcast=True), expected)
        found = tl.atomic_cas(words, expected, wanted, sem="relaxed")
        pending &= found != expected
        expected = found
