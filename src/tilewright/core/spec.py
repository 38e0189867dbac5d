"""All that a planner may know of a call's tensors and numbers.

runtime/native/records.h declares the same fields for the native module.
"""

from __future__ import annotations

from collections.abc import Iterator
from math import prod
from typing import NamedTuple

import torch

Shape = tuple[int, ...]

ALIGNMENT = 16
SMALL_STORAGE_BYTES = 2**31 - 1

new_record = tuple.__new__  # for hot planners: a NamedTuple's own constructor is a Python call, twice as slow


class Spec(NamedTuple):
    """A tensor, or a view of one."""

    slot: int  # the call's tensors in order, then the buffers that the plan allocates
    dtype: torch.dtype
    shape: Shape
    strides: Shape
    aligned: bool = True  # its first element lies on an ALIGNMENT boundary
    small_storage: bool = True  # its whole storage is within SMALL_STORAGE_BYTES
    offset: int = 0  # bytes from the first element of the tensor in `slot`

    @property
    def numel(self) -> int:
        return prod(self.shape)

    def reinterpret(self, dtype: torch.dtype) -> Spec:
        """The same bits as another dtype of the same width."""
        return Spec(self.slot, dtype, *self[2:])

    def narrow(self, dim: int, start: int, length: int) -> Spec:
        skipped = start * self.strides[dim] * self.dtype.itemsize
        return self._replace(
            shape=(*self.shape[:dim], length, *self.shape[dim + 1 :]),
            aligned=self.aligned and skipped % ALIGNMENT == 0,
            offset=self.offset + skipped,
        )


class Number(NamedTuple):
    """A Python number, or a 0-d CPU tensor beside GPU tensors. Its value is known only at run time."""

    slot: int
    dtype: torch.dtype  # bool, int64 or float64 for a Python number
    wrapped: bool = True  # a Python number, which ranks below 0-d tensors in type promotion
    inverted: bool = False  # stands for the number's reciprocal, taken in float64


def specs_in(value: object) -> Iterator[Spec]:
    """The tensors of a planner's arguments, in order."""
    if type(value) is Spec:
        yield value
    elif type(value) is tuple:
        for item in value:
            yield from specs_in(item)


def spec_of(tensor: torch.Tensor, slot: int = 0) -> Spec:
    """Its storage is taken to start on an aligned address, as PyTorch's allocators make it."""
    aligned = tensor.storage_offset() * tensor.itemsize % ALIGNMENT == 0
    small = tensor.untyped_storage().nbytes() <= SMALL_STORAGE_BYTES
    return Spec(slot, tensor.dtype, tuple(tensor.shape), tensor.stride(), aligned, small)
