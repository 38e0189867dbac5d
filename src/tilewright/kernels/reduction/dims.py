"""PyTorch's conventions for a reduction's `dim` argument and result shape."""

from __future__ import annotations

from collections.abc import Sequence

from tilewright.core import Decline, Spec
from tilewright.core.spec import Shape

Dims = int | Sequence[int] | None


def reduced_dims(x: Spec, dims: Dims) -> list[int]:
    """Returns the dimensions sorted and non-negative. None or an empty sequence means all of them."""
    rank = len(x.shape)
    if rank > 64:
        raise Decline("PyTorch reduces at most 64 dimensions")
    if isinstance(dims, int):
        dims = (dims,)
    if not dims:
        return list(range(rank))
    limit = rank or 1
    distinct = sorted({dim % limit for dim in dims if -limit <= dim < limit})
    if len(distinct) < len(dims):
        raise Decline("a dimension is out of range or repeated")
    return distinct if rank else []


def reduced_shape(x: Spec, dims: Sequence[int], keepdim: bool) -> Shape:
    return tuple([1 if dim in dims else size for dim, size in enumerate(x.shape) if keepdim or dim not in dims])


def require_elements(x: Spec, dims: Sequence[int]) -> None:
    if any([x.shape[dim] == 0 for dim in dims]):
        raise Decline("the reduction has no value for no elements")
