"""`tilewright tune`."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path

import torch
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from tilewright import files
from tilewright.aot import dry_run
from tilewright.core.dtype_names import dtype_named
from tilewright.kernels.gemm import Problem, rank
from tilewright.runtime.device import Device, device_for
from tilewright.runtime.formats import workload
from tilewright.runtime.formats.store import Entry
from tilewright.targets import Target
from tilewright.tuning import shape_list, tuner


def tune_file(path: Path, default_dtype: str, candidates: int, again: bool, device_name: str | None) -> None:
    """Each winner is stored as it is found, so an interrupted run loses one product at most."""
    dtype_named(default_dtype)
    console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
    source = _read(path, default_dtype)
    place = _torch_device(device_name)
    device = device_for(place.type, -1 if place.type == "cpu" else place.index)
    problems, failures = _problems(source, device.target, console)
    if not problems and not failures:
        console.print(f"{path} holds no matrix products, and nothing else is tuned.")
        return
    winners = device.winners
    folder = winners.store.prepare(winners.scope)
    wanted = [problem for problem in problems if again or not winners.get(problem)]
    console.print(f"Tuning for {winners.scope}")
    if len(wanted) < len(problems):
        console.print(f"Already tuned: {len(problems) - len(wanted)} of {len(problems)}; --again times them anew.")

    stored = 0
    with (
        nullcontext() if place.type == "cpu" else torch.cuda.device(place),
        Progress(*Progress.get_default_columns(), MofNCompleteColumn(), console=console, transient=True) as progress,
    ):
        task = progress.add_task("Timing configs", total=len(wanted) * candidates)
        for done, problem in enumerate(wanted, 1):
            stored += _tune(problem, device, place, candidates, console, lambda: progress.advance(task))
            progress.update(task, completed=done * candidates)
    console.print(f"Stored {stored} in {folder}")
    if failures := failures + len(wanted) - stored:
        raise RuntimeError(f"{failures} of the products could not be tuned")


def _read(path: Path, default_dtype: str) -> list[workload.Call] | shape_list.ShapeList:
    try:
        text = files.read_text(path, workload.MOST_BYTES)
        is_json = text.lstrip().startswith("{") or path.suffix.lower() == ".json"
        return workload.parse(text) if is_json else shape_list.parse(text, default_dtype)
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from error
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from error


def _torch_device(name: str | None) -> torch.device:
    device = torch.device(name or "cuda")
    if device.type == "cpu":
        return device
    if device.type != "cuda":
        raise ValueError(f"tune times kernels on cuda devices, or on cpu through the interpreter, and not on {name}")
    if not torch.cuda.is_available():
        raise RuntimeError(
            "tune needs a GPU, and PyTorch sees none; --device cpu times Triton's interpreter, which is for testing"
        )
    if (device.index or 0) >= torch.cuda.device_count():
        raise ValueError(f"there is no {name}; PyTorch sees {torch.cuda.device_count()} GPUs")
    return torch.device("cuda", torch.cuda.current_device() if device.index is None else device.index)


def _problems(
    source: list[workload.Call] | shape_list.ShapeList, target: Target, console: Console
) -> tuple[list[Problem], int]:
    """The first product of each bucket, and the number of rows that the target cannot serve."""
    problems, failures = [], 0
    if isinstance(source, shape_list.ShapeList):
        if source.ignored_columns:
            console.print(f"Ignored columns: {', '.join(map(repr, source.ignored_columns))}")
        for line, call in source.calls.items():
            outcome = dry_run.plan(call, target)
            if outcome.declined:
                console.print(f"line {line}: not tuned: {outcome.declined}")
                failures += 1
            else:
                problems += outcome.problems
    else:
        problems = [problem for call in source for problem in call.problems if problem.k]
    by_bucket: dict[Problem, Problem] = {}
    for problem in problems:
        if problem.dtype is torch.float32 and not target.gemm.has_tf32:  # it was recorded on another chip
            problem = problem._replace(low_precision=False)
        by_bucket.setdefault(problem.bucket(), problem)
    return list(by_bucket.values()), failures


def _tune(
    problem: Problem,
    device: Device,
    place: torch.device,
    candidates: int,
    console: Console,
    advance: Callable[[], None],
) -> bool:
    """Whether a winner was stored."""
    try:
        if reason := tuner.obstacle(problem, device.target):
            raise ValueError(reason)
        configs = [candidate.config for candidate in rank(problem, device.target).candidates[:candidates]]
        winner, gain, rejected = tuner.tune(problem, configs, device.target, place, advance)
    except (ValueError, torch.OutOfMemoryError) as error:
        cause = "its scratch tensors do not fit in memory" if isinstance(error, torch.OutOfMemoryError) else error
        console.print(f"{problem}: not tuned: {cause}")
        return False
    console.print(f"{problem}:" if winner else f"{problem}: not tuned: every candidate was rejected")
    for config, reason in rejected.items():
        console.print(f"  rejected {config}: {reason}")
    if winner:
        device.winners.store.write(Entry(device.winners.scope, winner))
        console.print(f"  {winner.config}: {winner.times()}; {gain:.2f}x the planner's pick")
    return winner is not None
