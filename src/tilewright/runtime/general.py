"""Turns a plan into a general one, which native/general.h fills in for other sizes without Python.

The planner runs again on traced sizes. In the result, each integer is the register that holds it.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
import triton.language as tl

from tilewright.compat import schema_of
from tilewright.core import Bound, Decline, Descriptor, Launch, Multiple, Op, Plan, Scalar, Spec
from tilewright.core.sizes import Opcode, Ratio, Size, Trace
from tilewright.core.spec import new_record

General = tuple[list[tuple[Opcode, int, int]], Plan | str]  # the program, and the plan or the reason to decline

_RATIOS = {torch.float32: Opcode.FLOAT32_RATIO, torch.float64: Opcode.FLOAT64_RATIO}


def generalise(
    op: Op, plan_for: Callable[..., Plan], args: Sequence[Any], readings: Sequence[int], exact: Plan | str
) -> General:
    """Raises if the planner cannot be traced, or then needs other binaries than `exact` does."""
    trace, sized = Trace(), op.size_arguments
    parameters = schema_of(op.overload).arguments
    traced = [_traced(trace, value, parameter.name in sized) for parameter, value in zip(parameters, args)]
    try:
        plan = plan_for(traced, list(map(trace.input, readings)))
    except Decline as decline:
        _require_equal(str(decline), exact)
        return trace.program, exact
    if isinstance(exact, str):
        raise ValueError(f"the exact plan was declined: {exact}")
    in_registers = Plan(
        [_buffer(trace, buffer) for buffer in plan.buffers],
        [Bound(number, float(low), float(high), nonfinite) for number, low, high, nonfinite in plan.bounds],
        [_launch(trace, *pair) for pair in zip(plan.launches, exact.launches, strict=True)],
        tuple([trace.register(x) if isinstance(x, int) else x for x in plan.results]),
        trace.register(plan.random_words),
        plan.awaited and _argument(trace, plan.awaited, exact.awaited),
    )
    return trace.program, in_registers


def _traced(trace: Trace, value: Any, sized: bool) -> Any:
    """Makes the inputs in the order of the call's key."""
    if type(value) is Spec:
        shape, strides = tuple(map(trace.input, value.shape)), tuple(map(trace.input, value.strides))
        return new_record(Spec, (value.slot, value.dtype, shape, strides, *value[4:]))
    if type(value) is tuple:
        return tuple([_traced(trace, item, sized) for item in value])
    return trace.input(value) if sized and type(value) is int else value


def _buffer(trace: Trace, x: Spec) -> Spec:
    return Spec(x.slot, x.dtype, tuple(map(trace.register, x.shape)), tuple(map(trace.register, x.strides)))


def _launch(trace: Trace, launch: Launch, exact: Launch) -> Launch:
    _require_equal(id(launch.kernel), id(exact.kernel))
    _require_equal(launch._replace(kernel=None, grid=(), args=()), exact._replace(kernel=None, grid=(), args=()))
    grid = tuple(map(trace.register, (*launch.grid, 1, 1)[:3]))
    return exact._replace(grid=grid, args=_argument(trace, launch.args, exact.args))


def _argument(trace: Trace, value: Any, exact: Any) -> Any:
    """Also guards all that the binary is specialised on."""
    kind = type(value)
    if kind is Size:
        trace.guard(Opcode.FITS_INT32, value, value, -(2**31) <= value.value < 2**31)
        return value.register
    _require_equal(kind, type(exact))
    if kind is int or kind is bool:
        return trace.register(value)
    if kind is Spec:
        _require_equal(*[(x.dtype, x.aligned, x.small_storage) for x in (value, exact)])
        return Spec(value.slot, value.dtype, (), (), offset=trace.register(value.offset))
    if kind is Scalar:
        _require_equal(value.dtype, exact.dtype)
        return _scalar(trace, value)
    if kind is Multiple:
        _require_equal(value.of, exact.of)
        return _argument(trace, value.value, exact.value)
    if kind is Descriptor:
        _require_equal(*[(*x.block, x.layout, x.rounds_to_tf32) for x in (value, exact)])
        return _argument(trace, value.base, exact.base), tuple(map(trace.register, (*value.shape, *value.strides)))
    if isinstance(value, tuple):
        return tuple([_argument(trace, *pair) for pair in zip(value, exact, strict=True)])
    if kind is tl.constexpr:
        _require_equal((value.value,), (exact.value,))
    return None


def _scalar(trace: Trace, scalar: Scalar) -> Scalar | int:
    source: Any = scalar.source
    if type(source) is Size and scalar.dtype in (torch.int32, torch.int64):
        return source.register
    if type(source) is Size:
        source = Ratio(source, 1)
    if type(source) is not Ratio:
        return scalar
    return trace.emit(_RATIOS[scalar.dtype], trace.register(source.numerator), trace.register(source.denominator))


def _require_equal(traced: Any, exact: Any) -> None:
    """Comparing a traced size guards its value."""
    if traced != exact:
        raise ValueError(f"the traced planner gave {traced}, and the exact one {exact}")
