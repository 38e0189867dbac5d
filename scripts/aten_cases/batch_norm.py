"""Batch norm's kernels, in both memory formats."""

from __future__ import annotations

import torch

from aten_cases import Maker, case
from tilewright.runtime.device import device_for

aten = torch.ops.aten


def _both_directions(make: Maker, x: torch.Tensor) -> None:
    weight, bias, *running = [make(x.shape[1], dtype=torch.float32) for _ in range(4)]
    y, *saved = aten.native_batch_norm(x, weight, bias, *running, True, 0.1, 1e-5)
    aten.native_batch_norm_backward(y, x, weight, *running, *saved, True, 1e-5, [True] * 3)


@case
def batch_norm_with_channels_first(make: Maker) -> None:
    _both_directions(make, make(5, 3, 16008))
    x = make(5, 3, 7, 7)
    aten.native_batch_norm(x, None, None, make(3), make(3), False, 0.1, 1e-5)


@case
def batch_norm_past_the_cache(make: Maker) -> None:
    """A GPU chains the two passes only where the input overflows its L2."""
    is_interpreted = make.device == "cpu" and device_for("cpu", -1).target.interpreted
    _both_directions(make, make(5, 2 if is_interpreted else 211, 20008))


@case
def batch_norm_with_channels_last(make: Maker) -> None:
    _both_directions(make, make(4999, 24))
