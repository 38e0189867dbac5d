"""Random operators."""

from __future__ import annotations

from typing import Any

import torch

from fuzzing.draw import Draw
from fuzzing.rules import Arguments, rule

_FLOATS = (torch.bfloat16, torch.float32, torch.float16, torch.float64)


def _generator(d: Draw) -> Arguments:
    seed = d.pick("seed", (None, 0, 2**63 + 5))
    return {"generator": None if seed is None else torch.Generator(d.device).manual_seed(seed)}


def _probabilities(d: Draw, shape: torch.Size) -> torch.Tensor:
    """Above zero, since a bad one would trip a device-side assertion."""
    dtype = d.pick("probabilities' dtype", _FLOATS, costly=True)
    by_columns = d.pick("by columns", (False, True), costly=True)
    x = (d.random("probabilities", shape, torch.float32) / 3).sigmoid().to(dtype)
    return x.t().contiguous().t() if by_columns and x.dim() == 2 else x


@rule("uniform", "exponential", "native_dropout")
def _continuous(d: Draw) -> Arguments:
    d.dtypes = _FLOATS
    low, high = d.pick("bounds", ((0.0, 1.0), (-0.1, 0.1), (3.0, 3.0), (1.0, 0.0), (-7.3, 1e4)))
    given = {"from": low, "to": high, "lambd": d.pick("rate", (1.0, 0.3, 0.0))}
    return given | {"p": d.pick("p", (0.1, 0.5, 0.0, 0.999)), "train": True} | _generator(d)


@rule("normal")
def _normal(d: Draw) -> Arguments:
    d.dtypes, form = _FLOATS, d.overload.partition(".")[2].split("_")
    mean: Any = d.shape() if form[0] == "Tensor" else d.pick("mean", (0.0, -1.3))
    std: Any = d.tensor("std", d.shape()).abs() if form[1:2] == ["Tensor"] else d.pick("std", (1.0, 0.02, 0.0, -1.0))
    return {"mean": mean, "std": std} | _generator(d)


@rule("bernoulli")
def _bernoulli(d: Draw) -> Arguments:
    d.values, form = ("normal",), d.overload
    if form == "bernoulli_.float":
        return {"p": d.pick("p", (0.5, 0.1, 0.0, 1.0, 1.5))} | _generator(d)
    if form == "bernoulli.out":
        return {"self": _probabilities(d, d.shape())} | _generator(d)
    return {"p": _probabilities(d, d.shape()[d.pick("broadcast", (0, 1), costly=True) :])} | _generator(d)


@rule("random")
def _integers(d: Draw) -> Arguments:
    ends = (2, 100, 2**28 - 1, 2**28, 2**40, *[None] * d.overload.endswith("from"))
    return {"from": d.pick("from", (0, -5, 1)), "to": d.pick("to", ends, usually=0.3)} | _generator(d)


@rule("multinomial")
def _multinomial(d: Draw) -> Arguments:
    d.values = ("normal",)
    shape = torch.Size([d.size("rows", least=1), d.size("classes", least=1)][d.pick("one row", (0, 1), costly=True) :])
    return {"self": _probabilities(d, shape), "num_samples": 1} | _generator(d)
