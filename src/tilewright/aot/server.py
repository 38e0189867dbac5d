"""The process that runs compile tasks for runtime/workers.py, most urgent first, in a pool of forked workers."""

from __future__ import annotations

import heapq
import io
import itertools
import os
import pickle
import signal
import sys
import threading
import time
from collections.abc import Iterable
from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, Future, ProcessPoolExecutor, wait
from contextlib import suppress
from pkgutil import resolve_name
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tilewright.runtime.workers import Progress, Task

_POLL_SECONDS = 0.02
_IDLE_SECONDS = 60  # then the server exits, to give its memory back
_NICENESS = 10


class Backlog:
    """The tasks that are left, and the count of those that are done."""

    def __init__(self, progress: Progress) -> None:
        self.progress = progress
        self._heap: list[tuple[int, int, Task]] = []
        self._order = itertools.count()
        self._started: dict[str, bool] = {}  # by binary

    def add(self, tasks: Iterable[Task]) -> None:
        for task in tasks:
            if task.binary and task.binary not in self._started:
                self._started[task.binary] = False
                self.progress = self.progress._replace(binaries=self.progress.binaries + 1)
            heapq.heappush(self._heap, (task.priority, next(self._order), task))

    def take(self) -> Task | None:
        while self._heap:
            task = heapq.heappop(self._heap)[2]
            if not task.binary:
                return task
            if not self._started[task.binary]:
                self._started[task.binary] = True
                return task
        return None

    def finish(self, task: Task, outcome: list[Task] | str) -> None:
        self.progress = progress = self.progress._replace(built=self.progress.built + bool(task.binary))
        if isinstance(outcome, str):
            self.progress = progress._replace(failures=progress.failures + 1, last_failure=outcome.encode())
        else:
            self.add(outcome)

    def forget_binaries(self) -> None:
        """For an empty backlog. A binary that failed, or was deleted since, may then be asked for again."""
        self._started.clear()


def run(task: Task) -> list[Task] | str:
    """Returns the further tasks, or why it failed."""
    try:
        return list(resolve_name(task.function)(*task.args))
    except Exception as error:
        return f"{type(error).__name__}: {error}"


class _Server:
    def __init__(self, workers: int, tasks_file: int, progress_file: int) -> None:
        from tilewright.runtime.workers import Progress

        self._workers, self._tasks_file, self._progress_file = workers, tasks_file, progress_file
        self._backlog = Backlog(Progress.read(progress_file))
        self._offset = self._backlog.progress.finished
        self._running: dict[Future[list[Task] | str], Task] = {}
        self._pool: ProcessPoolExecutor | None = None

    def serve(self) -> None:
        last_busy = time.monotonic()
        while time.monotonic() - last_busy < _IDLE_SECONDS:
            self._receive()
            while len(self._running) < self._workers and (task := self._backlog.take()):
                self._running[self._start(task)] = task
            if self._running:
                for future in wait(self._running, _POLL_SECONDS, FIRST_COMPLETED).done:
                    outcome = "a compile worker was killed" if future.exception() else future.result()
                    self._backlog.finish(self._running.pop(future), outcome)
                last_busy = time.monotonic()
            else:
                self._backlog.progress = self._backlog.progress._replace(finished=self._offset)
                self._backlog.forget_binaries()
            self._backlog.progress.write(self._progress_file)
            time.sleep(0 if time.monotonic() - last_busy < _POLL_SECONDS else _POLL_SECONDS)

    def _receive(self) -> None:
        start, size = self._offset, os.fstat(self._tasks_file).st_size
        received = io.BytesIO(os.pread(self._tasks_file, size - start, start))
        with suppress(EOFError, pickle.UnpicklingError):  # the last one may be half written
            while True:
                task = pickle.load(received)
                resolve_name(task.function)  # imported once, before the workers are forked
                self._backlog.add([task])
                self._offset = start + received.tell()

    def _start(self, task: Task) -> Future[list[Task] | str]:
        from tilewright.compiler.parallel import forked_pool

        if self._pool:
            with suppress(BrokenExecutor):  # a worker was killed, as by a lack of memory
                return self._pool.submit(run, task)
        self._pool = forked_pool(self._workers)
        return self._pool.submit(run, task)


def _die_with(parent: int) -> None:
    """The process group also holds the workers and their compilers."""
    while os.getppid() == parent:
        time.sleep(0.1)
    os.killpg(0, signal.SIGKILL)


def main() -> None:
    parent, workers, tasks_file, progress_file = map(int, sys.argv[1:])
    threading.Thread(target=_die_with, args=[parent], daemon=True).start()  # before the slow imports
    os.nice(_NICENESS)
    _Server(workers, tasks_file, progress_file).serve()


if __name__ == "__main__":
    main()
