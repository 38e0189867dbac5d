"""Launches the quantising kernel."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton.language as tl

from tilewright.core import Multiple, Planner, Spec, cdiv
from tilewright.core.spec import ALIGNMENT
from tilewright.kernels.fp8 import prologues
from tilewright.kernels.fp8.kernel import Copy, TileCounts, quantize
from tilewright.kernels.gemm import matrices
from tilewright.kernels.gemm.activations import Activation
from tilewright.kernels.gemm.row_matrices import row_matrix
from tilewright.kernels.hints import index_dtype, register_budget
from tilewright.kernels.lang import fp8
from tilewright.kernels.lang.grid import capped_grid

BLOCK: int = prologues.BLOCK.value


class Destination(NamedTuple):
    """Values [batch, lines, K] in whole tiles, and their scales."""

    values: Spec
    scales: Spec
    by_line: bool  # each line has scales of its own. Otherwise 128 share theirs

    def from_line(self, start: int) -> Destination:
        scales = _from(self.scales, 1, start if self.by_line else start // BLOCK)
        return Destination(_from(self.values, 1, start), scales, self.by_line)

    def from_k(self, start: int) -> Destination:
        return Destination(_from(self.values, 2, start), _from(self.scales, 2, start // BLOCK), self.by_line)


class Prologue(NamedTuple):
    """The kernel's parameters say what the last four are."""

    function: Any = prologues.copy
    activation: Activation = Activation(None, None)
    interleaved: bool = False
    slots: Spec | None = None
    per_token: int | None = None
    factors: Spec | None = None
    dots: Spec | None = None


class Schedule(NamedTuple):
    threads: int
    registers: int


def schedule_for(prologue: Prologue) -> Schedule:
    """Timed on an H100. With one result, two programs share an SM and hide each other's loads."""
    if prologue.function is prologues.copy or prologue.interleaved:
        return Schedule(256, 128)
    return Schedule(512, 128 if prologue.function is prologues.activation_backward else 64)


def launch(
    p: Planner,
    inputs: Sequence[Spec],
    width: int,
    upright: Destination | None,
    transposed: Destination | None,
    prologue: Prologue,
    column_sums: Spec | None = None,
) -> None:
    """`inputs` are [batch, rows, columns], and `width` is that of each of the prologue's results."""
    if prologue == Prologue() and not column_sums and _is_by_columns(x := inputs[0]):
        inputs, width, upright, transposed = [matrices.transposed(x)], x.shape[1], transposed, upright
    batch, height = inputs[0].shape[0], prologue.slots.numel if prologue.slots else inputs[0].shape[1]
    rows, columns, schedule = cdiv(height, BLOCK), cdiv(width, BLOCK), schedule_for(prologue)
    counts, written = TileCounts(rows, columns, batch * rows * columns), [x.values for x in (upright, transposed) if x]
    dtype = written[0].dtype
    converts = dtype in p.target.gemm.fp8_dtypes and not p.target.interpreted
    p.launch(
        quantize,
        capped_grid(p, counts.total),
        tuple(map(_source, inputs)),
        upright and _copy(upright),
        transposed and _copy(transposed),
        height,
        counts,
        prologue.slots,
        prologue.per_token,
        prologue.factors,
        prologue.dots,
        column_sums and row_matrix(matrices.as_matrices(column_sums)),
        PROLOGUE=prologue.function,
        FORWARD=prologue.activation.forward,
        BACKWARD=prologue.activation.backward,
        INTERLEAVED=prologue.interleaved,
        FP8=dtype if converts else None,
        BY_PTX=p.target.has_ptx and dtype is torch.float8_e4m3fn,
        FORMAT=None if converts else fp8.describe(dtype),
        LARGEST=torch.finfo(dtype).max,
        INDEX=index_dtype(height, [*inputs, *written]),
        num_warps=schedule.threads // p.target.warp_size,
        options=register_budget(p.target, schedule.registers),
    )


def _is_by_columns(x: Spec) -> bool:
    return matrices.moving_strides(x)[1] == 1 and x.strides[2] != 1


def _from(x: Spec, dim: int, start: int) -> Spec:
    return x.narrow(dim, start, x.shape[dim] - start)


def _source(x: Spec) -> prologues.Source:
    vector = ALIGNMENT // x.dtype.itemsize if matrices.in_vectors(x) else 1
    return prologues.Source(*row_matrix(x), Multiple(matrices.moving_strides(x)[0], vector))


def _copy(out: Destination) -> Copy:
    (batch, line, _), (scale_batch, scale_line, scale_k) = out.values.strides, out.scales.strides
    scales = out.scales._replace(aligned=False), scale_batch, scale_line * (BLOCK if out.by_line else 1), scale_k
    values = out.values.reinterpret(torch.uint8), Multiple(batch, ALIGNMENT), Multiple(line, ALIGNMENT)
    return Copy(*values, *scales, tl.constexpr(out.by_line))
