"""Passes by one program that make and read a row's shortlist. `top` is the row's highest score."""

from __future__ import annotations

import triton
import triton.language as tl
from triton.language.extra import libdevice

from tilewright.kernels.sampler.rows import NO_TOKEN, Cut, Row, Sampling, is_kept, load_noise, load_scores, winner_of


@triton.jit
def list_tokens(call: Sampling, row: Row, groups: tl.tensor, least: tl.tensor, GROUPS: tl.constexpr) -> tl.tensor:
    """Lists the tokens of the listed groups that score `least` or more, and counts them."""
    length = 0
    for start in range(0, groups, GROUPS):
        slot = start + tl.arange(0, GROUPS)[:, None]
        scores, tokens = load_scores(call, row, tl.load(row.listed_groups + slot, slot < groups, other=call.groups))
        wanted = scores >= least
        counts = tl.sum(wanted.to(tl.int32), 1)
        # Triton 3.6 cannot compile a scan of these counts, since several threads hold each one.
        earlier = tl.sum(tl.where(start + tl.arange(0, GROUPS)[None, :] < slot, counts[None, :], 0), 1, keep_dims=True)
        place = length + earlier + tl.cumsum(wanted.to(tl.int32), 1) - 1
        place, wanted = _by_vector(call, place), _by_vector(call, wanted)
        tl.store(row.listed_scores + place, _by_vector(call, scores), wanted)
        tl.store(row.listed_tokens + place, _by_vector(call, tokens), wanted)
        length += tl.sum(counts)
    tl.debug_barrier()
    return length


@triton.jit
def _by_vector(call: Sampling, x: tl.tensor) -> tl.tensor:
    """A scattered store gives each thread a row. If that is the vector that it loaded, no value changes threads."""
    WIDTH: tl.constexpr = 128 // call.logits.dtype.element_ty.primitive_bitwidth
    return tl.reshape(x, (x.shape[0] * x.shape[1] // WIDTH, WIDTH))


@triton.jit
def race(call: Sampling, row: Row, length: tl.tensor, top: tl.tensor, cut: Cut, BLOCK: tl.constexpr) -> tl.tuple:
    """The score and token of the winner among the listed tokens that the cut keeps."""
    ratio = tl.full((BLOCK,), -1.0, tl.float32)
    score = tl.full((BLOCK,), float("inf"), tl.float32)
    winner = tl.full((BLOCK,), NO_TOKEN, tl.int32)
    for start in range(0, length, BLOCK):
        scores, tokens = _load(row, start + tl.arange(0, BLOCK), length)
        ratios = tl.where(is_kept(scores, tokens, cut), libdevice.exp(scores - top) / load_noise(call, row, tokens), -2)
        ratio, score, winner = winner_of(ratios, scores, tokens, ratio, score, winner)
    _, score, winner = tl.reduce((ratio, score, winner), 0, winner_of)
    return score, winner


@triton.jit
def listed_mass(row: Row, length: tl.tensor, top: tl.tensor, cut: Cut, BLOCK: tl.constexpr) -> tl.tensor:
    """The weight of the listed tokens that the cut keeps."""
    total = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, length, BLOCK):
        scores, tokens = _load(row, start + tl.arange(0, BLOCK), length)
        total += tl.where(is_kept(scores, tokens, cut), libdevice.exp(scores - top), 0.0)
    return tl.sum(total)


@triton.jit
def _load(row: Row, slot: tl.tensor, length: tl.tensor) -> tl.tuple:
    scores = tl.load(row.listed_scores + slot, slot < length, other=float("-inf"))
    return scores, tl.load(row.listed_tokens + slot, slot < length, other=0)
