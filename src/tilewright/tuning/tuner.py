"""Checks and times a product's best candidates, and PyTorch's kernel beside them."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from tilewright.core.dtypes import FP8, short_name
from tilewright.kernels.gemm import GemmConfig, Problem, as_pins
from tilewright.kernels.gemm.heuristics.ranking import Winner
from tilewright.runtime.ambient import pinned
from tilewright.targets import Target
from tilewright.tuning import timing
from tilewright.tuning.scratch_product import ScratchProduct

_FINALISTS = 3
_FINAL_ROUNDS = 3
_HOST_MAY_LIMIT = 50  # microseconds on the GPU, above which no call's host time is longer
_INTERPRETED_TERMS = 2**27
_MOST_ELEMENTS = 2**40  # past any card's memory, and short of overflowing PyTorch's sizes


class TuningResult(NamedTuple):
    winner: Winner | None  # None if every candidate was rejected
    gain: float | None  # over the first candidate that was not
    rejected: dict[GemmConfig, str]


def obstacle(problem: Problem, target: Target) -> str | None:
    """Why the product cannot be timed here."""
    if problem.groups:
        return "a grouped product's time depends on its routing, which is not recorded"
    if problem.is_packed or problem.block_scaled:
        return "the time of a product with scales depends on their layout, which is not recorded"
    if problem.dtype in FP8 and problem.dtype not in target.gemm.fp8_dtypes:
        return f"{target.name} has no product of {short_name(problem.dtype)}"
    elements = problem.batch * (problem.m * problem.n + (problem.m + problem.n) * problem.k)
    if elements > _MOST_ELEMENTS:
        return "its scratch tensors do not fit in memory"
    if target.interpreted and problem.batch * problem.m * problem.n * problem.k > _INTERPRETED_TERMS:
        return f"the interpreter's limit is {_INTERPRETED_TERMS:,} for batch x M x N x K"
    return None


def tune(
    problem: Problem, configs: Sequence[GemmConfig], target: Target, device: torch.device, advance: Callable[[], None]
) -> TuningResult:
    """`advance` is called after each config."""
    product, on_gpu = ScratchProduct(problem, target, device), device.type != "cpu"

    def measure(call: timing.Timed, config: GemmConfig | None = None) -> float:
        with pinned(as_pins(config, {})):
            return timing.gpu_time(call) if on_gpu else timing.wall_time([call])

    def with_host_time(microseconds: float, call: timing.Timed, config: GemmConfig | None = None) -> float:
        """A stream of calls goes at the pace of the slower side."""
        with pinned(as_pins(config, {})):
            return (
                max(microseconds, timing.host_time(call)) if on_gpu and microseconds < _HOST_MAY_LIMIT else microseconds
            )

    times, rejected = {}, {}
    for config in configs:
        if reason := _fault(product, config):
            rejected[config] = reason
        else:
            times[config] = measure(product.run, config)
        advance()
    if not times:
        return TuningResult(None, None, rejected)

    # Clocks drift, so the closest are timed again in turns, with the planner's pick and PyTorch.
    pick = next(iter(times))
    finals: dict[GemmConfig, list[float]] = {c: [] for c in [pick, *sorted(times, key=times.__getitem__)[:_FINALISTS]]}
    with product.stock() as stock:
        stock_times = []
        for _ in range(_FINAL_ROUNDS if on_gpu else 1):
            for config, samples in finals.items():
                samples.append(measure(product.run, config) if on_gpu else times[config])
            stock_times += [measure(stock)] if stock else []
        theirs = round(with_host_time(statistics.median(stock_times), stock), 2) if stock else None
    medians = {config: statistics.median(samples) for config, samples in finals.items()}
    best = min(medians, key=medians.__getitem__)
    ours = round(with_host_time(medians[best], product.run, best), 2)
    winner = Winner(problem, best, ours, theirs, beats_stock=theirs is None or ours < theirs)
    return TuningResult(winner, medians[pick] / medians[best], rejected)


def _fault(product: ScratchProduct, config: GemmConfig) -> str | None:
    try:
        with pinned(as_pins(config, {})):
            return None if product.is_right() else "its result is wrong"
    except torch.AcceleratorError:  # the device is lost, and every other config would fail too
        raise
    except Exception as error:  # Triton's compiler raises many kinds
        return f"it did not run: {(str(error).strip() or type(error).__name__).splitlines()[-1]}"
