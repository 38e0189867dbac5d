"""Saves an autograd function's tensors, and keeps its parameters away from saved-tensor hooks.

Checkpointing spends longer on each saved tensor than a launch takes, and a parameter gains nothing from it.
"""

from __future__ import annotations

from typing import Any

from torch import nn

from tilewright.compat import backward_keeps_graph, saved_tensor_hooks, write_count


def save(ctx: Any, tensors: list[Any]) -> None:
    ctx.parameters = parameters = []
    if saved_tensor_hooks():
        for place, x in enumerate(tensors):
            if type(x) is nn.Parameter:
                parameters.append((place, x, write_count(x)))
                tensors[place] = None
    ctx.save_for_backward(*tensors)


def saved(ctx: Any) -> list[Any]:
    tensors = list(ctx.saved_tensors)
    for place, parameter, writes in ctx.parameters:
        if write_count(parameter) != writes:
            raise RuntimeError(
                f"a parameter of {list(parameter.shape)} that is needed for gradient computation has been modified by "
                "an inplace operation"
            )
        tensors[place] = parameter
    if ctx.parameters and not backward_keeps_graph():  # a loss that is still held would keep a deleted model
        ctx.parameters = ()
    return tensors
