"""The steps of fp8 operands with block scales. Each product is scaled and added in registers."""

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
    for n in range(count, count + steps):
        slot, added = hopper.wait_until_full(rings.stages, n), ()  # type: gl.tensor, gl.tuple
        left = oriented(rings.stages.tiles[0].index(slot * FORM.consumers + CONSUMER), False)
        factors = piece_scales(rings.scales, slot, FORM, CONSUMER)
        for i in gl.static_range(len(sums)):
            total = sums[i]
            # ptxas would start a product before the last is added, and spill. This branch, which is always taken, and
            # the second wait prevent that.
            if i == 0 or count >= 0:
                right, zeros = oriented(rings.stages.tiles[1 + i].index(slot), True), hopper.zeros(FORM.pieces[i], 8)
                product = warpgroup_mma_wait(0, [warpgroup_mma(left, right, zeros, use_acc=False, is_async=True)])
                if i == LAST:
                    hopper.release(rings.stages, n)
                total += product * factors[i]
                if i < LAST:
                    total = warpgroup_mma_wait(0, [total])
            added = added + (total,)
        sums = added
    return sums
