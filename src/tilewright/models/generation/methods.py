"""The methods that `patch` overrides on a model that generates. Their code is imported on first use."""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import cache
from typing import Any

from torch import nn
from torch.compiler import is_dynamo_compiling

from tilewright.models.generation import continuous_batching
from tilewright.setting_up import setting_up


def generate(self: Any, /, *args: Any, **kwargs: Any) -> Any:
    """transformers' `generate`, which replays its decode steps as a graph where it can."""
    if is_dynamo_compiling():
        return type(self).generate(self, *args, **kwargs)
    return _entry()(self, *args, **kwargs)


@cache
def _entry() -> Callable[..., Any]:
    with setting_up():
        from tilewright.models.generation import entry
    return entry.generate


def generates(module: nn.Module) -> bool:
    utils = sys.modules.get("transformers.generation.utils")
    return utils is not None and isinstance(module, utils.GenerationMixin)


def free_graphs(model: nn.Module) -> None:
    if graphs := sys.modules.get("tilewright.models.generation.graphs"):
        graphs.free(model)
    continuous_batching.release_manager(model)


METHODS = (generate, continuous_batching.init_continuous_batching)
