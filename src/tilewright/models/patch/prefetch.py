"""Starts the native build, and the compile workers on what a newly patched model will need."""

from __future__ import annotations

import json
import weakref
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
import transformers
from torch import nn

from tilewright.core import Policy
from tilewright.models.checkpoints.packed_experts import PackedExperts
from tilewright.models.experts import weight_names
from tilewright.models.patch.fp8 import has_fp8
from tilewright.models.patch.packed_layers import packed_layer
from tilewright.models.prepared import prepared_marker
from tilewright.runtime import native, readiness, workers
from tilewright.runtime.device import device_for
from tilewright.runtime.switch import expected_policy

Layouts = tuple[tuple[tuple[int, ...], torch.dtype] | None, ...]  # the shape and dtype of a packed weight's tensors


class Blueprint(NamedTuple):
    """All that a worker needs to build a model like the user's, so that it runs none of the user's code."""

    module: str
    name: str  # of the class
    config: str  # as JSON
    generation_config: str | None
    dtype: torch.dtype
    fuse_loss: bool
    policy: Policy
    packed: tuple[tuple[str, tuple[Layouts, ...]], ...] = ()  # by module: a linear layer's weight, or experts' two
    fp8: bool = False


def prefetch(model: nn.Module, fuse_loss: bool) -> None:
    """Returns at once. For a model that is not on a GPU yet, the workers start when its first kernel is missed."""
    stock = next(filter(_is_stock_model, model.modules()), None)
    if stock is None or not torch.accelerator.device_count() or not workers.count():
        return
    if not native.is_built():
        native.build_in_background()
    readiness.expect_model(partial(_start, weakref.ref(stock), fuse_loss))


def _is_stock_model(module: nn.Module) -> bool:
    is_model = isinstance(module, transformers.PreTrainedModel) and module.main_input_name == "input_ids"
    return is_model and type(module).__module__.startswith("transformers.")


def _start(reference: weakref.ref[Any], fuse_loss: bool) -> bool:
    """Returns False if it is too early."""
    if (model := reference()) is None:
        return True
    if model.device.type in ("cpu", "meta"):
        return False
    device = device_for(model.device.type, model.device.index)
    done = prepared_marker(model, expected_policy(), device.target)
    if device.builds_ahead and not done.exists():
        recipient = workers.Recipient(device.target, device.winners)
        arguments = blueprint_of(model, fuse_loss), model.training, recipient, done
        vocabulary = getattr(model.config.get_text_config(decoder=True), "vocab_size", None)
        if vocabulary and model.can_generate() and not model.training:
            logits = vocabulary, model.dtype, expected_policy(), recipient
            workers.submit(workers.Task(workers.NEEDED, "tilewright.models.prefetch_tasks:start_sampler", logits))
        readiness.submit_for_model(workers.Task(workers.NEEDED, "tilewright.models.prefetch_tasks:start", arguments))
    return True


def blueprint_of(model: Any, fuse_loss: bool) -> Blueprint:
    config = model.config.to_dict() | {"attn_implementation": model.config._attn_implementation}
    generation = json.dumps(model.generation_config.to_dict(), default=str) if model.can_generate() else None
    cls, policy = type(model), expected_policy()
    texts = cls.__module__, cls.__name__, json.dumps(config, default=str), generation
    return Blueprint(*texts, model.dtype, fuse_loss, policy, tuple(_packed_layouts(model)), has_fp8(model))


def _packed_layouts(model: nn.Module) -> Iterator[tuple[str, tuple[Layouts, ...]]]:
    """The worker's model has no adapters, so a base layer takes the name of the LoRA layer around it."""
    for name, module in model.named_modules():
        if isinstance(module, PackedExperts):
            weights = [module.held(each) for each in weight_names(module)]
        elif isinstance(layer := packed_layer(module), tuple):
            weights = [layer[0]]
        else:
            continue
        layouts = [tuple([None if x is None else (tuple(x.shape), x.dtype) for x in weight]) for weight in weights]
        yield name.replace(".base_layer", ""), tuple(layouts)
