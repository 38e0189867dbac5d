"""Views of specs, and argument checks that many planners share."""

from __future__ import annotations

import torch

from tilewright.core import Decline, Number, Planner, Scalar, Spec, dtypes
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


def checked_shape(shape: Shape) -> Shape:
    if any([size < 0 for size in shape]):
        raise Decline("a size is negative")
    return shape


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
