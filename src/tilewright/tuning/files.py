"""Reads text as editors and spreadsheets save it, and writes it whole or not at all."""

from __future__ import annotations

import os
import tempfile
import uuid
from pathlib import Path

from tilewright.text import read_text

__all__ = ["read_text", "require_writable", "write_atomically"]


def write_atomically(path: Path, content: str | bytes) -> None:
    """Readers see the old file or the new. A killed writer leaves at most a hidden `.tmp` file."""
    unfinished = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with unfinished.open("xb") as file:
            file.write(content.encode() if isinstance(content, str) else content)
            file.flush()
            os.fsync(file.fileno())
        unfinished.replace(path)
    finally:
        unfinished.unlink(missing_ok=True)


def require_writable(folder: Path) -> None:
    """By trying, since permission bits show neither a read-only mount nor a full disk."""
    try:
        with tempfile.TemporaryFile(dir=folder) as file:
            file.write(bytes(4096))
    except OSError as error:
        raise ValueError(f"cannot write in {folder}: {error.strerror}") from error
