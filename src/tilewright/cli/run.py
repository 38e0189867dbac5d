"""`tilewright run`."""

from __future__ import annotations

import atexit
import runpy
import sys
import traceback
from pathlib import Path

from tilewright.reporting import report
from tilewright.runtime.recording import RECORDERS, Recorder


def run_script(script: Path, args: list[str]) -> None:
    """As `python script args` would. The report goes to stderr, however the script ends."""
    sys.argv = [str(script), *args]
    sys.path[0] = str(script.resolve().parent)
    atexit.register(_print_report)  # which runs after the script's threads have ended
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


def _print_report() -> None:
    sys.stdout.flush()
    print(report(), file=sys.stderr)
