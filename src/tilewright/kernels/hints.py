"""Launch helpers that all kernels share: vectorisation hints, index widths, register limits and kernel names."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import torch
import triton.language as tl

from tilewright.core import Multiple, Spec, are_multiples, cdiv
from tilewright.core.spec import ALIGNMENT, Shape
from tilewright.targets import Target

ZERO, ONE = tl.constexpr(0), tl.constexpr(1)
# The eviction policy for data that is read for the last time, so that it does not push other data out of the cache.
# ptxas rejects it on a load that also has a cache modifier.
EVICT_FIRST = tl.constexpr("evict_first")
INT32_REACH = 2**31 - 2**20  # the largest int32 index, less a margin for the masked lanes of the last tile


def named_after(parameter: str, prefix: str = "tilewright") -> Callable[[Any], str]:
    """A `repr` for `triton.jit`, so that profiles name a template's kernel after the function in `parameter`."""
    return lambda specialisation: f"{prefix}_{specialisation.constants[parameter].__name__.strip('_')}"


def reach(tensor: Spec) -> int:
    """The largest offset of any element from the first, in elements."""
    return sum((size - 1) * abs(stride) for size, stride in zip(tensor.shape, tensor.strides))


def needs_int64(*tensors: Spec) -> bool:
    """Whether an offset into one of the tensors needs 64 bits."""
    return any([not x.small_storage and reach(x) > INT32_REACH for x in tensors])


def index_dtype(count: int, tensors: Iterable[Spec]) -> torch.dtype:
    """The integer dtype that holds every position below `count`, and every offset into the tensors."""
    return torch.int64 if count > INT32_REACH or needs_int64(*tensors) else torch.int32


def next_power_of_2(n: int) -> int:
    """The smallest power of two that is at least `n`."""
    return 1 << (n - 1).bit_length()


def to_four_bits(size: int) -> Any:
    """Rounds a size over 512 up, by at most an eighth."""
    if size <= 512:
        return size
    step = 1 << ((size - 1).bit_length() - 4)
    return cdiv(size, step) * step


def register_budget(target: Target, registers: int) -> tuple[tuple[str, int], ...]:
    """Launch options that set the registers per thread, if the target has `maxnreg`. ptxas uses all that it gets."""
    allowed = target.gemm.compiler_options.get("maxnreg")
    return (("maxnreg", min(registers, allowed[-1])),) if allowed else ()


def moving_strides(x: Spec) -> Shape:
    """Returns the strides, with 0 for a dimension of size 1. That one is arbitrary, and must not choose a binary."""
    return tuple([stride if size > 1 else 0 for size, stride in zip(x.shape, x.strides)])


def row_strides(x: Spec) -> Shape | Multiple:
    """Returns `moving_strides`, hinted for vector accesses along the last dimension if the layout allows them."""
    strides, vector = moving_strides(x), ALIGNMENT // x.dtype.itemsize
    if x.aligned and x.strides[-1] == 1 and are_multiples(vector, *strides[:-1]):
        return Multiple((*strides[:-1], ONE), vector)
    return strides


def vector_strides(tensor: Spec, along: Shape, across: Shape, width: int) -> tuple[Any, Any] | None:
    """Hints both groups of strides for vector accesses along `along[0]`. Returns None if the layout forbids them."""
    if along[0] == 0:
        return (ZERO,) + along[1:], across
    if along[0] == 1 and tensor.aligned and are_multiples(width, *along[1:], *across):
        return Multiple((ONE,) + along[1:], width), Multiple(across, width)
    return None
