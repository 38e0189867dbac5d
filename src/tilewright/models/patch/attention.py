"""The fused forward of attention modules. It takes the masks that transformers builds for "sdpa" and "eager"."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import Cache
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from tilewright.compat import builtin_sdpa
from tilewright.kernels.attention.cudnn import cudnn_is_quicker
from tilewright.kernels.attention.problem import LARGEST_DEPTH
from tilewright.models.patch.linears import (
    batch_invariant,
    each_linear,
    is_decoding,
    linear,
    projected,
    served,
    uses_our_products,
)
from tilewright.operators.attention import attention
from tilewright.operators.rope import rope

_IMPLEMENTATIONS = {"sdpa": sdpa_attention_forward, "eager": None}  # with the function that transformers registers
# Any other keyword might change the answer, so it sends the call to the stock forward.
_UNDERSTOOD = frozenset(
    {
        *("cache", "past_key_values", "use_cache", "position_ids", "is_causal"),
        *("output_attentions", "output_hidden_states", "output_router_logits", "return_dict"),
        *("num_items_in_batch", "shift_labels", "ignore_index", "token_type_ids"),
    }
)


def self_attention(
    self: Any,
    hidden_states: Tensor,
    position_embeddings: Any = None,
    attention_mask: Any = None,
    *args: Any,
    has_norms: bool = False,
    has_sinks: bool = False,
    **kwargs: Any,
) -> tuple[Tensor, None] | None:
    x, mask, implementation = hidden_states, attention_mask, self.config._attn_implementation
    cache = kwargs.get("cache" if "cache" in kwargs else "past_key_values")
    sinks = self.sinks if has_sinks else None
    if args or position_embeddings is None or not _can_serve(self, x, mask, sinks, cache, implementation, kwargs):
        return None
    cos, sin = position_embeddings
    if not served(cos) or cos.requires_grad or cos.ndim != 3 or cos.size(1) != x.size(1):
        return None

    parts, decoding = self._modules, is_decoding(x)
    projections = parts["q_proj"], parts["k_proj"], parts["v_proj"]
    heads = projected(x, projections, head_size=self.head_dim) if decoding else None
    q, k, v = heads or [flat.unflatten(-1, (-1, self.head_dim)) for flat in each_linear(x, projections)]
    if not (heads or served(q)):
        return None
    if has_norms:
        q, k = parts["q_norm"](q), parts["k_norm"](k)
    q, k = rope(q.transpose(1, 2), k.transpose(1, 2), cos, sin)
    v = v.transpose(1, 2)
    if cache is not None:  # versions of transformers that name the argument `cache` also pass it the keywords
        k, v = cache.update(k, v, self.layer_idx, **({"kwargs": kwargs} if "cache" in kwargs else {}))

    causal = False
    if mask is None and implementation == "sdpa" and q.size(2) > 1:
        causal = getattr(self, "is_causal", True) if kwargs.get("is_causal") is None else kwargs["is_causal"]
    attended = _attend(q, k, v, mask, causal, sinks, self.scaling)
    return linear(parts["o_proj"], attended.transpose(1, 2).flatten(2), decoding), None


def _attend(q: Tensor, k: Tensor, v: Tensor, mask: Any, causal: bool, sinks: Tensor | None, scale: float) -> Tensor:
    if causal:
        queries = q.size(2)
        if k.size(2) > queries:  # a static cache is longer than the prompt, and empty past it
            k, v = k[:, :, :queries], v[:, :, :queries]
        if sinks is None and _suits_cudnn(q, v):
            return F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=scale, enable_gqa=True)
    return attention(q, k, v, mask, causal=causal, sinks=sinks, scale=scale)


def _suits_cudnn(q: Tensor, v: Tensor) -> bool:
    """For causal attention, which SDPA then gives to cuDNN."""
    length = q.size(2)
    flops = 2 * q.numel() * length
    if not cudnn_is_quicker(length, length, flops, causal=True, masked=False, training=q.requires_grad):
        return False
    is_allowed = torch.compiler.is_compiling() or torch.backends.cuda.cudnn_sdp_enabled()
    return is_allowed and v.dtype is not torch.float32 and not batch_invariant()


def _can_serve(self: Any, x: Any, mask: Any, sinks: Any, cache: Any, implementation: str, kwargs: Any) -> bool:
    if implementation not in _IMPLEMENTATIONS or (self.training and self.attention_dropout):
        return False
    # Context and sequence parallelism put their own function in one of these two places.
    if ALL_ATTENTION_FUNCTIONS.get_interface(implementation, None) is not _IMPLEMENTATIONS[implementation]:
        return False
    if F.scaled_dot_product_attention is not builtin_sdpa:
        return False
    if not _UNDERSTOOD.issuperset(kwargs) or kwargs.get("output_attentions"):
        return False
    if implementation == "eager" and (self.config.output_attentions or _weights_are_watched(self)):
        return False
    if mask is not None and (type(mask) is not Tensor or mask.ndim != 4 or mask.requires_grad):
        return False
    if mask is not None and implementation == "eager" and not mask.is_floating_point():  # eager adds even a bool mask
        return False
    if not (cache is None or isinstance(cache, Cache)):
        return False
    return served(x) and x.ndim == 3 and (sinks is None or served(sinks)) and uses_our_products(x.device)


def _weights_are_watched(self: Any) -> bool:
    """Eager attention returns its weights, which a hook may read. transformers' own hook does so only on request."""
    return any([getattr(hook, "__name__", "") != "output_capturing_hook" for hook in self._forward_hooks.values()])


def attention_obstacle(self: Any) -> str | None:
    if self.config._attn_implementation not in _IMPLEMENTATIONS:
        return f"its attn_implementation is {self.config._attn_implementation!r}, not 'sdpa' or 'eager'"
    return f"its heads are larger than {LARGEST_DEPTH}" if self.head_dim > LARGEST_DEPTH else None
