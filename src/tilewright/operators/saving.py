"""Saves an autograd function's tensors, with special care for its parameters."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from tilewright.compat import backward_keeps_graph, saved_tensor_hooks
from tilewright.operators.checkpointing import is_checkpointed
from tilewright.operators.tape import recording


def save(ctx: Any, tensors: Sequence[Any]) -> None:
    ctx.parameters, ctx.saved_count = None, len(tensors)
    if not (hooks := saved_tensor_hooks()):
        # PyTorch's products save a view of a weight, and so keep the values that they used if its `data` is replaced.
        ctx.parameters = [x.detach() if type(x) is nn.Parameter and x.ndim > 1 else None for x in tensors]
    elif hooks[0] is recording.trusted_pack:
        # A checkpoint's hooks take longer over a tensor than a launch does, and gain nothing for one that stays.
        ctx.parameters = [x if type(x) is nn.Parameter else None for x in tensors]
        tensors = [None if type(x) is nn.Parameter else x for x in tensors]
    elif is_checkpointed():
        # A checkpoint pairs its two runs' tensors by order, and checks only their shapes. If a hook sends one run to
        # the stock code, this marker makes it raise, where a square weight would pass for its transpose.
        tensors = [*tensors, torch.empty(0, len(tensors), device="cpu")]
    ctx.save_for_backward(*tensors)


def saved(ctx: Any) -> list[Any]:
    tensors, parameters = list(ctx.saved_tensors[: ctx.saved_count]), ctx.parameters
    for place, parameter in enumerate(parameters or ()):
        if parameter is not None and (tensors[place] is None or tensors[place].data_ptr() != parameter.data_ptr()):
            tensors[place] = parameter
    if not backward_keeps_graph():  # a loss that is still held would keep a deleted model's weights
        ctx.parameters = None
    return tensors
