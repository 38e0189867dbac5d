"""Tells when calling a linear layer would do nothing but apply its weight and bias."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tilewright.compat import builtin_linear, is_intercepted
from tilewright.models.patch.fp8 import is_fp8_layer
from tilewright.models.patch.probing.dependencies import home_of
from tilewright.models.patch.serving import PLAIN_TYPES

Layer = tuple[Tensor, Tensor | None]  # a weight and a bias
Layers = tuple[list[Tensor], list[Tensor | None]]  # their weights, and their biases

_STOCK_FORWARD = nn.Linear.forward if home_of(nn.Linear.forward) == nn.Linear.__module__ else None


def is_linear(module: Any) -> bool:
    """Whether it is used as one. It may be an adapter, a quantised layer or GPT-2's Conv1D."""
    return isinstance(module, nn.Module) and (hasattr(module, "in_features") or hasattr(module, "nf"))


def plain_linear(module: Any) -> Layer | None:
    """Returns the weight and bias, if calling the module would do nothing but apply them."""
    if type(module) is not nn.Linear or is_intercepted(module):
        return None
    if "forward" in (state := module.__dict__) and (torch.is_grad_enabled() or not is_fp8_layer(module)):
        return None
    if nn.Linear.forward is not _STOCK_FORWARD or F.linear is not builtin_linear:
        return None
    parameters = state["_parameters"]
    weight, bias = parameters.get("weight", False), parameters.get("bias", False)
    if type(weight) not in PLAIN_TYPES or weight.layout is not torch.strided:
        return None
    return (weight, bias) if bias is None or (type(bias) in PLAIN_TYPES and bias.ndim == 1) else None


def plain_linears(modules: Sequence[Any]) -> Layers | None:
    weights, biases = [], []
    for module in modules:
        if (layer := plain_linear(module)) is None:
            return None
        weights.append(layer[0])
        biases.append(layer[1])
    return weights, biases
