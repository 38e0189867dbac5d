"""Chooses the kernel, the lanes and the vectors for a sliding-window operator."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import Any, NamedTuple

import triton.language as tl

from tilewright.core import Decline, Multiple, Planner, Spec, are_multiples, cdiv
from tilewright.core.layout import dense_strides, has_strides, single_stride, suggests_channels_last
from tilewright.core.sizes import maximum, minimum
from tilewright.core.spec import Shape
from tilewright.kernels.hints import ONE, index_dtype
from tilewright.kernels.pointwise.copying import copy_bits
from tilewright.kernels.views import view
from tilewright.kernels.windows.combiners import Combiner
from tilewright.kernels.windows.kernel import windows
from tilewright.kernels.windows.periods import Period, tables
from tilewright.kernels.windows.stencil import stencil
from tilewright.kernels.windows.tiles import Rows, Strides, divisor

_MOST_TERMS = 128  # of a stencil, whose time to compile grows with them
_MOST_RESULTS = 16  # in a stencil's period
_WIDEST_VECTOR = 16  # elements, which the stencil can split
_MOST_LANES = 8
_BYTES_PER_THREAD = 64  # that lanes along the batch aim to move
_BUSY_THREADS = 512  # on each SM. With less work than this, a thread gets a single plane
_UNROLL = 2  # of the innermost loop over taps, where its length is not a constant
# With fewer results and more taps than these, a thread spends its time waiting for one tap after another.
_FEW_RESULTS, _MANY_TAPS = 2**18, 16


class Taps(NamedTuple):
    """Where an operator's taps lie. Each sequence has an item for each axis, fastest first."""

    window: Any
    tap: Any
    axes: Sequence[Any]
    counts: Sequence[Any]  # the most taps of a result. A `tl.constexpr` unrolls its loop
    periods: Sequence[Period | None] = ()  # a stencil needs one along every axis
    clamps: bool = False  # the periods' positions outside the source stand for the nearest inside
    largest: int = 0  # the largest integer that `window` and `tap` compute, if it may pass the tensors' sizes

    @property
    def most(self) -> int:
        """The most taps that one result has, over all axes."""
        return prod([count.value if type(count) is tl.constexpr else count for count in self.counts])


class _Operand(NamedTuple):
    """The layout that all the outputs, or all the sources, share."""

    tensors: tuple[Spec, ...]
    sizes: Shape  # of the axes
    strides: Strides
    widest_vector: int

    @property
    def itemsize(self) -> int:
        """The largest among the tensors."""
        return max([x.dtype.itemsize for x in self.tensors])

    def _vector_width(self, size: int, stride: int, others: Sequence[int]) -> int:
        width = self.widest_vector if stride == 1 and all([x.aligned for x in self.tensors]) else 1
        while width > 1 and not are_multiples(width, size, *others):
            width //= 2
        return width

    def channel_width(self, channels: int) -> int:
        return self._vector_width(channels, self.strides.channel, (*self.strides.axes, self.strides.batch))

    def row_width(self) -> int:
        (along, *across), *planes = self.strides
        return self._vector_width(self.sizes[0], along, (*across, *planes))

    def as_one_channel(self, plane_stride: int) -> _Operand:
        """Merges the channels into the batch."""
        return self._replace(strides=Strides(self.strides.axes, 0, plane_stride))

    def hinted(self, channel_width: int = 1, row_width: int = 1) -> Strides:
        axes, channel, batch = self.strides
        if channel_width > 1:
            return Strides(Multiple(axes, channel_width), ONE, Multiple(batch, channel_width))
        if row_width > 1:
            return Strides(*[Multiple(strides, row_width) for strides in ((ONE, *axes[1:]), channel, batch)])
        return self.strides


class _Problem(NamedTuple):
    output: _Operand
    source: _Operand
    channels: int
    batch: int
    channels_last: bool = False
    channel_width: int = 1  # of a vector, in both operands


def launch(
    p: Planner,
    combiner: Combiner,
    taps: Taps,
    outputs: Sequence[Spec],
    sources: Sequence[Spec],
    *,
    stock_gathers: bool = False,
) -> None:
    """Tensors are [batch, channels, *axes], with or without the batch. The outputs are dense, and in one layout.

    stock_gathers: PyTorch's kernel has a thread for each result, which is quicker where ours waits on memory.
    """
    if 0 in outputs[0].shape:
        return
    problem = _arrange(p, len(taps.axes), outputs, sources)
    largest = maximum(maximum(outputs[0].numel, sources[0].numel), taps.largest)
    index = index_dtype(largest, [*outputs, *problem.source.tensors])
    constants = {"STEP": combiner.step, "FINISH": combiner.finish, "START": combiner.start, "INDEX": index}
    periods = tuple([period for period in taps.periods if period])
    if len(periods) == len(taps.axes) and (block := _choose_block(problem, periods)):
        constants |= tables(block.periods, block.load_width, combiner.descending)
        _launch_stencil(p, problem, taps, block, constants)
        return
    is_optional = stock_gathers and p.policy.mode == "fast"
    if is_optional and problem.channels_last and outputs[0].numel < _FEW_RESULTS and taps.most > _MANY_TAPS:
        raise Decline("PyTorch is faster at a few large windows in channels-last")
    _launch_general(p, problem, taps, constants | {"DESCENDING": combiner.descending})


def _arrange(p: Planner, rank: int, outputs: Sequence[Spec], sources: Sequence[Spec]) -> _Problem:
    outputs = [_batched(x, rank) for x in outputs]
    batch, channels = outputs[0].shape[:2]
    channels_last = channels > 1 and suggests_channels_last(outputs[0])
    sources = _readable(p, [_batched(x, rank) for x in sources], channels_last)
    output, source = _operand(p, outputs, index_vectors=1), _operand(p, sources, index_vectors=2)
    if channels_last:
        width = min(output.channel_width(channels), source.channel_width(channels))
        return _Problem(output, source, channels, batch, True, width)
    output_stride, source_stride = [single_stride(x.shape[:2], x.strides[:2]) for x in (outputs[0], sources[0])]
    if output_stride is None or source_stride is None:
        return _Problem(output, source, channels, batch)
    return _Problem(output.as_one_channel(output_stride), source.as_one_channel(source_stride), 1, batch * channels)


def _operand(p: Planner, tensors: Sequence[Spec], index_vectors: int) -> _Operand:
    """A thread's int64 indices may take so many vectors. To store more than one, Triton uses shared memory."""
    x, *indices = tensors
    widest = min(p.target.vector_bytes // x.dtype.itemsize, _WIDEST_VECTOR)
    if indices:
        widest = min(widest, index_vectors * p.target.vector_bytes // indices[0].dtype.itemsize)
    strides = Strides(x.strides[:1:-1], x.strides[1], x.strides[0])
    return _Operand(tuple(tensors), x.shape[:1:-1], strides, max(widest, 1))


def _batched(x: Spec, rank: int) -> Spec:
    return x if len(x.shape) == rank + 2 else view(x, (1, *x.shape), (x.numel, *x.strides))


def _readable(p: Planner, sources: list[Spec], channels_last: bool) -> list[Spec]:
    """Copies the sources to the outputs' memory format, if their layouts differ or a warp's loads would scatter."""
    x = sources[0]
    fastest = 1 if channels_last else -1
    if (x.strides[fastest] <= 1 or x.shape[fastest] == 1) and all([has_strides(y, x.strides) for y in sources[1:]]):
        return sources
    strides = dense_strides(x.shape, channels_last)
    return [y if has_strides(y, strides) else copy_bits(p, p.empty(y.shape, y.dtype, strides), y) for y in sources]


def _launch_general(p: Planner, problem: _Problem, taps: Taps, constants: dict[str, Any]) -> None:
    counts = (*taps.counts, ONE, ONE)[:3]
    unroll = [count.value if type(count) is tl.constexpr else 1 for count in counts]
    if type(counts[0]) is not tl.constexpr:
        unroll[0] = _UNROLL
    strides = [operand.hinted(problem.channel_width) for operand in (problem.output, problem.source)]
    constants |= {"WINDOW": taps.window, "TAP": taps.tap, "UNROLL": tuple(unroll)}
    moved = problem.output.itemsize + problem.source.itemsize
    _launch(p, windows, problem, problem.output.sizes, moved, strides, (tuple(taps.axes), counts), constants)


class _Block(NamedTuple):
    periods: tuple[Period, ...]
    load_width: int = 1
    store_width: int = 1


def _choose_block(problem: _Problem, periods: tuple[Period, ...]) -> _Block | None:
    """Repeats the fastest axis's period until it fills a vector. Returns None where the general kernel is better."""
    terms = prod([period.terms for period in periods])
    if terms > _MOST_TERMS or prod([len(period.results) for period in periods]) > _MOST_RESULTS:
        return None
    if problem.channels_last:
        return _Block(periods)
    output, source, (row, *outer) = problem.output, problem.source, periods
    store_width, load_width = output.row_width(), source.row_width()
    results, times = len(row.results), 1
    while (
        2 * times * terms <= _MOST_TERMS
        and store_width % (2 * times * results) == 0
        and 2 * times * row.advance <= source.widest_vector
    ):
        times *= 2
    results, advance = times * results, times * row.advance
    store_width, load_width = min(store_width, results & -results), min(load_width, advance & -advance)
    if results > 2 * store_width:  # each store would write a small part of many sectors
        return None
    return _Block((row.repeated(times), *outer), load_width, store_width)


def _launch_stencil(p: Planner, problem: _Problem, taps: Taps, block: _Block, constants: dict[str, Any]) -> None:
    output, source, width = problem.output, problem.source, problem.channel_width
    blocks = [cdiv(size, results) for size, results in zip(output.sizes, constants["BLOCK"])]
    moved = prod(constants["BLOCK"]) * output.itemsize + prod(constants["ADVANCE"]) * source.itemsize
    strides = [output.hinted(width, block.store_width), source.hinted(width, block.load_width)]
    constants |= {"STORE_WIDTH": block.store_width, "CLAMP": taps.clamps}
    _launch(p, stencil, problem, blocks, moved, strides, (tuple(taps.axes), output.sizes, source.sizes), constants)


def _launch(
    p: Planner,
    kernel: Any,
    problem: _Problem,
    sizes: Sequence[int],  # in rows, along each axis
    moved: int,  # the bytes that a row reads and writes for each channel
    strides: Sequence[Strides],
    args: tuple[Any, ...],
    constants: dict[str, Any],
) -> None:
    target, tiles, columns = p.target, p.target.pointwise, problem.channel_width
    vectors = problem.channels // columns
    rows_per_item = vectors * prod(sizes)
    lanes = _choose_lanes(p, problem.batch, rows_per_item, moved * columns)
    threads = tiles.warps * target.warp_size
    if target.interpreted:  # its time goes by the number of programs
        threads *= tiles.vectors_per_thread
    tile_rows, warps = tiles.fit(threads, lanes * columns * constants.get("STORE_WIDTH", 1))
    count = rows_per_item * cdiv(problem.batch, lanes)
    tile_count = cdiv(count, tile_rows)
    programs = minimum(tile_count, target.max_grid[0])
    order = tl.constexpr(problem.channels_last)
    rows = Rows(count, tile_count, tuple(map(divisor, sizes)), divisor(vectors), problem.batch, order)
    tensors = problem.output.tensors, problem.source.tensors
    constants |= {"LANES": lanes, "ROWS": tile_rows, "COLUMNS": columns, "LOOP": programs < tile_count}
    p.launch(kernel, (programs,), *tensors, *strides, rows, *args, num_warps=warps, **constants)


def _choose_lanes(p: Planner, batch: int, rows_per_item: int, moved: int) -> int:
    lanes = 1
    while lanes < _MOST_LANES and 2 * lanes * moved <= _BYTES_PER_THREAD and lanes < batch:
        lanes *= 2
    return lanes if batch * rows_per_item >= lanes * p.target.cores * _BUSY_THREADS else 1
