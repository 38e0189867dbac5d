"""Convolution on the GEMM template, in channels-last layout. Any other tensor is copied into it, or back from it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from math import prod

from tilewright.core import Planner, Spec, cdiv
from tilewright.core.layout import dense_strides, has_strides
from tilewright.core.spec import ALIGNMENT, Shape
from tilewright.kernels import gemm
from tilewright.kernels.convolution.geometry import Correlation, phases
from tilewright.kernels.gemm.matrices import transposed
from tilewright.kernels.gemm.windows import Coordinate, Windows, block
from tilewright.kernels.pointwise.copying import copy_bits, with_strides, zero
from tilewright.kernels.views import replaced

_NARROW_LOAD = 8  # bytes. An image of a few channels is padded to so many, and not to a whole vector


def convolve(p: Planner, call: Correlation, bias: Spec | None, groups: int) -> None:
    channels = _padded_channels(call.x, groups)
    x, weight = _channels_last(p, call.x, 1, channels), _channels_last(p, call.weight, 1, channels // groups)
    filters = _matrices(weight, groups, weight.shape[0] // groups, weight.strides[0])
    with _writing(p, call.out, call.out.shape) as out:
        _correlate(p, Correlation(out, x, weight, call.axes), filters, bias, is_dense=True)


def convolve_transposed(p: Planner, call: Correlation, bias: Spec | None, groups: int) -> None:
    """The weight is [x's channels, outputs of a group, *axes]."""
    channels = _padded_channels(call.x, groups)
    x, weight = _channels_last(p, call.x, 1, channels), _channels_last(p, call.weight, 0, channels)
    inputs, outputs, apart = channels // groups, weight.shape[1], weight.strides[0]
    with _writing(p, call.out, call.out.shape) as out:
        for phase in phases(p, Correlation(out, x, weight, call.axes), bias):
            taps, batch = phase.weight, Coordinate(groups, inputs * apart)
            depth = [Coordinate(inputs, apart), *map(Coordinate, taps.shape[:1:-1], taps.strides[:1:-1])]
            filters: Spec | Windows = Windows(taps, batch, [Coordinate(outputs, 1)], depth, k_major=False)
            if prod(taps.shape[2:]) == 1:
                filters = taps._replace(shape=(groups, outputs, inputs), strides=(batch.stride, 1, apart))
            _correlate(p, phase, filters, bias, is_dense=all([axis.stride == 1 for axis in call.axes]))


def weight_gradient(p: Planner, call: Correlation, groups: int) -> None:
    """`call.out` is the output's gradient, and `call.weight` receives the weight's."""
    channels, (outputs, _, *taps) = _padded_channels(call.x, groups), call.weight.shape
    x, grad = _channels_last(p, call.x, 1, channels), _channels_last(p, call.out, 1, call.out.shape[1])
    with _writing(p, call.weight, (outputs, channels // groups, *taps)) as weight:
        windows = _windows(Correlation(grad, x, weight, call.axes), groups)
        right = windows._replace(k_major=False) if isinstance(windows, Windows) else transposed(windows)
        result = _matrices(weight, groups, outputs // groups, weight.strides[0])
        gemm.launch(p, [result], transposed(_pixels(grad, groups)), [right], gemm.PLAIN)


def _correlate(p: Planner, call: Correlation, filters: Spec | Windows, bias: Spec | None, is_dense: bool) -> None:
    out, (groups, outputs, _) = call.out, filters.shape
    biases = (
        [bias._replace(shape=(groups, 1, outputs), strides=(outputs * x, 0, x)) for x in bias.strides] if bias else []
    )
    # A phase's pixels lie apart, so its rows are placed one by one.
    rows = None if is_dense else block([Coordinate(x.size, x.stride // out.shape[1]) for x in _coordinates(out)])
    epilogue = gemm.Epilogue(gemm.affine, ([], biases))
    gemm.launch(p, [_pixels(out, groups)], _windows(call, groups), [filters], epilogue, rows=rows)


def _windows(call: Correlation, groups: int) -> Spec | Windows:
    """[groups, the output's pixels, taps and channels]. With a window of one pixel, it is `x` itself."""
    out, x, weight, axes = call
    if call.is_pointwise:
        return _pixels(x, groups)
    channels, taps, pixels, origin = x.shape[1] // groups, [], [], 0
    for dim in range(len(x.shape) - 1, 1, -1):
        axis, stride = axes[dim - 2], x.strides[dim]
        taps.append(Coordinate(weight.shape[dim], axis.dilation * stride, axis.dilation))
        pixels.append(Coordinate(out.shape[dim], axis.stride * stride, axis.stride))
        origin -= axis.padding * stride
    taps.insert(0, Coordinate(channels, 1))
    pixels.append(Coordinate(x.shape[0], x.strides[0]))
    starts = tuple([-axis.padding for axis in axes[::-1]])
    return Windows(x, Coordinate(groups, channels), taps, pixels, True, starts, x.shape[:1:-1], origin)


def _coordinates(x: Spec) -> list[Coordinate]:
    """Returns the coordinates that number its pixels, fastest first."""
    return [Coordinate(x.shape[dim], x.strides[dim]) for dim in (*range(len(x.shape) - 1, 1, -1), 0)]


def _pixels(x: Spec, groups: int) -> Spec:
    """[groups, pixels, channels]."""
    channels = x.shape[1] // groups
    shape = groups, x.shape[0] * prod(x.shape[2:]), channels
    return x._replace(shape=shape, strides=(channels, x.shape[1], 1))


def _matrices(weight: Spec, groups: int, rows: int, width: int) -> Spec:
    return weight._replace(shape=(groups, rows, width), strides=(rows * width, width, 1))


def _padded_channels(x: Spec, groups: int) -> int:
    """Loads of single elements cannot be pipelined. Groups would each need padding, and go without."""
    channels, narrow, vector = x.shape[1], _NARROW_LOAD // x.dtype.itemsize, ALIGNMENT // x.dtype.itemsize
    return channels if groups > 1 else narrow if channels <= narrow else cdiv(channels, vector) * vector


def _channels_last(p: Planner, x: Spec, dim: int, size: int) -> Spec:
    """Returns `x` in channels-last layout, padded with zeros along `dim` up to `size`."""
    if x.shape[dim] == size:
        return with_strides(p, x, dense_strides(x.shape, channels_last=True))
    shape = replaced(x.shape, dim, size)
    padded = zero(p, p.empty(shape, x.dtype, dense_strides(shape, channels_last=True)))
    copy_bits(p, padded.narrow(dim, 0, x.shape[dim]), x)
    return padded


@contextmanager
def _writing(p: Planner, out: Spec, shape: Shape) -> Iterator[Spec]:
    """A channels-last tensor of `shape`, whose first channels end up in `out`."""
    strides = dense_strides(shape, channels_last=True)
    if out.shape == shape and has_strides(out, strides):
        yield out._replace(strides=strides)
        return
    yield (scratch := p.empty(shape, out.dtype, strides))
    copy_bits(p, out, scratch.narrow(1, 0, out.shape[1]))
