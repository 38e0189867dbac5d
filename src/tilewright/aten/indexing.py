"""index_select, gather, scatter, scatter_add and index_add."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from tilewright.aten.copies import convert
from tilewright.compat import OpOverload
from tilewright.core import Decline, Number, Planner, Scalar, Spec, dtypes, op
from tilewright.kernels.movement import indexed
from tilewright.kernels.movement.views import at_least_1d, scalar_for, view, wrap_dim
from tilewright.kernels.pointwise.formula import InPlace, result_for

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
def scatter(p: Planner, x: Spec, dim: int, index: Spec, source: Spec, scale: Scalar | None = None) -> None:
    selection, source = _elements(x, dim, index), at_least_1d(source)
    shape = selection.shape
    if source.dtype is not x.dtype:
        raise Decline("the tensors' dtypes differ")
    if len(source.shape) != len(shape) or any([have < need for have, need in zip(source.shape, shape)]):
        raise Decline("the source does not cover the index")
    indexed.scatter(p, selection, view(source, shape, source.strides), scale)


@_updates(aten.scatter_add.default, aten.scatter_add_.default, aten.scatter_add.out)
def scatter_add(p: Planner, x: Spec, dim: int, index: Spec, source: Spec) -> None:
    scatter(p, x, dim, index, source, Scalar(1, dtypes.argument_dtype(x.dtype)))


@_updates(aten.index_add.default, aten.index_add_.default, aten.index_add.out)
def index_add(p: Planner, x: Spec, dim: int, index: Spec, source: Spec, alpha: Number) -> None:
    selection = _slices(x, dim, index)
    if source.dtype is not x.dtype or not dtypes.can_cast(alpha.dtype, x.dtype):
        raise Decline("the source or alpha is of another dtype than the tensor")
    if source.shape != (selection.shape if x.shape else ()):
        raise Decline("the source's shape is not that of the indexed slices")
    indexed.scatter(p, selection, at_least_1d(source), scalar_for(p, alpha, x.dtype))


def _slices(x: Spec, dim: int, index: Spec) -> indexed.Selection:
    if len(index.shape) > 1 or (not x.shape and index.numel != 1):
        raise Decline("the index is not a vector that suits the tensor")
    return indexed.slices(at_least_1d(x), wrap_dim(dim, len(x.shape)), at_least_1d(index))


def _elements(x: Spec, dim: int, index: Spec) -> indexed.Selection:
    return indexed.elements(at_least_1d(x), wrap_dim(dim, len(x.shape)), at_least_1d(index))
