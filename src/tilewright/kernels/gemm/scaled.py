"""Operands in fp8 whose scales change along K, so that each step's product is scaled before it is added."""

from __future__ import annotations

from typing import Any, NamedTuple

import triton
import triton.language as tl

from tilewright.core import Spec

SCALE_BLOCK = tl.constexpr(128)


class Scaled(NamedTuple):
    """x has a scale for each line and 128 of K, and w one for every 128 lines and 128 of K.

    With ragged depth, every group is a multiple of 128 long, and none is empty.
    """

    values: Spec  # [batch, lines, K], contiguous along K
    scales: Spec  # float32 [batch, lines or blocks of them, blocks of K]


class ScaleMatrix(NamedTuple):
    pointer: Any
    batch_stride: Any
    line_stride: Any
    k_stride: Any
    lines: Any


class BlockScales(NamedTuple):
    x: ScaleMatrix
    w: ScaleMatrix


def block_scales(x: Scaled, w: Scaled) -> BlockScales:
    return BlockScales(_matrix(x.scales), _matrix(w.scales))


def _matrix(scales: Spec) -> ScaleMatrix:
    (batch, lines, _), (batch_stride, line_stride, k_stride) = scales.shape, scales.strides
    return ScaleMatrix(scales, batch_stride if batch > 1 else 0, line_stride, k_stride, lines)


@triton.jit
def block_scale_pointers(scales: ScaleMatrix, batch: tl.tensor, lines: tl.tensor, k: tl.tensor) -> tl.tensor:
    """A line past the end gets the last one's scale."""
    offsets = tl.minimum(lines, scales.lines - 1) * scales.line_stride + k // SCALE_BLOCK * scales.k_stride
    return scales.pointer + (batch * scales.batch_stride + offsets)
