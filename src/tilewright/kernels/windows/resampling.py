"""The taps of nearest, linear and cubic resampling.

Positions come from the same floating-point operations as in PyTorch's CUDA kernels, because a last place can change
which input an output reads.
"""

from __future__ import annotations

from collections.abc import Sequence
from math import ceil, floor
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from tilewright.core import Decline, Scalar
from tilewright.core.sizes import maximum, minimum
from tilewright.kernels.hints import ONE
from tilewright.kernels.windows.kernel import only_tap, within_range
from tilewright.kernels.windows.periods import Period
from tilewright.kernels.windows.tiling import Taps

_PERIODIC_FACTORS = (1, 2, 4)  # powers of two, for which the arithmetic on positions is exact
_UNIT = 2**20  # up to this size, rounding moves a position by less than half an output
_A = tl.constexpr(-0.75)  # the parameter of the cubic convolution kernel


class Resize(NamedTuple):
    """What a call asks of one axis."""

    input_size: int
    output_size: int
    scale: float | None  # outputs for each input, if the caller gave it
    align_corners: bool = False

    def _fraction(self) -> tuple[Any, Any]:
        """The outputs for each input. Neither term is zero unless the corners align on a single element."""
        if self.align_corners:
            return self.output_size - 1, self.input_size - 1
        return (self.scale, 1) if self.scale else (self.output_size, self.input_size)

    def inputs_per_output(self, dtype: torch.dtype) -> Scalar:
        outputs, inputs = self._fraction()
        return Scalar(inputs / outputs if outputs else 0.0, dtype)

    def outputs_per_input(self, dtype: torch.dtype) -> Scalar:
        outputs, inputs = self._fraction()
        return Scalar(outputs / inputs if inputs else 0.0, dtype)

    def outputs_within(self, length: int) -> int:
        """The most outputs that fall on so many consecutive inputs, allowing for rounding."""
        outputs, inputs = self._fraction()
        if isinstance(outputs, float):
            outputs, inputs = ceil(outputs * _UNIT), _UNIT
        if not inputs:
            return self.output_size
        slack = self.output_size * inputs // (_UNIT // 2) + 1
        return minimum((length * outputs + slack) // inputs + 1, self.output_size)

    def factor(self) -> int | None:
        """The scale, if the taps are periodic."""
        for factor in () if self.align_corners else _PERIODIC_FACTORS:
            if self.scale in (None, factor) and self.output_size == factor * self.input_size:
                return factor
        return None


class ResizedAxis(NamedTuple):
    input_size: Any
    output_size: Any
    inputs_per_output: Any
    outputs_per_input: Any
    center: Any  # of a pixel: 0.5, or 0 where pixels are points


def _axes(resizes: Sequence[Resize], dtype: torch.dtype, center: float) -> list[ResizedAxis]:
    return [
        ResizedAxis(*r[:2], r.inputs_per_output(dtype), r.outputs_per_input(dtype), Scalar(center, dtype))
        for r in resizes
    ]


def nearest_taps(resizes: Sequence[Resize], exact: bool, backward: bool) -> Taps:
    axes = _axes(resizes, torch.float32, 0.5 * exact)
    periods = [Period((((0, 1),),) * factor, 1) if (factor := r.factor()) else None for r in resizes]
    if not backward:
        return Taps(nearest_input, only_tap, axes, [ONE] * len(axes), periods, clamps=True)
    transposed = [period and period.transposed() for period in periods]
    return Taps(nearest_outputs, within_range, axes, [r.outputs_within(1) for r in resizes], transposed, clamps=True)


def interpolation_taps(resizes: Sequence[Resize], cubic: bool, dtype: torch.dtype, backward: bool) -> Taps:
    axes, count = _axes(resizes, dtype, 0 if resizes[0].align_corners else 0.5), 4 if cubic else 2
    periods = [_interpolation_period(factor, cubic) if (factor := r.factor()) else None for r in resizes]
    if not backward:
        window, tap = (cubic_window, cubic_tap) if cubic else (linear_window, linear_tap)
        return Taps(window, tap, axes, [tl.constexpr(count)] * len(axes), periods, clamps=True)
    if any([maximum(r.input_size, r.output_size) > _UNIT for r in resizes]):
        raise Decline("an axis is too long to invert its positions in float32")
    # Clamping is its own transpose only where a single output reaches past each end.
    transposed = [period.transposed() if period and not cubic and period.terms <= 4 else None for period in periods]
    window, tap = (first_cubic_output, cubic_output) if cubic else (first_linear_output, linear_output)
    return Taps(window, tap, axes, [r.outputs_within(count) for r in resizes], transposed, clamps=True)


def _interpolation_period(factor: int, cubic: bool) -> Period:
    results = []
    for output in range(factor):
        position = (output + 0.5) / factor - 0.5
        inputs = range(floor(position) - cubic, floor(position) + 2 + cubic)
        weights = [_cubic_weight(abs(at - position)) if cubic else 1 - abs(at - position) for at in inputs]
        results.append(tuple(zip(inputs, weights)))
    return Period(tuple(results), 1)


def _cubic_weight(distance: float) -> float:
    a = _A.value
    if distance <= 1:
        return ((a + 2) * distance - (a + 3)) * distance**2 + 1
    return a * (distance - 1) * (distance - 2) ** 2


@triton.jit
def nearest_input(output: tl.tensor, axis: ResizedAxis) -> tl.tensor:
    position = (output.to(tl.float32) + axis.center) * axis.inputs_per_output
    return tl.minimum(position.to(output.dtype), axis.input_size - 1)


@triton.jit
def nearest_outputs(position: tl.tensor, axis: ResizedAxis) -> tl.tuple:
    """PyTorch's own range, which rounding can make differ from the outputs that read this input."""
    first = tl.ceil(tl.fma(position.to(tl.float32), axis.outputs_per_input, -axis.center))
    end = tl.ceil(tl.fma((position + 1).to(tl.float32), axis.outputs_per_input, -axis.center))
    return first.to(position.dtype), tl.minimum(end.to(position.dtype), axis.output_size)


@triton.jit
def _position(output: tl.tensor, axis: ResizedAxis) -> tl.tensor:
    return tl.fma(output.to(axis.center.dtype) + axis.center, axis.inputs_per_output, -axis.center)


@triton.jit
def linear_window(output: tl.tensor, axis: ResizedAxis) -> tl.tuple:
    """Returns the input at or before an output's position, and the distance from it."""
    position = tl.maximum(_position(output, axis), 0)
    before = position.to(output.dtype)
    return before, position - before.to(position.dtype)


@triton.jit
def linear_tap(window: tl.tuple, number: tl.tensor, axis: ResizedAxis) -> tl.tuple:
    before, fraction = window
    weight = tl.where(number == 0, 1 - fraction, fraction)
    return tl.minimum(before + number, axis.input_size - 1), tl.full(before.shape, True, tl.int1), weight


@triton.jit
def cubic_window(output: tl.tensor, axis: ResizedAxis) -> tl.tuple:
    position = _position(output, axis)
    before = tl.floor(position)
    return before.to(output.dtype), position - before


@triton.jit
def cubic_tap(window: tl.tuple, number: tl.tensor, axis: ResizedAxis) -> tl.tuple:
    before, fraction = window
    near = tl.where(number < 2, fraction, 1 - fraction)
    far = near + 1
    weight = tl.where(
        (number == 1) | (number == 2),
        ((_A + 2) * near - (_A + 3)) * near * near + 1,
        ((_A * far - 5 * _A) * far + 8 * _A) * far - 4 * _A,
    )
    position = tl.minimum(tl.maximum(before + number - 1, 0), axis.input_size - 1)
    return position, tl.full(before.shape, True, tl.int1), weight


@triton.jit
def first_linear_output(position: tl.tensor, axis: ResizedAxis) -> tl.tuple:
    return position, _first_output_from(position - 1, axis)


@triton.jit
def first_cubic_output(position: tl.tensor, axis: ResizedAxis) -> tl.tuple:
    return position, _first_output_from(position - 2, axis)


@triton.jit
def _first_output_from(position: tl.tensor, axis: ResizedAxis) -> tl.tensor:
    """Inverts `_position` to within one output, and lets the forward arithmetic settle that one."""
    bound = position.to(axis.center.dtype)
    estimate = tl.maximum((bound + axis.center) * axis.outputs_per_input + (0.5 - axis.center), 0).to(position.dtype)
    return estimate + (_position(estimate, axis) < bound).to(position.dtype)


@triton.jit
def linear_output(span: tl.tuple, number: tl.tensor, axis: ResizedAxis) -> tl.tuple:
    return _transposed_tap(span, number, axis, linear_window, linear_tap, 2)


@triton.jit
def cubic_output(span: tl.tuple, number: tl.tensor, axis: ResizedAxis) -> tl.tuple:
    return _transposed_tap(span, number, axis, cubic_window, cubic_tap, 4)


@triton.jit
def _transposed_tap(
    span: tl.tuple, number: tl.tensor, axis: ResizedAxis, WINDOW: tl.constexpr, TAP: tl.constexpr, TAPS: tl.constexpr
) -> tl.tuple:
    """An input's weight in one output. At an edge, several of the output's taps fall on the same input."""
    position, first = span
    output = first + number
    window = WINDOW(output, axis)
    reads, total = tl.full(output.shape, False, tl.int1), tl.full(output.shape, 0, axis.center.dtype)
    for n in tl.static_range(TAPS):
        at, _, weight = TAP(window, n, axis)
        reads, total = reads | (at == position), total + tl.where(at == position, weight, 0)
    return output, reads & (output < axis.output_size), total
