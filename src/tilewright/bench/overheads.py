"""What the switch costs where it does not win: a declined call, and a shape that it has not seen."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial

import torch

from tilewright.bench.runner import Row, in_turns
from tilewright.bench.timing import Call, host_time, wall_time
from tilewright.bench.workloads import Data
from tilewright.core.policy import Mode
from tilewright.reporting import report
from tilewright.runtime import native

GROUP = "overheads"

_NEW_SHAPES: dict[str, Callable[[Data, int], Call]] = {
    "new length, x + y": lambda new, n: partial(torch.add, new(n), new(n)),
    "new shape, x + bias": lambda new, n: partial(torch.add, new(2, n, 64), new(64)),
    "new shape, 4-D strided mul": lambda new, n: partial(torch.mul, new(1, n, 4, 64).transpose(1, 2), new(1, 1, n, 64)),
}


def measure(mode: Mode) -> Iterator[Row]:
    new = Data("cuda")
    x = torch.view_as_complex(new(8, 1024, 2, dtype=torch.float32))
    declined = partial(torch.add, x, x)
    yield _row("declined call (complex add)", lambda: host_time(declined), mode, served=False)
    for name, make in _NEW_SHAPES.items():
        calls = [make(new, n) for n in range(100, 400)]
        yield _row(name, partial(_without_plans, calls), mode, served=True)


def _without_plans(calls: list[Call]) -> float:
    wall_time(calls)  # compiles, and fills the allocator's cache
    native.load().clear_plans()
    return wall_time(calls)


def _row(name: str, timer: Callable[[], float], mode: Mode, *, served: bool) -> Row:
    report(reset=True)
    times = in_turns(timer, mode, turns=31)
    if bool(report().ran) != served:
        raise RuntimeError(f"{name} did not take the path that it is meant to time:\n{report()}")
    return Row(GROUP, name, *times)
