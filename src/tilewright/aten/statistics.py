"""Variances, vector norms and logsumexp."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice

from tilewright.core import Decline, Planner, Scalar, Spec, op
from tilewright.core.dtypes import ALL, FLOATS, compute_dtype
from tilewright.kernels import reduction
from tilewright.kernels.lang import math as tm
from tilewright.kernels.lang import states
from tilewright.kernels.pointwise.formula import require_dtypes
from tilewright.kernels.reduction import Dims, Reduction, reduced_dims, reduced_shape, result

aten = torch.ops.aten


@triton.jit
def one_sample(values: tl.tuple, position: tl.tensor, params: tl.tuple) -> tl.tuple:
    x = values[0]
    return tl.full((), 1, x.dtype), x, x - x  # an infinity's spread is NaN


@triton.jit
def spread_and_mean(state: tl.tuple, params: tl.tuple) -> tl.tuple:
    variance = tm.divide(state[2], params[0])
    return tm.sqrt(variance) if params[1] else variance, state[1]


def _spread(
    root: bool, outputs: int, p: Planner, x: Spec, dims: Dims, correction: float | None, keepdim: bool, out: Any = None
) -> Any:
    require_dtypes([x], FLOATS)
    dims = reduced_dims(x, dims)
    freedom = math.prod([x.shape[dim] for dim in dims]) - (1 if correction is None else correction)
    if not freedom > 0 or x.numel == 0:
        raise Decline("there are no degrees of freedom, of which PyTorch warns")
    results = [result(p, out, reduced_shape(x, dims, keepdim), x.dtype) for _ in range(outputs)]
    state = compute_dtype(x.dtype)
    kind = Reduction(states.moments, one_sample, spread_and_mean)
    params = (Scalar(freedom, state), tl.constexpr(root))
    reduction.launch(p, kind, results, [x], dims, (x.dtype,), (Scalar(0, state),) * 3, params)
    return tuple(results)


op(aten.var.correction, aten.var.correction_out, static=["correction"], accumulates=True)(partial(_spread, False, 1))
op(aten.std.correction, aten.std.correction_out, static=["correction"], accumulates=True)(partial(_spread, True, 1))
op(aten.var_mean.correction, static=["correction"], accumulates=True)(partial(_spread, False, 2))
op(aten.std_mean.correction, static=["correction"], accumulates=True)(partial(_spread, True, 2))


@triton.jit
def norm_term(values: tl.tuple, position: tl.tensor, params: tl.tuple) -> tl.tuple:
    x = values[0]
    if params[0] == "count":
        term = (x != 0).to(x.dtype)
    elif params[0] == "square":
        term = x * x
    elif params[0] == "power":
        term = libdevice.pow(tl.abs(x), params[1])
    else:
        term = tl.abs(x)
    return (term,)


@triton.jit
def norm_root(state: tl.tuple, params: tl.tuple) -> tl.tuple:
    total = state[0]
    if params[0] == "square":
        total = tm.sqrt(total)
    elif params[0] == "power":
        total = libdevice.pow(total, tm.reciprocal(params[1]))
    return (total,)


def norm_reduction(x: Spec, order: float, dtype: torch.dtype | None) -> tuple[Reduction, torch.dtype, Scalar, Any]:
    """The norm's reduction, result dtype, start value and params."""
    dtype = dtype or x.dtype
    if x.dtype not in FLOATS or dtype not in FLOATS or torch.promote_types(x.dtype, dtype) is not dtype:
        raise Decline("the dtype is not a float, or narrows the input")
    if x.numel == 0 and not 0 <= order < math.inf:
        raise Decline("the reduction has no value for no elements")
    state = compute_dtype(dtype)
    combine = {math.inf: states.largest, -math.inf: states.smallest}.get(order, states.add)
    term = {0: "count", 1: "size", 2: "square", math.inf: "size", -math.inf: "size"}.get(order, "power")
    start = Scalar(math.inf if order == -math.inf else 0, state)
    return Reduction(combine, norm_term, norm_root), dtype, start, (tl.constexpr(term), Scalar(order, state))


@op(aten.linalg_vector_norm.default, aten.linalg_vector_norm.out, static=["ord"], accumulates=True)
def vector_norm(
    p: Planner, x: Spec, order: float, dims: Dims, keepdim: bool, dtype: torch.dtype | None, out: Spec | None = None
) -> Spec:
    dims = reduced_dims(x, dims)
    if order and all([x.shape[dim] == 1 for dim in dims]):
        order = 1  # one element's norm is its size, even where its square overflows
    kind, dtype, start, params = norm_reduction(x, order, dtype)
    out = result(p, out, reduced_shape(x, dims, keepdim), dtype)
    reduction.launch(p, kind, [out], [x], dims, (dtype,), (start,), params)
    return out


@triton.jit
def one_exponential(values: tl.tuple, position: tl.tensor, params: tl.tuple) -> tl.tuple:
    return values[0], tl.full((), 1, values[0].dtype)


@triton.jit
def logarithm(state: tl.tuple, params: tl.tuple) -> tl.tuple:
    return (state[0] + libdevice.log(state[1]),)


@op(aten.logsumexp.default, accumulates=True)
def logsumexp(p: Planner, x: Spec, dims: Dims, keepdim: bool) -> Spec:
    require_dtypes([x], ALL)
    if dims == ():
        raise Decline("no dimension is given")
    dims, dtype = reduced_dims(x, dims), x.dtype if x.dtype in FLOATS else p.policy.default_dtype
    out, state = p.empty(reduced_shape(x, dims, keepdim), dtype), compute_dtype(dtype)
    kind = Reduction(states.exponentials, one_exponential, logarithm)
    reduction.launch(p, kind, [out], [x], dims, (dtype,), (Scalar(-math.inf, state), Scalar(0, state)))
    return out
