"""Our kernels' binaries, in a folder of Triton's cache that a process shares with its compile workers.

Triton's own look-up first hashes all of Triton, which takes longer than loading a whole model's kernels from here. It
also has no lock, so two processes that need one binary would both compile it.
"""

from __future__ import annotations

import hashlib
import os
from contextlib import ExitStack, suppress
from functools import cache
from pathlib import Path
from typing import Any

import triton
from filelock import FileLock
from triton import knobs
from triton._C import libtriton

from tilewright import files
from tilewright.compiler.build import binary_key, compile_variant, load_variant
from tilewright.compiler.fingerprint import fingerprint
from tilewright.compiler.kernel import metadata_json
from tilewright.compiler.variant import Variant
from tilewright.targets import Target

_LOCK_TIMEOUT = 120  # seconds. After that the holder is taken to be stopped, and we compile beside it


class Binary:
    """The place of one variant's binary, which may not be there yet."""

    def __init__(self, variant: Variant, target: Target) -> None:
        self._variant, self._target = variant, target
        stem = store_path(binary_key(variant, target), target.shared_bytes)
        self.key = stem.name
        self._metadata, self._checksum = stem.with_suffix(".json"), stem.with_suffix(".sha256")
        self._code = stem.with_suffix(".cubin" if target.backend == "cuda" else ".hsaco")
        self._lock, self._warmed = stem.with_suffix(".lock"), stem.with_suffix(".warmed")

    def is_stored(self) -> bool:
        try:
            return self._checksum.read_bytes() == _digest(self._metadata.read_bytes(), self._code.read_bytes())
        except OSError:
            return False

    def is_warmed(self) -> bool:
        return self._warmed.exists() and self.is_stored()

    def build(self, is_warming: bool) -> None:
        self.kernel()
        if is_warming:
            self._warmed.touch()

    def kernel(self) -> Any:
        """Compiles it, unless it is stored or another process is compiling it."""
        if self.is_stored():
            return load_variant(self._variant, self._target, self._metadata, self._code)
        with ExitStack() as stack:
            with suppress(OSError):  # if the cache cannot be written, the compile says so
                self._lock.parent.mkdir(parents=True, exist_ok=True)
                stack.enter_context(FileLock(self._lock).acquire(_LOCK_TIMEOUT, poll_interval=0.01))
            if self.is_stored():
                return self.kernel()
            compiled = compile_variant(self._variant, self._target)
            metadata = metadata_json(compiled).encode()
            with suppress(OSError):
                files.write_atomically(self._metadata, metadata)
                files.write_atomically(self._code, compiled.kernel)
                files.write_atomically(self._checksum, _digest(metadata, compiled.kernel))
            return compiled


def store_path(*facts: Any) -> Path:
    """A path in the store that stands for these facts, with this compiler."""
    return Path(knobs.cache.dir, "tilewright", fingerprint(facts, _toolchain(), _compiler_settings()))


def can_store(variant: Variant, target: Target) -> bool:
    """Not a user's kernel, whose globals may change, nor while Triton is asked to show or to replace its work."""
    compilation = knobs.compilation
    debugging = compilation.always_compile or compilation.override or compilation.dump_ir
    return target.backend in ("cuda", "hip") and not (variant.foreign or debugging)


def _digest(metadata: bytes, code: bytes) -> bytes:
    return hashlib.sha256(metadata + code).digest()


@cache
def _toolchain() -> tuple[Any, ...]:
    """Our own workarounds change binaries too."""
    sources = b"".join([path.read_bytes() for path in sorted(Path(__file__).parent.rglob("*.py"))])
    return triton.__version__, Path(libtriton.__file__).stat().st_size, hashlib.sha256(sources).hexdigest()


def _compiler_settings() -> dict[str, str]:
    given = {name: os.environ[name] for name in _compiler_variables() if name in os.environ}
    return given | libtriton.get_cache_invalidating_env_vars()


@cache
def _compiler_variables() -> list[str]:
    groups = knobs.compilation, knobs.language, knobs.nvidia, knobs.amd, knobs.runtime
    return [knob.key for group in groups for knob in group.knob_descriptors.values()]
