"""Reads and writes through one index tensor: index_select, gather, take, the scatters, and index_add and its like."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import triton.language as tl

from tilewright.aten.copies import convert
from tilewright.aten.fills import fill
from tilewright.compat import OpOverload
from tilewright.core import Decline, Number, Planner, Scalar, Spec, dtypes, op
from tilewright.core.layout import result_strides, single_stride
from tilewright.kernels.lang import math as tm
from tilewright.kernels.movement import indexed
from tilewright.kernels.pointwise import Value, formula
from tilewright.kernels.pointwise.copying import contiguous
from tilewright.kernels.pointwise.formula import InPlace, require_dtypes, result_for
from tilewright.kernels.views import at_least_1d, scalar_for, view, wrap_dim

aten = torch.ops.aten


@op(aten.index_select.default, aten.index_select.out)
def index_select(p: Planner, x: Spec, dim: int, index: Spec, out: Spec | None = None) -> Spec:
    selection = _slices(x, dim, index)
    result = result_for(p, out, selection.shape if x.shape else (), x.dtype)
    indexed.gather(p, at_least_1d(result), selection)
    return result


@op(aten.gather.default, aten.gather.out)
def gather(p: Planner, x: Spec, dim: int, index: Spec, _sparse_grad: bool, out: Spec | None = None) -> Spec:
    result = result_for(p, out, index.shape, x.dtype)
    indexed.gather(p, at_least_1d(result), _elements(x, dim, index))
    return result


@op(aten.take.default, aten.take.out)
def take(p: Planner, x: Spec, index: Spec, out: Spec | None = None) -> Spec:
    strides = result_strides(index.shape, [index]) if out else None  # PyTorch resizes `out` like the index
    result, stride = result_for(p, out, index.shape, x.dtype, strides), single_stride(x.shape, x.strides)
    if stride is None:
        if p.policy.mode == "fast":
            raise Decline("PyTorch reads a strided tensor in place, and we would copy it")
        x, stride = contiguous(p, x), 1
    selection = indexed.slices(view(x, (x.numel,), (stride,)), 0, at_least_1d(_int64(index)))
    indexed.gather(p, at_least_1d(result), selection._replace(wrap=True))
    return result


def _updates(functional: OpOverload, in_place: OpOverload, into_out: OpOverload) -> Callable[[Any], Any]:
    """Declares an operator's three overloads from `update(p, x, ...)`, which plans the change to `x` in place."""

    def register(update: Callable[..., None]) -> Callable[..., None]:
        def updated(p: Planner, x: Spec, args: tuple[Any, ...], out: Spec | InPlace | None) -> Spec:
            result = result_for(p, out, x.shape, x.dtype)
            if type(out) is not InPlace:
                convert(p, result, x)
            update(p, result, *args)
            return result

        op(functional)(lambda p, x, *args: updated(p, x, args, None))
        op(in_place)(lambda p, x, *args: updated(p, x, args, InPlace(x)))
        op(into_out)(lambda p, x, *args: updated(p, x, args[:-1], args[-1]))
        return update

    return register


@_updates(aten.scatter.value, aten.scatter_.value, aten.scatter.value_out)
def scatter_value(p: Planner, x: Spec, dim: int, index: Spec, value: Number) -> None:
    indexed.scatter(p, _elements(x, dim, index), scalar_for(p, value, x.dtype))


@_updates(aten.scatter.src, aten.scatter_.src, aten.scatter.src_out)
def scatter(p: Planner, x: Spec, dim: int, index: Spec, source: Spec) -> None:
    selection = _elements(x, dim, index)
    indexed.scatter(p, selection, _covering(selection, source))


@_updates(aten.scatter_add.default, aten.scatter_add_.default, aten.scatter_add.out)
def scatter_add(p: Planner, x: Spec, dim: int, index: Spec, source: Spec) -> None:
    selection = _elements(x, dim, index)
    _reduce(p, selection, _covering(selection, source), "sum")


@_updates(aten.scatter.reduce, aten.scatter_.reduce, aten.scatter.reduce_out)
@_updates(aten.scatter.value_reduce, aten.scatter_.value_reduce, aten.scatter.value_reduce_out)
def scatter_with_reduce(p: Planner, x: Spec, dim: int, index: Spec, source: Spec | Number, name: str) -> None:
    if name not in ("add", "multiply"):
        raise Decline("the reduction is unknown")
    if name == "multiply" and not x.dtype.is_floating_point:
        raise Decline("PyTorch's devices differ on whether this multiplies integers")
    selection = _elements(x, dim, index)
    terms = _covering(selection, source) if isinstance(source, Spec) else scalar_for(p, source, x.dtype)
    _reduce(p, selection, terms, "sum" if name == "add" else "prod")


@_updates(aten.scatter_reduce.two, aten.scatter_reduce_.two, aten.scatter_reduce.two_out)
def scatter_reduce(p: Planner, x: Spec, dim: int, index: Spec, source: Spec, name: str, include_self: bool) -> None:
    require_dtypes([x], dtypes.NUMERIC)
    lowest, highest = dtypes.value_range(x.dtype)
    identity = {"sum": 0, "mean": 0, "prod": 1, "amax": lowest, "amin": highest}.get(name)
    if identity is None:
        raise Decline("the reduction is unknown")
    selection = _elements(x, dim, index)
    if not include_self:
        indexed.scatter(p, selection, _constant(identity, x.dtype))
    _reduce(p, selection, _covering(selection, source), "sum" if name == "mean" else name)
    if name == "mean":
        counts = fill(p, p.empty(x.shape, x.dtype), int(include_self))  # PyTorch also counts in the tensor's dtype
        _reduce(p, _elements(counts, dim, index), _constant(1, x.dtype), "sum")
        mean_of(p, x, counts, out=InPlace(x))


@formula(dtypes.NUMERIC)
def mean_of(total: Value, count: Value) -> Value:
    """Integers round down."""
    count = tl.where(count == 0, 1, count)
    if total.dtype.is_floating():
        mean = tm.divide(total, count)
    else:
        mean = total // count - (total % count < 0).to(count.dtype)
    return mean


def _reduce(p: Planner, selection: indexed.Selection, source: Spec | Scalar, reduction: str) -> None:
    if reduction == "sum":
        indexed.scatter(p, selection, source, _constant(1, selection.table.dtype))
    else:
        indexed.scatter_by(p, selection, source, reduction)


def _constant(value: float, dtype: torch.dtype) -> Scalar:
    return Scalar(value, dtypes.argument_dtype(dtype))


def _covering(selection: indexed.Selection, source: Spec) -> Spec:
    """The part of a scatter's source that lies under the index."""
    source, shape = at_least_1d(source), selection.shape
    if source.dtype is not selection.table.dtype:
        raise Decline("the tensors' dtypes differ")
    if len(source.shape) != len(shape) or any([have < need for have, need in zip(source.shape, shape)]):
        raise Decline("the source does not cover the index")
    return view(source, shape, source.strides)


@_updates(aten.index_add.default, aten.index_add_.default, aten.index_add.out)
def index_add(p: Planner, x: Spec, dim: int, index: Spec, source: Spec, alpha: Number) -> None:
    selection = _slices(x, dim, index)
    if source.dtype is not x.dtype or not dtypes.can_cast(alpha.dtype, x.dtype):
        raise Decline("the source or alpha is of another dtype than the tensor")
    if source.shape != (selection.shape if x.shape else ()):
        raise Decline("the source's shape is not that of the indexed slices")
    indexed.scatter(p, selection, at_least_1d(source), scalar_for(p, alpha, x.dtype))


@_updates(aten.index_copy.default, aten.index_copy_.default, aten.index_copy.out)
def index_copy(p: Planner, x: Spec, dim: int, index: Spec, source: Spec) -> None:
    selection, source = _slices(x, dim, _int64(index)), at_least_1d(source)
    if source.dtype is not x.dtype or source.shape != selection.shape:
        raise Decline("the source's shape or dtype is not that of the indexed slices")
    indexed.scatter(p, selection, source)


# The functional forms only call `clone` and these.
@op(aten.index_fill_.int_Scalar, aten.index_fill_.int_Tensor, host_scalars=["value"])
def index_fill_(p: Planner, x: Spec, dim: int, index: Spec, value: Spec | Number) -> Spec:
    selection = _slices(result_for(p, InPlace(x), x.shape, x.dtype), dim, _int64(index))._replace(wrap=True)
    if isinstance(value, Number):
        indexed.scatter(p, selection, scalar_for(p, value, x.dtype))
    elif value.shape or value.dtype is not x.dtype:
        raise Decline("the value is not 0-d, or has another dtype")
    else:
        indexed.scatter(p, selection, view(value, selection.shape, (0,) * len(selection.shape)))
    return x


def _int64(index: Spec) -> Spec:
    if index.dtype is not torch.int64:
        raise Decline("the index is not int64")
    return index


def _slices(x: Spec, dim: int, index: Spec) -> indexed.Selection:
    if len(index.shape) > 1 or (not x.shape and index.numel != 1):
        raise Decline("the index is not a vector that suits the tensor")
    return indexed.slices(at_least_1d(x), wrap_dim(dim, len(x.shape)), at_least_1d(index))


def _elements(x: Spec, dim: int, index: Spec) -> indexed.Selection:
    return indexed.elements(at_least_1d(x), wrap_dim(dim, len(x.shape)), at_least_1d(index))
