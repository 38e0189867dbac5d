"""Loads gpt-oss's MXFP4 checkpoints without unpacking them.

transformers' own quantizer is registered as "mxfp4", so ours loads under another name. It still saves as "mxfp4".
"""

from __future__ import annotations

import copy
from os import PathLike
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssExperts
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.quantizers.quantizers_utils import should_convert_module
from transformers.utils.quantization_config import QuantizationConfigMixin

from tilewright.models.checkpoints.loading import locating_options
from tilewright.models.experts import experts_activation, product_dtype
from tilewright.operators.checks import as_dtype
from tilewright.operators.moe.experts import experts
from tilewright.operators.moe.packed import MXFP4

_METHOD = "tilewright_mxfp4"


def load(name_or_path: str | PathLike[str], **options: Any) -> Any:
    if "quantization_config" in options:
        raise TypeError("load_gpt_oss takes no quantization_config: it keeps the checkpoint's own")
    locating = locating_options(options)
    config = copy.deepcopy(options.pop("config", None)) or AutoConfig.from_pretrained(name_or_path, **locating)
    if config.model_type != "gpt_oss":
        raise ValueError(f"{name_or_path} holds a {config.model_type} model, not gpt_oss")
    packing = dict(getattr(config, "quantization_config", None) or {})
    if packing.get("quant_method") not in ("mxfp4", _METHOD):
        raise ValueError(
            f"{name_or_path} is not an MXFP4 checkpoint: its quant_method is {packing.get('quant_method')!r}. "
            'Load plain weights with from_pretrained(..., experts_implementation="tilewright")'
        )
    config.quantization_config = packing | {"quant_method": _METHOD}

    wants_info = options.pop("output_loading_info", False)
    options.setdefault("experts_implementation", "tilewright")
    model, info = AutoModelForCausalLM.from_pretrained(name_or_path, config=config, output_loading_info=True, **options)
    # transformers would leave missing tensors uninitialised.
    if missing := sorted(key for key in info["missing_keys"] if ".experts." in key):
        raise ValueError(f"{name_or_path} lacks {len(missing)} of the experts' tensors, such as {missing[0]}")
    return (model, info) if wants_info else model


class PackedExperts(nn.Module):
    """Its parameters have the checkpoint's names and layout, so loading and saving convert nothing."""

    has_gate = True
    _apply_gate = GptOssExperts._apply_gate

    def __init__(self, plain: Any) -> None:
        super().__init__()
        self.num_experts, self.alpha, self.limit = plain.num_experts, plain.alpha, plain.limit
        self.gate_up_proj_blocks, self.gate_up_proj_scales = _empty_packed(plain.gate_up_proj)
        self.down_proj_blocks, self.down_proj_scales = _empty_packed(plain.down_proj)
        self.gate_up_proj_bias, self.down_proj_bias = plain.gate_up_proj_bias, plain.down_proj_bias

    def forward(self, hidden_states: Tensor, router_indices: Tensor, routing_weights: Tensor) -> Tensor:
        dtype = product_dtype(hidden_states, hidden_states.dtype)
        activation, interleaved = experts_activation(self)
        result = experts(
            as_dtype(hidden_states, dtype),
            MXFP4(self.gate_up_proj_blocks, self.gate_up_proj_scales),
            MXFP4(self.down_proj_blocks, self.down_proj_scales),
            router_indices,
            routing_weights,
            gate_up_bias=as_dtype(self.gate_up_proj_bias, dtype),
            down_bias=as_dtype(self.down_proj_bias, dtype),
            activation=activation,
            interleaved=interleaved,
        )
        return as_dtype(result, hidden_states.dtype)


def _empty_packed(weight: Tensor) -> tuple[nn.Parameter, nn.Parameter]:
    """The blocks and scales of a weight [E, K, N]. They are not buffers, which DDP would broadcast at every step."""
    num_experts, k, n = weight.shape
    scales = weight.new_empty((num_experts, n, k // 32), dtype=torch.uint8)
    blocks = scales.new_empty((*scales.shape, 16))
    return nn.Parameter(blocks, requires_grad=False), nn.Parameter(scales, requires_grad=False)


@register_quantization_config(_METHOD)
class _PackedConfig(QuantizationConfigMixin):
    def __init__(self, modules_to_not_convert: list[str] | None = None, **unused: Any) -> None:
        self.quant_method = _METHOD
        self.modules_to_not_convert = modules_to_not_convert

    def to_dict(self) -> dict[str, Any]:
        return {"quant_method": "mxfp4", "modules_to_not_convert": self.modules_to_not_convert}


@register_quantizer(_METHOD)
class _PackedQuantizer(HfQuantizer):
    requires_calibration = True  # tells transformers that it only loads checkpoints that are already quantised
    is_trainable = True
    is_qat_trainable = True  # or Trainer refuses to train the router without adapters
    is_compileable = True

    def is_serializable(self, *args: Any, **kwargs: Any) -> bool:
        return True

    def _process_model_before_weight_loading(self, model: nn.Module, **unused: Any) -> None:
        left_plain = self.quantization_config.modules_to_not_convert
        for name, module in list(model.named_modules()):
            if isinstance(module, GptOssExperts) and should_convert_module(name, left_plain):
                model.set_submodule(name, PackedExperts(module))

    def _process_model_after_weight_loading(self, model: nn.Module, **unused: Any) -> nn.Module:
        for module in model.modules():
            if isinstance(module, PackedExperts):
                module.requires_grad_(False)
        return model
