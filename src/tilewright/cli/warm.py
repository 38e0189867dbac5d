"""`tilewright warm`."""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from tilewright.core.dtype_names import dtype_named
from tilewright.core.policy import Mode
from tilewright.models.warm import warm_for
from tilewright.runtime.ambient import current_policy


def warm_source(
    source: str,
    inference: bool,
    training: bool,
    target: str | None,
    mode: Mode,
    batch_invariant: bool,
    dtype: str | None,
    patch: bool,
) -> None:
    if target is None and not torch.accelerator.is_available():
        raise ValueError("this machine has no GPU, so name the chip to compile for, as in --target h100")
    is_workload = Path(source).is_file() or source.endswith(".json")
    subject = source if is_workload else _model(source, dtype, patch)
    kernels = warm_for(current_policy(mode, batch_invariant), subject, inference, training, target_name=target)
    print(f"{kernels} more kernels are ready")


def _model(name: str, dtype: str | None, patch: bool) -> Any:
    """Only the configs are read, and no weights."""
    import transformers

    import tilewright

    config = transformers.AutoConfig.from_pretrained(name)
    cls = getattr(transformers, (config.architectures or [""])[0], None)
    if cls is None:
        raise ValueError(f"the config of {name} names no architecture that transformers has: {config.architectures}")
    if cls.main_input_name != "input_ids":
        raise ValueError(
            f"{cls.__name__} takes {cls.main_input_name}, and this command can make only token ids. "
            "Warm a workload from `tilewright run --record`, or pass `inputs` to tilewright.warm"
        )
    with torch.device("meta"):
        model = cls._from_config(config, dtype=dtype_named(dtype) if dtype else config.dtype)
    if model.can_generate():
        with suppress(OSError):  # a checkpoint need not have one
            model.generation_config = transformers.GenerationConfig.from_pretrained(name)
    if patch:
        tilewright.patch(model)
    return model
