"""Stream-K: all programs share the steps of the last, partial wave of tiles.

Each of those tiles has as many programs, which take equal parts of K. The programs left over take the tiles' last
steps, several tiles each. So those that read the same operands do it at the same time, without which L2 cannot keep up.

A tile's last program adds the others' sums in a fixed order. It waits only for programs with lower numbers, which
start earlier and never wait themselves.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tilewright.kernels.gemm.hopper.geometry import Shares
from tilewright.kernels.lang import hopper

HANDS_ON = gl.constexpr(-1)
# Zeroing the flags would take a launch. So a raised flag is a 64-bit value that no other data has, and its reader
# lowers it again.
_RAISED = gl.constexpr(0x6B1D_93A7_E45C_28F1)


class Sharing(NamedTuple):
    shares: Shares
    sums: Any  # float32 [slots, consumers, 64 * block_n]
    flags: Any  # int64 [slots, consumers]


class Share(NamedTuple):
    """A program's part of the shared tiles `first`, `first + stride` and so on."""

    first: Any
    stride: Any
    first_step: Any
    steps: Any
    slot: Any  # among a tile's: where its sums go, or the first that it adds
    peers: Any  # the slots that it adds, or HANDS_ON


@gluon.jit
def my_share(shares: Shares) -> Share:
    program, last = gl.program_id(0) - shares.helpers, shares.parts - 1
    if program < 0:
        first_step = last * shares.steps + shares.last_steps
        share = Share(gl.program_id(0), shares.helpers, first_step, shares.tail, last, HANDS_ON)
    elif program % shares.parts == last:
        peers = last + (shares.helpers > 0)
        share = Share(program // shares.parts, shares.tiles, last * shares.steps, shares.last_steps, 0, peers)
    else:
        part = program % shares.parts
        share = Share(program // shares.parts, shares.tiles, part * shares.steps, shares.steps, part, HANDS_ON)
    return share


@gluon.jit
def exchange(
    sharing: Sharing, sums: gl.tuple, slot: gl.tensor, peers: gl.tensor, CONSUMER: gl.constexpr, FORM: gl.constexpr
) -> gl.tuple:
    """Hands the sums on, or returns them with those of the peers."""
    if peers == HANDS_ON:
        _hand_on(sharing, sums, slot, CONSUMER, FORM)
    return _add_peers(sharing, sums, slot, peers, CONSUMER, FORM)


@gluon.jit
def _hand_on(sharing: Sharing, sums: gl.tuple, slot: gl.tensor, CONSUMER: gl.constexpr, FORM: gl.constexpr) -> None:
    place = slot * FORM.consumers + CONSUMER
    for i in gl.static_range(len(sums)):
        gl.store(_pointers(sharing, place, i, FORM), hopper.in_thread_order(sums[i]), cache_modifier=".cg")
    hopper.barrier()
    gl.atomic_xchg(sharing.flags + place, _RAISED, sem="release")


@gluon.jit
def _add_peers(
    sharing: Sharing, sums: gl.tuple, slot: gl.tensor, peers: gl.tensor, CONSUMER: gl.constexpr, FORM: gl.constexpr
) -> gl.tuple:
    if peers > 0:
        peer = gl.arange(0, 128, gl.BlockedLayout([1], [32], [4], [0]))
        flags = sharing.flags + (slot + peer) * FORM.consumers + CONSUMER
        is_peer, nothing = peer < peers, gl.zeros_like(peer).to(gl.int64)
        while gl.sum((is_peer & (gl.atomic_add(flags, nothing, is_peer, "acquire") == _RAISED)).to(gl.int32)) < peers:
            pass
        gl.store(flags, nothing, is_peer)
    for other in range(slot, slot + peers):
        added = ()  # type: gl.tuple
        for i in gl.static_range(len(sums)):
            vector = gl.load(_pointers(sharing, other * FORM.consumers + CONSUMER, i, FORM), cache_modifier=".cg")
            added = added + (sums[i] + hopper.from_thread_order(vector, sums[i]),)
        sums = added
    return sums


@gluon.jit
def _pointers(sharing: Sharing, place: gl.tensor, PIECE: gl.constexpr, FORM: gl.constexpr) -> gl.tensor:
    first = (place * FORM.offsets[-1] + FORM.offsets[PIECE]) * hopper.WARPGROUP_ROWS
    SIZE: gl.constexpr = FORM.pieces[PIECE] * hopper.WARPGROUP_ROWS
    return sharing.sums + first + gl.arange(0, SIZE, gl.BlockedLayout([4], [32], [4], [0]))
