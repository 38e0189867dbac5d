"""Convolution by implicit GEMM, and by the depthwise kernels."""

from __future__ import annotations

from functools import partial

import torch.nn.functional as F
from declared_cases import train

from aten_cases import Maker, case


@case
def convolution(new: Maker) -> None:
    train(
        partial(F.conv2d, stride=(1, 2), padding=1), new(3, 9, 11, 24).permute(0, 3, 1, 2), new(40, 24, 3, 3), new(40)
    )


@case
def pointwise_convolution(new: Maker) -> None:
    train(F.conv2d, new(3, 24, 9, 8), new(40, 24, 1, 1), new(40))


@case
def depthwise_convolution(new: Maker) -> None:
    train(partial(F.conv2d, padding=1, groups=12), new(3, 9, 11, 12).permute(0, 3, 1, 2), new(12, 1, 3, 3), new(12))
    F.conv1d(new(2, 5, 301), new(5, 1, 4), padding=3, groups=5)
