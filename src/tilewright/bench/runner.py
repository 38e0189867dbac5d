"""What every benchmark shares: its settings, its rows, the check against stock PyTorch, and the roofline."""

from __future__ import annotations

import gc
import resource
import traceback
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch

from tilewright.compat import tree_leaves
from tilewright.core.policy import Mode
from tilewright.runtime.report import report
from tilewright.runtime.switch import enabled
from tilewright.tuning import timing
from tilewright.tuning.timing import Timed

MIB, GIB = 2**20, 2**30


class WrongResult(RuntimeError):
    pass


@dataclass
class Row:
    group: str
    name: str
    stock_us: float
    ours_us: float
    served: bool = True  # False if only PyTorch's kernels ran
    ceiling_share: float | None = None  # the roofline time over ours
    stock_peak_bytes: int | None = None  # the most that one call allocates
    ours_peak_bytes: int | None = None
    peers_us: dict[str, float | None] = field(default_factory=dict)  # None where a peer failed or was wrong
    figures: dict[str, tuple[float, float]] = field(default_factory=dict)  # (baseline, ours) for each other measure
    notes: dict[str, str] = field(default_factory=dict)  # by subject, such as why a peer has no time

    @property
    def speedup(self) -> float:
        return self.stock_us / self.ours_us

    @property
    def ranked_rivals(self) -> list[tuple[str, float]]:
        """Stock and each peer that has a time, the quickest first."""
        timed = [(peer, us) for peer, us in self.peers_us.items() if us is not None]
        return sorted([("stock", self.stock_us), *timed], key=lambda rival: rival[1])


@dataclass
class FailedRow:
    group: str
    name: str
    error: str


@dataclass(frozen=True)
class Data:
    """Makes random inputs. Tests divide the large sizes by `shrink`."""

    device: str
    shrink: int = 1

    def size(self, size: int) -> int:
        return size // self.shrink if size >= 2048 else size

    def __call__(self, *shape: int, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
        return torch.randn([self.size(size) for size in shape], dtype=dtype, device=self.device)

    def ids(self, count: int, limit: int) -> torch.Tensor:
        return torch.randint(self.size(limit), (self.size(count),), device=self.device)


@dataclass(frozen=True)
class Bench:
    """One run of one group. A group is a function from this to its rows, and `catalogue` lists them."""

    group: str
    mode: Mode = "fast"
    peers: Sequence[str] = ()
    device: str = "cuda"
    tiny: bool = False  # small enough for the interpreter
    seed: int = 0  # of the groups that draw their shapes
    only: Sequence[str] = ()  # those groups run only the rows whose names contain one of these
    log: Callable[[str], None] = lambda line: None  # takes the figures that are known before a row is
    store: Callable[[Row], None] = lambda row: None  # takes a row that is not finished, in case the run is cut short

    def wants(self, name: str) -> bool:
        return not self.only or any(text.lower() in name.lower() for text in self.only)

    def size(self, full: int, tiny: int) -> int:
        return tiny if self.tiny else full

    def data(self) -> Data:
        return Data(self.device, shrink=self.size(1, 128))

    def attempt(self, name: str, measure: Callable[..., Row], *args: Any) -> Row | FailedRow:
        """Returns `measure(self, name, *args)`. An error fails only that row, so the others keep their figures."""
        gc.collect()  # a reference cycle may still hold an earlier model, which would count in the peak memory
        try:
            return measure(self, name, *args)
        except Exception:
            return FailedRow(self.group, name, traceback.format_exc(-6))


def in_turns(
    timer: Callable[[], float], mode: Mode, turns: int, device: str = "cuda", batch_invariant: bool = False
) -> tuple[float, float]:
    return alternate(timer, partial(enabled, mode, batch_invariant=batch_invariant, device=device), turns)


def alternate(
    timer: Callable[[], float],
    ours: Callable[[], AbstractContextManager[Any]],
    turns: int,
    stock: Callable[[], AbstractContextManager[Any]] = nullcontext,
) -> tuple[float, float]:
    """Stock's time and ours, from the turn with the median ratio.

    A shared host changes speed by half from one second to the next, so only times taken back to back are comparable.
    """
    pairs = []
    for _ in range(turns):
        with stock():
            stock_us = timer()
        with ours():
            pairs.append((stock_us, timer()))
    return median_turn(pairs)


def median_turn(pairs: Sequence[tuple[float, float]]) -> tuple[float, float]:
    return sorted(pairs, key=lambda pair: pair[0] / pair[1])[len(pairs) // 2]


def check(name: str, call: Timed, mode: Mode, device: str) -> tuple[Any, bool]:
    """Compares the call's results with the switch off and on. Returns stock's, and whether any of our kernels ran."""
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


def peak_bytes(call: Timed) -> int:
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    call()
    return torch.cuda.max_memory_allocated() - before


def free_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def host_bytes() -> int:
    """The resident set of this process."""
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()


def driver_bytes(device: str) -> int:
    """All memory in use on the card, which includes kernels, graphs and other processes."""
    free, total = (0, 0) if device == "cpu" else torch.cuda.mem_get_info()
    return total - free


def floor_us(moved_bytes: float, flops: float = 0) -> float:
    """The roofline bound: memory time or compute time, whichever is longer."""
    bytes_per_second, flops_per_second = ceilings()
    return max(moved_bytes / bytes_per_second, flops / flops_per_second) * 1e6


@cache
def ceilings() -> tuple[float, float]:
    """The bandwidth of a large copy in bytes/s, and the FLOP/s of a large bf16 GEMM, both by stock PyTorch."""
    source, matrix = Data("cuda")(2**30), Data("cuda")(8192, 8192)
    copy_us = timing.gpu_time(partial(torch.empty_like(source).copy_, source))
    return 2 * source.nbytes / copy_us * 1e6, 2 * 8192**3 / timing.gpu_time(lambda: matrix @ matrix) * 1e6
