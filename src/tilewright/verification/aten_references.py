"""References for the ATen operators that PyTorch cannot run in float64 on every device."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tilewright.compat import schema_of
from tilewright.operators.derivatives import reference_gradients
from tilewright.operators.plain_attention import plain_attention
from tilewright.verification.call import ObservedCall, Unchecked

_OTHER_CALLS_RESULT = 0.25  # of its largest element: far more than rounding moves it


def reference_for(family: str) -> Callable[..., Any] | None:
    if not family.startswith("_scaled_dot_product_"):
        return _PRODUCTS.get(family)
    aligns_last_query = family.removesuffix("_backward") == "_scaled_dot_product_flash_attention"
    return partial(_attention_backward if family.endswith("_backward") else _attention, aligns_last_query)


def with_stock_forward(call: ObservedCall) -> ObservedCall:
    """Attention's backward, given what PyTorch's own forward saves. A fault in our log sums then cannot hide."""
    forward, given = getattr(torch.ops.aten, call.op.name.removesuffix("_backward")).default, call.arguments
    offered = given | {"compute_log_sumexp": True}
    results = forward(**{x.name: offered[x.name] for x in schema_of(forward).arguments if x.name in offered})
    if (results[0] - given["out"]).abs().max() > _OTHER_CALLS_RESULT * given["out"].abs().max():
        raise Unchecked("attention's backward was given the result of other keys, as in ring attention")
    return call._replace(arguments=given | {"out": results[0], "logsumexp": results[1]})


def _attention(aligns_last_query: bool, /, query: Tensor, key: Tensor, value: Tensor, **given: Any) -> Any:
    ahead = (key.shape[2] - query.shape[2] if aligns_last_query else 0) if given["is_causal"] else None
    mask = given.get("attn_bias", given.get("attn_mask"))
    results = plain_attention(query, key, value, mask, None, ahead, None, given["scale"])
    return results if given.get("compute_log_sumexp", True) else [results[0], None]


def _attention_backward(aligns_last_query: bool, /, query: Tensor, key: Tensor, value: Tensor, **given: Any) -> Any:
    forward = partial(_attention, aligns_last_query, **given)
    return reference_gradients(forward, [query, key, value], [given.get("grad_out", given.get("grad_out_"))])


def _grouped_mm(self: Tensor, mat2: Tensor, offs: Tensor | None, **_: Any) -> Tensor:
    if offs is None:
        return self @ mat2
    if self.ndim > mat2.ndim:
        return _grouped_mm(mat2.mT, self.mT, offs).mT
    ends = offs.cummax(0).values.tolist()
    spans = list(map(slice, [0, *ends], ends))
    if mat2.ndim == 2:
        return torch.stack([self[:, span] @ mat2[span] for span in spans])
    rows = [self[span] @ matrix for span, matrix in zip(spans, mat2)]
    return torch.cat([*rows, self.new_zeros(len(self[ends[-1] :]), mat2.shape[2])])


def _scaled_mm(self: Tensor, mat2: Tensor, scale_a: Tensor, scale_b: Tensor, **given: Any) -> Tensor:
    product = (self.to(scale_a.dtype) @ mat2.to(scale_a.dtype) * scale_a * scale_b).view(len(self), mat2.shape[1])
    return (product if given["bias"] is None else product + given["bias"]).to(given["out_dtype"])


def _scaled_mm_v2(self: Tensor, mat2: Tensor, scale_a: list[Tensor], scale_b: list[Tensor], **given: Any) -> Tensor:
    (x_scales,), (w_scales,) = scale_a, scale_b
    if given["recipe_a"] != [F.ScalingType.BlockWise1x128.value]:
        return _scaled_mm(self, mat2, x_scales, w_scales, **given)
    k, n = mat2.shape
    x = self.to(x_scales.dtype) * x_scales.repeat_interleave(128, 1)
    w = mat2.to(w_scales.dtype) * w_scales.repeat_interleave(128, 0).repeat_interleave(128, 1)[:k, :n]
    return (x @ w).to(given["out_dtype"])


_PRODUCTS: dict[str, Callable[..., Any]] = {
    "_grouped_mm": _grouped_mm,
    "_scaled_mm": _scaled_mm,
    "_scaled_mm_v2": _scaled_mm_v2,
}
