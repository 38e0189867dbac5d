"""The `_foreach_` operators of optimizers and gradient clipping, derived from the one-tensor planners."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from tilewright.aten import arithmetic, division, fills, power, selection  # noqa: F401 (registers them)
from tilewright.aten.statistics import norm_reduction
from tilewright.core import REGISTRY, Decline, Number, Planner, Spec, op
from tilewright.core.layout import is_dense
from tilewright.core.op import PlannerFunction, has_own_kernel
from tilewright.kernels import batches
from tilewright.kernels.hints import INT32_REACH
from tilewright.kernels.packing import Packing
from tilewright.kernels.pointwise import InPlace

aten = torch.ops.aten

# Each `_foreach_` name, with the overload whose planner it applies, and that planner's number of inputs.
_ONE_TENSOR = {
    **{name: (f"{name}.Tensor", 3) for name in ("add", "sub")},
    **{name: (f"{name}.Tensor", 2) for name in ("mul", "div", "clamp_min", "clamp_max")},
    **{name: (name, 1) for name in ("abs", "neg", "reciprocal", "sign", "sqrt")},
    **{name: (name, 2) for name in ("maximum", "minimum")},
    **{name: (name, 4) for name in ("addcmul", "addcdiv")},
    "lerp": ("lerp.Tensor", 3),
}


def _each(planner: PlannerFunction, arity: int, in_place: bool, p: Planner, *args: Any) -> list[Spec] | None:
    count = len(args[0])
    lists = [x for x in args if type(x) is tuple]
    if not count or any([len(values) != count for values in lists]):
        raise Decline("the lists are empty or differ in length")
    if any([type(x) is Spec and x.shape for x in args]):
        raise Decline("the tensor beside the lists is not 0-d")
    if any([type(x) is Number and x.dtype is torch.bool for x in (*args, *(v for values in lists for v in values))]):
        raise Decline("a scalar is a bool")

    results = []
    for i, tensor in enumerate(args[0]):
        inputs = [x[i] if type(x) is tuple else x for x in args] + [1] * (arity - len(args))  # alpha defaults to 1
        # For other tensors PyTorch calls the one-tensor operators in a loop, and we serve those.
        if not tensor.dtype.is_floating_point or any(
            [type(x[i]) is Spec and (x[i].dtype, x[i].shape) != (tensor.dtype, tensor.shape) for x in lists]
        ):
            raise Decline("the tensors are not floats of matching dtypes and shapes")
        results.append(planner(p, *inputs, out=InPlace(tensor) if in_place else None))
    batches.merge_pointwise(p, p.withdraw_launches())
    return None if in_place else results


for _name, (_overload, _arity) in _ONE_TENSOR.items():
    for _in_place in (False, True):
        _packet = getattr(aten, f"_foreach_{_name}{'_' * _in_place}")
        for _form in (getattr(_packet, form) for form in _packet.overloads()):
            # The Tensor forms of addcmul and addcdiv hold their scalars in a CPU tensor, which no planner can read.
            if has_own_kernel(_form) and not (_arity == 4 and _form.name().endswith(".Tensor")):
                op(_form)(partial(_each, REGISTRY[_overload].planner, _arity, _in_place))


@op(aten._foreach_zero_.default)
def zero_each(p: Planner, tensors: Sequence[Spec]) -> None:
    _each(lambda p, x, out: fills.fill_(p, x), 1, True, p, tensors)


@op(aten._foreach_norm.Scalar, static=["ord"], accumulates=True)
def norm_each(p: Planner, tensors: Sequence[Spec], order: float, dtype: torch.dtype | None) -> list[Spec]:
    if not tensors or any([x.dtype is not tensors[0].dtype or not is_dense(x) for x in tensors]):
        raise Decline("the tensors are not dense and of one dtype")
    if not all([0 < x.numel <= INT32_REACH for x in tensors]):
        raise Decline("a tensor is empty, or has over 2**31 elements")
    kind, dtype, start, params = norm_reduction(tensors[0], order, dtype)
    if p.policy.batch_invariant:  # one unaligned tensor would change the order of summation for all of them
        vector = p.target.vector_bytes // tensors[0].dtype.itemsize
        tensors = [Packing(x.shape, range(len(x.shape)), vector).read(p, x) for x in tensors]
    outputs = [p.empty((), dtype) for _ in tensors]
    batches.reduce_each(p, kind, outputs, tensors, start, params)
    return outputs
