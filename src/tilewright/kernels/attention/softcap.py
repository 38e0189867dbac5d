"""Soft-capping of the scores.

A capped score is cap * tanh(product * cap_scale). The kernels keep the tanh in the product's place, and the cap in the
scale's, so the softmax needs no change.
"""

from __future__ import annotations

import triton
import triton.language as tl
from triton.language.extra import libdevice

# The fast tanh errs by about 2**-21, however small its result. Up to this cap, 16-bit weights round that away.
LARGEST_FAST_CAP = 128.0
_TWICE_LOG2_E = tl.constexpr(2.8853900817779268)


@triton.jit
def capped(products: tl.tensor, cap_scale: tl.tensor | None, FAST: tl.constexpr) -> tl.tensor:
    """The hardware's tanh is not used: it has 11 bits, which near a cap of 50 would move a weight by 2%."""
    if cap_scale is None:
        result = products
    elif FAST:  # 1 - 2 / (exp(2x) + 1). Triton's division adds range checks, and its rsqrt is one instruction
        root = tl.rsqrt(tl.exp2(products * (cap_scale * _TWICE_LOG2_E)) + 1.0)
        result = tl.fma(root * -2.0, root, 1.0)
    else:
        result = libdevice.tanh(products * cap_scale)
    return result


@triton.jit
def through_cap(grad: tl.tensor, tanh: tl.tensor, cap_scale: tl.tensor | None) -> tl.tensor:
    """Carry a gradient back through `capped`, but for the constant factor that `gradient_scale` holds."""
    if cap_scale is not None:
        grad *= tl.fma(tanh * -1.0, tanh, 1.0)
    return grad


@triton.jit
def gradient_scale(scale: tl.tensor, cap_scale: tl.tensor | None) -> tl.tensor:
    if cap_scale is not None:
        scale *= cap_scale
    return scale
