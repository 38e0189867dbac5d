"""The fused layers as transformers writes them in PyTorch, apart from the package's own references."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from support.formulas import GATED
from tilewright.core.dtypes import compute_dtype


def rms_norm(
    x: Tensor,
    weight: Tensor | None,
    eps: float = 1e-6,
    *,
    residual: Tensor | None = None,
    offset: float = 0.0,
    cast: str = "before_weight",
) -> Any:
    x = x if residual is None else x + residual
    wide = _widened(x)
    normal = wide * (wide.square().mean(-1, keepdim=True) + eps).rsqrt()
    if weight is None:
        result = normal.to(x.dtype)
    elif cast == "before_weight":
        result = normal.to(x.dtype) * (weight + offset if offset else weight)
    else:
        result = (normal * (_widened(weight) + offset)).to(x.dtype)
    return result if residual is None else (result, x)


def layer_norm(
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    residual: Tensor | None = None,
) -> Any:
    x = x if residual is None else x + residual
    affine = [None if t is None else _widened(t) for t in (weight, bias)]
    result = F.layer_norm(_widened(x), x.shape[-1:], *affine, eps).to(x.dtype)
    return result if residual is None else (result, x)


def add_layer_norm(x: Tensor, residual: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float) -> Tensor:
    return layer_norm(x + residual, weight, bias, eps)


def rope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
    if cos.shape[-1] != q.shape[-1]:
        cos, sin = cos.tile(2), sin.tile(2)

    def rotated(x: Tensor) -> Tensor:
        low, high = x.tensor_split(2, -1)
        return x * cos[:, None] + torch.cat([-high, low], -1) * sin[:, None]

    return rotated(q), rotated(k)


def rotate(
    q: Tensor,
    k: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    *,
    layout: str = "halves",
    rotary_dim: int | None = None,
    keep_dtype: bool = False,
) -> list[Tensor]:
    """Every layout is a permutation of the features around `rope`."""
    size = q.shape[-1] if rotary_dim is None else rotary_dim
    evens_first = torch.arange(size, device=q.device).view(size // 2, 2).T.flatten()
    if layout == "interleaved" and cos.shape[-1] == size:
        cos, sin = cos[..., evens_first], sin[..., evens_first]

    def rotated(head: Tensor) -> Tensor:
        x = head[..., :size] if layout == "halves" else head[..., evens_first]
        x = rope(x, x, cos, sin)[0]
        x = torch.cat([x[..., evens_first.argsort()] if layout == "interleaved" else x, head[..., size:]], -1)
        return x.to(head.dtype) if keep_dtype else x

    return [rotated(x) for x in (q, k) if x is not None]


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return F.silu(gate) * up


def geglu(gate: Tensor, up: Tensor, approximate: str = "none") -> Tensor:
    return F.gelu(gate, approximate=approximate) * up


def glu_linear(gate: Tensor, up: Tensor, weight: Tensor, bias: Tensor | None, activation: str) -> Tensor:
    return F.linear(GATED[activation](gate, up), weight, bias)


def merged_glu(gate_up: Tensor, activation: str, *, gate_first: bool = True) -> Tensor:
    first, second = gate_up.tensor_split(2, -1)
    return GATED[activation](first, second) if gate_first else GATED[activation](second, first)


def merged_glu_linear(gate_up: Tensor, weight: Tensor, bias: Tensor | None, activation: str, **order: bool) -> Tensor:
    return F.linear(merged_glu(gate_up, activation, **order), weight, bias)


def activate(x: Tensor, activation: str) -> Tensor:
    from transformers.activations import ACT2FN  # it takes seconds to import

    return ACT2FN[{"gelu_tanh": "gelu_new"}.get(activation, activation)](x)


def activation_linear(x: Tensor, weight: Tensor, bias: Tensor | None, activation: str) -> Tensor:
    return F.linear(activate(x, activation), weight, bias)


def linear_cross_entropy(
    x: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None = None,
    *,
    softcap: float | None = None,
    reduction: str = "mean",
    num_items: Tensor | int | None = None,
    logit_scale: float | None = None,
    **options: Any,
) -> Tensor:
    logits = F.linear(x, weight, bias).reshape(target.numel(), len(weight))
    logits = _widened(logits if logit_scale is None else logits * logit_scale)
    if softcap is not None:
        logits = (logits / softcap).tanh() * softcap
    if num_items is not None:
        return F.cross_entropy(logits, target.flatten(), reduction="sum", **options) / num_items
    loss = F.cross_entropy(logits, target.flatten(), reduction=reduction, **options)
    return loss.view(target.shape) if reduction == "none" else loss


def _widened(x: Tensor) -> Tensor:
    return x.to(compute_dtype(x.dtype))


def token_log_probs(
    x, weight, target, bias=None, *, temperature=1.0, entropy=False, ignore_index=-100, softcap=None, logit_scale=1.0
):
    logits = _widened(F.linear(x, weight, bias)) * logit_scale
    logits = (logits if softcap is None else (logits / softcap).tanh() * softcap) / temperature
    counts = target != ignore_index
    distribution = torch.distributions.Categorical(logits=logits, validate_args=False)
    log_probs = logits.log_softmax(-1).gather(-1, (target * counts)[..., None])[..., 0].where(counts, 0)
    return (log_probs, distribution.entropy().where(counts, 0)) if entropy else log_probs


def lora_linear(x, weight, lora_a, lora_b, bias=None, *, scale=1.0, dropout_p=0.0):
    base = F.linear(x, weight, bias)
    return (base + F.linear(F.linear(F.dropout(x.to(lora_a.dtype), dropout_p), lora_a), lora_b) * scale).to(base.dtype)
