"""Host costs off the usual path: declined calls, new shapes, a user's own kernel, a long run, and the import."""

from __future__ import annotations

import gc
import itertools
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from random import Random
from statistics import median

import torch
import triton
import triton.language as tl

from tilewright.bench.runner import Bench, Data, Row, host_bytes, in_turns, median_turn
from tilewright.custom.kernel_op.decorator import kernel_op
from tilewright.runtime import native
from tilewright.runtime.report import report
from tilewright.runtime.switch import enabled
from tilewright.tuning.timing import Timed, host_time, wall_time

_TURNS = 31

_NEW_SHAPES: dict[str, Callable[[Data, int], Timed]] = {
    "new length, x + y": lambda new, n: partial(torch.add, new(n), new(n)),
    "new shape, x + bias": lambda new, n: partial(torch.add, new(2, n, 64), new(64)),
    "new shape, 4-D strided mul": lambda new, n: partial(torch.mul, new(1, n, 4, 64).transpose(1, 2), new(1, 1, n, 64)),
    "new shape, x.mul(2).sum(-1)": lambda new, n: partial(lambda x: x.mul(2).sum(-1), new(n % 37 + 1, 3 * n)),
}


def overheads(bench: Bench) -> Iterator[Row]:
    new = bench.data()
    x = torch.view_as_complex(new(8, 1024, 2, dtype=torch.float32))
    declined = partial(torch.add, x, x)
    yield _row(bench, "declined call (complex add)", lambda: host_time(declined), served=False)
    for name, make in _NEW_SHAPES.items():
        yield _row(bench, name, partial(_at_new_shapes, [make(new, n) for n in range(100, 400)]), served=True)
    yield from _own_kernel(new(8, 1024), new(8, 1024))


@triton.jit
def _add_kernel(x: tl.tensor, y: tl.tensor, out: tl.tensor, n: tl.tensor, BLOCK: tl.constexpr) -> None:
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + i, tl.load(x + i, i < n) + tl.load(y + i, i < n), i < n)


def _vector_add(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    out = torch.empty_like(x)
    n = x.numel()
    _add_kernel[(triton.cdiv(n, 1024),)](x, y, out, n, BLOCK=1024)
    return out


def _own_kernel(x: torch.Tensor, y: torch.Tensor) -> Iterator[Row]:
    """A vector add through `kernel_op`, against its undecorated function and against the launch alone."""
    op, out, n = kernel_op(_vector_add), torch.empty_like(x), x.numel()
    grid = (triton.cdiv(n, 1024),)
    baselines: dict[str, Timed] = {
        "kernel_op add, against its function": lambda: _vector_add(x, y),
        "kernel_op add, against kernel[grid](...)": lambda: _add_kernel[grid](x, y, out, n, BLOCK=1024),
    }
    report(reset=True)
    if not torch.equal(op(x, y), x + y) or not report().ran:
        raise RuntimeError(f"the kernel_op was wrong, or was not replayed:\n{report()}")
    for name, baseline in baselines.items():
        pairs = [(host_time(baseline), host_time(lambda: op(x, y))) for _ in range(_TURNS)]
        yield Row("overheads", name, *median_turn(pairs))


def _at_new_shapes(calls: list[Timed]) -> float:
    wall_time(calls)  # compiles, and fills the allocator's cache
    native.load().clear_exact_plans()
    return wall_time(calls)


def _row(bench: Bench, name: str, timer: Callable[[], float], *, served: bool) -> Row:
    report(reset=True)
    times = in_turns(timer, bench.mode, _TURNS, bench.device)
    if bool(report().ran) != served:
        raise RuntimeError(f"{name} did not take the path that it is meant to time:\n{report()}")
    return Row(bench.group, name, *times)


_Function = Callable[[torch.Tensor, torch.Tensor], object]  # of x [rows, width] and w [width, 256]
_Shape = tuple[_Function, int, int]

_FUNCTIONS: tuple[_Function, ...] = (lambda x, w: x + x, lambda x, w: x.sum(1), lambda x, w: x.softmax(1), torch.mm)
_WIDTHS = range(272, 1072, 16)
_PASSES, _REPEATS, _SLICES = 2, 5, 100  # a shape's plan is evicted before the next pass reaches it
_CONTROL_CALLS = 2000

_TIME_IMPORTS = """
from time import perf_counter
start = perf_counter()
import torch
middle = perf_counter()
import tilewright
print(middle - start, perf_counter() - middle, int(torch.cuda.is_initialized()))
"""


def endurance(bench: Bench) -> Iterator[Row]:
    yield long_run(bench)
    yield _import_time(bench)


def long_run(bench: Bench, rows: int = 500) -> Row:
    """Runs far more shapes than the plan cache holds. They are shuffled, so that all slices of the run are alike."""
    shapes = list(itertools.product(_FUNCTIONS, range(1, rows + 1), _WIDTHS))
    Random(0).shuffle(shapes)
    slices = [shapes[start::_SLICES] for start in range(_SLICES)] * _PASSES
    memory = torch.zeros(max(rows, 256) * _WIDTHS[-1], dtype=torch.bfloat16, device=bench.device)
    seen_us = min(_time_slice(slices[0], memory) for _ in range(2))

    times, paces, grown = [], [], []
    control = [partial(memory.view, -1)] * _CONTROL_CALLS
    with enabled(bench.mode, device=bench.device):
        _time_slice([(function, 1, _WIDTHS[0]) for function in _FUNCTIONS], memory)  # loads Triton's compiler
        report(reset=True)
        host_before, device_before = host_bytes(), torch.cuda.memory_allocated()
        for part in slices:
            before = wall_time(control)
            times.append(_time_slice(part, memory))
            paces.append(before + wall_time(control))
            grown.append((host_bytes() - host_before) / 1e6)
    # Each side takes slices of its own, whose plans and cuBLAS's choices have by now been evicted.
    stale = iter(slices)
    pair = in_turns(lambda: _time_slice(next(stale), memory), bench.mode, _SLICES // 10, bench.device)
    gc.collect()
    # A shared host's speed drifts by half. A view never runs our code, so its time measures the drift.
    steady = [time * median(paces) / pace for time, pace in zip(times, paces)]
    # The first tenth compiles, and fills the caches.
    tenth = len(times) // 10
    early, late = slice(tenth, 2 * tenth), slice(-tenth, None)
    figures = {
        "µs a call: stock at shapes that it has just seen, and ours in the run": (seen_us, median(times)),
        "host MB grown: halfway, and at the end": (grown[len(grown) // 2 - 1], grown[-1]),
        "GPU bytes allocated: before, and after": (float(device_before), float(torch.cuda.memory_allocated())),
        "µs a call: second tenth, and last": (median(times[early]), median(times[late])),
        "the same, at the host's usual speed": (median(steady[early]), median(steady[late])),
    }
    name = f"{len(shapes) * _PASSES * _REPEATS:,} calls over {len(shapes):,} shapes"
    return Row(bench.group, name, *pair, bool(report().ran), figures=figures)


def _import_time(bench: Bench) -> Row:
    output = subprocess.check_output([sys.executable, "-c", _TIME_IMPORTS], text=True)
    torch_seconds, our_seconds, initialised = map(float, output.split())
    if initialised:
        raise RuntimeError("importing Tilewright initialised CUDA")
    figures = {"ms: torch, and tilewright after it": (torch_seconds * 1e3, our_seconds * 1e3)}
    return Row(bench.group, "import", torch_seconds * 1e6, (torch_seconds + our_seconds) * 1e6, figures=figures)


def _time_slice(shapes: Sequence[_Shape], memory: torch.Tensor) -> float:
    calls = [
        partial(function, memory.as_strided((rows, width), (width, 1)), memory.as_strided((width, 256), (256, 1)))
        for function, rows, width in shapes
    ]
    return wall_time([call for call in calls for _ in range(_REPEATS)])
