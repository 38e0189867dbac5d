"""The SwiGLU experts layers that we time: their sizes, their inputs, and the layer in stock PyTorch."""

from __future__ import annotations

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

_SKEW = 4.0  # at the real sizes, nearly every token takes the first expert and many experts get none


class Inputs(NamedTuple):
    x: Tensor
    gate_up: Tensor
    down: Tensor
    ids: Tensor
    weights: Tensor


class LayerSizes(NamedTuple):
    model: str
    hidden: int
    intermediate: int
    experts: int
    k: int
    tokens: int = 1
    skewed: bool = False

    @property
    def name(self) -> str:
        return f"{self.model}, {self.tokens} token" + "s" * (self.tokens != 1)

    @property
    def flops(self) -> int:
        return 6 * self.tokens * self.k * self.hidden * self.intermediate

    def inputs(self, device: str) -> Inputs:
        """The same on every call, in bf16, and scaled so that activations stay near 1."""
        generator = torch.Generator(device).manual_seed(0)

        def normal(*shape: int, std: float = 1.0, dtype: torch.dtype = torch.bfloat16) -> Tensor:
            return torch.empty(shape, dtype=dtype, device=device).normal_(std=std, generator=generator)

        logits = normal(self.tokens, self.experts, dtype=torch.float32)
        preference = _SKEW * self.skewed * torch.arange(1, self.experts + 1, device=device).log()
        ids = (logits - preference).topk(self.k).indices
        return Inputs(
            normal(self.tokens, self.hidden),
            normal(self.experts, 2 * self.intermediate, self.hidden, std=self.hidden**-0.5),
            normal(self.experts, self.hidden, self.intermediate, std=self.intermediate**-0.5),
            ids,
            logits.gather(1, ids).softmax(1).bfloat16(),
        )


QWEN3 = LayerSizes("Qwen3-30B", 2048, 768, 128, 8)
MIXTRAL = LayerSizes("Mixtral", 4096, 14336, 8, 2)
GPT_OSS = LayerSizes("gpt-oss-20b", 2880, 2880, 32, 4)
LAYERS = [layer._replace(tokens=tokens) for layer in (QWEN3, MIXTRAL, GPT_OSS) for tokens in (1, 64, 8192)]


def stock(x: Tensor, gate_up: Tensor, down: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    """Sort, gather, grouped product, SwiGLU, grouped product, scale, unsort and sum, with no host sync."""
    tokens, k = ids.shape
    sorted_ids, order = ids.flatten().sort()
    ends = torch.searchsorted(sorted_ids, torch.arange(len(down), device=x.device), right=True, out_int32=True)
    gate, up = torch._grouped_mm(x[order // k], gate_up.mT, ends).chunk(2, -1)
    rows = torch._grouped_mm(F.silu(gate) * up, down.mT, ends) * weights.flatten()[order, None]
    places = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=x.device))
    return rows[places].view(tokens, k, -1).sum(1)


def exact(x: Tensor, gate_up: Tensor, down: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    """In float64, an expert at a time."""
    x, weights = x.double(), weights.double()
    result = torch.zeros_like(x)
    for expert, (first, second) in enumerate(zip(gate_up, down)):
        token, slot = torch.where(ids == expert)
        gate, up = F.linear(x[token], first.double()).chunk(2, -1)
        result.index_add_(0, token, F.linear(F.silu(gate) * up, second.double()) * weights[token, slot, None])
    return result
