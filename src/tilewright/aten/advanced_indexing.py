"""Advanced indexing with integer tensors: `x[i, :, j]` and `x[i, :, j] = values`."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from tilewright.aten.copies import convert
from tilewright.core import Decline, Number, Planner, Scalar, Spec, layout, op
from tilewright.core.layout import broadcast_shape, broadcast_strides, contiguous_strides, is_contiguous, like_strides
from tilewright.core.spec import Shape
from tilewright.kernels.movement import indexed
from tilewright.kernels.movement.row_sums import sum_rows
from tilewright.kernels.movement.views import scalar_for, view
from tilewright.kernels.pointwise.formula import InPlace, result_for

aten = torch.ops.aten

Indices = Sequence[Spec | None]


@op(aten.index.Tensor, aten.index.Tensor_out)
def index(p: Planner, x: Spec, indices: Indices, out: Spec | None = None) -> Spec:
    selection, index_dims = _select(x, indices)
    result = result_for(p, out, selection.shape, x.dtype, _result_strides(p, selection, index_dims))
    indexed.gather(p, result, selection)
    return result


@op(aten.index_put_.default, aten._index_put_impl_.default, host_scalars=["values"])
def index_put_(
    p: Planner, x: Spec, indices: Indices, values: Spec | Number, accumulate: bool, _unsafe: bool = False
) -> Spec:
    selection, _ = _select(result_for(p, InPlace(x), x.shape, x.dtype), indices)
    shape = selection.shape
    if values.dtype is not x.dtype:
        raise Decline("the tensors' dtypes differ")
    source: Spec | Scalar
    if isinstance(values, Number):
        source = scalar_for(p, values, x.dtype)
    elif broadcast_shape([view(x, shape, selection.strides), values]) == shape:
        source = view(values, shape, broadcast_strides(values, shape))
    else:
        raise Decline("the values do not broadcast to the indexed shape")

    if not accumulate:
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


def _select(x: Spec, indices: Indices) -> tuple[indexed.Selection, slice]:
    """Returns the selection, and the range of its dimensions that come from the broadcast indices."""
    dims = [dim for dim, index in enumerate(indices) if index is not None]
    given = [index for index in indices if index is not None]
    if not dims or len(indices) > len(x.shape):
        raise Decline("there are no indices, or more than dimensions")
    if any([index.dtype not in indexed.INDEX_DTYPES for index in given]):
        raise Decline("an index is a mask, or is neither int64 nor int32")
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
