"""How long a user waits: the first request of a fresh process, and later requests at new shapes."""

from __future__ import annotations

import json
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from typing import Any

import torch

from tilewright.bench.fresh_process import VARIANTS
from tilewright.bench.models.checks import Reference
from tilewright.bench.models.jobs import JOBS
from tilewright.bench.runner import Bench, FailedRow, Row

Figures = dict[str, Any]

_SERIES = {
    "first_s": "first request, s",
    "median_s": "median later request, s",
    "worst_s": "worst later request, s",
    "over_250_ms": "later requests over 0.25 s",
    "over_1_s": "later requests over 1 s",
    "later_compiles": "compiles in later requests",
}


def in_fresh_process(bench: Bench, job: str, variant: str, caches: str | None = None) -> Figures:
    """With no `caches`, the process starts from empty ones."""
    command = [sys.executable, "-m", "tilewright.bench.fresh_process", variant, "--results", f"--job={job}"]
    command += [f"--seed={bench.seed}", f"--mode={bench.mode}", f"--device={bench.device}"]
    command += ["--tiny"] * bench.tiny + ([f"--caches={caches}"] if caches else [])
    torch.cuda.empty_cache()  # the process needs the memory that earlier groups left reserved
    return figures_of(command, bench.log)


def figures_of(command: Sequence[str], log: Callable[[str], None]) -> Figures:
    """Runs `fresh_process`, and passes on its progress line by line."""
    figures: Figures = {}
    # Errors go to a file, since a second pipe that nobody reads could fill up.
    with tempfile.TemporaryFile("w+", errors="replace") as errors:
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=errors, text=True) as process:
            for line in process.stdout or ():
                if line.startswith('{"'):
                    figures = json.loads(line)
                else:
                    log(line.rstrip())
        if process.returncode or not figures:
            errors.seek(0)
            raise RuntimeError(f"the process ended with {process.returncode}: {errors.read()[-2000:]}")
    return figures


def startup(bench: Bench) -> Iterator[Row | FailedRow]:
    return _variants(bench, "startup", ("empty", "cached"))


def waiting(bench: Bench) -> Iterator[Row | FailedRow]:
    return _variants(bench, "waiting", ("empty", "cached", "no-wait", "warmed"))


def _variants(bench: Bench, job: str, variants: Sequence[str]) -> Iterator[Row | FailedRow]:
    stock = cache(partial(in_fresh_process, bench, job, "stock"))
    exact = cache(partial(_in_float32, bench, job))
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as caches:
        from_empty = cache(partial(in_fresh_process, bench, job, "empty", caches))

        def ours(variant: str) -> Figures:
            if variant == "cached":
                from_empty()  # it fills the caches
                return in_fresh_process(bench, job, variant, caches)
            return from_empty() if variant == "empty" else in_fresh_process(bench, job, variant)

        for variant in variants:
            if bench.wants(name := f"{JOBS[job].subject.name}, {VARIANTS[variant]}"):
                yield bench.attempt(name, _row, partial(ours, variant), stock, exact)


def _row(
    bench: Bench, name: str, run_ours: Callable[[], Figures], run_stock: Callable[[], Figures], exact: Callable[[], Any]
) -> Row:
    # Stock runs second, so that it is the one to find PyTorch's files in the page cache.
    ours, stock = run_ours(), run_stock()
    Reference(_results(stock), exact()).check(name, _results(ours))
    labels = _SERIES if len(ours["seconds"]) > 1 else {"first_s": "seconds"}
    labels = labels | ({"warm_s": "tw.warm, s"} if ours["warm_s"] else {})
    figures = {label: (stock[key], ours[key]) for key, label in labels.items()}
    return Row(bench.group, name, stock["first_s"] * 1e6, ours["first_s"] * 1e6, ours["served"], figures=figures)


def _results(figures: Figures) -> list[torch.Tensor]:
    return [torch.tensor(values) for result in figures["results"] for values in result]


def _in_float32(bench: Bench, job: str) -> list[torch.Tensor]:
    model, requests = JOBS[job].prepare(bench.device, bench.tiny, bench.seed)
    step = JOBS[job].stepper(model.float(), bench.tiny)
    return [x.cpu() for request in (requests[0], requests[-1]) for x in step(request)]
