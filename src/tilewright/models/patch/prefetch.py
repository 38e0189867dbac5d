"""Starts the native build, and the compile workers on what a newly patched model will need."""

from __future__ import annotations

import json
import weakref
from functools import partial
from typing import Any, NamedTuple

import torch
import transformers
from torch import nn

from tilewright.core import Policy
from tilewright.models.prepared import prepared_marker
from tilewright.runtime import native, readiness, workers
from tilewright.runtime.device import device_for
from tilewright.runtime.switch import expected_policy


class Blueprint(NamedTuple):
    """All that a worker needs to build a model like the user's, so that it runs none of the user's code."""

    module: str
    name: str  # of the class
    config: str  # as JSON
    generation_config: str | None
    dtype: torch.dtype
    fuse_loss: bool
    policy: Policy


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
    return Blueprint(
        cls.__module__, cls.__name__, json.dumps(config, default=str), generation, model.dtype, fuse_loss, policy
    )
