"""Top-k: selects the k lowest sort keys of each line. Ties go to the earliest position."""

from __future__ import annotations

from math import isqrt

import torch
import triton
import triton.language as tl

from tilewright.core import Planner, cdiv
from tilewright.kernels.hints import next_power_of_2
from tilewright.kernels.lang.dependent_launch import wait_for_predecessor
from tilewright.kernels.lang.grid import launch_tiles, nth_tile, program_tiles
from tilewright.kernels.lang.indexing import unravel
from tilewright.kernels.lang.ordering import sort_key
from tilewright.kernels.lines import Lines, LineView, address, hint_bound, locate_lines
from tilewright.kernels.sorting_network import UNSIGNED, Sorted, store_sorted

_ROUNDS_TILE = 512  # elements
_ROUNDS_WARPS = 1  # more warps would share a long line, and need a barrier in every round
_MIN_SELECT_BLOCK, _MAX_SELECT_BLOCK = 512, 8192  # keys that one program searches
_SELECT_ELEMENTS_PER_THREAD = 16
_MIN_GROUP, _MAX_GROUP = 4, 256
_MINIMA_TILE = 4096  # elements
MAX_SELECT_K = _MAX_SELECT_BLOCK // _MIN_GROUP


@triton.jit
def tilewright_topk_by_rounds(
    x: LineView,
    out: Sorted,
    sizes: tl.tuple,
    length: tl.tensor,
    k: tl.tensor,
    tiles: tl.tensor,
    LARGEST: tl.constexpr,
    LINES: tl.constexpr,
    BLOCK: tl.constexpr,
    RUN: tl.constexpr,
    SLOTS: tl.constexpr,
    INDEX: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One warp holds whole lines, and extracts the minimum of each in k rounds."""
    wait_for_predecessor(PDL)
    for n in range(program_tiles(tiles)):
        tile = nth_tile(n)
        lines, line_mask = locate_lines(tl.cast(tile, INDEX), sizes, LINES)
        # Loading in runs spreads the lines across the warp's lanes, so one shuffle serves all lines in a round.
        position = tl.arange(0, BLOCK // RUN)[None, :, None] * RUN + tl.arange(0, RUN)[None, None, :]
        mask = line_mask[:, :, None] & (position < length)
        values = tl.load(address(x, (lines[0][:, :, None],) + lines[1:], position), mask)
        keys = sort_key(values, mask, LARGEST).reshape(LINES, BLOCK)
        if values.dtype.primitive_bitwidth <= 16:
            chosen, _ = _packed_rounds(keys * BLOCK, SLOTS)
        elif values.dtype == tl.float32:
            # The position replaces each key's low bits, which seldom affect the order. If they might, redo it exactly.
            chosen, difference = _packed_rounds(keys // BLOCK * BLOCK, SLOTS)
            if tl.min(tl.where(line_mask, difference, BLOCK)) < BLOCK:
                chosen = _exact_rounds(keys, k, SLOTS)
        else:
            chosen = _exact_rounds(keys, k, SLOTS)
        slot = tl.arange(0, SLOTS)[None, :]
        store_sorted(x, out, lines, slot, chosen, line_mask & (slot < k))


@triton.jit
def _packed_rounds(keys: tl.tensor, SLOTS: tl.constexpr) -> tl.tuple:
    """Packs positions into the low bits of 32-bit keys, which must be zero, so that a round is one reduction.

    Also returns the smallest XOR of successive minima, up to the first one that is not selected. If that is below
    BLOCK, two keys were equal in their high bits.
    """
    BLOCK: tl.constexpr = keys.shape[1]
    words = keys | tl.arange(0, BLOCK)[None, :].to(tl.uint32)
    slot = tl.arange(0, SLOTS)[None, :]
    chosen = tl.zeros((keys.shape[0], SLOTS), tl.uint32)
    difference = tl.full((keys.shape[0], 1), BLOCK, tl.uint32)
    word = tl.min(words, 1, keep_dims=True)
    for rank in tl.static_range(SLOTS):
        chosen = tl.where(slot == rank, word, chosen)
        # Subtracting `word + 1` wraps the words already taken around to the top, so they need no masking.
        offset = word ^ 0xFFFFFFFF
        next_word = tl.min(words + offset, 1, keep_dims=True) - offset
        difference = tl.minimum(difference, next_word ^ word)
        word = next_word
    return (chosen % BLOCK).to(tl.int32), difference


@triton.jit
def _exact_rounds(keys: tl.tensor, k: tl.tensor, SLOTS: tl.constexpr) -> tl.tensor:
    BLOCK: tl.constexpr = keys.shape[1]
    highest = tl.full((), (1 << keys.dtype.primitive_bitwidth) - 1, keys.dtype)
    positions = tl.broadcast_to(tl.arange(0, BLOCK)[None, :], keys.shape)
    slot = tl.arange(0, SLOTS)[None, :]
    chosen = tl.zeros((keys.shape[0], SLOTS), tl.int32)
    for rank in range(k):
        lowest = tl.min(keys, 1, keep_dims=True)
        first = tl.min(tl.where(keys == lowest, positions, BLOCK), 1, keep_dims=True)
        chosen = tl.where(slot == rank, first, chosen)
        taken = positions == first
        keys = tl.where(taken, highest, keys)
        positions = tl.where(taken, BLOCK, positions)
    return chosen


@triton.jit
def tilewright_group_minima(
    x: LineView,
    minima: LineView,
    sizes: tl.tuple,
    length: tl.tensor,
    blocks: tl.tensor,
    tiles: tl.tensor,
    LARGEST: tl.constexpr,
    GROUPS: tl.constexpr,
    GROUP: tl.constexpr,
    INDEX: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Stores the lowest key of each group of GROUP consecutive elements."""
    wait_for_predecessor(PDL)
    for n in range(program_tiles(tiles)):
        tile = nth_tile(n)
        block, line_tile = unravel(tl.cast(tile, INDEX), (blocks, 1))
        lines, _ = locate_lines(line_tile, sizes, 1)
        group = block * GROUPS + tl.arange(0, GROUPS)[:, None]
        position = group * GROUP + tl.arange(0, GROUP)[None, :]
        mask = position < length
        keys = sort_key(tl.load(address(x, lines, position), mask), mask, LARGEST)
        tl.store(address(minima, lines, group), tl.min(keys, 1, keep_dims=True), group * GROUP < length)


@triton.jit
def tilewright_select_by_threshold(
    x: LineView,
    groups: tl.tuple,  # a LineView of the k groups to search, in ascending order, or empty to search the whole line
    chosen: LineView,
    sizes: tl.tuple,
    length: tl.tensor,
    k: tl.tensor,
    tiles: tl.tensor,
    LARGEST: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCK: tl.constexpr,
    INDEX: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A radix select: stores the positions of the k lowest keys, in ascending order of position."""
    wait_for_predecessor(PDL)
    for n in range(program_tiles(tiles)):
        tile = nth_tile(n)
        lines, _ = locate_lines(tl.cast(tile, INDEX), sizes, 1)
        position = tl.arange(0, BLOCK)[None, :]
        if len(groups) > 0:
            slot = position // GROUP
            listed = slot < k
            group = tl.load(address(groups, lines, slot), listed, other=0)
            position = group * GROUP + position % GROUP
            mask = listed & (position < length)
        else:
            mask = position < length
        values = tl.load(address(x, lines, position), mask)
        keys = sort_key(values, mask, LARGEST)

        # Find, one bit at a time, the highest threshold that has at most k keys below it.
        threshold = tl.full((), 0, keys.dtype)
        bit = tl.full((), 1 << (values.dtype.primitive_bitwidth - 1), keys.dtype)
        below = tl.full((), 0, tl.int32)
        while (bit != 0) & (below != k):
            count = tl.sum(tl.sum((keys < (threshold | bit)).to(tl.int32), 1), 0)
            threshold = tl.where(count <= k, threshold | bit, threshold)
            below = tl.where(count <= k, count, below)
            bit = bit >> 1

        # One scan counts the keys below the threshold in its low 16 bits, and those equal to it in its high 16 bits.
        counts = tl.cumsum(tl.where(keys == threshold, 1 << 16, (keys < threshold).to(tl.int32)), 1)
        ties, wanted = counts >> 16, k - below
        taken = (keys < threshold) | ((keys == threshold) & (ties <= wanted))
        tl.store(address(chosen, lines, (counts & 0xFFFF) + tl.minimum(ties, wanted) - 1), position, taken)


def launch_rounds(p: Planner, lines: Lines, x: LineView, out: Sorted, length: int, k: int, largest: bool) -> None:
    block = max(next_power_of_2(length), 16)
    count, vector = max(_ROUNDS_TILE // block, 1), p.target.vector_bytes // x.base.dtype.itemsize
    launch_tiles(
        p,
        tilewright_topk_by_rounds,
        lines.tiles(count),
        *(x, out, lines.sizes, hint_bound(length, x), k),
        LARGEST=largest,
        LINES=count,
        BLOCK=block,
        RUN=min(p.target.warp_size * vector // count, block),
        SLOTS=next_power_of_2(k),
        INDEX=lines.index_dtype,
        num_warps=_ROUNDS_WARPS,
    )


def select_top(p: Planner, lines: Lines, x: LineView, length: int, k: int, largest: bool) -> LineView:
    """Returns a buffer with the positions of each line's top k, in ascending order.

    The top k lie within the k groups that have the lowest minima. So a line too long for one program is read once
    for its groups' minima, and the same selection among those finds the groups to search.
    """
    groups: LineView | tuple[()] = ()
    group, candidates, bound = 1, length, hint_bound(length, x)
    if length > _MAX_SELECT_BLOCK:
        group = min(max(next_power_of_2(isqrt(length // k)), _MIN_GROUP), _MAX_GROUP)
        group = min(group, _MAX_SELECT_BLOCK // next_power_of_2(k))
        count, blocks = cdiv(length, group), cdiv(length, _MINIMA_TILE)
        minima = lines.scratch(p, count, UNSIGNED[x.base.dtype.itemsize])
        launch_tiles(
            p,
            tilewright_group_minima,
            lines.tiles(1) * blocks,
            *(x, minima, lines.sizes, bound, blocks),
            LARGEST=largest,
            GROUPS=_MINIMA_TILE // group,
            GROUP=group,
            INDEX=lines.index_dtype,
        )
        groups, candidates = select_top(p, lines, minima, count, k, largest=False), k * group
    block = max(next_power_of_2(candidates), _MIN_SELECT_BLOCK)
    chosen = lines.scratch(p, k, torch.int32)
    launch_tiles(
        p,
        tilewright_select_by_threshold,
        lines.tiles(1),
        *(x, groups, chosen, lines.sizes, bound, k),
        LARGEST=largest,
        GROUP=group,
        BLOCK=block,
        INDEX=lines.index_dtype,
        num_warps=max(block // (_SELECT_ELEMENTS_PER_THREAD * p.target.warp_size), 1),
    )
    return chosen
