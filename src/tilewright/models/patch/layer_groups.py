"""Runs linear layers that share an input as one call, where some have LoRA adapters or all are packed."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilewright.models.patch import bnb_layers, lora
from tilewright.models.patch.installation import bare_forward
from tilewright.models.patch.packed_layers import ALTERED, packed_layer
from tilewright.models.patch.plain_layers import plain_linear
from tilewright.models.patch.serving import UNMEASURED, is_altered, unserved, uses_our_products
from tilewright.operators.checks import as_dtype, autocast_dtype
from tilewright.operators.joint_linears import packed_linears
from tilewright.operators.lora import AdaptedLayer, joint_lora_linears
from tilewright.operators.packed_linear import packed_project
from tilewright.operators.packed_weight import PackedWeight
from tilewright.operators.tracing import is_traced
from tilewright.runtime.module_calls import note_fused, note_stock


class Casts(NamedTuple):
    """The dtypes of packed layers. Those of bitsandbytes compute in one of their own, and return their input's."""

    compute: torch.dtype
    result: torch.dtype
    dropout: torch.dtype | None  # that of the tensor which the adapters' dropout gets, if it is not their own


class Group(NamedTuple):
    layers: list[AdaptedLayer]
    casts: Casts | None  # None if the weights are plain

    def has_adapters(self) -> bool:
        return any([layer.adapters for layer in self.layers])

    def bases(self) -> tuple[list[Any], list[Tensor | None]]:
        """The weights, and the biases."""
        return [layer.weight for layer in self.layers], [layer.bias for layer in self.layers]

    def products(self, x: Tensor) -> Sequence[Tensor]:
        """Each layer's result, before any cast back from the compute dtype. It must be packed or have adapters."""
        if self.casts is None:
            return joint_lora_linears(x, self.layers)
        x = as_dtype(x, self.casts.compute)
        if self.has_adapters():
            return joint_lora_linears(x, self.layers, self.casts.dropout)
        return packed_linears(x, *self.bases())

    def fused(self, x: Tensor, addends: list[Tensor | None], gate: str | None = None) -> Tensor:
        """The one result of packed layers that have no adapters, with an epilogue and no gradient."""
        return packed_project(x, self.bases()[0], addends, gate)[0]

    def cast_back(self, products: Sequence[Tensor]) -> Sequence[Tensor]:
        return products if self.casts is None else [as_dtype(y, self.casts.result) for y in products]


def group_of(x: Any, modules: Sequence[Any], is_called: bool = False, is_narrowed: bool = False) -> Group | None:
    """For modules that are each a LoRA layer, a packed one or a plain one. If they must be called, the report says why.

    is_called: the one module's own forward is asking, so its hooks have run.
    is_narrowed: the model's own x would be float32. The layers must then be ones that round it to this x's dtype.
    """
    layers, forwards, packed = [], [], 0
    for module in modules:
        if not is_called and (forward := bare_forward(module)):
            forwards.append(forward)
        elif not is_called and lora.is_lora_layer(module) and is_altered(module):
            return _declined(modules, ALTERED)
        if type(layer := _layer_of(module, is_called)) is not AdaptedLayer:
            return layer and _declined(modules, layer)
        layers.append(layer)
        packed += type(layer.weight) is PackedWeight
    if reason := _obstacle_in_call(x, layers):
        return _declined(modules, reason)
    casts = _casts_of(x, modules, is_narrowed) if packed == len(layers) else None
    if isinstance(casts, str):
        return _declined(modules, casts)
    if (packed and not casts) or (is_narrowed and not (casts and casts.compute is x.dtype)):
        return None  # each layer is then served alone
    note_fused()
    for forward in forwards:
        forward.counts[None] += 1
    if casts:
        layers = [AdaptedLayer(weight, as_dtype(bias, casts.compute), rest) for weight, bias, rest in layers]
    return Group(layers, casts)


def _layer_of(module: Any, is_called: bool) -> Any:
    """An AdaptedLayer, or why the module must be called, or None if it is of no kind that we know."""
    if lora.is_lora_layer(module):
        return lora.layer_of(module)
    found = bnb_layers.nf4_layer(module) if is_called else plain_linear(module) or packed_layer(module)
    return AdaptedLayer(found[0], found[1], ()) if isinstance(found, tuple) else found


def _declined(modules: Sequence[Any], reason: Any) -> Any:
    note_stock(part_of(modules), reason)


def part_of(modules: Sequence[Any]) -> str:
    """Their name in the report."""
    return "LoRA" if any(map(lora.is_lora_layer, modules)) else "packed layer"


def _obstacle_in_call(x: Any, layers: Sequence[AdaptedLayer]) -> str | None:
    if reason := unserved(x):
        return reason
    if is_traced() or not uses_our_products(x.device):
        return "it was being traced" if is_traced() else UNMEASURED
    width, factors = x.shape[-1] if x.ndim else 0, list[Tensor]()
    for weight, bias, adapters in layers:
        if not (width == weight.shape[1] > 0 and (type(weight) is PackedWeight or _are_alike(x, weight, bias))):
            return "its input does not fit its weight"
        for adapter in adapters:
            factors += adapter[:2]
    if len({factor.dtype for factor in factors}) > 1:
        return "its adapters differ in dtype"
    return unserved(factors[0]) if factors else None


def _are_alike(x: Tensor, weight: Any, bias: Tensor | None) -> bool:
    is_alike = weight.dtype is x.dtype or autocast_dtype(weight) is autocast_dtype(x)
    return is_alike and (bias is None or bias.dtype is weight.dtype)


def _casts_of(x: Tensor, modules: Sequence[Any], is_narrowed: bool) -> Casts | str | None:
    """None if the layers differ in them."""
    given, found, dropout = torch.float32 if is_narrowed else x.dtype, set(), None
    for module in modules:
        base = module._modules.get("base_layer", module)
        if not bnb_layers.is_bnb_layer(base):
            found.add(None if is_narrowed else (autocast_dtype(x),) * 2)
        elif isinstance(dtype := bnb_layers.compute_dtype(base, x, given), str):
            return dtype
        else:
            found.add((dtype, given))
            dropout = given if lora.leaves_input_uncast(module) else dropout
    dtypes: Any = found.pop()
    return None if found or not dtypes else Casts(dtypes[0], dtypes[1], dropout)
