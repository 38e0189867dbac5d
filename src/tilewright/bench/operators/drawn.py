"""A seeded draw of operators, dtypes, shapes and layouts, to find the cases that the fixed workloads miss."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import cycle
from math import log2
from random import Random
from statistics import geometric_mean
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from tilewright.aot import crosscompile
from tilewright.bench import output, runner
from tilewright.bench.runner import Bench, FailedRow, Row
from tilewright.core.dtypes import short_name
from tilewright.core.policy import Mode
from tilewright.runtime.device import current_device
from tilewright.targets import Target
from tilewright.tuning import timing
from tilewright.tuning.timing import Timed

CASES = 100
LEAST_SPEEDUP = 0.97
_TURNS, _TURNS_FOR_A_LOSS = 3, 9
_FLOATS = (torch.bfloat16, torch.bfloat16, torch.float16, torch.float32, torch.float32)
_HALVES = (torch.bfloat16, torch.float16)
_INTEGERS = (torch.int64, torch.int32)
_VOCABULARIES = (30522, 32000, 50257, 128256, 151936)
_LAYOUTS = ("contiguous",) * 5 + ("transposed", "sliced", "offset")

Functions = Mapping[str, Callable[..., Any]]


class Operand(NamedTuple):
    """Describes an input, so that drawing a case allocates nothing."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    layout: str = "contiguous"
    bounds: tuple[float, float] | None = None  # of uniform values. Floats are normal by default

    def make(self, device: str) -> Tensor:
        *outer, last = self.shape
        if self.layout == "transposed":
            return self._random([*outer[:-1], last, outer[-1]], device).mT
        if self.layout == "sliced":
            return self._random([*outer, 2 * last], device)[..., :last]
        if self.layout == "offset":
            return self._random([torch.Size(self.shape).numel() + 1], device)[1:].view(self.shape)
        return self._random(self.shape, device)

    def _random(self, shape: Sequence[int], device: str) -> Tensor:
        x = torch.empty(shape, dtype=self.dtype, device=device)
        if not x.is_floating_point():
            return x.random_(*map(int, self.bounds or (-(10**6), 10**6)))
        return x.uniform_(*self.bounds) if self.bounds else x.normal_()

    def __str__(self) -> str:
        layout = "" if self.layout == "contiguous" else f" {self.layout}"
        return f"{short_name(self.dtype)} {'x'.join(map(str, self.shape))}{layout}"


class Case(NamedTuple):
    operator: str
    function: Callable[..., Any]
    operands: list[Operand]
    backward: bool = False

    @property
    def name(self) -> str:
        return f"{self.operator}{' backward' * self.backward}: {', '.join(dict.fromkeys(map(str, self.operands)))}"

    def prepare(self, device: str) -> Timed:
        """A backward case times only the gradients, of every floating-point input."""
        inputs = [operand.make(device) for operand in self.operands]
        if not self.backward:
            return partial(self.function, *inputs)
        leaves = [x.requires_grad_() for x in inputs if x.is_floating_point()]
        result = self.function(*inputs)
        return partial(torch.autograd.grad, result, leaves, torch.randn_like(result), retain_graph=True)


class _Draw:
    def __init__(self, seed: int, tiny: bool) -> None:
        self._random, self.tiny = Random(seed), tiny
        self.choice = self._random.choice

    def operator(self, functions: Functions) -> tuple[str, Callable[..., Any]]:
        return self.choice(list(functions.items()))

    def size(self, low: int, high: int) -> int:
        """Log-uniform. A third are powers of two, a third multiples of 64, and a third arbitrary."""
        size = round(2 ** self._random.uniform(log2(low), log2(high)))
        size = max(self.choice([2 ** (size.bit_length() - 1), size // 64 * 64 or size, size]), low)
        return self.shrunk(size)

    def shrunk(self, size: int) -> int:
        return min(size, 9 + size % 8) if self.tiny else size

    def matrix(self, dtypes: Sequence[torch.dtype] = _FLOATS, widths: Sequence[int] = ()) -> Operand:
        """It has about 2**16 to 2**26 elements, and one of `widths` half of the time."""
        width = self.choice([self.size(16, 2**15), *([self.shrunk(self.choice(widths))] if widths else [])])
        rows = self.size(max(2**16 // width, 2), 2**26 // width)
        return Operand((rows, width), self.choice(dtypes), self.choice(_LAYOUTS))

    def beside(self, x: Operand) -> Operand:
        """A second operand, of the same shape or broadcast along one dimension."""
        rows, width = x.shape
        return x._replace(shape=self.choice([x.shape, x.shape, (1, width), (rows, 1)]), layout=self.choice(_LAYOUTS))


_UNARY: Functions = {
    **{f.__name__: f for f in (F.relu, F.gelu, F.silu, F.softplus, F.mish, torch.sigmoid, torch.tanh)},
    **{f.__name__: f for f in (torch.exp, torch.erf, torch.sin, torch.atan, torch.round)},
    "clamp": lambda x: x.clamp(-1, 1),
    "times a number": lambda x: x * 0.3,
    "cast": lambda x: x.to(torch.bfloat16 if x.dtype is torch.float32 else torch.float32),
}
_OF_POSITIVES: Functions = {
    **{f.__name__: f for f in (torch.log, torch.log1p, torch.sqrt, torch.rsqrt, torch.reciprocal, torch.lgamma)},
    "pow(2.5)": lambda x: x.pow(2.5),
    "a number to the power": lambda x: 3**x,
    "remainder(0.75)": lambda x: x % 0.75,
}
_BINARY: Functions = {
    **{f.__name__: f for f in (torch.add, torch.mul, torch.div, torch.maximum, torch.pow, torch.atan2, torch.gt)},
    "where": lambda x, y: torch.where(x > 1, x, y),
}
_OF_INTEGERS: Functions = {
    **{f.__name__: f for f in (torch.add, torch.mul, torch.eq, torch.bitwise_xor)},
    **{f.__name__: f for f in (torch.floor_divide, torch.remainder, torch.fmod)},
    "div, trunc": partial(torch.div, rounding_mode="trunc"),
}
_REDUCTIONS: Functions = {
    **{f.__name__: f for f in (torch.sum, torch.mean, torch.amax, torch.argmax, torch.var, torch.logsumexp)},
    "vector_norm": lambda x, dim: torch.linalg.vector_norm(x, dim=dim),
}
_SOFTMAXES: Functions = {"softmax": partial(torch.softmax, dim=-1), "log_softmax": partial(torch.log_softmax, dim=-1)}
_NORMS: Functions = {
    "layer_norm": lambda x, weight, bias: F.layer_norm(x, weight.shape, weight, bias),
    "rms_norm": lambda x, weight: F.rms_norm(x, weight.shape, weight),
}
_REARRANGEMENTS: Functions = {
    "cat(0)": lambda x: torch.cat([x, x[1:]]),
    "cat(1)": lambda x: torch.cat([x, x[:, : x.shape[1] // 2]], 1),
    "flip": lambda x: x.flip(1),
    "roll": lambda x: x.roll(3, 1),
    "tril": torch.tril,
    "t().contiguous()": lambda x: x.t().clone(memory_format=torch.contiguous_format),
}
_ROW_LOOKUPS: Functions = {
    "embedding": lambda x, index: F.embedding(index, x),
    "index_select": lambda x, index: x.index_select(0, index),
    "index": lambda x, index: x[index],
}


def _unary(draw: _Draw) -> Case:
    name, function = draw.operator({**_UNARY, **_OF_POSITIVES})
    return Case(name, function, [draw.matrix()._replace(bounds=(0.25, 4) if name in _OF_POSITIVES else None)])


def _binary(draw: _Draw) -> Case:
    x = draw.matrix()._replace(bounds=(0.25, 4))
    return Case(*draw.operator(_BINARY), [x, draw.beside(x)])


def _integer(draw: _Draw) -> Case:
    (name, function), x, number = draw.operator(_OF_INTEGERS), draw.matrix(_INTEGERS), draw.choice([0, 0, 7, 1000])
    x = x._replace(bounds=draw.choice([None, (0, 10**6)]))  # a division is quicker if no operand is negative
    if number:
        return Case(f"{name}({number})", lambda x: function(x, number), [x])
    return Case(name, function, [x, draw.beside(x)._replace(bounds=(1, 1000))])


def _reduction(draw: _Draw) -> Case:
    (name, function), dim = draw.operator(_REDUCTIONS), draw.choice([0, 1, 1])
    return Case(f"{name}({dim})", partial(function, dim=dim), [draw.matrix(widths=_VOCABULARIES)])


def _softmax(draw: _Draw) -> Case:
    return Case(*draw.operator(_SOFTMAXES), [draw.matrix(widths=_VOCABULARIES)], draw.choice([False, True]))


def _norm(draw: _Draw) -> Case:
    (name, function), x = draw.operator(_NORMS), draw.matrix()
    affine = [Operand(x.shape[1:], x.dtype)] * (2 if name == "layer_norm" else 1)
    return Case(name, function, [x, *affine], draw.choice([False, True]))


def _loss(draw: _Draw) -> Case:
    x, backward = draw.matrix(widths=_VOCABULARIES), draw.choice([False, True])
    if draw.choice([False, False, True]):
        return Case("mse_loss", F.mse_loss, [x._replace(dtype=torch.float32)] * 2, backward)  # float16 would underflow
    targets = Operand(x.shape[:1], torch.int64, bounds=(0, x.shape[1]))
    return Case("cross_entropy", partial(F.cross_entropy, reduction="none"), [x, targets], backward)


def _movement(draw: _Draw) -> Case:
    (name, function), x = draw.operator({**_REARRANGEMENTS, **_ROW_LOOKUPS}), draw.matrix()
    rows, width = x.shape
    if draw.choice(range(8)) == 0:
        index = Operand((rows, draw.size(1, width)), torch.int64, bounds=(0, width))
        return Case("gather", lambda x, index: x.gather(1, index), [x, index])
    index = Operand((draw.size(1, rows),), torch.int64, bounds=(0, rows))
    return Case(name, function, [x, index] if name in _ROW_LOOKUPS else [x])


def _ordering(draw: _Draw) -> Case:
    """Indices are left out, since ties make them ambiguous. Stock's 16-bit scans are too inexact to compare with."""
    kind, dim = draw.choice(["cumsum", "cumsum", "topk", "topk", "sort"]), draw.choice([0, 1, 1])
    if kind == "cumsum":
        return Case(f"cumsum({dim})", partial(torch.cumsum, dim=dim), [draw.matrix([torch.float32, torch.int64])])
    x = draw.matrix(widths=_VOCABULARIES)
    if kind == "sort":
        return Case("sort", lambda x: x.sort().values, [x])
    k = min(draw.choice([1, 2, 8, 50]), x.shape[1])
    return Case(f"topk({k})", lambda x: x.topk(k).values, [x])


def _product(draw: _Draw) -> Case:
    dtype, layout = draw.choice(_HALVES), draw.choice(["contiguous", "transposed"])
    if draw.choice(range(4)) == 0:
        batch, m, n, k = draw.size(2, 128), draw.size(1, 1024), draw.size(32, 1024), draw.size(32, 256)
        return Case("bmm", torch.bmm, [Operand((batch, m, k), dtype), Operand((batch, k, n), dtype, layout)])
    m, n, k = draw.size(1, draw.choice([64, 8192])), draw.size(256, 16384), draw.size(256, 8192)
    return Case("mm", torch.mm, [Operand((m, k), dtype), Operand((k, n), dtype, layout)])


def _attention(draw: _Draw) -> Case:
    heads, kv_heads = draw.choice([(32, 32), (32, 8), (16, 8), (12, 2), (12, 12), (8, 1)])
    head_dim, dtype = draw.choice([64, 64, 80, 96, 128, 128, 256]), draw.choice(_HALVES)
    decoding = draw.choice([False, True])
    batch, keys = (draw.size(1, 32), draw.size(128, 8192)) if decoding else (draw.size(1, 8), draw.size(64, 2048))
    if draw.tiny:
        batch, heads, kv_heads = 1, 2, min(kv_heads, 2)
    causal, backward = (not decoding and draw.choice([False, True]) for _ in range(2))
    q = Operand((batch, heads, 1 if decoding else keys, head_dim), dtype)
    k = Operand((batch, kv_heads, keys, head_dim), dtype)
    function = partial(F.scaled_dot_product_attention, is_causal=causal, enable_gqa=heads != kv_heads)
    return Case("causal attention" if causal else "attention", function, [q, k, k], backward)


# The families take turns, so that every seed covers them all.
_FAMILIES = (_unary, _binary, _integer, _reduction, _softmax, _norm, _loss, _movement, _ordering, _product, _attention)


def cases(seed: int, tiny: bool = False) -> list[Case]:
    draw, families = _Draw(seed, tiny), cycle(_FAMILIES)
    drawn: dict[str, Case] = {}
    while len(drawn) < CASES:
        case = next(families)(draw)
        drawn[case.name] = case
    return list(drawn.values())


def measure(bench: Bench) -> Iterator[Row | FailedRow]:
    wanted = [case for case in cases(bench.seed, bench.tiny) if bench.wants(case.name)]
    if bench.device != "cpu":
        compile_ahead(wanted, current_device(bench.device).target, bench.mode)
    for case in wanted:
        yield bench.attempt(case.name, _row, case)


def compile_ahead(wanted: Sequence[Case], target: Target, mode: Mode) -> None:
    """Fills Triton's cache on every core. An error is left for the case's own row to report."""

    def run_all() -> None:
        for case in wanted:
            with suppress(Exception):
                case.prepare("meta")()

    with suppress(RuntimeError, ValueError):
        crosscompile.compile(run_all, target=target, mode=mode)


def summary(rows: Sequence[Row]) -> list[str]:
    """The geomean, and the served rows under LEAST_SPEEDUP, the worst first."""
    served = sorted((row for row in rows if row.served), key=lambda row: row.speedup)
    if not served:
        return [f"none of {len(rows)} served"]
    losses = [row for row in served if row.speedup < LEAST_SPEEDUP]
    geomean = geometric_mean(row.speedup for row in served)
    heading = f"{len(served)} of {len(rows)} served, geomean {geomean:.2f}x, {len(losses)} under {LEAST_SPEEDUP}x"
    return [heading, *map(output.line, losses)]


def _row(bench: Bench, name: str, case: Case) -> Row:
    torch.manual_seed(bench.seed)
    call = case.prepare(bench.device)
    _, served = runner.check(name, call, bench.mode, bench.device)
    in_turns = partial(runner.in_turns, partial(timing.gpu_time, call, 9), bench.mode, device=bench.device)
    row = Row(bench.group, name, *in_turns(bench.size(_TURNS, 1)), served)
    if served and row.speedup < LEAST_SPEEDUP:  # among so many cases, noise alone would put a few under it
        row.stock_us, row.ours_us = in_turns(_TURNS_FOR_A_LOSS)
    return row
