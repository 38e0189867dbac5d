"""Runs a call, its twin and the call again. Each runs under `tilewright.verify`."""

from __future__ import annotations

from collections import defaultdict

import torch

import tilewright as tw
from fuzzing import own
from fuzzing.calls import arguments_for
from fuzzing.conditions import Margins, Result, policy
from fuzzing.draw import Draw, Pair
from fuzzing.own import FUNCTIONS
from fuzzing.rules import Arguments
from tilewright.core import REGISTRY, Op

FAMILIES: dict[str, list[str]] = defaultdict(list)
for _name in tw.ops():
    FAMILIES[REGISTRY[_name].family].append(_name)

_BAD_INPUT = (RuntimeError, ValueError, IndexError, TypeError)
_CPU_DIFFERS_IN_FLOAT64 = ("hardsigmoid", "hardswish")  # from the GPU, in the precision of a constant


def run_pair(pair: Pair, device: str) -> Result:
    """If the twin is given the first call's plan, or takes its place in the cache, one of the three is wrong."""
    first, ran, run = Draw(pair, device), 0, own.run if pair.family in FUNCTIONS else _run
    for make in (lambda: first, first.twin, lambda: Draw(pair, device)):
        result = run(draw := make())
        ran += result.ran
        if result.fault:
            twist = (
                draw.twist and f"The twin of a call that was right: {draw.twist} is {draw.choices.get(draw.twist)}\n"
            )
            return Result(ran, (twist or "") + result.fault)
    return Result(ran)


def _run(d: Draw) -> Result:
    op = REGISTRY[d.pick("overload", FAMILIES[d.pair.family])]
    with policy(d, op.accumulates, op.multiplies_matrices) as switch:
        try:
            arguments = arguments_for(d, op)
        except _BAD_INPUT:
            return Result(0)
        if d.device == "cpu" and op.family in _CPU_DIFFERS_IN_FLOAT64 and arguments["self"].dtype is torch.float64:
            return Result(0)
        margins = Margins([arguments[a.name] for a in op.overload._schema.arguments if a.is_write])
        try:
            with tw.verify(include=op.name if "." in op.name else f"{op.name}.default", **switch) as verification:
                op.overload(**arguments)
        except tw.InapplicableConstraint:
            return Result(0)
        except Exception as error:
            if verification.mismatch:
                return Result(0, verification.mismatch)
            alike = _stock_raises(type(error), op, arguments_for(Draw(d.pair, d.device, d.twist), op))
            return Result(0, None if alike else f"{op.name} raises {error!r}, and PyTorch does not: {d.choices}")
        ran = verification.agreed.total() + op.draws * verification.unchecked.total()  # off NVIDIA, by its layout alone
        if ran and margins.were_written():
            return Result(0, f"{op.name} wrote outside its output: {d.choices}")
        return Result(ran)


def _stock_raises(kind: type[Exception], op: Op, arguments: Arguments) -> bool:
    try:
        op.overload(**arguments)
    except Exception as error:
        return type(error) is kind
    return False
