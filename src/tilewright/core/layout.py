"""Shapes and strides as plain integers, with the output layouts that PyTorch would choose."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise
from operator import lt

import torch

from tilewright.core.spec import Shape, Spec

_CHANNELS_LAST_RANKS = {torch.channels_last: 4, torch.channels_last_3d: 5}


def cdiv(count: int, step: int) -> int:
    """Rounds up. `triton.cdiv` takes several times as long, and planners run for every new shape."""
    return -(-count // step)


def contiguous_strides(shape: Shape) -> Shape:
    strides: Shape = (1,) if shape else ()
    for size in shape[:0:-1]:
        strides = (strides[0] * (size or 1),) + strides
    return strides


def strides_in_order(shape: Shape, order: Sequence[int]) -> Shape:
    """Dense strides, given the dimensions from the fastest to the slowest."""
    strides = [0] * len(shape)
    step = 1
    for dim in order:
        strides[dim] = step
        step *= shape[dim]
    return tuple(strides)


def is_contiguous(spec: Spec) -> bool:
    return has_strides(spec, contiguous_strides(spec.shape))


def is_dense(spec: Spec) -> bool:
    """Whether the elements fill one run of memory, in any order of dimensions."""
    step = 1
    for stride, size in sorted(zip(spec.strides, spec.shape)):
        if size != 1:
            if stride != step:
                return 0 in spec.shape
            step *= size
    return True


def may_overlap_itself(spec: Spec) -> bool:
    reach = 0
    for stride, size in sorted(zip(spec.strides, spec.shape)):
        if size > 1:
            if stride <= reach:
                return 0 not in spec.shape
            reach += stride * (size - 1)
    return False


def broadcast_shape(specs: Sequence[Spec]) -> Shape | None:
    """None if the shapes do not broadcast."""
    shape = specs[0].shape
    for spec in specs:
        other = spec.shape
        if len(other) > len(shape):
            shape, other = other, shape
        if other == shape or other == shape[len(shape) - len(other) :]:
            continue
        merged = list(shape)
        for dim, size in enumerate(other, len(shape) - len(other)):
            if merged[dim] == 1:
                merged[dim] = size
            elif size != 1 and size != merged[dim]:
                return None
        shape = tuple(merged)
    return shape


def broadcasts_to(shape: Sequence[int], whole: Sequence[int]) -> bool:
    return len(shape) <= len(whole) and all([a == 1 or a == b for a, b in zip(shape[::-1], whole[::-1])])


def broadcast_strides(spec: Spec, shape: Shape) -> Shape:
    if spec.shape == shape:
        return spec.strides
    missing = len(shape) - len(spec.shape)
    if spec.shape == shape[missing:]:
        return (0,) * missing + spec.strides
    strides = [0] * missing
    for size, stride in zip(spec.shape, spec.strides):
        strides.append(stride if size == shape[len(strides)] else 0)
    return tuple(strides)


def result_strides(shape: Shape, specs: Sequence[Spec], *, beside_numbers: bool = False) -> Shape:
    """The strides of a new elementwise result, as PyTorch's TensorIterator gives them."""
    contiguous = contiguous_strides(shape)
    for spec in specs:
        if spec.strides != contiguous[len(shape) - len(spec.shape) :]:
            break
    else:
        return contiguous
    if not beside_numbers and all([spec.shape == shape for spec in specs]):
        if all([has_strides(spec, contiguous) for spec in specs]) or 0 in shape:
            return contiguous
        if len(shape) == 4:
            channels_last = dense_strides(shape, channels_last=True)
            if all([has_strides(spec, channels_last) for spec in specs]):
                return channels_last
        if all([spec.strides == specs[0].strides for spec in specs]) and is_dense(specs[0]):
            return specs[0].strides
    order = _fastest_first(shape, specs)
    return contiguous if order == sorted(order, reverse=True) else strides_in_order(shape, order)


def like_strides(spec: Spec, memory_format: torch.memory_format | None = None) -> Shape | None:
    """The strides that `torch.empty_like` gives, or None if the format does not suit the rank."""
    if memory_format is torch.contiguous_format:
        return contiguous_strides(spec.shape)
    if memory_format in _CHANNELS_LAST_RANKS:
        suits = len(spec.shape) == _CHANNELS_LAST_RANKS[memory_format]
        return dense_strides(spec.shape, channels_last=True) if suits else None
    if is_dense(spec):
        return spec.strides
    return strides_in_order(spec.shape, _fastest_first(spec.shape, [spec]))


def suggests_channels_last(x: Spec) -> bool:
    """Whether ATen's `suggest_memory_format` would answer channels-last for `x`."""
    if len(x.shape) not in (4, 5) or x.strides[1] == 0 or 0 in x.shape:
        return False
    span = 0
    for dim in _channels_last_order(x.shape):
        # An [N, 1, 1, 1] tensor fits either layout, and PyTorch calls it contiguous.
        if x.strides[dim] < span or (dim == 0 and span == x.strides[1]):
            return False
        span = x.strides[dim] * x.shape[dim]
    return True


def dense_strides(shape: Shape, channels_last: bool) -> Shape:
    return strides_in_order(shape, _channels_last_order(shape)) if channels_last else contiguous_strides(shape)


def _channels_last_order(shape: Shape) -> Shape:
    """The dimensions from the fastest to the slowest."""
    return 1, *range(len(shape) - 1, 1, -1), 0


def merge_dimensions(shape: Shape, strides: Sequence[Shape]) -> tuple[list[int], list[Shape]]:
    """The fewest dimensions that visit the same elements, fastest first by the first operand's strides.

    Takes each operand's strides and returns each dimension's. At least one dimension comes back.
    """
    sizes: list[int] = []
    steps: list[Shape] = []
    for step, size in sorted(zip(zip(*strides), shape)):
        if size == 1:
            continue
        if sizes:
            for inner, outer in zip(steps[-1], step):
                if inner * sizes[-1] != outer:
                    break
            else:
                sizes[-1] *= size
                continue
        sizes.append(size)
        steps.append(step)
    return (sizes, steps) if sizes else ([1], [(1,) * len(strides)])


def single_stride(shape: Sequence[int], strides: Sequence[int]) -> int | None:
    """The one stride that visits these dimensions in order, if there is one."""
    moving = [(size, stride) for size, stride in zip(shape, strides) if size > 1]
    if any([outer != size * inner for (_, outer), (size, inner) in pairwise(moving)]):
        return None
    return moving[-1][1] if moving else 0


def has_strides(spec: Spec, strides: Shape) -> bool:
    """Apart from dimensions of size 1, whose strides are arbitrary."""
    return all([a == b or size == 1 for a, b, size in zip(spec.strides, strides, spec.shape)])


def _fastest_first(shape: Shape, specs: Sequence[Spec]) -> list[int]:
    first = broadcast_strides(specs[0], shape)
    rising = sorted(first)
    if all(map(lt, [0, *rising], rising)):  # no zero and no tie, so the other operands have no say
        return list(map(first.index, rising))
    strides = [broadcast_strides(spec, shape) for spec in specs]
    # Broadcast dimensions make the comparison partial, so only PyTorch's own insertion order gives its result.
    order = list(range(len(shape) - 1, -1, -1))
    for start in range(1, len(order)):
        moving = start
        for position in range(start - 1, -1, -1):
            slower = _is_slower(order[position], order[moving], shape, strides)
            if slower:
                order[position], order[moving] = order[moving], order[position]
                moving = position
            elif slower is not None:
                break
    return order


def _is_slower(dim: int, other: int, shape: Shape, strides: Sequence[Shape]) -> bool | None:
    """The first operand that can tell decides."""
    for operand in strides:
        if operand[dim] and operand[other]:
            if operand[dim] != operand[other]:
                return operand[dim] > operand[other]
            if shape[dim] > shape[other]:
                return True
    return None
