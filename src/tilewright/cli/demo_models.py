"""The demo's models, each as a call that returns its output. They are plain PyTorch and know nothing of us."""

from __future__ import annotations

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import nn

SENTENCES = [
    "A kernel is only as fast as the memory that feeds it.",
    "The train to the coast leaves at seven, so we should pack tonight.",
    "She repaired the old radio with parts from three others.",
    "Rain is expected over the hills by the afternoon.",
]


def _rms_norm(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    wide = x.float()
    return weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


def _rotate(x: torch.Tensor, angles: torch.Tensor) -> torch.Tensor:
    first, second = x.chunk(2, -1)
    return x * angles.cos().to(x.dtype) + torch.cat([-second, first], -1) * angles.sin().to(x.dtype)


class _Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.norms = nn.Parameter(torch.ones(2, width))
        self.qkv, self.out = nn.Linear(width, 3 * width, bias=False), nn.Linear(width, width, bias=False)
        self.gate_up, self.down = (nn.Linear(width, 6 * width, bias=False), nn.Linear(3 * width, width, bias=False))

    def forward(self, x: torch.Tensor, angles: torch.Tensor) -> torch.Tensor:
        q, k, v = self.qkv(_rms_norm(x, self.norms[0])).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(_rotate(q, angles), _rotate(k, angles), v, is_causal=True)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        gate, up = self.gate_up(_rms_norm(x, self.norms[1])).chunk(2, -1)
        return x + self.down(F.silu(gate) * up)


class _Transformer(nn.Module):
    def __init__(self, vocabulary: int, width: int, heads: int, layers: int) -> None:
        super().__init__()
        self.head_size = width // heads
        self.embedding = nn.Embedding(vocabulary, width)
        self.blocks = nn.ModuleList(_Block(width, heads) for _ in range(layers))
        self.head = nn.Linear(width, vocabulary, bias=False)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        frequencies = 10_000 ** (-torch.arange(0, self.head_size, 2, device=tokens.device) / self.head_size)
        angles = torch.arange(tokens.shape[1], device=tokens.device)[:, None] * frequencies
        x, angles = self.embedding(tokens), torch.cat([angles, angles], -1)
        for block in self.blocks:
            x = block(x, angles)
        return self.head(x)


def built_in(device: torch.device) -> Callable[[], torch.Tensor]:
    """A four-layer decoder in the style of Llama, with random weights."""
    torch.manual_seed(0)
    model = _Transformer(vocabulary=1024, width=256, heads=4, layers=4).to(device, torch.bfloat16).eval()
    tokens = torch.randint(1024, (2, 32), device=device)
    return lambda: model(tokens)


def pretrained(name: str, device: torch.device) -> Callable[[], torch.Tensor]:
    """A transformers model's hidden states for a few sentences."""
    try:
        from transformers import AutoModel, AutoTokenizer
    except ImportError as error:
        raise ImportError('--model needs transformers: run pip install ".[models]" in the checkout') from error

    model = AutoModel.from_pretrained(name, dtype=torch.bfloat16).to(device).eval()
    if model.main_input_name != "input_ids":
        raise ValueError(f"{name} takes {model.main_input_name}, and the demo has only text to give it")
    if model.config.is_encoder_decoder:
        model = model.get_encoder()
    tokenizer = AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    batch = tokenizer(SENTENCES, padding=True, return_tensors="pt").to(device)
    if batch["input_ids"].numel() == 0:
        raise ValueError(f"{name} has no tokenizer files")
    return lambda: model(**batch).last_hidden_state
