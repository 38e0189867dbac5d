"""What release 0.1.0 promised its users. `frozen/` holds what that release wrote, and is never edited."""

from pathlib import Path

FROZEN = Path(__file__).absolute().parent / "frozen"
