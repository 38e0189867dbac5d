"""Collects the calls that reach a planner, and keeps a workload file up to date with them."""

from __future__ import annotations

import contextlib
import os
import threading
from pathlib import Path

from tilewright import files
from tilewright.runtime.formats import workload

_SECONDS_BETWEEN_SAVES = 1.0  # bounds what is lost if the process dies without running its exit handlers
_HEADER_BYTES = 1024


class Recorder:
    def __init__(self, path: Path) -> None:
        self.path = Path(os.path.realpath(path))  # the script may change directory
        _require_replaceable(self.path)
        self.full = False
        self._lines: dict[str, None] = {}
        self._bytes = _HEADER_BYTES
        self._process = os.getpid()
        self._saving = threading.Lock()
        self._closed = False
        self._save_is_due = False

    @property
    def in_own_process(self) -> bool:
        """A forked child inherits the recorder, and must leave the file to its parent."""
        return os.getpid() == self._process

    def add(self, call: workload.Call) -> None:
        line = workload.encode(call)
        if line in self._lines or not self.in_own_process:
            return
        size = len(line) + len(",\n")
        if self._bytes + size > workload.MOST_BYTES:
            self.full = True
            return
        self._bytes += size
        self._lines[line] = None
        if not self._save_is_due:
            self._save_is_due = True
            timer = threading.Timer(_SECONDS_BETWEEN_SAVES, self._save_meanwhile)
            timer.daemon = True
            with contextlib.suppress(RuntimeError):  # no thread starts once Python is exiting, and `close` is near
                timer.start()

    def close(self) -> int:
        """Writes the file for the last time, and returns the number of its calls."""
        with self._saving:
            self._closed = True
            return self._save()

    def _save_meanwhile(self) -> None:
        with self._saving, contextlib.suppress(OSError):  # `close` reports a fault that lasts
            self._save_is_due = False
            if not self._closed:
                self._save()

    def _save(self) -> int:
        lines = list(self._lines)
        files.write_atomically(self.path, workload.document(lines))
        return len(lines)


def _require_replaceable(path: Path) -> None:
    if not path.parent.is_dir():
        raise ValueError(f"cannot record to {path}: there is no folder {path.parent}")
    if path.exists():
        if not path.is_file():
            raise ValueError(f"cannot record to {path}: it is not a file")
        with path.open("rb") as file:
            start = file.read(_HEADER_BYTES)
        if start and f'"format": "{workload.FORMAT}"'.encode() not in start:
            raise ValueError(f"cannot record to {path}: it is not a workload, and recording would overwrite it")
    files.require_writable(path.parent)


RECORDERS: list[Recorder] = []  # each is told of every plan miss
