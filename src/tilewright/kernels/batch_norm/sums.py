"""The first pass: two numbers for each channel of a share, and their merge over the splits.

Forward they are the mean and `m2`, the sum of squared deviations from it. Both come from plain sums about a centre that
is near the mean, which needs no division in the loop. Backward they are the sums of grad and of grad * (x - mean).
"""

from __future__ import annotations

import triton
import triton.language as tl

from tilewright.kernels.batch_norm.formulas import Backward, Forward
from tilewright.kernels.batch_norm.tiles import (
    Extent,
    Share,
    channel_count,
    elements_in,
    load_channels,
    load_tiles,
    zeros,
)
from tilewright.kernels.lang.states import add_pairs, fold


@triton.jit
def moments(inputs: tl.tuple, share: Share, extent: Extent, _params: Forward, TILE: tl.constexpr) -> tl.tuple:
    """The centre is the first step's mean. Whatever the data, its squared error is under one variance for each step."""
    STEP: tl.constexpr = TILE.unroll * TILE.positions
    tiles = load_tiles(inputs, share.start, share, extent, "", TILE)
    first = tiles[0][2]
    for i in tl.static_range(1, len(tiles)):
        first += tiles[i][2]
    centre = tl.sum(first, 0 if TILE.channels_last else 1, keep_dims=True)
    centre /= elements_in(tl.minimum(share.stop - share.start, STEP), first.dtype, TILE)
    total, sum_sq = _add_deviations(zeros(first.dtype, TILE), zeros(first.dtype, TILE), tiles, centre)
    for start in range(share.start + STEP, share.stop, STEP):
        total, sum_sq = _add_deviations(total, sum_sq, load_tiles(inputs, start, share, extent, "", TILE), centre)
    return _recentre(centre, total, sum_sq, share.stop - share.start, TILE)


@triton.jit
def _add_deviations(total: tl.tensor, sum_sq: tl.tensor, tiles: tl.tuple, centre: tl.tensor) -> tl.tuple:
    for i in tl.static_range(len(tiles)):
        _, mask, x = tiles[i]
        deviation = tl.where(mask, x - centre, 0)
        total, sum_sq = total + deviation, sum_sq + deviation * deviation
    return total, sum_sq


@triton.jit
def _recentre(
    centre: tl.tensor, total: tl.tensor, sum_sq: tl.tensor, positions: tl.tensor, TILE: tl.constexpr
) -> tl.tuple:
    """Returns the mean and m2. An m2 that overflowed stays infinite."""
    total, sum_sq = _over_positions(total, sum_sq, TILE)
    shift = total / elements_in(positions, total.dtype, TILE)
    m2 = sum_sq - shift * total
    return centre + shift, tl.where(sum_sq == float("inf"), sum_sq, tl.where(m2 < 0, 0, m2))


@triton.jit
def _over_positions(a: tl.tensor, b: tl.tensor, TILE: tl.constexpr) -> tl.tuple:
    return fold((a, b), 0 if TILE.channels_last else 1, add_pairs)


@triton.jit
def merge_moments(partials: tl.tuple, share: Share, extent: Extent, TILE: tl.constexpr) -> tl.tuple:
    """The centre is the first split's mean."""
    means, _ = partials
    centre = tl.load(means + share.channel, share.mask, cache_modifier=".cg")
    split, mean, m2 = _load_partials(partials, share, extent, TILE)
    positions = tl.where(split < extent.splits, tl.minimum(extent.chunk, extent.positions - split * extent.chunk), 0)
    weighted = elements_in(positions, mean.dtype, TILE) * (mean - centre)
    return _recentre(centre, weighted, m2 + weighted * (mean - centre), extent.positions, TILE)


@triton.jit
def gradient_sums(inputs: tl.tuple, share: Share, extent: Extent, params: Backward, TILE: tl.constexpr) -> tl.tuple:
    mean = load_channels(params.mean, share)
    total, dot = zeros(mean.dtype, TILE), zeros(mean.dtype, TILE)
    for start in range(share.start, share.stop, TILE.unroll * TILE.positions):
        tiles = load_tiles(inputs, start, share, extent, "", TILE)
        for i in tl.static_range(len(tiles)):
            _, _, x, grad = tiles[i]
            total, dot = total + grad, dot + grad * (x - mean)
    return _over_positions(total, dot, TILE)


@triton.jit
def merge_sums(partials: tl.tuple, share: Share, extent: Extent, TILE: tl.constexpr) -> tl.tuple:
    _, totals, dots = _load_partials(partials, share, extent, TILE)
    return _over_positions(totals, dots, TILE)


@triton.jit
def store_partials(partials: tl.tuple, sums: tl.tuple, share: Share, extent: Extent, TILE: tl.constexpr) -> None:
    """Each of the two is [splits, channels]."""
    for i in tl.static_range(2):
        tl.store(partials[i] + share.split * channel_count(extent, TILE) + share.channel, sums[i], share.mask)


@triton.jit
def _load_partials(partials: tl.tuple, share: Share, extent: Extent, TILE: tl.constexpr) -> tl.tuple:
    """Returns all the splits and their two numbers. L1 is skipped, since it may hold a line from before its writes."""
    split = tl.expand_dims(tl.arange(0, TILE.splits), 1 if TILE.channels_last else 0)
    offset, mask = split * channel_count(extent, TILE) + share.channel, share.mask & (split < extent.splits)
    a, b = partials
    return split, tl.load(a + offset, mask, 0, cache_modifier=".cg"), tl.load(b + offset, mask, 0, cache_modifier=".cg")
