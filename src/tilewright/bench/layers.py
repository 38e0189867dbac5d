"""Times `tilewright.nn`: the fused layers against their formulas, eager and compiled, and attention against SDPA."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from itertools import starmap
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from tilewright import nn
from tilewright.bench import rivals, runner
from tilewright.bench.model_attention import model_calls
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
_ATTENTION_TURNS = 5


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


def _fused_layers(bench: Bench) -> Iterator[Row | FailedRow]:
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


class _AttentionShape(NamedTuple):
    batch: int
    heads: int
    kv_heads: int
    length: int
    head_dim: int

    def __str__(self) -> str:
        return f"{self.batch}x{self.length}, {self.heads}/{self.kv_heads} heads of {self.head_dim}"


_TRAINING = [(2, 32, 8, 8192, 128), (2, 16, 16, 8192, 128), (4, 32, 8, 2048, 64), (2, 8, 8, 4096, 256)]
_DECODING = [(32, 32, 8, 8192, 128), (1, 32, 8, 8192, 128), (1, 32, 8, 160, 64)]


def _attention(bench: Bench) -> Iterator[Row]:
    new = bench.data()
    for shape in map(_AttentionShape._make, _TRAINING):
        yield from _attention_training(new, shape, padded=False)
    yield from _attention_training(new, _AttentionShape(4, 32, 8, 2048, 64), padded=True)
    for shape in map(_AttentionShape._make, _DECODING):
        q = new(shape.batch, shape.heads, 1, shape.head_dim)
        k, v = (new(shape.batch, shape.kv_heads, shape.length, shape.head_dim) for _ in range(2))
        stock = partial(F.scaled_dot_product_attention, q, k, v, enable_gqa=True)
        floor_us = runner.floor_us(k.nbytes + v.nbytes)
        yield _attention_row(f"decode, {shape}", stock, partial(nn.attention, q, k, v), floor_us)
    yield from starmap(_attention_row, model_calls(new))


def _attention_training(new: Data, shape: _AttentionShape, padded: bool) -> Iterator[Row]:
    q, k, v, grad = (
        new(shape.batch, shape.length, heads, shape.head_dim).transpose(1, 2)
        for heads in (shape.heads, shape.kv_heads, shape.kv_heads, shape.heads)
    )
    inputs = [x.requires_grad_() for x in (q, k, v)]
    mask = _right_padded(shape.batch, q.shape[2], q.device) if padded else None
    stock = partial(F.scaled_dot_product_attention, q, k, v, mask, is_causal=not padded, enable_gqa=True)
    ours, name = partial(nn.attention, q, k, v, mask, causal=not padded), f"{shape}{', padded' * padded}"
    pairs = mask.sum().item() if mask is not None else shape.batch * q.shape[2] ** 2 / 2
    gemm_us = runner.floor_us(0, 2 * pairs * shape.heads * shape.head_dim)  # the forward has 2 GEMMs, the backward 5
    yield _attention_row(f"forward, {name}", stock, ours, 2 * gemm_us)
    backward = partial(torch.autograd.grad, inputs=inputs, grad_outputs=grad, retain_graph=True)
    yield _attention_row(f"backward, {name}", partial(backward, stock()), partial(backward, ours()), 5 * gemm_us)


def _right_padded(batch: int, length: int, device: torch.device) -> Tensor:
    """A causal mask for sequences whose lengths run from `length` down to half of it."""
    ends, position = torch.linspace(length, length // 2, batch, device=device), torch.arange(length, device=device)
    return (position <= position[:, None]) & (position < ends[:, None, None, None])


def _attention_row(name: str, stock: Timed, ours: Timed, floor_us: float) -> Row:
    runner.compare(name, ours(), stock())
    stock_us, ours_us = timing.gpu_times_in_turns([stock, ours], _ATTENTION_TURNS)
    return Row("attention", name, stock_us, ours_us, ceiling_share=floor_us / ours_us)


GROUPS: dict[str, Callable[[Bench], Iterator[Row | FailedRow]]] = {"attention": _attention, "layers": _fused_layers}
