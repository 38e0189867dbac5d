"""Writes a bundle. runtime/formats/bundle.py describes the format, and reads it."""

from __future__ import annotations

import json
import os
import shutil
import uuid
from pathlib import Path

from tilewright import files
from tilewright.aot.build import Build
from tilewright.runtime.formats.bundle import FORMAT, KERNEL_FILE, MANIFEST, VERSION, checksum, made_for, read_manifest


def require_replaceable(folder: Path) -> None:
    if not folder.exists():
        files.require_writable(folder.absolute().parent)
        return
    try:
        if any(folder.iterdir()):
            read_manifest(folder)
    except (ValueError, OSError) as error:
        raise ValueError(f"cannot write a bundle over {folder}, which holds something else: {error}") from error
    files.require_writable(folder)


def write(folder: Path, build: Build) -> None:
    """A reader finds the old bundle or the new. A killed writer leaves at most files that neither names."""
    require_replaceable(folder)
    folder = Path(os.path.realpath(folder))
    if (folder / MANIFEST).exists():
        _fill(folder, build)
        return
    unfinished = folder.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        unfinished.mkdir()
        _fill(unfinished, build)
        unfinished.replace(folder)
    finally:
        shutil.rmtree(unfinished, ignore_errors=True)


def _fill(folder: Path, build: Build) -> None:
    written = set()

    def store(content: bytes, suffix: str) -> str:
        name = f"{checksum(content)}.{suffix}"
        files.write_atomically(folder / name, content)
        written.add(name)
        return name

    kernels = {
        key: {
            "name": kernel.name,
            "metadata": store(kernel._metadata.encode(), "json"),
            "binary": store(kernel.binary, list(kernel.stages)[-1]),
        }
        for key, kernel in build.kernels.items()
    }
    manifest = {
        "format": FORMAT,
        "version": VERSION,
        **made_for(build.target),
        "shared_bytes": build.target.shared_bytes,
        "kernels": kernels,
        "oversized": build.oversized,
    }
    files.write_atomically(folder / MANIFEST, json.dumps(manifest, indent=1) + "\n")
    for path in list(folder.iterdir()):
        if KERNEL_FILE.fullmatch(path.name) and path.name not in written:
            path.unlink()
