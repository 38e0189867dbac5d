"""`tilewright run` and `tilewright verify`."""

from __future__ import annotations

import atexit
import builtins
import os
import runpy
import signal
import sys
import threading
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

from tilewright.runtime.recording import RECORDERS, Recorder
from tilewright.runtime.report import report

if TYPE_CHECKING:
    from tilewright.verification import Verification


def run_script(script: str, is_module: bool, args: list[str]) -> None:
    """The report goes to stderr, however the script ends."""
    atexit.register(lambda: _print_last(report()))  # which runs after the script's threads have ended
    _execute(script, is_module, args)


def verify_script(script: str, is_module: bool, args: list[str], verification: Verification) -> None:
    """A mismatch is a failure even if the script catches it, or meets it in a thread."""
    try:
        _execute(script, is_module, args)
    finally:
        threading._shutdown()  # type: ignore[attr-defined]  # waits for its threads, as Python does on the way out
        _print_last(verification)
        if verification.mismatch:
            sys.exit(1)


def _execute(script: str, is_module: bool, args: list[str]) -> None:
    """As `python script args` would. `runpy.run_path` takes `__main__` back too soon for threads and exit handlers."""
    sys.argv = [script, *args]
    if not sys.flags.safe_path:
        sys.path[0] = os.getcwd() if is_module else os.path.dirname(os.path.realpath(script))
    main = sys.modules["__main__"] = ModuleType("__main__")
    vars(main)["__builtins__"] = builtins
    try:
        if is_module:
            runpy._run_module_as_main(script)  # type: ignore[attr-defined]  # which is what `python -m` calls
        else:
            main.__file__ = os.path.abspath(script)
            exec(compile(Path(script).read_bytes(), main.__file__, "exec", dont_inherit=True), vars(main))
    except (Exception, KeyboardInterrupt) as error:  # the command line's framework would swallow that, and EOFError
        frames = error.__traceback__ and error.__traceback__.tb_next
        sys.excepthook(type(error), error.with_traceback(frames), frames)
        sys.exit(1 if isinstance(error, Exception) else 128 + signal.SIGINT)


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
