"""A linear layer's weight, plain or packed. The layers of one call are all plain or all packed."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tilewright.compat import backward_keeps_graph
from tilewright.operators.packed_linear import unpack
from tilewright.operators.packed_weight import PackedWeight

Weight = Tensor | PackedWeight


def dense(weight: Any, dtype: torch.dtype) -> Tensor:
    """For one product. A packed weight is unpacked again for the next, so that only one is ever held."""
    return unpack(weight, dtype) if type(weight) is PackedWeight else weight


def set_packed_aside(ctx: Any, weights: Sequence[Any]) -> Sequence[Tensor | None]:
    """Returns the tensors to save for the backward. Packed weights are frozen, so the node holds them itself."""
    ctx.packed = weights if type(weights[0]) is PackedWeight else None
    return [None] * len(weights) if ctx.packed else weights


def saved_weights(ctx: Any, saved: Sequence[Any]) -> Sequence[Any]:
    if not (packed := ctx.packed):
        return saved
    if not backward_keeps_graph():  # a loss that is still held would keep a deleted model's weights
        ctx.packed = None
    return packed
