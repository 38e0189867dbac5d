"""The compile workers' tasks: find the binaries that a call needs at other sizes, and build them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from itertools import count
from typing import Any

from triton import knobs
from triton.runtime.cache import triton_key

from tilewright import operators
from tilewright.aot import dry_run
from tilewright.aot.resizing import Axis, changing_sizes, fine_ladder, paths
from tilewright.compiler.binaries import Binary, can_store
from tilewright.compiler.build import ExceedsSharedMemory
from tilewright.compiler.variant import Variant
from tilewright.core import Plan
from tilewright.runtime.formats.workload import Call
from tilewright.runtime.workers import NEIGHBOURS, Recipient, Task
from tilewright.targets import Target

_NEIGHBOURHOOD = 8  # the sizes within this factor of one that has compiled

operators.define_operators()
triton_key()  # it hashes all of Triton, which each worker would otherwise repeat

_binaries: dict[tuple[Any, ...], Binary] = {}
_targets: dict[str, Target] = {}  # each task brings a copy, and the planners' caches go by identity


def build(call: Call, recipient: Recipient, key: str) -> Iterable[Task]:
    """Builds the call's binary of that key. Like a real call, it steps down past configs that are oversized."""
    target = _targets.setdefault(repr(recipient.target), recipient.target)
    for attempt in count():
        planned = dry_run.plan(call, target, recipient.winners, attempt)
        try:
            for binary in [_binary(variant, target) for variant in _variants(planned.plan, target)]:
                if attempt or binary.key == key:
                    binary.build(recipient.is_warming)
        except ExceedsSharedMemory:
            if planned.rankings:
                continue
        break
    return ()


def survey(call: Call, axes: Sequence[Axis], recipient: Recipient, priority: int) -> Iterator[Task]:
    """Yields a task for each missing binary that the call needs somewhere along the axes."""
    target = _targets.setdefault(repr(recipient.target), recipient.target)
    seen: set[Binary] = set()

    def variants(call: Call) -> list[Variant]:
        try:
            return _variants(dry_run.plan(call, target, recipient.winners).plan, target)
        except (ValueError, IndexError):  # resizing may have made a call that no program can make
            return []

    for other in paths(call, axes, lambda traced: [variant.identity() for variant in variants(traced)]):
        for binary in {_binary(variant, target) for variant in variants(other)} - seen:
            seen.add(binary)
            if not (binary.is_warmed() if recipient.is_warming else binary.is_stored()):
                name = binary.key + " warmed" * recipient.is_warming  # a plain build does not mark it
                yield Task(priority, f"{__name__}:build", (other, recipient, binary.key), name)


def survey_task(call: Call, axes: Sequence[Axis], recipient: Recipient, priority: int) -> Task:
    return Task(priority, f"{__name__}:survey", (call, axes, recipient, priority))


def neighbours(call: Call, recipient: Recipient) -> Iterator[Task]:
    """For a call that had to compile."""
    for size in changing_sizes(call) if dry_run.op_named(call.op) else ():
        sizes = fine_ladder(max(size // _NEIGHBOURHOOD, 1), size * _NEIGHBOURHOOD)
        yield survey_task(call, [Axis(size, sizes)], recipient, NEIGHBOURS)


def _variants(plan: Plan | None, target: Target) -> list[Variant]:
    return [variant for variant in map(Variant, plan.launches if plan else ()) if can_store(variant, target)]


def _binary(variant: Variant, target: Target) -> Binary:
    key = target, knobs.cache.dir, variant.identity()
    return _binaries.get(key) or _binaries.setdefault(key, Binary(variant, target))
