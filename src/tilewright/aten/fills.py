"""Fills, constant factories and ranges. The value is a kernel argument, so a new value never needs a compile."""

from __future__ import annotations

import math
from typing import Any

import torch
import triton
import triton.language as tl

from tilewright.aten.copies import convert, empty_like, refuse_pinning
from tilewright.core import Decline, Number, Planner, Scalar, Spec, dtypes, op
from tilewright.core.dtypes import ALL, CASTABLE, FLOATS, NUMERIC
from tilewright.core.sizes import minimum
from tilewright.core.spec import Shape
from tilewright.kernels.hints import INT32_REACH
from tilewright.kernels.lang import math as tm
from tilewright.kernels.lang.casts import round_to
from tilewright.kernels.pointwise import InPlace, Value, tiling
from tilewright.kernels.pointwise.formula import output_for, require_dtypes
from tilewright.kernels.views import checked_shape, scalar_for

aten = torch.ops.aten


# A factory's trailing arguments are its dtype, layout, device, pin_memory and, for some, memory_format.
# Only a strided layout and the call's own device ever reach a planner.


def fill(p: Planner, out: Spec, value: Spec | Number | float) -> Spec:
    require_dtypes([out], CASTABLE)
    if isinstance(value, Spec):
        if value.shape:
            raise Decline("the value is not 0-d")
        return convert(p, out, value)
    if isinstance(value, Number):
        return convert(p, out, scalar_for(p, value, out.dtype))
    return convert(p, out, Scalar(value, dtypes.argument_dtype(out.dtype)))


@op(aten.fill_.Scalar, aten.fill_.Tensor, aten.zero_.default, host_scalars=["value"])
def fill_(p: Planner, x: Spec, value: Spec | Number | int = 0) -> Spec:
    return fill(p, output_for(p, InPlace(x), x.shape, x.dtype, None), value)


@op(aten.fill.Scalar, aten.fill.Tensor, host_scalars=["value"])
def filled(p: Planner, x: Spec, value: Spec | Number) -> Spec:
    return fill(p, empty_like(p, x, None, None), value)


@op(aten.full.default)
def full(p: Planner, shape: Shape, value: Number | int, dtype: torch.dtype | None, *options: Any) -> Spec:
    *_, pin_memory = options
    refuse_pinning(pin_memory)
    if dtype is None:
        inferred = isinstance(value, Number) and not value.dtype.is_floating_point
        dtype = value.dtype if inferred else p.policy.default_dtype  # type: ignore[union-attr]
    return fill(p, p.empty(checked_shape(shape), dtype), value)


@op(aten.full.out)
def full_out(p: Planner, shape: Shape, value: Number | int, out: Spec) -> Spec:
    return fill(p, output_for(p, out, checked_shape(shape), out.dtype, None), value)


@op(aten.full_like.default)
def full_like(p: Planner, x: Spec, value: Number | int, dtype: torch.dtype | None, *options: Any) -> Spec:
    *_, pin_memory, memory_format = options
    refuse_pinning(pin_memory)
    return fill(p, empty_like(p, x, dtype, memory_format), value)


@op(aten.new_full.default)
def new_full(p: Planner, x: Spec, shape: Shape, value: Number | int, dtype: torch.dtype | None, *options: Any) -> Spec:
    return full(p, shape, value, dtype or x.dtype, *options)


@op(aten.scalar_tensor.default)
def scalar_tensor(p: Planner, value: Number, dtype: torch.dtype | None, *options: Any) -> Spec:
    return full(p, (), value, dtype or p.policy.default_dtype, *options)


def _declare_constant(name: str, value: int) -> None:
    """Declares `zeros` or `ones`, and their variants, as `full` with a fixed value."""
    op(getattr(aten, name).default)(lambda p, shape, *rest: full(p, shape, value, *rest))
    op(getattr(aten, name).out)(lambda p, shape, out: full_out(p, shape, value, out))
    op(getattr(aten, f"{name}_like").default)(lambda p, x, *rest: full_like(p, x, value, *rest))
    op(getattr(aten, f"new_{name}").default)(lambda p, x, shape, *rest: new_full(p, x, shape, value, *rest))


_declare_constant("zeros", 0)
_declare_constant("ones", 1)


def _plan_eye(p: Planner, sides: list[int], dtype: torch.dtype, out: Spec | None = None) -> Spec:
    result = output_for(p, out, checked_shape((sides[0], sides[-1])), dtype, None)
    require_dtypes([result], ALL)
    if p.policy.mode == "fast" and result.numel > 2**20:
        raise Decline("PyTorch is quicker on a large identity matrix")
    fill(p, result, 0)
    fill(p, result._replace(shape=(minimum(*result.shape),), strides=(sum(result.strides),)), 1)
    return result


@op(aten.eye.default, aten.eye.m)
def eye(p: Planner, *args: Any) -> Spec:
    *sides, dtype, _layout, _device, pin_memory = args
    refuse_pinning(pin_memory)
    return _plan_eye(p, sides, dtype or p.policy.default_dtype)


@op(aten.eye.out, aten.eye.m_out)
def eye_out(p: Planner, *args: Any) -> Spec:
    *sides, out = args
    return _plan_eye(p, sides, out.dtype, out)


@triton.jit
def arange(position: Value, start: Value, step: Value) -> Value:
    return start + step * position


def _plan_range(p: Planner, bounds: list[float], dtype: torch.dtype | None, out: Spec | None = None) -> Spec:
    start, end, step = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]
    integral = not any(isinstance(bound, float) for bound in bounds)
    dtype = dtype or (torch.int64 if integral else p.policy.default_dtype)
    if dtype not in (NUMERIC if integral else FLOATS):
        raise Decline("the dtype cannot hold the range's kind of number")
    if not all(abs(bound) < 2**62 for bound in bounds) or step == 0 or (end < start if step > 0 else end > start):
        raise Decline("the range is unbounded or runs against its step")
    # PyTorch computes the length in integers for int64, and in float64 for every other dtype.
    length = -((start - end) // step) if dtype is torch.int64 else (float(end) - float(start)) / step
    if length >= 2**62:
        raise Decline("the result's size overflows")
    result = output_for(p, out, (math.ceil(length),), dtype, None)
    # PyTorch's CPU kernel steps float32 ranges in float64, and its GPU kernel does not.
    on_cpu = dtype is torch.float32 and p.target.device_type == "cpu"
    width = torch.float64 if on_cpu else dtypes.argument_dtype(dtype)
    inputs = (tiling.POSITION, Scalar(start, width), Scalar(step, width))
    tiling.launch(p, arange, [result], inputs, (dtype, width, width, width))
    return result


@op(
    aten.arange.default,
    aten.arange.start,
    aten.arange.start_step,
    static=["start", "end", "step"],
    sizes=["start", "end"],
)
def new_range(p: Planner, *args: Any) -> Spec:
    *bounds, dtype, _layout, _device, pin_memory = args
    refuse_pinning(pin_memory)
    return _plan_range(p, bounds, dtype)


@op(aten.arange.out, aten.arange.start_out, static=["start", "end", "step"])
def range_out(p: Planner, *args: Any) -> Spec:
    *bounds, out = args
    return _plan_range(p, bounds, out.dtype, out)


@triton.jit
def linspace(position: Value, start: Value, end: Value, steps: Value, DTYPE: tl.constexpr) -> Value:
    """Each half counts from its own end, so that both ends are exact. As in PyTorch, each operation rounds to DTYPE."""
    step = round_to(tm.divide(round_to(end - start, DTYPE), round_to(steps - 1, DTYPE)), DTYPE)
    rising = start + round_to(step * round_to(position, DTYPE), DTYPE)
    falling = end - round_to(step * round_to(steps - 1 - position, DTYPE), DTYPE)
    return tl.where(steps == 1, start, tl.where(position < steps // 2, rising, falling))


def _plan_linspace(p: Planner, ends: tuple[Number, Number], steps: int, dtype: torch.dtype, out: Spec | None) -> Spec:
    if dtype not in FLOATS:
        raise Decline(f"{dtypes.short_name(dtype)} is not served")
    if not 0 <= steps <= INT32_REACH:
        raise Decline("the number of steps is negative, or passes 2**31")
    result = output_for(p, out, (steps,), dtype, None)
    first, last = [scalar_for(p, end, dtype) for end in ends]
    inputs = (tiling.POSITION, first, last, Scalar(steps, torch.int32))
    rounded_to = dtype, torch.int32, dtype, dtype, torch.int32
    tiling.launch(p, linspace, [result], inputs, rounded_to, (tl.constexpr(dtype),))
    return result


@op(aten.linspace.default, sizes=["steps"])
def new_linspace(p: Planner, start: Number, end: Number, steps: int, dtype: torch.dtype | None, *options: Any) -> Spec:
    *_, pin_memory = options
    refuse_pinning(pin_memory)
    return _plan_linspace(p, (start, end), steps, dtype or p.policy.default_dtype, None)


@op(aten.linspace.out, sizes=["steps"])
def linspace_out(p: Planner, start: Number, end: Number, steps: int, out: Spec) -> Spec:
    return _plan_linspace(p, (start, end), steps, out.dtype, out)
