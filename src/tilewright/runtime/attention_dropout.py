"""`F.scaled_dot_product_attention` with dropout, for `mode="all"`.

Each of PyTorch's kernels has a mask of its own, so its backward cannot follow our forward. Taking the call before the
dispatcher ties it to our backward, even if the switch is off by then.
"""

from __future__ import annotations

from functools import cache, partial
from pkgutil import resolve_name
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from tilewright.aten.attention import LARGEST_SDPA_DEPTH
from tilewright.compat import has_dispatch_modes, is_torch_function_mode_enabled, is_transformed
from tilewright.kernels.attention import fault_in
from tilewright.runtime import native

_PARAMETERS = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")

_resolved = cache(resolve_name)


def serve(device_type: str | None) -> None:
    """For tensors on that type of device, or for none."""
    native.load().redirect(scaled_dot_product_attention, Tensor, device_type and partial(_handle, device_type))


def _handle(device_type: str, /, *args: Any, **kwargs: Any) -> Any:
    """NotImplemented leaves the call to PyTorch, with its errors."""
    given = dict(zip(_PARAMETERS, args)) | kwargs
    rate, mask, causal = given.get("dropout_p"), given.get("attn_mask"), given.get("is_causal", False)
    if type(rate) is not float or not 0 < rate < 1 or len(given) != len(args) + len(kwargs):
        return NotImplemented
    q, k, v = tensors = [given.get(name) for name in _PARAMETERS[:3]]
    if not given.keys() <= {*_PARAMETERS, "scale", "enable_gqa"} or type(causal) is not bool:
        return NotImplemented
    if not all([_is_plain(x, device_type) for x in tensors + [mask] * (mask is not None)]) or fault_in(q, k, v, mask):
        return NotImplemented
    if is_torch_function_mode_enabled() or has_dispatch_modes() or is_transformed():
        return NotImplemented
    if not _allows_fused_kernels():
        return NotImplemented
    if not _agrees_with_ours(q, k, v, mask, causal, given.get("enable_gqa", False)):
        return NotImplemented
    attention = _resolved("tilewright.operators.attention:attention")
    return attention(q, k, v, mask, causal=causal, scale=given.get("scale"), dropout_p=rate)


def _allows_fused_kernels() -> bool:
    """`sdpa_kernel(SDPBackend.MATH)` is how a user asks for a second derivative, which ours lacks."""
    cuda = torch.backends.cuda
    return cuda.flash_sdp_enabled() or cuda.mem_efficient_sdp_enabled() or cuda.cudnn_sdp_enabled()


def _is_plain(x: Any, device_type: str) -> bool:
    return type(x) is Tensor and x.device.type == device_type and not x.is_nested and x.numel() > 0


def _agrees_with_ours(q: Any, k: Any, v: Any, mask: Any, causal: bool, groups_heads: bool) -> bool:
    """PyTorch's causal mask starts at the first key and ours ends at the last, and ours gives a mask no gradient."""
    if mask is not None and (causal or mask.requires_grad or mask.dtype not in (torch.bool, q.dtype)):
        return False
    heads_fit = groups_heads or q.shape[1] == k.shape[1]
    return heads_fit and max(q.shape[3], v.shape[3]) <= LARGEST_SDPA_DEPTH and (not causal or q.shape[2] == k.shape[2])
