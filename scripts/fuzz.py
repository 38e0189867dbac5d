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
from fuzzing.own import FUNCTIONS
from fuzzing.pairs import FAMILIES, run_pair

import tilewright as tw
from tilewright.core import REGISTRY
from tilewright.runtime import native
from tilewright.tuning.timing import synchronize

_PATIENCE = 4  # a family leaves a theme whose pairs outnumber its served calls by this many
_FRUITLESS_ROUNDS = 50  # in a row end a worker, which would never reach its calls
_HANG_SECONDS = 120  # for one pair, with its compiles
_SHOWN_IN_FULL = 2  # mismatches of one family


class Progress(ctypes.Structure):
    """Shared with the parent, so that it outlives a crash."""

    _fields_ = (
        *((name, ctypes.c_int64) for name in ("pairs", "ran", "mismatches", "compiles", "own", "reached")),
        ("since", ctypes.c_double),  # when the pair began
        ("pair", ctypes.c_char * 128),
    )


def work(share: list[Pair], device: str, calls: int, deadline: float, job: int, progresses: list[Progress]) -> None:
    """Goes round its families. On a GPU each keeps to one theme, and so to a few binaries."""
    progress, reached, fruitless = progresses[job], set(), 0
    themes, patience = [first.theme for first in share], [_PATIENCE] * len(share)
    faults: Counter[str] = Counter()
    for turn, (family, *_) in itertools.cycle(enumerate(share)):
        if sum(each.ran for each in progresses) >= calls or time.time() > deadline:
            break
        if fruitless == _FRUITLESS_ROUNDS * len(share):
            break
        progress.pairs += 1
        pair = Pair(family, themes[turn], progress.pairs)
        progress.pair, progress.since = str(pair).encode(), time.time()
        result = run_pair(pair, device)
        progress.ran += result.ran
        progress.own += result.ran * (family in FUNCTIONS)
        fruitless = 0 if result.ran else fruitless + 1
        if result.ran:
            reached.add(turn)
        patience[turn] += result.ran - 1
        if device == "cpu" or not patience[turn]:
            themes[turn], patience[turn] = themes[turn] + 1, _PATIENCE
        if result.fault:
            progress.mismatches += 1
            faults[family] += 1
            _show(str(pair), result.fault if faults[family] <= _SHOWN_IN_FULL else result.fault[:150])
            synchronize()  # ends the worker if its context is lost
    progress.compiles += tw.report(reset=True).compiles
    progress.reached = len(reached)
    if progress.pairs > _PATIENCE * len(share) and len(reached) < len(share):
        print("No call ran of", *[first.family for turn, first in enumerate(share) if turn not in reached], flush=True)


def _show(pair: str, fault: str) -> None:
    print(f"MISMATCH: python scripts/fuzz.py --replay {pair}\n{fault}\n", flush=True)


def _supervise(shares: list[list[Pair]], device: str, calls: int, deadline: float) -> list[Progress]:
    """A worker that dies or hangs is a mismatch, and another takes up its share, less that family."""
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")  # PyTorch warns of many odd calls
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch", "tilewright.verification"])
    progresses = [context.RawValue(Progress) for _ in shares]
    running: dict[Any, Any] = {}

    def start(job: int, share: list[Pair]) -> None:
        progresses[job].pair, progresses[job].since = b"", time.time()
        process = context.Process(target=work, args=(share, device, calls, deadline, job, progresses), daemon=True)
        process.start()
        running[process.sentinel] = process, job, share

    for job, share in enumerate(shares):
        start(job, share)
    while running:
        for process, job, _ in running.values():
            if time.time() > progresses[job].since + _HANG_SECONDS:
                process.kill()
        for sentinel in wait(running, 1):
            process, job, share = running.pop(sentinel)
            process.join()
            if process.exitcode:
                progresses[job].mismatches += 1
                _show(pair := progresses[job].pair.decode(), f"The worker died with exit code {process.exitcode}.")
                if pair and (rest := [first for first in share if first.family != _pair(pair).family]):
                    start(job, rest)
    return progresses


def _pair(text: str) -> Pair:
    family, theme, number = text.split("/")
    if family not in FAMILIES and family not in FUNCTIONS:
        raise ValueError(family)
    return Pair(family, int(theme), int(number))


def _first_pairs(only: list[str], device: str, seed: int, own: int) -> list[Pair]:
    """Dealt out in this order, each worker gets as many of the slow compiles as the others."""
    ops = {family: REGISTRY[names[0]] for family, names in FAMILIES.items() if family in only}
    absent_library = "cudnn_" if torch.version.hip else "miopen_"
    families = [name for name, op in ops.items() if op.runs_on(device) and not name.startswith(absent_library)]
    Random(seed).shuffle(families)
    families.sort(key=lambda name: (ops[name].multiplies_matrices or "attention" in name, ops[name].elementwise))
    functions = [name for name in FUNCTIONS if name in only or "tw" in only]
    turns = [*itertools.product(families, [0]), *itertools.product(functions, range(own))]
    return [Pair(family, seed * 10**6 + turn * 10**4, 0) for family, turn in turns]


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=int, default=1000, help="stop when this many have run on our kernels")
    parser.add_argument("--seconds", type=float, default=float("inf"), help="or when this time has passed")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="workers; 0 runs it in this process")
    names = [*FAMILIES, *FUNCTIONS, "tw"]
    parser.add_argument("--only", nargs="+", choices=names, metavar="FAMILY", help="such as add, tw.rope, or tw")
    parser.add_argument("--own", type=int, default=1, help="how many families each of our own functions counts as")
    parser.add_argument("--replay", type=_pair, metavar="PAIR", help="run one pair that was printed")
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args(argv)
    device, start = options.device, time.time()
    if options.replay:
        ran, fault = run_pair(options.replay, device)
        print(fault or f"{ran} calls ran on our kernels, and agreed")
        return bool(fault)

    firsts = _first_pairs(options.only or names, device, options.seed, options.own)
    if not firsts or options.jobs < 0:
        parser.error(f"--jobs must not be negative, and some family must run on {device}")
    native.build()
    limits = (device, options.calls, start + options.seconds)
    if jobs := min(options.jobs, len(firsts)):
        progresses = _supervise([firsts[job::jobs] for job in range(jobs)], *limits)
    else:
        progresses = [Progress()]
        work(firsts, *limits, 0, progresses)
    ran, own, reached, mismatches, compiles = (
        sum(getattr(progress, name) for progress in progresses)
        for name in ("ran", "own", "reached", "mismatches", "compiles")
    )
    print(
        f"{ran:,} calls ran on our kernels, in {reached} of {len(firsts)} families, with {mismatches:,} mismatches. "
        f"{own:,} were of our own functions. {compiles:,} kernels, {time.time() - start:.0f} s on {device}."
    )
    return bool(mismatches or not ran)


if __name__ == "__main__":
    sys.exit(main())
