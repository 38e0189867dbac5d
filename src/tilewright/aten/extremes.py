"""max, min, aminmax, argmax and argmin. NaN wins over every number, and ties go to the first position."""

from __future__ import annotations

import math
from functools import partial

import torch
import triton
import triton.language as tl

from tilewright.core import Decline, Planner, Scalar, Spec, op
from tilewright.core.dtypes import ALL, FLOATS, NUMERIC, compute_dtype, value_range
from tilewright.kernels import reduction
from tilewright.kernels.lang import math as tm
from tilewright.kernels.lang import states
from tilewright.kernels.pointwise.formula import require_dtypes, result_for
from tilewright.kernels.reduction import Dims, Reduction, reduced_dims, reduced_shape, require_elements

aten = torch.ops.aten


@triton.jit
def with_position(values: tl.tuple, position: tl.tensor, params: tl.tuple) -> tl.tuple:
    (x,) = values
    return x, position


@triton.jit
def _choose(b_wins: tl.tensor, a: tl.tensor, at_a: tl.tensor, b: tl.tensor, at_b: tl.tensor) -> tl.tuple:
    """`b_wins` compares the two values alone. This adds the rules for NaN and for ties."""
    tied = (a == b) | ((a != a) & (b != b))
    take_b = b_wins | ((b != b) & (a == a)) | (tied & (at_b < at_a))
    return tl.where(take_b, b, a), tl.where(take_b, at_b, at_a)


@triton.jit
def argmax(a: tl.tensor, at_a: tl.tensor, b: tl.tensor, at_b: tl.tensor) -> tl.tuple:
    return _choose(b > a, a, at_a, b, at_b)


@triton.jit
def argmin(a: tl.tensor, at_a: tl.tensor, b: tl.tensor, at_b: tl.tensor) -> tl.tuple:
    return _choose(b < a, a, at_a, b, at_b)


@triton.jit
def argmax_step(a: tl.tensor, at_a: tl.tensor, b: tl.tensor, at_b: tl.tensor) -> tl.tuple:
    keep_a = (b <= a) | (a != a)
    return tl.where(keep_a, a, b), tl.where(keep_a, at_a, at_b)


@triton.jit
def argmin_step(a: tl.tensor, at_a: tl.tensor, b: tl.tensor, at_b: tl.tensor) -> tl.tuple:
    keep_a = (b >= a) | (a != a)
    return tl.where(keep_a, a, b), tl.where(keep_a, at_a, at_b)


@triton.jit
def position_first(state: tl.tuple, params: tl.tuple) -> tl.tuple:
    value, position = state
    return position, value


# A step keeps the start state on a tie. Its position of 0 is then right, as every element equals the start value.
_ARG_REDUCTIONS = {
    True: Reduction(argmax, with_position, position_first, argmax_step, positional=True),
    False: Reduction(argmin, with_position, position_first, argmin_step, positional=True),
}


def _identity(x: Spec, largest: bool) -> Scalar:
    integer_state = torch.int64 if x.dtype is torch.int64 else torch.int32
    state = compute_dtype(x.dtype) if x.dtype in FLOATS else integer_state
    lowest, highest = value_range(state)
    return Scalar(lowest if largest else highest, state)


def value_reduction(x: Spec, largest: bool) -> tuple[Reduction, Scalar]:
    """Returns the reduction to the largest or the smallest value, and its start."""
    return Reduction(states.maximum if largest else states.minimum), _identity(x, largest)


def _value(
    largest: bool, p: Planner, x: Spec, dims: Dims = None, keepdim: bool = False, out: Spec | None = None
) -> Spec:
    require_dtypes([x], ALL)
    dims = reduced_dims(x, dims)
    require_elements(x, dims)
    out = result_for(p, out, reduced_shape(x, dims, keepdim), x.dtype)
    kind, start = value_reduction(x, largest)
    reduction.launch(p, kind, [out], [x], dims, (x.dtype,), (start,), any_order=True)
    return out


@triton.jit
def as_range(values: tl.tuple, position: tl.tensor, params: tl.tuple) -> tl.tuple:
    return values[0], values[0]


@triton.jit
def min_and_max(low_a: tl.tensor, high_a: tl.tensor, low_b: tl.tensor, high_b: tl.tensor) -> tl.tuple:
    return tm.minimum(low_a, low_b), tm.maximum(high_a, high_b)


@op(aten.aminmax.default, aten.aminmax.out)
def aminmax(p: Planner, x: Spec, dim: int | None, keepdim: bool, *outs: Spec) -> tuple[Spec, ...]:
    require_dtypes([x], ALL)
    if keepdim and dim is None:
        raise Decline("with keepdim and no dim, the results' shape depends on PyTorch's back end")
    dims = reduced_dims(x, dim)
    require_elements(x, dims)
    results = [result_for(p, out, reduced_shape(x, dims, keepdim), x.dtype) for out in outs or (None, None)]
    if results[0].strides != results[1].strides:
        raise Decline("the two outputs' strides differ")
    start = _identity(x, largest=False), _identity(x, largest=True)
    reduction.launch(p, Reduction(min_and_max, as_range), results, [x], dims, (x.dtype,), start, any_order=True)
    return tuple(results)


def _launch_arg(largest: bool, p: Planner, x: Spec, dims: list[int], outputs: list[Spec]) -> None:
    require_elements(x, dims)
    position = Scalar(0, torch.int32 if math.prod([x.shape[dim] for dim in dims]) < 2**31 else torch.int64)
    start = (_identity(x, largest), position)
    reduction.launch(p, _ARG_REDUCTIONS[largest], outputs, [x], dims, (x.dtype,), start, any_order=True)


def _position(largest: bool, p: Planner, x: Spec, dim: int | None, keepdim: bool, out: Spec | None = None) -> Spec:
    require_dtypes([x], NUMERIC)
    dims = reduced_dims(x, dim)
    out = result_for(p, out, reduced_shape(x, dims, keepdim), torch.int64)
    _launch_arg(largest, p, x, dims, [out])
    return out


def value_and_position(
    largest: bool, p: Planner, x: Spec, dim: int, keepdim: bool, values: Spec | None = None, indices: Spec | None = None
) -> tuple[Spec, Spec]:
    require_dtypes([x], ALL)
    dims = reduced_dims(x, dim)
    shape = reduced_shape(x, dims, keepdim)
    values, indices = result_for(p, values, shape, x.dtype), result_for(p, indices, shape, torch.int64)
    if values.strides != indices.strides:
        raise Decline("the two outputs' strides differ")
    _launch_arg(largest, p, x, dims, [indices, values])
    return values, indices


for _largest, _name in [(True, "max"), (False, "min")]:
    _plain, _arg, _over_dims = (getattr(aten, prefix + _name) for prefix in ("", "arg", "a"))
    op(_plain.default, _over_dims.default, _over_dims.out)(partial(_value, _largest))
    op(_plain.unary_out)(lambda p, x, out, largest=_largest: _value(largest, p, x, out=out))
    op(_plain.dim, getattr(_plain, f"dim_{_name}"))(partial(value_and_position, _largest))
    op(_arg.default, _arg.out)(partial(_position, _largest))
