"""Saves an autograd function's tensors, and keeps its parameters away from saved-tensor hooks.

Checkpointing spends longer on each saved tensor than a launch takes, and a parameter gains nothing from it.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from tilewright.compat import backward_keeps_graph, write_count


def save(ctx: Any, tensors: Sequence[Tensor | None]) -> None:
    ctx.parameters = [(place, x, write_count(x)) for place, x in enumerate(tensors) if type(x) is nn.Parameter]
    ctx.save_for_backward(*[None if type(x) is nn.Parameter else x for x in tensors])


def saved(ctx: Any) -> list[Any]:
    tensors = list(ctx.saved_tensors)
    for place, parameter, writes in ctx.parameters:
        if write_count(parameter) != writes:
            raise RuntimeError(
                f"a parameter of {list(parameter.shape)} that is needed for gradient computation has been modified by "
                "an inplace operation"
            )
        tensors[place] = parameter
    if not backward_keeps_graph():  # or a loss that is still held would keep a deleted model's weights
        ctx.parameters = ()
    return tensors
