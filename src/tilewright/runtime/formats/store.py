"""The winners of tuning, on disk.

Each is a file of its own that holds its whole key. So writers need no lock, damage costs one entry, and copying a
folder over another merges two stores.
"""

from __future__ import annotations

import hashlib
import json
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from triton import __version__ as _TRITON_VERSION

from tilewright import files
from tilewright.core.dtypes import short_name
from tilewright.kernels.gemm import Problem
from tilewright.kernels.gemm.heuristics.ranking import Winner
from tilewright.kernels.gemm.revision import kernel_revision
from tilewright.runtime.formats import records
from tilewright.runtime.formats.records import field

_FORMAT, _VERSION = "tilewright tuning entry", 1
_KERNEL = "gemm"
_ENTRY_BYTES = 64 * 1024


class Scope(NamedTuple):
    """Where a timing holds."""

    target: str
    card: str | None
    triton: str = _TRITON_VERSION
    outdated: bool = False  # it was taken on another revision of the kernel

    def __str__(self) -> str:
        place = f"{self.target}{f' ({self.card})' if self.card else ''}, Triton {self.triton}"
        return f"{place}, not used because the kernel has changed" if self.outdated else place

    def as_stored(self) -> dict[str, str | None]:
        revision = None if self.outdated else kernel_revision()
        return {"revision": revision, "target": self.target, "card": self.card, "triton": self.triton}


class Entry(NamedTuple):
    scope: Scope
    winner: Winner


class Store:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def prepare(self, scope: Scope) -> Path:
        """Makes the folder for the scope's entries, and checks that it takes them."""
        folder = self._folder_of(scope)
        with self._explaining_faults():
            folder.mkdir(parents=True, exist_ok=True)
            files.require_writable(folder)
        return folder

    def write(self, entry: Entry) -> Path:
        path = self.prepare(entry.scope) / _file_name(entry)
        with self._explaining_faults():
            files.write_atomically(path, _encode(entry))
        return path

    def read(self, near: Scope | None = None) -> tuple[list[Entry], list[str]]:
        """The entries, oldest first, and what is wrong with the rest. `near` keeps to a target and Triton version."""
        dated, skipped = [], []
        try:
            paths = sorted((self._folder_of(near) if near else self.folder).rglob("[!.]*.json"))
        except OSError as error:
            return [], [f"{self.folder}: {error.strerror}"]
        for path in paths:
            try:
                dated.append((path.stat().st_mtime_ns, _decode(files.read_text(path, _ENTRY_BYTES))))
            except OSError as error:
                skipped.append(f"{path}: {error.strerror}")
            except ValueError as error:
                skipped.append(f"{path}: {error}")
        return [entry for _, entry in sorted(dated, key=lambda pair: pair[0])], skipped

    @contextmanager
    def _explaining_faults(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError) as error:
            raise RuntimeError(
                f"cannot store winners in {self.folder}: {error}. "
                "Set TILEWRIGHT_CACHE_DIR to a folder that you can write to."
            ) from error

    def _folder_of(self, scope: Scope) -> Path:
        return self.folder / _KERNEL / _as_name(scope.target) / _as_name(f"triton-{scope.triton}")


class Winners:
    """One card's part of a store, read when a product first asks."""

    def __init__(self, store: Store, target: str, card: str | None) -> None:
        self.store = store
        self.scope = Scope(target, card)

    def get(self, problem: Problem, *, outdated: bool = False) -> Winner | None:
        """The winner for today's kernel or, with `outdated`, one for another revision of it."""
        return self._by_bucket.get((problem.bucket(), outdated)) if self._by_bucket else None

    @cached_property
    def _by_bucket(self) -> dict[tuple[Problem, bool], Winner]:
        entries, skipped = self.store.read(self.scope)
        if skipped:
            more = f" ({len(skipped) - 1} more are listed by `tilewright info`)" if skipped[1:] else ""
            warnings.warn(f"Tilewright skips a tuning entry: {skipped[0]}{more}", RuntimeWarning, stacklevel=1)
        ours = [entry for entry in entries if entry.scope._replace(outdated=False) == self.scope]
        return {(winner.problem.bucket(), scope.outdated): winner for scope, winner in ours}


def _as_name(text: str) -> str:
    return re.sub(r"[^\w.+-]", "_", text, flags=re.ASCII)


def _file_name(entry: Entry) -> str:
    """Defaults are left out, so that a bucket keeps its file when Problem gains a field."""
    bucket, defaults = entry.winner.problem.bucket(), Problem._field_defaults
    given = {name: value for name, value in bucket._asdict().items() if (name, value) not in defaults.items()}
    key = json.dumps([_VERSION, entry.scope.as_stored(), records.encode(given)], sort_keys=True)
    digest = hashlib.sha256(key.encode()).hexdigest()[:16]
    return f"{bucket.m}x{bucket.n}x{bucket.k}-{short_name(bucket.dtype)}-{digest}.json"


def _encode(entry: Entry) -> str:
    scope, winner = entry
    document = {"format": _FORMAT, "version": _VERSION, "kernel": _KERNEL, **scope.as_stored(), **winner._asdict()}
    document |= {"problem": records.encode(winner.problem._asdict()), "config": vars(winner.config)}
    return json.dumps(document, indent=2) + "\n"


def _decode(text: str) -> Entry:
    document = records.parse(text, _FORMAT, _VERSION)
    if (kernel := field(document, "kernel", str)) != _KERNEL:
        raise ValueError(f"this version of Tilewright tunes no kernel {kernel[:40]!r}")
    scope = Scope(field(document, "target", str), field(document, "card", str | None), field(document, "triton", str))
    winner = Winner(
        records.decode_problem(field(document, "problem", dict)),
        records.decode_config(field(document, "config", dict)),
        field(document, "microseconds", float),
        field(document, "stock_microseconds", float | None),
        field(document, "beats_stock", bool),
    )
    # The first entries had no revision, so nothing says which kernel they timed.
    outdated = field(document, "revision", str | None, None) != kernel_revision()
    return Entry(scope._replace(outdated=outdated), winner)
