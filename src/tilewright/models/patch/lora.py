"""Tells when calling one of PEFT's LoRA layers would do nothing but apply its base layer and its adapters."""

from __future__ import annotations

from functools import lru_cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tilewright.models.patch.dropout import rate_of
from tilewright.models.patch.packed_layers import packed_layer
from tilewright.models.patch.plain_layers import Layer, plain_linear
from tilewright.models.patch.probing.dependencies import home_of
from tilewright.models.patch.probing.probe import Mismatch, StandIn, agree
from tilewright.models.patch.probing.recognizer import in_isolation
from tilewright.models.patch.serving import PLAIN_TYPES, is_altered
from tilewright.operators.lora import AdaptedLayer, Adapter

HOME = "peft.tuners.lora.layer"
_BNB_HOME = "peft.tuners.lora.bnb"
_CONV1D_HOME = "transformers.pytorch_utils"


def is_lora_layer(module: Any) -> bool:
    """One around a linear layer. PEFT has a class for each kind of quantised base layer too."""
    cls: type = type(module)
    return _is_lora_class(cls) and "lora_A" in module._modules


@lru_cache(maxsize=256)
def _is_lora_class(cls: type) -> bool:
    return cls.__module__.startswith("peft.tuners.lora.") and "Linear" in cls.__name__ and issubclass(cls, nn.Module)


def obstacle(module: Any) -> str | None:
    """Why a LoRA layer would run PEFT's code, as it is now."""
    return found if isinstance(found := layer_of(module), str) else None


def leaves_input_uncast(module: Any) -> bool:
    """Under CUDA's autocast, PEFT's layer for bitsandbytes does not cast its input to the adapters' dtype."""
    return type(module).__module__ == _BNB_HOME and torch.is_autocast_enabled()


def layer_of(module: Any) -> AdaptedLayer | str:
    cls: Any = type(module)
    children = module._modules
    if reason := _obstacle_in_class(cls, cls.forward, cls._cast_input_dtype, cls._check_forward_args):
        return reason
    inner = children["base_layer"]
    if (base := plain_linear(inner) or _plain_conv1d(inner) or packed_layer(inner)) is None:
        return "its base layer has a hook, or is not an nn.Linear or a Conv1D"
    if isinstance(base, str):
        return f"its base layer is left, since {base}"
    weight, bias = base
    is_disabled, is_merged = module.disable_adapters, module.merged
    if is_disabled or is_merged:
        return "it has to unmerge its adapters" if is_disabled and is_merged else AdaptedLayer(weight, bias, ())
    adapters, all_a = [], children["lora_A"].__dict__["_modules"]
    for name in module.active_adapters:
        if name not in all_a:
            continue
        if name in module.lora_variant:
            return f"its adapter is a {type(module.lora_variant[name]).__name__}"
        a, b = plain_linear(all_a[name]), plain_linear(children["lora_B"].__dict__["_modules"][name])
        if a is None or b is None or a[1] is not None or b[1] is not None:
            return "its adapter has a hook or a bias"
        rate, scale = rate_of(children["lora_dropout"]._modules[name]), module.scaling[name]
        if rate is None or rate == 1 or type(scale) not in (int, float):
            return "its adapter's dropout or scale is not a plain one"
        adapters.append(Adapter(a[0], b[0], float(scale), rate))
    is_cast = getattr(module, "cast_input_dtype_enabled", True)
    return AdaptedLayer(weight, bias, adapters) if is_cast else "the cast of its input is turned off"


def _plain_conv1d(module: Any) -> Layer | None:
    """GPT-2's linear layer, whose weight is transposed."""
    cls = type(module)
    if cls.__name__ != "Conv1D" or home_of(cls.forward) != _CONV1D_HOME or is_altered(module):
        return None
    is_plain = type(module.weight) in PLAIN_TYPES and type(module.bias) in PLAIN_TYPES
    return (module.weight.mT, module.bias) if is_plain else None


@lru_cache(maxsize=64)
def _obstacle_in_class(cls: Any, *methods: Any) -> str | None:
    if cls.__module__ != HOME and (cls.__module__, cls.__name__) != (_BNB_HOME, "Linear4bit"):
        return f"it is PEFT's {cls.__name__}"
    if not all([home_of(method).startswith("peft.") for method in methods]):
        return "a method of its class was replaced"
    try:
        in_isolation(_probe, cls)
    except Exception as error:  # a later release of PEFT may do anything with the stand-in
        return f"PEFT's forward is not plain LoRA ({error})"
    return None


def _probe(cls: Any) -> None:
    """A dropout is a factor for each element here, so that no random number is drawn."""
    generator = torch.Generator().manual_seed(0)

    def random(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float32)

    def linear(weight: Tensor) -> Any:
        layer = partial(F.linear, weight=weight)
        vars(layer)["weight"] = weight
        return layer

    x, weight, scaling = random(3, 8).bfloat16(), random(5, 8).bfloat16(), {"first": 2.0, "second": -0.5, "idle": 1.0}
    a, b, masks = [{name: random(*shape) for name in scaling} for shape in ((2, 8), (5, 2), (3, 8))]
    layer = StandIn(
        base_layer=linear(weight),
        lora_A={name: linear(x) for name, x in a.items()},
        lora_B={name: linear(x) for name, x in b.items()},
        lora_dropout={name: mask.mul for name, mask in masks.items()},
        scaling=scaling,
        lora_variant={},
        active_adapters=["first", "absent", "second"],
        cast_input_dtype_enabled=True,
    )
    for helper in ("_cast_input_dtype", "_check_forward_args"):
        setattr(layer, helper, partial(getattr(cls, helper), layer))
    base = F.linear(x, weight)
    updates = [(x * masks[name]) @ a[name].T @ b[name].T * scaling[name] for name in ("first", "second")]
    for disabled, merged, expected in [(False, False, base + sum(updates)), (True, False, base), (False, True, base)]:
        vars(layer).update(disable_adapters=disabled, merged=merged)
        if not agree(cls.forward(layer, x), expected.bfloat16()):
            raise Mismatch("its results differ")
