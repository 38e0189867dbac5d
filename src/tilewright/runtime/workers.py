"""Hands tasks to the compile workers, which aot/server.py runs in processes of their own.

The two sides share two unnamed files. Tasks are appended to one, so that sending never blocks, and the server keeps
its progress in the other.
"""

from __future__ import annotations

import atexit
import os
import pickle
import signal
import struct
import subprocess
import sys
import tempfile
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from triton import knobs

from tilewright.compiler.binaries import store_path
from tilewright.core.locks import fork_safe_lock
from tilewright.runtime.formats.store import Winners
from tilewright.targets import Target

_VARIABLE = "TILEWRIGHT_COMPILE_WORKERS"
_MAX_DEFAULT_WORKERS = 16  # each may take a gigabyte
_HIDDEN_GPUS = dict.fromkeys(["CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"], "")
_LIBRARIES = ("tilewright", "torch", "transformers", "triton")
_PROGRESS = struct.Struct("4q2016s")

# Priorities, most urgent first. A call's own sizes are built at one priority, and its other sizes at that plus one,
# which is why UNLIKELY is followed by a gap. A LAST task starts only when all others have finished.
NEEDED, LIKELY, NEIGHBOURS, UNLIKELY, _, LAST = range(6)


class Task(NamedTuple):
    """A call of a function that returns further tasks."""

    priority: int
    function: str  # as "module:name", so that the sender need not import it
    args: tuple[Any, ...]
    binary: str | None = None  # the key of the binary that it builds. Of the tasks with one key, only one runs


class Recipient(NamedTuple):
    """What a task's binaries are for."""

    target: Target
    winners: Winners
    is_warming: bool = False  # `warm` asked for them, so the report will not count them as compiles


class Progress(NamedTuple):
    finished: int = 0  # every task before this offset is done, with all that it led to
    built: int = 0
    binaries: int = 0  # that are known so far
    failures: int = 0
    last_failure: bytes = b""

    def write(self, descriptor: int) -> None:
        os.pwrite(descriptor, _PROGRESS.pack(*self), 0)

    @staticmethod
    def read(descriptor: int) -> Progress:
        *counts, failure = _PROGRESS.unpack(os.pread(descriptor, _PROGRESS.size, 0).ljust(_PROGRESS.size, b"\0"))
        return Progress._make([*counts, failure.rstrip(b"\0")])


def count() -> int:
    """The ranks on one machine share its cores."""
    if given := os.environ.get(_VARIABLE):
        if not given.isdecimal():
            raise ValueError(f"{_VARIABLE} must be a number of processes, or 0 for none, and is {given!r}")
        return int(given)
    if not sys.executable or getattr(sys, "frozen", False):  # that program would run the user's code again
        return 0
    ranks = os.environ.get("LOCAL_WORLD_SIZE", "")
    cores = min(len(os.sched_getaffinity(0)) - 1, _MAX_DEFAULT_WORKERS)
    return max(cores // (max(int(ranks), 1) if ranks.isdecimal() else 1), 1)


class Workers:
    """The server starts with the first task, and exits when it has long been idle."""

    def __init__(self) -> None:
        self._tasks, self._progress = tempfile.TemporaryFile("a+b", 0), tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        self._sent, self._store = 0, store_path()
        self._server: subprocess.Popen[bytes] | None = None

    def submit(self, task: Task) -> int:
        """Returns a ticket for `is_done`."""
        with _lock:
            if self._store != store_path():  # the cache has moved, or a setting of the compiler has changed
                self.stop()
                self._store = store_path()
            if self._tasks.write(record := pickle.dumps(task)) < len(record):
                self._tasks.truncate(self._sent)  # the server would wait for the rest for ever
                raise OSError(f"there is no room in {tempfile.gettempdir()}")
            self._sent += len(record)
            self.is_done(self._sent)
            return self._sent

    def is_done(self, ticket: int) -> bool:
        """Also true if the server was killed, so the caller must check for the result."""
        with _lock:
            if self.progress().finished >= ticket:
                return True
            if self._server is None or self._server.poll() == 0:
                self._server = self._start()
            return self.was_killed()

    def was_killed(self) -> bool:
        return bool(self._server and self._server.poll())

    def progress(self) -> Progress:
        return Progress.read(self._progress.fileno())

    def stop(self) -> None:
        """Drops the tasks that are left. A worker's files appear whole or not at all, so it needs no time to finish."""
        if self._server and self._server.poll() is None:
            os.killpg(self._server.pid, signal.SIGKILL)
            self._server.wait()
        self._server = None
        self.progress()._replace(finished=self._sent).write(self._progress.fileno())

    def _start(self) -> subprocess.Popen[bytes]:
        environment = os.environ | _HIDDEN_GPUS | {"PYTHONPATH": os.pathsep.join(_import_folders())}
        environment |= {"TRITON_CACHE_DIR": os.path.abspath(knobs.cache.dir), "TILEWRIGHT_ENABLE": "0"}
        environment |= {"OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1"}
        shared = self._tasks.fileno(), self._progress.fileno()
        return subprocess.Popen(
            [sys.executable, "-P", "-m", "tilewright.aot.server_main", *map(str, (os.getpid(), count(), *shared))],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,  # whoever reads our output must not wait for the server to close it
            pass_fds=shared,
            env=environment,
            start_new_session=True,  # Ctrl-C is the user's program's to handle
        )


def _import_folders() -> list[str]:
    """The first folder is usually the script's, and is left out so that the server imports none of the user's code.

    It stays if our libraries come from it, as they may under `python -P` or after `sys.path.insert(0, ...)`.
    """
    files = [getattr(sys.modules.get(name), "__file__", None) for name in _LIBRARIES]
    homes = {os.path.abspath(Path(file).parents[1]) for file in files if file}
    folders = [os.path.abspath(x) for index, x in enumerate(sys.path) if (index and x) or os.path.abspath(x) in homes]
    return [*folders, str(Path(__file__).parents[2])]


_lock = fork_safe_lock()
_by_process: dict[int, Workers] = {}  # a forked child must not use its parent's


def current() -> Workers:
    with _lock:
        if os.getpid() not in _by_process:
            _by_process[os.getpid()] = Workers()
        return _by_process[os.getpid()]


def submit(task: Task) -> int | None:
    """Returns a ticket, or None if there are no workers. Calls then compile their own binaries."""
    if not count():
        return None
    try:
        return current().submit(task)
    except OSError as error:
        warnings.warn(f"Tilewright cannot start its compile workers: {error}", RuntimeWarning, stacklevel=1)
        return None


def is_done(ticket: int | None) -> bool:
    with suppress(OSError):
        return ticket is None or os.getpid() not in _by_process or current().is_done(ticket)
    return True


@atexit.register
def stop() -> None:
    """A later task starts new workers."""
    if workers := _by_process.get(os.getpid()):
        workers.stop()
