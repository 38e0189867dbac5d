"""Sliding windows: each kind of tap and combiner, on both kernels and in both memory formats."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from aten_cases import Maker, case


def _both_ways(function: Callable[..., torch.Tensor], x: torch.Tensor, *args: Any, **kwargs: Any) -> None:
    with torch.enable_grad():
        y = function(x.requires_grad_(), *args, **kwargs)
    torch.autograd.grad(y, x, y.detach())


def _channels_last(t: Maker, batch: int, channels: int, *sizes: int) -> torch.Tensor:
    return t(batch, *sizes, channels).movedim(-1, 1)


@case
def max_pools(t: Maker) -> None:
    _both_ways(F.max_pool2d, t(3, 5, 13, 24), 3, 2, 1)
    _both_ways(F.max_pool3d, _channels_last(t, 3, 8, 5, 9, 11), (2, 2, 8), 2, ceil_mode=True)


@case
def average_pools(t: Maker) -> None:
    _both_ways(F.avg_pool2d, _channels_last(t, 3, 8, 13, 11), 3, 2, 1, count_include_pad=False)
    _both_ways(F.adaptive_avg_pool2d, t(3, 5, 13, 11), (5, 7))


@case
def upsampling(t: Maker) -> None:
    _both_ways(F.interpolate, t(3, 5, 7, 12), scale_factor=2, mode="bilinear")
    _both_ways(F.interpolate, _channels_last(t, 3, 8, 7, 5), (9, 13), mode="bicubic")
    _both_ways(F.interpolate, t(3, 5, 19), 45)


@case
def border_padding(t: Maker) -> None:
    _both_ways(F.pad, t(3, 5, 13, 11), (2, 3, -1, 4), "reflect")
    _both_ways(F.pad, t(3, 5, 13), (2, 3), "replicate")
