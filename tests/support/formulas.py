"""Activations and attention in plain PyTorch, written apart from the package's own references."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tilewright.core.dtypes import compute_dtype


def _clamped_swiglu(gate: Tensor, up: Tensor) -> Tensor:
    gate = gate.clamp(max=7)
    return (up.clamp(-7, 7) + 1) * gate * torch.sigmoid(1.702 * gate)


def _gated(opening: str, gate: Tensor, up: Tensor) -> Tensor:
    return UNGATED[opening](gate) * up


UNGATED: dict[str, Callable[..., Tensor]] = {
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "silu": F.silu,
}
GATED: dict[str, Callable[..., Tensor]] = {
    "reglu": partial(_gated, "relu"),
    "geglu": partial(_gated, "gelu"),
    "geglu_tanh": partial(_gated, "gelu_tanh"),
    "swiglu": partial(_gated, "silu"),
    "clamped_swiglu": _clamped_swiglu,
}


def gates_first(x: Tensor, interleaved: bool) -> Tensor:
    return torch.cat([x[..., 0::2], x[..., 1::2]], -1) if interleaved else x


def activate(x: Tensor, activation: Any, interleaved: bool = False) -> Tensor:
    """By a name, a callable or None."""
    if activation in GATED:
        return GATED[activation](*gates_first(x, interleaved).tensor_split(2, -1))
    return UNGATED.get(activation, activation)(x) if activation else x


def attention(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None, *, sinks: Tensor | None = None, **options: Any
) -> Tensor:
    """Scores in at least float32, and weights rounded to the inputs' dtype, as in PyTorch's kernels."""
    return attend(attention_scores(q, k, mask, **options), v, sinks)[0]


def attention_scores(
    q: Tensor,
    k: Tensor,
    mask: Tensor | None,
    causal: bool = False,
    window: int | None = None,
    scale: float | None = None,
    softcap: float | None = None,
) -> Tensor:
    wide = compute_dtype(q.dtype)
    scores = q.to(wide) @ for_each_head(k, q).to(wide).mT * (q.shape[-1] ** -0.5 if scale is None else scale)
    if softcap is not None:
        scores = torch.tanh(scores / softcap) * softcap
    if mask is not None:
        scores = scores.masked_fill(~mask, -torch.inf) if mask.dtype is torch.bool else scores + mask.to(wide)
    if causal or window:
        queries, keys = scores.shape[-2:]
        behind = torch.arange(keys - queries, keys, device=q.device)[:, None] - torch.arange(keys, device=q.device)
        scores = scores.masked_fill((behind < 0) & causal | (behind.abs() >= (window or keys + queries)), -torch.inf)
    return scores


def attend(scores: Tensor, v: Tensor, sinks: Tensor | None) -> tuple[Tensor, Tensor]:
    """The result, and the log of each softmax's denominator."""
    if sinks is not None:
        scores = torch.cat([scores, sinks.to(scores.dtype)[:, None, None].expand(*scores.shape[:3], 1)], -1)
    blind = (scores == -torch.inf).all(-1, keepdim=True)
    weights = scores.masked_fill(blind, 0).softmax(-1).masked_fill(blind, 0)
    return weights[..., : v.shape[2]].to(v.dtype) @ for_each_head(v, scores), scores.detach().logsumexp(-1)


def for_each_head(shared: Tensor, heads: Tensor) -> Tensor:
    return shared.repeat_interleave(heads.shape[1] // shared.shape[1], 1)
