"""Stream compaction: gives each nonzero element of a tensor its rank among them, in row-major order.

`count` cuts the tensor into segments and counts each. A second pass adds up the counts before its own segment, scans
that segment, and hands the ranks to a VISIT function. `read_total` may come between the two, to size the result:

    tally = count(p, mask)
    select(p, tally, p.empty((read_total(p, tally),), x.dtype), x)
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from tilewright.core import Multiple, Planner, Spec, cdiv
from tilewright.core.layout import broadcast_strides, contiguous_strides, merge_dimensions
from tilewright.core.sizes import minimum
from tilewright.core.spec import Shape
from tilewright.kernels import reduction
from tilewright.kernels.hints import index_dtype, named_after
from tilewright.kernels.lang.casts import cast
from tilewright.kernels.lang.dependent_launch import wait_for_predecessor
from tilewright.kernels.lang.grid import launch_tiles, nth_tile, program_tiles
from tilewright.kernels.lang.indexing import offset_of, unravel
from tilewright.kernels.pointwise.copying import as_bits, contiguous

_BLOCK, _RUN, _WARPS = tl.constexpr(2048), tl.constexpr(8), 8
_MAX_SEGMENTS = tl.constexpr(1024)  # a program reads all the counts in one load
_MAX_UNSPLIT_BLOCKS = 4  # a single segment's count is the total, which saves a launch
_POISON = tl.constexpr(-(2**52))  # the count of a segment with a negative weight, which makes the total negative
_SEARCH_BLOCK = tl.constexpr(512)


class Tally(NamedTuple):
    source: Any  # contiguous
    counts: Any  # of each segment
    length: Any
    chunk: Any  # elements in a segment, in whole blocks
    weighted: Any  # constexpr: an element counts as its value, and not as 0 or 1


class _Tile(NamedTuple):
    position: Any
    rank: Any  # the sum of the weights before each element
    weight: Any  # 0 past the end
    inside: Any


class _Strided(NamedTuple):
    """A tensor with an element for each position. Its dimensions are merged, and fastest first."""

    base: Any
    sizes: Any
    strides: Any


@triton.jit
def _weights(tally: Tally, start: tl.tensor, INDEX: tl.constexpr) -> tl.tensor:
    """Only the last block is masked, since a mask that may end anywhere forbids vector loads."""
    position = tl.multiple_of(start, _BLOCK) + tl.arange(0, _BLOCK)
    if start + _BLOCK <= tally.length:
        values = tl.load(tally.source + position)
    else:
        values = tl.load(tally.source + position, position < tally.length, 0)
    return values.to(INDEX) if tally.weighted else cast(values, tl.int1).to(tl.int32)


@triton.jit
def _segment(tally: Tally, INDEX: tl.constexpr) -> tl.tuple:
    start = tl.program_id(0).to(INDEX) * tally.chunk
    return start, start + tl.minimum(tally.length - start, tally.chunk)


@triton.jit
def tilewright_count(tally: Tally, INDEX: tl.constexpr, PDL: tl.constexpr) -> None:
    wait_for_predecessor(PDL)
    first, stop = _segment(tally, INDEX)
    total, least = tl.zeros((_BLOCK,), INDEX), tl.zeros((_BLOCK,), INDEX)
    for start in range(first, stop, _BLOCK):
        weight = _weights(tally, tl.cast(start, INDEX), INDEX)
        total, least = total + weight, tl.minimum(least, weight)
    result = tl.sum(total)
    if tally.weighted:
        result = tl.where(tl.min(least) < 0, _POISON, result)
    tl.store(tally.counts + tl.program_id(0), result)


@triton.jit(debug=True, repr=named_after("VISIT"))  # `debug` keeps the assertions
def compact(tally: Tally, args: tl.tuple, VISIT: tl.constexpr, INDEX: tl.constexpr, PDL: tl.constexpr) -> None:
    wait_for_predecessor(PDL)
    earlier = tl.arange(0, _MAX_SEGMENTS)
    before = tl.sum(tl.load(tally.counts + earlier, earlier < tl.program_id(0), 0)).to(INDEX)
    first, stop = _segment(tally, INDEX)
    for start in range(first, stop, _BLOCK):
        weight, position = _weights(tally, tl.cast(start, INDEX), INDEX), tl.cast(start, INDEX) + tl.arange(0, _BLOCK)
        rank, total = _exclusive_scan(weight)
        VISIT(_Tile(position, before + rank, weight, position < stop), *args)
        before += total


@triton.jit
def _exclusive_scan(weight: tl.tensor) -> tl.tuple:
    """Also returns the sum. Each thread scans its own run, and only the runs' sums go through shuffles."""
    runs = tl.reshape(weight, (_BLOCK // _RUN, _RUN))
    sums = tl.sum(runs, 1)
    rank = (tl.cumsum(sums) - sums)[:, None] + (tl.cumsum(runs, 1) - runs)
    return tl.reshape(rank, (_BLOCK,)), tl.sum(sums)


@triton.jit
def _address(x: _Strided, position: tl.tensor) -> tl.tensor:
    return x.base + offset_of(unravel(position, x.sizes), x.strides)


@triton.jit
def _nonzero(tile: _Tile, out: tl.tensor, rows: tl.tensor, strides: tl.tuple, sizes: tl.tuple) -> None:
    """`sizes` are fastest first."""
    row_stride, column_stride = strides
    index, kept = unravel(tile.position, sizes), (tile.weight != 0) & (tile.rank < rows)
    for dim in tl.static_range(len(sizes)):
        column = tl.cast(len(sizes) - 1 - dim, tile.rank.dtype) * column_stride
        tl.store(out + column + tile.rank * row_stride, index[dim], kept)


@triton.jit
def _masked_select(tile: _Tile, out: tl.tensor, room: tl.tensor, stride: tl.tensor, x: _Strided) -> None:
    kept = (tile.weight != 0) & (tile.rank < room)
    tl.store(out + tile.rank * stride, tl.load(_address(x, tile.position), kept), kept)
    tl.device_assert(kept == (tile.weight != 0), "the mask selects more elements than the result has")


@triton.jit
def _masked_scatter(tile: _Tile, x: _Strided, source: tl.tensor, available: tl.tensor) -> None:
    kept = (tile.weight != 0) & (tile.rank < available)
    tl.store(_address(x, tile.position), tl.load(source + tile.rank, kept), kept)
    tl.device_assert(kept == (tile.weight != 0), "the mask selects more elements than the source has")


@triton.jit
def _running_totals(tile: _Tile, out: tl.tensor) -> None:
    tl.store(out + tile.position, tile.rank + tile.weight, tile.inside)
    tl.device_assert(tile.weight >= 0, "repeats can not be negative")


@triton.jit(debug=True)
def tilewright_repeat(
    out: tl.tensor,
    size: tl.tensor,
    ends: tl.tensor,
    runs: tl.tensor,
    tiles: tl.tensor,
    INDEX: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Each element searches for the first run that ends after it, so a long run is shared like any other work."""
    wait_for_predecessor(PDL)
    for n in range(program_tiles(tiles)):
        tile = nth_tile(n)
        position = tl.cast(tile, INDEX) * _SEARCH_BLOCK + tl.arange(0, _SEARCH_BLOCK)
        run, span = tl.zeros_like(position), runs
        while span > 1:
            half = span // 2
            run = tl.where(tl.load(ends + run + (half - 1)) <= position, run + half, run)
            span -= half
        tl.store(out + position, run, position < size)
    tl.device_assert(tl.load(ends + (runs - 1)) == size, "output_size is not the sum of the repeats")


def count(p: Planner, source: Spec, *, weighted: bool = False) -> Tally:
    """The first pass. `source` has any dtype and layout. Weights are integers, and a negative one is an error."""
    length, blocks = source.numel, cdiv(source.numel, _BLOCK.value)
    most = 1 if blocks <= _MAX_UNSPLIT_BLOCKS else min(_MAX_SEGMENTS.value, p.target.max_grid[0])
    chunk = cdiv(blocks, most) * _BLOCK.value
    index = torch.int64 if weighted else index_dtype(length, ())
    counts = p.empty((cdiv(length, chunk) if length else 0,), index)
    tally = Tally(contiguous(p, source), counts, length, Multiple(chunk, _BLOCK.value), tl.constexpr(weighted))
    p.launch(tilewright_count, counts.shape, tally, INDEX=index, num_warps=_WARPS)
    return tally


def read_total(p: Planner, tally: Tally) -> int:
    """Waits for the device: see `Planner.read`. It is negative if a weight is."""
    total = tally.counts
    if tally.length == 0:
        return 0
    if total.numel > 1:
        total = p.empty((), total.dtype)
        reduction.sum_partials(p, total, tally.counts, [0])
    return p.read(total)


def coordinates(p: Planner, tally: Tally, out: Spec) -> None:
    """Writes the coordinates of each counted element to a row of `out`, for as many as it has rows."""
    if out.numel:
        _visit(p, tally, _nonzero, (out, out.shape[0], out.strides, tally.source.shape[::-1]), out)


def select(p: Planner, tally: Tally, out: Spec, x: Spec) -> None:
    """Plans `out[rank] = x[position]`. `out` is 1-D, and `x` broadcasts to the counted shape."""
    _visit(p, tally, _masked_select, (as_bits(out), out.numel, out.strides[0], _strided(x, tally.source.shape)), out, x)


def scatter(p: Planner, tally: Tally, x: Spec, source: Spec) -> None:
    """Plans `x[position] = source.flatten()[rank]`. `x` has the counted shape."""
    available = minimum(source.numel, tally.length)
    _visit(p, tally, _masked_scatter, (_strided(x, x.shape), as_bits(contiguous(p, source)), available), x)


def running_totals(p: Planner, tally: Tally, out: Spec) -> None:
    """Writes the count up to and including each position. `out` is contiguous."""
    _visit(p, tally, _running_totals, (out,))


def repeat_positions(p: Planner, tally: Tally, out: Spec) -> None:
    """Writes each position as often as its weight says. `out` is contiguous, and its size must be the total."""
    ends = p.empty((tally.length,), tally.counts.dtype)
    running_totals(p, tally, ends)
    tiles, index = cdiv(out.numel, _SEARCH_BLOCK.value) or 1, index_dtype(out.numel + tally.length, ())
    launch_tiles(p, tilewright_repeat, tiles, out, out.numel, ends, tally.length, INDEX=index)


def _strided(x: Spec, shape: Shape) -> _Strided:
    sizes, steps = merge_dimensions(shape, [contiguous_strides(shape), broadcast_strides(x, shape)])
    return _Strided(as_bits(x), tuple(sizes), tuple([stride for _, stride in steps]))


def _visit(p: Planner, tally: Tally, function: Any, args: tuple[Any, ...], *tensors: Spec) -> None:
    """`tensors` are those whose offsets may pass the counted length."""
    index = torch.int64 if tally.counts.dtype is torch.int64 else index_dtype(0, tensors)
    p.launch(compact, tally.counts.shape, tally, args, VISIT=function, INDEX=index, num_warps=_WARPS)
