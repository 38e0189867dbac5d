"""What a long run costs, with far more shapes than the plan cache holds, and what the import costs."""

from __future__ import annotations

import gc
import itertools
import resource
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from random import Random
from statistics import median

import torch

from tilewright.bench.runner import Row
from tilewright.core.policy import Mode
from tilewright.runtime.report import report
from tilewright.runtime.switch import enabled
from tilewright.tuning.timing import wall_time

GROUP = "endurance"

_Function = Callable[[torch.Tensor, torch.Tensor], object]  # of x [rows, width] and w [width, 256]
_Shape = tuple[_Function, int, int]

_FUNCTIONS: tuple[_Function, ...] = (lambda x, w: x + x, lambda x, w: x.sum(1), lambda x, w: x.softmax(1), torch.mm)
_WIDTHS = range(272, 1072, 16)
_PASSES, _REPEATS, _SLICES = 2, 5, 100  # a shape's plan has been dropped by the time that the next pass comes to it
_CONTROL_CALLS = 2000

_TIME_IMPORTS = """
from time import perf_counter
start = perf_counter()
import torch
middle = perf_counter()
import tilewright
print(middle - start, perf_counter() - middle, int(torch.cuda.is_initialized()))
"""


def measure(mode: Mode) -> Iterator[Row]:
    yield long_run(mode, "cuda")
    yield import_time()


def long_run(mode: Mode, device: str, rows: int = 500) -> Row:
    """The shapes are shuffled, so that every slice of the run is like any other."""
    shapes = list(itertools.product(_FUNCTIONS, range(1, rows + 1), _WIDTHS))
    Random(0).shuffle(shapes)
    slices = [shapes[start::_SLICES] for start in range(_SLICES)] * _PASSES
    memory = torch.zeros(max(rows, 256) * _WIDTHS[-1], dtype=torch.bfloat16, device=device)
    stock_us = min(_time(slices[0], memory) for _ in range(2))

    times, paces, grown = [], [], []
    control = [partial(memory.view, -1)] * _CONTROL_CALLS
    with enabled(mode, device=device):
        _time([(function, 1, _WIDTHS[0]) for function in _FUNCTIONS], memory)  # loads Triton's compiler
        report(reset=True)
        host_before, device_before = _host_bytes(), torch.cuda.memory_allocated()
        for part in slices:
            before = wall_time(control)
            times.append(_time(part, memory))
            paces.append(before + wall_time(control))
            grown.append((_host_bytes() - host_before) / 1e6)
    gc.collect()
    # A shared host's speed drifts by half. A view never runs our code, so its time measures the drift.
    steady = [time * median(paces) / pace for time, pace in zip(times, paces)]
    # The first tenth compiles, and fills the caches.
    tenth = len(times) // 10
    early, late = slice(tenth, 2 * tenth), slice(-tenth, None)
    figures = {
        "host MB grown: halfway, and at the end": (grown[len(grown) // 2 - 1], grown[-1]),
        "GPU bytes allocated: before, and after": (float(device_before), float(torch.cuda.memory_allocated())),
        "µs a call: second tenth, and last": (median(times[early]), median(times[late])),
        "the same, at the host's usual speed": (median(steady[early]), median(steady[late])),
    }
    name = f"{len(shapes) * _PASSES * _REPEATS:,} calls over {len(shapes):,} shapes"
    return Row(GROUP, name, stock_us, median(times), bool(report().ran), figures=figures)


def import_time() -> Row:
    output = subprocess.check_output([sys.executable, "-c", _TIME_IMPORTS], text=True)
    torch_seconds, our_seconds, initialised = map(float, output.split())
    if initialised:
        raise RuntimeError("importing Tilewright initialised CUDA")
    figures = {"ms: torch, and tilewright after it": (torch_seconds * 1e3, our_seconds * 1e3)}
    return Row(GROUP, "import", torch_seconds * 1e6, (torch_seconds + our_seconds) * 1e6, figures=figures)


def _time(shapes: Sequence[_Shape], memory: torch.Tensor) -> float:
    calls = [
        partial(function, memory.as_strided((rows, width), (width, 1)), memory.as_strided((width, 256), (256, 1)))
        for function, rows, width in shapes
    ]
    return wall_time([call for call in calls for _ in range(_REPEATS)])


def _host_bytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()
