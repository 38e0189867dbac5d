"""The methods of a transformers model that must know of its packed weights. `patch` installs them."""

from __future__ import annotations

from contextlib import nullcontext
from typing import Any

from torch import nn

from tilewright.models.checkpoints.layers import PackedModule


def packed_modules(model: nn.Module) -> dict[str, PackedModule]:
    return {name: module for name, module in model.named_modules() if isinstance(module, PackedModule)}


def num_parameters(model: Any, /, only_trainable: bool = False, exclude_embeddings: bool = False) -> int:
    """A packed weight counts as it would unpacked."""
    count: int = type(model).num_parameters(model, only_trainable, exclude_embeddings)
    modules = [] if only_trainable else list(packed_modules(model).values())
    held = {x for module in modules for name, x in module.named_parameters() if name in module.held_names()}
    return count - sum([x.numel() for x in held]) + sum([module.count_weights() for module in modules])


def save_pretrained(
    model: Any, /, save_directory: Any, is_main_process: bool = True, state_dict: Any = None, *args: Any, **kwargs: Any
) -> Any:
    """transformers drops the `state_dict` of a quantised model, and asks its quantizer for one."""
    quantizer: Any = getattr(model, "hf_quantizer", None)
    with quantizer.saving(state_dict) if hasattr(quantizer, "saving") else nullcontext():
        return type(model).save_pretrained(model, save_directory, is_main_process, state_dict, *args, **kwargs)


METHODS = [num_parameters, save_pretrained]
