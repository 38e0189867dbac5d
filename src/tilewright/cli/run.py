"""`tilewright run` and `tilewright verify`."""

from __future__ import annotations

import atexit
import runpy
import sys
import threading
import traceback
from pathlib import Path
from typing import TYPE_CHECKING

from tilewright.reporting import report
from tilewright.runtime.recording import RECORDERS, Recorder

if TYPE_CHECKING:
    from tilewright.verification import Verification


def run_script(script: Path, args: list[str]) -> None:
    """The report goes to stderr, however the script ends."""
    atexit.register(lambda: _print_last(report()))  # which runs after the script's threads have ended
    _execute(script, args)


def verify_script(script: Path, args: list[str], verification: Verification) -> None:
    """A mismatch is a failure even if the script catches it, or meets it in a thread."""
    try:
        _execute(script, args)
    finally:
        threading._shutdown()  # type: ignore[attr-defined]  # waits for its threads, as Python does on the way out
        _print_last(verification)
        if verification.mismatch:
            sys.exit(1)


def _execute(script: Path, args: list[str]) -> None:
    """As `python script args` would."""
    sys.argv = [str(script), *args]
    sys.path[0] = str(script.resolve().parent)
    try:
        runpy.run_path(str(script), run_name="__main__")
    except Exception:  # the command line's framework would swallow some, such as EOFError
        traceback.print_exc()
        sys.exit(1)


def record_until_exit(path: Path) -> None:
    recorder = Recorder(path)
    RECORDERS.append(recorder)
    atexit.register(_finish_recording, recorder)


def _finish_recording(recorder: Recorder) -> None:
    if not recorder.in_own_process:
        return
    try:
        count = recorder.close()
    except OSError as error:
        print(f"tilewright: cannot write {recorder.path}: {error.strerror}", file=sys.stderr)
        return
    print(f"Recorded {count} distinct calls in {recorder.path}", file=sys.stderr)
    if recorder.full:
        print("Later calls were left out, because the workload reached its size limit.", file=sys.stderr)


def _print_last(summary: object) -> None:
    sys.stdout.flush()
    print(summary, file=sys.stderr)
