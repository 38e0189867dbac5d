"""The taps of fixed and adaptive pools, and their maxima and means."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import triton
import triton.language as tl

from tilewright.core import cdiv
from tilewright.core.sizes import maximum, minimum
from tilewright.core.spec import Shape
from tilewright.kernels.hints import ZERO
from tilewright.kernels.lang import math as tm
from tilewright.kernels.lang.casts import widen
from tilewright.kernels.windows.combiners import Combiner, Tap, value_only, weighted_sum
from tilewright.kernels.windows.kernel import within_range
from tilewright.kernels.windows.periods import Period
from tilewright.kernels.windows.tiles import Divisor, divide, divisor
from tilewright.kernels.windows.tiling import Taps

_LONGEST_PERIODIC = 7  # a longer window or stride is likely to follow the image's size, so it must not be a constant


class Window(NamedTuple):
    """A fixed pool's arguments along one axis."""

    size: int
    stride: int
    padding: int
    dilation: int

    @property
    def extent(self) -> int:
        return (self.size - 1) * self.dilation + 1

    def period(self) -> Period | None:
        if max(self.size, self.stride) > _LONGEST_PERIODIC:
            return None
        return Period((tuple([(n * self.dilation - self.padding, 1) for n in range(self.size)]),), self.stride)


class FixedAxis(NamedTuple):
    input_size: Any
    output_size: Any
    extent: Any
    stride: Divisor
    padding: Any
    dilation: Any
    counted_padding: Any  # how far a mean's count reaches beyond the input
    factor: Any  # of a mean's divisor, or a constant 0 if it differs among windows


class AdaptiveAxis(NamedTuple):
    input_size: Any
    inputs: Divisor
    outputs: Divisor


def fixed_taps(
    inputs: Shape,
    outputs: Shape,
    windows: Sequence[Window],
    backward: bool,
    counts: Sequence[Any] = (ZERO,) * 3,
    counts_padding: bool = False,
) -> Taps:
    axes = [
        FixedAxis(size, results, w.extent, divisor(w.stride), w.padding, w.dilation, w.padding * counts_padding, count)
        for size, results, w, count in zip(inputs, outputs, windows, counts)
    ]
    periods = [w.period() for w in windows]
    if not backward:
        return Taps(window_start, input_in_window, axes, [w.size for w in windows], periods)
    taps = [minimum(cdiv(w.extent, w.stride), results) for w, results in zip(windows, outputs)]
    # Where the outputs are fewer than a window's length, most of a stencil's taps would lie outside them.
    transposed = [
        period.transposed() if period and results * w.stride >= w.size else None
        for period, w, results in zip(periods, windows, outputs)
    ]
    return Taps(windows_over, within_range, axes, taps, transposed)


def adaptive_taps(inputs: Shape, outputs: Shape, backward: bool) -> Taps:
    axes = [AdaptiveAxis(size, divisor(size), divisor(results)) for size, results in zip(inputs, outputs)]
    counts, largest = [], 0
    for sources, results in zip(outputs, inputs) if backward else zip(inputs, outputs):
        nested = sources % results == 0 or results % sources == 0
        counts.append(cdiv(sources, results) if nested else cdiv(sources + results - 1, results))
        largest = maximum(largest, (sources + 3) * (results + 3))
    return Taps(adaptive_windows_over if backward else adaptive_window, within_range, axes, counts, largest=largest)


@triton.jit
def window_start(output: tl.tensor, axis: FixedAxis) -> tl.tensor:
    return output * axis.stride.size - axis.padding


@triton.jit
def input_in_window(start: tl.tensor, number: tl.tensor, axis: FixedAxis) -> tl.tuple:
    position = start + number * axis.dilation
    return position, (position >= 0) & (position < axis.input_size), 1


@triton.jit
def windows_over(position: tl.tensor, axis: FixedAxis) -> tl.tuple:
    """The range of outputs whose windows span an input's position. A dilated one may still skip it."""
    first, _ = divide(tl.maximum(position + axis.padding - axis.extent + axis.stride.size, 0), axis.stride)
    last, _ = divide(position + axis.padding, axis.stride)
    return first, tl.minimum(last + 1, axis.output_size)


@triton.jit
def adaptive_window(output: tl.tensor, axis: AdaptiveAxis) -> tl.tuple:
    return _overlapping(output, axis.outputs, axis.inputs.size)


@triton.jit
def adaptive_windows_over(position: tl.tensor, axis: AdaptiveAxis) -> tl.tuple:
    return _overlapping(position, axis.inputs, axis.outputs.size)


@triton.jit
def _overlapping(cell: tl.tensor, cells: Divisor, others: tl.tensor) -> tl.tuple:
    """Divides an interval into `cells` and also into `others`. Returns the range of the latter that a cell overlaps."""
    first, _ = divide(cell * others, cells)
    end, _ = divide((cell + 1) * others + (cells.size - 1), cells)
    return first, end


@triton.jit
def max_pool(state: tl.tuple, tap: Tap, coordinates: tl.tuple, axes: tl.tuple) -> tl.tuple:
    """PyTorch keeps the first of equal maxima, and the last NaN. In descending order that takes two comparisons."""
    best, index = state
    value = widen(tap.loaded[0])
    wins = tap.valid & (best == best) & ~(value < best)
    return tl.where(wins, value, best), tl.where(wins, _index_in_plane(tap.positions, axes), index)


@triton.jit
def value_and_index(state: tl.tuple, coordinates: tl.tuple, axes: tl.tuple) -> tl.tuple:
    return state


@triton.jit
def value_and_index_or_zero(state: tl.tuple, coordinates: tl.tuple, axes: tl.tuple) -> tl.tuple:
    best, index = state
    return best, tl.where(best == float("-inf"), 0, index)


@triton.jit
def max_pool_backward(state: tl.tuple, tap: Tap, coordinates: tl.tuple, axes: tl.tuple) -> tl.tuple:
    grad, index = tap.loaded
    chosen = index.to(tl.int32) == _index_in_plane(coordinates, axes)
    return tl.where(chosen, state[0] + widen(grad), state[0]), state[1]


@triton.jit
def _index_in_plane(positions: tl.tuple, axes: tl.tuple) -> tl.tensor:
    index = positions[len(axes) - 1]
    for axis in tl.static_range(len(axes) - 2, -1, -1):
        index = index * axes[axis].input_size + positions[axis]
    return index.to(tl.int32)


@triton.jit
def _fixed_count(outputs: tl.tuple, axes: tl.tuple) -> tl.tensor:
    count = 1
    for n in tl.static_range(len(axes)):
        count = count * _count_along(outputs[n], axes[n])
    return count


@triton.jit
def _count_along(output: tl.tensor, axis: FixedAxis) -> tl.tensor:
    if isinstance(axis.factor, tl.tensor):
        return axis.factor
    else:
        start = window_start(output, axis)
        end = tl.minimum(start + axis.extent, axis.input_size + axis.counted_padding)
        return tl.maximum(end - tl.maximum(start, -axis.counted_padding), 1)  # a tap that is not valid has no inputs


@triton.jit
def _adaptive_count(outputs: tl.tuple, axes: tl.tuple) -> tl.tensor:
    count = 1
    for n in tl.static_range(len(axes)):
        first, end = adaptive_window(outputs[n], axes[n])
        count = count * (end - first)
    return count


@triton.jit
def fixed_mean(state: tl.tuple, coordinates: tl.tuple, axes: tl.tuple) -> tl.tuple:
    return (_mean(state[0], _fixed_count(coordinates, axes)),)


@triton.jit
def adaptive_mean(state: tl.tuple, coordinates: tl.tuple, axes: tl.tuple) -> tl.tuple:
    return (_mean(state[0], _adaptive_count(coordinates, axes)),)


@triton.jit
def _mean(total: tl.tensor, count: tl.tensor) -> tl.tensor:
    """A thread's values share one approximate reciprocal. A Newton step then rounds the quotient as a division does."""
    count = count.to(total.dtype)
    reciprocal = 1 / count
    estimate = total * reciprocal
    refined = tl.fma(tl.fma(estimate, -count, total), reciprocal, estimate)
    return tl.where(tm.is_infinite(estimate), estimate, refined)


@triton.jit
def avg_pool_backward(state: tl.tuple, tap: Tap, coordinates: tl.tuple, axes: tl.tuple) -> tl.tuple:
    return _add_share(state, tap, _fixed_count(tap.positions, axes))


@triton.jit
def adaptive_avg_pool_backward(state: tl.tuple, tap: Tap, coordinates: tl.tuple, axes: tl.tuple) -> tl.tuple:
    return _add_share(state, tap, _adaptive_count(tap.positions, axes))


@triton.jit
def _add_share(state: tl.tuple, tap: Tap, count: tl.tensor) -> tl.tuple:
    share = tm.divide_for(tl.full((), 1, state[0].dtype), count.to(state[0].dtype), tap.loaded[0].dtype)
    return state[0] + widen(tap.loaded[0]) * share, state[1]


MAX = Combiner(max_pool, value_and_index, float("-inf"), descending=True)
# PyTorch's CUDA kernel for channels-last images gives index 0 to a window that holds nothing but -inf.
MAX_OR_INDEX_ZERO = MAX._replace(finish=value_and_index_or_zero)
MAX_BACKWARD = Combiner(max_pool_backward, value_only)
FIXED_MEAN = Combiner(weighted_sum, fixed_mean)
FIXED_MEAN_BACKWARD = Combiner(avg_pool_backward, value_only)
ADAPTIVE_MEAN = Combiner(weighted_sum, adaptive_mean)
ADAPTIVE_MEAN_BACKWARD = Combiner(adaptive_avg_pool_backward, value_only)
