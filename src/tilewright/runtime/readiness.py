"""When a kernel is not compiled yet, its neighbours are asked for, and the call waits or defers to PyTorch.

Only `enable(wait=False)` defers. Otherwise who serves a call never depends on timing.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from weakref import WeakSet

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from tilewright.compat import saved_tensor_hooks
from tilewright.runtime import native, workers
from tilewright.runtime.device import Device
from tilewright.runtime.formats.workload import Call
from tilewright.runtime.workers import NEEDED, Recipient, Task

NOT_COMPILED = "its kernel is still being compiled"
_NOT_BUILT = "the native module is still being built"
_MID_STEP = "a training step that began on PyTorch's kernels ends on them"

_waits = True
_in_dry_run = ContextVar("in a dry run", default=False)
_tickets: dict[str, int | None] = {}  # by the key of a binary that a call has asked for
_model_ticket: int | None = None  # for the kernels that the last patched model will need
_models: list[Callable[[], bool]] = []  # patched, and not yet on a GPU
_native_failure: str | None = None
_mid_step = False  # a stock forward has run for training since the last optimizer step
_changed_over = WeakSet[torch.nn.Module]()  # these keep their kernels, though another model is patched


def set_waiting(wait: bool) -> None:
    global _waits
    _waits = wait


@contextmanager
def never_deferring() -> Iterator[None]:
    """For a dry run in this thread, which needs no kernel and must follow the fused forwards."""
    token = _in_dry_run.set(True)
    try:
        yield
    finally:
        _in_dry_run.reset(token)


def request(call: Call, binaries: Sequence[str], device: Device, may_defer: bool) -> bool:
    """Asks the workers for a call's missing binaries and their neighbours. Returns whether the call should wait."""
    defers, subject = may_defer and not _waits, (call, Recipient(device.target, device.winners))
    new = [key for key in binaries if key not in _tickets]
    for key in new:
        # A call that waits compiles its first binary itself, and the workers take the others meanwhile.
        needed = defers or key != new[0]
        _tickets[key] = (
            workers.submit(Task(NEEDED, "tilewright.aot.ahead:build", (*subject, key), key)) if needed else None
        )
    if new:
        _start_models()
        workers.submit(Task(NEEDED, "tilewright.aot.ahead:neighbours", subject))
    # If the workers are done and a binary is still missing, the call compiles it, and so meets the error.
    return not defers or all([workers.is_done(_tickets[key]) for key in binaries])


def expect_model(start: Callable[[], bool]) -> None:
    """`start` is called again at each later miss, until it returns True."""
    _models.append(start)
    _start_models()


def submit_for_model(task: Task) -> None:
    global _model_ticket
    _model_ticket = workers.submit(task)


def _start_models() -> None:
    _models[:] = [start for start in _models if not _has_started(start)]


def _has_started(start: Callable[[], bool]) -> bool:
    """It only saves time, and runs inside calls of other models too. So its error must not reach them."""
    try:
        return start()
    except Exception as error:
        message = f"Tilewright compiles a patched model's kernels on first use, and not ahead: {error!r}"
        warnings.warn(message, RuntimeWarning, stacklevel=1)
        return True


def fail(message: str) -> None:
    """The background build has failed, and there is no caller to raise to."""
    global _native_failure
    _native_failure = "the native module did not build"
    warnings.warn(f"Tilewright leaves every call to PyTorch. {message}", RuntimeWarning, stacklevel=1)


def defers_module(module: torch.nn.Module) -> str | None:
    """Why a patched module should run its stock forward for now, if so. Its kernels have no other fallback."""
    global _mid_step
    if _waits or torch.compiler.is_compiling() or _in_dry_run.get() or module in _changed_over:
        return None
    reason = _why_not_ready()
    if torch.is_grad_enabled():
        # Gradient checkpointing runs a forward again, and needs the same operators both times. Inference without
        # `no_grad` must not count, because no optimizer step would ever end it.
        if reason and (module.training or saved_tensor_hooks()):
            _watch_optimizers()
            _mid_step = True
        elif _mid_step and not reason:
            reason = _MID_STEP
        elif not reason:
            _changed_over.add(module)
    return reason


def _why_not_ready() -> str | None:
    global _model_ticket
    if _models:
        _start_models()
    if not native.is_loaded():
        return _native_failure or _NOT_BUILT
    if _model_ticket and workers.is_done(_model_ticket):
        _model_ticket = None
    return NOT_COMPILED if _model_ticket else None


@cache
def _watch_optimizers() -> None:
    def end_step(*_: object) -> None:
        global _mid_step
        _mid_step = False

    register_optimizer_step_post_hook(end_step)
