"""Chooses the linear layers that `patch(fp8=True)` trains in FP8, and says why each of the others is left."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from torch import nn

from tilewright.models.checkpoints.layers import PackedLinear
from tilewright.models.patch import fp8, installation, loss
from tilewright.models.patch.bnb_layers import is_bnb_layer
from tilewright.models.patch.lora import is_lora_layer
from tilewright.models.patch.plain_layers import is_linear
from tilewright.models.patch.probing.dependencies import home_of
from tilewright.models.patch.recognition import Fusion
from tilewright.runtime.module_calls import counts_for


def install(modules: Mapping[str, nn.Module]) -> dict[str, Fusion | str]:
    """Returns what became of each linear layer, by its name."""
    outcomes: dict[str, Fusion | str] = {}
    for name, obstacle in dict(_linear_layers(modules)).items():
        outcomes[name] = obstacle or Fusion("FP8 products, in training", fp8.forward)
        if not obstacle:
            installation.install(modules[name], fp8.forward, counts_for(name, type(modules[name]).__name__))
    return outcomes


def _linear_layers(modules: Mapping[str, nn.Module]) -> Iterator[tuple[str, str | None]]:
    heads = {module.get_submodule(name) for module in modules.values() if (name := loss.head_of(module))}
    heads |= {x.get_output_embeddings() for x in modules.values() if hasattr(type(x), "get_output_embeddings")}  # type: ignore[operator]
    wrappers = [module for module in modules.values() if is_lora_layer(module)]
    adapted = {inner for wrapper in wrappers for inner in wrapper.modules()}
    bases = {wrapper._modules["base_layer"] for wrapper in wrappers}
    in_heads = {inner for head in heads if isinstance(head, nn.Module) for inner in head.modules()}
    for name, module in modules.items():
        if installation.is_patched(module):
            continue
        if module in bases:
            yield name, "a layer with LoRA adapters does not train in FP8"
        elif is_linear(module) and module not in adapted:
            yield name, "the head does not train in FP8" if module in in_heads else _obstacle(module)


def _obstacle(module: nn.Module) -> str | None:
    if isinstance(module, PackedLinear) or is_bnb_layer(module):
        return "a layer with packed weights does not train in FP8"
    if type(module) is not nn.Linear or home_of(nn.Linear.forward) != nn.Linear.__module__:
        return "only a plain nn.Linear trains in FP8"
    return installation.obstacle(module) or (None if fp8.is_large(module.weight) else fp8.TOO_SMALL)
