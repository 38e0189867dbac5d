"""The `_foreach_` operators of optimizers and gradient clipping, derived from the one-tensor planners."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import triton.language as tl
from triton.language.extra import libdevice

from tilewright.aten import (  # noqa: F401 (they register the one-tensor planners)
    activations,
    arithmetic,
    division,
    fills,
    power,
    rounding,
    selection,
    transcendental,
)
from tilewright.aten.copies import convert
from tilewright.aten.extremes import value_reduction
from tilewright.aten.statistics import norm_reduction
from tilewright.core import REGISTRY, Decline, Number, Planner, Spec, op
from tilewright.core.dtypes import ALL, FLOATS
from tilewright.core.layout import is_contiguous
from tilewright.core.op import PlannerFunction, has_own_kernel
from tilewright.kernels import batches
from tilewright.kernels.lang.powf import powf
from tilewright.kernels.packing import Packing
from tilewright.kernels.pointwise import InPlace, Value, formula
from tilewright.kernels.pointwise.formula import output_for, require_dtypes

aten = torch.ops.aten

_UNARY = (
    *("abs", "neg", "reciprocal", "sign", "sqrt", "rsqrt", "ceil", "floor", "frac", "round", "trunc", "sigmoid"),
    *("exp", "expm1", "log", "log10", "log1p", "log2", "erf", "erfc", "lgamma"),
    *("sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh"),
)
# Each `_foreach_` name, with the overload whose planner it applies, and that planner's number of inputs.
_ONE_TENSOR = {
    **{name: (f"{name}.Tensor", 3) for name in ("add", "sub")},
    **{name: (f"{name}.Tensor", 2) for name in ("mul", "div", "clamp_min", "clamp_max")},
    **{name: (name, 1) for name in _UNARY},
    **{name: (name, 2) for name in ("maximum", "minimum")},
    **{name: (name, 4) for name in ("addcmul", "addcdiv")},
    "lerp": ("lerp.Tensor", 3),
}


def _each(planner: PlannerFunction, arity: int, in_place: bool, p: Planner, *args: Any) -> list[Spec] | None:
    lists = [x for x in args if type(x) is tuple]
    count = len(lists[0])
    if not count or any([len(values) != count for values in lists]):
        raise Decline("the lists are empty or differ in length")
    if any([type(x) is Spec and x.shape for x in args]):
        raise Decline("the tensor beside the lists is not 0-d")
    if any([type(x) is Number and x.dtype is torch.bool for x in (*args, *(v for values in lists for v in values))]):
        raise Decline("a scalar is a bool")

    if type(args[0]) is Number and not all(map(is_contiguous, lists[0])):
        raise Decline("the strides of a number's powers depend on the path that PyTorch takes")

    results = []
    for i, tensor in enumerate(lists[0]):
        inputs = [x[i] if type(x) is tuple else x for x in args] + [1] * (arity - len(args))  # alpha defaults to 1
        # For other tensors PyTorch calls the one-tensor operators in a loop, and we serve those.
        if not tensor.dtype.is_floating_point or any(
            [type(x[i]) is Spec and (x[i].dtype, x[i].shape) != (tensor.dtype, tensor.shape) for x in lists]
        ):
            raise Decline("the tensors are not floats of matching dtypes and shapes")
        results.append(planner(p, *inputs, out=InPlace(tensor) if in_place else None))
    batches.merge_pointwise(p, p.withdraw_launches())
    return None if in_place else results


def _declare(name: str, planner: PlannerFunction, arity: int) -> None:
    for in_place in (False, True):
        packet = getattr(aten, f"_foreach_{name}{'_' * in_place}")
        for form in (getattr(packet, overload) for overload in packet.overloads()):
            # The Tensor forms of addcmul and addcdiv hold their scalars in a CPU tensor, which no planner can read.
            if has_own_kernel(form) and not (arity == 4 and form.name().endswith(".Tensor")):
                op(form)(partial(_each, planner, arity, in_place))


@formula(FLOATS, exact_numbers=True)
def float_power(base: Value, exponent: Value, DTYPE: tl.constexpr) -> Value:
    """Unlike `pow`, `_foreach_pow` neither rounds a number to 16 bits nor treats any exponent specially."""
    return libdevice.pow(base, exponent) if tl.float64 == DTYPE else powf(base, exponent)


for _name, (_overload, _arity) in _ONE_TENSOR.items():
    _declare(_name, REGISTRY[_overload].planner, _arity)
_declare("pow", float_power, 2)


@op(aten._foreach_copy_.default)
def copy_each(p: Planner, tensors: Sequence[Spec], sources: Sequence[Spec], _non_blocking: bool) -> None:
    if not tensors or [x.shape for x in tensors] != [x.shape for x in sources]:
        raise Decline("the lists are empty, or differ in length or in a shape")
    for x, source in zip(tensors, sources):
        if x.dtype is torch.uint8 and source.dtype in FLOATS:
            raise Decline("whether PyTorch wraps a negative float to uint8 depends on which of its kernels it picks")
        convert(p, output_for(p, InPlace(x), x.shape, x.dtype, None), source)
    batches.merge_pointwise(p, p.withdraw_launches())


@op(aten._foreach_zero_.default)
def zero_each(p: Planner, tensors: Sequence[Spec]) -> None:
    _each(lambda p, x, out: fills.fill_(p, x), 1, True, p, tensors)


@op(aten._foreach_norm.Scalar, static=["ord"], accumulates=True)
def norm_each(p: Planner, tensors: Sequence[Spec], order: float, dtype: torch.dtype | None) -> list[Spec]:
    _require_elements(tensors)
    kind, dtype, start, params = norm_reduction(tensors[0], order, dtype)
    if p.policy.batch_invariant:  # one unaligned tensor would change the order of summation for all of them
        vector = p.target.vector_bytes // tensors[0].dtype.itemsize
        tensors = [Packing(x.shape, range(len(x.shape)), vector).read(p, x) for x in tensors]
    outputs = [p.empty((), dtype) for _ in tensors]
    batches.reduce_each(p, kind, outputs, tensors, start, params)
    return outputs


@op(aten._foreach_max.default)
def max_each(p: Planner, tensors: Sequence[Spec]) -> list[Spec]:
    _require_elements(tensors)
    require_dtypes(tensors[:1], ALL)
    outputs = [p.empty((), x.dtype) for x in tensors]
    kind, start = value_reduction(tensors[0], largest=True)
    batches.reduce_each(p, kind, outputs, tensors, start, ())
    return outputs


def _require_elements(tensors: Sequence[Spec]) -> None:
    batches.require_dense(tensors)
    if not all([x.numel for x in tensors]):
        raise Decline("a tensor is empty")
