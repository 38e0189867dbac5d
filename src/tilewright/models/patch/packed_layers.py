"""Tells when calling a quantised layer would do nothing but apply its packed weight and its bias."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tilewright.models.checkpoints.layers import PackedLinear
from tilewright.models.patch.bnb_layers import is_bnb_layer, nf4_layer
from tilewright.models.patch.installation import bare_forward
from tilewright.models.patch.serving import PLAIN_TYPES, is_altered
from tilewright.operators.checks import as_dtype
from tilewright.operators.packed_weight import PackedWeight

ALTERED = "it has a hook, or its forward was replaced"
_OWN_FORWARD = PackedLinear.forward


def packed_layer(module: Any) -> tuple[PackedWeight, Tensor | None] | str | None:
    """Returns the weight and bias, or why the layer must be called. None is for any other kind of module."""
    if type(module) is PackedLinear:
        if is_altered(module) or PackedLinear.forward is not _OWN_FORWARD:
            return ALTERED
        weight, bias = module.packed, module._parameters["bias"]
        is_plain = type(weight.values) in PLAIN_TYPES and (bias is None or type(bias) in PLAIN_TYPES)
        return (weight, bias) if is_plain else "its tensors are not plain ones"
    if not is_bnb_layer(module):
        return None
    return ALTERED if is_altered(module) and not bare_forward(module) else nf4_layer(module)


class Unpacked(nn.Module):
    """A packed layer in plain PyTorch, for `tilewright.verify`. It computes in its input's dtype."""

    def __init__(self, packed: PackedWeight, bias: Tensor | None, dtype: torch.dtype) -> None:
        super().__init__()
        self.packed, self.bias, self.dtype = packed, None if bias is None else bias.detach(), dtype

    @property
    def weight(self) -> Tensor:
        return self.packed.dequantize(self.dtype)

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.packed.dequantize(x.dtype), as_dtype(self.bias, x.dtype))

    def __deepcopy__(self, memo: dict[int, Any]) -> Unpacked:
        return self


def unpacked_twin(module: Any, dtype: torch.dtype | None) -> Unpacked | None:
    """A layer of bitsandbytes is its own reference, except in a wider `dtype`, to which it would not keep."""
    if type(module) is PackedLinear:
        return Unpacked(module.packed, module.bias, module.dtype)
    if dtype and is_bnb_layer(module) and isinstance(layer := nf4_layer(module), tuple):
        return Unpacked(layer[0], layer[1], dtype)
    return None
