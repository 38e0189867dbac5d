"""Tells when calling a quantised layer would do nothing but apply its packed weight and its bias."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from tilewright.models.checkpoints.layers import PackedLinear
from tilewright.models.patch.bnb_layers import is_bnb_layer, nf4_layer
from tilewright.models.patch.installation import bare_forward
from tilewright.models.patch.serving import PLAIN_TYPES, is_altered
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
