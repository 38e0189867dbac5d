"""Operators that pick elements by a mask or repeat them by counts. Most results' sizes depend on the data."""

from __future__ import annotations

import torch

from tilewright.aten.copies import convert
from tilewright.core import Decline, Planner, Scalar, Spec, op
from tilewright.core.dtypes import ALL, INDEX_DTYPES
from tilewright.core.layout import broadcast_shape, broadcast_strides, broadcasts_to
from tilewright.core.spec import Shape
from tilewright.kernels import compaction, reduction
from tilewright.kernels.hints import index_dtype
from tilewright.kernels.lang import states
from tilewright.kernels.pointwise.formula import InPlace, require_dtypes, result_for
from tilewright.kernels.reduction import Dims, Reduction, reduced_dims, reduced_shape
from tilewright.kernels.views import checked_shape, flattened, view

aten = torch.ops.aten

_MAX_RANK = 16  # of PyTorch's GPU kernel for nonzero


def _require_countable(x: Spec) -> None:
    require_dtypes([x], ALL)
    if len(x.shape) > _MAX_RANK:
        raise Decline("the tensor has too many dimensions")


@op(aten.nonzero.default, aten.nonzero.out)
def nonzero(p: Planner, x: Spec, out: Spec | None = None) -> Spec:
    _require_countable(x)
    tally = compaction.count(p, x)
    rows = compaction.read_total(p, tally)
    result = result_for(p, out, (rows, len(x.shape)), torch.int64, (1, rows or 1))
    compaction.coordinates(p, tally, result)
    return result


@op(aten.nonzero_static.default, aten.nonzero_static.out)
def nonzero_static(p: Planner, x: Spec, size: int, fill_value: int, out: Spec | None = None) -> Spec:
    _require_countable(x)
    shape = (size, len(x.shape))
    if size < 0 or (out and out.shape != shape):
        raise Decline("the size is negative, or is not the output's")
    result = result_for(p, out, shape, torch.int64, None if p.target.device_type == "cpu" else (1, size or 1))
    convert(p, result, Scalar(fill_value, torch.int64))
    compaction.coordinates(p, compaction.count(p, x), result)
    return result


@op(aten.count_nonzero.dim_IntList)
def count_nonzero(p: Planner, x: Spec, dims: Dims) -> Spec:
    require_dtypes([x], ALL)
    dims = reduced_dims(x, dims)
    result, start = p.empty(reduced_shape(x, dims, False), torch.int64), Scalar(0, index_dtype(x.numel, ()))
    reduction.launch(p, Reduction(states.add), [result], [x], dims, (torch.bool,), (start,))
    return result


def _count_mask(p: Planner, mask: Spec, shape: Shape | None) -> compaction.Tally:
    if mask.dtype is not torch.bool or shape is None or not broadcasts_to(mask.shape, shape):
        raise Decline("the mask is not bool, or does not broadcast")
    return compaction.count(p, view(mask, shape, broadcast_strides(mask, shape)))


@op(aten.masked_select.default, aten.masked_select.out)
def masked_select(p: Planner, x: Spec, mask: Spec, out: Spec | None = None) -> Spec:
    require_dtypes([x], ALL)
    tally = _count_mask(p, mask, broadcast_shape([x, mask]))
    result = result_for(p, out, (compaction.read_total(p, tally),), x.dtype)
    if result.numel:
        compaction.select(p, tally, result, x)
    return result


@op(aten.masked_scatter_.default)
def masked_scatter_(p: Planner, x: Spec, mask: Spec, source: Spec) -> Spec:
    if source.dtype is not x.dtype:
        raise Decline("the tensors' dtypes differ")
    compaction.scatter(p, _count_mask(p, mask, x.shape), result_for(p, InPlace(x), x.shape, x.dtype), source)
    return x


@op(aten.masked_scatter_backward.default)
def masked_scatter_backward(p: Planner, grad: Spec, mask: Spec, sizes: Shape) -> Spec:
    """The result's size is known, so this does not wait for the device as PyTorch's does."""
    result = result_for(p, None, checked_shape(sizes), grad.dtype)
    flat = convert(p, flattened(result), Scalar(0, torch.int32))
    compaction.select(p, _count_mask(p, mask, broadcast_shape([grad, mask])), flat, grad)
    return result


@op(aten.repeat_interleave.Tensor)
def repeat_interleave(p: Planner, repeats: Spec, size: int | None) -> Spec:
    if len(repeats.shape) != 1 or repeats.dtype not in INDEX_DTYPES:
        raise Decline("the repeats are not a vector of int32 or int64")
    if repeats.numel == 0:
        return p.empty((0,), repeats.dtype)
    tally = compaction.count(p, repeats, weighted=True)
    length = compaction.read_total(p, tally) if size is None else size
    result = p.empty(checked_shape((length,)), repeats.dtype)
    compaction.repeat_positions(p, tally, result)
    return result
