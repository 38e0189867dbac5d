"""Embedding lookup, and its dense gradient."""

from __future__ import annotations

import torch

from tilewright.aten.fills import fill
from tilewright.core import Decline, Planner, Spec, op
from tilewright.core.dtypes import FLOATS
from tilewright.kernels.movement import indexed
from tilewright.kernels.movement.row_sums import sum_rows
from tilewright.kernels.pointwise.formula import require_dtypes, result_for

aten = torch.ops.aten


@op(aten.embedding.default)
def embedding(p: Planner, weight: Spec, ids: Spec, *_backward_options: int) -> Spec:
    if len(weight.shape) != 2:
        raise Decline("the weight is not a matrix")
    selection = indexed.slices(weight, 0, ids)
    out = result_for(p, None, selection.shape, weight.dtype)
    indexed.gather(p, out, selection)
    return out


@op(aten.embedding_dense_backward.default)
def embedding_backward(p: Planner, grad: Spec, ids: Spec, rows: int, padding_idx: int, by_frequency: bool) -> Spec:
    if by_frequency:
        raise Decline("scale_grad_by_freq is not served")
    if not grad.shape or grad.shape[:-1] != ids.shape or rows < 0:
        raise Decline("the gradient's shape is not the lookup's")
    require_dtypes([grad], FLOATS)
    out = fill(p, p.empty((rows, grad.shape[-1]), grad.dtype), 0)
    if indexed.has_work(indexed.slices(out, 0, ids)):
        sum_rows(p, out, ids, grad, accumulate=False, skipped=padding_idx)
    return out
