"""The kernels that run before the choice: one marks the tokens to penalise, and one summarises each group."""

from __future__ import annotations

import triton
import triton.language as tl

from tilewright.kernels.lang import math as tm
from tilewright.kernels.lang.dependent_launch import wait_for_predecessor
from tilewright.kernels.lang.grid import nth_tile, program_tiles
from tilewright.kernels.lang.indexing import unravel
from tilewright.kernels.sampler.rows import (
    GROUP,
    WORD_BITS,
    Row,
    Sampling,
    has_top_k,
    load_noise,
    load_scores,
    locate_row,
    seen_bit,
    winner_of,
)


@triton.jit(debug=True)
def tilewright_mark_seen(
    call: Sampling,
    previous: tl.tensor,
    strides: tl.tuple,
    length: tl.tensor,
    tiles: tl.tensor | None,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One program clears a row's bits, and sets those of its previous tokens."""
    wait_for_predecessor(PDL)
    for n in range(program_tiles(tiles)):
        index = nth_tile(n)
        row, lanes = locate_row(call, index), tl.arange(0, BLOCK)
        words = call.pitch // WORD_BITS * GROUP
        for start in range(0, words, BLOCK):
            tl.store(row.seen + start + lanes, 0, start + lanes < words)
        tl.debug_barrier()
        history = previous + index * strides[0]
        lowest = tl.zeros((BLOCK,), tl.int64)
        for start in range(0, length, BLOCK):
            tokens = tl.load(history + (start + lanes) * strides[1], start + lanes < length, other=call.vocab)
            word, bit = seen_bit(tokens.to(tl.int32) // GROUP, tokens.to(tl.int32) % GROUP)
            tl.atomic_or(row.seen + word, bit, (tokens >= 0) & (tokens < call.vocab), sem="relaxed")
            lowest = tl.minimum(lowest, tokens)
        tl.device_assert(lowest >= 0, "previous_tokens holds a negative token")


@triton.jit
def tilewright_summarize_groups(
    call: Sampling,
    blocks: tl.tensor,
    tiles: tl.tensor | None,
    GROUPS: tl.constexpr,
    RACE_GROUPS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Stores the maximum of each of GROUPS groups. Without top-k any token may win, so each group also runs a race."""
    wait_for_predecessor(PDL)
    for n in range(program_tiles(tiles)):
        block, index = unravel(nth_tile(n), (blocks, 1))
        row = locate_row(call, index)
        if (call.temperature == 0) | has_top_k(call):
            group = block * GROUPS + tl.arange(0, GROUPS)
            scores, _ = load_scores(call, row, group[:, None])
            tl.store(row.maxima + group, tl.reduce(scores, 1, tm.maximum), group < call.groups)
        else:
            # Philox needs many registers for each token, so a step takes few groups.
            for start in range(block * GROUPS, tl.minimum((block + 1) * GROUPS, call.groups), RACE_GROUPS):
                _race_in_groups(call, row, start + tl.arange(0, RACE_GROUPS))


@triton.jit
def _race_in_groups(call: Sampling, row: Row, group: tl.tensor) -> None:
    scores, tokens = load_scores(call, row, group[:, None])
    maxima = tl.reduce(scores, 1, tm.maximum)
    weights = tm.shifted_exp(scores, maxima[:, None], False)
    ratios = weights / load_noise(call, row, tokens)
    ratio, score, winner = tl.reduce((ratios, scores, tokens), 1, winner_of)
    mask = group < call.groups
    tl.store(row.maxima + group, maxima, mask)
    tl.store(row.masses + group, tl.sum(weights, 1), mask)
    tl.store(row.ratios + group, ratio, mask)
    tl.store(row.winner_scores + group, score, mask)
    tl.store(row.winners + group, winner, mask)
