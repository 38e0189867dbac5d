"""`tilewright.warm`: compiles now all that a model or a workload can need."""

from __future__ import annotations

import os
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from rich import progress
from rich.console import Console
from torch import nn

from tilewright import targets
from tilewright.aot import ahead, dry_run, server
from tilewright.aot.resizing import Axis, changing_sizes, fine_ladder, resized
from tilewright.compiler.parallel import require_back_end
from tilewright.core import REGISTRY, Policy
from tilewright.models import rehearsal
from tilewright.models.prepared import mark, prepared_marker
from tilewright.operators.define import DECLARED
from tilewright.runtime import native, workers
from tilewright.runtime.device import device_for, tuned_winners
from tilewright.runtime.formats import workload
from tilewright.runtime.switch import current_settings, expected_policy
from tilewright.runtime.workers import LIKELY, Progress, Recipient, Task
from tilewright.targets import Target

_MAX_BATCH, _MAX_LENGTH = 1024, 2**17
_POLL_SECONDS = 0.05


def warm(
    model_or_workload: nn.Module | str | os.PathLike[str],
    *,
    inference: bool = True,
    training: bool = False,
    inputs: Callable[[int, int], Any] | None = None,
    generate: Mapping[str, Any] | None = None,
    target: str | None = None,
) -> None:
    """Compile, on every core, the kernels that a model or a recorded workload needs at any batch size and length.

    Call it after `patch` and `enable`. It follows a copy of the model that has no values, so it uses no GPU memory
    and runs none of your hooks.

    Args:
        model_or_workload: A module, or the path of a workload from `tilewright run --record`. A workload does not say
            which sizes change, so each tensor's outer sizes and those that are not round are varied, one at a time.
        inference: Prepare `generate`, or the forward pass of a model that has none.
        training: Prepare the forward and backward passes in training mode.
        inputs: Makes a tensor, tuple or dict of arguments from a batch size and a length. A transformers text model
            needs none.
        generate: The options that you will pass to `generate`, if they go beyond temperature, top-k and top-p.
        target: A chip to compile for, on a machine that lacks it.

    Example:
        ```python
        model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.GELU()).to(device)
        with tw.enabled(device=device):
            tw.warm(model, inputs=lambda batch, length: torch.empty(batch, length, 64))
            model(torch.ones(3, 17, 64, device=device))  # compiles nothing
        ```

    What can still compile:
        - A batch of over 1,024, or a length over the model's own limit or 131,072.
        - A step under autocast, or on a path that the dry run did not take, such as a static cache.
        - An unpatched attention layer on a sequence of one token.
        - The optimizer's first step.

        For those, and for a model that branches on the values of its floats, record a short run and warm that file.
    """
    warm_for(expected_policy(), model_or_workload, inference, training, inputs, generate, target)


def warm_for(
    policy: Policy,
    source: Any,
    inference: bool,
    training: bool,
    inputs: rehearsal.Inputs | None = None,
    generate: Mapping[str, Any] | None = None,
    target_name: str | None = None,
) -> int:
    """Returns the number of kernels that had not been warmed before."""
    if not (inference or training):
        raise ValueError("warm has nothing to do, because inference and training are both off")
    if inputs is not None and not callable(inputs):
        raise TypeError(f"inputs must be a function of a batch size and a length, not a {type(inputs).__name__}")
    if isinstance(source, nn.parallel.DistributedDataParallel | nn.DataParallel):
        source = source.module  # a copy of the wrapper would communicate with the other ranks or GPUs
    if isinstance(source, nn.Module):
        if inputs is None and getattr(source, "main_input_name", None) != "input_ids":
            raise TypeError(
                f"warm cannot tell what a {type(source).__name__} takes. Pass `inputs`, such as "
                "lambda batch, length: torch.empty(batch, length, 512), or a workload from `tilewright run --record`"
            )
    elif isinstance(source, str | os.PathLike):
        source = workload.read(Path(source))
    else:
        raise TypeError(f"warm takes a torch.nn.Module or the path of a workload, not a {type(source).__name__}")

    build, kernels = native.build_in_background(), 0
    if recipient := _recipient(source, target_name):
        if isinstance(source, nn.Module):
            tasks = _for_model(source, inference, training, inputs, generate, policy, recipient)
            kernels = _run_with_progress_bar(tasks, recipient.target)
            mark(prepared_marker(source, policy, recipient.target))
        else:
            kernels = _run_with_progress_bar(_for_workload(source, recipient), recipient.target)
    build.result()
    return kernels


def _recipient(source: Any, name: str | None) -> Recipient | None:
    if name is not None:
        target = targets.named(name)
        require_back_end(target)
        return Recipient(target, tuned_winners(target, name), is_warming=True)
    if not torch.accelerator.is_available():
        if current_settings() is None:  # otherwise the interpreter was asked for, which compiles nothing
            message = (
                "Tilewright found no accelerator, so it compiles no kernels. `target` names a chip to compile for."
            )
            warnings.warn(message, RuntimeWarning, stacklevel=4)
        return None
    kind = torch.accelerator.current_accelerator().type  # type: ignore[union-attr]
    weights = source.parameters() if isinstance(source, nn.Module) else ()
    indices = (x.device.index for x in weights if x.device.type == kind)
    device = device_for(kind, next(indices, torch.accelerator.current_device_index()))
    require_back_end(device.target)
    return Recipient(device.target, device.winners, is_warming=True)


def _for_model(
    model: nn.Module,
    inference: bool,
    training: bool,
    inputs: rehearsal.Inputs | None,
    generate: Mapping[str, Any] | None,
    policy: Policy,
    recipient: Recipient,
) -> Iterator[Task]:
    try:
        twin = rehearsal.meta_twin(model)
        for trains in [False] * bool(inference) + [True] * bool(training):
            for run in rehearsal.runs_of(twin, trains, _MAX_BATCH, _MAX_LENGTH):
                calls = rehearsal.trace(twin, run, recipient.target, policy, inputs, generate, every_loop=True)
                yield from rehearsal.surveys(calls, run, recipient, LIKELY)
    except Exception as error:  # the model's code may raise anything
        raise RuntimeError(
            f"warm cannot follow this model on tensors that have no values: {type(error).__name__}: {error}\n"
            "Record a short run with `tilewright run --record FILE`, and warm that file."
        ) from error


def _for_workload(calls: Iterable[workload.Call], recipient: Recipient) -> Iterator[Task]:
    """A workload does not say which sizes change, so each likely one is varied alone."""
    surveyed = set()
    for call in calls:
        if dry_run.op_named(call.op):
            yield ahead.survey_task(call, [], recipient, LIKELY)
            for size in changing_sizes(call):
                axis = Axis(size, fine_ladder(1, max(_MAX_LENGTH, 8 * size)))
                if (alike := resized(call, [axis], [_MAX_LENGTH + 1])) not in surveyed:
                    surveyed.add(alike)
                    yield ahead.survey_task(call, [axis], recipient, LIKELY + 1)


def _run_with_progress_bar(tasks: Iterable[Task], target: Target) -> int:
    console = Console(stderr=True)
    columns = f"Compiling for {target.name}", progress.BarColumn(), progress.MofNCompleteColumn()
    with progress.Progress(
        *columns, progress.TimeElapsedColumn(), console=console, disable=not console.is_terminal
    ) as bar:
        row = bar.add_task("", total=None)
        state = Progress()
        for state in _progress_of(tasks):
            bar.update(row, completed=state.built, total=state.binaries or None)
    if state.failures:
        raise RuntimeError(
            f"warm met {state.failures} failures. The last: {state.last_failure.decode(errors='replace')}"
        )
    return state.binaries


def _progress_of(tasks: Iterable[Task]) -> Iterator[Progress]:
    """Runs the tasks. Those of a user's own operators run here, since only this process has defined them."""
    backlog, ticket = server.Backlog(Progress()), None
    pool = workers.current()
    if pool.was_killed():
        pool.stop()
    before = pool.progress()
    for task in tasks:
        if workers.count() and (task.args[0].op in REGISTRY or task.args[0].op in DECLARED):
            ticket = pool.submit(task)
        else:
            backlog.add([task])

    def both() -> Progress:
        here, there = backlog.progress, pool.progress()
        counts = [own + now - earlier for own, now, earlier in zip(here[:4], there[:4], before[:4])]
        return Progress._make([*counts, here.last_failure or there.last_failure])

    while next_task := backlog.take():
        backlog.finish(next_task, server.run(next_task))
        yield both()
    while ticket and not pool.is_done(ticket):
        time.sleep(_POLL_SECONDS)
        yield both()
    if ticket and pool.was_killed():
        raise RuntimeError(
            "Tilewright's compile workers were killed or could not start. "
            "TILEWRIGHT_COMPILE_WORKERS sets fewer, or 0 for none"
        )
    yield both()
