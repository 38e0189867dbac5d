"""The same call at other sizes, to find the binaries that those will need."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from tilewright.aot.dry_run import op_named
from tilewright.compat import schema_of
from tilewright.core import Spec, cdiv
from tilewright.core.sizes import Trace
from tilewright.core.spec import ALIGNMENT, SMALL_STORAGE_BYTES, specs_in
from tilewright.kernels.hints import reach
from tilewright.runtime.formats.workload import Call

_EVERY_SIZE_UP_TO = 32
_FINEST_UP_TO = 2**15
_ROUND = 64  # a model's widths are multiples of this, and its counts of heads are smaller
_MAX_ELEMENTS = 2**34  # in one tensor, which no GPU could hold


class Axis(NamedTuple):
    """A size that changes from call to call, such as the batch size."""

    traced: int  # its value in the call at hand
    values: Sequence[int]
    # If given, `traced` was chosen to divide nothing by chance. A size then changes if it is a multiple of `traced`
    # plus one of these, as a count of tokens or a cache's next length is. Otherwise only an equal size changes.
    offsets: tuple[int, ...] = ()


def ladder(low: int, high: int) -> list[int]:
    """Sizes on both sides of each power of two, and in each class of alignment between them."""
    sizes = {*range(_EVERY_SIZE_UP_TO), low, high}
    for power in [2**bits for bits in range(_EVERY_SIZE_UP_TO.bit_length() - 1, high.bit_length() + 1)]:
        sizes |= {power - 1, power, power + 1, power + 4, power + 16, power * 5 // 4 + 1, power * 3 // 2}
        sizes |= {power * 3 // 2 + 1, power * 7 // 4}
    return sorted([size for size in sizes if low <= size <= high])


def fine_ladder(low: int, high: int) -> list[int]:
    """A product's best tile can change every 16 rows. Where two sizes change, their products fill the gaps instead."""
    steps = {*range(0, 1024, 16), *range(1024, _FINEST_UP_TO, 64)}
    return sorted({*ladder(low, high), *[size for size in steps if low <= size <= high]})


def changing_sizes(call: Call) -> set[int]:
    """Guesses the batch size and the lengths: the first tensor's outer sizes, and any size that is not round."""
    tensors = [x for x in specs_in(call.args) if x.shape]
    if not tensors:
        return set()
    outermost = max(zip(tensors[0].strides, tensors[0].shape))[1]
    sizes = {size for x in tensors for size in x.shape if size > _ROUND and size % _ROUND}
    sizes |= {outermost, *tensors[0].shape[1:][-2:-1]}
    return sizes - {0, 1}  # a size of 1 cannot be told from a broadcast dimension


def paths(call: Call, axes: Sequence[Axis], decide: Callable[[Call], object]) -> Iterator[Call]:
    """Of the call at every combination of the axes' values, one for each path that `decide` can take.

    `decide` runs on traced sizes, and the combinations that pass the same guards are then dropped together.
    """
    used = [axis for axis in axes if resized(call, [axis], [2 * axis.traced]) != resized(call, [], [])]
    if not used:
        yield call
        return
    left = np.stack(np.meshgrid(*[axis.values for axis in used], indexing="ij")).reshape(len(used), -1)
    while left.size:
        values, trace = left[:, 0].tolist(), Trace()
        traced = resized(call, used, list(map(trace.input, values)))
        fits = all([x.numel <= _MAX_ELEMENTS for x in specs_in(traced.args)])
        try:
            if fits:
                decide(traced)
            left = left[:, 1:][:, ~trace.passes(left[:, 1:])]
        except Exception:  # it cannot be traced here, so these values stand for no others
            left = left[:, 1:]
        if fits:
            yield resized(call, used, values)


def resized(call: Call, axes: Sequence[Axis], values: Sequence[Any]) -> Call:
    def new_size(size: int) -> int:
        factor = 1
        for axis, value in zip(axes, values):
            if size == axis.traced:
                return factor * value
            for offset in axis.offsets:
                while size > 0 and size % (axis.traced + offset) == 0:
                    size, factor = size // (axis.traced + offset), factor * (value + offset)
        return factor * size

    op = op_named(call.op)
    assert op is not None
    sized = [parameter.name in op.size_arguments for parameter in schema_of(op.overload).arguments]
    return Call(call.op, tuple([_resized(*pair, new_size) for pair in zip(call.args, sized)]), call.policy)


def _resized(value: Any, sized: bool, new_size: Callable[[int], int]) -> Any:
    if type(value) is Spec:
        return _resized_tensor(value, new_size)
    if type(value) is tuple:
        return tuple([_resized(item, sized, new_size) for item in value])
    return new_size(value) if sized and type(value) is int else value


def _resized_tensor(x: Spec, new_size: Callable[[int], int]) -> Spec:
    """Keeps the order of the dimensions in memory, and any slicing, padding or broadcasting."""
    shape, strides = tuple(map(new_size, x.shape)), list(x.strides)
    extent = new_extent = 1  # of the dimensions so far
    for stride, size, dim in sorted(zip(x.strides, x.shape, range(len(shape)))):
        if stride < extent or not extent:
            continue
        if stride % extent == 0:
            strides[dim] = new_extent * new_size(stride // extent)
        else:
            padding = min(stride & -stride, ALIGNMENT)
            strides[dim] = cdiv(new_extent, padding) * padding
        if size > 1:
            extent, new_extent = stride * size, strides[dim] * shape[dim]
    x = x._replace(shape=shape, strides=tuple(strides))
    return x._replace(small_storage=(reach(x) + 1) * x.dtype.itemsize <= SMALL_STORAGE_BYTES)
