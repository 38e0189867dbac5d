"""Qwen3-8B's linear layers with packed weights, against the faster of our bf16 and PyTorch's on the same weights."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from itertools import product

import torch
import torch.nn.functional as F
from torch import Tensor

from tilewright.bench import runner
from tilewright.bench.models.quantised import FORMATS, packed_weight
from tilewright.bench.runner import Bench, FailedRow, Row
from tilewright.operators.matmul import matmul
from tilewright.operators.packed_linear import packed_linear
from tilewright.operators.packed_weight import PackedWeight
from tilewright.tuning import timing

_LAYERS = {"o_proj": (4096, 4096), "up_proj": (12288, 4096), "down_proj": (4096, 12288)}
_TOKENS = (1, 32, 512, 8192)
_TURNS = 3


def measure(bench: Bench) -> Iterator[Row | FailedRow]:
    data = bench.data()
    for (label, form), (layer, (n, k)) in product(FORMATS.items(), _LAYERS.items()):
        names = {tokens: f"{label}, {layer}, {tokens} token" + "s" * (tokens != 1) for tokens in _TOKENS}
        if wanted := [tokens for tokens, name in names.items() if bench.wants(name)]:
            weight = packed_weight(data(n, k) * k**-0.5, form)
            yield from (bench.attempt(names[tokens], _row, data(tokens, k), weight) for tokens in wanted)


def _row(bench: Bench, name: str, x: Tensor, weight: PackedWeight) -> Row:
    plain = weight.dequantize(x.dtype)
    calls = [partial(F.linear, x, plain), partial(matmul, x, plain.mT), partial(packed_linear, x, weight)]
    expected, _, actual = (call() for call in calls)
    runner.compare(name, actual, expected)
    *plain_us, packed_us = timing.gpu_times_in_turns(calls, _TURNS)
    exact = F.linear(x.double(), plain.double())
    plain_error, error = [((y - exact).norm(torch.inf) / exact.norm(torch.inf)).item() for y in (expected, actual)]
    return Row(bench.group, name, min(plain_us), packed_us, figures={"error": (plain_error, error)})
