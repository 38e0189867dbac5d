"""Starts the compile workers' server, after tying its life to that of the process that it serves."""

from __future__ import annotations

import os
import signal
import sys
import threading
import time

_NICENESS = 10


def _die_with(parent: int) -> None:
    """The process group also holds the workers and their compilers."""
    while os.getppid() == parent:
        time.sleep(0.1)
    os.killpg(0, signal.SIGKILL)


def main() -> None:
    parent, workers, tasks_file, progress_file = map(int, sys.argv[1:])
    threading.Thread(target=_die_with, args=[parent], daemon=True).start()
    os.nice(_NICENESS)
    from tilewright.aot.server import Server  # this takes seconds, in which the parent may die

    Server(workers, tasks_file, progress_file).serve()


if __name__ == "__main__":
    main()
