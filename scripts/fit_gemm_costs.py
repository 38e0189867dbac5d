"""Measures GEMM configs on this machine's GPU, and fits the cost models in kernels/gemm/heuristics to them.

    python scripts/fit_gemm_costs.py measure h100.json --seed 1     # a GPU; about a minute once compiled
    python scripts/fit_gemm_costs.py fit h200.json h100.json        # needs scipy; prints the constants to paste
    python scripts/fit_gemm_costs.py score h100.json                # the planner's pick against the best measured

Each file has a memory rate of its own in the fit, and the first one's is printed. Seed 0 draws the benchmarks'
products, so measure those only to score. The portable kernel's constants and short tiles also decide for decoding and
experts, which are not measured here. So they change only with `--few-rows`.
"""

from __future__ import annotations

import json
from dataclasses import asdict
from functools import partial
from itertools import groupby
from math import log
from pathlib import Path
from statistics import geometric_mean
from typing import Any, NamedTuple

import numpy as np
import torch
import typer

import tilewright as tw
import tilewright.aten
from tilewright.bench.operators.products import GemmShape, mid_sized_shapes, model_shapes
from tilewright.bench.runner import Data
from tilewright.core import REGISTRY, InapplicableConstraint, Planner, Policy, Spec
from tilewright.kernels.gemm import GemmConfig, Problem, as_pins, rank
from tilewright.kernels.gemm.heuristics import hopper_costs, nvidia_costs
from tilewright.kernels.gemm.heuristics.choices import cost_of
from tilewright.runtime.ambient import pinned
from tilewright.runtime.formats import records
from tilewright.targets import SM90
from tilewright.tuning import timing

app = typer.Typer(add_completion=False)

_SHARED_ERROR_WEIGHT = 0.5  # an error that all of a product's configs share cannot change the ranking
_PRIOR_WEIGHT, _KEPT_WEIGHT = 0.05, 1000.0
_FEW_ROWS = 32
_MODELS: tuple[Any, ...] = nvidia_costs, hopper_costs


class Measured(NamedTuple):
    problem: Problem
    times: dict[GemmConfig, float]


@app.command()
def measure(file: Path, seed: int = 1, count: int = 300) -> None:
    rows = []
    for product in [*model_shapes(seed, count), *mid_sized_shapes(seed, count // 2)]:
        call = partial(torch.matmul, *product.operands(Data("cuda")))
        candidates = rank(_problem(product), SM90).candidates
        runs = []
        for config in [c.config for c in candidates if c.total < 1.5 * candidates[0].total]:
            try:
                with tw.enabled("all", include=["mm", "bmm"]), pinned(as_pins(config, {})):
                    runs.append((asdict(config), timing.gpu_time(call, repeats=5)))
            except InapplicableConstraint:
                continue
        rows.append({"problem": records.encode(_problem(product)._asdict()), "runs": runs})
    file.write_text(json.dumps(rows))


class Run(NamedTuple):
    file: int
    product: int
    problem: Problem
    config: GemmConfig
    time: float
    weight: float  # it is highest for the configs that come near winning


def _runs(files: list[Path]) -> list[Run]:
    runs: list[Run] = []
    measured = [(file, row) for file, path in enumerate(files) for row in _load([path])]
    for product, (file, (problem, times)) in enumerate(measured):
        ranking, best = rank(problem, SM90), min(times.values())
        for config in times.keys() & {c.config for c in ranking.candidates}:
            runs.append(Run(file, product, problem, config, times[config], max((best / times[config]) ** 3, 0.1)))
    return runs


def _tile_of(config: GemmConfig) -> tuple[int, ...]:
    """Its key in FITS, for 16-bit operands."""
    sides = config.block_m, config.block_n, 2 * config.block_k
    return (
        (*sides, config.num_stages)
        if config.warp_specialized
        else (*sides, config.num_warps, config.num_stages, config.is_persistent)
    )


@app.command()
def fit(files: list[Path], few_rows: bool = False) -> None:
    """The unknowns are logarithms: of the constants, the files' memory rates, the tiles' fits and the shared errors."""
    from scipy.optimize import least_squares
    from scipy.sparse import eye, lil_matrix, vstack

    runs = _runs(files)
    constants = [(model, name) for model in _MODELS for name in vars(model.CONSTANTS)]
    tiles = [(model, tile) for model in _MODELS for tile in model.FITS]
    known = [getattr(model.CONSTANTS, name) for model, name in constants]
    known += [nvidia_costs.CONSTANTS.memory_rate] * len(files)
    fits, products = [value for model, tile in tiles for value in model.FITS[tile][:2]], runs[-1].product + 1
    start, first_fit, first_error = np.log([*known, *fits, *[1] * products]), len(known), len(known) + len(fits)
    priors = np.where(np.arange(len(start)) < first_error, _PRIOR_WEIGHT, _SHARED_ERROR_WEIGHT)
    if not few_rows:
        kept = [model is nvidia_costs for model, _ in constants] + [True] + [False] * (len(files) - 1)
        priors[:first_error][kept + [tile.rows <= _FEW_ROWS for _, tile in tiles for _ in range(2)]] = _KEPT_WEIGHT

    def apply(values: list[float], file: int) -> None:
        for (model, name), value in zip(constants, values):
            setattr(model.CONSTANTS, name, value)
        nvidia_costs.CONSTANTS.memory_rate = values[len(constants) + file]
        for (model, tile), step, begin in zip(tiles, values[first_fit::2], values[first_fit + 1 :: 2]):
            model.FITS[tile] = model.FITS[tile]._replace(step=step, start=begin)

    def errors(logs: np.ndarray) -> np.ndarray:
        found = []
        for file, some in groupby(runs, lambda run: run.file):
            apply(np.exp(logs).tolist(), file)
            for run in some:
                predicted = sum(cost_of(run.problem, run.config, SM90).values())
                found.append(run.weight * (log(predicted / run.time) - logs[first_error + run.product]))
        return np.concatenate([found, priors * (logs - start)])

    depends = lil_matrix((len(runs), len(start)))
    places = {tile: first_fit + 2 * i for i, (_, tile) in enumerate(tiles)}
    depends[:, :first_fit] = 1
    for row, run in enumerate(runs):
        place = places.get(_tile_of(run.config), 0)
        depends[row, [place, place + 1, first_error + run.product]] = 1
    sparsity = vstack([depends, eye(len(start))])
    best = least_squares(
        errors,
        start,
        bounds=(start - 1.5, start + 1.5),
        jac_sparsity=sparsity,
        loss="soft_l1",
        f_scale=0.03,
        max_nfev=14,
    ).x
    apply([float(f"{value:.3g}") for value in np.exp(best)], 0)
    for model in _MODELS:
        print(model.CONSTANTS, *(f"{tuple(tile)}: {fit[:2]}" for tile, fit in model.FITS.items()), sep="\n")


@app.command()
def score(files: list[Path]) -> None:
    measured = _load(files)
    picks = [(times.get(rank(problem, SM90).candidates[0].config), min(times.values())) for problem, times in measured]
    shares = [best / picked for picked, best in picks if picked]
    print(f"{len(shares)} of {len(picks)} picks were measured: {geometric_mean(shares):.1%} of the best config's speed")


def _load(files: list[Path]) -> list[Measured]:
    rows: list[Any] = [row for file in files for row in json.loads(file.read_text())]
    return [
        Measured(
            records.decode_problem(row["problem"]),
            {GemmConfig(**{**config, "compiler_options": ()}): time for config, time in row["runs"]},
        )
        for row in rows
        if row["runs"]
    ]


def _problem(product: GemmShape) -> Problem:
    operands = [
        Spec(slot, x.dtype, tuple(x.shape), x.stride()) for slot, x in enumerate(product.operands(Data("meta")))
    ]
    p = Planner(SM90, Policy("all"), 2)
    REGISTRY["bmm" if product.batch > 1 else "mm"].planner(p, *operands)
    return p.decisions[0].problem


if __name__ == "__main__":
    app()
