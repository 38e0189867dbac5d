"""Max and average pooling, fixed and adaptive, in two and three dimensions. PyTorch's 1-D forms call the 2-D ones."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from math import prod
from typing import Any, NamedTuple

import torch

from tilewright.core import Decline, Planner, Spec, op
from tilewright.core.dtypes import FLOATS, HALVES
from tilewright.core.layout import is_contiguous, suggests_channels_last
from tilewright.core.spec import Shape
from tilewright.kernels.hints import INT32_REACH, ZERO
from tilewright.kernels.views import view
from tilewright.kernels.windows import pools, tiling
from tilewright.kernels.windows.operands import dense_result, image_sizes, may_yield_to_atomics, require_like, resized
from tilewright.kernels.windows.pools import Window
from tilewright.kernels.windows.tiling import Taps

aten = torch.ops.aten

_LONGEST = 2**19  # of a window's extent or stride, so that no position overflows
# The most windows over one input for which the backward of a maximum beats PyTorch's. Its 3-D kernel scatters.
_MOST_OVERLAP_2D, _MOST_OVERLAP_3D = 64, 8


def _windows(rank: int, size: Shape, stride: Shape, padding: Shape, dilation: Shape = (1,)) -> list[Window]:
    """Fastest first."""
    arguments = (size, stride or size, padding, dilation)
    if any([len(values) not in (1, rank) for values in arguments]):
        raise Decline("an argument has the wrong number of items")
    windows = list(map(Window, *[values[::-1] * (rank // len(values)) for values in arguments]))
    for w in windows:
        if min(w.size, w.stride, w.dilation) < 1 or not 0 <= w.padding <= w.size // 2:
            raise Decline("the window's size, stride, padding or dilation is out of range")
        if max(w.extent, w.stride, w.dilation) > _LONGEST:
            raise Decline("the window or its stride is too long")
    return windows


def _pooled_sizes(inputs: Shape, windows: Sequence[Window], ceil_mode: bool) -> Shape:
    sizes = []
    for size, w in zip(inputs, windows):
        if w.padding and size < w.dilation:
            raise Decline("a window could hold nothing but padding")
        steps = (size + 2 * w.padding - w.extent + (w.stride - 1) * ceil_mode) // w.stride
        starts_outside = ceil_mode and steps * w.stride >= size + w.padding
        sizes.append(steps if starts_outside else steps + 1)
    return tuple(sizes)


def _adaptive_sizes(rank: int, output_size: Shape) -> Shape:
    if len(output_size) != rank:
        raise Decline("an argument has the wrong number of items")
    return output_size[::-1]


def _pools_channels_last(x: Spec, rank: int) -> bool:
    """The 3-D forms other than `max_pool3d` always give contiguous results."""
    return rank == 2 and suggests_channels_last(x)


def _max_pools_channels_last(x: Spec, rank: int) -> bool:
    if len(x.shape) == rank + 2:
        return suggests_channels_last(x)
    if rank == 2 or is_contiguous(x):
        return False
    if is_contiguous(view(x, (*x.shape[1:], x.shape[0]), (*x.strides[1:], x.strides[0]))):
        return True
    if suggests_channels_last(x):
        raise Decline("a volume without a batch looks like a channels-last batch of images")
    return False


def _max_results(p: Planner, x: Spec, sizes: Shape, channels_last: bool, outs: Sequence[Spec]) -> tuple[Spec, ...]:
    _require_int32_plane(x, len(sizes))
    pairs = zip(outs or (None, None), (x.dtype, torch.int64))
    return tuple([dense_result(p, out, resized(x, sizes), dtype, len(sizes), channels_last) for out, dtype in pairs])


def _gradient_of(p: Planner, x: Spec, sizes: Shape, sources: list[Spec], channels_last: bool, out: Spec | None) -> Spec:
    """`sources` are the output's gradient and, for a maximum, its indices."""
    for source, dtype in zip(sources, (x.dtype, torch.int64)):
        require_like(source, resized(x, sizes), dtype)
    _require_int32_plane(x, len(sizes))
    return dense_result(p, out, x.shape, x.dtype, len(sizes), channels_last)


def _require_int32_plane(x: Spec, rank: int) -> None:
    if prod(x.shape[-rank:]) > INT32_REACH:
        raise Decline("an index into one plane needs 64 bits")


def _parse_max(
    rank: int, x: Spec, size: Shape, stride: Shape, padding: Shape, dilation: Shape, ceil_mode: bool, *tensors: Spec
) -> tuple[Shape, Shape, list[Window], tuple[Spec, ...]]:
    """Returns the input's and the output's sizes, the windows, and the tensors that follow the options."""
    inputs, windows = image_sizes(x, rank, FLOATS), _windows(rank, size, stride, padding, dilation)
    return inputs, _pooled_sizes(inputs, windows, ceil_mode), windows, tensors


def max_pool(rank: int, p: Planner, x: Spec, *args: Any) -> tuple[Spec, ...]:
    inputs, outputs, windows, outs = _parse_max(rank, x, *args)
    channels_last = _max_pools_channels_last(x, rank)
    results = _max_results(p, x, outputs, channels_last, outs)
    combiner = pools.MAX_OR_INDEX_ZERO if rank == 2 and channels_last and p.target.device_type == "cuda" else pools.MAX
    taps = pools.fixed_taps(inputs, outputs, windows, backward=False)
    tiling.launch(p, combiner, taps, results, [x], stock_gathers=True)
    return results


def max_pool_backward(rank: int, p: Planner, grad: Spec, x: Spec, *args: Any) -> Spec:
    inputs, outputs, windows, (indices, *outs) = _parse_max(rank, x, *args)
    channels_last = _max_pools_channels_last(x, rank)
    result = _gradient_of(p, x, outputs, [grad, indices], channels_last, outs[0] if outs else None)
    if len(x.shape) == rank + 1 and (channels_last or _max_pools_channels_last(grad, rank)):
        raise Decline("PyTorch's kernels differ on the gradient of a channels-last volume without a batch")
    taps = pools.fixed_taps(inputs, outputs, windows, backward=True)
    if rank == 3:
        is_slower = may_yield_to_atomics(p) and taps.most > _MOST_OVERLAP_3D
    else:
        is_slower = p.policy.mode == "fast" and not channels_last and taps.most > _MOST_OVERLAP_2D
    if is_slower:
        raise Decline("PyTorch is faster where so many windows overlap")
    tiling.launch(p, pools.MAX_BACKWARD, taps, [result], [grad, indices], stock_gathers=rank == 2)
    return result


class _AverageOptions(NamedTuple):
    """The arguments that follow the tensors, in both directions."""

    size: Shape
    stride: Shape
    padding: Shape
    ceil_mode: bool
    counts_padding: bool
    divisor: int | None
    out: Spec | None = None


def _average(p: Planner, x: Spec, rank: int, options: _AverageOptions, backward: bool) -> tuple[Shape, Taps]:
    """Returns the output's sizes and the taps."""
    dtypes = FLOATS - HALVES if rank == 3 and p.target.device_type == "cpu" else FLOATS  # as PyTorch's kernels have
    inputs, windows = image_sizes(x, rank, dtypes), _windows(rank, options.size, options.stride, options.padding)
    ceil_mode, counts_padding, divisor = options.ceil_mode, options.counts_padding, options.divisor
    outputs = _pooled_sizes(inputs, windows, ceil_mode)
    if rank == 3 and any([size < w.size for size, w in zip(inputs, windows)]):
        raise Decline("the volume is smaller than the window")
    if divisor is None:
        counts = [ZERO if ceil_mode or (w.padding and not counts_padding) else w.size for w in windows]
    elif 0 < abs(divisor) < 2**31:
        counts = [divisor, 1, 1]
    else:
        raise Decline("the divisor is zero, or too large")
    return outputs, pools.fixed_taps(inputs, outputs, windows, backward, counts, counts_padding)


def avg_pool(rank: int, p: Planner, x: Spec, *args: Any) -> Spec:
    options = _AverageOptions(*args)
    outputs, taps = _average(p, x, rank, options, backward=False)
    result = dense_result(p, options.out, resized(x, outputs), x.dtype, rank, _pools_channels_last(x, rank))
    tiling.launch(p, pools.FIXED_MEAN, taps, [result], [x], stock_gathers=True)
    return result


def avg_pool_backward(rank: int, p: Planner, grad: Spec, x: Spec, *args: Any) -> Spec:
    options = _AverageOptions(*args)
    outputs, taps = _average(p, x, rank, options, backward=True)
    result = _gradient_of(p, x, outputs, [grad], _pools_channels_last(x, rank), options.out)
    tiling.launch(p, pools.FIXED_MEAN_BACKWARD, taps, [result], [grad], stock_gathers=rank == 2)
    return result


def adaptive_max_pool(rank: int, p: Planner, x: Spec, output_size: Shape, *outs: Spec) -> tuple[Spec, ...]:
    inputs, outputs = image_sizes(x, rank, FLOATS), _adaptive_sizes(rank, output_size)
    results = _max_results(p, x, outputs, _pools_channels_last(x, rank), outs)
    tiling.launch(p, pools.MAX, pools.adaptive_taps(inputs, outputs, backward=False), results, [x])
    return results


def adaptive_max_pool_backward(
    rank: int, p: Planner, grad: Spec, x: Spec, indices: Spec, out: Spec | None = None
) -> Spec:
    inputs, outputs = image_sizes(x, rank, FLOATS), image_sizes(grad, rank, FLOATS)
    channels_last = _pools_channels_last(x, rank)
    result = _gradient_of(p, x, outputs, [grad, indices], channels_last, out)
    if not channels_last and may_yield_to_atomics(p):
        raise Decline("PyTorch is as fast, by scattering into zeros")
    tiling.launch(p, pools.MAX_BACKWARD, pools.adaptive_taps(inputs, outputs, backward=True), [result], [grad, indices])
    return result


def adaptive_avg_pool(rank: int, p: Planner, x: Spec, output_size: Shape, out: Spec | None = None) -> Spec:
    inputs, outputs = image_sizes(x, rank, FLOATS), _adaptive_sizes(rank, output_size)
    result = dense_result(p, out, resized(x, outputs), x.dtype, rank, _pools_channels_last(x, rank))
    tiling.launch(p, pools.ADAPTIVE_MEAN, pools.adaptive_taps(inputs, outputs, backward=False), [result], [x])
    return result


def adaptive_avg_pool_backward(rank: int, p: Planner, grad: Spec, x: Spec) -> Spec:
    inputs, outputs = image_sizes(x, rank, FLOATS), image_sizes(grad, rank, FLOATS)
    result = _gradient_of(p, x, outputs, [grad], _pools_channels_last(x, rank), None)
    tiling.launch(
        p, pools.ADAPTIVE_MEAN_BACKWARD, pools.adaptive_taps(inputs, outputs, backward=True), [result], [grad]
    )
    return result


def _declare(rank: int) -> None:
    def forms(name: str) -> tuple[Any, Any]:
        packet = getattr(aten, name)
        return packet.default, packet.grad_input if name.endswith("backward") else packet.out

    pool = f"pool{rank}d"
    op(*forms(f"max_{pool}_with_indices"))(partial(max_pool, rank))
    op(*forms(f"max_{pool}_with_indices_backward"), accumulates=True)(partial(max_pool_backward, rank))
    op(*forms(f"avg_{pool}"), accumulates=True)(partial(avg_pool, rank))
    op(*forms(f"avg_{pool}_backward"), accumulates=True)(partial(avg_pool_backward, rank))
    op(*forms(f"adaptive_max_{pool}"))(partial(adaptive_max_pool, rank))
    op(*forms(f"adaptive_max_{pool}_backward"), accumulates=True)(partial(adaptive_max_pool_backward, rank))
    forward = getattr(aten, f"_adaptive_avg_{pool}").default, getattr(aten, f"adaptive_avg_{pool}").out
    op(*forward, accumulates=True)(partial(adaptive_avg_pool, rank))
    backward = getattr(aten, f"_adaptive_avg_{pool}_backward").default
    op(backward, accumulates=True)(partial(adaptive_avg_pool_backward, rank))


_declare(2)
_declare(3)
