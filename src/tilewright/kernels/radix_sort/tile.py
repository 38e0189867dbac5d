"""Sorts one tile by one digit.

A tile is a tuple of items, each with one key for every thread. A warp owns consecutive keys, and takes them 32 at a
time. It ranks equal digits among those 32, and keeps a running count of each digit for the rest.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import triton
import triton.language as tl

from tilewright.kernels.lang import shared_memory as shared

DIGIT_BITS = tl.constexpr(8)
DIGITS = tl.constexpr(256)
WARP = tl.constexpr(32)  # keys that are ranked against each other, whatever the chip's own warp size

# The lanes that have this lane's digit, by one vote for each bit. `match.any` takes a step for each distinct digit.
_VOTE = "and.b32 {0}, $1, {1}; setp.ne.u32 p, {0}, 0; vote.sync.ballot.b32 {0}, p, -1; @!p not.b32 {0}, {0};"
_VOTES = [f"{_VOTE.format('a', bit)} {_VOTE.format('b', 2 * bit)} lop3.b32 m, m, a, b, 0x80;" for bit in (1, 4, 16, 64)]
_PEERS = tl.constexpr(f"{{ .reg .pred p; .reg .b32 a, b, m; mov.b32 m, -1; {' '.join(_VOTES)} mov.b32 $0, m; }}")


class Arrays(NamedTuple):
    """Pointers into the program's own memory, which is shared memory with PTX."""

    keys: Any
    positions: Any
    counters: Any  # [warps, DIGITS]
    shifts: Any  # [DIGITS]: from a key's place in the sorted tile to its place in the line


@triton.jit
def arrays_in(memory: tl.tensor, keys: tl.tuple, POSITION: tl.constexpr) -> Arrays:
    THREADS: tl.constexpr = keys[0].shape[0]
    key_array = memory.to(tl.pointer_type(keys[0].dtype))
    positions = (key_array + THREADS * len(keys)).to(tl.pointer_type(POSITION))
    counters = (positions + THREADS * len(keys)).to(tl.pointer_type(tl.uint16))
    return Arrays(key_array, positions, counters, (counters + THREADS // WARP * DIGITS).to(tl.pointer_type(tl.int32)))


@triton.jit
def first_places(THREADS: tl.constexpr, ITEMS: tl.constexpr) -> tl.tensor:
    """The place in the tile of each thread's first item. Its later items are WARP apart."""
    thread = tl.arange(0, THREADS)
    return thread // WARP * (WARP * ITEMS) + thread % WARP


@triton.jit
def digit_of(key: tl.tensor, low_bit: tl.tensor) -> tl.tensor:
    return (key >> low_bit.to(key.dtype)).to(tl.int32) & (DIGITS - 1)


@triton.jit
def rank(keys: tl.tuple, low_bit: tl.tensor, arrays: Arrays, PTX: tl.constexpr) -> tl.tuple:
    """Returns each key's place in the sorted tile, and the place after each digit's last key."""
    THREADS: tl.constexpr = keys[0].shape[0]
    table = arrays.counters + (tl.arange(0, THREADS // WARP)[:, None] * DIGITS + tl.arange(0, DIGITS)[None, :])
    own = arrays.counters + tl.arange(0, THREADS) // WARP * DIGITS
    shared.write(table, tl.zeros(table.shape, tl.int32), True, PTX)
    tl.debug_barrier()
    ranks = ()  # type: tl.tuple
    for item in tl.static_range(len(keys)):
        digit = digit_of(keys[item], low_bit)
        earlier, is_last = _rank_in_warp(digit, PTX)
        earlier += shared.read(own + digit, PTX)
        shared.warp_barrier(PTX)
        shared.write(own + digit, earlier + 1, is_last, PTX)
        shared.warp_barrier(PTX)
        ranks = ranks + (earlier,)
    tl.debug_barrier()

    # Each count becomes the place of that warp's first key with that digit.
    counts = shared.read(table, PTX)
    totals = tl.sum(counts, 0)
    ends = tl.cumsum(totals, 0)
    starts = (ends - totals)[None, :] + tl.cumsum(counts, 0) - counts
    tl.debug_barrier()
    shared.write(table, starts, True, PTX)
    tl.debug_barrier()
    places = ()  # type: tl.tuple
    for item in tl.static_range(len(keys)):
        places = places + (ranks[item] + shared.read(own + digit_of(keys[item], low_bit), PTX),)
    return places, ends


@triton.jit
def _rank_in_warp(digit: tl.tensor, PTX: tl.constexpr) -> tl.tuple:
    """Returns how many earlier lanes have the same digit, and whether no later one has."""
    if PTX:
        peers = tl.inline_asm_elementwise(_PEERS, "=r,r", [digit], tl.uint32, False, 1)
        below = tl.inline_asm_elementwise("mov.u32 $0, %lanemask_lt;", "=r", [], tl.uint32, True, 1)
        above = tl.inline_asm_elementwise("mov.u32 $0, %lanemask_gt;", "=r", [], tl.uint32, True, 1)
        earlier = tl.inline_asm_elementwise("popc.b32 $0, $1;", "=r,r", [peers & below], tl.int32, True, 1)
        is_last = peers & above == 0
    else:
        # One sum counts the earlier lanes in its low bits, and this lane and the later ones above them.
        lane, by_warp = tl.arange(0, WARP), digit.reshape(digit.shape[0] // WARP, WARP)
        weights = tl.where(lane[:, None, None] < lane[None, None, :], 1, WARP)
        same = tl.trans(by_warp)[:, :, None] == by_warp[None, :, :]
        counts = tl.sum(tl.where(same, weights, 0), 0).reshape(digit.shape)
        earlier, is_last = counts % WARP, counts // WARP == 1
    return earlier, is_last


@triton.jit
def exchange(keys: tl.tuple, positions: tl.tuple, places: tl.tuple, arrays: Arrays, PTX: tl.constexpr) -> tl.tuple:
    """Moves the keys and their positions to `places` in the tile."""
    for item in tl.static_range(len(keys)):
        shared.write(arrays.keys + places[item], keys[item], True, PTX)
    for item in tl.static_range(len(keys)):
        shared.write(arrays.positions + places[item], positions[item], True, PTX)
    tl.debug_barrier()
    first = first_places(keys[0].shape[0], len(keys))
    moved_keys, moved_positions = (), ()  # type: tl.tuple, tl.tuple
    for item in tl.static_range(len(keys)):
        moved_keys = moved_keys + (shared.read(arrays.keys + first + item * WARP, PTX),)
        moved_positions = moved_positions + (shared.read(arrays.positions + first + item * WARP, PTX),)
    return moved_keys, moved_positions
