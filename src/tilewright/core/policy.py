"""The ambient choices that change a plan."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

import torch

Mode = Literal["fast", "all"]


@dataclass(frozen=True)
class Policy:
    """Every field is part of a plan's key."""

    mode: Mode = "fast"
    default_dtype: torch.dtype = torch.float32
    deterministic: bool = False
    batch_invariant: bool = False  # the order of a row's sums may not depend on the other rows
