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
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import triton

from tilewright import files
from tilewright.compiler.build import ExceedsSharedMemory, binary_key, compile_variant, load_variant
from tilewright.compiler.kernel import Kernel
from tilewright.compiler.variant import Variant
from tilewright.runtime.formats import records
from tilewright.runtime.formats.records import checked, field
from tilewright.targets import Target

_FORMAT, _VERSION = "tilewright bundle", 1
_MANIFEST = "bundle.json"
_MOST_FILE_BYTES = 64 * 2**20
_MOST_METADATA_BYTES = 2**20  # Triton writes about 1 KB, and parses it with no limit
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
            verified = cache(self._verified)  # any number of entries may name one large file
            self._files = {
                key: (verified(field(entry, "metadata", str)), verified(field(entry, "binary", str)))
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
        path, limit = self._folder / name, _MOST_METADATA_BYTES if name.endswith(".json") else _MOST_FILE_BYTES
        if not path.is_file() or path.stat().st_size > limit or checksum(path.read_bytes()) != path.stem:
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


def write(folder: Path, target: Target, kernels: Mapping[str, Kernel], oversized: Sequence[str] = ()) -> None:
    """A reader sees the old bundle or the new one. A killed writer leaves only files that no manifest names."""
    require_replaceable(folder)
    folder = Path(os.path.realpath(folder))
    if (folder / _MANIFEST).exists():
        _fill(folder, target, kernels, oversized)
        return
    unfinished = folder.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        unfinished.mkdir()
        _fill(unfinished, target, kernels, oversized)
        unfinished.replace(folder)
    finally:
        shutil.rmtree(unfinished, ignore_errors=True)


def _fill(folder: Path, target: Target, kernels: Mapping[str, Kernel], oversized: Sequence[str]) -> None:
    written = set()

    def store(content: bytes, suffix: str) -> str:
        name = f"{checksum(content)}.{suffix}"
        files.write_atomically(folder / name, content)
        written.add(name)
        return name

    entries = {
        key: {
            "name": kernel.name,
            "metadata": store(kernel._metadata.encode(), "json"),
            "binary": store(kernel.binary, list(kernel.stages)[-1]),
        }
        for key, kernel in kernels.items()
    }
    manifest = {
        "format": _FORMAT,
        "version": _VERSION,
        **_made_for(target),
        "shared_bytes": target.shared_bytes,
        "kernels": entries,
        "oversized": oversized,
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


def checksum(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
