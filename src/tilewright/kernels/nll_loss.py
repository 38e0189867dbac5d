"""The negative log likelihood kernels, which touch only the element at each row's target."""

from __future__ import annotations

from typing import Any, NamedTuple

import triton
import triton.language as tl

from tilewright.core import Planner, cdiv
from tilewright.kernels.lang import math as tm
from tilewright.kernels.lang.casts import cast, widen
from tilewright.kernels.lang.dependent_launch import wait_for_predecessor
from tilewright.kernels.lang.grid import capped_grid

BLOCK = tl.constexpr(128)  # rows per tile


class Labelled(NamedTuple):
    """A [rows, classes] matrix, with a target class for each row."""

    x: Any
    x_strides: Any
    targets: Any
    target_stride: Any
    weights: Any  # a pointer to one weight for each class, or a scalar
    weight_stride: Any
    rows: Any
    classes: Any
    ignore_index: Any


@triton.jit
def _look_up(data: Labelled, tile: tl.tensor) -> tl.tuple:
    """Returns a tile's rows, their targets' addresses in `x` and class weights, and which are not ignored."""
    row = tl.cast(tile, tl.int64) * BLOCK + tl.arange(0, BLOCK)
    target = tl.load(data.targets + row * data.target_stride, row < data.rows).to(tl.int64)
    wanted = (row < data.rows) & (target != data.ignore_index)
    valid = wanted & (target >= 0) & (target < data.classes)
    tl.device_assert(valid == wanted, "target out of bounds")
    weight = data.weights
    if weight.dtype.is_ptr():
        weight = widen(tl.load(weight + target * data.weight_stride, valid))
    return row, data.x + row * data.x_strides[0] + target * data.x_strides[1], tl.where(valid, weight, 0), valid


@triton.jit(debug=True)
def tilewright_nll_loss(losses: tl.tensor, weights: tl.tensor, data: Labelled, PDL: tl.constexpr) -> None:
    wait_for_predecessor(PDL)
    for tile in range(tl.program_id(0), tl.cdiv(data.rows, BLOCK), tl.num_programs(0)):
        row, address, weight, valid = _look_up(data, tile)
        loss = tl.where(valid, tm.negate(weight) * widen(tl.load(address, valid)), 0)
        tl.store(losses + row, cast(loss, losses.dtype.element_ty), row < data.rows)
        if weights is not None:
            tl.store(weights + row, weight, row < data.rows)


@triton.jit(debug=True)
def tilewright_nll_loss_backward(
    grads: tl.tensor, grad_stride: tl.tensor, total_weight: tl.tensor, data: Labelled, PDL: tl.constexpr
) -> None:
    """`data.x` is the input's gradient, which must already be zeroed."""
    wait_for_predecessor(PDL)
    for tile in range(tl.program_id(0), tl.cdiv(data.rows, BLOCK), tl.num_programs(0)):
        row, address, weight, valid = _look_up(data, tile)
        grad = widen(tl.load(grads + row * grad_stride, valid))
        if total_weight is not None:
            grad = tm.divide(grad, widen(tl.load(total_weight)))
        tl.store(address, cast(weight * tm.negate(grad), address.dtype.element_ty), valid)


def grid_for(p: Planner, rows: int) -> tuple[int]:
    return capped_grid(p, cdiv(rows, BLOCK.value))
