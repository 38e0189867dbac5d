"""Advanced indexing with integer tensors and masks: `x[i, :, j]` and `x[i, :, j] = values`."""

from __future__ import annotations

from collections.abc import Sequence

import torch
import triton
import triton.language as tl

from tilewright.aten.copies import convert
from tilewright.aten.masks import masked_select, nonzero
from tilewright.aten.selection import where
from tilewright.core import Decline, Number, Planner, Scalar, Spec, layout, op
from tilewright.core.dtypes import INDEX_DTYPES
from tilewright.core.layout import broadcast_shape, broadcast_strides, contiguous_strides, is_contiguous, like_strides
from tilewright.core.spec import Shape
from tilewright.kernels.movement import indexed
from tilewright.kernels.movement.row_sums import sum_rows
from tilewright.kernels.pointwise import Value, tiling
from tilewright.kernels.pointwise.formula import InPlace, result_for
from tilewright.kernels.views import scalar_for, view

aten = torch.ops.aten

Indices = Sequence[Spec | None]


@triton.jit
def add_to(x: Value, value: Value) -> Value:
    return x | value if x.dtype == tl.int1 else x + value


@op(aten.index.Tensor, aten.index.Tensor_out)
def index(p: Planner, x: Spec, indices: Indices, out: Spec | None = None) -> Spec:
    if len(indices) == 1 and (mask := _only_mask(x, indices)) and all(mask.strides):  # it covers every dimension
        return masked_select(p, x, mask, out)
    selection, index_dims = _select(x, _without_masks(p, x, indices))
    result = result_for(p, out, selection.shape, x.dtype, _result_strides(p, selection, index_dims))
    indexed.gather(p, result, selection)
    return result


@op(aten.index_put_.default, aten._index_put_impl_.default, host_scalars=["values"])
def index_put_(
    p: Planner, x: Spec, indices: Indices, values: Spec | Number, accumulate: bool, _unsafe: bool = False
) -> Spec:
    result_for(p, InPlace(x), x.shape, x.dtype)
    if values.dtype is not x.dtype:
        raise Decline("the tensors' dtypes differ")
    if not accumulate and (isinstance(values, Number) or not values.shape) and (mask := _only_mask(x, indices)):
        # One value needs no count, and so no wait for the device.
        value = scalar_for(p, values, x.dtype) if isinstance(values, Number) else values
        tiling.launch(p, where.jit, [x], [mask, value, x], (x.dtype, torch.bool, x.dtype, x.dtype))
        return x
    are_distinct = all([index is None or index.dtype is torch.bool for index in indices])
    indices = _without_masks(p, x, indices)
    selection, _ = _select(x, indices)
    shape = selection.shape
    source: Spec | Scalar
    if isinstance(values, Number):
        source = scalar_for(p, values, x.dtype)
    elif broadcast_shape([view(x, shape, selection.strides), values]) == shape:
        source = view(values, shape, broadcast_strides(values, shape))
    else:
        raise Decline("the values do not broadcast to the indexed shape")

    if are_distinct:
        _put_distinct(p, selection, source, accumulate)
    elif not accumulate:
        indexed.scatter(p, selection, source)
    elif not x.dtype.is_floating_point:
        indexed.scatter(p, selection, source, Scalar(1, torch.int64))
    elif indexed.has_work(selection):
        # PyTorch sums floats in a fixed order here, which rules out atomic additions.
        ids = indices[0]
        if ids is None or len(selection.dims) > 1 or not is_contiguous(x):
            raise Decline("floats are accumulated only by one index, into the rows of a contiguous tensor")
        if not isinstance(source, Spec):
            source = convert(p, p.empty(shape, x.dtype), source)
        sum_rows(p, x, ids, source, accumulate=True, wrap=True)
    return x


@op(aten.index_put.default, host_scalars=["values"])
def index_put(p: Planner, x: Spec, indices: Indices, values: Spec | Number, accumulate: bool) -> Spec:
    copy = convert(p, result_for(p, None, x.shape, x.dtype, like_strides(x)), x)
    return index_put_(p, copy, indices, values, accumulate)


def _put_distinct(p: Planner, selection: indexed.Selection, source: Spec | Scalar, accumulate: bool) -> None:
    """No element is selected twice, so writes cannot race and sums need no atomics."""
    if accumulate:
        sums = p.empty(selection.shape, selection.table.dtype)
        indexed.gather(p, sums, selection)
        tiling.launch(p, add_to, [sums], [sums, source], (sums.dtype,) * 3)
        source = sums
    indexed.scatter(p, selection, source, distinct=True)


def _only_mask(x: Spec, indices: Indices) -> Spec | None:
    """If the one index is a mask that fits `x`, returns it with the rank of `x`."""
    given = [(dim, index) for dim, index in enumerate(indices) if index is not None]
    if len(given) != 1:
        return None
    ((dim, mask),) = given
    rank = len(mask.shape)
    if mask.dtype is not torch.bool or not 0 < rank <= len(x.shape) - len(indices) + 1:
        return None
    if mask.shape != x.shape[dim : dim + rank]:
        return None
    return view(mask, x.shape, (0,) * dim + mask.strides + (0,) * (len(x.shape) - dim - rank))


def _without_masks(p: Planner, x: Spec, indices: Indices) -> Indices:
    """Each mask becomes the coordinates of its true elements, as one index for each of its dimensions."""
    expanded: list[Spec | None] = []
    for index in indices:
        if index is None or index.dtype is not torch.bool:
            expanded.append(index)
            continue
        dim, rank = len(expanded), len(index.shape)
        if not rank or index.shape != x.shape[dim : dim + rank]:
            raise Decline("a mask is 0-d, or has another shape than the dimensions that it indexes")
        found = nonzero(p, index)._replace(aligned=False)  # or each remainder of the count would need a binary
        expanded += [view(found.narrow(1, column, 1), found.shape[:1], (1,)) for column in range(rank)]
    return expanded


def _select(x: Spec, indices: Indices) -> tuple[indexed.Selection, slice]:
    """Returns the selection, and the range of its dimensions that come from the broadcast indices."""
    dims = [dim for dim, index in enumerate(indices) if index is not None]
    given = [index for index in indices if index is not None]
    if not dims or len(indices) > len(x.shape):
        raise Decline("there are no indices, or more than dimensions")
    if any([index.dtype not in INDEX_DTYPES for index in given]):
        raise Decline("an index is not int64, int32 or bool")
    common = broadcast_shape(given)
    if common is None:
        raise Decline("the indices do not broadcast")
    # As in NumPy, the indices' dimensions replace the indexed ones if those are adjacent, and otherwise come first.
    lead = dims[0] if dims[-1] - dims[0] < len(dims) else 0
    rest = [dim for dim in range(lead, len(x.shape)) if dim not in dims]
    shape = x.shape[:lead] + common + tuple([x.shape[dim] for dim in rest])
    strides = x.strides[:lead] + (0,) * len(common) + tuple([x.strides[dim] for dim in rest])
    index_shape = (1,) * lead + common + (1,) * len(rest)
    expanded = [view(i, index_shape, (0,) * lead + broadcast_strides(i, common) + (0,) * len(rest)) for i in given]
    return indexed.Selection(x, shape, strides, dims, expanded, wrap=True), slice(lead, lead + len(common))


def _result_strides(p: Planner, selection: indexed.Selection, index_dims: slice) -> Shape:
    """PyTorch's result has TensorIterator's layout for the table and the indices, after it has restrided both."""
    shape = selection.shape
    common = shape[index_dims]
    if 0 in shape or (len(common) == len(selection.indices) == 1 and is_contiguous(selection.table)):
        return contiguous_strides(shape)
    prepared = []
    for index in selection.indices:  # int32 indices are converted to int64, which makes them dense
        own = index.strides[index_dims]
        prepared.append(own if index.dtype is torch.int64 else like_strides(view(index, common, own)) or ())
    if p.target.device_type != "cpu" and prepared[1:] != prepared[:-1]:  # the GPU kernel needs equal index strides
        prepared = [contiguous_strides(common)] * len(prepared)
    operands = [view(selection.table, shape, selection.strides)]
    for index, own in zip(selection.indices, prepared):
        outer, inner = (own[0] * common[0], own[-1]) if common else (1, 1)
        operands.append(
            view(index, index.shape, (outer,) * index_dims.start + own + (inner,) * (len(shape) - index_dims.stop))
        )
    return layout.result_strides(shape, operands)
