"""Times the fused layers of `tilewright.nn` against their formulas, eager and compiled."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tilewright import nn
from tilewright.bench import rivals, runner
from tilewright.bench.runner import MIB, Bench, Data, FailedRow, Row
from tilewright.compat import tree_leaves
from tilewright.operators.glu import Glu, GluLinear, glu_linear
from tilewright.operators.rms_norm import RmsNorm
from tilewright.operators.rope import Rope
from tilewright.tuning import timing
from tilewright.tuning.timing import Timed

_TOKENS, _HIDDEN, _INNER, _VOCABULARY = (4, 2048), 2048, 8192, 128256  # the fused layers have Llama-1B's sizes
_REPEATS = 7
_SPIN_CYCLES = 4_000_000  # 2 ms: longer than the host takes to launch an eager formula and its backward


def _cases(new: Data) -> Iterator[tuple[str, Timed, partial[Any]]]:
    """Each layer's name, its eager baseline, and our function with its arguments."""

    def leaf(*shape: int) -> Tensor:
        return new(*shape).requires_grad_()

    def weight(rows: int, columns: int) -> Tensor:
        return new(rows, columns).mul_(columns**-0.5).requires_grad_()

    def norm(x: Tensor, scale: Tensor, residual: Tensor | None = None) -> tuple[Timed, partial[Any]]:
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
    yield "token_log_probs", partial(_eager_log_probs, *loss), partial(nn.token_log_probs, *loss)
    factors = [t.detach().float().requires_grad_() for t in (weight(16, _HIDDEN), weight(_INNER, 16))]
    lora = x, weight(_INNER, _HIDDEN).detach(), *factors
    yield "lora_linear", partial(_eager_lora, *lora), partial(nn.lora_linear, *lora)


def _eager_log_probs(x: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    return F.linear(x, weight).float().log_softmax(-1).gather(-1, target[..., None])[..., 0]


def _eager_lora(x: Tensor, weight: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return (F.linear(x, weight) + F.linear(F.linear(x.float(), a), b)).to(x.dtype)


def _eager_loss(x: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    """The operator's own reference takes the mean in a separate step, which would slow the baseline."""
    return F.cross_entropy(F.linear(x, weight).float().flatten(0, -2), target.flatten())


def _builtin_norm(x: Tensor, scale: Tensor, residual: Tensor | None = None) -> Any:
    x = x if residual is None else x + residual
    normed = F.rms_norm(x, scale.shape, scale, eps=1e-6)
    return normed if residual is None else (normed, x)


def measure(bench: Bench) -> Iterator[Row | FailedRow]:
    for name, stock, ours in _cases(bench.data()):
        if bench.wants(name):
            with rivals.compiling():
                peers: dict[str, Timed] = {"compile": torch.compile(stock, dynamic=False)}
                if ours.func is nn.rms_norm:
                    peers["F.rms_norm"] = partial(_builtin_norm, *ours.args, **ours.keywords)
                yield from _forward_and_backward(bench, name, stock, ours, peers)


def _forward_and_backward(
    bench: Bench, name: str, stock: Timed, ours: partial[Any], peers: dict[str, Timed]
) -> Iterator[Row | FailedRow]:
    with torch.no_grad():
        forward = bench.attempt(f"{name}: forward", _layer_row, [stock, ours], peers)
        grads = [torch.randn_like(result) for result in tree_leaves(ours())]
    yield forward
    leaves = [x for x in tree_leaves((ours.args, ours.keywords)) if isinstance(x, Tensor) and x.requires_grad]
    both = [partial(_gradients, call, leaves, grads) for call in (stock, ours)]
    of_peers = {peer: partial(_gradients, call, leaves, grads) for peer, call in peers.items()}
    yield bench.attempt(f"{name}: and backward", _layer_row, both, of_peers)


def _gradients(call: Timed, leaves: list[Tensor], grads: list[Tensor]) -> tuple[Tensor, ...]:
    return torch.autograd.grad(tree_leaves(call()), leaves, grads)


def _layer_row(bench: Bench, name: str, calls: list[Timed], peers: dict[str, Timed]) -> Row:
    stock, ours = calls

    def checked_us(call: Timed) -> float:
        runner.compare(name, call(), stock())
        return timing.gpu_time(call, _REPEATS, _SPIN_CYCLES)

    row = Row(bench.group, name, timing.gpu_time(stock, _REPEATS, _SPIN_CYCLES), checked_us(ours))
    row.stock_peak_bytes, row.ours_peak_bytes = stock_peak, ours_peak = tuple(map(runner.peak_bytes, calls))
    row.figures["peak MiB above inputs"] = stock_peak / MIB, ours_peak / MIB
    return rivals.time_rivals(bench, row, {peer: partial(checked_us, call) for peer, call in peers.items()})
