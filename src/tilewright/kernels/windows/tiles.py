"""Where a program's results lie.

A tile is [LANES * ROWS, COLUMNS]. A row is one pixel, or in a stencil one block of pixels, and its columns are a vector
of channels. The same ROWS rows come once for each of LANES planes along the batch. ROWS is the number of threads, so a
thread has the same pixel in every lane, and the compiler shares the arithmetic on its coordinates. A separate dimension
for the lanes would leave it to Triton's version whether threads spread over them.

Axes are ordered fastest first.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import triton
import triton.language as tl


class Divisor(NamedTuple):
    """A run-time size to divide by in five instructions, where `//` takes some twenty."""

    size: Any
    reciprocal: Any  # in fixed point, with 31 bits of fraction


def divisor(size: int) -> Divisor:
    return Divisor(size, (2**31 - 1) // size)


@triton.jit
def divide(n: tl.tensor, by: Divisor) -> tl.tuple:
    """Returns the quotient and the remainder of `n`, which is not negative."""
    if n.dtype == tl.int64:
        quotient = n // by.size
    else:
        quotient = tl.umulhi(n.to(tl.uint32) << 1, by.reciprocal.to(tl.uint32)).to(tl.int32)
        quotient += (n - quotient * by.size >= by.size).to(tl.int32)  # the estimate may be one short
    return quotient, n - quotient * by.size


class Rows(NamedTuple):
    """The rows of all tiles, in the order of the results' memory."""

    count: Any
    tiles: Any
    along_axes: tuple[Divisor, ...]
    along_channels: Divisor
    batch: Any  # its size, in planes
    channels_last: Any  # a constant


class Strides(NamedTuple):
    axes: Any
    channel: Any
    batch: Any


@triton.jit
def locate(tile: tl.tensor, rows: Rows, LANES: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tuple:
    """Returns the coordinates along the axes, the channel, the batch index and the mask.

    What the mask excludes repeats the last row or plane, so that loads need no mask for it.
    """
    slot = tl.arange(0, LANES * ROWS)[:, None]
    row = tile * ROWS + (slot & (ROWS - 1))
    rest = tl.minimum(row, rows.count - 1)
    if rows.channels_last:
        rest, vector = divide(rest, rows.along_channels)
    coordinates = ()  # type: tl.tuple
    for axis in tl.static_range(len(rows.along_axes)):
        rest, coordinate = divide(rest, rows.along_axes[axis])
        coordinates = coordinates + (coordinate,)
    if not rows.channels_last:
        rest, vector = divide(rest, rows.along_channels)
    channel = vector * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    batch = rest * LANES + slot // ROWS
    return coordinates, channel, tl.minimum(batch, rows.batch - 1), (row < rows.count) & (batch < rows.batch)


@triton.jit
def planes_of(tensors: tl.tuple, strides: Strides, channel: tl.tensor, batch: tl.tensor) -> tl.tuple:
    """Returns each tensor's pointers to the first pixel of the tile's planes."""
    return [tensor + (batch * strides.batch + channel * strides.channel) for tensor in tensors]
