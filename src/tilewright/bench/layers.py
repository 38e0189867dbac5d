"""Checks and times the fused layers against their eager formulas, at Llama-1B's sizes and 4 x 2048 tokens."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tilewright import nn
from tilewright.bench import runner
from tilewright.bench.runner import Row
from tilewright.bench.workloads import Data
from tilewright.compat import tree_leaves
from tilewright.operators.glu import Glu, GluLinear, glu_linear
from tilewright.operators.rms_norm import RmsNorm
from tilewright.operators.rope import Rope
from tilewright.tuning import timing

GROUP = "layers"
_MIB = 2**20
_TOKENS, _HIDDEN, _INNER, _VOCABULARY = (4, 2048), 2048, 8192, 128256
_REPEATS = 7
_SPIN_CYCLES = 4_000_000  # 2 ms: longer than the host takes over an eager formula and its backward


def _cases(new: Data) -> Iterator[tuple[str, Callable[[], Any], partial[Any]]]:
    """Each layer's name, its eager baseline, and our function with its arguments."""

    def leaf(*shape: int) -> Tensor:
        return new(*shape).requires_grad_()

    def weight(rows: int, columns: int) -> Tensor:
        return new(rows, columns).mul_(columns**-0.5).requires_grad_()

    def norm(x: Tensor, scale: Tensor, residual: Tensor | None = None) -> tuple[Callable[[], Any], partial[Any]]:
        stock = RmsNorm(x, scale, residual, eps=1e-6, offset=0.0, cast="before_weight").reference
        return stock, partial(nn.rms_norm, x, scale, residual=residual)

    x = leaf(*_TOKENS, _HIDDEN)
    yield "rms_norm", *norm(x, leaf(_HIDDEN))
    yield "rms_norm, residual", *norm(x, leaf(_HIDDEN), leaf(*_TOKENS, _HIDDEN))
    yield "rms_norm, heads of 128", *norm(leaf(*_TOKENS, 32, 128), leaf(128))
    q, k = (leaf(*_TOKENS, heads, 64).transpose(1, 2) for heads in (32, 8))
    cos, sin = new(1, _TOKENS[1], 64), new(1, _TOKENS[1], 64)
    yield "rope", Rope(q, k, cos, sin).reference, partial(nn.rope, q, k, cos, sin)
    gate, up = leaf(*_TOKENS, _INNER), leaf(*_TOKENS, _INNER)
    yield "swiglu", Glu(gate, up, "swiglu").reference, partial(nn.swiglu, gate, up)
    yield "geglu, tanh", Glu(gate, up, "geglu_tanh").reference, partial(nn.geglu, gate, up, "tanh")
    down = gate, up, weight(_HIDDEN, _INNER), None, "swiglu"
    yield "swiglu, then linear", GluLinear(*down).reference, partial(glu_linear, *down)
    head = weight(_VOCABULARY, _HIDDEN)
    loss = x, head, torch.randint(len(head), x.shape[:-1], device=x.device)
    yield "linear_cross_entropy", partial(_eager_loss, *loss), partial(nn.linear_cross_entropy, *loss)


def _eager_loss(x: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    """The operator's own reference takes the mean in a separate step, which would slow the baseline."""
    return F.cross_entropy(F.linear(x, weight).float().flatten(0, -2), target.flatten())


def measure(new: Data) -> Iterator[Row]:
    for name, stock, ours in _cases(new):
        with torch.no_grad():
            forward = _row(f"{name}: forward", [stock, ours])
            grads = [torch.randn_like(result) for result in tree_leaves(ours())]
        yield forward
        leaves = [x for x in tree_leaves((ours.args, ours.keywords)) if isinstance(x, Tensor) and x.requires_grad]
        yield _row(f"{name}: and backward", [partial(_gradients, call, leaves, grads) for call in (stock, ours)])


def _gradients(call: Callable[[], Any], leaves: list[Tensor], grads: list[Tensor]) -> tuple[Tensor, ...]:
    return torch.autograd.grad(tree_leaves(call()), leaves, grads)


def _row(name: str, calls: list[Callable[[], Any]]) -> Row:
    stock, ours = calls
    runner.compare(name, ours(), stock())
    stock_us, ours_us = (timing.gpu_time(call, _REPEATS, _SPIN_CYCLES) for call in calls)
    stock_peak, ours_peak = map(runner.peak_bytes, calls)
    figures = {"peak MiB above inputs": (stock_peak / _MIB, ours_peak / _MIB)}
    return Row(GROUP, name, stock_us, ours_us, stock_peak_bytes=stock_peak, ours_peak_bytes=ours_peak, figures=figures)
