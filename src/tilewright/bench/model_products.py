"""Matrix products drawn from real models' sizes, by a seed."""

from __future__ import annotations

import random
from typing import NamedTuple

import torch

from tilewright.bench.workloads import Data


class _Model(NamedTuple):
    hidden: int
    intermediate: int
    heads: int
    kv_heads: int
    head_size: int
    vocabulary: int


_MODELS = {
    "Llama-1B": _Model(2048, 8192, 32, 8, 64, 128256),
    "Llama-8B": _Model(4096, 14336, 32, 8, 128, 128256),
    "Llama-70B": _Model(8192, 28672, 64, 8, 128, 128256),
    "Qwen2.5-7B": _Model(3584, 18944, 28, 4, 128, 152064),
    "Qwen3-0.6B": _Model(1024, 3072, 16, 8, 128, 151936),
    "Gemma2-2B": _Model(2304, 9216, 8, 4, 256, 256000),
    "Phi-3-mini": _Model(3072, 8192, 32, 32, 96, 32064),
    "gpt-oss-20b": _Model(2880, 2880, 64, 8, 64, 201088),
    "SmolLM2-135M": _Model(576, 1536, 9, 3, 64, 49152),
    "GPT-2": _Model(768, 3072, 12, 12, 64, 50257),
    "BERT": _Model(768, 3072, 12, 12, 64, 30522),
}
_KINDS = ("forward",) * 3 + ("input gradient", "weight gradient", "batched")
_MOST_ELEMENTS = 2**29  # in any one tensor


class Product(NamedTuple):
    m: int
    n: int
    k: int
    layout: str  # for x and w, "n" as stored or "t" transposed: a linear layer is "nt", its gradients "nn" and "tn"
    batch: int = 1

    def __str__(self) -> str:
        return f"{self.batch}*" * (self.batch > 1) + f"{self.m}x{self.n}x{self.k} {self.layout}"

    def operands(self, new: Data) -> tuple[torch.Tensor, ...]:
        batch = (self.batch,) if self.batch > 1 else ()
        shapes = [(self.m, self.k), (self.k, self.n)]
        return tuple(
            new(*batch, *shape) if order == "n" else new(*batch, *shape[::-1]).mT
            for shape, order in zip(shapes, self.layout)
        )


def products(seed: int, count: int) -> list[Product]:
    draw = random.Random(seed)
    found: dict[Product, None] = {}
    while len(found) < count:
        p = _draw(draw, _KINDS[len(found) % len(_KINDS)])
        if p.batch * max(p.m * p.n, p.m * p.k, p.n * p.k) <= _MOST_ELEMENTS:
            found[p] = None
    return list(found)


def _draw(draw: random.Random, kind: str) -> Product:
    model = draw.choice(list(_MODELS.values()))

    def tokens(low: int, high: int) -> int:
        """A count from 2**low to 2**high, which is a power of two half the time."""
        return 2 ** draw.randint(low, high) if draw.random() < 0.5 else round(2 ** draw.uniform(low, high))

    if kind == "batched":  # the two products of attention
        batch, keys = model.heads * draw.choice([1, 2, 4, 8]), tokens(6, 11)
        queries, size = draw.choice([1, keys, keys]), model.head_size
        return draw.choice([Product(queries, keys, size, "nt", batch), Product(queries, size, keys, "nn", batch)])
    hidden, inner, attention = model.hidden, model.intermediate, model.heads * model.head_size
    fused = attention + 2 * model.kv_heads * model.head_size
    layers = [(attention, hidden), (fused, hidden), (hidden, attention), (inner, hidden), (2 * inner, hidden)]
    outputs, inputs = draw.choice([*layers, (hidden, inner), (model.vocabulary, hidden)])
    if kind == "forward":
        return Product(tokens(0, 14), outputs, inputs, "nt")
    rows = tokens(7, 14)
    return Product(rows, inputs, outputs, "nn") if kind == "input gradient" else Product(outputs, inputs, rows, "tn")


# The cost model is fitted to other seeds.
BENCHMARKED = products(seed=0, count=60)
