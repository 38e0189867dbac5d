"""The taps of reflection and replication padding. A negative pad crops."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import triton
import triton.language as tl

from tilewright.core.sizes import maximum
from tilewright.kernels.hints import ONE
from tilewright.kernels.windows.kernel import only_tap, within_range
from tilewright.kernels.windows.tiling import Taps


class PaddedAxis(NamedTuple):
    input_size: Any
    output_size: Any
    before: Any


def reflection_taps(axes: Sequence[PaddedAxis], backward: bool) -> Taps:
    if not backward:
        return Taps(reflected, only_tap, axes, [ONE] * len(axes))
    # An input is seen in both mirrors only if the pads together are about as long as the axis.
    counts = [tl.constexpr(3 if _longest_pad(axis) * 2 >= axis.input_size - 1 else 2) for axis in axes]
    return Taps(images, image, axes, counts)


def replication_taps(axes: Sequence[PaddedAxis], backward: bool) -> Taps:
    if not backward:
        return Taps(clamped, only_tap, axes, [ONE] * len(axes))
    counts = [axis.output_size if axis.input_size == 1 else maximum(_longest_pad(axis), 0) + 1 for axis in axes]
    return Taps(replicas, within_range, axes, counts)


def _longest_pad(axis: PaddedAxis) -> int:
    return maximum(axis.before, axis.output_size - axis.input_size - axis.before)


@triton.jit
def reflected(output: tl.tensor, axis: PaddedAxis) -> tl.tensor:
    last = axis.input_size - 1
    return last - tl.abs(last - tl.abs(output - axis.before))


@triton.jit
def images(position: tl.tensor, axis: PaddedAxis) -> tl.tuple:
    """The outputs that may copy an input: itself, one mirror image, and the other. -1 stands for none."""
    last = axis.input_size - 1
    left = tl.where(position > 0, axis.before - position, -1)
    right = tl.where(position < last, axis.before + 2 * last - position, -1)
    has_left = (left >= 0) & (left < axis.output_size)
    return position + axis.before, tl.where(has_left, left, right), tl.where(has_left, right, -1)


@triton.jit
def image(outputs: tl.tuple, number: tl.tensor, axis: PaddedAxis) -> tl.tuple:
    output = tl.where(number == 0, outputs[0], tl.where(number == 1, outputs[1], outputs[2]))
    return output, (output >= 0) & (output < axis.output_size), 1


@triton.jit
def clamped(output: tl.tensor, axis: PaddedAxis) -> tl.tensor:
    return tl.minimum(tl.maximum(output - axis.before, 0), axis.input_size - 1)


@triton.jit
def replicas(position: tl.tensor, axis: PaddedAxis) -> tl.tuple:
    output = position + axis.before
    first = tl.where(position == 0, 0, tl.maximum(output, 0))
    return first, tl.where(position == axis.input_size - 1, axis.output_size, tl.minimum(output + 1, axis.output_size))
