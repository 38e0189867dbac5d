"""Batch norm's kernels. They differ in how a channel's sums reach the programs that map its elements."""

from __future__ import annotations

import triton
import triton.language as tl

from tilewright.kernels.batch_norm.sums import store_partials
from tilewright.kernels.batch_norm.tiles import Extent, Share, elements_in, load_tiles, share_of
from tilewright.kernels.hints import EVICT_FIRST, named_after
from tilewright.kernels.lang.casts import cast
from tilewright.kernels.lang.dependent_launch import wait_for_predecessor
from tilewright.kernels.lang.grid import nth_tile, program_tiles


@triton.jit(repr=named_after("SUMS", "tilewright_batch_norm"))
def sum_splits(
    partials: tl.tuple,
    inputs: tl.tuple,
    extent: Extent,
    params: tl.tuple,
    shares: tl.tensor,
    SUMS: tl.constexpr,
    TILE: tl.constexpr,
    INDEX: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    wait_for_predecessor(PDL)
    for n in range(program_tiles(shares)):
        index = nth_tile(n)
        share = share_of(tl.cast(index, INDEX), extent, TILE)
        store_partials(partials, SUMS(inputs, share, extent, params, TILE), share, extent, TILE)


@triton.jit(repr=named_after("FORMULA"))
def normalise(
    out: tl.tensor,  # or None, if only the channels' results are wanted
    partials: tl.tuple,  # or None, if a program takes whole channels or needs no sums
    inputs: tl.tuple,
    extent: Extent,
    params: tl.tuple,
    shares: tl.tensor,
    SUMS: tl.constexpr,
    MERGE: tl.constexpr,
    LOAD: tl.constexpr,
    FINISH: tl.constexpr,
    FORMULA: tl.constexpr,
    COMPUTE: tl.constexpr,
    TILE: tl.constexpr,
    INDEX: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    wait_for_predecessor(PDL)
    for n in range(program_tiles(shares)):
        index = nth_tile(n)
        share = share_of(tl.cast(index, INDEX), extent, TILE)
        vectors = LOAD(share, params)
        if partials is not None:
            sums = MERGE(partials, share, extent, TILE)
        elif SUMS is not None:
            sums = SUMS(inputs, share, extent, params, TILE)
        else:
            sums = ()
        coefficients = FINISH(sums, elements_in(extent.positions, COMPUTE, TILE), vectors, share, params)
        if out is not None:
            _map(out, inputs, coefficients, share, extent, FORMULA, "", TILE)


@triton.jit(repr=named_after("FORMULA", "tilewright_chained"))
def chained(
    out: tl.tensor,
    partials: tl.tuple,
    arrivals: tl.tensor,  # for each block of channels, a count of the splits that are summed. It starts at zero
    inputs: tl.tuple,
    extent: Extent,
    params: tl.tuple,
    lag: tl.tensor,  # at least the number of splits
    SUMS: tl.constexpr,
    MERGE: tl.constexpr,
    LOAD: tl.constexpr,
    FINISH: tl.constexpr,
    FORMULA: tl.constexpr,
    COMPUTE: tl.constexpr,
    TILE: tl.constexpr,
    INDEX: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A program sums one share, and maps the one that was summed `lag` programs earlier and is still in L2.

    It waits only for programs before it in the grid, and those have started.
    """
    wait_for_predecessor(PDL)
    index = tl.program_id(0).to(INDEX)
    if index < extent.blocks * extent.splits:
        share = share_of(index, extent, TILE)
        store_partials(partials, SUMS(inputs, share, extent, params, TILE), share, extent, TILE)
        tl.debug_barrier()  # one thread arrives for all, so the others' stores must come first
        tl.atomic_add(arrivals + share.block, 1, sem="release")
    if index >= lag:
        share = share_of(index - lag, extent, TILE)
        vectors = LOAD(share, params)
        while tl.atomic_add(arrivals + share.block, 0, sem="acquire") < extent.splits:
            pass
        count = elements_in(extent.positions, COMPUTE, TILE)
        coefficients = FINISH(MERGE(partials, share, extent, TILE), count, vectors, share, params)
        _map(out, inputs, coefficients, share, extent, FORMULA, EVICT_FIRST, TILE)


@triton.jit
def _map(
    out: tl.tensor,
    inputs: tl.tuple,
    coefficients: tl.tuple,
    share: Share,
    extent: Extent,
    FORMULA: tl.constexpr,
    STORE_EVICTION: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Goes backwards, since what the sums read last is likeliest to be in the cache."""
    STEP: tl.constexpr = TILE.unroll * TILE.positions
    steps = tl.cdiv(share.stop - share.start, STEP)
    for step in range(steps):
        tiles = load_tiles(inputs, share.start + (steps - 1 - step) * STEP, share, extent, EVICT_FIRST, TILE)
        for i in tl.static_range(len(tiles)):
            offset, mask = tiles[i][:2]
            result = cast(FORMULA(*tiles[i][2:], *coefficients), out.dtype.element_ty)
            tl.store(out + offset, result, mask, eviction_policy=STORE_EVICTION)
