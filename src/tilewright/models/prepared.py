"""Remembers, across processes, that a model's kernels have been built."""

from __future__ import annotations

from pathlib import Path

from torch import nn

from tilewright.compiler.binaries import store_path
from tilewright.core import Policy
from tilewright.models.patch.fp8 import has_fp8
from tilewright.models.patch.installation import is_patched
from tilewright.targets import Target


def prepared_marker(model: nn.Module, policy: Policy, target: Target) -> Path:
    """A file that exists once they have. It is the same for a copy with no weights, and for a wrapper around it."""
    patched = {type(module).__name__ for module in model.modules() if is_patched(module)}
    weights = {(tuple(x.shape), str(x.dtype)) for x in model.parameters()}
    installed_at = Path(__file__).stat().st_mtime  # another installation may have other kernels
    return store_path(sorted(patched), sorted(weights), has_fp8(model), policy, target.name, int(installed_at))


def mark(marker: Path) -> list[object]:
    """It is also a task for the workers, which leads to no others."""
    marker.parent.mkdir(parents=True, exist_ok=True)
    marker.touch()
    return []
