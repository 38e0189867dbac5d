"""Packed documents, given by their cumulative lengths: the check of that argument, and its meaning in plain PyTorch."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from tilewright.core.dtypes import INDEX_DTYPES
from tilewright.operators.cases import Sampler
from tilewright.operators.checks import described


def require_cu_seqlens(cu_seqlens: Any, batch: int) -> None:
    if cu_seqlens is None:
        return
    if cu_seqlens.dtype not in INDEX_DTYPES or len(cu_seqlens.shape) != 1:
        raise ValueError(f"cu_seqlens must be int32 or int64 [documents + 1], not {described(cu_seqlens)}")
    if cu_seqlens.shape[0] < 2:
        raise ValueError(f"cu_seqlens must have the bounds of at least one document, and it is {described(cu_seqlens)}")
    if batch != 1:
        raise ValueError(f"cu_seqlens needs its documents packed into a batch of 1, not {batch}")


def document_ids(cu_seqlens: Tensor, length: int) -> Tensor:
    """[1, length]"""
    return (torch.arange(length, device=cu_seqlens.device)[:, None] >= cu_seqlens[1:]).sum(1)[None]


def sample_cu_seqlens(draw: Sampler, length: int) -> Tensor:
    """Some documents may be empty."""
    inner = draw.indices("cu_seqlens", (draw.size("documents", 5, least=1) - 1,), 0, length + 1)
    on_host = inner if inner.is_meta else inner.cpu()  # so that a sanitizer sees only our kernels
    return torch.cat([on_host.new_zeros(1), on_host.sort().values, on_host.new_full((1,), length)]).to(inner.device)
