"""Checks a workload's result against stock PyTorch, then times stock, ours and any peers."""

from __future__ import annotations

import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any

import torch

from tilewright.bench import workloads
from tilewright.bench.workloads import Data, Workload
from tilewright.compat import tree_leaves
from tilewright.core.policy import Mode
from tilewright.runtime.report import report
from tilewright.runtime.switch import enabled
from tilewright.tuning import timing
from tilewright.tuning.timing import Call

Timer = Callable[[Call], float]

GROUPS: dict[str, tuple[list[Workload], Timer]] = {
    "pointwise": (workloads.POINTWISE, timing.gpu_time),
    "reductions": (workloads.REDUCTIONS, timing.gpu_time),
    "backward": (workloads.BACKWARD, timing.gpu_time),
    "widths": (workloads.WIDTHS, timing.gpu_time),
    "host": (workloads.HOST, timing.host_time),
}
_TURNS: dict[Timer, int] = {timing.gpu_time: 1, timing.host_time: 31}


class WrongResult(RuntimeError):
    pass


@dataclass
class Row:
    group: str
    name: str
    stock_us: float
    ours_us: float
    served: bool = True  # False if only PyTorch's kernels ran
    ceiling_share: float | None = None
    stock_peak_bytes: int | None = None  # the most that one call allocates
    ours_peak_bytes: int | None = None
    peers_us: dict[str, float | None] = field(default_factory=dict)  # None where a peer failed or was wrong
    figures: dict[str, tuple[float, float]] = field(default_factory=dict)  # (baseline, ours) for each other measure

    @property
    def speedup(self) -> float:
        return self.stock_us / self.ours_us


@dataclass
class FailedRow:
    group: str
    name: str
    error: str


def attempt(group: str, name: str, trial: Callable[[], Row]) -> Row | FailedRow:
    """One row's failure must not cost the others their figures."""
    try:
        return trial()
    except Exception:
        return FailedRow(group, name, traceback.format_exc(-6))


@contextmanager
def _compiled(function: Callable[..., Any]) -> Iterator[Callable[..., Any]]:
    torch.compiler.reset()
    yield torch.compile(lambda *args: function(*args), dynamic=False)


@contextmanager
def _flag_gems(function: Callable[..., Any]) -> Iterator[Callable[..., Any]]:
    import flag_gems

    with flag_gems.use_gems():
        yield function


# Each peer, with the module that it needs.
PEERS = {"compile": ("torch", _compiled), "flaggems": ("flag_gems", _flag_gems)}


def measure_group(group: str, mode: Mode, peers: Sequence[str]) -> Iterator[Row | FailedRow]:
    for workload in GROUPS[group][0]:
        yield attempt(group, workload.name, partial(_measure, group, workload, mode, [x for x in peers if x in PEERS]))


def _measure(group: str, workload: Workload, mode: Mode, peers: Sequence[str]) -> Row:
    timer = GROUPS[group][1]
    inputs = workload.inputs(Data("cuda"))
    call = partial(workload.function, *inputs)
    expected, served = check(workload.name, call, mode, "cuda")

    times = in_turns(partial(timer, call), mode, turns=_TURNS[timer])
    row = Row(group, workload.name, *times, served, stock_peak_bytes=peak_bytes(call))
    with enabled(mode):
        row.ours_peak_bytes = peak_bytes(call)
    if timer is timing.gpu_time and group != "backward":  # what a backward reads is not among its inputs
        row.ceiling_share = _floor_us(workload, inputs, expected) / row.ours_us
    for peer in peers:
        row.peers_us[peer] = _time_peer(peer, workload, inputs, expected, timer)
    return row


def in_turns(
    timer: Callable[[], float], mode: Mode, turns: int, device: str = "cuda", batch_invariant: bool = False
) -> tuple[float, float]:
    return alternate(timer, partial(enabled, mode, batch_invariant=batch_invariant, device=device), turns)


def alternate(
    timer: Callable[[], float], ours: Callable[[], AbstractContextManager[Any]], turns: int
) -> tuple[float, float]:
    """Stock's time and ours, from the turn with the median ratio.

    A shared host changes speed by half from one second to the next, so only neighbouring times compare.
    """
    pairs = []
    for _ in range(turns):
        stock = timer()
        with ours():
            pairs.append((stock, timer()))
    return median_turn(pairs)


def median_turn(pairs: Sequence[tuple[float, float]]) -> tuple[float, float]:
    return sorted(pairs, key=lambda pair: pair[0] / pair[1])[len(pairs) // 2]


def check(name: str, call: Call, mode: Mode, device: str) -> tuple[Any, bool]:
    """Stock's result, and whether any of our kernels ran to give the same."""
    expected = call()
    with enabled(mode, device=device):
        report(reset=True)
        actual = call()
        served = bool(report().ran)
    compare(name, actual, expected)
    return expected, served


def compare(name: str, actual: Any, expected: Any) -> None:
    for got, wanted in zip(tree_leaves(actual), tree_leaves(expected), strict=True):
        if (got.dtype, got.shape) != (wanted.dtype, wanted.shape):
            raise WrongResult(f"{name} gave {got.dtype} {list(got.shape)}, not {wanted.dtype} {list(wanted.shape)}")
        # Terms cancel in a sum, so the worst error is measured against the largest element.
        error, scale = (got.double() - wanted.double()).abs().max(), wanted.double().abs().max()
        if not error <= (scale / 32 if wanted.is_floating_point() else 0):
            raise WrongResult(f"{name} differs from stock PyTorch by {error:.3g}, in values up to {scale:.3g}")


def _time_peer(peer: str, workload: Workload, inputs: tuple[Any, ...], expected: Any, timer: Timer) -> float | None:
    try:
        with PEERS[peer][1](workload.function) as function:
            actual, microseconds = function(*inputs), timer(partial(function, *inputs))
        compare(workload.name, actual, expected)
    except Exception:
        return None
    return microseconds


def peak_bytes(call: Call) -> int:
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    call()
    return torch.cuda.max_memory_allocated() - before


def _floor_us(workload: Workload, inputs: tuple[Any, ...], result: Any) -> float:
    """Each input read once and each output written once."""
    moved = sum(x.nbytes for x in tree_leaves((inputs, result)) if isinstance(x, torch.Tensor))
    if workload.function is torch.nn.functional.embedding:  # it reads only the rows that it returns
        moved += result.nbytes - inputs[1].nbytes
    return floor_us(moved)


def floor_us(moved_bytes: float, flops: float = 0) -> float:
    """The roofline bound: memory time or compute time, whichever is longer."""
    bytes_per_second, flops_per_second = ceilings()
    return max(moved_bytes / bytes_per_second, flops / flops_per_second) * 1e6


@cache
def ceilings() -> tuple[float, float]:
    """Bytes a second of a large copy, and FLOPs a second of a large bf16 product, both by stock PyTorch."""
    source, matrix = Data("cuda")(2**30), Data("cuda")(8192, 8192)
    copy_us = timing.gpu_time(partial(torch.empty_like(source).copy_, source))
    return 2 * source.nbytes / copy_us * 1e6, 2 * 8192**3 / timing.gpu_time(lambda: matrix @ matrix) * 1e6
