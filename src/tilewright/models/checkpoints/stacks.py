"""Joins the packed matrices of separate experts into one weight [E, N, K], and takes it apart again."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor

from tilewright.models.checkpoints.codecs.base import regrid
from tilewright.models.checkpoints.codecs.nf4 import without_outer_scales
from tilewright.operators.checks import described
from tilewright.operators.packed_weight import FP8_BLOCK, PackedWeight, blocking_of


class Stack(NamedTuple):
    """Each expert's rows are those of one matrix, or a gate's and then an up projection's."""

    weight: PackedWeight  # with neither an order nor outer scales, which the experts' kernels do not take
    orders: Tensor | None = None  # int32 [E, matrices, K], or [E, 1, K] if each expert's matrices agree

    def matrices(self, each: int) -> Iterator[PackedWeight]:
        for expert, index in product(range(len(self.weight.values)), range(each)):
            values, scales = [x[expert].chunk(each)[index] for x in self.weight[:2]]
            order = None if self.orders is None else self.orders[expert, index % self.orders.size(1)]
            yield PackedWeight(values, scales, None, order)


def stacked(matrices: Iterable[PackedWeight], experts: int, each: int, name: str) -> Stack:
    """It copies each matrix as it comes, so that only one is held twice."""
    whole: list[Tensor] = []
    orders = []
    for index, matrix in enumerate(matrices):
        parts = _joinable(without_outer_scales(matrix), each)
        whole = whole or [x.new_empty(experts * each, *x.shape) for x in parts]
        for stack, x in zip(whole, parts):
            if (x.dtype, x.shape) != (stack.dtype, stack.shape[1:]):
                raise ValueError(f"{name} is packed in two ways: as {described(stack[0])} and as {described(x)}")
            stack[index] = x
        orders.append(matrix.order)
    values, scales = [x.view(experts, -1, *x.shape[2:]) for x in whole]
    weight = PackedWeight(values, scales)
    if all([order is None for order in orders]):
        return Stack(weight)
    identity = torch.arange(weight.shape[-1], dtype=torch.int32, device=values.device)
    joined = torch.stack([identity if order is None else order for order in orders]).view(experts, each, -1)
    return Stack(weight, joined[:, :1].contiguous() if bool((joined == joined[:, :1]).all()) else joined)


def _joinable(matrix: PackedWeight, each: int) -> tuple[Tensor, Tensor]:
    """Scales go to each row, unless the next matrix starts on a block's edge."""
    _, shape, rows, columns, _ = blocking_of(matrix.values, matrix.scales)
    if each == 1 or rows == 1 or (rows == FP8_BLOCK and shape[0] % rows == 0):
        return matrix.values, matrix.scales
    return matrix.values, regrid(matrix.scales, shape, (rows, columns), (1, columns))


def reorder_rows_(weight: PackedWeight, orders: Tensor) -> None:
    """Row i of each of expert e's matrices becomes its row orders[e, i]. Each row must have scales of its own."""
    for x in weight[:2]:
        for rows, order in zip(x.unflatten(1, (-1, orders.size(1))), orders):
            rows.copy_(rows.index_select(1, order))
