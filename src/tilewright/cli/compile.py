"""`tilewright compile`."""

from __future__ import annotations

import runpy
import sys
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

from tilewright import files, operators, targets
from tilewright.aot.build import Build, build_kernels
from tilewright.aot.crosscompile import trace
from tilewright.cli import demo_models, typed_call
from tilewright.compiler import amd
from tilewright.core.policy import Mode
from tilewright.runtime.device import tuned_winners
from tilewright.runtime.formats import bundle, workload
from tilewright.runtime.formats.workload import Call
from tilewright.targets import Target


def compile_source(
    source: str,
    target_name: str,
    mode: Mode | None,
    option_words: Sequence[str],
    stages_folder: Path | None,
    bundle_folder: Path | None,
    jobs: int | None,
) -> None:
    target, options = targets.named(target_name), typed_call.assignments(option_words, "--option", "waves_per_eu=2")
    amd.check_options(options, target)
    if bundle_folder:
        if options:
            raise ValueError("--option does not go with --bundle, because no real call would ask for those kernels")
        if stages_folder and stages_folder.resolve().is_relative_to(bundle_folder.resolve()):
            raise ValueError("--stages needs a folder outside the bundle")
        bundle.require_replaceable(bundle_folder)
    calls = _calls(source, target, mode)
    if stages_folder:
        stages_folder.mkdir(parents=True, exist_ok=True)
        files.require_writable(stages_folder)

    console = Console(stderr=True)
    columns = (f"Compiling for {target.name}", BarColumn(), MofNCompleteColumn(), TimeElapsedColumn())
    # The bar has no refresh thread, because the workers are forked.
    with Progress(
        *columns, console=console, auto_refresh=False, transient=True, disable=not console.is_terminal
    ) as bar:
        task = bar.add_task("")

        def show(done: int, total: int) -> None:
            bar.update(task, completed=done, total=total, refresh=True)

        build = build_kernels(calls, target, tuned_winners(target, target_name), options, jobs, show)

    _show(build)
    if stages_folder:
        for key, kernel in build.kernels.items():
            for stage, content in kernel.stages.items():
                files.write_atomically(stages_folder / f"{_label(build, key)}.{stage}", content)
        print(f"Wrote the stages to {stages_folder}")
    if build.failures:
        raise RuntimeError("\n".join([*build.failures, *["No bundle was written."] * bool(bundle_folder)]))
    if bundle_folder:
        bundle.write(bundle_folder, target, build.kernels, build.oversized)
        print(f"Wrote the bundle. Use it with TILEWRIGHT_BUNDLE={bundle_folder}")


def _calls(source: str, target: Target, mode: Mode | None) -> list[Call]:
    if source == "demo":
        forward = demo_models.built_in(torch.device("meta"))
        with torch.no_grad():
            return trace(forward, (), target, mode or "fast")
    script, _, name = source.rpartition(":")
    if script.endswith(".py"):
        try:
            return trace(_function(Path(script), name), (), target, mode or "fast")
        except Exception as error:  # the user's code may raise anything
            raise ValueError(f"{source}: {type(error).__name__}: {error}") from error
    if source.endswith(".py"):
        raise ValueError(f"name a function that takes no arguments, as in {source}:main")
    calls = workload.read(Path(source))
    operators.define_operators()
    return [call.in_mode(mode) if mode and not call.policy.batch_invariant else call for call in calls]


def _function(script: Path, name: str) -> Callable[[], object]:
    sys.path.insert(0, str(script.resolve().parent))
    function = runpy.run_path(str(script)).get(name)
    if not callable(function):
        raise ValueError(f"{script} has no function {name!r}")
    return function


def _label(build: Build, key: str) -> str:
    return f"{build.kernels[key].name}-{key[:8]}"


def _show(build: Build) -> None:
    rows = [("kernel", "registers", "spills", "shared", "occupancy", "matrix instruction", "for")]
    for key, kernel in build.kernels.items():
        usage = (str(kernel.registers), str(kernel.spills), f"{kernel.shared_bytes:,}", f"{kernel.occupancy:.0%}")
        rows.append((_label(build, key), *usage, kernel.matrix_instruction or "-", ", ".join(build.callers[key])))
    widths = [max(map(len, column)) for column in zip(*rows)]
    for row in rows if build.kernels else ():
        print("  ".join(f"{cell:{side}{width}}" for cell, side, width in zip(row, "<>>>><<", widths)).rstrip())
    for (op, reason), count in Counter(build.declined).items():
        print(f"No kernel for {op}: {reason} ({count})")
    print(f"{len(build.kernels)} {'kernel' if len(build.kernels) == 1 else 'kernels'} for {build.target.name}")
