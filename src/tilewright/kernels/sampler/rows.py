"""What the sampler's kernels share: their arguments, a row's workspace, and a token's score and noise."""

from __future__ import annotations

from typing import Any, NamedTuple

import triton
import triton.language as tl

from tilewright.kernels.lang import math as tm
from tilewright.kernels.lang import philox

GROUP = tl.constexpr(128)  # tokens
WORD_BITS = tl.constexpr(32)
WORDS_PER_GROUP = tl.constexpr(10 + 2 * GROUP.value)  # of the workspace, as `locate_row` divides it
NO_TOKEN = tl.constexpr(2**31 - 1)


class Sampling(NamedTuple):
    """One call. Options are run-time values, so that all of them share one binary."""

    logits: Any
    row_stride: Any
    token_stride: Any
    vocab: Any
    groups: Any  # in a row
    floats: Any  # the workspace
    ints: Any  # the same memory
    pitch: Any  # `groups`, rounded up to a multiple of WORD_BITS
    noise: Any  # contiguous. It is read only if `has_noise`, and otherwise `state` gives the noise
    has_noise: Any
    state: philox.PhiloxState
    has_penalty: Any
    penalty: Any
    inverse_penalty: Any
    temperature: Any
    inverse_temperature: Any
    top_k: Any
    tail: Any  # 1 - top_p
    min_p: Any
    divides: Any  # constexpr. PyTorch divides by a number on the CPU, and multiplies by its reciprocal elsewhere
    fast_log: Any  # constexpr


class Row(NamedTuple):
    """Pointers to a row's logits and workspace."""

    logits: Any
    first: Any  # the linear index of its first token
    # These have an entry for each group. All but the maxima are written only if there is no top-k.
    maxima: Any
    masses: Any  # the sum of its weights, relative to its own maximum
    ratios: Any  # of its winner, likewise
    winner_scores: Any
    winners: Any
    listed_groups: Any
    seen: Any  # a bit for each token: see `seen_bit`
    # The shortlist holds tokens in ascending order, and has room for them all.
    listed_scores: Any
    listed_tokens: Any


class Cut(NamedTuple):
    """A place in the stable ascending sort of a row's scores. Each filter keeps the tokens from some cut on."""

    score: Any
    token: Any


@triton.jit
def locate_row(call: Sampling, row: tl.tensor) -> Row:
    row, pitch = row.to(tl.int64), call.pitch
    start = row * pitch * WORDS_PER_GROUP
    floats, ints = call.floats + start, call.ints + start
    return Row(
        logits=call.logits + row * call.row_stride,
        first=row * call.vocab,
        maxima=floats,
        masses=floats + pitch,
        ratios=floats + 2 * pitch,
        winner_scores=floats + 3 * pitch,
        winners=ints + 4 * pitch,
        listed_groups=ints + 5 * pitch,
        seen=ints + 6 * pitch,
        listed_scores=floats + 10 * pitch,
        listed_tokens=ints + (10 + GROUP) * pitch,
    )


@triton.jit
def has_top_k(call: Sampling) -> tl.tensor:
    return (call.top_k > 0) & (call.top_k < call.vocab)


@triton.jit
def seen_bit(group: tl.tensor, column: tl.tensor) -> tl.tuple:
    """A word holds one column of WORD_BITS groups, so that a group's words load in vectors as its logits do."""
    return group // WORD_BITS * GROUP + column, 1 << (group % WORD_BITS)


@triton.jit
def load_scores(call: Sampling, row: Row, group: tl.tensor) -> tl.tuple:
    """The scores and tokens [N, GROUP] of the groups [N, 1]. Scores past the end of the row are -inf."""
    column = tl.arange(0, GROUP)[None, :]
    tokens = group * GROUP + column
    x = tl.load(row.logits + tokens * call.token_stride, tokens < call.vocab, other=float("-inf")).to(tl.float32)
    if call.has_penalty:
        word, bit = seen_bit(group, column)
        is_seen = (tl.load(row.seen + word, group < call.groups, other=0) & bit) != 0
        lowered = tm.divide(x, call.penalty) if call.divides else x * call.inverse_penalty
        x = tl.where(is_seen, tl.where(x < 0, x * call.penalty, lowered), x)
    if call.divides:
        scores = tm.divide(x, tl.where(call.temperature == 0, 1.0, call.temperature))
    else:
        scores = x * tl.where(call.temperature == 0, 1.0, call.inverse_temperature)
    return scores, tokens


@triton.jit
def load_noise(call: Sampling, row: Row, tokens: tl.tensor) -> tl.tensor:
    if call.has_noise:
        noise = tl.load(call.noise + row.first + tokens, tokens < call.vocab, other=1.0)
    else:
        noise = philox.exponential(philox.random_word(call.state, row.first + tokens), call.fast_log)
    return noise


@triton.jit
def is_kept(scores: tl.tensor, tokens: tl.tensor, cut: Cut) -> tl.tensor:
    return (scores > cut.score) | ((scores == cut.score) & (tokens >= cut.token))


@triton.jit
def winner_of(
    ratio_a: tl.tensor, score_a: tl.tensor, a: tl.tensor, ratio_b: tl.tensor, score_b: tl.tensor, b: tl.tensor
) -> tl.tuple:
    """The ratio, score and token of the better of two tokens. A tie goes to the lower token, as in argmax."""
    wins = (ratio_a > ratio_b) | ((ratio_a == ratio_b) & (a < b))
    return tl.where(wins, ratio_a, ratio_b), tl.where(wins, score_a, score_b), tl.where(wins, a, b)
