"""Intercepts the `kernel[grid](...)` launches of one thread, for the length of a `with` block.

Triton has no hook that runs before it asks for a GPU, so its `run` methods are patched while any block is open.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from triton.runtime.autotuner import Autotuner, Heuristics
from triton.runtime.jit import JITFunction

from tilewright.core.locks import fork_safe_lock
from tilewright.custom.kernel_op import gluon_types

_HANDLERS = {JITFunction: "on_kernel", Autotuner: "on_autotuner", Heuristics: "on_heuristics"}


class Invocation(NamedTuple):
    """`kernel[grid](*args, **kwargs)`."""

    kernel: Any
    grid: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def run(self) -> Any:
        """Launches as Triton would. The inner launch of an autotuner or a heuristic is intercepted in turn."""
        run = next(run for kind, run in _original_runs.items() if isinstance(self.kernel, kind))
        return run(self.kernel, *self.args, grid=self.grid, warmup=False, **self.kwargs)

    def run_if_tuned(self) -> bool:
        """Launches an autotuner if it has already chosen a config for these arguments, and returns whether it had."""
        launch = self._with_tuner(prune_configs=_refuse_to_tune)
        try:
            launch.run()
        except _NotTuned:
            return False
        self.kernel.best_config = launch.kernel.best_config  # launch code reads it to size its next launch
        return True

    def run_first_config(self) -> None:
        """Launches an autotuner where nothing can be timed."""
        next(self.candidates()).run()

    def candidates(self) -> Iterator[Invocation]:
        """Yields a launch with each config that an autotuner would time."""
        tuner = self._with_tuner(nargs=dict(zip(self.kernel.arg_names, self.args))).kernel
        keywords = {**self.kwargs, "grid": self.grid, "warmup": False}
        for config in tuner.prune_configs(keywords) if len(tuner.configs) > 1 else tuner.configs:
            self.kernel.best_config = config
            yield self._with_tuner(configs=[config])

    def _with_tuner(self, **changes: Any) -> Invocation:
        tuner = object.__new__(type(self.kernel))
        tuner.__dict__ = vars(self.kernel) | changes
        return Invocation(tuner, *self[1:])


class Interceptor(NamedTuple):
    """A context manager that passes each launch to the handler for its kind of kernel."""

    on_kernel: Callable[[Invocation], Any]
    on_autotuner: Callable[[Invocation], Any] = Invocation.run_first_config
    on_heuristics: Callable[[Invocation], Any] = Invocation.run

    def __enter__(self) -> None:
        with _lock:
            if not _open:
                for kind, handler in _HANDLERS.items():
                    _original_runs[kind], kind.run = kind.run, _PATCHED_RUNS[handler]
            _open.setdefault(threading.get_ident(), []).append(self)

    def __exit__(self, *error: object) -> None:
        with _lock:
            mine = _open[threading.get_ident()]
            mine.pop()
            if not mine:
                del _open[threading.get_ident()]
            if not _open:
                for kind, run in _original_runs.items():
                    kind.run = run


def host_functions(kernel: Any) -> list[Callable[..., Any]] | None:
    """Returns the user's hooks and heuristics that run at each launch, or None if this is no plain Triton kernel."""
    if type(kernel) is JITFunction or gluon_types.is_kernel(type(kernel)):
        return list(kernel.pre_run_hooks)
    if type(kernel) not in _HANDLERS or (inner := host_functions(kernel.fn)) is None:
        return None
    if type(kernel) is Heuristics:
        return [*inner, *kernel.values.values()]
    return [*inner, *(config.pre_hook for config in kernel.configs if config.pre_hook)]


class _NotTuned(Exception):
    pass


def _refuse_to_tune(kwargs: Any) -> None:
    raise _NotTuned


def _patched_run(kind: type, handler: str) -> Callable[..., Any]:
    def run(kernel: Any, /, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
        interceptors = _open.get(threading.get_ident())
        if warmup or not interceptors:
            return _original_runs[kind](kernel, *args, grid=grid, warmup=warmup, **kwargs)
        return getattr(interceptors[-1], handler)(Invocation(kernel, grid, args, kwargs))

    return run


_PATCHED_RUNS = {handler: _patched_run(kind, handler) for kind, handler in _HANDLERS.items()}
_original_runs: dict[Any, Callable[..., Any]] = {}  # by the kind of kernel
_open: dict[int, list[Interceptor]] = {}  # by thread, the innermost last
_lock = fork_safe_lock()
