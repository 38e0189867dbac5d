"""Checks and times the fused layers against their eager formulas, at Llama-1B's sizes and 4 x 2048 tokens."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tilewright import nn
from tilewright.bench import runner
from tilewright.bench.runner import Row
from tilewright.bench.workloads import Data
from tilewright.compat import tree_leaves
from tilewright.operators.glu import glu_linear
from tilewright.tuning import timing
from tilewright.verification import eager_layers

GROUP = "layers"
_MIB = 2**20
_TOKENS, _HIDDEN, _INNER, _VOCABULARY = (4, 2048), 2048, 8192, 128256
_REPEATS = 7
_SPIN_CYCLES = 4_000_000  # 2 ms: longer than the host takes over an eager formula and its backward


def _cases(new: Data) -> Iterator[tuple[str, Callable[..., Any], dict[str, Any]]]:
    def leaf(*shape: int) -> Tensor:
        return new(*shape).requires_grad_()

    def weight(rows: int, columns: int) -> Tensor:
        return new(rows, columns).mul_(columns**-0.5).requires_grad_()

    x = leaf(*_TOKENS, _HIDDEN)
    yield "rms_norm", nn.rms_norm, {"x": x, "weight": leaf(_HIDDEN)}
    yield "rms_norm, residual", nn.rms_norm, {"x": x, "weight": leaf(_HIDDEN), "residual": leaf(*_TOKENS, _HIDDEN)}
    yield "rms_norm, heads of 128", nn.rms_norm, {"x": leaf(*_TOKENS, 32, 128), "weight": leaf(128)}
    q, k = (leaf(*_TOKENS, heads, 64).transpose(1, 2) for heads in (32, 8))
    yield "rope", nn.rope, {"q": q, "k": k, "cos": new(1, _TOKENS[1], 64), "sin": new(1, _TOKENS[1], 64)}
    halves = {"gate": leaf(*_TOKENS, _INNER), "up": leaf(*_TOKENS, _INNER)}
    yield "swiglu", nn.swiglu, halves
    yield "geglu, tanh", nn.geglu, halves | {"approximate": "tanh"}
    down = {"weight": weight(_HIDDEN, _INNER), "bias": None, "activation": "swiglu"}
    yield "swiglu, then linear", glu_linear, halves | down
    head = {"x": x, "weight": weight(_VOCABULARY, _HIDDEN)}
    target = torch.randint(len(head["weight"]), x.shape[:-1], device=x.device)
    yield "linear_cross_entropy", nn.linear_cross_entropy, head | {"target": target}


def measure(new: Data) -> Iterator[Row]:
    for name, ours, given in _cases(new):
        calls = [partial(function, **given) for function in (getattr(eager_layers, ours.__name__), ours)]
        with torch.no_grad():
            forward = _row(f"{name}: forward", calls)
            grads = [torch.randn_like(result) for result in tree_leaves(calls[1]())]
        yield forward
        leaves = [x for x in given.values() if isinstance(x, Tensor) and x.requires_grad]
        yield _row(f"{name}: and backward", [partial(_gradients, call, leaves, grads) for call in calls])


def _gradients(call: Callable[[], Any], leaves: list[Tensor], grads: list[Tensor]) -> tuple[Tensor, ...]:
    return torch.autograd.grad(tree_leaves(call()), leaves, grads)


def _row(name: str, calls: list[partial[Any]]) -> Row:
    stock, ours = calls
    runner.compare(name, ours(), stock())
    stock_us, ours_us = (timing.gpu_time(call, _REPEATS, _SPIN_CYCLES) for call in calls)
    stock_peak, ours_peak = map(runner.peak_bytes, calls)
    figures = {"peak MiB above inputs": (stock_peak / _MIB, ours_peak / _MIB)}
    return Row(GROUP, name, stock_us, ours_us, stock_peak_bytes=stock_peak, ours_peak_bytes=ours_peak, figures=figures)
