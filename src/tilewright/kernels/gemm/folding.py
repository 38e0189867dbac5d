"""Folds any number of leading dimensions into the GEMM's two: the batch, and the rows that share a matrix."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

from tilewright.core import Planner, Spec
from tilewright.core.layout import broadcast_strides, single_stride
from tilewright.core.spec import Shape
from tilewright.kernels.pointwise.copying import copy_bits


class Folding(NamedTuple):
    batch: Shape
    rows: Shape

    def view(self, x: Spec) -> Spec | None:
        """`x`, which broadcasts to [*batch, *rows, width], as [batch, rows, width]. None if strides cannot say it."""
        *leading, column = broadcast_strides(x, self.batch + self.rows + x.shape[-1:])
        batch, row = single_stride(self.batch, leading), single_stride(self.rows, leading[len(self.batch) :])
        if batch is None or row is None:
            return None
        return x._replace(shape=(prod(self.batch), prod(self.rows), x.shape[-1]), strides=(batch, row, column))

    def read(self, p: Planner, x: Spec) -> Spec:
        """The view, or a copy where there is none."""
        return self.view(x) or self.read(p, copy_bits(p, p.empty(self.batch + self.rows + x.shape[-1:], x.dtype), x))

    def read_matrices(self, p: Planner, w: Spec) -> Spec:
        """`w` as [batch, K, N]. It must not vary along the rows."""
        own = _of_matrices(w, len(self.batch) + len(self.rows))
        kept = [*range(len(self.batch)), -2, -1]
        w = w._replace(shape=tuple([own.shape[i] for i in kept]), strides=tuple([own.strides[i] for i in kept]))
        return Folding(self.batch, w.shape[-2:-1]).read(p, w)


def fold(leading: Shape, w: Spec, tensors: Sequence[Spec]) -> Folding:
    """Folds into as many rows as `w` allows, or fewer if that spares a copy of one of the tensors.

    `leading` is the result's shape without its columns. `w` broadcasts to [*leading, K, N].
    """
    own = _of_matrices(w, len(leading))
    least = max([dim + 1 for dim in range(len(leading)) if own.shape[dim] > 1 and own.strides[dim]], default=0)
    choices = [Folding(leading[:cut], leading[cut:]) for cut in range(least, max(len(leading), least + 1))]
    return next((choice for choice in choices if all(map(choice.view, tensors))), choices[0])


def _of_matrices(w: Spec, leading: int) -> Spec:
    missing = leading + 2 - len(w.shape)
    return w._replace(shape=(1,) * missing + w.shape, strides=(0,) * missing + w.strides)
