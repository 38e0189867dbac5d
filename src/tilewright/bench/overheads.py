"""Host time beside the usual path: a declined call, a shape not seen before, and a user's own kernel."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial

import torch
import triton
import triton.language as tl

from tilewright.bench.runner import Row, in_turns, median_turn
from tilewright.bench.workloads import Data
from tilewright.core.policy import Mode
from tilewright.custom.kernel_op.decorator import kernel_op
from tilewright.runtime import native
from tilewright.runtime.report import report
from tilewright.tuning.timing import Call, host_time, wall_time

GROUP = "overheads"
_TURNS = 31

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
    yield from own_kernel(new(8, 1024), new(8, 1024))


@triton.jit
def _add_kernel(x: tl.tensor, y: tl.tensor, out: tl.tensor, n: tl.tensor, BLOCK: tl.constexpr) -> None:
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + i, tl.load(x + i, i < n) + tl.load(y + i, i < n), i < n)


def _vector_add(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    out = torch.empty_like(x)
    n = x.numel()
    _add_kernel[(triton.cdiv(n, 1024),)](x, y, out, n, BLOCK=1024)
    return out


def own_kernel(x: torch.Tensor, y: torch.Tensor) -> Iterator[Row]:
    """A vector add through `kernel_op`, against its undecorated function and against the launch alone."""
    op, out, n = kernel_op(_vector_add), torch.empty_like(x), x.numel()
    grid = (triton.cdiv(n, 1024),)
    baselines: dict[str, Call] = {
        "kernel_op add, against its function": lambda: _vector_add(x, y),
        "kernel_op add, against kernel[grid](...)": lambda: _add_kernel[grid](x, y, out, n, BLOCK=1024),
    }
    report(reset=True)
    if not torch.equal(op(x, y), x + y) or not report().ran:
        raise RuntimeError(f"the kernel_op was wrong, or was not replayed:\n{report()}")
    for name, baseline in baselines.items():
        pairs = [(host_time(baseline), host_time(lambda: op(x, y))) for _ in range(_TURNS)]
        yield Row(GROUP, name, *median_turn(pairs))


def _without_plans(calls: list[Call]) -> float:
    wall_time(calls)  # compiles, and fills the allocator's cache
    native.load().clear_plans()
    return wall_time(calls)


def _row(name: str, timer: Callable[[], float], mode: Mode, *, served: bool) -> Row:
    report(reset=True)
    times = in_turns(timer, mode, turns=_TURNS)
    if bool(report().ran) != served:
        raise RuntimeError(f"{name} did not take the path that it is meant to time:\n{report()}")
    return Row(GROUP, name, *times)
