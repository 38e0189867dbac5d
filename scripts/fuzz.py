"""A seeded differential fuzzer, aimed at the plan cache: pairs of calls that differ in one thing only.

It uses the GPU if there is one, and the interpreter if not. Each mismatch is printed with the command that replays it.
"""

from __future__ import annotations

import argparse
import ctypes
import itertools
import multiprocessing
import os
import sys
import time
from collections import Counter
from multiprocessing.connection import wait
from random import Random
from typing import Any

import torch
from fuzzing.draw import Pair
from fuzzing.pairs import FAMILIES, run_pair

import tilewright as tw
from tilewright.bench.timing import synchronize
from tilewright.core import REGISTRY
from tilewright.runtime import native

_PATIENCE = 4  # a family leaves a theme whose pairs outnumber its served calls by this many
_HANG_SECONDS = 20  # past the deadline, which a compile may overrun
_SHOWN_IN_FULL = 2  # mismatches of one family


class Progress(ctypes.Structure):
    """Shared with the parent, so that it outlives a crash."""

    _fields_ = (
        *((name, ctypes.c_int64) for name in ("pairs", "ran", "mismatches", "compiles", "families")),
        ("pair", ctypes.c_char * 128),
    )


def work(families: list[str], device: str, seed: int, calls: int, deadline: float, progress: Progress) -> None:
    """Goes round its families. On a GPU each keeps to one theme, and so to a few binaries."""
    themes = dict.fromkeys(families, seed * 10**6 + progress.pairs)
    patience = dict.fromkeys(families, _PATIENCE)
    ran: Counter[str] = Counter()
    faults: Counter[str] = Counter()
    for family in itertools.cycle(families):
        if progress.ran >= calls or time.time() > deadline:
            break
        progress.pairs += 1
        pair = Pair(family, themes[family], progress.pairs)
        progress.pair = str(pair).encode()
        result = run_pair(pair, device)
        progress.ran += result.ran
        ran[family] += result.ran
        patience[family] += result.ran - 1
        if device == "cpu" or not patience[family]:
            themes[family], patience[family] = themes[family] + 1, _PATIENCE
        if result.fault:
            progress.mismatches += 1
            faults[family] += 1
            _show(str(pair), result.fault if faults[family] <= _SHOWN_IN_FULL else result.fault[:150])
            synchronize()  # ends the worker if its context is lost
    progress.compiles, progress.families = tw.report(reset=True).compiles, len(+ran)


def _show(pair: str, fault: str) -> None:
    print(f"MISMATCH: python scripts/fuzz.py --replay {pair}\n{fault}\n", flush=True)


def _supervise(shares: list[list[str]], device: str, seed: int, calls: int, deadline: float) -> list[Progress]:
    """A worker that dies or hangs is a mismatch, and another takes up its share, less that family."""
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")  # PyTorch warns of many odd calls
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch", "tilewright.verification"])
    progresses = [context.RawValue(Progress) for _ in shares]
    running: dict[Any, Any] = {}

    def start(share: list[str], progress: Progress, quota: int) -> None:
        progress.pair = b""
        process = context.Process(target=work, args=(share, device, seed, quota, deadline, progress), daemon=True)
        process.start()
        running[process.sentinel] = process, share, progress, quota

    for share, progress in zip(shares, progresses):
        start(share, progress, -(-calls * len(share) // sum(map(len, shares))))
    while running:
        if not (ended := wait(running, _HANG_SECONDS)):
            for process, *_ in running.values() if time.time() > deadline + _HANG_SECONDS else ():
                process.kill()
        for sentinel in ended:
            process, share, progress, quota = running.pop(sentinel)
            process.join()
            if process.exitcode:
                progress.mismatches += 1
                _show(pair := progress.pair.decode(), f"The worker died with exit code {process.exitcode}.")
                if pair and (rest := [family for family in share if family != pair.split("/")[0]]):
                    start(rest, progress, quota)
    return progresses


def _pair(text: str) -> Pair:
    family, theme, number = text.split("/")
    if family not in FAMILIES:
        raise ValueError(family)
    return Pair(family, int(theme), int(number))


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=int, default=1000, help="stop when this many have run on our kernels")
    parser.add_argument("--seconds", type=float, default=float("inf"), help="or when this time has passed")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="workers; 0 runs it in this process")
    parser.add_argument("--only", nargs="+", choices=FAMILIES, metavar="FAMILY", help="such as add or _softmax")
    parser.add_argument("--replay", type=_pair, metavar="PAIR", help="run one pair that was printed")
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args(argv)
    device, start = options.device, time.time()
    if options.replay:
        ran, fault = run_pair(options.replay, device)
        print(fault or f"{ran} calls ran on our kernels, and agreed")
        return bool(fault)

    ops = {family: REGISTRY[names[0]] for family, names in FAMILIES.items()}
    families = [family for family in options.only or FAMILIES if ops[family].runs_on(device)]
    if not families or options.jobs < 0:
        parser.error(f"--jobs must not be negative, and some family must run on {device}")
    Random(options.seed).shuffle(families)
    # Dealt out in this order, each worker gets as many of the slow compiles as the others.
    families.sort(key=lambda name: (ops[name].multiplies_matrices or "attention" in name, ops[name].elementwise))
    native.build()
    limits = (device, options.seed, options.calls, start + options.seconds)
    if jobs := min(options.jobs, len(families)):
        progresses = _supervise([families[job::jobs] for job in range(jobs)], *limits)
    else:
        progresses = [Progress()]
        work(families, *limits, progresses[0])
    ran, mismatches, compiles, reached = (
        sum(getattr(progress, name) for progress in progresses)
        for name in ("ran", "mismatches", "compiles", "families")
    )
    print(
        f"{ran:,} calls ran on our kernels, in {reached} of {len(families)} families, with {mismatches:,} mismatches. "
        f"{compiles:,} kernels, {time.time() - start:.0f} s on {device}."
    )
    return bool(mismatches or not ran)


if __name__ == "__main__":
    sys.exit(main())
