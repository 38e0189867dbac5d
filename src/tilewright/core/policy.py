"""The ambient choices that change a plan."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal, get_args

import torch

Mode = Literal["fast", "all"]
MODES: tuple[Mode, ...] = get_args(Mode)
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
    # Only an Op that `multiplies_matrices` sees these. One that `convolves` sees cuDNN's setting as `tf32`.
    tf32: bool = False
    pins: Pins = ()
    fp16_split_k: bool = True  # the second item of PyTorch's `allow_fp16_reduced_precision_reduction`
    bf16_split_k: bool = True

    def allows_split_k(self, dtype: torch.dtype) -> bool:
        return self.fp16_split_k if dtype is torch.float16 else self.bf16_split_k or dtype is not torch.bfloat16


def require_mode(mode: object) -> None:
    if mode not in MODES:
        raise ValueError(f"mode must be 'fast' or 'all', not {mode!r:.60}")
