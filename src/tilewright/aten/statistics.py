"""Variances, vector norms and logsumexp."""

from __future__ import annotations

import math
from functools import partial
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice

from tilewright.core import Decline, Planner, Scalar, Spec, op
from tilewright.core.dtypes import ALL, FLOATS, compute_dtype
from tilewright.kernels import reduction
from tilewright.kernels.lang import math as tm
from tilewright.kernels.lang import states
from tilewright.kernels.pointwise.formula import require_dtypes, result_for
from tilewright.kernels.reduction import Dims, Reduction, reduced_dims, reduced_shape

aten = torch.ops.aten


class _VarianceParams(NamedTuple):
    divisor: Any  # the degrees of freedom
    take_sqrt: Any  # constexpr


class _NormParams(NamedTuple):
    kind: Any  # constexpr: "count", "abs", "square" or "power"
    order: Any


@triton.jit
def welford_state(values: tl.tuple, position: tl.tensor, params: tl.tuple) -> tl.tuple:
    (x,) = values
    return tl.full((), 1, x.dtype), x, x - x  # m2 is NaN for an infinite x, as PyTorch's variance is


@triton.jit
def variance_and_mean(state: tl.tuple, params: _VarianceParams) -> tl.tuple:
    _, mean, m2 = state
    variance = tm.divide(m2, params.divisor)
    return tm.sqrt(variance) if params.take_sqrt else variance, mean


def _variance(
    sqrt: bool, outputs: int, p: Planner, x: Spec, dims: Dims, correction: float | None, keepdim: bool, out: Any = None
) -> Any:
    require_dtypes([x], FLOATS)
    dims = reduced_dims(x, dims)
    freedom = math.prod([x.shape[dim] for dim in dims]) - (1 if correction is None else correction)
    if not freedom > 0 or x.numel == 0:
        raise Decline("there are no degrees of freedom, of which PyTorch warns")
    results = [result_for(p, out, reduced_shape(x, dims, keepdim), x.dtype) for _ in range(outputs)]
    state = compute_dtype(x.dtype)
    kind = Reduction(states.welford, welford_state, variance_and_mean)
    params = _VarianceParams(Scalar(freedom, state), tl.constexpr(sqrt))
    reduction.launch(p, kind, results, [x], dims, (x.dtype,), (Scalar(0, state),) * 3, params)
    return tuple(results)


_variance_op = partial(op, static=["correction"], accumulates=True)
_variance_op(aten.var.correction, aten.var.correction_out)(partial(_variance, False, 1))
_variance_op(aten.std.correction, aten.std.correction_out)(partial(_variance, True, 1))
_variance_op(aten.var_mean.correction)(partial(_variance, False, 2))
_variance_op(aten.std_mean.correction)(partial(_variance, True, 2))


@triton.jit
def norm_term(values: tl.tuple, position: tl.tensor, params: _NormParams) -> tl.tuple:
    (x,) = values
    if params.kind == "count":
        term = (x != 0).to(x.dtype)
    elif params.kind == "square":
        term = x * x
    elif params.kind == "power":
        term = libdevice.pow(tl.abs(x), params.order)
    else:
        term = tl.abs(x)
    return (term,)


@triton.jit
def norm_root(state: tl.tuple, params: _NormParams) -> tl.tuple:
    (total,) = state
    if params.kind == "square":
        total = tm.sqrt(total)
    elif params.kind == "power":
        total = libdevice.pow(total, tm.reciprocal(params.order))
    return (total,)


def norm_reduction(x: Spec, order: float, dtype: torch.dtype | None) -> tuple[Reduction, torch.dtype, Scalar, Any]:
    """Returns the norm's reduction, result dtype, start value and params."""
    dtype = dtype or x.dtype
    if x.dtype not in FLOATS or dtype not in FLOATS or torch.promote_types(x.dtype, dtype) is not dtype:
        raise Decline("the dtype is not a float, or narrows the input")
    if x.numel == 0 and not 0 <= order < math.inf:
        raise Decline("the reduction has no value for no elements")
    state = compute_dtype(dtype)
    combine = {math.inf: states.maximum, -math.inf: states.minimum}.get(order, states.add)
    term = {0: "count", 1: "abs", 2: "square", math.inf: "abs", -math.inf: "abs"}.get(order, "power")
    start = Scalar(math.inf if order == -math.inf else 0, state)
    return Reduction(combine, norm_term, norm_root), dtype, start, _NormParams(tl.constexpr(term), Scalar(order, state))


@op(aten.linalg_vector_norm.default, aten.linalg_vector_norm.out, static=["ord"], accumulates=True)
def vector_norm(
    p: Planner, x: Spec, order: float, dims: Dims, keepdim: bool, dtype: torch.dtype | None, out: Spec | None = None
) -> Spec:
    dims = reduced_dims(x, dims)
    if order and all([x.shape[dim] == 1 for dim in dims]):
        order = 1  # the norm of one element is its absolute value, even if its square would overflow
    kind, dtype, start, params = norm_reduction(x, order, dtype)
    out = result_for(p, out, reduced_shape(x, dims, keepdim), dtype)
    reduction.launch(p, kind, [out], [x], dims, (dtype,), (start,), params)
    return out


@triton.jit
def logsumexp_state(values: tl.tuple, position: tl.tensor, params: tl.tuple) -> tl.tuple:
    (x,) = values
    return x, tl.full((), 1, x.dtype)


@triton.jit
def logsumexp_finish(state: tl.tuple, params: tl.tuple) -> tl.tuple:
    maximum, sum_exp = state
    return (maximum + libdevice.log(sum_exp),)


@op(aten.logsumexp.default, accumulates=True)
def logsumexp(p: Planner, x: Spec, dims: Dims, keepdim: bool) -> Spec:
    require_dtypes([x], ALL)
    if dims == ():
        raise Decline("no dimension is given")
    dims, dtype = reduced_dims(x, dims), x.dtype if x.dtype in FLOATS else p.policy.default_dtype
    out, state = p.empty(reduced_shape(x, dims, keepdim), dtype), compute_dtype(dtype)
    kind = Reduction(states.online_softmax, logsumexp_state, logsumexp_finish)
    reduction.launch(p, kind, [out], [x], dims, (dtype,), (Scalar(-math.inf, state), Scalar(0, state)))
    return out
