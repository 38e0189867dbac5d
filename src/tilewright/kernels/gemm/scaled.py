"""Operands in fp8 whose scales change along K, so that each step's product is scaled before it is added."""

from __future__ import annotations

from typing import Any, NamedTuple

import triton
import triton.language as tl

from tilewright.core import Spec, cdiv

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
    block = SCALE_BLOCK.value
    for (values, scales), lines in ((x, x.values.shape[1]), (w, cdiv(w.values.shape[1], block))):
        assert tuple(scales.shape) == (values.shape[0], lines, cdiv(values.shape[2], block))
    return BlockScales(
        *[ScaleMatrix(s, s.strides[0] if s.shape[0] > 1 else 0, *s.strides[1:], s.shape[1]) for _, s in (x, w)]
    )


@triton.jit
def scale_pointers(scales: ScaleMatrix, batch: tl.tensor, lines: tl.tensor, k: tl.tensor) -> tl.tensor:
    """A line past the end gets the last one's scale."""
    offsets = tl.minimum(lines, scales.lines - 1) * scales.line_stride + k // SCALE_BLOCK * scales.k_stride
    return scales.pointer + (batch * scales.batch_stride + offsets)
