"""Times one job in a fresh process: `python -m tilewright.bench.fresh_process VARIANT`. Its last line is JSON.

Only the package's lazy top level is imported before the clock starts, so Tilewright's imports count.
"""

from __future__ import annotations

import argparse
import json
import os
import sys
import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from importlib import import_module
from statistics import median
from time import perf_counter
from typing import Any

import torch

import tilewright as tw
from tilewright.bench.models.jobs import JOBS

VARIANTS = {
    "stock": "stock",
    "empty": "empty caches",
    "cached": "warm caches",
    "no-wait": "wait=False",
    "warmed": "after tw.warm",
}
_STALL_SECONDS = 0.25
_SETTLING_STEPS = 3  # of training, in which the optimizer makes its state and the allocator grows


def parse(arguments: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("variant", choices=VARIANTS)
    parser.add_argument("--job", choices=JOBS, default="waiting")
    parser.add_argument("--caches", help="their folder; by default a new one, or for `cached` the usual ones")
    parser.add_argument("--requests", type=int, help="stop after this many requests or steps")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--mode", choices=["fast", "all"], default="fast")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--tiny", action="store_true", help="small enough for the interpreter")
    parser.add_argument("--results", action="store_true", help="also print the first and last request's results")
    options = parser.parse_args(arguments)
    if options.requests is not None and options.requests < 1:
        parser.error("--requests must be at least 1")
    return options


def measure(options: argparse.Namespace, log: Callable[[str], None]) -> dict[str, Any]:
    """The first request's time includes the set-up, except for `tw.warm`, which has a figure of its own."""
    job, variant, ours = JOBS[options.job], options.variant, options.variant != "stock"
    model, requests = job.prepare(options.device, options.tiny, options.seed)
    step = job.stepper(model, options.tiny)
    if not ours:  # cuDNN's set-up for each new shape, which includes each decoded token, would flatter us
        torch.backends.cuda.enable_cudnn_sdp(False)
    if torch.accelerator.is_available():
        torch.accelerator.synchronize()

    start = perf_counter()
    if ours:
        settings: dict[str, Any] = {"wait": False} if variant == "no-wait" else {}
        tw.patch(model)
        tw.enable(options.mode, device=options.device, **settings)
    setup_s, warm_s = perf_counter() - start, 0.0
    if variant == "warmed":
        tw.warm(model, inference=not job.trains, training=job.trains)
        warm_s = perf_counter() - start - setup_s
        log(f"{variant}: tw.warm took {warm_s:.2f} s")

    seconds: list[float] = []
    compiles, results, counted = [], [], _compiles(ours)
    for request in requests[: options.requests]:
        start = perf_counter()
        results.append([x.tolist() for x in step(request)])  # reading them waits for the GPU
        seconds.append(perf_counter() - start)
        compiles.append(_compiles(ours) - counted)
        counted += compiles[-1]
        cost = f"{list(request['input_ids'].shape)}, {compiles[-1]} compiles"
        if len(seconds) == 1:
            log(f"{variant}: first request {setup_s + seconds[0]:.2f} s with {setup_s:.2f} s of set-up, {cost}")
        elif job.trains or compiles[-1] or seconds[-1] > _STALL_SECONDS:
            log(f"{variant}: request {len(seconds)} took {seconds[-1]:.3f} s, {cost}")

    return {
        "first_s": setup_s + seconds[0],
        "setup_s": setup_s,
        "warm_s": warm_s,
        **_spread(seconds[_SETTLING_STEPS if job.trains else 1 :]),
        "first_compiles": compiles[0],
        "later_compiles": sum(compiles[1:]),
        "served": ours and bool(tw.report().ran),
        "seconds": [round(time, 4) for time in seconds],
        **({"results": [results[0], results[-1]]} if options.results else {}),
    }


def _compiles(ours: bool) -> int:
    return tw.report().compiles if ours else 0


def _spread(seconds: Sequence[float]) -> dict[str, float]:
    if not seconds:
        return {}
    return {
        "median_s": median(seconds),
        "worst_s": max(seconds),
        "worst_over_median": max(seconds) / median(seconds),
        "over_250_ms": sum(time > _STALL_SECONDS for time in seconds),
        "over_1_s": sum(time > 1 for time in seconds),
    }


def main() -> None:
    options, log = parse(sys.argv[1:]), partial(print, flush=True)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as empty:
        if options.caches or options.variant != "cached":
            os.environ.pop("TILEWRIGHT_BUNDLE", None)
            os.environ["TILEWRIGHT_CACHE_DIR"] = f"{options.caches or empty}/tilewright"
            os.environ["TRITON_CACHE_DIR"] = f"{options.caches or empty}/triton"
        log(json.dumps(measure(options, log)))
        if options.variant != "stock":
            import_module("tilewright.runtime.workers").stop()  # before their caches are deleted


if __name__ == "__main__":
    main()
