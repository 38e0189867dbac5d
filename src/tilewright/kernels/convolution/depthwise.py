"""Plans depthwise convolution: which coordinates a thread has, and which it loops over."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from math import prod
from typing import Any, NamedTuple

from tilewright.core import Multiple, Planner, Spec, are_multiples, cdiv
from tilewright.core.dtypes import compute_dtype
from tilewright.core.layout import dense_strides, strides_in_order
from tilewright.core.sizes import maximum, minimum
from tilewright.core.spec import ALIGNMENT
from tilewright.kernels import reduction
from tilewright.kernels.convolution.depthwise_kernels import (
    Frame,
    Strip,
    Walk,
    tilewright_depthwise,
    tilewright_depthwise_weight_gradient,
)
from tilewright.kernels.convolution.geometry import Correlation, phases
from tilewright.kernels.hints import ONE, ZERO
from tilewright.kernels.lang.grid import launch_tiles
from tilewright.kernels.pointwise import tiling
from tilewright.kernels.pointwise.copying import contiguous, copy, with_strides

MOST_TAPS = 32  # along one axis, since the strip's are unrolled
_OUTPUTS, _LONG_STRIP, _VECTOR, _WARPS = 8, 14, 4, 4
_LANES = (16, 8)  # vectors of channels that neighbouring threads take, before they move to the next row
_INTERPRETED_THREADS = 4096
_THREADS_PER_SM, _LEAST_STEPS = 1024, 8  # for the weight's gradient, where each thread leaves partial sums

_strip = cache(Strip)  # constants are told apart by identity


class Coordinate(NamedTuple):
    """Its size, and how far it moves each of the kernel's functions. None is not at all."""

    size: int
    x: Any = None
    y: Any = None
    w: Any = None
    channel: Any = None
    x_column: Any = None
    y_column: Any = None
    bounded: tuple[int, int] | None = None  # a dimension of x other than the strip's, and the step along it


def convolve(p: Planner, call: Correlation, bias: Spec | None, is_transposed: bool) -> None:
    by_channel = _is_channels_last(call.out)
    vector = _vector(call.out, by_channel)
    call = call._replace(x=_laid_out(p, call.x, by_channel))
    if vector > 1:  # the weights become vectors of channels too, and need no conversion in the loop
        shape, wide = call.weight.shape, compute_dtype(call.weight.dtype)
        packed = p.empty(shape, wide, strides_in_order(shape, (0, *range(len(shape) - 1, 0, -1))))
        tiling.launch(p, copy, [packed], [call.weight], (wide, wide))
        call = call._replace(weight=packed)
    bias = bias and contiguous(p, bias)
    for part in phases(p, call, bias) if is_transposed else [call]:
        at = _Coordinates(p, part, by_channel, vector, may_be_long=True)
        threads = [*at.lanes, *at.rows, at.strips, at.channels, at.images]
        at.launch(tilewright_depthwise, (part.out, part.x, part.weight, bias), threads, at.taps or [Coordinate(1)])


def weight_gradient(p: Planner, call: Correlation) -> None:
    """`call.out` is the output's gradient, and `call.weight` receives the weight's."""
    result, by_channel = call.weight, _is_channels_last(call.x)
    call = call._replace(out=_laid_out(p, call.out, by_channel), x=_laid_out(p, call.x, by_channel))
    at = _Coordinates(p, call, by_channel, _vector(call.x, by_channel))
    rows, splits, loop = _share_sum(p, at)

    # The partial sums are [channels, 1, *taps, the coordinates that are summed over], with the lanes fastest.
    summed = [*rows, *splits] if by_channel else [*at.lanes, *rows, *splits]
    rank, shape = len(result.shape), (*result.shape, *[x.size for x in summed])
    order = range(len(shape)) if by_channel else [*range(rank, len(shape)), *range(rank)]
    partials = p.empty(shape, compute_dtype(result.dtype), strides_in_order(shape, order))
    at = _Coordinates(p, call._replace(weight=partials), by_channel, at.strip.vector)
    summed = [x._replace(w=stride) for x, stride in zip(summed, partials.strides[rank:])]
    lanes, *others = [*at.lanes, *summed] if by_channel else summed
    threads = [lanes, *at.taps, *others[: len(rows)], at.channels, *others[len(rows) :]]
    at.launch(tilewright_depthwise_weight_gradient, (call.out, call.x, partials), threads, loop, bounds_images=True)
    reduction.sum_partials(p, result, partials, range(rank, len(shape)))


def _share_sum(p: Planner, at: _Coordinates) -> tuple[list[Coordinate], list[Coordinate], list[Coordinate]]:
    """Returns the rows and the splits that have a thread each, and what each thread loops over.

    There are threads enough to fill the chip and few more, since each leaves partial sums.
    """
    room, rows, planes = p.target.cores * _THREADS_PER_SM, at.rows, []
    images, strips = at.images.size, at.strips.size
    each = prod([x.size for x in (*at.lanes, *at.taps, at.channels)])
    if at.is_volume and 4 * images * each * prod([x.size for x in rows[:-1]]) >= room:
        rows, planes = rows[:-1], rows[-1:]
    wanted = cdiv(room, each * prod([x.size for x in rows]))
    looped = minimum(maximum(cdiv(images, wanted), cdiv(_LEAST_STEPS, strips)), images)
    splits = [Coordinate(cdiv(images, looped), at.images.x * looped, at.images.y * looped, bounded=(0, looped))]
    if 2 * images <= wanted and strips >= 2 * _LEAST_STEPS:
        strips = maximum(cdiv(strips, wanted // images), _LEAST_STEPS)
        splits.insert(0, at.along_strip(cdiv(at.strips.size, strips), at.strips.y_column * strips))
    return rows, splits, [at.strips._replace(size=strips), *planes, at.images._replace(size=looped)]


def _is_channels_last(x: Spec) -> bool:
    return x.strides[1] == 1 and x.shape[1] > 1


def _laid_out(p: Planner, x: Spec, by_channel: bool) -> Spec:
    return with_strides(p, x, dense_strides(x.shape, by_channel))


def _vector(x: Spec, by_channel: bool) -> int:
    vector = min(_VECTOR, ALIGNMENT // compute_dtype(x.dtype).itemsize)
    return vector if by_channel and are_multiples(vector, x.shape[1]) else 1


def _strip_length(size: int, taps: int, may_be_long: bool) -> int:
    """A long strip loads less for each output, unless much of it is wasted or its sums crowd the registers."""
    wastes_more = cdiv(size, _LONG_STRIP) * _LONG_STRIP > cdiv(size, _OUTPUTS) * _OUTPUTS + size // 16
    return _LONG_STRIP if may_be_long and 5 <= taps <= 9 and not wastes_more else _OUTPUTS


class _Coordinates:
    """Neighbouring threads follow memory: along the channels, or else along the last axis. The strip takes the next.

    An image with no next axis has its strip along the last one too, with a warp's width between a thread's outputs.
    """

    def __init__(self, p: Planner, call: Correlation, by_channel: bool, vector: int, may_be_long: bool = False) -> None:
        self._p, self._call = p, call
        y, x, w, axes = call
        last, warp = len(x.shape) - 1, p.target.warp_size
        is_flat = not by_channel and (last == 2 or y.shape[last - 1] == 1)
        self._dim = dim = last if by_channel or is_flat else last - 1
        spacing = warp if is_flat and y.shape[dim] > warp * _OUTPUTS // 2 else 1
        axis, threads = axes[dim - 2], _INTERPRETED_THREADS if p.target.interpreted else _WARPS * warp
        outputs = _strip_length(cdiv(y.shape[dim], spacing), w.shape[dim], may_be_long or vector == 1)
        self.strip = _strip(outputs, spacing, int(w.shape[dim]), axis.stride, axis.dilation, vector, threads)

        others = [other for other in range(last, 1, -1) if other != dim]
        self.is_volume = len(others) == 2
        self.rows = [self._outputs(other) for other in others]
        self.taps = [self._taps(other) for other in others]
        self.strips = self.along_strip(cdiv(y.shape[dim], spacing * outputs), spacing * outputs)
        self.images = Coordinate(x.shape[0], x.strides[0], y.strides[0], bounded=(0, 1))
        vectors, lanes = x.shape[1] // vector, 1
        if by_channel:
            lanes = next((count for count in _LANES if are_multiples(count, vectors)), vectors)
            self.lanes = [self._channels(lanes, vector)]
        else:
            self.lanes = [self.along_strip(spacing, 1) if is_flat else self.rows.pop(0)]
        self.channels = self._channels(vectors // lanes, lanes * vector)

    def _outputs(self, dim: int) -> Coordinate:
        y, x, _, axes = self._call
        stride = axes[dim - 2].stride
        return Coordinate(y.shape[dim], stride * x.strides[dim], y.strides[dim], bounded=(dim, stride))

    def _taps(self, dim: int) -> Coordinate:
        _, x, w, axes = self._call
        dilation = axes[dim - 2].dilation
        return Coordinate(w.shape[dim], dilation * x.strides[dim], w=w.strides[dim], bounded=(dim, dilation))

    def along_strip(self, size: int, step: int) -> Coordinate:
        y, x, dim, moved = self._call.out, self._call.x, self._dim, step * self.strip.stride
        return Coordinate(size, moved * x.strides[dim], step * y.strides[dim], x_column=moved, y_column=step)

    def _channels(self, size: int, step: int) -> Coordinate:
        y, x, w, _ = self._call
        return Coordinate(size, step * x.strides[1], step * y.strides[1], step * w.strides[0], step)

    def launch(
        self,
        kernel: Any,
        tensors: tuple[Spec | None, ...],
        threads: Sequence[Coordinate],
        loop: Sequence[Coordinate],
        bounds_images: bool = False,
    ) -> None:
        (y, x, w, axes), dim, vector = self._call, self._dim, self.strip.vector
        paddings = [0, 0, *[axis.padding for axis in axes]]
        bounded = [other for other in range(2, len(x.shape)) if other != dim] + [0] * bounds_images
        corner = Multiple(-sum([padding * stride for padding, stride in zip(paddings, x.strides)]), vector)
        strides = [tensor.strides[dim] for tensor in (x, y, w)]
        frame = Frame(
            (corner, ZERO, ZERO, ZERO, -paddings[dim], ZERO, *[-paddings[other] for other in bounded]),
            tuple([ONE if self.strip.spacing > 1 and s == 1 else Multiple(s, vector) for s in strides]),
            (x.shape[dim], y.shape[dim], *[x.shape[other] for other in bounded]),
        )
        walks = [_walk(coordinates, bounded, vector) for coordinates in (threads, loop)]
        tiles = cdiv(walks[0].total, self.strip.threads)
        launch_tiles(self._p, kernel, tiles, *tensors, *walks, frame, STRIP=self.strip, num_warps=_WARPS)


def _walk(coordinates: Sequence[Coordinate], bounded: Sequence[int], vector: int) -> Walk:
    sizes, *linear, moves = zip(*coordinates)
    linear += [tuple([move[1] if move and move[0] == dim else None for move in moves]) for dim in bounded]
    factors = [tuple([ZERO if factor is None else factor for factor in function]) for function in linear]
    offsets = [Multiple(function, vector) for function in factors[:4]]
    return Walk(prod(sizes), sizes, (*offsets, *factors[4:]))
