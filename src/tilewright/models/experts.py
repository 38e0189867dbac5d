"""Our experts layer behind transformers' `ExpertsInterface`."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from transformers import activations
from transformers.integrations.moe import grouped_mm_experts_forward

from tilewright.compat import is_any_autocast_enabled
from tilewright.core.dtypes import FLOATS
from tilewright.models.patch.activations import GATED_NAMES, activation_of, learn_activation
from tilewright.models.patch.probing.recognizer import CHANGED
from tilewright.operators.checks import ambient_autocast_dtype, as_dtype
from tilewright.operators.moe.experts import LowRank, adapted_experts, experts, experts_call
from tilewright.operators.tape import taped

Updates = dict[str, list[tuple[Tensor, Tensor]]]  # by a weight's name, pairs whose product is to be added to it

# By exact type, because a subclass may compute anything.
_ACTIVATIONS = {
    nn.SiLU: "silu",
    nn.ReLU: "relu",
    activations.SiLUActivation: "silu",
    activations.GELUActivation: "gelu",
    activations.GELUTanh: "gelu_tanh",
    activations.NewGELUActivation: "gelu_tanh",
}
_DEFAULT_GATE = "transformers.integrations.moe._default_apply_gate"
_GPT_OSS_GATE = "transformers.models.gpt_oss.modeling_gpt_oss.GptOssExperts._apply_gate"
_CLAMPED_SWIGLU_ALPHA_AND_LIMIT = (1.702, 7.0)


def is_experts(module: nn.Module) -> bool:
    """transformers gives these attributes to each class that has declared its layout."""
    return {"has_gate", "has_bias", "is_transposed"} <= vars(module).keys()


def weight_names(module: Any) -> tuple[str, str]:
    return "gate_up_proj" if module.has_gate else "up_proj", "down_proj"


def experts_forward(module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    result = run_experts(module, hidden_states, top_k_index, top_k_weights)
    if not isinstance(result, str):
        return result
    if not torch.compiler.is_compiling():
        warnings.warn(f"{type(module).__name__} runs on transformers' grouped_mm, because {result}", stacklevel=1)
    return grouped_mm_experts_forward(module, hidden_states, top_k_index, top_k_weights)


def run_experts(
    module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor, updates: Updates | None = None
) -> Tensor | str:
    """The result, or why our kernels cannot give it."""
    # Each is read once: a parametrised weight is computed whenever it is read.
    up, down = module.gate_up_proj if module.has_gate else module.up_proj, module.down_proj
    up_bias = down_bias = None
    if module.has_bias:
        up_bias, down_bias = module.gate_up_proj_bias if module.has_gate else module.up_proj_bias, module.down_proj_bias

    if obstacle := _obstacle(module, up, (hidden_states, top_k_index, top_k_weights, up, down, up_bias, down_bias)):
        return obstacle

    dtype = product_dtype(hidden_states, up.dtype)
    activation, interleaved = experts_activation(module)
    x, up, down, up_bias, down_bias = [as_dtype(t, dtype) for t in (hidden_states, up, down, up_bias, down_bias)]
    routed = top_k_index, top_k_weights
    options = {"gate_up_bias": up_bias, "down_bias": down_bias, "transposed": module.is_transposed}
    if not updates:
        result = experts(x, up, down, *routed, activation=activation, interleaved=interleaved, **options)
    else:
        if interleaved or not module.has_gate:
            activation = module._apply_gate if module.has_gate else module.act_fn
        low_rank = [_factors(module, updates, names, dtype) for names in (("gate_up_proj", "up_proj"), ("down_proj",))]
        result = adapted_experts(experts_call(x, up, down, *routed, **options), activation, *low_rank)
    return as_dtype(result, hidden_states.dtype)


def _factors(module: Any, updates: Updates, names: Sequence[str], dtype: torch.dtype) -> list[LowRank]:
    pairs = [(a, b) if module.is_transposed else (b.mT, a.mT) for name in names for a, b in updates.get(name, ())]
    return [(taped(_contiguous, first, dtype), taped(_contiguous, second, dtype)) for first, second in pairs]


def _contiguous(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x.to(dtype, memory_format=torch.contiguous_format).contiguous()  # `to` copies only if the dtype differs


def experts_activation(module: Any) -> tuple[str | Callable[[Tensor], Tensor], bool]:
    """The `activation` and `interleaved` of `experts`: a name if the gate is certain, and else the module's own.

    The config is no guide: gpt-oss's says "silu".
    """
    if not module.has_gate:
        return _name_of(module.act_fn) or module.act_fn, False
    gate = module._apply_gate
    family = module.__dict__.get("family", type(module))  # packed experts name the class that they replace
    definition = None if "_apply_gate" in module.__dict__ else _definition_of(family._apply_gate)
    if definition == _DEFAULT_GATE and (name := GATED_NAMES.get(_name_of(module.act_fn) or "")):
        return name, False
    if definition == _GPT_OSS_GATE and (module.alpha, module.limit) == _CLAMPED_SWIGLU_ALPHA_AND_LIMIT:
        return "clamped_swiglu", True
    return gate, False


def product_dtype(hidden_states: Tensor, otherwise: torch.dtype) -> torch.dtype:
    return (is_any_autocast_enabled() and ambient_autocast_dtype(hidden_states.device.type)) or otherwise


def _obstacle(module: Any, weight: Tensor, tensors: tuple[Tensor | None, ...]) -> str | None:
    if getattr(module, "has_post_expert_norm", False):
        return "it normalises each expert's output"
    for x in tensors:
        if x is not None and type(x) is not Tensor and type(x) is not nn.Parameter:
            return f"one of its tensors is a {type(x).__name__}"
    return None if weight.dtype in FLOATS else f"its weights are {weight.dtype}"


@torch.compiler.assume_constant_result  # traced, the names compare unequal and no gate is fused
def _definition_of(function: Any) -> str | None:
    """Where it was written. Identity would not do: a class may have been patched before we first saw it."""
    if type(function) is not FunctionType:
        return None
    return f"{function.__globals__.get('__name__')}.{function.__code__.co_qualname}"


def _name_of(act_fn: Any) -> str | None:
    form = activation_of(act_fn)
    if form == CHANGED:  # it has not been probed yet, and that cannot be done while torch.compile traces
        if torch.compiler.is_dynamo_compiling():
            return _ACTIVATIONS.get(type(act_fn))
        form = learn_activation(act_fn)
    return form.name if not isinstance(form, str) and form.gated else None
