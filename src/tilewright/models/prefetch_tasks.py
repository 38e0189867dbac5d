"""The compile workers' side of `patch`: dry runs of a model that is built from its blueprint."""

from __future__ import annotations

import json
from collections.abc import Iterator
from functools import lru_cache
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from transformers import GenerationConfig

from tilewright.aot import ahead, dry_run
from tilewright.core import Policy
from tilewright.models import rehearsal
from tilewright.models.checkpoints.layers import PackedLinear
from tilewright.models.checkpoints.packed_experts import PackedExperts
from tilewright.models.checkpoints.stacks import Stack
from tilewright.models.patch import patch
from tilewright.models.patch.prefetch import Blueprint, Layouts
from tilewright.operators.packed_weight import PackedWeight
from tilewright.operators.sample import sample
from tilewright.runtime.workers import LAST, LIKELY, NEEDED, UNLIKELY, Recipient, Task

# Nobody asked for these binaries, so they stop at common sizes. `warm` goes further.
_MAX_BATCH, _MAX_LENGTH = 64, 16384


def start(blueprint: Blueprint, training: bool, recipient: Recipient, done: Path) -> Iterator[Task]:
    """A model that is loaded in eval mode may yet be trained, so the other mode follows."""
    for mode, priority in [(training, LIKELY), (not training, UNLIKELY)]:
        for run in rehearsal.runs_of(_model(blueprint), mode, _MAX_BATCH, _MAX_LENGTH):
            yield Task(priority, f"{__name__}:rehearse", (blueprint, run, recipient, priority))
    yield Task(LAST, "tilewright.models.prepared:mark", (done,))  # later processes then start no workers


def start_sampler(vocabulary: int, dtype: torch.dtype, policy: Policy, recipient: Recipient) -> Iterator[Task]:
    """It takes longest to compile, and need not wait for the model's dry runs."""
    calls = dry_run.calls_of(lambda: sample(torch.empty(2, vocabulary, dtype=dtype)), recipient.target, policy)
    return (ahead.survey_task(call, [], recipient, NEEDED) for call in calls if call.op == "tilewright::sample")


def rehearse(blueprint: Blueprint, run: rehearsal.Run, recipient: Recipient, priority: int) -> Any:
    calls = rehearsal.trace(_model(blueprint), run, recipient.target, blueprint.policy)
    return rehearsal.surveys(calls, run, recipient, priority)


@lru_cache(maxsize=1)
def _model(blueprint: Blueprint) -> Any:
    cls = getattr(import_module(blueprint.module), blueprint.name)
    with torch.device("meta"):
        model = cls._from_config(cls.config_class.from_dict(json.loads(blueprint.config)), dtype=blueprint.dtype)
    _pack(model, blueprint)
    if blueprint.generation_config:
        model.generation_config = GenerationConfig.from_dict(json.loads(blueprint.generation_config))
    patch(model, fuse_loss=blueprint.fuse_loss, fp8=blueprint.fp8)
    return model


def _pack(model: Any, blueprint: Blueprint) -> None:
    """bitsandbytes' layers run the same kernels as ours, which stand in for them."""
    modules = dict(model.named_modules())
    for name, layouts in blueprint.packed:
        if (plain := modules.get(name)) is None:
            continue
        first, *down = map(_packed_weight, layouts)
        if down:
            model.set_submodule(name, PackedExperts(plain, Stack(first), Stack(down[0]), blueprint.dtype))
        else:
            model.set_submodule(name, PackedLinear(first, plain.bias, blueprint.dtype))


def _packed_weight(layouts: Layouts) -> PackedWeight:
    tensors: Any = [layout and torch.empty(layout[0], dtype=layout[1], device="meta") for layout in layouts]
    return PackedWeight(*tensors)
