"""Derives an operator's functional, in-place and `out=` overloads from one declaration."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from functools import partial
from typing import Any, TypeVar

import torch

from tilewright.compat import OpOverload, OpOverloadPacket, schema_of
from tilewright.core import REGISTRY, Planner, op
from tilewright.core.op import has_own_kernel
from tilewright.kernels.pointwise.formula import Formula, InPlace

_Function = TypeVar("_Function", bound=Callable[..., Any])
AtenOperator = OpOverloadPacket | OpOverload


def forms(*operators: AtenOperator, **options: Any) -> Callable[[_Function], _Function]:
    """Declares `planner(p, *inputs, out=None)` for every form of the operators.

    A packet such as `aten.add` stands for all overloads of `add` and `add_` that are not yet registered.
    """

    def register(planner: _Function) -> _Function:
        for overload in _overloads(operators):
            op(overload, elementwise=True, **options)(_adapt(planner, overload))
        return planner

    return register


def pointwise(
    operator: AtenOperator | tuple[AtenOperator, ...], *args: Any, host_scalars: Collection[str] = (), **options: Any
) -> Callable[..., Formula]:
    """Declares an operator by its formula, whose parameters are the schema's inputs in order."""
    operators = operator if isinstance(operator, tuple) else (operator,)
    return lambda function: forms(*operators, host_scalars=host_scalars)(Formula(function, *args, **options))


# Most of PyTorch's binary operators take a Python number or a 0-d CPU tensor on either side.
EITHER_SIDE = ("self", "other")
binary = partial(pointwise, host_scalars=EITHER_SIDE)


def _overloads(operators: tuple[AtenOperator, ...]) -> Iterator[OpOverload]:
    for operator in operators:
        if isinstance(operator, OpOverload):
            yield operator
            continue
        for packet in (operator, getattr(torch.ops.aten, f"{operator.__name__}_", None)):
            for name in packet.overloads() if packet else ():
                overload = getattr(packet, name)
                if has_own_kernel(overload) and overload.name().removeprefix("aten::") not in REGISTRY:
                    yield overload


def _adapt(planner: Callable[..., Any], overload: OpOverload) -> Callable[..., Any]:
    arguments = schema_of(overload).arguments
    outs = sum(argument.is_out for argument in arguments)

    def in_place(p: Planner, *args: Any) -> Any:
        return planner(p, *args, out=InPlace(args[0]))

    def into_out(p: Planner, *args: Any) -> Any:
        return planner(p, *args[:-outs], out=args[-1] if outs == 1 else args[-outs:])

    return into_out if outs else in_place if arguments[0].is_write else planner
