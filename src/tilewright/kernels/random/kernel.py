"""The random kernel. A tile is one step of some threads of PyTorch's grid-stride loop, so no drawn word is wasted.

In a step, a thread of PyTorch's takes a run of neighbouring elements, or with a RUN of 1 it takes one element for
each of its numbers, a whole grid apart. `strides` has one tuple for each output and then for each input.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import triton
import triton.language as tl

from tilewright.kernels.hints import named_after
from tilewright.kernels.lang.casts import cast, widen
from tilewright.kernels.lang.dependent_launch import wait_for_predecessor
from tilewright.kernels.lang.grid import nth_tile, program_tiles
from tilewright.kernels.lang.indexing import offset_of, unravel
from tilewright.kernels.lang.philox import philox


class Stream(NamedTuple):
    """The first three fields are what `Planner.draw` returns."""

    seed: Any
    offset: Any
    offset_in_graph: Any
    threads: Any  # in PyTorch's grid


class Elements(NamedTuple):
    """Merged dimensions, fastest first in the order in which PyTorch numbers the elements."""

    total: Any
    sizes: tuple[Any, ...]
    strides: tuple[Any, ...]


@triton.jit(debug=True, repr=named_after("FORMULA"))
def draw(
    outputs: tl.tuple,
    inputs: tl.tuple,
    elements: Elements,
    stream: Stream,
    params: tl.tuple,
    tiles: tl.tensor,
    SOURCE: tl.constexpr,
    FORMULA: tl.constexpr,
    RUN: tl.constexpr,
    THREADS: tl.constexpr,
    CUDA: tl.constexpr,
    INDEX: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    wait_for_predecessor(PDL)
    DTYPE: tl.constexpr = outputs[0].dtype.element_ty
    seed, counter = _start(stream)
    blocks = tl.cdiv(stream.threads, THREADS)
    for n in range(program_tiles(tiles)):
        tile = nth_tile(n)
        step, thread = tl.cast(tile // blocks, INDEX), tile % blocks * THREADS + tl.arange(0, THREADS)
        if RUN == 1:
            numbers = SOURCE(philox(seed, thread.to(tl.uint64), counter + step), CUDA)
            indices = ()  # type: tl.tuple
            for lane in tl.static_range(len(numbers)):
                indices = indices + ((step * len(numbers) + lane) * stream.threads + thread,)
            masks = [(thread < stream.threads) & (index < elements.total) for index in indices]  # type: tl.tuple
        else:
            numbers = (_run(seed, thread.to(tl.uint64), counter, step, RUN, SOURCE, CUDA),)
            indices = ((step * stream.threads + thread)[:, None] * RUN + tl.arange(0, RUN)[None, :],)
            masks = ((thread < stream.threads)[:, None] & (indices[0] < elements.total),)

        loaded = ()  # type: tl.tuple
        for lane in tl.static_range(len(indices)):  # before any store, so that the loads overlap
            loaded = loaded + (_load(inputs, len(outputs), elements, indices[lane], masks[lane]),)
        for lane in tl.static_range(len(indices)):
            results = FORMULA(numbers[lane], loaded[lane], params, DTYPE, CUDA)
            coordinates = unravel(indices[lane], elements.sizes)
            for i in tl.static_range(len(outputs)):
                out = outputs[i] + offset_of(coordinates, elements.strides[i])
                tl.store(out, cast(results[i], out.dtype.element_ty), masks[lane])


@triton.jit
def _start(stream: Stream) -> tl.tuple:
    """The key, and the first counter of each subsequence."""
    in_graph = stream.offset_in_graph >= 0
    offset = _value(stream.offset, in_graph) + tl.maximum(stream.offset_in_graph, 0)
    return _value(stream.seed, in_graph).to(tl.uint64), offset.to(tl.uint64) >> 2


@triton.jit
def _value(word: tl.tensor, is_address: tl.tensor) -> tl.tensor:
    """Under an `if`, Triton 3.6 gives the load's result and its address one register, and clears it before the load."""
    return tl.where(is_address, tl.load(word.to(tl.pointer_type(tl.int64)), is_address), word)


@triton.jit
def _run(
    seed: tl.tensor,
    thread: tl.tensor,
    counter: tl.tensor,
    step: tl.tensor,
    RUN: tl.constexpr,
    SOURCE: tl.constexpr,
    CUDA: tl.constexpr,
) -> tl.tensor:
    """[threads, RUN]. A run of two leaves half of its counter's words unused."""
    counter += step * ((RUN + 3) // 4)
    a, b, c, d = SOURCE(philox(seed, thread, counter), CUDA)
    if RUN == 8:
        e, f, g, h = SOURCE(philox(seed, thread, counter + 1), CUDA)
        a, b, c, d = tl.join(a, e), tl.join(b, f), tl.join(c, g), tl.join(d, h)
    run = tl.join(a, b) if RUN == 2 else tl.join(tl.join(a, c), tl.join(b, d))
    return run.reshape(thread.numel, RUN)


@triton.jit
def _load(inputs: tl.tuple, FIRST: tl.constexpr, elements: Elements, index: tl.tensor, mask: tl.tensor) -> tl.tuple:
    coordinates, values = unravel(index, elements.sizes), ()  # type: tl.tuple, tl.tuple
    for i in tl.static_range(len(inputs)):
        values = values + (widen(tl.load(inputs[i] + offset_of(coordinates, elements.strides[FIRST + i]), mask, 0)),)
    return values
