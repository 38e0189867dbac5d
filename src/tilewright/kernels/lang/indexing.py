"""Converts linear indices to coordinates, and coordinates to memory offsets."""

from __future__ import annotations

import triton
import triton.language as tl


@triton.jit
def unravel(index: tl.tensor, sizes: tl.tuple) -> tl.tuple:
    """Returns coordinates, fastest first. The last is not wrapped, so comparing it with its size checks bounds."""
    UNSIGNED: tl.constexpr = tl.uint32 if index.dtype == tl.int32 else tl.uint64  # unsigned division is cheaper
    coordinates = ()  # type: tl.tuple
    for dim in tl.static_range(len(sizes) - 1):
        outer = (index.to(UNSIGNED) // sizes[dim].to(UNSIGNED)).to(index.dtype)
        coordinates = coordinates + (index - outer * sizes[dim],)
        index = outer
    return coordinates + (index,)


@triton.jit
def offset_of(coordinates: tl.tuple, strides: tl.tuple) -> tl.tensor:
    """Skips any constexpr stride of 0, so that a broadcast value is loaded once and not once per element."""
    offset = tl.cast(0, coordinates[0].dtype)
    for dim in tl.static_range(len(strides)):
        if isinstance(strides[dim], tl.tensor) or strides[dim] != 0:
            offset = offset + coordinates[dim] * strides[dim]
    return offset
