"""Reads text as editors and spreadsheets save it, and writes it whole or not at all."""

from __future__ import annotations

import io
import json
import os
import tempfile
import uuid
from pathlib import Path


def read_text(path: Path, limit: int) -> str:
    """With "\\n" for every kind of line end. Reads no more than `limit` bytes, even from a pipe."""
    with path.open("rb") as file:
        data = file.read(limit + 1)
    if len(data) > limit:
        raise ValueError(f"it is over the limit of {limit // 1024:,} KiB")
    # What Tilewright reads is ASCII, so a title or a label in a legacy code page may lose its accents.
    return io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data), errors="replace").read()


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
