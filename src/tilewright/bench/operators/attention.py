"""Times attention against SDPA, and as particular models call it, against what transformers would run."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from itertools import accumulate, starmap
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from tilewright import nn
from tilewright.bench import runner
from tilewright.bench.runner import Bench, Data, Row
from tilewright.tuning import timing
from tilewright.tuning.timing import Timed


class _Shape(NamedTuple):
    batch: int
    heads: int
    kv_heads: int
    length: int
    head_dim: int

    def __str__(self) -> str:
        return f"{self.batch}x{self.length}, {self.heads}/{self.kv_heads} heads of {self.head_dim}"


_TURNS = 5
_TRAINING = [(2, 32, 8, 8192, 128), (2, 16, 16, 8192, 128), (4, 32, 8, 2048, 64), (2, 8, 8, 4096, 256)]
_DECODING = [(32, 32, 8, 8192, 128), (1, 32, 8, 8192, 128), (1, 32, 8, 160, 64)]


def measure(bench: Bench) -> Iterator[Row]:
    new = bench.data()
    for shape in map(_Shape._make, _TRAINING):
        yield from _training(new, shape, padded=False)
    yield from _training(new, _Shape(4, 32, 8, 2048, 64), padded=True)
    for shape in map(_Shape._make, _DECODING):
        q = new(shape.batch, shape.heads, 1, shape.head_dim)
        k, v = (new(shape.batch, shape.kv_heads, shape.length, shape.head_dim) for _ in range(2))
        stock = partial(F.scaled_dot_product_attention, q, k, v, enable_gqa=True)
        floor_us = runner.floor_us(k.nbytes + v.nbytes)
        yield _row(f"decode, {shape}", stock, partial(nn.attention, q, k, v), floor_us)
    yield from starmap(_row, _model_calls(new))


def _training(new: Data, shape: _Shape, padded: bool) -> Iterator[Row]:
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
    yield _row(f"forward, {name}", stock, ours, 2 * gemm_us)
    backward = partial(torch.autograd.grad, inputs=inputs, grad_outputs=grad, retain_graph=True)
    yield _row(f"backward, {name}", partial(backward, stock()), partial(backward, ours()), 5 * gemm_us)


def _right_padded(batch: int, length: int, device: torch.device) -> Tensor:
    """A causal mask for sequences whose lengths run from `length` down to half of it."""
    ends, position = torch.linspace(length, length // 2, batch, device=device), torch.arange(length, device=device)
    return (position <= position[:, None]) & (position < ends[:, None, None, None])


def _row(name: str, stock: Timed, ours: Timed, floor_us: float) -> Row:
    runner.compare(name, ours(), stock())
    stock_us, ours_us = timing.gpu_times_in_turns([stock, ours], _TURNS)
    return Row("attention", name, stock_us, ours_us, ceiling_share=floor_us / ours_us)


class _Call(NamedTuple):
    name: str
    batch: int
    heads: int
    kv_heads: int
    queries: int
    keys: int
    depth: int
    value_depth: int
    causal: bool = False
    window: int | None = None
    softcap: float | None = None
    documents: tuple[int, ...] = ()  # their lengths
    padded: bool = False  # on the right, down to half the keys. The mask then holds the band too


_CALLS = [
    _Call("BERT, padded", 32, 12, 12, 380, 380, 64, 64, padded=True),
    _Call("ModernBERT, padded window", 32, 12, 12, 500, 500, 64, 64, window=65, padded=True),
    _Call("cross, padded", 16, 12, 12, 100, 1500, 64, 64, padded=True),
    _Call("Gemma 2, capped", 2, 8, 4, 4096, 4096, 256, 256, causal=True, softcap=50.0),
    _Call("Gemma 3, padded window", 4, 4, 1, 1020, 1020, 256, 256, causal=True, window=512, padded=True),
    _Call("Qwen3.5, padded", 4, 8, 2, 1020, 1020, 256, 256, causal=True, padded=True),
    _Call("Gemma 4, heads of 512", 2, 8, 2, 2048, 2048, 512, 512, causal=True),
    _Call("MLA", 4, 16, 16, 2048, 2048, 192, 128, causal=True),
    _Call("packed", 1, 16, 8, 8000, 8000, 128, 128, True, documents=(1301, 417, 1024, 600, 1555, 980, 733, 1390)),
    _Call("Gemma 4, heads of 512", 8, 8, 2, 1, 4096, 512, 512),
    _Call("MLA, absorbed", 16, 16, 1, 1, 4096, 576, 512),
]


def _model_calls(new: Data) -> Iterator[tuple[str, Timed, Timed, float]]:
    """Each row's name, stock's call, ours, and its floor in microseconds."""
    for call in _CALLS:
        sizes = [(call.queries, call.heads, call.depth)]
        sizes += [(call.keys, call.kv_heads, depth) for depth in (call.depth, call.value_depth)]
        q, k, v = inputs = [new(call.batch, *size).transpose(1, 2) for size in sizes]
        visible, options = _visible(call, q.device), _options(call, q.device)
        ours = partial(nn.attention, q, k, v, visible if call.padded else None, **options)
        stock = partial(_stock, call, q, k, v, visible)
        if call.queries == 1:
            yield f"decode, {call.name}", stock, ours, runner.floor_us(k.nbytes + v.nbytes)
            continue
        flops = 2 * call.heads * visible.expand(call.batch, 1, call.queries, call.keys).sum().item()
        moved = q.nbytes + k.nbytes + v.nbytes + q.nbytes * call.value_depth // call.depth
        for x in inputs:
            x.requires_grad_()
        yield f"forward, {call.name}", stock, ours, runner.floor_us(moved, flops * (call.depth + call.value_depth))
        backward = partial(torch.autograd.grad, inputs=inputs, grad_outputs=torch.randn_like(ours()), retain_graph=True)
        floor = runner.floor_us(2 * moved, flops * (3 * call.depth + 2 * call.value_depth))
        yield f"backward, {call.name}", partial(backward, stock()), partial(backward, ours()), floor


def _options(call: _Call, device: torch.device) -> dict[str, Any]:
    if call.padded:
        return {}
    boundaries = torch.tensor([0, *accumulate(call.documents)], device=device) if call.documents else None
    return {"causal": call.causal, "softcap": call.softcap, "cu_seqlens_q": boundaries}


def _visible(call: _Call, device: torch.device) -> Tensor:
    key = torch.arange(call.keys, device=device)
    visible = key < torch.linspace(call.keys, call.keys // (1 + call.padded), call.batch).to(device).view(-1, 1, 1, 1)
    if call.causal:
        visible = visible & (key <= key[:, None])
    if call.window:
        visible = visible & ((key - key[:, None]).abs() < call.window)
        visible |= ~visible.any(3, keepdim=True) & (key == 0)  # PyTorch's kernels disagree about a row with no key
    if call.documents:
        document = torch.repeat_interleave(torch.tensor(call.documents)).to(device)
        visible = visible & (document == document[:, None])
    return visible.expand(-1, 1, call.queries, -1)


def _stock(call: _Call, q: Tensor, k: Tensor, v: Tensor, visible: Tensor) -> Tensor:
    if call.queries == 1:  # the heads that share keys act as queries, so that the keys are not repeated
        return F.scaled_dot_product_attention(q.view(*k.shape[:2], -1, call.depth), k, v).reshape(*q.shape[:3], -1)
    if call.heads > call.kv_heads:
        k, v = (x.repeat_interleave(call.heads // call.kv_heads, 1) for x in (k, v))
    if call.softcap:
        scores = (q @ k.mT * (call.depth**-0.5 / call.softcap)).tanh() * call.softcap
        return scores.masked_fill(~visible, -torch.inf).softmax(3, torch.float32).to(v.dtype) @ v
    if call.padded or call.documents:
        return F.scaled_dot_product_attention(q, k, v, visible)
    return F.scaled_dot_product_attention(q, k, v, is_causal=call.causal)
