"""Passes by one program over the summaries of a row's groups. `top` is the row's highest score."""

from __future__ import annotations

import triton
import triton.language as tl
from triton.language.extra import libdevice

from tilewright.kernels.lang import math as tm
from tilewright.kernels.sampler.rows import NO_TOKEN, Cut, Row, Sampling, is_kept


@triton.jit
def top_score(call: Sampling, row: Row, BLOCK: tl.constexpr) -> tl.tensor:
    """NaN if any score is."""
    top = tl.full((BLOCK,), float("-inf"), tl.float32)
    for start in range(0, call.groups, BLOCK):
        top = tm.maximum(top, _load_maxima(call, row, start + tl.arange(0, BLOCK)))
    return tl.reduce(top, 0, tm.maximum)


@triton.jit
def first_top_group(call: Sampling, row: Row, top: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    first = tl.full((BLOCK,), NO_TOKEN, tl.int32)
    for start in range(0, call.groups, BLOCK):
        group = start + tl.arange(0, BLOCK)
        maxima = _load_maxima(call, row, group)
        first = tl.minimum(first, tl.where((maxima == top) | (maxima != maxima), group, NO_TOKEN))
    return tl.min(first)


@triton.jit
def mass_of_groups(call: Sampling, row: Row, top: tl.tensor, least: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    """The whole weight of the groups that have a score of `least` or more."""
    total = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, call.groups, BLOCK):
        group = start + tl.arange(0, BLOCK)
        maxima, masses = _load_maxima(call, row, group), tl.load(row.masses + group, group < call.groups, other=0.0)
        total += tl.where(maxima >= least, masses * libdevice.exp(maxima - top), 0.0)
    return tl.sum(total)


@triton.jit
def best_kept_ratio(call: Sampling, row: Row, top: tl.tensor, cut: Cut, BLOCK: tl.constexpr) -> tl.tensor:
    """The highest ratio among the groups' winners that the cut keeps, or zero. The row's winner has at least this."""
    best = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, call.groups, BLOCK):
        group = start + tl.arange(0, BLOCK)
        scores = tl.load(row.winner_scores + group, group < call.groups, other=float("-inf"))
        kept = is_kept(scores, tl.load(row.winners + group, group < call.groups, other=0), cut)
        best = tl.maximum(best, tl.where(kept, _load_ratios(call, row, top, group), 0.0))
    return tl.max(best)


@triton.jit
def list_groups(
    call: Sampling, row: Row, top: tl.tensor, least: tl.tensor, least_ratio: tl.tensor | None, BLOCK: tl.constexpr
) -> tl.tensor:
    """Lists the groups that have a score of `least` or more and a winner of `least_ratio` or more, and counts them."""
    count = 0
    for start in range(0, call.groups, BLOCK):
        group = start + tl.arange(0, BLOCK)
        wanted = _load_maxima(call, row, group) >= least
        if least_ratio is not None:
            wanted &= _load_ratios(call, row, top, group) >= least_ratio
        tl.store(row.listed_groups + count + tl.cumsum(wanted.to(tl.int32), 0) - 1, group, wanted)
        count += tl.sum(wanted.to(tl.int32))
    tl.debug_barrier()
    return count


@triton.jit
def _load_maxima(call: Sampling, row: Row, group: tl.tensor) -> tl.tensor:
    return tl.load(row.maxima + group, group < call.groups, other=float("-inf"))


@triton.jit
def _load_ratios(call: Sampling, row: Row, top: tl.tensor, group: tl.tensor) -> tl.tensor:
    ratios = tl.load(row.ratios + group, group < call.groups, other=0.0)
    return ratios * libdevice.exp(_load_maxima(call, row, group) - top)
