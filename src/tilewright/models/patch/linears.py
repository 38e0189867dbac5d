"""Runs a module's linear layers: several as one call, and with the sum that follows them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from tilewright.compat import builtin_linear, is_any_autocast_enabled
from tilewright.core.dtypes import HALVES
from tilewright.models.patch import fp8
from tilewright.models.patch.layer_groups import Group, group_of, part_of
from tilewright.models.patch.plain_layers import Layers, plain_linear, plain_linears
from tilewright.models.patch.serving import unserved, uses_our_products
from tilewright.operators.joint_linears import joint_linears, taped_linear
from tilewright.operators.projections import FEW_ROWS, project
from tilewright.runtime.decisions import remembered
from tilewright.runtime.module_calls import note_stock
from tilewright.runtime.switch import current_settings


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
    return [taped_linear(x, weight, bias) for weight, bias in zip(*layers)]


def joined(x: Any, *modules: Any) -> list[Tensor] | None:
    """Each module's result for `x`, last first so that the caller can pop them, or None if they must be called."""
    if is_dynamo_compiling():
        return None
    if layers := plain_linears(modules):
        results = _plain(x, layers)
    else:
        results = group_results(group, x) if (group := group_of(x, modules)) else fp8.joined(x, modules)
    return None if results is None else list(reversed(results))


def _plain(x: Any, layers: Layers) -> Sequence[Tensor] | None:
    return project(x, *layers, None, 0) if is_decoding(x) else None if unserved(x) else each_linear(x, layers)


def group_results(group: Group, x: Tensor) -> Any:
    return group.cast_back(group.products(x)) if group.casts or group.has_adapters() else _plain(x, group.bases())


def takes_epilogue(group: Group, x: Tensor) -> bool:
    """Whether they are packed layers of a decode step, whose products may take a gate or a residual."""
    casts = group.casts
    return bool(casts and casts.compute is casts.result is x.dtype and is_decoding(x) and not group.has_adapters())


def group_forward(self: Any, /, *args: Any, **kwargs: Any) -> Any:
    """The fused forward of a LoRA layer or of a bitsandbytes one, for a parent that does not do its work."""
    if len(args) != 1 or kwargs:
        note_stock(part_of((self,)), "it was given more than its input")
    elif not is_dynamo_compiling() and (group := group_of(args[0], (self,), is_called=True)):
        return group_results(group, args[0])[0]
    return type(self).forward(self, *args, **kwargs)


def linear(module: Any, x: Any, residual: Any = None, decodes: bool = False) -> Any:
    """`residual + module(x)`. With no module it is `residual + x`. `decodes` saves asking `is_decoding` again."""
    if module is None:
        y = x
    elif is_dynamo_compiling() or type(x) is not Tensor:
        y = module(x)
    elif (layer := plain_linear(module)) is None:
        if group := group_of(x, (module,)):
            return _group_linear(group, x, residual)
        y = module(x)
    elif not (decodes or is_decoding(x)):
        y = taped_linear(x, *layer)
    elif residual is not None and layer[1] is None and _is_addend(None, residual, x, layer[0]):
        return project(x, [layer[0]], [residual], None, 0)[0]
    else:
        y = project(x, [layer[0]], [layer[1]], None, 0)[0]
    return y if residual is None else residual + y


def _group_linear(group: Group, x: Tensor, residual: Any) -> Any:
    (weight,), (bias,) = group.bases()
    if (
        residual is not None
        and bias is None
        and takes_epilogue(group, x)
        and _is_addend(None, residual, x, weight.values)
    ):
        return group.fused(x, [residual])
    return added(residual, group_results(group, x)[0])


def functional_linear(function: Any, x: Any, weight: Any, bias: Any = None) -> Any:
    """`F.linear`, where a module calls it itself."""
    return (taped_linear if function is builtin_linear else function)(x, weight, bias)


def added(residual: Any, x: Any) -> Any:
    return x if residual is None else residual + x


@remembered
def _is_addend(_: None, residual: Any, x: Tensor, weight: Tensor) -> bool:
    if type(residual) is not Tensor or residual.dtype is not x.dtype:
        return False
    return residual.shape == (*x.shape[:-1], weight.size(0))
