"""Numbers a tensor's elements as each of PyTorch's random kernels does, and launches ours over them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from tilewright.core import Decline, Multiple, Planner, Spec, are_multiples, cdiv
from tilewright.core.layout import broadcast_strides, contiguous_strides, is_dense, merge_dimensions
from tilewright.core.spec import ALIGNMENT, Shape
from tilewright.kernels.hints import ONE, index_dtype, reach
from tilewright.kernels.lang.grid import launch_tiles
from tilewright.kernels.lang.philox import BLOCK, WORDS, grid_threads
from tilewright.kernels.random import sources
from tilewright.kernels.random.kernel import Elements, Stream, draw
from tilewright.targets import Target

_BLOCKS_PER_SM = 8  # of the grid that we follow where PyTorch's is not known
_WARPS = 4
_INTERPRETED_THREADS = 2048
_WORDS_FOR_QUADS = 12  # PyTorch reserves so many, and uses four


class Distribution(NamedTuple):
    source: Any  # a function of sources.py
    formula: Any  # (number, the inputs' values, params, DTYPE, CUDA) -> the outputs' values
    params: tuple[Any, ...] = ()


def matches_pytorch(target: Target) -> bool:
    return bool(target.random_blocks) and target.backend == "cuda"


def fill(p: Planner, distribution: Distribution, out: Spec, inputs: Sequence[Spec] = ()) -> None:
    """Draws as `uniform_` and its like do, in the order of `out`'s memory."""
    if out.numel >= 2**31 or reach(out) * out.dtype.itemsize >= 2**31 - 1:
        raise Decline("PyTorch draws a tensor of over 2 GiB in pieces")
    per_step = WORDS // 2 if distribution.source in sources.WIDE else WORDS
    threads = _grid_threads(p, out)
    words = cdiv(out.numel, threads * per_step) * WORDS
    _launch(p, distribution, [out], inputs, out.strides, threads, 1, per_step, words)


def dropout(p: Planner, distribution: Distribution, outputs: Sequence[Spec], x: Spec) -> None:
    """Draws as `native_dropout` does: whole vectors in memory order, or else single elements in row-major order."""
    run = ALIGNMENT // x.dtype.itemsize if is_dense(x) else 1
    while x.numel % run:
        run //= 2
    if run > 1 and not x.aligned and matches_pytorch(p.target):
        raise Decline("PyTorch's numbers depend on a misaligned input's address")
    threads = _grid_threads(p, x)
    order, per_step = (x.strides, run) if run > 1 else (contiguous_strides(x.shape), WORDS)
    # A grid of runs of two needs twice these words, so in PyTorch too the next call repeats some of them.
    words = cdiv(x.numel, threads * WORDS) * WORDS
    _launch(p, distribution, outputs, [x], order, threads, run, per_step, words)


def fill_by_quads(p: Planner, distribution: Distribution, out: Spec, x: Spec) -> None:
    """Draws as `bernoulli_` does with a tensor of probabilities: every four elements have a thread."""
    _require_stream(p, out)
    if out.numel >= 2**31:
        raise Decline("the tensor has over 2**31 elements")
    _launch(p, distribution, [out], [x], out.strides, cdiv(out.numel, WORDS), WORDS, WORDS, _WORDS_FOR_QUADS)


def _require_stream(p: Planner, x: Spec) -> None:
    if p.policy.mode == "fast" and not matches_pytorch(p.target):
        raise Decline("only on NVIDIA's GPUs do we draw PyTorch's own numbers")
    if not x.numel:
        raise Decline("there is nothing to draw")


def _grid_threads(p: Planner, x: Spec) -> int:
    _require_stream(p, x)
    return grid_threads(x.numel, p.target.random_blocks or p.target.cores * _BLOCKS_PER_SM)


def _launch(
    p: Planner,
    distribution: Distribution,
    outputs: Sequence[Spec],
    inputs: Sequence[Spec],
    order: Shape,
    threads: int,
    run: int,
    per_step: int,  # a thread's elements
    words: int,
) -> None:
    tensors, shape, total = [*outputs, *inputs], outputs[0].shape, outputs[0].numel
    sizes, steps = merge_dimensions(shape, [order, *[broadcast_strides(x, shape) for x in tensors]])
    strides: list[Any] = list(zip(*steps))[1:]
    width = run if run > 1 else p.target.vector_bytes // max([x.dtype.itemsize for x in tensors])
    is_flat = len(sizes) == 1 and all([own == (1,) for own in strides])
    # A tensor that PyTorch draws in one step is too small to fill the GPU with vectors.
    is_small = run == 1 and total <= threads
    in_vectors = is_flat and not is_small and all([x.aligned for x in tensors]) and are_multiples(width, total)
    hinted_threads = Multiple(threads, BLOCK) if run == 1 else threads
    elements = Elements(Multiple(total, width) if in_vectors else total, tuple(sizes), tuple(strides))
    if is_flat:
        elements = elements._replace(sizes=(ONE,), strides=((ONE,),) * len(tensors))
    tile = _WARPS * p.target.warp_size * (max(width, 2) if in_vectors and run == 1 else 2)
    if p.target.interpreted:
        tile = _INTERPRETED_THREADS
    launch_tiles(
        p,
        draw,
        cdiv(threads, tile) * cdiv(total, threads * per_step),
        tuple(outputs),
        tuple(inputs),
        elements,
        Stream._make((*p.draw(words), hinted_threads)),
        distribution.params,
        SOURCE=distribution.source,
        FORMULA=distribution.formula,
        RUN=run,
        THREADS=tile,
        CUDA=matches_pytorch(p.target),
        INDEX=index_dtype(total + (threads + tile) * per_step, tensors),
        num_warps=_WARPS,
    )
