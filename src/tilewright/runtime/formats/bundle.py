"""A bundle: a folder of compiled kernels that a device loads instead of compiling.

It holds a manifest, and each kernel's binary and JSON metadata, named by their checksums. None of it is Python.
"""

from __future__ import annotations

import hashlib
import re
import warnings
from functools import cache
from pathlib import Path
from typing import Any

import triton

from tilewright import files
from tilewright.compiler.build import ExceedsSharedMemory, binary_key, compile_variant, load_variant
from tilewright.compiler.variant import Variant
from tilewright.runtime.formats import records
from tilewright.runtime.formats.records import checked, field
from tilewright.targets import Target

FORMAT, VERSION = "tilewright bundle", 1
MANIFEST = "bundle.json"
_MOST_FILE_BYTES = 64 * 2**20
_MOST_METADATA_BYTES = 2**20  # Triton writes about 1 KB, and parses it with no limit
KERNEL_FILE = re.compile(r"[0-9a-f]{64}\.(json|cubin|hsaco)")


class Bundle:
    def __init__(self, folder: Path, target: Target) -> None:
        """Raises ValueError for one that is damaged, or was made for something else."""
        self._folder = folder.absolute()  # the script may change directory
        self._target = target
        self._warned = False
        try:
            manifest = read_manifest(folder)
            for label, here in made_for(target).items():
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
        if not KERNEL_FILE.fullmatch(name):
            raise ValueError(f"{name!r:.80} is not the name of a kernel's file")
        path, limit = self._folder / name, _MOST_METADATA_BYTES if name.endswith(".json") else _MOST_FILE_BYTES
        if not path.is_file() or path.stat().st_size > limit or checksum(path.read_bytes()) != path.stem:
            raise ValueError(f"{name} is missing or damaged; copy the folder again")
        return path


def read_manifest(folder: Path) -> dict[str, Any]:
    if not (folder / MANIFEST).is_file():
        raise ValueError(f"there is no {MANIFEST} in it" if folder.is_dir() else "there is no such folder")
    try:
        return records.parse(files.read_text(folder / MANIFEST, _MOST_FILE_BYTES), FORMAT, VERSION)
    except ValueError as error:
        raise ValueError(f"{MANIFEST}: {error}") from error


def made_for(target: Target) -> dict[str, str]:
    return {"target": target.name, "triton": triton.__version__}


def checksum(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
