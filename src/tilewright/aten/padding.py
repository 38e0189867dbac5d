"""Reflection and replication padding, in one to three dimensions."""

from __future__ import annotations

from functools import partial

import torch

from tilewright.core import Decline, Planner, Spec, op
from tilewright.core.dtypes import FLOATS, NUMERIC
from tilewright.core.layout import suggests_channels_last
from tilewright.core.spec import Shape
from tilewright.kernels.pointwise.copying import as_bits
from tilewright.kernels.windows import borders, combiners, tiling
from tilewright.kernels.windows.borders import PaddedAxis
from tilewright.kernels.windows.operands import dense_result, image_sizes, may_yield_to_atomics, require_like, resized
from tilewright.kernels.windows.tiling import Taps

aten = torch.ops.aten

_LONGEST = 2**29  # of an axis or a pad, so that no mirrored position overflows
_MOST_REPLICAS = 16  # of a corner, in fast mode. Every thread of the backward loops over as many


def _padded(x: Spec, rank: int, reflects: bool, padding: Shape, backward: bool) -> tuple[Shape, Taps]:
    """Returns the output's shape and the taps."""
    if len(padding) != 2 * rank:
        raise Decline("the padding does not suit the tensor's rank")
    axes = []
    for size, before, after in zip(image_sizes(x, rank, FLOATS if backward else NUMERIC), padding[::2], padding[1::2]):
        if reflects and (before >= size or after >= size):
            raise Decline("a reflection is as long as the input")
        if not all([-_LONGEST <= length <= _LONGEST for length in (size, before, after)]):
            raise Decline("an axis is too long")
        axes.append(PaddedAxis(size, before + size + after, before))
    shape = resized(x, tuple([axis.output_size for axis in axes]))
    return shape, (borders.reflection_taps if reflects else borders.replication_taps)(axes, backward)


def _channels_last(p: Planner, x: Spec, rank: int) -> bool:
    """PyTorch's GPU kernels always give contiguous results."""
    return p.target.device_type == "cpu" and len(x.shape) == rank + 2 and suggests_channels_last(x)


def pad(rank: int, reflects: bool, p: Planner, x: Spec, padding: Shape, out: Spec | None = None) -> Spec:
    shape, taps = _padded(x, rank, reflects, padding, backward=False)
    result = dense_result(p, out, shape, x.dtype, rank, _channels_last(p, x, rank))
    tiling.launch(p, combiners.COPY, taps, [as_bits(result)], [as_bits(x)])
    return result


def pad_backward(
    rank: int, reflects: bool, p: Planner, grad: Spec, x: Spec, padding: Shape, out: Spec | None = None
) -> Spec:
    shape, taps = _padded(x, rank, reflects, padding, backward=True)
    require_like(grad, shape, x.dtype)
    if not reflects and may_yield_to_atomics(p) and taps.most > _MOST_REPLICAS:
        raise Decline("PyTorch's atomic additions are faster for wide replication")
    result = dense_result(p, out, x.shape, x.dtype, rank, _channels_last(p, x, rank))
    tiling.launch(p, combiners.WEIGHTED_SUM, taps, [result], [grad])
    return result


def _declare(name: str, rank: int) -> None:
    forward, backward = getattr(aten, f"{name}_pad{rank}d"), getattr(aten, f"{name}_pad{rank}d_backward")
    op(forward.default, forward.out)(partial(pad, rank, name == "reflection"))
    op(backward.default, backward.grad_input, accumulates=True)(partial(pad_backward, rank, name == "reflection"))


for _rank in (1, 2, 3):
    _declare("reflection", _rank)
    _declare("replication", _rank)
