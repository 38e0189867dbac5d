"""The kernel that picks a row's token from the summaries of its groups.

Top-p's cut is never computed. The race's winner is tested against it, by the weight of the tokens that sort after the
winner. If it fails, so does every token before it, and the race is run again among the rest with the same noise.
That takes 1 + ln(1 / top_p) rounds on average, and ends with the token that a race among the kept tokens gives.
"""

from __future__ import annotations

import triton
import triton.language as tl
from triton.language.extra import libdevice

from tilewright.kernels.lang import math as tm
from tilewright.kernels.lang.dependent_launch import wait_for_predecessor
from tilewright.kernels.lang.grid import nth_tile, program_tiles
from tilewright.kernels.sampler.groups import best_kept_ratio, first_top_group, list_groups, mass_of_groups, top_score
from tilewright.kernels.sampler.rows import (
    GROUP,
    NO_TOKEN,
    Cut,
    Row,
    Sampling,
    has_top_k,
    is_kept,
    load_scores,
    locate_row,
)
from tilewright.kernels.sampler.shortlist import list_tokens, listed_mass, race
from tilewright.kernels.sampler.threshold import kth_threshold

_UNDERFLOW = tl.constexpr(104.0)  # a score this far below the top has a weight of zero in float32


@triton.jit(debug=True)
def tilewright_choose_token(
    call: Sampling,
    out: tl.tensor,
    tiles: tl.tensor | None,
    BLOCK: tl.constexpr,  # entries in a step over the groups' summaries, or in a search
    LIST_BLOCK: tl.constexpr,  # tokens in a step over the shortlist
    GROUPS: tl.constexpr,  # in a step over the logits
    PDL: tl.constexpr,
) -> None:
    wait_for_predecessor(PDL)
    for n in range(program_tiles(tiles)):
        index = nth_tile(n)
        row = locate_row(call, index)
        top = top_score(call, row, BLOCK)
        token = NO_TOKEN
        if call.temperature == 0:
            token = _first_top_token(call, row, top, BLOCK)
        elif tl.abs(top) < float("inf"):
            if has_top_k(call):
                token = _sample_top_k(call, row, top, BLOCK, LIST_BLOCK, GROUPS)
            else:
                token = _sample_whole_row(call, row, top, BLOCK, LIST_BLOCK, GROUPS)
        tl.store(out + index, token)
        tl.device_assert(token != NO_TOKEN, "cannot sample from a row of logits that has NaN or +inf, or only -inf")


@triton.jit
def _first_top_token(call: Sampling, row: Row, top: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    scores, tokens = load_scores(call, row, tl.full((1, 1), 0, tl.int32) + first_top_group(call, row, top, BLOCK))
    return tl.min(tl.where((scores == top) | (scores != scores), tokens, NO_TOKEN))


@triton.jit
def _sample_top_k(
    call: Sampling, row: Row, top: tl.tensor, BLOCK: tl.constexpr, LIST_BLOCK: tl.constexpr, GROUPS: tl.constexpr
) -> tl.tensor:
    """The k-th largest of the groups' maxima is at most the k-th largest score, so it bounds the shortlist."""
    least = kth_threshold(row.maxima, call.groups, call.top_k, call.top_k // 8, top - _UNDERFLOW, top, BLOCK)
    length, is_loose = 0, True
    while is_loose:  # a long list is made once more from the exact threshold, which spares the race most of its noise
        bound = least
        length = list_tokens(call, row, list_groups(call, row, top, bound, None, BLOCK), bound, GROUPS)
        least = kth_threshold(row.listed_scores, length, call.top_k, 0, bound, top, BLOCK)
        is_loose = (length > BLOCK) & (least > bound)
    total = listed_mass(row, length, top, Cut(least, 0), LIST_BLOCK)
    score, token, is_done = tl.maximum(least, _min_p_score(call, top)), -1, False
    while not is_done:
        score, token = race(call, row, length, top, Cut(score, token + 1), LIST_BLOCK)
        is_done = call.tail <= 0
        if not is_done:
            is_done = _is_in_top_p(call, listed_mass(row, length, top, Cut(score, token + 1), LIST_BLOCK), total)
    return token


@triton.jit
def _sample_whole_row(
    call: Sampling, row: Row, top: tl.tensor, BLOCK: tl.constexpr, LIST_BLOCK: tl.constexpr, GROUPS: tl.constexpr
) -> tl.tensor:
    """A group can hold the winner only if its own winner, kept or not, is as good as the best that is kept."""
    total = mass_of_groups(call, row, top, top - _UNDERFLOW, BLOCK)
    score, token, is_done = tl.maximum(top - _UNDERFLOW, _min_p_score(call, top)), -1, False
    while not is_done:
        least_ratio = best_kept_ratio(call, row, top, Cut(score, token + 1), BLOCK)
        length = list_tokens(call, row, list_groups(call, row, top, score, least_ratio, BLOCK), score, GROUPS)
        score, token = race(call, row, length, top, Cut(score, token + 1), LIST_BLOCK)
        is_done = call.tail <= 0
        if not is_done:  # in a peaked row, this upper bound mostly spares the pass over the logits
            is_done = _is_in_top_p(call, mass_of_groups(call, row, top, score, BLOCK) - tl.exp(score - top), total)
        if not is_done:
            is_done = _is_in_top_p(call, _row_mass(call, row, top, Cut(score, token + 1), GROUPS), total)
    return token


@triton.jit
def _min_p_score(call: Sampling, top: tl.tensor) -> tl.tensor:
    """The lowest score whose weight reaches `min_p`."""
    gap = tl.minimum(libdevice.log(call.min_p), 0.0)
    score = top + gap
    next_score = (score.to(tl.int32, bitcast=True) + tl.where(score < 0, -1, 1)).to(tl.float32, bitcast=True)
    return tl.where(score - top < gap, next_score, score)  # the sum may have been rounded down


@triton.jit
def _is_in_top_p(call: Sampling, mass_after: tl.tensor, total: tl.tensor) -> tl.tensor:
    """Whether a token's cumulative probability, in ascending order, passes 1 - top_p. The last token always stays."""
    return (mass_after <= 0) | (tm.divide(total - mass_after, total) > call.tail)


@triton.jit
def _row_mass(call: Sampling, row: Row, top: tl.tensor, cut: Cut, GROUPS: tl.constexpr) -> tl.tensor:
    """The weight of all the tokens that the cut keeps."""
    total = tl.zeros((GROUPS, GROUP), tl.float32)
    for start in tl.range(0, call.groups, GROUPS, num_stages=3):
        scores, tokens = load_scores(call, row, start + tl.arange(0, GROUPS)[:, None])
        total += tl.where(is_kept(scores, tokens, cut), tl.exp(scores - top), 0.0)
    return tl.sum(tl.sum(total, 1))
