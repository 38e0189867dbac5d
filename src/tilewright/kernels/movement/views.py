"""Views of specs, and argument checks that the data-movement operators share."""

from __future__ import annotations

import torch

from tilewright.core import Decline, Number, Planner, Scalar, Spec, dtypes
from tilewright.core.layout import contiguous_strides, strides_in_order
from tilewright.core.spec import Shape, new_record


def view(x: Spec, shape: Shape, strides: Shape) -> Spec:
    """Does what `x._replace(shape=shape, strides=strides)` does, in a third of the time."""
    return new_record(Spec, (x.slot, x.dtype, shape, strides, x.aligned, x.small_storage, x.offset))


def flattened(x: Spec) -> Spec:
    """`x` is contiguous."""
    return view(x, (x.numel,), (1,))


def at_least_1d(x: Spec) -> Spec:
    return x if x.shape else view(x, (1,), (1,))


def replaced(values: Shape, dim: int, *new: int) -> Shape:
    return values[:dim] + new + values[dim + 1 :]


def suggests_channels_last(x: Spec) -> bool:
    """Whether ATen's `suggest_memory_format` would answer channels-last for `x`."""
    if len(x.shape) not in (4, 5) or x.strides[1] == 0 or 0 in x.shape:
        return False
    span = 0
    for dim in _channels_last_order(x.shape):
        # An [N, 1, 1, 1] tensor fits either layout, and PyTorch calls it contiguous.
        if x.strides[dim] < span or (dim == 0 and span == x.strides[1]):
            return False
        span = x.strides[dim] * x.shape[dim]
    return True


def dense_strides(shape: Shape, channels_last: bool) -> Shape:
    return strides_in_order(shape, _channels_last_order(shape)) if channels_last else contiguous_strides(shape)


def _channels_last_order(shape: Shape) -> Shape:
    """The dimensions from the fastest to the slowest."""
    return 1, *range(len(shape) - 1, 1, -1), 0


def wrap_dim(dim: int, rank: int) -> int:
    """Checks `dim` and makes it non-negative. A 0-d tensor counts as having one dimension."""
    rank = rank or 1
    if not -rank <= dim < rank:
        raise Decline("the dimension is out of range")
    return dim % rank


def scalar_for(p: Planner, number: Number, dtype: torch.dtype) -> Scalar:
    """Returns the kernel argument for a number that will be stored as `dtype`, with a check that it fits."""
    dtypes.require_fit(p, number, dtype)
    return Scalar(number, dtypes.argument_dtype(dtype))
