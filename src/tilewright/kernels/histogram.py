"""Counts values in bins. Where the bins fit, each program counts in shared memory and then adds its counts up."""

from __future__ import annotations

import triton
import triton.language as tl

from tilewright.core import Planner, Scalar, Spec, cdiv
from tilewright.core.sizes import minimum
from tilewright.kernels.lang import math as tm
from tilewright.kernels.lang import shared_memory as shared
from tilewright.kernels.lang.dependent_launch import wait_for_predecessor

_BLOCK, _WARPS = tl.constexpr(4096), 16
_COUNTER_BLOCK = tl.constexpr(512)
_SHARED_COUNTERS = tl.constexpr(8192)  # the last is for the values that have no bin
_PROGRAMS_PER_SM = 4

Bounds = tuple[Spec | Scalar, Spec | Scalar]


@triton.jit
def _bin_of(x: tl.tensor, bounds: tl.tuple, bins: tl.tensor) -> tl.tuple:
    """Returns each value's bin, and whether it has one. The arithmetic is PyTorch's, so edges fall as they do there."""
    if len(bounds) == 0:
        place, inside = x.to(tl.int32), tl.full(x.shape, True, tl.int1)
    else:
        low, high = bounds
        if low.dtype.is_ptr():
            low, high = tl.load(low), tl.load(high)
        inside = (x >= low) & (x <= high)
        scaled = (tl.where(inside, x, low).to(low.dtype) - low) * bins.to(low.dtype)
        place = (tm.divide(scaled, high - low) if x.dtype.is_floating() else scaled // (high - low)).to(tl.int32)
        place = tl.maximum(tl.minimum(place, bins - 1), 0)  # the last bin includes its upper edge
    return place, inside


@triton.jit
def tilewright_histogram(
    counts: tl.tensor,
    x: tl.tensor,
    length: tl.tensor,
    bounds: tl.tuple,  # the range that the bins divide, as numbers or pointers. Empty if each value names its bin
    bins: tl.tensor,
    SHARED: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    wait_for_predecessor(PDL)
    if SHARED:
        counters = shared.allocate(None, 4 * _SHARED_COUNTERS).to(tl.pointer_type(tl.int32))
        for first in range(0, bins, _COUNTER_BLOCK):
            zeros = tl.zeros((_COUNTER_BLOCK,), tl.int32)
            shared.write(counters + first + tl.arange(0, _COUNTER_BLOCK), zeros, True, SHARED)
        tl.debug_barrier()
    for tile in range(tl.program_id(0), tl.cdiv(length, _BLOCK), tl.num_programs(0)):
        position = tile * _BLOCK + tl.arange(0, _BLOCK)
        place, inside = _bin_of(tl.load(x + position, position < length), bounds, bins)
        inside &= position < length
        if SHARED:
            shared.increment(counters + tl.where(inside, place, _SHARED_COUNTERS - 1))
        else:
            tl.atomic_add(counts + place, 1, inside, sem="relaxed")
    if SHARED:
        tl.debug_barrier()
        for first in range(0, bins, _COUNTER_BLOCK):
            own = first + tl.arange(0, _COUNTER_BLOCK)
            count = shared.read(counters + own, SHARED)
            tl.atomic_add(counts + own, count.to(counts.dtype.element_ty), (own < bins) & (count != 0), sem="relaxed")


def launch_histogram(p: Planner, counts: Spec, x: Spec, bounds: Bounds | tuple[()] = ()) -> None:
    """Adds to `counts`. Both tensors are dense, and have under 2**31 elements."""
    in_shared = p.target.has_ptx and counts.numel < _SHARED_COUNTERS.value
    most = min(_PROGRAMS_PER_SM * p.target.cores, p.target.max_grid[0])
    grid = (minimum(cdiv(x.numel, _BLOCK.value), most),)
    p.launch(tilewright_histogram, grid, counts, x, x.numel, bounds, counts.numel, SHARED=in_shared, num_warps=_WARPS)
