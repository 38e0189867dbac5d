"""Runs a call, its twin and the call again, under `tilewright.verify`."""

from __future__ import annotations

import warnings
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_leaves

import tilewright as tw
from fuzzing.calls import arguments_for
from fuzzing.draw import Draw, Pair
from fuzzing.shapes import Arguments
from tilewright.core import REGISTRY, Op

FAMILIES: dict[str, list[str]] = defaultdict(list)
for _name in tw.ops():
    FAMILIES[REGISTRY[_name].family].append(_name)

_BAD_INPUT = (RuntimeError, ValueError, IndexError, TypeError)
_CPU_DIFFERS_IN_FLOAT64 = ("hardsigmoid", "hardswish")  # from the GPU, in the precision of a constant
_PINS: list[dict[str, Any]] = [{}, {"split_k": 2}, {"is_persistent": False}, {"is_persistent": True}, {"block_m": 64}]


class Result(NamedTuple):
    ran: int  # calls that ran on our kernels and agreed
    fault: str | None = None


def run_pair(pair: Pair, device: str) -> Result:
    """If the twin is given the first call's plan, or takes its place in the cache, one of the three is wrong."""
    first, ran = Draw(pair, device), 0
    for make in (lambda: first, first.twin, lambda: Draw(pair, device)):
        result = _run(draw := make())
        ran += result.ran
        if result.fault:
            twist = (
                draw.twist and f"The twin of a call that was right: {draw.twist} is {draw.choices.get(draw.twist)}\n"
            )
            return Result(ran, (twist or "") + result.fault)
    return Result(ran)


def _run(d: Draw) -> Result:
    op = REGISTRY[d.pick("overload", FAMILIES[d.pair.family])]
    with warnings.catch_warnings(), _policy(d, op) as switch:
        warnings.simplefilter("ignore")
        warnings.filterwarnings("error", "Tilewright leaves")  # its planner or its compile failed
        try:
            arguments = arguments_for(d, op)
        except _BAD_INPUT:
            return Result(0)
        if d.device == "cpu" and op.family in _CPU_DIFFERS_IN_FLOAT64 and arguments["self"].dtype is torch.float64:
            return Result(0)
        margins = _Margins(op, arguments)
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
        if verification.agreed and margins.were_written():
            return Result(0, f"{op.name} wrote outside its output: {d.choices}")
        return Result(verification.agreed.total())


def _stock_raises(kind: type[Exception], op: Op, arguments: Arguments) -> bool:
    try:
        op.overload(**arguments)
    except Exception as error:
        return type(error) is kind
    return False


@contextmanager
def _policy(d: Draw, op: Op) -> Iterator[dict[str, Any]]:
    """Yields the switch's own settings."""

    def unusual(name: str, costly: bool = False) -> bool:
        return d.pick(name, (False, True), costly=costly, usually=0.8)

    with ExitStack() as stack:
        if unusual("default float64", costly=not d.dtype().is_floating_point):
            stack.callback(torch.set_default_dtype, torch.get_default_dtype())
            torch.set_default_dtype(torch.float64)
        if unusual("deterministic"):
            stack.callback(torch.use_deterministic_algorithms, False)
            torch.use_deterministic_algorithms(True, warn_only=True)
        if op.multiplies_matrices:
            stack.enter_context(tw.gemm.constraints(**d.pick("pins", _PINS, costly=True, usually=0.5)))
            if unusual("tf32", costly=True):
                matmul = torch.backends.cuda.matmul
                stack.callback(setattr, matmul, "fp32_precision", matmul.fp32_precision)
                matmul.fp32_precision = "tf32"
        stack.enter_context(torch.backends.mkldnn.flags(False, allow_tf32=None))  # it refuses some valid calls
        stack.enter_context(torch.inference_mode(unusual("inference mode")))
        mode = "fast" if unusual("fast mode") else "all"
        yield {"mode": mode, "batch_invariant": unusual("batch invariant", op.accumulates), "device": d.device}


class _Margins:
    """The memory around and between the elements that a call may write."""

    def __init__(self, op: Op, arguments: Arguments) -> None:
        written = tree_leaves([arguments[a.name] for a in op.overload._schema.arguments if a.is_write])
        self._written = [x for x in written if isinstance(x, torch.Tensor) and x.numel()]
        self._before = [_memory(x).clone() for x in self._written]

    def were_written(self) -> bool:
        changes = []
        for x, before in zip(self._written, self._before):
            changed = (_memory(x).view(torch.uint8) != before.view(torch.uint8)).view(-1, x.itemsize).any(1)
            for other in self._written:
                if other.untyped_storage()._cdata == x.untyped_storage()._cdata:
                    changed.as_strided(other.shape, other.stride(), other.storage_offset()).zero_()
            changes.append(changed)
        return bool(changes and torch.cat(changes).any())


def _memory(x: torch.Tensor) -> torch.Tensor:
    return x.as_strided((x.untyped_storage().nbytes() // x.itemsize,), (1,), 0)
