"""How a program walks its share of a dense tensor, which is seen as [images, channels, plane].

A tile's columns follow memory. Where the plane is one element, channels are last: columns are channels, and a position
is a row. Otherwise rows are channels, and a position is a vector. Positions run on from one image into the next, so
that no lane idles on a small plane.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import triton
import triton.language as tl

from tilewright.kernels.lang.casts import cast, widen
from tilewright.kernels.lang.indexing import unravel


class Tile(NamedTuple):
    channels_last: bool
    channels: int
    positions: int
    vector: int
    unroll: int  # tiles that are loaded before any is used
    splits: int  # the most that a channel may have


class Extent(NamedTuple):
    channels: Any
    plane: Any  # in vectors
    positions: Any  # of each channel
    blocks: Any  # of channels, each as many as a tile has
    splits: Any  # of the positions
    chunk: Any  # positions in each split but the last


class Share(NamedTuple):
    """One split of one block of channels."""

    block: Any
    split: Any
    channel: Any
    mask: Any  # of the channels that exist
    start: Any
    stop: Any


@triton.jit
def share_of(index: tl.tensor, extent: Extent, TILE: tl.constexpr) -> Share:
    if TILE.channels_last:  # neighbouring programs read neighbouring memory
        block, split = unravel(index, (extent.blocks, extent.splits))
        channel = block * TILE.channels + tl.arange(0, TILE.channels)[None, :]
    else:
        split, block = unravel(index, (extent.splits, extent.blocks))
        channel = block * TILE.channels + tl.arange(0, TILE.channels)[:, None]
    start = split * extent.chunk
    stop = start + tl.minimum(extent.chunk, extent.positions - start)
    return Share(block, split, channel, channel < channel_count(extent, TILE), start, stop)


@triton.jit
def channel_count(extent: Extent, TILE: tl.constexpr) -> tl.tensor:
    """With channels last, the division changes nothing, and proves to the compiler that rows are whole vectors."""
    return extent.channels // TILE.vector * TILE.vector if TILE.channels_last else extent.channels


@triton.jit
def tile_at(start: tl.tensor, share: Share, extent: Extent, TILE: tl.constexpr) -> tl.tuple:
    """Returns offsets and a mask."""
    if TILE.channels_last:
        position = start + tl.arange(0, TILE.positions)[:, None]
        offset = position * channel_count(extent, TILE) + share.channel
    else:
        column = tl.arange(0, TILE.positions * TILE.vector)[None, :]
        position = start + column // TILE.vector
        _, image = unravel(position, (extent.plane, extent.positions))
        vector = position + image * ((extent.channels - 1) * extent.plane) + share.channel * extent.plane
        offset = vector * TILE.vector + column % TILE.vector
    return offset, share.mask & (position < share.stop)


@triton.jit
def load_tiles(
    inputs: tl.tuple, start: tl.tensor, share: Share, extent: Extent, EVICTION: tl.constexpr, TILE: tl.constexpr
) -> tl.tuple:
    """Returns one step's tiles, each as its offsets, its mask and then the inputs' values, which are 0 if masked."""
    tiles = ()  # type: tl.tuple
    UNROLL: tl.constexpr = TILE.unroll
    for step in tl.static_range(UNROLL):
        offset, mask = tile_at(start + step * TILE.positions, share, extent, TILE)
        tile = (offset, mask)  # type: tl.tuple
        for i in tl.static_range(len(inputs)):
            tile = tile + (widen(tl.load(inputs[i] + offset, mask, 0, eviction_policy=EVICTION)),)
        tiles = tiles + (tile,)
    return tiles


@triton.jit
def zeros(DTYPE: tl.constexpr, TILE: tl.constexpr) -> tl.tensor:
    ROWS: tl.constexpr = TILE.positions if TILE.channels_last else TILE.channels
    return tl.full((ROWS, TILE.channels if TILE.channels_last else TILE.positions * TILE.vector), 0, DTYPE)


@triton.jit
def elements_in(positions: tl.tensor, DTYPE: tl.constexpr, TILE: tl.constexpr) -> tl.tensor:
    """Returns how many elements of one channel these positions hold, as a float."""
    return positions.to(DTYPE) * (1 if TILE.channels_last else TILE.vector)


@triton.jit
def load_channels(vector: tl.tensor, share: Share) -> tl.tensor:
    return widen(tl.load(vector + share.channel, share.mask))


@triton.jit
def store_channels(vector: tl.tensor, values: tl.tensor, share: Share) -> None:
    if vector is not None:
        tl.store(vector + share.channel, cast(values, vector.dtype.element_ty), share.mask)
