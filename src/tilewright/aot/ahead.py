"""The compile workers' tasks: find the binaries that a call needs at other sizes, and build them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from itertools import count
from typing import Any

from triton.runtime.cache import triton_key

from tilewright import operators
from tilewright.aot import dry_run
from tilewright.aot.resizing import Axis, changing_sizes, ladder, paths
from tilewright.compiler.binaries import Binary, can_store
from tilewright.compiler.build import ExceedsSharedMemory
from tilewright.compiler.variant import Variant
from tilewright.core import Plan
from tilewright.runtime.formats.store import Winners
from tilewright.runtime.formats.workload import Call
from tilewright.runtime.workers import NEIGHBOURS, Task
from tilewright.targets import Target

_NEIGHBOURHOOD = 8  # the sizes within this factor of one that has compiled

operators.define_operators()
triton_key()  # it hashes all of Triton, which each worker would otherwise repeat

_binaries: dict[tuple[Any, ...], Binary] = {}
_targets: dict[str, Target] = {}  # each task brings a copy, and the planners' caches go by identity


def build(call: Call, target: Target, winners: Winners, key: str | None = None) -> Iterable[Task]:
    """Builds the binary that `key` names, or all of the call's. Like a real call, it steps down past oversized ones."""
    target = _targets.setdefault(repr(target), target)
    for attempt in count():
        planned = dry_run.plan(call, target, winners, attempt)
        try:
            for binary in [_binary(variant, target) for variant in _variants(planned.plan, target)]:
                if attempt or key in (None, binary.key):
                    binary.build_ahead()
        except ExceedsSharedMemory:
            if planned.rankings:
                continue
        break
    return ()


def survey(call: Call, axes: Sequence[Axis], target: Target, winners: Winners, priority: int) -> Iterable[Task]:
    """Returns a task for each missing binary that the call needs somewhere along the axes."""
    target = _targets.setdefault(repr(target), target)
    needed: dict[str, Call] = {}

    def variants(call: Call) -> list[Variant]:
        try:
            return _variants(dry_run.plan(call, target, winners).plan, target)
        except (ValueError, IndexError):  # resizing may have made a call that no program can make
            return []

    for other in paths(call, axes, lambda traced: [variant.identity() for variant in variants(traced)]):
        for binary in [_binary(variant, target) for variant in variants(other)]:
            if binary.key not in needed and not binary.was_built_ahead():
                needed[binary.key] = other
    return [Task(priority, f"{__name__}:build", (other, target, winners, key), key) for key, other in needed.items()]


def survey_task(call: Call, axes: Sequence[Axis], target: Target, winners: Winners, priority: int) -> Task:
    return Task(priority, f"{__name__}:survey", (call, axes, target, winners, priority))


def neighbours(call: Call, target: Target, winners: Winners) -> Iterator[Task]:
    """For a call that had to compile."""
    for size in changing_sizes(call) if dry_run.op_named(call.op) else ():
        sizes = ladder(max(size // _NEIGHBOURHOOD, 1), size * _NEIGHBOURHOOD)
        yield survey_task(call, [Axis(size, sizes)], target, winners, NEIGHBOURS)


def _variants(plan: Plan | None, target: Target) -> list[Variant]:
    return [variant for variant in map(Variant, plan.launches if plan else ()) if can_store(variant, target)]


def _binary(variant: Variant, target: Target) -> Binary:
    key = target, variant.identity()
    return _binaries.get(key) or _binaries.setdefault(key, Binary(variant, target))
