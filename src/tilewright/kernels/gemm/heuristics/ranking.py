"""Ranks a problem's configs, with no GPU and no timing."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import NamedTuple

from tilewright.core import InapplicableConstraint, Policy, cdiv
from tilewright.core.dtypes import short_name
from tilewright.core.policy import Pins
from tilewright.kernels.gemm.config import GemmConfig, Objections, merged
from tilewright.kernels.gemm.heuristics import hopper_choices
from tilewright.kernels.gemm.heuristics.choices import (
    against_config,
    against_pins,
    choices,
    cost_of,
    why_gluon,
    with_consequences,
)
from tilewright.kernels.gemm.heuristics.resources import shared_bytes
from tilewright.kernels.gemm.problem import Problem
from tilewright.kernels.hints import next_power_of_2, to_four_bits
from tilewright.targets import Target

_TALL_ROWS, _TALL_RESULT = 1024, 2**24  # some four waves of the largest tile


class Candidate(NamedTuple):
    config: GemmConfig
    cost: dict[str, float]  # by cause. On NVIDIA, microseconds on the card that the model was fitted to

    @property
    def total(self) -> float:
        return sum(self.cost.values())


class Winner(NamedTuple):
    """What `tilewright tune` found."""

    problem: Problem  # as it was timed; the result stands for its whole bucket
    config: GemmConfig
    microseconds: float
    stock_microseconds: float | None  # None where PyTorch has no such product
    beats_stock: bool

    def times(self) -> str:
        stock = f" against PyTorch's {self.stock_microseconds:,.1f}" if self.stock_microseconds else ""
        return f"{self.microseconds:,.1f} us{stock}"


@dataclass(frozen=True)
class Ranking:
    """It is worked out when first read, since fast mode declines most large products without it."""

    problem: Problem  # its bucket
    target: Target
    pins: Pins
    batch_invariant: bool
    winner: Winner | None = None  # set only if its config is the first candidate

    @cached_property
    def candidates(self) -> tuple[Candidate, ...]:
        """The best first; never empty. A winner that the model does not list has no cost."""
        problem, target = self.problem, self.target
        if self.winner:
            others = {c.config: c for c in _rank(problem, target, self.pins, self.batch_invariant).candidates}
            return others.pop(self.winner.config, Candidate(self.winner.config, {})), *others.values()
        found = [Candidate(c, cost_of(problem, c, target)) for c, reason in self._objections().items() if not reason]
        return tuple(sorted(found, key=lambda candidate: candidate.total))

    @property
    def rejected(self) -> tuple[tuple[GemmConfig, str], ...]:
        return tuple((config, reason) for config, reason in self._objections().items() if reason)

    def _objections(self) -> Objections:
        objections: Objections = {}
        for some in choices(self.problem, self.target, self.pins, self.batch_invariant):
            objections |= some
        return objections


def rank(
    problem: Problem, target: Target, pins: Pins = (), batch_invariant: bool = False, has_activation: bool = False
) -> Ranking:
    """Every candidate satisfies the pins. If none can, InapplicableConstraint says why.

    `patch` runs tall products with a gate or an activation at every new length. They are ranked at few sizes, since a
    ranking takes milliseconds, and a new tile takes seconds to compile.
    """
    is_coarse = problem.gated or (has_activation and is_tall(problem.m, problem.n))
    if problem.groups:  # the groups' sizes are a guess anyway, and a coarser total needs fewer general plans
        side = "m" if problem.has_ragged_rows else "k"
        problem = problem._replace(**{side: to_four_bits(getattr(problem, side))})
    elif not is_coarse and hopper_choices.is_candidate(problem, target) and not is_tall(problem.m // 4, problem.n):
        step = 16 if problem.m <= 512 else 32 if problem.m <= 1024 else 64  # its tiles come in steps of 16 rows
        return _rank(problem.bucket()._replace(m=int(cdiv(problem.m, step)) * step), target, pins, batch_invariant)
    elif is_tall(problem.m, problem.n):
        problem = problem._replace(m=next_power_of_2(problem.m))
    return _rank(problem.bucket(), target, pins, batch_invariant)


def is_tall(m: int, n: int) -> bool:
    """Its best config then hardly depends on M, so one general plan serves up to the next power of two."""
    return m > _TALL_ROWS and m * n >= _TALL_RESULT


def rank_under(
    policy: Policy,
    problem: Problem,
    target: Target,
    pins: Pins,
    against_gluon: Callable[[], str | None] = lambda: None,
    has_activation: bool = False,
) -> Ranking:
    """`rank`, without the configs that the policy forbids, or that the call has something against."""
    given = with_consequences(dict(pins))
    if not policy.allows_split_k(problem.dtype):
        if (splits := given.get("split_k", 1)) > 1 or given.get("stream_k"):
            pin = f"split_k={splits}" if splits > 1 else "stream_k=True"
            raise InapplicableConstraint(
                f"{pin} is forbidden for {short_name(problem.dtype)}, because its "
                "allow_*_reduced_precision_reduction in torch.backends.cuda.matmul is (False, False)"
            )
        pins = merged(pins, (("split_k", 1),))
    may_take_gluon = given.get("warp_specialized", True) and not hopper_choices.against_product(problem, target)
    if may_take_gluon and (reason := against_gluon()):
        if given.get("warp_specialized"):
            raise InapplicableConstraint(f"{why_gluon(dict(pins))} {reason}")
        pins = merged(pins, (("warp_specialized", False),))
    return rank(problem, target, pins, policy.batch_invariant, has_activation)


@lru_cache(maxsize=2048)
def _rank(problem: Problem, target: Target, pins: Pins, batch_invariant: bool) -> Ranking:
    ranking = Ranking(problem, target, pins, batch_invariant)
    if not any(None in some.values() for some in choices(problem, target, pins, batch_invariant)):
        given = ", ".join(f"{name}={value!r}" for name, value in pins) or "no pins"
        nearest, reason = min(ranking.rejected, key=lambda pair: shared_bytes(problem, pair[0], target))
        raise InapplicableConstraint(f"with {given}, no tile fits {target.name}: {nearest} {reason}")
    return ranking


def led_by(winner: Winner, ranking: Ranking) -> Ranking:
    """The ranking with a stored winner first, if it applies."""
    return ranking if against_winner(winner.config, ranking) else replace(ranking, winner=winner)


def against_winner(config: GemmConfig, ranking: Ranking) -> str | None:
    problem, target, invariant = ranking.problem, ranking.target, ranking.batch_invariant
    for name, value in ranking.pins:
        if getattr(config, name) != value:
            return f"does not have the pinned {name}={value!r}"
    if config.stream_k and "split_k" in (given := dict(ranking.pins)) and "stream_k" not in given:
        return f"shares steps along K, which the pinned split_k={given['split_k']} forbids"
    if invariant and config not in [candidate.config for candidate in ranking.candidates]:
        return "is not among the configs that keep rows batch invariant"
    return against_pins(vars(config), problem, target, invariant) or against_config(config, problem, target)
