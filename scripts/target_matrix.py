"""Compiles every kernel family for every NVIDIA and AMD architecture, with no GPU, and prints one table.

Every kernel must compile and fit the chip. A case that is declared as `tuned` must also use the matrix
instruction and not spill. The exit status is 1 if one does not, or if no case launches some kernel of the package.
"""

from __future__ import annotations

import argparse
import multiprocessing
import os
import pkgutil
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from functools import partial
from importlib import import_module
from itertools import product
from multiprocessing.connection import wait
from types import ModuleType
from typing import Any, NamedTuple

import aten_cases
import declared_cases
import torch
import torch.nn.functional as F
import triton
from declared_cases import train
from rich.console import Console
from rich.progress import track
from triton.runtime.cache import triton_key
from triton.runtime.jit import JITFunction

import tilewright as tw
from tilewright.aot import dry_run
from tilewright.aot.build import build_kernels
from tilewright.aot.crosscompile import trace
from tilewright.runtime.formats.workload import Call
from tilewright.targets import NAMED, Target

TARGETS = {target.name: target for target in NAMED.values()}
# These hold no kernel that an operator launches.
_OTHER_PACKAGES = ("__main__", "bench", "cli", "models", "testing")


def empty(*shape: int, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
    return torch.empty(shape, dtype=dtype, device="meta")


def ids(*shape: int) -> torch.Tensor:
    return empty(*shape, dtype=torch.int64)


def rms_norm(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return F.rms_norm(x, weight.shape, weight)


ATEN: dict[str, Callable[[], object]] = {
    "pointwise": lambda: (F.gelu(empty(4096, 4096)), empty(2, 512, 512).mT.contiguous()),
    "arithmetic": lambda: (empty(2**22, dtype=torch.float32) ** 2.5, ids(2**22) // 7),
    "reductions": lambda: (empty(2**22 + 1).sum(), empty(4096, 64).mean(0)),
    "rows": lambda: (empty(4096, 2**14).softmax(1), train(rms_norm, empty(2**14, 4096), empty(4096))),
    "peeled rows": lambda: (train(lambda x: x.log_softmax(1), empty(512, 50257)), empty(2, 50257).softmax(1)),
    "foreach": lambda: (torch._foreach_neg([empty(9)]), torch._foreach_norm([empty(9)])),
    "nll_loss": lambda: train(lambda x: F.nll_loss(x, ids(8), reduction="none"), empty(8, 5)),
    "rearranging": lambda: (torch.cat([empty(9, 64)] * 2, 1), empty(9, 64).flip(0), empty(9, 64).tril()),
    "indexing": lambda: (
        train(lambda table: F.embedding(ids(20), table), empty(320, 2048)),
        empty(9, 64).index_add_(0, ids(3), empty(3, 64)),
    ),
    "wide heads": lambda: train(tw.nn.attention, *[empty(2, 8, 2048, 256) for _ in range(3)]),
    "scans": lambda: empty(2**20).cumsum(0),
    "sort": lambda: empty(4, 4096).sort(),
    "topk": lambda: (empty(64, 32).topk(2), empty(4, 2**15).topk(8)),
}
ATEN |= {name: partial(case, aten_cases.Maker("meta")) for name, case in aten_cases.CASES.items()}
# A case with pins is for the sanitizers. Here the planners' own choices are on trial.
OWN = {name: case for name, (_, case) in declared_cases.CASES.items() if not case.pins}
CASES = [*ATEN, *OWN]

Place = tuple[str, str]  # a case and a target


class Cell(NamedTuple):
    kernels: int
    failures: list[str]
    limit: str | None = None  # of the compiler, which no plan avoids

    def __str__(self) -> str:
        return "FAIL" if self.failures else "limit" if self.limit else str(self.kernels or "-")


def limit_of(target: Target) -> str | None:
    if target.name == "gfx1250" and triton.__version__.startswith("3.6."):
        return "for gfx1250, Triton 3.6 has no WMMA and cannot link a kernel of many arguments"
    return "sm75 has no matrix instruction for bfloat16" if target.name == "sm75" else None


def calls_of(case: str, target: Target) -> list[Call]:
    fp8 = min(target.gemm.fp8_dtypes, key=str, default=None)
    function = ATEN[case] if case in ATEN else declared_cases.prepared(case, "meta", fp8)
    # With no matrix instruction, a large tile takes half a minute to compile.
    with tw.gemm.constraints(block_m=16, block_n=32, block_k=32) if limit_of(target) else nullcontext():
        return trace(function, (), target, "all")


def check(case: str, target: Target, calls: list[Call]) -> Cell:
    build = build_kernels(calls, target, None, {}, jobs=1)
    failures = build.failures + [f"{op} is declined: {reason}" for op, reason in build.declined]
    tuned = case in OWN and OWN[case].tuned
    if limit_of(target) and (tuned or failures):
        return Cell(
            len(build.kernels), [text for text in failures if "LLD failed to link" not in text], limit_of(target)
        )
    for kernel in build.kernels.values() if tuned else ():
        if kernel.spills:
            failures.append(f"{kernel.name} spills {kernel.spills} words")
        if not kernel.matrix_instruction and "tt.dot" in str(kernel.stages["ttir"]):
            failures.append(f"{kernel.name} has no matrix instruction")
    return Cell(len(build.kernels), failures)


def check_all(places: Sequence[Place], jobs: int) -> Iterator[tuple[Place, Cell]]:
    """As they finish. Each has a process of its own, because a failed assertion in LLVM ends it."""
    triton_key()  # it hashes all of Triton, which each process would otherwise repeat
    forking, waiting = multiprocessing.get_context("fork"), list(reversed(places))
    running: dict[Any, tuple[Place, Any]] = {}
    while waiting or running:
        while waiting and len(running) < jobs:
            case, name = place = waiting.pop()
            reader, writer = forking.Pipe(duplex=False)
            # Traced here, because autograd may not work after a fork.
            arguments = writer, case, TARGETS[name], calls_of(case, TARGETS[name])
            process = forking.Process(target=lambda pipe, *given: pipe.send(check(*given)), args=arguments)
            process.start()
            writer.close()
            running[reader] = place, process
        finished: Any = wait(running)[0]
        place, process = running.pop(finished)
        with finished:
            try:
                yield place, finished.recv()
            except EOFError:
                yield place, Cell(0, ["its process died, for the reason printed above"])
        process.join()


def missing_kernels() -> list[str]:
    """The package's entry points that no case launches on sm90."""
    target = TARGETS["sm90"]
    plans = [dry_run.plan(call, target).plan for case in CASES for call in calls_of(case, target)]
    launched = {launch.kernel.fn for plan in plans if plan for launch in plan.launches}
    return sorted(f"{function.__module__}.{function.__name__}" for function in entry_points() - launched)


def entry_points() -> set[Any]:
    """The jit functions that no other calls, and that ask which program they are or call one that does."""
    names = [module.name for module in pkgutil.walk_packages(tw.__path__, "tilewright.")]
    modules = [import_module(name) for name in names if name.split(".")[1] not in _OTHER_PACKAGES]
    functions = {value.fn for module in modules for value in vars(module).values() if isinstance(value, JITFunction)}
    placed = {function for function in functions if "program_id" in function.__code__.co_names}
    while callers := {function for function in functions - placed if placed.intersection(_callees(function))}:
        placed |= callers
    return placed.difference(*map(_callees, functions))


def _callees(function: Any) -> Iterator[Any]:
    names = function.__code__.co_names
    modules = [value for value in map(function.__globals__.get, names) if isinstance(value, ModuleType)]
    for scope, name in product([function.__globals__, *map(vars, modules)], names):
        if isinstance(scope.get(name), JITFunction):
            yield scope[name].fn


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--targets", nargs="+", choices=TARGETS, default=list(TARGETS), metavar="ARCH")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES), metavar="CASE")
    parser.add_argument("--jobs", type=int, default=len(os.sched_getaffinity(0)), help="default: one for each core")
    given = parser.parse_args()
    if given.jobs < 1:
        parser.error("--jobs must be at least 1")

    places = list(product(given.cases, given.targets))
    results = check_all(places, given.jobs)
    cells = dict(track(results, "Compiling", total=len(places), auto_refresh=False, console=Console(stderr=True)))

    print(f"Kernels that Triton {triton.__version__} compiled, and that fit")
    rows = {"": given.targets} | {case: [str(cells[case, name]) for name in given.targets] for case in given.cases}
    for label, row in rows.items():
        print(label.ljust(max(map(len, rows))), *[text.rjust(7) for text in row])
    for limit in sorted({cell.limit for cell in cells.values() if cell.limit}):
        print(f"limit: {limit}")
    failures = [f"{name}, {case}: {text}" for (case, name), cell in cells.items() for text in cell.failures]
    failures += [f"no case launches {kernel}" for kernel in missing_kernels()]
    for failure in failures:
        print(f"FAIL: {failure}")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
