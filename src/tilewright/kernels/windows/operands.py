"""The checks and the allocation that the planners of sliding-window operators share."""

from __future__ import annotations

import torch

from tilewright.core import Decline, Planner, Spec
from tilewright.core.layout import contiguous_strides, has_strides, strides_in_order
from tilewright.core.spec import Shape
from tilewright.kernels.pointwise.formula import require_dtypes, result_for


def image_sizes(x: Spec, rank: int, dtypes: frozenset[torch.dtype]) -> Shape:
    """Checks an input, which may lack its batch dimension. Returns the sizes of its axes, fastest first."""
    require_dtypes([x], dtypes)
    if len(x.shape) not in (rank + 1, rank + 2) or 0 in x.shape[-rank - 1 :]:
        raise Decline("the input has the wrong rank, or is empty along more than its batch")
    return x.shape[: -rank - 1 : -1]


def resized(x: Spec, sizes: Shape) -> Shape:
    """The shape of `x` with other sizes along its axes, which are given fastest first."""
    if any([size < 1 for size in sizes]):
        raise Decline("the output would be empty")
    return (*x.shape[: -len(sizes)], *sizes[::-1])


def may_yield_to_atomics(p: Planner) -> bool:
    """Whether a backward may be left to a quicker kernel of PyTorch's that is not deterministic."""
    return p.policy.mode == "fast" and not p.policy.deterministic


def require_like(x: Spec, shape: Shape, dtype: torch.dtype) -> None:
    if x.shape != shape or x.dtype is not dtype:
        raise Decline("a gradient or its indices do not match the output")


def dense_result(
    p: Planner, out: Spec | None, shape: Shape, dtype: torch.dtype, rank: int, channels_last: bool
) -> Spec:
    """Several of PyTorch's kernels ignore the strides of `out`, or replace them, so it must have the expected ones."""
    channel, last = len(shape) - rank - 1, len(shape) - 1
    order = (channel, *range(last, channel, -1), *range(channel))
    strides = strides_in_order(shape, order) if channels_last else contiguous_strides(shape)
    result = result_for(p, out, shape, dtype, strides)
    if out and not has_strides(result, strides):
        raise Decline("the output is not dense in the result's memory format")
    return result
