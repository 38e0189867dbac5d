"""Cumulative sums and products.

A program scans its lines block by block, with a carry. If there are too few lines to fill the GPU, each is split into
segments, and a first launch computes the segments' totals. No program waits for another, so results are deterministic.
"""

from __future__ import annotations

from typing import Any

import torch
import triton
import triton.language as tl

from tilewright.core import Multiple, Planner, Spec, cdiv
from tilewright.kernels.hints import ONE, next_power_of_2
from tilewright.kernels.lang.casts import cast, round_to
from tilewright.kernels.lang.dependent_launch import wait_for_predecessor
from tilewright.kernels.lang.grid import launch_tiles, nth_tile, program_tiles
from tilewright.kernels.lang.indexing import unravel
from tilewright.kernels.lines import Lines, LineView, address, hint_bound, lines_along, locate_lines
from tilewright.kernels.packing import packing_for

_MIN_TILE = 1024  # elements
_MAX_BLOCK = 4096
_ELEMENTS_PER_WARP = 512
_MAX_OUTER_LINES = 128  # per tile: four for each thread of one warp, which then scans float32 with no shuffle
_ELEMENTS_IN_FLIGHT = 8192  # per SM, to hide memory latency
_MAX_UNSPLIT_BLOCKS = 3  # scanning more blocks in series takes longer than a second launch
MAX_UNSPLIT_LENGTH = _MAX_UNSPLIT_BLOCKS * _MAX_BLOCK


@triton.jit
def _last(x: tl.tensor) -> tl.tensor:
    """Returns the last column. It is extracted by an integer sum, since a float sum would turn -0 into +0."""
    bits = x.to(tl.int64 if x.dtype.primitive_bitwidth == 64 else tl.int32, bitcast=True)
    is_last = tl.arange(0, x.shape[1])[None, :] == x.shape[1] - 1
    return tl.sum(tl.where(is_last, bits, 0), 1, keep_dims=True).to(x.dtype, bitcast=True)


@triton.jit
def _load_terms(
    pointers: tl.tensor, mask: tl.tensor, PRODUCT: tl.constexpr, DTYPE: tl.constexpr, CARRY: tl.constexpr
) -> tl.tensor:
    return round_to(tl.load(pointers, mask, other=1 if PRODUCT else 0), DTYPE).to(CARRY)


@triton.jit
def _total(
    x: LineView,
    lines: tl.tuple,
    line_mask: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    PRODUCT: tl.constexpr,
    DTYPE: tl.constexpr,
    CARRY: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    # A product is taken in order, block by block. A per-lane product could overflow although every prefix is finite.
    total = tl.full((line_mask.shape[0], 1 if PRODUCT else BLOCK), 1 if PRODUCT else 0, CARRY)
    for block in range(tl.cdiv(end - start, BLOCK)):
        position = start + block * BLOCK + tl.arange(0, BLOCK)[None, :]
        terms = _load_terms(address(x, lines, position), line_mask & (position < end), PRODUCT, DTYPE, CARRY)
        total = total * _last(tl.cumprod(terms, 1)) if PRODUCT else total + terms
    return total if PRODUCT else tl.sum(total, 1, keep_dims=True)


@triton.jit
def tilewright_segment_totals(
    x: LineView,
    totals: LineView,
    sizes: tl.tuple,
    length: tl.tensor,
    span: tl.tensor,
    line_tiles: tl.tensor,
    tiles: tl.tensor,
    PRODUCT: tl.constexpr,
    DTYPE: tl.constexpr,
    CARRY: tl.constexpr,
    LINES: tl.constexpr,
    BLOCK: tl.constexpr,
    INDEX: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    wait_for_predecessor(PDL)
    for n in range(program_tiles(tiles)):
        tile = nth_tile(n)
        line_tile, segment = unravel(tl.cast(tile, INDEX), (line_tiles, 1))
        lines, line_mask = locate_lines(line_tile, sizes, LINES)
        start = segment * span
        total = _total(x, lines, line_mask, start, tl.minimum(start + span, length), PRODUCT, DTYPE, CARRY, BLOCK)
        tl.store(address(totals, lines, segment), total, line_mask)


@triton.jit
def tilewright_scan_segments(
    x: LineView,
    out: LineView,
    totals: tl.tuple,  # a LineView of the segments' totals, or empty if the lines are not split
    window: tl.tensor,  # how many preceding totals make up a segment's carry: 1 if they are already scanned
    sizes: tl.tuple,
    length: tl.tensor,
    span: tl.tensor,
    line_tiles: tl.tensor,
    tiles: tl.tensor,
    PRODUCT: tl.constexpr,
    DTYPE: tl.constexpr,
    CARRY: tl.constexpr,
    LINES: tl.constexpr,
    BLOCK: tl.constexpr,
    INDEX: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    wait_for_predecessor(PDL)
    for n in range(program_tiles(tiles)):
        tile = nth_tile(n)
        line_tile, segment = unravel(tl.cast(tile, INDEX), (line_tiles, 1))
        lines, line_mask = locate_lines(line_tile, sizes, LINES)
        if len(totals) > 0:
            carry = _total(
                totals, lines, line_mask, tl.maximum(segment - window, 0), segment, PRODUCT, CARRY, CARRY, BLOCK
            )
        else:
            carry = tl.full((LINES, 1), 1 if PRODUCT else 0, CARRY)
        start = segment * span
        for block in range(tl.cdiv(tl.minimum(span, length - start), BLOCK)):
            position = start + block * BLOCK + tl.arange(0, BLOCK)[None, :]
            mask = line_mask & (position < length)
            terms = _load_terms(address(x, lines, position), mask, PRODUCT, DTYPE, CARRY)
            scanned = carry * tl.cumprod(terms, 1) if PRODUCT else carry + tl.cumsum(terms, 1)
            carry = _last(scanned)
            tl.store(address(out, lines, position), cast(scanned, DTYPE), mask)


def _tile(lines: Lines, length: int) -> tuple[int, int, int]:
    """Returns a tile's lines, its elements per line, and its warps."""
    if lines.outer:
        count = min(next_power_of_2(lines.sizes[0]), _MAX_OUTER_LINES)
        return count, _MIN_TILE // count, 1
    block = min(max(next_power_of_2(length), 4), _MAX_BLOCK)
    elements = max(block, _MIN_TILE)
    return elements // block, block, max(elements // _ELEMENTS_PER_WARP, 4)


def _launch(p: Planner, lines: Lines, x: LineView, out: LineView, length: int, product: bool, invariant: bool) -> None:
    dtype = out.base.dtype
    carry = dtype if dtype.itemsize >= 4 else torch.float32 if dtype.is_floating_point else torch.int32
    count, block, warps = _tile(lines, length)
    tiles, blocks = lines.tiles(count), cdiv(length, block)
    wave = p.target.cores * _ELEMENTS_IN_FLIGHT // (count * block)  # this many programs fill the GPU
    unsplit_programs = 1 if invariant else tiles
    split = 2 * unsplit_programs <= wave and blocks > _MAX_UNSPLIT_BLOCKS
    span = block * (cdiv(blocks, 2 * wave // unsplit_programs) if split else blocks)  # a segment's length
    segments = cdiv(length, span)

    sizes = (hint_bound(lines.sizes[0], x), *lines.sizes[1:]) if lines.outer else lines.sizes
    extent = (sizes, length if lines.outer else hint_bound(length, x), Multiple(span, block), tiles)
    constants: dict[str, Any] = {"PRODUCT": product, "DTYPE": dtype, "CARRY": carry, "LINES": count, "BLOCK": block}
    constants |= {"INDEX": lines.index_dtype, "num_warps": warps}
    work = tiles * segments
    if segments == 1:
        launch_tiles(p, tilewright_scan_segments, work, x, out, (), 0, *extent, **constants)
        return
    totals = carries = lines.scratch(p, segments, carry)
    launch_tiles(p, tilewright_segment_totals, work, x, totals, *extent, **constants)
    if segments > _MAX_UNSPLIT_BLOCKS * block:
        carries = lines.scratch(p, segments, carry)
        _launch(p, lines._replace(outer=False), totals, carries, segments, product, invariant)
    launch_tiles(
        p, tilewright_scan_segments, work, x, out, carries, segments if carries is totals else 1, *extent, **constants
    )


def launch_scan(p: Planner, x: Spec, out: Spec, dim: int, length: int, product: bool) -> None:
    """Plans a cumulative sum or product along `dim`, whose size is `length`. The tensors must not be empty."""
    invariant = p.policy.batch_invariant and out.dtype.is_floating_point  # integers are exact in any order
    if not invariant or length == 1:
        lines, (source, destination) = lines_along(dim, (x, out))
        _launch(p, lines, source, destination, length, product, invariant)
        return
    packing = packing_for(p, (x, out), [dim % len(x.shape)])
    read = packing.read(p, x)
    with packing.writing(p, out) as written:
        lines, _ = lines_along(1, (read, written))
        source, destination = [LineView(m, ONE, Multiple(m.strides[:1], packing.vector)) for m in (read, written)]
        _launch(p, lines._replace(outer=False), source, destination, length, product, invariant)
