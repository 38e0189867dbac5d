"""The arguments that the operators of a language model's head share: their checks, and the rows that count."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilewright.operators.checks import as_matrix, autocast_dtype, described, require_floats, require_tensors
from tilewright.operators.tracing import is_traced

_LARGEST = torch.finfo(torch.float32).max


class Tokens(NamedTuple):
    """The tokens whose logits are computed."""

    x: Tensor  # [rows, H]
    target: Tensor
    places: Tensor | None  # among all the tokens, if some were left out
    shape: torch.Size  # of the caller's target

    def scattered(self, values: Tensor) -> Tensor:
        """One value for each of the caller's tokens. Those that were left out get 0."""
        if self.places is not None:
            values = values.new_zeros(self.shape.numel()).index_copy(0, self.places, values)
        return values.view(self.shape)


def rows_of(x: Tensor, target: Tensor, ignore_index: int, skip_ignored: bool) -> Tokens:
    """To skip rows the host must count them, which a graph cannot do."""
    rows = Tokens(as_matrix(x), target.flatten(), None, target.shape)
    if not skip_ignored or is_traced() or (x.is_cuda and torch.cuda.is_current_stream_capturing()):
        return rows
    places = _places_of(rows.target != ignore_index)
    if len(places) == len(rows.target) and not x.is_meta:  # a dry run must see every call
        return rows
    return Tokens(rows.x.index_select(0, places), rows.target.index_select(0, places), places, target.shape)


def _places_of(counts: Tensor) -> Tensor:
    return torch.arange(len(counts), device="meta") if counts.is_meta else counts.nonzero()[:, 0]


def checked_cap(softcap: float | None, logit_scale: Any, ignore_index: Any) -> float | None:
    """Checks these options. A huge cap changes no logit, but would make the formula inf * 0, so it becomes None."""
    if softcap is not None and (isinstance(softcap, str) or not softcap > 0):
        raise ValueError(f"softcap must be positive or None, not {softcap!r}")
    if logit_scale is not None and (isinstance(logit_scale, str) or not abs(logit_scale) <= _LARGEST):
        raise ValueError(f"logit_scale must be a finite number or None, not {logit_scale!r}")
    if ignore_index is None:
        raise TypeError("ignore_index must be an integer, such as -100, not None")
    return None if softcap is None or softcap >= _LARGEST else softcap


def check_tensors(x: Tensor, weight: Tensor, target: Tensor, bias: Tensor | None) -> None:
    require_tensors(x=x, weight=weight, target=target, bias=x if bias is None else bias)
    require_floats(x=x, weight=weight, bias=bias)
    for name, other in (("weight", weight), ("bias", bias)):
        if other is not None and autocast_dtype(other) is not autocast_dtype(x):
            raise TypeError(f"{name} must have x's dtype, and they are {described(other)} and {described(x)}")
    if weight.ndim != 2 or x.shape != (*target.shape, weight.shape[1]) or weight.shape[0] == 0:
        shapes = f"x {list(x.shape)}, weight {list(weight.shape)} and target {list(target.shape)}"
        raise ValueError(f"{shapes} must be [..., H], [V, H] and [...], with at least one class")
    if bias is not None and bias.shape != weight.shape[:1]:
        raise ValueError(f"bias must be [{weight.shape[0]}], not {list(bias.shape)}")
    if target.dtype is not torch.int64:
        raise TypeError(f"target must be int64, and is {described(target)}")
