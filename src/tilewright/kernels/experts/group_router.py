"""The router's kernels for DeepSeek's rule: experts are chosen by a biased score, from the best groups only.

In the forward, each group is padded to a power of two of lanes, so that a reshape of the tile separates the groups.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import triton
import triton.language as tl

from tilewright.core import Planner, Scalar, Spec
from tilewright.kernels.experts import router
from tilewright.kernels.experts.router import address, launch_over_tokens, ranks, scores_of
from tilewright.kernels.hints import next_power_of_2
from tilewright.kernels.lang import math as tm
from tilewright.kernels.lang.casts import cast, widen
from tilewright.kernels.lang.dependent_launch import wait_for_predecessor

SUM_EPS = 1e-20  # added to the sum of the chosen scores, which may all underflow
_SUM_EPS = tl.constexpr(SUM_EPS)


class Groups(NamedTuple):
    number: int
    size: int
    kept: int


def launch(
    p: Planner,
    tensors: tuple[Spec, ...],
    bias: Spec | None,
    groups: Groups,
    by_max: bool,
    scale: Scalar | None,
    **form: Any,
) -> None:
    """`tensors` are the logits, weights and ids."""
    group_block = next_power_of_2(groups.size)
    block, k = next_power_of_2(groups.number) * group_block, tensors[1].shape[1]
    arguments = bias, bias and bias.strides[0], groups, k, scale
    launch_over_tokens(
        p, tilewright_route_in_groups, tensors, block, *arguments, GROUP_BLOCK=group_block, BY_MAX=by_max, **form
    )


def launch_backward(p: Planner, tensors: tuple[Spec, ...], scale: Scalar | None, **form: Any) -> None:
    """`tensors` are the logits, the ids, and the gradients of the weights and of the logits."""
    router.launch(p, tilewright_route_in_groups_backward, tensors, tensors[1].shape[1], scale, **form)


@triton.jit
def tilewright_route_in_groups(
    logits: tl.tuple,
    weights: tl.tuple,
    ids: tl.tuple,
    tokens: tl.tensor,
    bias: tl.tensor,
    bias_stride: tl.tensor,
    groups: Groups,
    k: tl.tensor,
    scale: tl.tensor,
    SIGMOID: tl.constexpr,
    RENORMALIZE: tl.constexpr,
    BY_MAX: tl.constexpr,
    GROUP_BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    wait_for_predecessor(PDL)
    lane = tl.arange(0, BLOCK)[None, :]
    group, member = lane // GROUP_BLOCK, lane % GROUP_BLOCK
    expert, in_groups = group * groups.size + member, (group < groups.number) & (member < groups.size)
    for first in range(tl.program_id(0) * ROWS, tokens, tl.num_programs(0) * ROWS):
        token = first + tl.arange(0, ROWS)[:, None]
        exists = (token < tokens) & in_groups
        scores = _plain_scores(widen(tl.load(address(logits, token, expert), exists, other=0)), exists, SIGMOID)
        choice = scores
        if bias is not None:
            choice += tl.load(bias + expert.to(tl.int64) * bias_stride, in_groups, other=0).to(scores.dtype)
        if GROUP_BLOCK < BLOCK:
            exists &= _in_best_groups(choice, exists, groups, GROUP_BLOCK, BY_MAX)
        rank = ranks(choice, exists, k)
        chosen = exists & (rank < k)
        if RENORMALIZE:
            scores = tm.divide(scores, _sum_of(scores, chosen) + _SUM_EPS)
        if scale is not None:
            scores *= scale
        tl.store(address(weights, token, rank), cast(scores, weights.pointer.dtype.element_ty), chosen)
        tl.store(address(ids, token, rank), expert.to(tl.int64), chosen)


@triton.jit
def tilewright_route_in_groups_backward(
    logits: tl.tuple,
    ids: tl.tuple,
    grad_weights: tl.tuple,
    grad_logits: tl.tuple,
    tokens: tl.tensor,
    experts: tl.tensor,
    k: tl.tensor,
    scale: tl.tensor,
    SIGMOID: tl.constexpr,
    RENORMALIZE: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """It reads the forward's ids, because load balancing may have changed the bias since."""
    wait_for_predecessor(PDL)
    expert = tl.arange(0, BLOCK)[None, :]
    for first in range(tl.program_id(0) * ROWS, tokens, tl.num_programs(0) * ROWS):
        token = first + tl.arange(0, ROWS)[:, None]
        exists = (token < tokens) & (expert < experts)
        stored = tl.load(address(logits, token, expert), exists, other=0)
        rank = tl.full((ROWS, BLOCK), BLOCK, tl.int32)
        for place in range(k):
            picked = tl.load(address(ids, token, tl.cast(place, tl.int32)), token < tokens, other=0)
            rank = tl.where(picked.to(tl.int32) == expert, place, rank)
        chosen = exists & (rank < k)
        x = widen(stored)
        scores = _plain_scores(x, exists, SIGMOID)
        grad = tl.load(address(grad_weights, token, rank), chosen, other=0).to(x.dtype)
        if scale is not None:
            grad *= scale

        # `terms` are the gradients of the scores' logarithms, and `total` is their sum.
        if RENORMALIZE:
            divisor = _sum_of(scores, chosen) + _SUM_EPS
            weights, shortfall = tm.divide(scores, divisor), tm.reciprocal(divisor) * _SUM_EPS  # these sum to 1
            # Measuring from the largest weight's gradient keeps a sure expert's gradient from cancelling.
            heaviest = chosen & (weights == tl.max(tl.where(chosen, weights, 0), 1, keep_dims=True))
            base = tl.max(tl.where(heaviest, grad, -float("inf")), 1, keep_dims=True)
            excess = _sum_of((grad - base) * weights, chosen) - base * shortfall
            terms, total = tl.where(chosen, (grad - base - excess) * weights, 0), (base + excess) * shortfall
        else:
            terms = tl.where(chosen, grad * scores, 0)
            total = _sum_of(terms, chosen)
        result = terms * tm.sigmoid(-x, x.dtype) if SIGMOID else terms - total * scores
        tl.store(address(grad_logits, token, expert), cast(result, stored.dtype), exists)


@triton.jit
def _sum_of(x: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.sum(tl.where(mask, x, 0), 1, keep_dims=True)


@triton.jit
def _plain_scores(x: tl.tensor, exists: tl.tensor, SIGMOID: tl.constexpr) -> tl.tensor:
    """The sigmoid is PyTorch's own formula, since its last place can decide between two experts."""
    return tm.sigmoid(x, x.dtype) if SIGMOID else scores_of(x, exists, False, False)


@triton.jit
def _in_best_groups(
    choice: tl.tensor, exists: tl.tensor, groups: Groups, GROUP_BLOCK: tl.constexpr, BY_MAX: tl.constexpr
) -> tl.tensor:
    ROWS: tl.constexpr = choice.shape[0]
    GROUPS: tl.constexpr = choice.shape[1] // GROUP_BLOCK
    # A NaN counts as the largest, and `tl.max` would skip it.
    members = tl.where(exists, tl.where(choice != choice, float("inf"), choice), -float("inf"))
    members = tl.reshape(members, (ROWS, GROUPS, GROUP_BLOCK))
    merit = tl.max(members, 2)
    if not BY_MAX:
        member = tl.arange(0, GROUP_BLOCK)[None, None, :]
        best = tl.min(tl.where(members == merit[:, :, None], member, GROUP_BLOCK), 2, keep_dims=True)
        merit += tl.max(tl.where(member == best, -float("inf"), members), 2)
    kept = ranks(merit, tl.arange(0, GROUPS)[None, :] < groups.number, groups.kept) < groups.kept
    return tl.reshape(tl.broadcast_to(kept[:, :, None], members.shape), choice.shape)
