"""The steps of fp8 operands with block scales. Each product is scaled and added in registers.

Meanwhile the tensor cores have only the other consumer's work. So all else waits until a product is running.
"""

from __future__ import annotations

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from tilewright.kernels.gemm.hopper.pieces import oriented
from tilewright.kernels.gemm.hopper.producer import Rings
from tilewright.kernels.gemm.hopper.scales import piece_scales
from tilewright.kernels.lang import hopper


@gluon.jit
def multiply_scaled(
    rings: Rings, count: gl.tensor, steps: gl.tensor, sums: gl.tuple, FORM: gl.constexpr, CONSUMER: gl.constexpr
) -> gl.tuple:
    """A job's steps, after `count` others."""
    LAST: gl.constexpr = len(sums) - 1
    slot, end = hopper.wait_until_full(rings.stages, count), count + steps
    factors = piece_scales(rings.scales, slot, FORM, CONSUMER)
    for n in range(count, end):
        left = oriented(rings.stages.tiles[0].index(slot * FORM.consumers + CONSUMER), False)
        added, following = (), factors  # type: gl.tuple, gl.tuple
        for i in gl.static_range(len(sums)):
            total = sums[i]
            # ptxas would start a product before the last is added, and spill. This branch, which is always taken, and
            # the second wait prevent that.
            if i == 0 or n >= 0:
                right, zeros = oriented(rings.stages.tiles[1 + i].index(slot), True), hopper.zeros(FORM.pieces[i], 8)
                product = warpgroup_mma(left, right, zeros, use_acc=False, is_async=True)
                if i == 0:
                    hopper.release(rings.stages, n - 1, n > count)
                if i == LAST:
                    slot = hopper.wait_until_full(rings.stages, gl.minimum(n + 1, end - 1))
                    following = piece_scales(rings.scales, slot, FORM, CONSUMER)
                total += warpgroup_mma_wait(0, [product]) * factors[i]
                if i < LAST:
                    total = warpgroup_mma_wait(0, [total])
            added = added + (total,)
        sums, factors = added, following
    hopper.release(rings.stages, end - 1)
    return sums
