"""Attention in plain PyTorch: the reference for `tilewright.nn.attention` and for PyTorch's own operators."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from tilewright.core.dtypes import compute_dtype
from tilewright.kernels.attention import dropout as hashing


def plain_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    sinks: Tensor | None,
    ahead: int | None,
    window: int | None,
    scale: float | None,
    softcap: float | None = None,
    boundaries: tuple[Tensor, Tensor] | None = None,
    dropout: tuple[Tensor, float] | None = None,
) -> list[Tensor]:
    """The result and each query's log-sum-exp. Given `ahead`, query i sees no key after i + ahead.

    It rounds where PyTorch's kernels do: scores to float32, so that a bias of -1e9 swallows them, and weights to v's
    dtype before they are normalised.
    """
    wide, group = compute_dtype(q.dtype), q.shape[1] // k.shape[1]
    scores = q.to(wide) @ k.repeat_interleave(group, 1).to(wide).mT * (q.shape[3] ** -0.5 if scale is None else scale)
    if softcap is not None and softcap < torch.finfo(torch.float32).max:
        scores = softcap * (scores / softcap).tanh()
    if mask is not None:
        scores = scores.masked_fill(~mask, -torch.inf) if mask.dtype is torch.bool else scores + mask.to(wide)
    queries, keys = (torch.arange(count, device=q.device) for count in scores.shape[2:])
    behind = queries[:, None] + (k.shape[2] - q.shape[2] if ahead is None else ahead) - keys
    if boundaries is not None:
        (q_document, q_left), (k_document, k_left) = map(_documents_of, (queries, keys), boundaries)
        is_inside = (k_document > 0) & (k_document < len(boundaries[1]))
        scores = scores.masked_fill((q_document[:, None] != k_document) | ~is_inside, -torch.inf)
        behind = k_left - q_left[:, None]
    if ahead is not None:
        scores = scores.masked_fill(behind < 0, -torch.inf)
    if window is not None:
        scores = scores.masked_fill(behind.abs() >= window, -torch.inf)
    sinks = scores.new_full((1,), -torch.inf) if sinks is None else sinks.to(wide)
    scores = torch.cat([scores.float().to(wide), sinks[:, None, None].expand(*scores.shape[:3], 1)], 3)
    row_max = scores.detach().amax(3, keepdim=True).nan_to_num(torch.nan, torch.inf, 0)
    weights = (scores - row_max).exp()
    row_sum = weights.sum(3, keepdim=True)
    weights = weights[..., :-1].to(v.dtype).to(wide)
    if dropout is not None:
        weights = weights * _kept(*dropout, keys) * hashing.scale_for(dropout[1])
    weighted = weights @ v.repeat_interleave(group, 1).to(wide)
    out = weighted / row_sum.where(row_sum != 0, 1)
    return [out.to(q.dtype), (row_max + row_sum.log()).squeeze(3).detach()]


def _kept(seeds: Tensor, p: float, keys: Tensor) -> Tensor:
    """Products wrap in int64, which keeps their low bits."""
    bits = (seeds.long()[..., None] ^ (keys * hashing.KEY_STEP.value)) * hashing.MULTIPLIER_0.value % 2**32
    bits = (bits ^ (bits >> hashing.SHIFT.value)) * hashing.MULTIPLIER_1.value
    return (bits + 2**31) % 2**32 - 2**31 >= hashing.threshold_for(p)


def _documents_of(positions: Tensor, boundaries: Tensor) -> tuple[Tensor, Tensor]:
    """For each position, how many boundaries it has reached and how far it is from the next."""
    ordered = F.pad(boundaries.long().clamp(0, len(positions)).cummax(0).values, (0, 1), value=len(positions))
    reached = torch.searchsorted(ordered, positions, right=True)
    return reached, ordered[reached] - positions
