"""Plans calls and compiles their kernels for any target, as a device would, without running anything."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from tilewright.aot import dry_run
from tilewright.compiler import amd
from tilewright.compiler.build import binary_key
from tilewright.compiler.kernel import Kernel
from tilewright.compiler.parallel import Failure, compile_all, require_back_end
from tilewright.compiler.variant import Variant
from tilewright.core import InapplicableConstraint, Launch
from tilewright.core.op import OWN_OPS
from tilewright.kernels.lang.gluon import without_gluon
from tilewright.runtime.formats.store import Winners
from tilewright.runtime.formats.workload import Call
from tilewright.targets import Target


@dataclass
class Build:
    """The result of `build_kernels`. Each kernel is named by its `binary_key`."""

    target: Target
    kernels: dict[str, Kernel] = field(default_factory=dict)  # in the order of the calls that first launch them
    callers: dict[str, list[str]] = field(default_factory=dict)  # the overloads that launch each kernel
    oversized: list[str] = field(default_factory=list)  # configs that were tried, and exceed shared memory
    declined: list[tuple[str, str]] = field(default_factory=list)  # overloads and reasons
    failures: list[str] = field(default_factory=list)


def build_kernels(
    calls: Iterable[Call],
    target: Target,
    winners: Winners | None,
    options: Mapping[str, Any],
    jobs: int | None = None,
    on_progress: Callable[[int, int], None] = lambda done, total: None,
) -> Build:
    """A call whose kernel exceeds shared memory is planned again with the next config in its ranking."""
    require_back_end(target)
    amd.check_options(options, target)
    distinct = list({id(call) if dry_run.is_user_launch(call) else repr(call): call for call in calls}.values())
    result = Build(target)
    compiled: dict[str, Kernel | Failure] = {}
    launched: dict[int, list[str]] = {}
    waiting, attempt = list(range(len(distinct))), 0
    while waiting:
        variants: dict[str, Variant] = {}
        ranked = []
        for index in waiting:
            call = distinct[index]
            try:
                planned = dry_run.plan(call, target, winners, attempt)
            except InapplicableConstraint:
                raise
            except Exception as error:  # a workload may have been edited, or recorded by another release
                result.failures.append(f"{call.op} cannot be planned: {type(error).__name__}: {error}")
                continue
            if planned.plan:
                needed = [_variant(launch, target, options) for launch in planned.plan.launches]
                launched[index] = [binary_key(variant, target) for variant in needed]
                variants |= {key: variant for key, variant in zip(launched[index], needed) if key not in compiled}
                if planned.rankings:
                    ranked.append(index)
            elif attempt == 0 and call.op in OWN_OPS and not OWN_OPS[call.op].without_plan:  # it has no fallback
                result.failures.append(f"{call.op}: {planned.declined}")
            elif attempt == 0:
                result.declined.append((call.op, str(planned.declined)))
            # Otherwise no config is left, and the last attempt's failure is reported below.
        total = len(compiled) + len(variants)
        on_progress(len(compiled), total)
        for key, kernel in compile_all(variants, target, jobs):
            compiled[key] = kernel
            on_progress(len(compiled), total)
        if failure := _gluon_failure(variants, compiled):
            portable = build_kernels(distinct, without_gluon(target, failure), winners, options, jobs, on_progress)
            return replace(portable, target=target)
        waiting = [index for index in ranked if any([_is_oversized(compiled[key]) for key in launched[index]])]
        attempt += 1

    for index in sorted(launched):
        keys = launched[index]
        if dry_run.is_user_launch(distinct[index]):  # an autotuner skips the configs that do not fit
            keys = [key for key in keys if not _is_oversized(compiled[key])] or keys
        for key in keys:
            _record(result, distinct[index].op, key, compiled[key])
    result.oversized = sorted(key for key, kernel in compiled.items() if _is_oversized(kernel))
    result.failures = list(dict.fromkeys(result.failures))
    return result


def _variant(launch: Launch, target: Target, options: Mapping[str, Any]) -> Variant:
    variant = Variant(launch)
    variant.options |= options
    if target.backend == "hip" and not variant.foreign:
        amd.check_variant(variant, target)
    return variant


def _gluon_failure(variants: Mapping[str, Variant], compiled: Mapping[str, Kernel | Failure]) -> str | None:
    """Of one of our own kernels, which a portable one can replace."""
    ours = [compiled[key] for key, variant in variants.items() if variant.kernel.is_gluon() and not variant.foreign]
    return next((x.message for x in ours if isinstance(x, Failure) and not x.exceeds_shared_memory), None)


def _is_oversized(kernel: Kernel | Failure) -> bool:
    return isinstance(kernel, Failure) and kernel.exceeds_shared_memory


def _record(result: Build, op: str, key: str, kernel: Kernel | Failure) -> None:
    if isinstance(kernel, Failure):
        result.failures.append(f"{op}: {kernel.message}")
        return
    result.kernels[key] = kernel
    if op not in result.callers.setdefault(key, []):
        result.callers[key].append(op)
