"""The largest and smallest values, and where they first stand. NaN beats every number."""

from __future__ import annotations

import math
from functools import partial

import torch
import triton
import triton.language as tl

from tilewright.core import Decline, Planner, Scalar, Spec, op
from tilewright.core.dtypes import ALL, FLOATS, NUMERIC, compute_dtype
from tilewright.kernels import reduction
from tilewright.kernels.lang import states
from tilewright.kernels.pointwise.formula import require_dtypes
from tilewright.kernels.reduction import Dims, Reduction, reduced_dims, reduced_shape, require_elements, result

aten = torch.ops.aten


@triton.jit
def with_position(values: tl.tuple, position: tl.tensor, params: tl.tuple) -> tl.tuple:
    return values[0], position


@triton.jit
def _choose(ahead: tl.tensor, a: tl.tensor, at_a: tl.tensor, b: tl.tensor, at_b: tl.tensor) -> tl.tuple:
    """`ahead` says that b beats a as a number."""
    tied = (a == b) | ((a != a) & (b != b))
    take = ahead | ((b != b) & (a == a)) | (tied & (at_b < at_a))
    return tl.where(take, b, a), tl.where(take, at_b, at_a)


@triton.jit
def argmax(a: tl.tensor, at_a: tl.tensor, b: tl.tensor, at_b: tl.tensor) -> tl.tuple:
    return _choose(b > a, a, at_a, b, at_b)


@triton.jit
def argmin(a: tl.tensor, at_a: tl.tensor, b: tl.tensor, at_b: tl.tensor) -> tl.tuple:
    return _choose(b < a, a, at_a, b, at_b)


@triton.jit
def argmax_step(a: tl.tensor, at_a: tl.tensor, b: tl.tensor, at_b: tl.tensor) -> tl.tuple:
    stay = (b <= a) | (a != a)
    return tl.where(stay, a, b), tl.where(stay, at_a, at_b)


@triton.jit
def argmin_step(a: tl.tensor, at_a: tl.tensor, b: tl.tensor, at_b: tl.tensor) -> tl.tuple:
    stay = (b >= a) | (a != a)
    return tl.where(stay, a, b), tl.where(stay, at_a, at_b)


@triton.jit
def position_first(state: tl.tuple, params: tl.tuple) -> tl.tuple:
    return state[1], state[0]


# A step keeps the start state against an equal value. Its position, 0, is right if no other value beats it.
_LOCATE = {
    True: Reduction(argmax, with_position, position_first, argmax_step, positional=True),
    False: Reduction(argmin, with_position, position_first, argmin_step, positional=True),
}


def _worst(x: Spec, largest: bool) -> Scalar:
    if x.dtype in FLOATS:
        return Scalar(-math.inf if largest else math.inf, compute_dtype(x.dtype))
    state = torch.int64 if x.dtype is torch.int64 else torch.int32
    return Scalar(torch.iinfo(state).min if largest else torch.iinfo(state).max, state)


def _value(
    largest: bool, p: Planner, x: Spec, dims: Dims = None, keepdim: bool = False, out: Spec | None = None
) -> Spec:
    require_dtypes([x], ALL)
    dims = reduced_dims(x, dims)
    require_elements(x, dims)
    out = result(p, out, reduced_shape(x, dims, keepdim), x.dtype)
    kind = Reduction(states.largest if largest else states.smallest)
    reduction.launch(p, kind, [out], [x], dims, (x.dtype,), (_worst(x, largest),), any_order=True)
    return out


def _locate(largest: bool, p: Planner, x: Spec, dims: list[int], outputs: list[Spec]) -> None:
    require_elements(x, dims)
    position = Scalar(0, torch.int32 if math.prod([x.shape[dim] for dim in dims]) < 2**31 else torch.int64)
    reduction.launch(
        p, _LOCATE[largest], outputs, [x], dims, (x.dtype,), (_worst(x, largest), position), any_order=True
    )


def _position(largest: bool, p: Planner, x: Spec, dim: int | None, keepdim: bool, out: Spec | None = None) -> Spec:
    require_dtypes([x], NUMERIC)
    dims = reduced_dims(x, dim)
    out = result(p, out, reduced_shape(x, dims, keepdim), torch.int64)
    _locate(largest, p, x, dims, [out])
    return out


def _value_and_position(
    largest: bool, p: Planner, x: Spec, dim: int, keepdim: bool, values: Spec | None = None, indices: Spec | None = None
) -> tuple[Spec, Spec]:
    require_dtypes([x], ALL)
    dims = reduced_dims(x, dim)
    shape = reduced_shape(x, dims, keepdim)
    values, indices = result(p, values, shape, x.dtype), result(p, indices, shape, torch.int64)
    if values.strides != indices.strides:
        raise Decline("the two outputs' strides differ")
    _locate(largest, p, x, dims, [indices, values])
    return values, indices


for _largest, _name in [(True, "max"), (False, "min")]:
    _plain, _arg, _over_dims = (getattr(aten, prefix + _name) for prefix in ("", "arg", "a"))
    op(_plain.default, _over_dims.default, _over_dims.out)(partial(_value, _largest))
    op(_plain.unary_out)(lambda p, x, out, largest=_largest: _value(largest, p, x, out=out))
    op(_plain.dim, getattr(_plain, f"dim_{_name}"))(partial(_value_and_position, _largest))
    op(_arg.default, _arg.out)(partial(_position, _largest))
