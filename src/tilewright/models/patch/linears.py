"""Runs a module's linear layers: several as one call, and with the sum that follows them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from tilewright.compat import builtin_linear, is_any_autocast_enabled, is_intercepted
from tilewright.core.dtypes import HALVES
from tilewright.models.patch.probing.dependencies import home_of
from tilewright.models.patch.serving import PLAIN_TYPES, unserved, uses_our_products
from tilewright.operators.joint_linears import joint_linears
from tilewright.operators.projections import FEW_ROWS, project
from tilewright.runtime.decisions import remembered
from tilewright.runtime.switch import current_settings

Layer = tuple[Tensor, Tensor | None]  # a weight and a bias
Layers = tuple[list[Tensor], list[Tensor | None]]  # their weights, and their biases

_STOCK_FORWARD = nn.Linear.forward if home_of(nn.Linear.forward) == nn.Linear.__module__ else None


def is_linear(module: Any) -> bool:
    """Whether it is used as one. It may be an adapter, a quantised layer or GPT-2's Conv1D."""
    return isinstance(module, nn.Module) and (hasattr(module, "in_features") or hasattr(module, "nf"))


def plain_linear(module: Any) -> Layer | None:
    """Returns the weight and bias, if calling the module would do nothing but apply them."""
    if type(module) is not nn.Linear or "forward" in (state := module.__dict__) or is_intercepted(module):
        return None
    if nn.Linear.forward is not _STOCK_FORWARD or F.linear is not builtin_linear:
        return None
    parameters = state["_parameters"]
    weight, bias = parameters.get("weight", False), parameters.get("bias", False)
    if type(weight) not in PLAIN_TYPES or weight.layout is not torch.strided:
        return None
    return (weight, bias) if bias is None or (type(bias) in PLAIN_TYPES and bias.ndim == 1) else None


def plain_linears(modules: Sequence[Any]) -> Layers | None:
    weights, biases = [], []
    for module in modules:
        if (layer := plain_linear(module)) is None:
            return None
        weights.append(layer[0])
        biases.append(layer[1])
    return weights, biases


def fusable_rows(x: Any) -> int:
    """How many rows `x` has, or 0 if its products may not take an epilogue."""
    return 0 if is_dynamo_compiling() else _rows_under(current_settings(), x)


@remembered
def _rows_under(settings: Any, x: Any) -> int:
    """An epilogue rounds less often, so it is not batch invariant."""
    if torch.is_grad_enabled() or is_any_autocast_enabled() or type(x) is not Tensor:
        return 0
    is_fusable = (
        settings is not None
        and not settings.batch_invariant
        and "mm" in settings.names
        and (x.dtype in HALVES or (x.dtype is torch.float32 and settings.mode == "all"))
        and x.is_cpu == (settings.device_type == "cpu")
        and not (x.is_nested or x.is_sparse)
        and x.ndim > 0
        and uses_our_products(x.device)
    )
    return x.numel() // (x.size(-1) or 1) if is_fusable else 0


def is_decoding(x: Any) -> bool:
    """Whether to use `project`, the fused GEMM for few rows."""
    return 0 < fusable_rows(x) <= FEW_ROWS


def each_linear(x: Tensor, layers: Layers) -> Sequence[Tensor]:
    """In training they share one backward, which sums the gradients of `x`."""
    if x.requires_grad and x.ndim > 1 and not torch.compiler.is_compiling():
        return joint_linears(x, list(zip(*layers)))
    return [F.linear(x, weight, bias) for weight, bias in zip(*layers)]


def joined(x: Any, *modules: Any) -> list[Tensor] | None:
    """Each module's result for `x`, last first so that the caller can pop them, or None if they must be called."""
    if is_dynamo_compiling() or not (layers := plain_linears(modules)):
        return None
    if is_decoding(x):
        return project(x, layers[0], layers[1], None, 0)[::-1]
    return None if unserved(x) else list(reversed(each_linear(x, layers)))


def linear(module: Any, x: Any, residual: Any = None, decodes: bool = False) -> Any:
    """`residual + module(x)`. With no module it is `residual + x`. `decodes` saves asking `is_decoding` again."""
    if module is None:
        y = x
    elif is_dynamo_compiling() or type(x) is not Tensor or (layer := plain_linear(module)) is None:
        y = module(x)
    elif not (decodes or is_decoding(x)):
        y = F.linear(x, *layer)
    elif residual is not None and layer[1] is None and _is_addend(None, residual, x, layer[0]):
        return project(x, [layer[0]], [residual], None, 0)[0]
    else:
        y = project(x, [layer[0]], [layer[1]], None, 0)[0]
    return y if residual is None else residual + y


def added(residual: Any, x: Any) -> Any:
    return x if residual is None else residual + x


@remembered
def _is_addend(_: None, residual: Any, x: Tensor, weight: Tensor) -> bool:
    if type(residual) is not Tensor or residual.dtype is not x.dtype:
        return False
    return residual.shape == (*x.shape[:-1], weight.size(0))
