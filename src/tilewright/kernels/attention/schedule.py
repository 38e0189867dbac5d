"""The entry point that attention's passes share, and the order in which its programs take their tiles."""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from tilewright.kernels.lang.dependent_launch import wait_for_predecessor


class Schedule(NamedTuple):
    heads: int  # the batch's KV heads, times their splits
    tiles: int  # for each of them
    l2_group: int  # how many heads fit in the L2 cache together


@triton.jit(repr=lambda binary: f"tilewright_attention_{binary.constants['PASS'].__name__}")
def attention(
    inputs: tl.tuple, tensors: tl.tuple, schedule: Schedule, PASS: tl.constexpr, FORM: tl.constexpr, PDL: tl.constexpr
) -> None:
    """`tensors` holds what only this pass reads and writes."""
    wait_for_predecessor(PDL)
    if FORM.loops:
        for program in range(tl.program_id(0), schedule.heads * schedule.tiles, tl.num_programs(0)):
            PASS(*_locate(program, schedule), inputs, tensors, FORM)
    else:  # even a loop of one iteration has addresses hoisted out of it, which then spill
        PASS(*_locate(tl.program_id(0), schedule), inputs, tensors, FORM)


@triton.jit
def _locate(program: tl.tensor, schedule: Schedule) -> tl.tuple:
    """Return a head, and the rank of a tile in it.

    KV heads are scheduled in groups whose K and V fit in L2. A group takes all its first tiles before any second one,
    so that under a causal mask the long ones go first.
    """
    heads, tiles, l2_group = schedule
    remaining = heads * tiles - 1 - program  # counted from the end, where a short group would leave SMs idle
    first = remaining // (l2_group * tiles) * l2_group
    size, within = tl.minimum(l2_group, heads - first), remaining - first * tiles
    return first + within % size, tiles - 1 - within // size
