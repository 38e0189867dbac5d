"""`tilewright.matmul` with groups."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from tilewright.compat import is_any_autocast_enabled
from tilewright.kernels.gemm.config import GemmConfig, fields_of
from tilewright.operators.activations import UserFormula, activation_name
from tilewright.operators.checks import autocast
from tilewright.operators.exporting import serve_version_1
from tilewright.operators.moe.expert_weights import values_and_scales
from tilewright.operators.moe.grouped_operators import GroupedMatmul
from tilewright.operators.moe.packed import Weights
from tilewright.operators.moe.sort import Routing
from tilewright.operators.pins import pins_as_text

# `matmul` takes these among its pins, because each keyword in its signature costs every dense call a lookup.
KEYWORDS = ("gather", "scatter", "row_scale", "expected_tokens")


def grouped_matmul(
    x: Tensor,
    w: Weights,
    bias: Tensor | None,
    groups: Routing | Tensor,
    activation: str | UserFormula | None = None,
    interleaved: bool = False,
    out_dtype: torch.dtype | None = None,
    config: GemmConfig | None = None,
    *,
    gather: bool = False,
    scatter: bool = False,
    row_scale: Tensor | None = None,
    expected_tokens: int | None = None,
    **pins: Any,
) -> Tensor:
    if not isinstance(groups, (Routing, Tensor)):
        raise TypeError(
            f"groups must come from tilewright.moe.sort or be a tensor of ends, not {type(groups).__name__}"
        )
    tables = groups._tensors if isinstance(groups, Routing) else (groups, None, None, None)
    w, scales = values_and_scales("w", w)
    if is_any_autocast_enabled():
        x, w, bias = autocast(x), autocast(w), autocast(bias)
    if config is not None:
        pins = fields_of(config, pins)
    name = None if activation is None else activation_name(activation)
    settings = gather, scatter, name, interleaved, out_dtype, expected_tokens or 0, pins_as_text(pins) if pins else None
    return GroupedMatmul.call(x, w, bias, row_scale, scales, *tables, *settings, False)[0]


serve_version_1("grouped_matmul", lambda *args: GroupedMatmul.call(*args, False))
