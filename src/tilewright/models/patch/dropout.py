"""Reads a dropout's rate, and skips one that is off. Encoders have several in a layer, and each call costs a launch."""

from __future__ import annotations

from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from tilewright.compat import is_torch_function_mode_enabled
from tilewright.models.patch.probing.dependencies import home_of
from tilewright.models.patch.serving import is_altered

_STOCK_FORWARD = nn.Dropout.forward if home_of(nn.Dropout.forward) == nn.Dropout.__module__ else None
_STOCK_FUNCTION = F.dropout if home_of(F.dropout) == F.__name__ else None


def dropout(module: Any, x: Any) -> Any:
    """`module(x)`."""
    if is_dynamo_compiling() or type(module) is not nn.Dropout or module.training or type(x) is not Tensor:
        return module(x)
    return module(x) if rate_of(module) is None or is_torch_function_mode_enabled() else x


def rate_of(module: Any) -> float | None:
    """The rate at which calling it would drop elements, if that is all that it would do."""
    if not isinstance(module, nn.Module) or is_altered(module):
        return None
    if type(module) is nn.Identity:
        return 0.0
    is_stock = nn.Dropout.forward is _STOCK_FORWARD and F.dropout is _STOCK_FUNCTION
    if type(module) is not nn.Dropout or not is_stock or not 0 <= module.p <= 1:
        return None
    if not module.training:
        return 0.0
    return None if module.inplace else float(module.p)
