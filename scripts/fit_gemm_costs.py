"""Measures GEMM configs on this machine's GPU, and fits kernels/gemm/heuristics/nvidia_costs.py to such measurements.

    python scripts/fit_gemm_costs.py measure times.json --seed 1    # a GPU; about a minute once compiled
    python scripts/fit_gemm_costs.py fit times.json                 # needs scipy; prints the constants to paste
    python scripts/fit_gemm_costs.py score times.json               # the planner's pick against the best measured

Seed 0 draws the benchmark's products, so measure those only to score.
"""

from __future__ import annotations

import json
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from statistics import geometric_mean
from typing import Any, NamedTuple

import numpy as np
import torch
import typer

import tilewright as tw
import tilewright.aten
from tilewright.bench.products import GemmShape, model_shapes
from tilewright.bench.runner import Data
from tilewright.core import REGISTRY, InapplicableConstraint, Planner, Policy, Spec
from tilewright.kernels.gemm import GemmConfig, Problem, as_pins, rank
from tilewright.kernels.gemm.heuristics import nvidia_costs as model
from tilewright.runtime.ambient import pinned
from tilewright.runtime.formats import records
from tilewright.targets import SM90
from tilewright.tuning import timing

app = typer.Typer(add_completion=False)

_SHARED_ERROR = 0.7  # of a product's mean error is forgiven, since it cannot change the ranking


class Measured(NamedTuple):
    problem: Problem
    times: dict[GemmConfig, float]


@app.command()
def measure(file: Path, seed: int = 1, count: int = 300) -> None:
    rows = []
    for product in model_shapes(seed, count):
        call = partial(torch.matmul, *product.operands(Data("cuda")))
        candidates = rank(_problem(product), SM90).candidates
        runs = []
        for config in [c.config for c in candidates if c.total < 3 * candidates[0].total]:
            try:
                with tw.enabled("all", include=["mm", "bmm"]), pinned(as_pins(config, {})):
                    runs.append((asdict(config), timing.gpu_time(call, repeats=5)))
            except InapplicableConstraint:
                continue
        rows.append({"problem": records.encode(_problem(product)._asdict()), "runs": runs})
    file.write_text(json.dumps(rows))


@app.command()
def fit(files: list[Path]) -> None:
    from scipy.optimize import least_squares

    measured = []
    for problem, times in _load(files):
        ranked = {c.config for c in rank(problem, SM90).candidates}
        measured.append(Measured(problem.bucket(), {config: t for config, t in times.items() if config in ranked}))
    names, tiles = list(vars(model.CONSTANTS)), list(model.FITS)
    start = np.log([*vars(model.CONSTANTS).values(), *(value for tile in tiles for value in model.FITS[tile])])

    def apply(logs: np.ndarray) -> None:
        values = [float(f"{value:.3g}") if final else float(value) for value in np.exp(logs)]
        model.CONSTANTS = replace(model.CONSTANTS, **dict(zip(names, values)))
        model.FITS.update(zip(tiles, map(model.Fit, values[len(names) :: 2], values[len(names) + 1 :: 2])))

    def errors(logs: np.ndarray) -> np.ndarray:
        apply(logs)
        return np.concatenate([*(_errors(*row) for row in measured if row.times), 0.03 * (logs - start)])

    final = False
    best = least_squares(errors, start, loss="soft_l1", f_scale=0.05, max_nfev=20).x
    final = True
    apply(best)
    print(model.CONSTANTS, *(f"CandidateTile{tuple(tile)}: Fit{tuple(model.FITS[tile])}," for tile in tiles), sep="\n")


def _errors(problem: Problem, times: dict[GemmConfig, float]) -> np.ndarray:
    """In logarithms, and weighted towards the configs that come near winning."""
    actual = np.array(list(times.values()))
    wrong = np.log([sum(model.cost(problem, config, SM90).values()) for config in times] / actual)
    weights = np.maximum((actual.min() / actual) ** 3, 0.1)
    return weights * (wrong - _SHARED_ERROR * np.average(wrong, weights=weights))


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
