"""A device-side assertion on one element, which the host does not wait for."""

from __future__ import annotations

import triton
import triton.language as tl

from tilewright.kernels.lang.casts import widen
from tilewright.kernels.lang.dependent_launch import wait_for_predecessor


@triton.jit(debug=True)
def tilewright_assert(holds: tl.tensor, MESSAGE: tl.constexpr, PDL: tl.constexpr) -> None:
    wait_for_predecessor(PDL)
    tl.device_assert(widen(tl.load(holds)) != 0, MESSAGE)
