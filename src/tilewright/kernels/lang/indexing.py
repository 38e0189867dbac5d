"""From program and element numbers to coordinates and offsets."""

from __future__ import annotations

import triton
import triton.language as tl


@triton.jit
def unravel(index: tl.tensor, sizes: tl.tuple) -> tl.tuple:
    """Coordinates, fastest first. The last one is not wrapped: it passes its size when `index` is past the end."""
    UNSIGNED: tl.constexpr = tl.uint32 if index.dtype == tl.int32 else tl.uint64  # divides in fewer steps
    coordinates = ()  # type: tl.tuple
    for dim in tl.static_range(len(sizes) - 1):
        outer = (index.to(UNSIGNED) // sizes[dim].to(UNSIGNED)).to(index.dtype)
        coordinates = coordinates + (index - outer * sizes[dim],)
        index = outer
    return coordinates + (index,)


@triton.jit
def offset_of(coordinates: tl.tuple, strides: tl.tuple) -> tl.tensor:
    """A constexpr stride of 0 leaves its coordinate out, so a broadcast value is loaded once and not per lane."""
    offset = tl.full((), 0, coordinates[0].dtype)
    for dim in tl.static_range(len(strides)):
        if isinstance(strides[dim], tl.tensor) or strides[dim] != 0:
            offset = offset + coordinates[dim] * strides[dim]
    return offset
