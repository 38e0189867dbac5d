"""The entry point that attention's passes share, and the order in which its programs take their tiles."""

from __future__ import annotations

from typing import Any

import triton
import triton.language as tl

from tilewright.kernels.lang.dependent_launch import wait_for_predecessor


def _name_in_profiles(specialisation: Any) -> str:
    return f"tilewright_attention_{specialisation.constants['PASS'].__name__}"


@triton.jit(repr=_name_in_profiles)
def attention(
    tensors: tl.tuple,
    call: tl.tuple,  # (sizes, sight, scale)
    schedule: tl.tuple,
    PASS: tl.constexpr,
    TILE: tl.constexpr,
    FORM: tl.constexpr,
    INDEX: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    wait_for_predecessor(PDL)
    if FORM.loops:
        for number in range(tl.program_id(0), schedule[0] * schedule[1], tl.num_programs(0)):
            PASS(_locate(number, schedule), tensors, call, TILE, FORM, INDEX)
    else:  # even a loop of one turn has addresses hoisted out of it, which then spill
        PASS(_locate(tl.program_id(0), schedule), tensors, call, TILE, FORM, INDEX)


@triton.jit
def _locate(program: tl.tensor, schedule: tl.tuple) -> tl.tuple:
    """A lane, which is one key head or a split of one, and the rank of a tile in it.

    Lanes go in teams whose keys fit the L2 cache together. A team takes all its first tiles before any second one,
    so that under a causal mask the long ones can go first.
    """
    lanes, tiles, team = schedule
    remaining = lanes * tiles - 1 - program  # counted from the end, where a short team would leave cores idle
    leader = remaining // (team * tiles) * team
    members = tl.minimum(team, lanes - leader)
    place = remaining - leader * tiles
    return leader + place % members, tiles - 1 - place // members
