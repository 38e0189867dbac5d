"""The parts of scripts/fuzz.py. They share the tests' plain formulas."""

import sys
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[2] / "tests"))
