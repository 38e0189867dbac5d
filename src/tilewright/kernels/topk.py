"""The kernels that choose a line's k lowest keys. Of equal keys, the earliest is chosen first."""

from __future__ import annotations

import triton
import triton.language as tl

from tilewright.kernels.lang.dependent_launch import wait_for_predecessor
from tilewright.kernels.lang.indexing import unravel
from tilewright.kernels.lang.ordering import sort_key
from tilewright.kernels.lines import address, locate
from tilewright.kernels.sort import write_chosen


@triton.jit
def topk_by_rounds(
    x: tl.tuple,
    out: tl.tuple,
    sizes: tl.tuple,
    length: tl.tensor,
    k: tl.tensor,
    LARGEST: tl.constexpr,
    LINES: tl.constexpr,
    BLOCK: tl.constexpr,
    RUN: tl.constexpr,
    SLOTS: tl.constexpr,
    INDEX: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One warp holds whole lines, and takes one more element from each in every round."""
    wait_for_predecessor(PDL)
    lines, exists = locate(tl.program_id(0).to(INDEX), sizes, LINES)
    # Read in runs, the lines lie side by side in the warp, and one instruction serves a round of them all.
    position = tl.arange(0, BLOCK // RUN)[None, :, None] * RUN + tl.arange(0, RUN)[None, None, :]
    mask = exists[:, :, None] & (position < length)
    values = tl.load(address(x, (lines[0][:, :, None],) + lines[1:], position), mask)
    keys = sort_key(values, mask, LARGEST).reshape(LINES, BLOCK)
    if values.dtype.primitive_bitwidth <= 16:
        chosen, _ = _packed_rounds(keys * BLOCK, SLOTS)
    elif values.dtype == tl.float32:
        # The position takes the place of a key's last bits, which seldom decide. Where they might, start again.
        chosen, difference = _packed_rounds(keys // BLOCK * BLOCK, SLOTS)
        if tl.min(tl.where(exists, difference, BLOCK)) < BLOCK:
            chosen = _exact_rounds(keys, k, SLOTS)
    else:
        chosen = _exact_rounds(keys, k, SLOTS)
    slot = tl.arange(0, SLOTS)[None, :]
    write_chosen(x, out, lines, slot, chosen, exists & (slot < k))


@triton.jit
def _packed_rounds(keys: tl.tensor, SLOTS: tl.constexpr) -> tl.tuple:
    """For 32-bit keys whose last bits are free to hold a position: one reduction a round.

    Also gives the least XOR of two successive words, the first one left out included.
    """
    BLOCK: tl.constexpr = keys.shape[1]
    words = keys | tl.arange(0, BLOCK)[None, :].to(tl.uint32)
    slot = tl.arange(0, SLOTS)[None, :]
    chosen = tl.zeros((keys.shape[0], SLOTS), tl.uint32)
    difference = tl.full((keys.shape[0], 1), BLOCK, tl.uint32)
    word = tl.min(words, 1, keep_dims=True)
    for turn in tl.static_range(SLOTS):
        chosen = tl.where(slot == turn, word, chosen)
        # Less `word + 1`, the words already taken wrap round to the top, so none needs striking out.
        offset = word ^ 0xFFFFFFFF
        following = tl.min(words + offset, 1, keep_dims=True) - offset
        difference = tl.minimum(difference, following ^ word)
        word = following
    return (chosen % BLOCK).to(tl.int32), difference


@triton.jit
def _exact_rounds(keys: tl.tensor, k: tl.tensor, SLOTS: tl.constexpr) -> tl.tensor:
    BLOCK: tl.constexpr = keys.shape[1]
    highest = tl.full((), (1 << keys.dtype.primitive_bitwidth) - 1, keys.dtype)
    positions = tl.broadcast_to(tl.arange(0, BLOCK)[None, :], keys.shape)
    slot = tl.arange(0, SLOTS)[None, :]
    chosen = tl.zeros((keys.shape[0], SLOTS), tl.int32)
    for turn in range(k):
        lowest = tl.min(keys, 1, keep_dims=True)
        first = tl.min(tl.where(keys == lowest, positions, BLOCK), 1, keep_dims=True)
        chosen = tl.where(slot == turn, first, chosen)
        taken = positions == first
        keys = tl.where(taken, highest, keys)
        positions = tl.where(taken, BLOCK, positions)
    return chosen


@triton.jit
def group_minima(
    x: tl.tuple,
    minima: tl.tuple,
    sizes: tl.tuple,
    length: tl.tensor,
    blocks: tl.tensor,
    LARGEST: tl.constexpr,
    GROUPS: tl.constexpr,
    GROUP: tl.constexpr,
    INDEX: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """The lowest key of every GROUP elements."""
    wait_for_predecessor(PDL)
    block, tile = unravel(tl.program_id(0).to(INDEX), (blocks, 1))
    lines, _ = locate(tile, sizes, 1)
    group = block * GROUPS + tl.arange(0, GROUPS)[:, None]
    position = group * GROUP + tl.arange(0, GROUP)[None, :]
    mask = position < length
    keys = sort_key(tl.load(address(x, lines, position), mask), mask, LARGEST)
    tl.store(address(minima, lines, group), tl.min(keys, 1, keep_dims=True), group * GROUP < length)


@triton.jit
def select_by_threshold(
    x: tl.tuple,
    groups: tl.tuple,  # the k groups to search, in rising order, or empty for the whole line
    chosen: tl.tuple,
    sizes: tl.tuple,
    length: tl.tensor,
    k: tl.tensor,
    LARGEST: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCK: tl.constexpr,
    INDEX: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Writes the positions of the k lowest keys, in rising order of position."""
    wait_for_predecessor(PDL)
    lines, _ = locate(tl.program_id(0).to(INDEX), sizes, 1)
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

    # Bit by bit, the highest threshold with no more than k keys below it.
    threshold = tl.full((), 0, keys.dtype)
    bit = tl.full((), 1 << (values.dtype.primitive_bitwidth - 1), keys.dtype)
    below = tl.full((), 0, tl.int32)
    while (bit != 0) & (below != k):
        count = tl.sum(tl.sum((keys < (threshold | bit)).to(tl.int32), 1), 0)
        threshold = tl.where(count <= k, threshold | bit, threshold)
        below = tl.where(count <= k, count, below)
        bit = bit >> 1

    # One scan counts the keys below the threshold in its low half, and those equal to it in its high half.
    counts = tl.cumsum(tl.where(keys == threshold, 1 << 16, (keys < threshold).to(tl.int32)), 1)
    ties, wanted = counts >> 16, k - below
    taken = (keys < threshold) | ((keys == threshold) & (ties <= wanted))
    tl.store(address(chosen, lines, (counts & 0xFFFF) + tl.minimum(ties, wanted) - 1), position, taken)
