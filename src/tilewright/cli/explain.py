"""`tilewright explain`."""

from __future__ import annotations

import re
import textwrap
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from tilewright import targets
from tilewright.aot import dry_run
from tilewright.cli import typed_call
from tilewright.core import Policy
from tilewright.core.dtype_names import dtype_named, means_tf32
from tilewright.core.policy import Mode, Pins
from tilewright.kernels.gemm import GemmConfig, Problem, Ranking
from tilewright.kernels.gemm.heuristics.ranking import Candidate, against_winner
from tilewright.runtime.device import current_device, tuned_winners
from tilewright.runtime.formats.records import decode_pins
from tilewright.runtime.formats.store import Winners
from tilewright.targets import Target

_RUNNERS_UP = 5


def show_plans(
    operator: str,
    words: Sequence[str],
    dtype: str,
    target_name: str | None,
    mode: Mode,
    batch_invariant: bool,
    pins: Sequence[str],
) -> None:
    target, winners, origin = _target(target_name)
    policy = Policy(
        "all" if batch_invariant else mode, batch_invariant=batch_invariant, tf32=means_tf32(dtype), pins=_pins(pins)
    )
    understood, calls = typed_call.trace(operator, words, dtype_named(dtype), target, policy)
    outcomes = [dry_run.plan(call, target, winners) for call in calls]

    settings = [policy.mode, *["batch invariant"] * batch_invariant, *["TF32"] * policy.tf32]
    print(f"Call    {understood}")
    print(f"Target  {target.name}{origin}")
    print(f"Mode    {', '.join([*settings, *(f'{name}={value!r}' for name, value in policy.pins)])}")
    if not calls:
        print("\nIt runs no kernel.")
    for call, outcome in zip(calls, outcomes):
        print(f"\n{call.op}: {f'left to PyTorch: {outcome.declined}' if outcome.declined else 'served'}")
        if outcome.plan:
            print(textwrap.indent(str(outcome.plan), "  "))
        ranked = outcome
        if outcome.problems and outcome.declined:  # fast mode declines most products before it ranks their configs
            ranked = dry_run.plan(call.in_mode("all"), target, winners)
        for problem, ranking in zip(outcome.problems, ranked.rankings):
            lines = [*_stored(problem, ranking, winners), *_ranked(ranking, target), *_rejected(ranking)]
            print(textwrap.indent("\n".join(["", f"Product {problem}", *lines]), "  "))
    if policy.pins and not any([outcome.problems for outcome in outcomes]):
        print("\nThe pins have no effect, because no matrix product is planned.")


def _target(name: str | None) -> tuple[Target, Winners, str]:
    if name is None:
        if accelerator := torch.accelerator.current_accelerator(check_available=True):
            device = current_device(accelerator.type)
            return device.target, device.winners, f" (this machine's {device.winners.scope.card or accelerator.type})"
        target, origin = targets.SM90, " (the default: this machine has no accelerator, and --target names another)"
    else:
        target, origin = targets.INTERPRETER if name.lower() in ("cpu", "interpreter") else targets.named(name), ""
    return target, tuned_winners(target, name or target.name), origin


def _pins(words: Sequence[str]) -> Pins:
    fields: dict[str, Any] = {}
    given = typed_call.assignments([part for word in words for part in word.split(",")], "--pin", "block_m=64")
    for name, value in given.items():
        if name.startswith("compiler_options."):
            fields["compiler_options"] = {**fields.get("compiler_options", {}), name.partition(".")[2]: value}
        else:
            fields[name.lower().replace("-", "_")] = value
    return decode_pins(fields)


def _stored(problem: Problem, ranking: Ranking, winners: Winners) -> Iterator[str]:
    if winner := winners.get(problem):
        yield f"Tuned for {winners.scope}: {winner.config}: {winner.times()}"
        if reason := against_winner(winner.config, ranking):
            yield f"  Not used: {reason}"
    elif winner := winners.get(problem, outdated=True):
        yield f"Tuned for {winners.scope._replace(outdated=True)}: {winner.config}"


def _ranked(ranking: Ranking, target: Target) -> Iterator[str]:
    by_rules = target.backend == "hip"
    unit = "" if by_rules else " us"
    basis = "distance from published rules" if by_rules else f"predicted time at M={ranking.problem.m}"
    yield f"Ranked by {basis}{'' if target.gemm.measured else f' (unmeasured on {target.name})'}:"
    shown = ranking.candidates[: 1 + _RUNNERS_UP]
    width = max(len(str(candidate.config)) for candidate in shown)
    for place, candidate in enumerate(shown, 1):
        if place == 1:
            remark = "the tuned winner" if ranking.winner else "the pick"
        else:
            remark = "the tuned winner comes first" if ranking.winner else _why_it_lost(candidate, shown[0], unit)
        cost = f"{candidate.total:.2f}{unit}" if candidate.cost else ""
        yield f"  {place}. {candidate.config!s:<{width}}  {cost:>11}  {remark}"
    if more := len(ranking.candidates) - len(shown):
        yield f"  and {more} more"


def _why_it_lost(loser: Candidate, pick: Candidate, unit: str) -> str:
    excess = {cause: loser.cost.get(cause, 0) - pick.cost.get(cause, 0) for cause in loser.cost | pick.cost}
    if loser.total <= pick.total:
        return "a tie, and listed later"
    worst = sorted(excess, key=excess.__getitem__, reverse=True)[:2]
    return ", ".join(f"{cause} +{excess[cause]:.2f}{unit}" for cause in worst if excess[cause] > 0)


def _rejected(ranking: Ranking) -> Iterator[str]:
    """One example for each kind of reason."""
    kinds: dict[str, list[tuple[GemmConfig, str]]] = {}
    for config, reason in ranking.rejected:
        kinds.setdefault(re.sub(r"[\d,]", "", reason), []).append((config, reason))
    if kinds:
        yield "Rejected:"
    for (config, reason), *alike in kinds.values():
        yield f"  {config} {reason}" + (f" (and {len(alike)} more like it)" if alike else "")
