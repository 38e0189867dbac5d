"""The process that runs compile tasks for runtime/workers.py, most urgent first, in a pool of forked workers."""

from __future__ import annotations

import heapq
import io
import itertools
import math
import os
import pickle
import time
from collections.abc import Iterable
from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, Future, ProcessPoolExecutor, wait
from contextlib import suppress
from pkgutil import resolve_name

from tilewright.compiler.parallel import forked_pool
from tilewright.runtime.workers import LAST, Progress, Recipient, Task

_POLL_SECONDS = 0.02
_IDLE_SECONDS = 60  # then the server exits, to give its memory back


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

    def take(self, priority_below: float = math.inf) -> Task | None:
        while self._heap and self._heap[0][0] < priority_below:
            task = heapq.heappop(self._heap)[2]
            if not task.binary:
                return task
            if not self._started[task.binary]:
                self._started[task.binary] = True
                return task
        return None

    def finish(self, task: Task, outcome: list[Task] | str) -> None:
        self.progress = progress = self.progress._replace(built=self.progress.built + bool(task.binary))
        if not isinstance(outcome, str):
            self.add(outcome)
        elif any([type(x) is Recipient and x.is_warming for x in task.args]):  # otherwise a call will meet the error
            self.progress = progress._replace(failures=progress.failures + 1, last_failure=outcome.encode())

    def forget_binaries(self) -> None:
        """For an empty backlog. A binary that failed, or was deleted since, may then be asked for again."""
        self._started.clear()


def run(task: Task) -> list[Task] | str:
    """Returns the further tasks, or why it failed."""
    try:
        return list(resolve_name(task.function)(*task.args))
    except Exception as error:
        return f"{type(error).__name__}: {error}"


class Server:
    def __init__(self, workers: int, tasks_file: int, progress_file: int) -> None:
        self._workers, self._tasks_file, self._progress_file = workers, tasks_file, progress_file
        self._backlog = Backlog(Progress.read(progress_file))
        self._offset = self._backlog.progress.finished
        self._running: dict[Future[list[Task] | str], Task] = {}
        self._pool: ProcessPoolExecutor | None = None

    def serve(self) -> None:
        last_busy = time.monotonic()
        while time.monotonic() - last_busy < _IDLE_SECONDS:
            self._receive()
            while len(self._running) < self._workers and (task := self._next_task()):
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

    def _next_task(self) -> Task | None:
        return self._backlog.take(LAST if self._running else math.inf)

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
        if self._pool:
            with suppress(BrokenExecutor):  # a worker was killed, as by a lack of memory
                return self._pool.submit(run, task)
        self._pool = forked_pool(self._workers)
        return self._pool.submit(run, task)
