"""Skips a dropout that is off. Encoders have several in each layer, and each call takes as long as a launch."""

from __future__ import annotations

from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from tilewright.compat import is_intercepted, is_torch_function_mode_enabled
from tilewright.models.patch.probing.dependencies import home_of

_STOCK_FORWARD = nn.Dropout.forward if home_of(nn.Dropout.forward) == nn.Dropout.__module__ else None
_STOCK_FUNCTION = F.dropout if home_of(F.dropout) == F.__name__ else None


def dropout(module: Any, x: Any) -> Any:
    """`module(x)`."""
    if is_dynamo_compiling() or type(module) is not nn.Dropout or module.training or type(x) is not Tensor:
        return module(x)
    is_stock = nn.Dropout.forward is _STOCK_FORWARD and F.dropout is _STOCK_FUNCTION and 0 <= module.p <= 1
    is_watched = is_intercepted(module) or "forward" in module.__dict__ or is_torch_function_mode_enabled()
    return x if is_stock and not is_watched else module(x)
