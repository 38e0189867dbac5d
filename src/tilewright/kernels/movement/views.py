"""Views of specs, and the argument checks that most movement operators make."""

from __future__ import annotations

import torch

from tilewright.core import Decline, Number, Planner, Scalar, Spec, dtypes
from tilewright.core.layout import contiguous_strides, strides_in_order
from tilewright.core.spec import Shape
from tilewright.kernels.pointwise import Destination
from tilewright.kernels.pointwise.copying import SAME_WIDTH_INTEGER
from tilewright.kernels.pointwise.formula import output_for

# By rank: the dimensions from the fastest to the slowest.
_CHANNELS_LAST = {4: (1, 3, 2, 0), 5: (1, 4, 3, 2, 0)}


def view(x: Spec, shape: Shape, strides: Shape) -> Spec:
    return Spec(x.slot, x.dtype, shape, strides, x.aligned, x.small_storage, x.offset)


def as_bits(x: Spec) -> Spec:
    """NaN payloads survive, and every dtype of a width shares one binary."""
    return x.reinterpret(SAME_WIDTH_INTEGER[x.dtype.itemsize])


def at_least_1d(x: Spec) -> Spec:
    return x if x.shape else view(x, (1,), (1,))


def replaced(values: Shape, dim: int, *new: int) -> Shape:
    return values[:dim] + new + values[dim + 1 :]


def suggests_channels_last(x: Spec) -> bool:
    """Whether PyTorch would give a channels-last layout to a result that follows `x`."""
    order = _CHANNELS_LAST.get(len(x.shape))
    if order is None or x.strides[1] == 0 or 0 in x.shape:
        return False
    span = 0
    for dim in order:
        # A batch of single elements fits either layout, and counts as contiguous.
        if x.strides[dim] < span or (dim == 0 and span == x.strides[1]):
            return False
        span = x.strides[dim] * x.shape[dim]
    return True


def dense_strides(shape: Shape, channels_last: bool) -> Shape:
    return strides_in_order(shape, _CHANNELS_LAST[len(shape)]) if channels_last else contiguous_strides(shape)


def wrap_dim(dim: int, rank: int) -> int:
    """A 0-d tensor counts as having one dimension."""
    rank = rank or 1
    if not -rank <= dim < rank:
        raise Decline("the dimension is out of range")
    return dim % rank


def result_for(p: Planner, out: Destination, shape: Shape, dtype: torch.dtype, strides: Shape | None = None) -> Spec:
    """As `output_for`, for an operator that never casts its result."""
    if dtype not in dtypes.ALL:
        raise Decline(f"{dtypes.short_name(dtype)} is not served")
    result = output_for(p, out, shape, dtype, strides)
    if result.dtype is not dtype:
        raise Decline("the output's dtype is not the result's")
    return result


def scalar_for(p: Planner, number: Number, dtype: torch.dtype) -> Scalar:
    """The kernel argument for a number that is to become a `dtype`."""
    dtypes.require_fit(p, number, dtype)
    return Scalar(number, dtypes.argument_dtype(dtype))
