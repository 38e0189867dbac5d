"""Removes what PyTorch leaves open from a call's results, so that any two right answers compare equal."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from tilewright.verification.call import ObservedCall, Outcome

aten = torch.ops.aten
_MASKED = -3e3  # a log sum below this comes from a mask


def without_unused(call: ObservedCall, outcome: Outcome) -> Outcome:
    """Attention's forward also returns what dropout and packed sequences would need, and we serve neither."""
    if not _saves_log_sums(call):
        return outcome
    used = {"result 0", "result 1" if call.arguments.get("compute_log_sumexp", True) else "", *call.tensors}
    return {name: x for name, x in outcome.items() if name in used}


def settled(call: ObservedCall, outcome: Outcome) -> Outcome:
    rule = _blind_rows if _saves_log_sums(call) else _RULES.get(call.op.family)
    return outcome | rule(outcome, **call.arguments) if rule else outcome


def _saves_log_sums(call: ObservedCall) -> bool:
    return call.is_attention and not call.op.family.endswith("_backward")


def _blind_rows(outcome: Outcome, query: torch.Tensor, **_: Any) -> Outcome:
    """Each kernel has its own log sum for a query that sees no key, and for padding."""
    if "result 1" not in outcome:
        return {}
    lse = outcome["result 1"][:, :, : query.shape[2]].flatten(2)
    return {"result 1": lse.where(lse.isfinite() & (lse > _MASKED), 0)}


def _order_of_ties(outcome: Outcome, self: torch.Tensor, dim: int, stable: bool | None = None, **given: Any) -> Outcome:
    """Equal values may come in any order. The indices must still be distinct, and point at them."""
    values, indices = outcome["result 0"], outcome["result 1"]
    if stable or not self.dim() or not indices.numel():
        return {}
    inside = indices.clamp(0, self.shape[dim] - 1)
    picked = self.to(values.dtype).gather(dim, inside)
    if not given.get("sorted", True):
        values, picked = values.sort(dim)[0], picked.sort(dim)[0]
    bad = (inside != indices).sum() + (indices.sort(dim)[0].diff(dim=dim) == 0).sum()
    return {"result 0": values, "result 1": picked, "the count of repeated or stray indices": bad}


def _scattered_twice(outcome: Outcome, self: torch.Tensor, dim: int, index: torch.Tensor, **given: Any) -> Outcome:
    if "src" not in given or "reduce" in given:
        return {}
    writes = self.new_zeros(self.shape, dtype=torch.int32)
    return _without(outcome, writes.scatter_add_(dim, index, torch.ones_like(index, dtype=torch.int32)) > 1)


def _copied_twice(outcome: Outcome, self: torch.Tensor, dim: int, index: torch.Tensor, **_: Any) -> Outcome:
    if not self.dim():
        return {}
    writes = torch.bincount(index.flatten(), minlength=self.shape[dim])
    return _without(outcome, (writes > 1).view(-1, *[1] * (self.dim() - 1 - dim % self.dim())))


def _put_twice(outcome: Outcome, self: torch.Tensor, indices: list[Any], accumulate: bool, **_: Any) -> Outcome:
    if accumulate:
        return {}
    writes = self.new_zeros(self.shape, dtype=torch.int32)
    return _without(outcome, aten.index_put_(writes, indices, writes.new_ones(()), True) > 1)


def _order_of_nans(outcome: Outcome, **_: Any) -> Outcome:
    """Each NaN is a value of its own, and any of them may stand for any other."""
    values = outcome["result 0"]
    return {"result 1": outcome["result 1"].clamp(max=int((values == values).sum()))}


def _past_the_last_group(outcome: Outcome, self: torch.Tensor, mat2: torch.Tensor, offs: Any, **_: Any) -> Outcome:
    if self.dim() == mat2.dim():
        return {}
    if self.dim() == 2:
        return _without(outcome, torch.arange(self.shape[0], device=self.device)[:, None] >= offs[-1])
    return _without(outcome, torch.arange(mat2.shape[1], device=self.device) >= offs[-1])


def _mean_of_infinities(outcome: Outcome, **_: Any) -> Outcome:
    """The row's results are all NaN, and its saved mean is NaN or infinite by the order of the sum."""
    return {"result 1": outcome["result 1"].nan_to_num(torch.nan, torch.nan, torch.nan)}


def _unused_total_weight(outcome: Outcome, reduction: int, **_: Any) -> Outcome:
    """With a loss for each pixel, PyTorch's GPU kernel does not write it."""
    return {} if reduction else {"result 1": torch.zeros_like(outcome["result 1"])}


def _without(outcome: Outcome, mask: torch.Tensor) -> Outcome:
    return {"the result": torch.where(mask, outcome["the result"].new_zeros(()), outcome["the result"])}


_RULES: dict[str, Callable[..., Outcome]] = {
    "sort": _order_of_ties,
    "topk": _order_of_ties,
    "_unique": _order_of_nans,
    "_unique2": _order_of_nans,
    "scatter": _scattered_twice,
    "index_copy": _copied_twice,
    "index_put": _put_twice,
    "_index_put_impl": _put_twice,
    "native_layer_norm": _mean_of_infinities,
    "native_group_norm": _mean_of_infinities,
    **dict.fromkeys(("native_batch_norm", "_native_batch_norm_legit", "_batch_norm_with_update"), _mean_of_infinities),
    **dict.fromkeys(("cudnn_batch_norm", "miopen_batch_norm"), _mean_of_infinities),
    "nll_loss2d_forward": _unused_total_weight,
    "_grouped_mm": _past_the_last_group,
}
