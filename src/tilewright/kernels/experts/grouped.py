"""Plans one grouped product, forward and backward."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from tilewright.core import Planner, Spec
from tilewright.core.policy import Pins
from tilewright.kernels import gemm
from tilewright.kernels.experts import gradients
from tilewright.kernels.experts.ends import settle
from tilewright.kernels.experts.layer import NO_SCATTER, bias_gradient, flipped, per_expert, weight_gradient
from tilewright.kernels.experts.sort import SortedSlots
from tilewright.kernels.gemm import Epilogue, Grouping, Groups, Indexed, Packed, gates
from tilewright.kernels.gemm.activations import Activation
from tilewright.kernels.gemm.matrices import as_matrices, transposed
from tilewright.kernels.gemm.scatter import as_column, gather_rows
from tilewright.kernels.pointwise.copying import contiguous, copy_bits


@triton.jit
def _unchanged(x: tl.tensor) -> tl.tensor:
    return x


@triton.jit
def _unchanged_backward(grad: tl.tensor, x: tl.tensor) -> tl.tensor:
    return grad


_IDENTITY = Activation(_unchanged, _unchanged_backward)


class Product(NamedTuple):
    """Ragged rows. A `routing` is needed to gather or scatter, and `row_scale` then goes by slot."""

    x: Spec
    w: Spec | Packed  # [E, N, K]
    bias: Spec | None
    row_scale: Spec | None
    ends: Spec
    routing: SortedSlots | None
    gather: bool
    scatter: bool
    activation: Activation | None
    interleaved: bool
    expected: int

    @property
    def rows(self) -> int:
        return self.routing.slots.numel if self.routing else self.x.shape[0]

    def groups(self, p: Planner, outputs: Sequence[Spec]) -> Groups:
        """Zeroes the `outputs`' rows that are in none."""
        ends = self.ends if self.routing and not outputs else settle(p, self.ends, self.rows, outputs)
        return Groups(Grouping.ROWS, ends, self.expected)


def forward(p: Planner, product: Product, result: Spec, kept: Spec | None, pins: Pins) -> None:
    """`kept` takes the pre-activations, gates first."""
    x, routing, activation = as_matrices(product.x), product.routing, product.activation or _IDENTITY
    scale = product.row_scale and contiguous(p, product.row_scale)
    out, before = as_matrices(result), [as_matrices(kept)] if kept else []
    groups = product.groups(p, before if product.scatter else [out, *before])
    terms = gates.group_parts([[], per_expert(product.bias)], activation.gated, product.interleaved)
    scatter = routing.scatter(scale) if routing and product.scatter else None
    row_scale = None
    if scale and not scatter:
        row_scale = Indexed(as_column(scale), routing.slots) if routing else as_column(scale)
    gemm.launch(
        p,
        [out, *(gates.parts(before[0], activation.gated) if kept else ())],
        routing.gathered(x) if routing and product.gather else x,
        gates.weight_parts(product.w, activation.gated, product.interleaved),
        Epilogue(gemm.affine, terms, activation.forward, row_scale),
        groups=groups,
        scatter=scatter,
        pins=pins if scatter else NO_SCATTER + pins,
    )


def backward(p: Planner, product: Product, grad: Spec, kept: Spec | None, wanted: Sequence[bool]) -> list[Spec]:
    """The gradients that are wanted of: x, w as [E, N, K], bias and row_scale."""
    x, routing = as_matrices(product.x), product.routing
    for_x = p.empty(product.x.shape, x.dtype) if wanted[0] else None
    groups = product.groups(p, [as_matrices(for_x)] if for_x and not product.gather else [])
    pulled, for_scale = _to_pre_activations(p, product, as_matrices(grad), kept, groups.table)
    gathering = routing if product.gather else None
    for_w = for_bias = None
    if wanted[1]:
        sorted_x = gather_rows(p, gathering.gathered(x)) if gathering else x
        for_w = weight_gradient(p, product.w, pulled, sorted_x, groups.table)
    if wanted[2] and product.bias:
        for_bias = bias_gradient(p, product.bias, pulled, groups.table)
    if for_x:
        scatter, pins = (gathering.scatter(), ()) if gathering else (None, NO_SCATTER)
        gemm.launch(
            p, [as_matrices(for_x)], pulled, [flipped(product.w)], gemm.PLAIN, groups=groups, scatter=scatter, pins=pins
        )
    return [gradient for gradient, asked in zip((for_x, for_w, for_bias, for_scale), wanted) if gradient and asked]


def _to_pre_activations(
    p: Planner, product: Product, grad: Spec, kept: Spec | None, ends: Spec
) -> tuple[Spec, Spec | None]:
    """Their gradient, and row_scale's."""
    routing, activation, dtype = product.routing, product.activation or _IDENTITY, product.x.dtype
    if routing and product.scatter:
        grad = gather_rows(p, routing.gathered(grad))
    if kept is None:
        return grad, None
    kept = as_matrices(kept)
    if product.row_scale is None:
        return gates.pre_activation_gradient(p, activation, grad, kept, product.interleaved, dtype), None
    if not product.scatter:  # the next kernel writes over it
        grad = copy_bits(p, p.empty(grad.shape, grad.dtype), grad)
    pulled, gated = p.empty(kept.shape, dtype), activation.gated
    halves = gates.parts(kept, gated), gates.parts(pulled, gated and not product.interleaved)
    slots, filled = routing.slots if routing else 1, ends.narrow(0, ends.numel - 1, 1)
    scale = contiguous(p, product.row_scale)
    return pulled, gradients.activation_backward(
        p, activation, grad, *halves, gradients.RowWeights(slots, scale), filled
    )


def ragged_depth(p: Planner, x: Spec, w: Spec, ends: Spec, dtype: torch.dtype, pins: Pins) -> Spec:
    """[E, M, N], from x [M, K] and w [K, N]."""
    result = p.empty((ends.numel, x.shape[0], w.shape[1]), dtype)
    groups = Groups(Grouping.DEPTH, settle(p, ends, x.shape[1]))
    gemm.launch(
        p, [result], as_matrices(x), [transposed(as_matrices(w))], gemm.PLAIN, groups=groups, pins=NO_SCATTER + pins
    )
    return result
