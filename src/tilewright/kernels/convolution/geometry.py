"""Reduces a convolution, its transpose and its input's gradient to one form: a correlation over views.

Tensors are [batch, channels, *axes], and a weight is [outputs, inputs of a group, *axes].
"""

from __future__ import annotations

from collections.abc import Iterator
from itertools import product
from math import gcd, prod
from typing import NamedTuple

from tilewright.core import Planner, Spec, cdiv
from tilewright.kernels.pointwise import tiling
from tilewright.kernels.pointwise.copying import copy, zero
from tilewright.kernels.views import replaced


class Axis(NamedTuple):
    """Along it, output `o` reads the input at `o * stride + tap * dilation - padding`."""

    stride: int
    dilation: int
    padding: int


class Correlation(NamedTuple):
    out: Spec
    x: Spec
    weight: Spec
    axes: tuple[Axis, ...]

    @property
    def is_pointwise(self) -> bool:
        """Each output reads the one input pixel in its own place."""
        is_still = all([axis.stride == 1 and axis.padding == 0 for axis in self.axes])
        return is_still and prod(self.weight.shape[2:]) == 1 and self.x.shape[2:] == self.out.shape[2:]


def phases(p: Planner, transposed: Correlation, bias: Spec | None) -> Iterator[Correlation]:
    """Splits a transposed convolution by its output's coordinates modulo the stride, so that no product is of zeros.

    Each phase meets only some of the taps, in reverse order. Those that meet none are filled with the bias here.
    """
    out, x, weight, axes = transposed
    each = [_axis_phases(axis, int(taps), size) for axis, taps, size in zip(axes, weight.shape[2:], out.shape[2:])]
    if any([None in some for some in each]):
        if bias:
            _fill_channels(p, out, bias)
        else:
            zero(p, out)
    for phase in product(*[list(filter(None, some)) for some in each]):
        view, taps = out, weight
        for dim, (axis, (residue, kept, _)) in enumerate(zip(axes, phase), 2):
            view = _stepped(view, dim, residue, cdiv(out.shape[dim] - residue, axis.stride), axis.stride)
            taps = _stepped(taps, dim, kept.start, len(kept), kept.step)
        yield Correlation(view, x, taps, tuple([axis for *_, axis in phase]))


def _axis_phases(axis: Axis, taps: int, size: int) -> list[tuple[int, range, Axis] | None]:
    stride, dilation, padding = axis
    common, found = gcd(stride, dilation), list[tuple[int, range, Axis] | None]()
    for residue in [residue for residue in range(stride) if residue < size]:
        last = max([t for t in range(taps) if (residue + padding - t * dilation) % stride == 0], default=-1)
        reads = Axis(1, dilation // common, (last * dilation - residue - padding) // stride)
        found.append((residue, range(last, -1, -stride // common), reads) if last >= 0 else None)
    return found


def _stepped(x: Spec, dim: int, start: int, length: int, step: int) -> Spec:
    return x.narrow(dim, start, length)._replace(strides=replaced(x.strides, dim, x.strides[dim] * step))


def _fill_channels(p: Planner, out: Spec, bias: Spec) -> None:
    ones = (1,) * len(out.shape[2:])
    value = bias._replace(shape=bias.shape + ones, strides=bias.strides + ones)
    tiling.launch(p, copy, [out], [value], (out.dtype, out.dtype))
