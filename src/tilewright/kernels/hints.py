"""What the templates share in shaping a launch: stride hints, index widths and registers."""

from __future__ import annotations

from collections.abc import Iterable
from math import gcd
from typing import Any

import torch
import triton.language as tl

from tilewright.core import Multiple, Spec
from tilewright.core.spec import Shape
from tilewright.targets import Target

ZERO, ONE = tl.constexpr(0), tl.constexpr(1)
# Data that is not needed again leaves the cache first, and so does not push out what is.
# ptxas refuses this on a load that has a cache modifier.
LAST_USE = tl.constexpr("evict_first")
INT32_REACH = 2**31 - 2**20  # leaves room for the lanes past the end of the last tile


def reach(tensor: Spec) -> int:
    """The furthest that an element lies from the first."""
    return sum((size - 1) * abs(stride) for size, stride in zip(tensor.shape, tensor.strides))


def is_wide(*tensors: Spec) -> bool:
    """Whether an offset into one of the tensors needs 64 bits."""
    return any([not x.small_storage and reach(x) > INT32_REACH for x in tensors])


def index_dtype(count: int, tensors: Iterable[Spec]) -> torch.dtype:
    """For positions below `count`, and offsets into the tensors."""
    return torch.int64 if count > INT32_REACH or is_wide(*tensors) else torch.int32


def power_of_two(n: int) -> int:
    """The least that is not below `n`."""
    return 1 << (n - 1).bit_length()


def register_budget(target: Target, registers: int) -> tuple[tuple[str, int], ...]:
    """A launch's options, if its compiler can be told how many registers a thread has. It uses them, and no more."""
    allowed = target.gemm.compiler_options.get("maxnreg")
    return (("maxnreg", min(registers, allowed[-1])),) if allowed else ()


def vector_strides(tensor: Spec, along: Shape, across: Shape, width: int) -> tuple[Any, Any] | None:
    """Both groups of strides, hinted for vectors along `along[0]`. None if the tensor cannot be read so."""
    if along[0] == 0:
        return (ZERO,) + along[1:], across
    if along[0] == 1 and tensor.aligned and gcd(*along[1:], *across) % width == 0:
        return Multiple((ONE,) + along[1:], width), Multiple(across, width)
    return None
