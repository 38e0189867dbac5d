"""The one layout in which batch-invariant plans read and write rows.

The order of a compiled sum follows the layout of its tile, and that follows all that the compiler knows of the
addresses. So a tensor reaches the kernel as a matrix of contiguous rows, whose hints depend on a row's length and
dtype alone. A tensor that lies otherwise goes through a copy.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from math import prod
from typing import NamedTuple

from tilewright.core import Planner, Spec
from tilewright.core.layout import broadcast_strides, single_stride, strides_in_order
from tilewright.core.spec import Shape
from tilewright.kernels.pointwise.copying import copy_bits

# The row count for which a batch-invariant tile is chosen, so that large batches keep their usual tile.
MANY_ROWS = 2**30


class Packing(NamedTuple):
    """Sees tensors that broadcast to `shape` as [rows, length], both in PyTorch's order."""

    shape: Shape
    dims: Sequence[int]  # the dimensions that a row spans, sorted
    vector: int  # elements; unless it is 1, every row starts on a vector

    @property
    def others(self) -> list[int]:
        return [dim for dim in range(len(self.shape)) if dim not in self.dims]

    def one_column(self) -> Packing:
        """Returns the packing of a tensor with one value for each row."""
        return Packing(self._without(self.dims), self.dims, 1)

    def one_row(self) -> Packing:
        """Returns the packing of a tensor that all rows share."""
        return self._replace(shape=self._without(self.others))

    def suited_to(self, x: Spec) -> Packing:
        return self if _spans(x, self.shape, self.dims) else self.one_column()

    def read(self, p: Planner, x: Spec) -> Spec:
        if matrix := self._view(x):
            return matrix
        scratch, matrix = self._scratch(p, x)
        copy_bits(p, scratch, x)
        return matrix

    @contextmanager
    def writing(self, p: Planner, out: Spec) -> Iterator[Spec]:
        """A matrix whose values are in `out` once the block ends."""
        if matrix := self._view(out):
            yield matrix
            return
        scratch, matrix = self._scratch(p, out)
        yield matrix
        copy_bits(p, out, scratch)

    def _without(self, dims: Sequence[int]) -> Shape:
        return tuple([1 if dim in dims else size for dim, size in enumerate(self.shape)])

    def _view(self, x: Spec) -> Spec | None:
        strides = broadcast_strides(x, self.shape)
        (rows, across), (length, along) = (_collapsed(self.shape, strides, dims) for dims in (self.others, self.dims))
        if across is None or (length > 1 and along != 1):
            return None
        if self.vector > 1 and (not x.aligned or across % self.vector):
            return None
        return self._matrix(x, rows, length, across)

    def _scratch(self, p: Planner, x: Spec) -> tuple[Spec, Spec]:
        """One new buffer, in `shape` and as a matrix."""
        scratch = p.empty(self.shape, x.dtype, strides_in_order(self.shape, [*self.others, *self.dims][::-1]))
        length = prod([self.shape[dim] for dim in self.dims])
        return scratch, self._matrix(scratch, scratch.numel // length, length, length)

    def _matrix(self, x: Spec, rows: int, length: int, row_stride: int) -> Spec:
        # Alignment that only some batches would have is hidden from the compiler.
        return x._replace(shape=(rows, length), strides=(row_stride, int(length > 1)), aligned=self.vector > 1)


def packing_for(p: Planner, tensors: Sequence[Spec], dims: Sequence[int]) -> Packing:
    """Packs the rows of the first tensor, in vectors if their length divides into them."""
    shape = tensors[0].shape
    vector = p.target.vector_bytes // max([x.dtype.itemsize for x in tensors if _spans(x, shape, dims)])
    return Packing(shape, dims, 1 if prod([shape[dim] for dim in dims]) % vector else vector)


def needs_packing(p: Planner, shape: Shape, dims: Sequence[int]) -> bool:
    """Whether the policy fixes the order of a row's elements, and there are enough of them to have one."""
    return p.policy.batch_invariant and 0 not in shape and prod([shape[dim] for dim in dims]) > 1


def _spans(x: Spec, shape: Shape, dims: Sequence[int]) -> bool:
    """Whether `x` has more than one value for a row. Its shape decides, since strides differ between batches."""
    padded = (1,) * (len(shape) - len(x.shape)) + x.shape
    return any([padded[dim] > 1 for dim in dims])


def _collapsed(shape: Shape, strides: Shape, dims: Sequence[int]) -> tuple[int, int | None]:
    """The number of elements over `dims`, and the one stride that visits them in order, if there is one."""
    sizes = [shape[dim] for dim in dims]
    return prod(sizes), single_stride(sizes, [strides[dim] for dim in dims])
