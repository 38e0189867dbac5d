"""Takes over the `kernel[grid](...)` launches of one thread, for the length of a block.

Triton has no hook that comes before it asks for a GPU, so its `run` methods are swapped while any block is open.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from triton.runtime.autotuner import Autotuner, Heuristics
from triton.runtime.jit import JITFunction

from tilewright.core.locks import fork_safe_lock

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

    def run_if_settled(self) -> bool:
        """For an autotuner. It does nothing where it would have to time its configs."""
        launch = self._with_tuner(prune_configs=_refuse_to_tune)
        try:
            launch.run()
        except _Unsettled:
            return False
        self.kernel.best_config = launch.kernel.best_config  # launch code reads it to size its next launch
        return True

    def candidates(self) -> Iterator[Invocation]:
        """For an autotuner: a launch with each config that it would time."""
        tuner = self._with_tuner(nargs=dict(zip(self.kernel.arg_names, self.args))).kernel
        keywords = {**self.kwargs, "grid": self.grid, "warmup": False}
        for config in tuner.prune_configs(keywords) if len(tuner.configs) > 1 else tuner.configs:
            self.kernel.best_config = config
            yield self._with_tuner(configs=[config])

    def _with_tuner(self, **changes: Any) -> Invocation:
        twin = object.__new__(type(self.kernel))
        twin.__dict__ = vars(self.kernel) | changes
        return Invocation(twin, *self[1:])


class Interceptor:
    """A context manager. This base class lets every launch through."""

    def on_kernel(self, launch: Invocation) -> Any:
        return launch.run()

    def on_autotuner(self, launch: Invocation) -> Any:
        return launch.run()

    def on_heuristics(self, launch: Invocation) -> Any:
        return launch.run()

    def __enter__(self) -> None:
        with _lock:
            if not _open:
                for kind, handler in _HANDLERS.items():
                    _original_runs[kind], kind.run = kind.run, _STAND_INS[handler]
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
    """The user's functions that run at each launch of it. None if it is not one of Triton's own kinds of kernel."""
    if type(kernel) is JITFunction:
        return list(kernel.pre_run_hooks)
    if type(kernel) not in _HANDLERS or (inner := host_functions(kernel.fn)) is None:
        return None
    if type(kernel) is Heuristics:
        return [*inner, *kernel.values.values()]
    return [*inner, *(config.pre_hook for config in kernel.configs if config.pre_hook)]


class _Unsettled(Exception):
    pass


def _refuse_to_tune(kwargs: Any) -> None:
    raise _Unsettled


def _stand_in(kind: type, handler: str) -> Callable[..., Any]:
    def run(kernel: Any, /, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
        interceptors = _open.get(threading.get_ident())
        if warmup or not interceptors:
            return _original_runs[kind](kernel, *args, grid=grid, warmup=warmup, **kwargs)
        return getattr(interceptors[-1], handler)(Invocation(kernel, grid, args, kwargs))

    return run


_STAND_INS = {handler: _stand_in(kind, handler) for kind, handler in _HANDLERS.items()}
_original_runs: dict[Any, Callable[..., Any]] = {}  # by the kind of kernel
_open: dict[int, list[Interceptor]] = {}  # by thread, the innermost last
_lock = fork_safe_lock()
