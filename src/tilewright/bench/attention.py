"""Checks and times `tilewright.nn.attention` against `F.scaled_dot_product_attention`, on PyTorch's chosen kernel."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from tilewright.bench import runner
from tilewright.bench.runner import Row
from tilewright.bench.workloads import Data
from tilewright.operators.attention import attention
from tilewright.tuning import timing

GROUP = "attention"
_TURNS = 5


class _Shape(NamedTuple):
    batch: int
    heads: int
    kv_heads: int
    length: int
    head_dim: int

    def __str__(self) -> str:
        return f"{self.batch}x{self.length}, {self.heads}/{self.kv_heads} heads of {self.head_dim}"


_TRAINING = [_Shape(2, 32, 8, 8192, 128), _Shape(2, 16, 16, 8192, 128), _Shape(4, 32, 8, 2048, 64)]
_TRAINING += [_Shape(2, 8, 8, 4096, 256)]
_DECODING = [_Shape(32, 32, 8, 8192, 128), _Shape(1, 32, 8, 8192, 128), _Shape(1, 32, 8, 160, 64)]


def measure(new: Data) -> Iterator[Row]:
    for shape in _TRAINING:
        yield from _training(new, shape, padded=False)
    yield from _training(new, _TRAINING[2], padded=True)
    for shape in _DECODING:
        q = new(shape.batch, shape.heads, 1, shape.head_dim)
        k, v = (new(shape.batch, shape.kv_heads, shape.length, shape.head_dim) for _ in range(2))
        stock = partial(F.scaled_dot_product_attention, q, k, v, enable_gqa=True)
        yield _row(f"decode, {shape}", stock, partial(attention, q, k, v), runner.floor_us(k.nbytes + v.nbytes))


def _training(new: Data, shape: _Shape, padded: bool) -> Iterator[Row]:
    q, k, v, grad = (
        new(shape.batch, shape.length, heads, shape.head_dim).transpose(1, 2)
        for heads in (shape.heads, shape.kv_heads, shape.kv_heads, shape.heads)
    )
    inputs = [x.requires_grad_() for x in (q, k, v)]
    mask = _right_padded(shape.batch, q.shape[2], q.device) if padded else None
    stock = partial(F.scaled_dot_product_attention, q, k, v, mask, is_causal=not padded, enable_gqa=True)
    ours, name = partial(attention, q, k, v, mask, causal=not padded), f"{shape}{', padded' * padded}"
    pairs = mask.sum().item() if mask is not None else shape.batch * q.shape[2] ** 2 / 2
    product_us = runner.floor_us(0, 2 * pairs * shape.heads * shape.head_dim)
    yield _row(f"forward, {name}", stock, ours, 2 * product_us)
    backward = partial(torch.autograd.grad, inputs=inputs, grad_outputs=grad, retain_graph=True)
    yield _row(f"backward, {name}", partial(backward, stock()), partial(backward, ours()), 5 * product_us)


def _right_padded(batch: int, length: int, device: torch.device) -> Tensor:
    """Causal, for sequences of the whole length down to half of it."""
    ends, position = torch.linspace(length, length // 2, batch, device=device), torch.arange(length, device=device)
    return (position <= position[:, None]) & (position < ends[:, None, None, None])


def _row(name: str, stock: Callable[[], object], ours: Callable[[], object], floor_us: float) -> Row:
    runner.compare(name, ours(), stock())
    stock_us, ours_us = timing.gpu_times_in_turns([stock, ours], _TURNS)
    return Row(GROUP, name, stock_us, ours_us, ceiling_share=floor_us / ours_us)
