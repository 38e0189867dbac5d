"""The ambient choices that change a plan."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal

import torch

Mode = Literal["fast", "all"]
Pins = tuple[tuple[str, Any], ...]  # fields of a GEMM's config, by name


class InapplicableConstraint(ValueError):
    """A pinned field cannot hold for this product on this target. The message says why."""


@dataclass(frozen=True)
class Policy:
    """Every field is part of a plan's key."""

    mode: Mode = "fast"
    default_dtype: torch.dtype = torch.float32
    deterministic: bool = False
    batch_invariant: bool = False  # the order of a row's sums may not depend on the other rows
    # Only an Op that `multiplies_matrices` sees these.
    tf32: bool = False
    pins: Pins = ()
