"""Running sums and products.

A program walks its lines block by block with a carry. Lines too few to fill the chip are cut into segments, whose
totals a first launch takes. No program waits for another, so the order of operations is fixed.
"""

from __future__ import annotations

from typing import Any

import torch
import triton
import triton.language as tl

from tilewright.core import Decline, Multiple, Planner, Spec, cdiv, dtypes
from tilewright.kernels.hints import ONE, power_of_two
from tilewright.kernels.lang.casts import cast, round_to
from tilewright.kernels.lang.dependent_launch import wait_for_predecessor
from tilewright.kernels.lang.indexing import unravel
from tilewright.kernels.lines import Lines, Operand, address, in_vectors, line_length, lines_along, locate
from tilewright.kernels.packing import packing_for
from tilewright.kernels.pointwise import Destination, forms
from tilewright.kernels.pointwise.formula import output_for, require_dtypes

aten = torch.ops.aten

SMALLEST_TILE = 1024  # elements
LONGEST_BLOCK = 4096
ELEMENTS_PER_WARP = 512
WIDEST_TILE_ACROSS = 128  # lines: four for each thread of one warp, which then scans float32 with no shuffle
ELEMENTS_IN_FLIGHT = 8192  # on one core, to hide the latency of memory
MOST_BLOCKS_UNCUT = 3  # a longer walk takes more time than a second launch


@triton.jit
def _combine(x: tl.tensor, y: tl.tensor, PRODUCT: tl.constexpr) -> tl.tensor:
    return x * y if PRODUCT else x + y


@triton.jit
def _running(x: tl.tensor, PRODUCT: tl.constexpr) -> tl.tensor:
    return tl.cumprod(x, 1) if PRODUCT else tl.cumsum(x, 1)


@triton.jit
def _last(x: tl.tensor) -> tl.tensor:
    """Summed as bits, which keeps the sign of a zero."""
    bits = x.to(tl.int64 if x.dtype.primitive_bitwidth == 64 else tl.int32, bitcast=True)
    is_last = tl.arange(0, x.shape[1])[None, :] == x.shape[1] - 1
    return tl.sum(tl.where(is_last, bits, 0), 1, keep_dims=True).to(x.dtype, bitcast=True)


@triton.jit
def _terms(
    pointers: tl.tensor, mask: tl.tensor, PRODUCT: tl.constexpr, DTYPE: tl.constexpr, CARRY: tl.constexpr
) -> tl.tensor:
    return round_to(tl.load(pointers, mask, other=1 if PRODUCT else 0), DTYPE).to(CARRY)


@triton.jit
def _total(
    x: tl.tuple,
    lines: tl.tuple,
    exists: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    PRODUCT: tl.constexpr,
    DTYPE: tl.constexpr,
    CARRY: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    # A product goes block by block: lane by lane, one lane could overflow while every prefix is finite.
    total = tl.full((exists.shape[0], 1 if PRODUCT else BLOCK), 1 if PRODUCT else 0, CARRY)
    for block in range(tl.cdiv(end - start, BLOCK)):
        position = start + block * BLOCK + tl.arange(0, BLOCK)[None, :]
        terms = _terms(address(x, lines, position), exists & (position < end), PRODUCT, DTYPE, CARRY)
        total = total * _last(tl.cumprod(terms, 1)) if PRODUCT else total + terms
    return total if PRODUCT else tl.sum(total, 1, keep_dims=True)


@triton.jit
def segment_totals(
    x: tl.tuple,
    totals: tl.tuple,
    sizes: tl.tuple,
    length: tl.tensor,
    span: tl.tensor,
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
    tile, segment = unravel(tl.program_id(0).to(INDEX), (tiles, 1))
    lines, exists = locate(tile, sizes, LINES)
    start = segment * span
    total = _total(x, lines, exists, start, tl.minimum(start + span, length), PRODUCT, DTYPE, CARRY, BLOCK)
    tl.store(address(totals, lines, segment), total, exists)


@triton.jit
def scan_segments(
    x: tl.tuple,
    out: tl.tuple,
    totals: tl.tuple,  # empty if the lines are not cut
    window: tl.tensor,  # how many of the totals before a segment make up its carry
    sizes: tl.tuple,
    length: tl.tensor,
    span: tl.tensor,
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
    tile, segment = unravel(tl.program_id(0).to(INDEX), (tiles, 1))
    lines, exists = locate(tile, sizes, LINES)
    if len(totals) > 0:
        carry = _total(totals, lines, exists, tl.maximum(segment - window, 0), segment, PRODUCT, CARRY, CARRY, BLOCK)
    else:
        carry = tl.full((LINES, 1), 1 if PRODUCT else 0, CARRY)
    start = segment * span
    for block in range(tl.cdiv(tl.minimum(span, length - start), BLOCK)):
        position = start + block * BLOCK + tl.arange(0, BLOCK)[None, :]
        mask = exists & (position < length)
        terms = _terms(address(x, lines, position), mask, PRODUCT, DTYPE, CARRY)
        running = _combine(carry, _running(terms, PRODUCT), PRODUCT)
        carry = _last(running)
        tl.store(address(out, lines, position), cast(running, DTYPE), mask)


def _tile(lines: Lines, length: int) -> tuple[int, int, int]:
    """Lines, block and warps."""
    if lines.across:
        count = min(power_of_two(lines.sizes[0]), WIDEST_TILE_ACROSS)
        return count, SMALLEST_TILE // count, 1
    block = min(max(power_of_two(length), 4), LONGEST_BLOCK)
    elements = max(block, SMALLEST_TILE)
    return elements // block, block, max(elements // ELEMENTS_PER_WARP, 4)


def _keeps_order(p: Planner, dtype: torch.dtype) -> bool:
    """Whether a line must be scanned as it would be alone. Integers are exact in any order."""
    return p.policy.batch_invariant and dtype.is_floating_point


def _launch(p: Planner, lines: Lines, x: Operand, out: Operand, length: int, product: bool) -> None:
    dtype = out[0].dtype
    carry = dtype if dtype.itemsize >= 4 else torch.float32 if dtype.is_floating_point else torch.int32
    count, block, warps = _tile(lines, length)
    tiles, blocks = lines.tiles(count), cdiv(length, block)
    filling = p.target.cores * ELEMENTS_IN_FLIGHT // (count * block)
    sharers = 1 if _keeps_order(p, dtype) else tiles  # of the chip
    cut = 2 * sharers <= filling and blocks > MOST_BLOCKS_UNCUT
    span = block * (cdiv(blocks, 2 * filling // sharers) if cut else blocks)
    segments = cdiv(length, span)

    sizes = (in_vectors(lines.sizes[0], x), *lines.sizes[1:]) if lines.across else lines.sizes
    walk = (sizes, length if lines.across else in_vectors(length, x), Multiple(span, block), tiles)
    constants: dict[str, Any] = {"PRODUCT": product, "DTYPE": dtype, "CARRY": carry, "LINES": count, "BLOCK": block}
    constants |= {"INDEX": lines.index_dtype, "num_warps": warps}
    grid = (tiles * segments,)
    if segments == 1:
        p.launch(scan_segments, grid, x, out, (), 0, *walk, **constants)
        return
    totals = before = lines.scratch(p, segments, carry)
    p.launch(segment_totals, grid, x, totals, *walk, **constants)
    if segments > MOST_BLOCKS_UNCUT * block:
        before = lines.scratch(p, segments, carry)
        _launch(p, lines._replace(across=False), totals, before, segments, product)
    p.launch(scan_segments, grid, x, out, before, segments if before is totals else 1, *walk, **constants)


def _launch_packed(p: Planner, x: Spec, out: Spec, dim: int, product: bool) -> None:
    packing = packing_for(p, (x, out), [dim])
    read = packing.read(p, x)
    with packing.writing(p, out) as written:
        lines, _ = lines_along(1, (read, written))
        source, destination = [(m, ONE, Multiple(m.strides[:1], packing.vector)) for m in (read, written)]
        _launch(p, lines._replace(across=False), source, destination, x.shape[dim], product)


def _scan(p: Planner, x: Spec, dim: int, dtype: torch.dtype | None, out: Destination, product: bool) -> Spec:
    length = line_length(x, dim)
    result = output_for(p, out, x.shape, dtype or (x.dtype if x.dtype.is_floating_point else torch.int64), None)
    if dtype not in (None, result.dtype):
        raise Decline("the output's dtype is not the one asked for")
    require_dtypes([x], dtypes.ALL)
    require_dtypes([result], dtypes.NUMERIC)
    if numel := x.numel:
        one_pass = numel == length and x.dtype is result.dtype
        if p.policy.mode == "fast" and one_pass and length > MOST_BLOCKS_UNCUT * LONGEST_BLOCK:
            raise Decline("PyTorch scans one long line in one pass, and we take two")
        if _keeps_order(p, result.dtype) and length > 1:
            _launch_packed(p, x, result, dim % len(x.shape), product)
        else:
            lines, (source, destination) = lines_along(dim, (x, result))
            _launch(p, lines, source, destination, length, product)
    return result


@forms(aten.cumsum, accumulates=True)
def cumsum(p: Planner, x: Spec, dim: int, dtype: torch.dtype | None, out: Destination = None) -> Spec:
    return _scan(p, x, dim, dtype, out, product=False)


@forms(aten.cumprod, accumulates=True)
def cumprod(p: Planner, x: Spec, dim: int, dtype: torch.dtype | None, out: Destination = None) -> Spec:
    return _scan(p, x, dim, dtype, out, product=True)
