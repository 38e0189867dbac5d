"""A step's matrix instructions: the left operand times each piece of the right one."""

from __future__ import annotations

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma

from tilewright.kernels.lang import hopper
from tilewright.kernels.lang.hopper import Ring


@gluon.jit
def start_products(
    stages: Ring, slot: gl.tensor, left: gl.tensor, sums: gl.tuple, ADDS: gl.constexpr, FORM: gl.constexpr
) -> gl.tuple:
    """Returns what to wait for: the sums, and then any registers that must stay as they are meanwhile."""
    added, read = (), ()  # type: gl.tuple, gl.tuple
    for i in gl.static_range(len(sums)):
        right = oriented(stages.tiles[1 + i].index(slot), FORM.right_k_major)
        if FORM.left_in_registers:
            left = gl.convert_layout(left, hopper.operand_layout(FORM.pieces[i], FORM.bits), assert_trivial=True)
            read = read + (left,)
        added = added + (warpgroup_mma(left, right, sums[i], use_acc=ADDS, is_async=True),)
    return added + read


@gluon.jit
def oriented(block: gl.shared_memory_descriptor, TRANSPOSE: gl.constexpr) -> Any:
    return hopper.as_matrix(block).permute((1, 0)) if TRANSPOSE else hopper.as_matrix(block)
