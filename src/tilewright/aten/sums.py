"""Sums, means, products, dot products, any and all."""

from __future__ import annotations

import math
from functools import partial

import torch
import triton
import triton.language as tl

from tilewright.core import Decline, Planner, Scalar, Spec, op
from tilewright.core.dtypes import ALL, FLOATS, INTEGRAL, compute_dtype
from tilewright.kernels import reduction
from tilewright.kernels.lang import states
from tilewright.kernels.pointwise.formula import require_dtypes, result_for
from tilewright.kernels.reduction import Dims, Reduction, reduced_dims, reduced_shape

aten = torch.ops.aten


@triton.jit
def multiply(a: tl.tensor, b: tl.tensor) -> tl.tuple:
    return (a * b,)


@triton.jit
def scaled(state: tl.tuple, params: tl.tuple) -> tl.tuple:
    (total,) = state
    (factor,) = params
    return (total * factor,)


@triton.jit
def nan_as_zero(values: tl.tuple, position: tl.tensor, params: tl.tuple) -> tl.tuple:
    (x,) = values
    return (tl.where(x == x, x, 0),)


@triton.jit
def product_of_pair(values: tl.tuple, position: tl.tensor, params: tl.tuple) -> tl.tuple:
    return (values[0] * values[1],)


SUM, MEAN, PRODUCT = Reduction(states.add), Reduction(states.add, finish=scaled), Reduction(multiply)
NAN_SUM, DOT = Reduction(states.add, nan_as_zero), Reduction(states.add, product_of_pair)


def _accumulate(
    kind: Reduction, p: Planner, x: Spec, dims: Dims, keepdim: bool, dtype: torch.dtype | None, out: Spec | None = None
) -> Spec:
    dtype = dtype or (torch.int64 if x.dtype in INTEGRAL else x.dtype)
    if x.dtype not in ALL or dtype not in (FLOATS if kind is MEAN else ALL):
        raise Decline("the dtype is not served")
    dims = reduced_dims(x, dims)
    out = result_for(p, out, reduced_shape(x, dims, keepdim), dtype)
    state = compute_dtype(dtype) if dtype in FLOATS else torch.int64
    params = (mean_factor(math.prod([x.shape[dim] for dim in dims]), state),) if kind is MEAN else ()
    reduction.launch(p, kind, [out], [x], dims, (dtype,), (Scalar(int(kind is PRODUCT), state),), params)
    return out


def mean_factor(count: int, dtype: torch.dtype) -> Scalar:
    return Scalar(1 / count if count else math.nan, dtype)


def _over_all(kind: Reduction, p: Planner, x: Spec, dtype: torch.dtype | None, out: Spec | None = None) -> Spec:
    return _accumulate(kind, p, x, None, False, dtype, out)


op(aten.sum.dim_IntList, aten.sum.IntList_out, accumulates=True)(partial(_accumulate, SUM))
op(aten.mean.dim, aten.mean.out, accumulates=True)(partial(_accumulate, MEAN))
op(aten.prod.dim_int, aten.prod.int_out, accumulates=True)(partial(_accumulate, PRODUCT))
op(aten.sum.default, accumulates=True)(partial(_over_all, SUM))
op(aten.mean.default, aten.mean.dtype_out, accumulates=True)(partial(_over_all, MEAN))
op(aten.prod.default, accumulates=True)(partial(_over_all, PRODUCT))


@op(aten.nansum.default, aten.nansum.out, accumulates=True)
def nansum(p: Planner, x: Spec, dims: Dims, keepdim: bool, dtype: torch.dtype | None, out: Spec | None = None) -> Spec:
    if x.dtype in FLOATS and dtype not in (None, *FLOATS):
        raise Decline("NaN has no value in the result's dtype")
    return _accumulate(NAN_SUM if x.dtype in FLOATS else SUM, p, x, dims, keepdim, dtype, out)


@op(aten.dot.default, aten.vdot.default, accumulates=True)
def dot(p: Planner, x: Spec, y: Spec) -> Spec:
    require_dtypes([x], FLOATS)
    if len(x.shape) != 1 or (x.shape, x.dtype) != (y.shape, y.dtype):
        raise Decline("the tensors are not vectors of one length and dtype")
    out = p.empty((), x.dtype)
    reduction.launch(p, DOT, [out], [x, y], [0], (x.dtype,) * 2, (Scalar(0, compute_dtype(x.dtype)),))
    return out


def _any_or_all(
    is_all: bool, p: Planner, x: Spec, dims: Dims = None, keepdim: bool = False, out: Spec | None = None
) -> Spec:
    require_dtypes([x], ALL)
    dims = [] if dims == () else reduced_dims(x, dims)  # unlike other reductions, any and all reduce nothing here
    out = result_for(p, out, reduced_shape(x, dims, keepdim), torch.uint8 if x.dtype is torch.uint8 else torch.bool)
    kind = Reduction(states.minimum if is_all else states.maximum)
    reduction.launch(p, kind, [out], [x], dims, (torch.bool,), (Scalar(int(is_all), torch.int32),))
    return out


for _packet, _is_all in [(aten.any, False), (aten.all, True)]:
    op(_packet.default, _packet.dim, _packet.dims, _packet.out, _packet.dims_out)(partial(_any_or_all, _is_all))
    op(_packet.all_out)(lambda p, x, out, is_all=_is_all: _any_or_all(is_all, p, x, out=out))
