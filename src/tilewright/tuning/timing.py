"""The ways to time a call. All return microseconds."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Sequence

import torch

from tilewright.compat import spin_gpu

Timed = Callable[[], object]

_L2_FLUSH_BYTES = 128 * 2**20
_SPIN_CYCLES = 1_000_000  # half a millisecond: longer than the host time of any single operator


def gpu_time(call: Timed, repeats: int = 25, spin_cycles: int = _SPIN_CYCLES) -> float:
    """The median of event pairs, each with an empty L2 cache and with the host already ahead of the GPU."""
    flush = torch.empty(_L2_FLUSH_BYTES, dtype=torch.uint8, device="cuda")
    pairs = [(torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)) for _ in range(repeats)]
    call()
    for start, end in pairs:
        flush.zero_()
        spin_gpu(spin_cycles)
        start.record()
        call()
        end.record()
    synchronize()
    return statistics.median(start.elapsed_time(end) for start, end in pairs) * 1e3


def gpu_times_in_turns(calls: Sequence[Timed], turns: int, spin_cycles: int = _SPIN_CYCLES) -> list[float]:
    """Long calls run at the power limit, where whichever is timed first would find the card coolest."""
    times = [[gpu_time(call, 5, spin_cycles) for call in calls] for _ in range(turns)]
    return list(map(statistics.median, zip(*times)))


def host_time(call: Timed) -> float:
    """The median of five runs of 300 calls and one sync."""
    call()
    return statistics.median(wall_time([call] * 300) for _ in range(5))


def wall_time(calls: Sequence[Timed]) -> float:
    """The mean over one run of the calls and one sync."""
    synchronize()
    start = time.perf_counter()
    for call in calls:
        call()
    synchronize()
    return (time.perf_counter() - start) / len(calls) * 1e6


def model_time(call: Timed, repeats: int = 3) -> float:
    """The median wall time of single calls, after one that warms up."""
    call()
    return statistics.median(wall_time([call]) for _ in range(repeats))


def synchronize() -> None:
    if torch.accelerator.is_available():
        torch.accelerator.synchronize()
