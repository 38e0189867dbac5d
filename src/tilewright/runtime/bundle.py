"""A bundle: a folder of compiled kernels that a device loads instead of compiling.

It holds a manifest, and each kernel's binary and JSON metadata, named by their checksums. None of it is Python.
"""

from __future__ import annotations

import hashlib
import json
import os
import re
import shutil
import uuid
import warnings
from pathlib import Path
from typing import Any

import triton

from tilewright.compiler.build import ExceedsSharedMemory, binary_key, compile_variant, load_variant
from tilewright.compiler.variant import Variant
from tilewright.runtime.ahead_of_time import Build
from tilewright.targets import Target
from tilewright.tuning import files, records
from tilewright.tuning.records import checked, field

_FORMAT, _VERSION = "tilewright bundle", 1
_MANIFEST = "bundle.json"
_MOST_FILE_BYTES = 64 * 2**20
_KERNEL_FILE = re.compile(r"[0-9a-f]{64}\.(json|cubin|hsaco)")


class Bundle:
    def __init__(self, folder: Path, target: Target) -> None:
        """Raises ValueError for one that is damaged, or was made for something else."""
        self._folder = folder.absolute()  # the script may change directory
        self._target = target
        self._warned = False
        try:
            manifest = _read_manifest(folder)
            for label, here in _made_for(target).items():
                if (there := field(manifest, label, str)) != here:
                    raise ValueError(f"it was compiled for {label} {there}, and this is {label} {here}")
            if (room := field(manifest, "shared_bytes", int)) > target.shared_bytes:
                raise ValueError(f"it counts on {room} bytes of shared memory, and this chip has {target.shared_bytes}")
            oversized = {checked(key, str, "a key") for key in field(manifest, "oversized", list)}
            self._oversized = oversized if room == target.shared_bytes else set()
            self._files = {
                key: (self._verified(field(entry, "metadata", str)), self._verified(field(entry, "binary", str)))
                for key, entry in field(manifest, "kernels", dict).items()
            }
        except (ValueError, OSError) as error:
            raise ValueError(f"cannot use the bundle {folder}: {error}") from error

    def holds(self, variant: Variant) -> bool:
        return binary_key(variant, self._target) in self._files

    def kernel(self, variant: Variant) -> Any:
        """As `compile_variant`, which it calls for a kernel that the bundle lacks."""
        key, name = binary_key(variant, self._target), variant.kernel.__name__
        if key in self._oversized:  # so that a planner steps down its ranking without compiling
            raise ExceedsSharedMemory(f"{name} needs more shared memory than {self._target.name} has")
        if key in self._files:
            return load_variant(variant, self._target, *self._files[key])
        if not self._warned:
            self._warned = True
            message = f"Tilewright compiles a {name} kernel, and any other that the bundle {self._folder} lacks"
            warnings.warn(message, RuntimeWarning, stacklevel=2)
        return compile_variant(variant, self._target)

    def _verified(self, name: str) -> Path:
        if not _KERNEL_FILE.fullmatch(name):
            raise ValueError(f"{name!r:.80} is not the name of a kernel's file")
        path = self._folder / name
        if not path.is_file() or path.stat().st_size > _MOST_FILE_BYTES or _checksum(path.read_bytes()) != path.stem:
            raise ValueError(f"{name} is missing or damaged; copy the folder again")
        return path


def require_replaceable(folder: Path) -> None:
    if not folder.exists():
        files.require_writable(folder.absolute().parent)
        return
    try:
        if any(folder.iterdir()):
            _read_manifest(folder)
    except (ValueError, OSError) as error:
        raise ValueError(f"cannot write a bundle over {folder}, which holds something else: {error}") from error
    files.require_writable(folder)


def write(folder: Path, build: Build) -> None:
    """A reader finds the old bundle or the new. A killed writer leaves at most files that neither names."""
    require_replaceable(folder)
    folder = Path(os.path.realpath(folder))
    if (folder / _MANIFEST).exists():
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
        name = f"{_checksum(content)}.{suffix}"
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
        "format": _FORMAT,
        "version": _VERSION,
        **_made_for(build.target),
        "shared_bytes": build.target.shared_bytes,
        "kernels": kernels,
        "oversized": build.oversized,
    }
    files.write_atomically(folder / _MANIFEST, json.dumps(manifest, indent=1) + "\n")
    for path in list(folder.iterdir()):
        if _KERNEL_FILE.fullmatch(path.name) and path.name not in written:
            path.unlink()


def _read_manifest(folder: Path) -> dict[str, Any]:
    if not (folder / _MANIFEST).is_file():
        raise ValueError(f"there is no {_MANIFEST} in it" if folder.is_dir() else "there is no such folder")
    try:
        return records.parse(files.read_text(folder / _MANIFEST, _MOST_FILE_BYTES), _FORMAT, _VERSION)
    except ValueError as error:
        raise ValueError(f"{_MANIFEST}: {error}") from error


def _made_for(target: Target) -> dict[str, str]:
    return {"target": target.name, "triton": triton.__version__}


def _checksum(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
