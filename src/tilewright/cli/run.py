"""`tilewright run`."""

from __future__ import annotations

import runpy
import sys
from pathlib import Path

from tilewright.reporting import report


def run_script(script: Path, args: list[str]) -> None:
    """As `python script args` would. The report goes to stderr, however the script ends."""
    sys.argv = [str(script), *args]
    sys.path[0] = str(script.resolve().parent)
    try:
        runpy.run_path(str(script), run_name="__main__")
    finally:
        sys.stdout.flush()
        print(report(), file=sys.stderr)
