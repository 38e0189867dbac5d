"""Checksums for our kernels in Triton's disk cache, which would hand a damaged binary to the driver."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from triton import knobs
from triton.runtime.cache import FileCacheManager


@contextmanager
def checked_cache() -> Iterator[None]:
    """A damaged entry is then a miss, and is written anew. The setting is process-wide, so hold LANGUAGE_LOCK."""
    if knobs.cache.manager_class:  # the user's own, such as a remote cache
        yield
        return
    knobs.cache.manager_class = _CheckedCache
    try:
        yield
    finally:
        del knobs.cache.manager_class


class _CheckedCache(FileCacheManager):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        with _naming_the_folder():
            super().__init__(*args, **kwargs)

    def put(self, *args: Any, **kwargs: Any) -> str:
        with _naming_the_folder():
            return super().put(*args, **kwargs)

    def put_group(self, filename: str, group: Mapping[str, str]) -> str:
        self.put(_checksum(group), f"{filename}.sha256")
        return super().put_group(filename, group)

    def get_group(self, filename: str) -> Mapping[str, str] | None:
        with suppress(Exception):  # the list of files may hold anything
            group = super().get_group(filename)
            if _checksum(group) == Path(self.get_file(f"{filename}.sha256")).read_bytes():
                return group
        return None


def _checksum(group: Mapping[str, str]) -> bytes:
    digest = hashlib.sha256()
    for name in sorted(group):
        digest.update(Path(group[name]).read_bytes())
    return digest.digest()


@contextmanager
def _naming_the_folder() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise OSError(
            f"cannot write to Triton's cache in {knobs.cache.dir}: {error.strerror}. "
            "Set TRITON_CACHE_DIR to a folder that you can write to."
        ) from error
