"""The fused forwards of norms, MLPs, routers, experts and decoder layers. Arguments keep transformers' names."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tilewright.compat import has_hooks
from tilewright.models.experts import gate_name, run_experts
from tilewright.models.patch.installation import Fused, fused_forward
from tilewright.models.patch.linears import (
    added,
    each_linear,
    is_decoding,
    linear,
    plain_linear,
    projected,
    served,
    uses_our_products,
)
from tilewright.operators.glu import geglu, glu_linear, swiglu
from tilewright.operators.moe.route import route
from tilewright.operators.rms_norm import rms_norm

_GATES = ("swiglu", "geglu", "geglu_tanh")


def llama_norm(self: Any, hidden_states: Tensor, residual: Tensor | None = None) -> Any:
    return _norm(hidden_states, residual, self.weight, self.variance_epsilon, 0.0, "before_weight")


def gpt_oss_norm(self: Any, hidden_states: Tensor, residual: Tensor | None = None) -> Any:
    return _norm(hidden_states, residual, self.weight, self.variance_epsilon, 0.0, "after_weight")


def gemma_norm(self: Any, x: Tensor, residual: Tensor | None = None) -> Any:
    return _norm(x, residual, self.weight, self.eps, 1.0, "after_weight")


def _norm(x: Tensor, residual: Tensor | None, weight: Tensor, eps: float, offset: float, cast: Any) -> Any:
    if not (served(x) and served(weight)) or weight.ndim != 1:
        return None
    return rms_norm(x, weight, eps, residual=residual, offset=offset, cast=cast)


def gated_mlp(self: Any, x: Tensor, residual: Tensor | None = None) -> Tensor | None:
    parts = self._modules
    act_fn = parts.get("act_fn") or self.act_fn
    name = gate_name(act_fn)
    if name not in _GATES or not served(x):
        return None
    gate_proj, up_proj, down_proj = parts["gate_proj"], parts["up_proj"], parts["down_proj"]
    if is_decoding(x) and (hidden := projected(x, (gate_proj, up_proj), gate=name)):
        return linear(down_proj, hidden[0], True, residual)

    gate, up = each_linear(x, (gate_proj, up_proj))
    if not (served(gate) and served(up)):
        return added(residual, down_proj(act_fn(gate) * up))
    if torch.is_grad_enabled() and (down := plain_linear(down_proj)):
        return added(residual, glu_linear(gate, up, *down, name))
    activated = swiglu(gate, up) if name == "swiglu" else geglu(gate, up, "tanh" if name == "geglu_tanh" else "none")
    return added(residual, down_proj(activated))


def mlp_obstacle(self: Any) -> str | None:
    return None if gate_name(self.act_fn) in _GATES else "its activation is not a plain SiLU or GELU"


def router(
    self: Any, hidden_states: Tensor, *, has_bias: bool = False, is_qwen: bool = False, dtype: torch.dtype | None = None
) -> Any:
    weight = self.weight
    if not (served(hidden_states) and served(weight)) or hidden_states.ndim != 2:
        return None
    logits = F.linear(hidden_states, weight, self.bias if has_bias else None)
    renormalize = bool(self.norm_topk_prob) if is_qwen else True
    return logits, *route(logits, self.top_k, renormalize=renormalize, out_dtype=dtype)


def experts(self: Any, *args: Tensor, **kwargs: Any) -> Tensor | None:
    if len(args) != 3 or kwargs or not (served(args[0]) and uses_our_products(args[0].device)):
        return None
    result = run_experts(self, *args)
    return None if isinstance(result, str) else result


def decoder_layer(self: Any, hidden_states: Tensor, *args: Any, mlp_gives_pair: bool = False, **kwargs: Any) -> Any:
    """Fuses the first residual add into the norm after it, and the second into the MLP before it."""
    # Some versions of transformers apply gradient checkpointing inside the stock forward.
    if args or "attention_mask" not in kwargs or (self.training and getattr(self, "gradient_checkpointing", False)):
        return None
    if not served(hidden_states):
        return None
    parts = self._modules
    attended = parts["self_attn"](hidden_states=parts["input_layernorm"](hidden_states), **kwargs)[0]

    norm, mlp = parts["post_attention_layernorm"], parts["mlp"]
    fused = _fused_if_unhooked(norm)
    pair = fused(norm, attended, hidden_states) if fused in (llama_norm, gpt_oss_norm, gemma_norm) else None
    if pair is None:
        residual = hidden_states + attended
        pair = norm(residual), residual
    normed, residual = pair
    if _fused_if_unhooked(mlp) is gated_mlp and (result := gated_mlp(mlp, normed, residual)) is not None:
        return result
    return residual + (mlp(normed)[0] if mlp_gives_pair else mlp(normed))


def _fused_if_unhooked(module: Any) -> Fused | None:
    """Returns the module's fused forward, if calling the module would run nothing else."""
    return None if has_hooks(module) or torch.compiler.is_compiling() else fused_forward(module)
