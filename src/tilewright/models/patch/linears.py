"""What the fused forwards share: when they may run, and how they run a module's linear layers.

Hooks and adapters can be added at any time, so these checks run on every call and must be cheap.
"""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from tilewright.compat import (
    has_hooks,
    is_any_autocast_enabled,
    is_forward_ad_active,
    is_functorch_active,
    is_jit_tracing,
)
from tilewright.operators.joint_linears import joint_linears
from tilewright.operators.projections import FEW_ROWS, project
from tilewright.runtime.device import device_for
from tilewright.runtime.switch import current_settings

_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
_PLAIN_TYPES = (Tensor, nn.Parameter)


def served(x: Any) -> bool:
    """Whether our operators take `x`: not a subclass such as DTensor, nor under a transform that has no rule here."""
    if type(x) not in _PLAIN_TYPES or x.dtype not in _DTYPES:
        return False
    return torch.compiler.is_compiling() or not (
        x.is_nested or is_functorch_active() or is_forward_ad_active() or is_jit_tracing()
    )


def plain_linear(module: Any) -> tuple[Tensor, Tensor | None] | None:
    """Returns the weight and bias, if calling the module would do nothing but apply them."""
    if type(module) is not nn.Linear or "forward" in module.__dict__ or has_hooks(module):
        return None
    parameters: dict[str, Any] = module._parameters
    weight, bias = parameters.get("weight", False), parameters.get("bias", False)
    return (weight, bias) if type(weight) in _PLAIN_TYPES and (bias is None or type(bias) in _PLAIN_TYPES) else None


def batch_invariant() -> bool:
    settings = None if torch.compiler.is_compiling() else current_settings()
    return settings is not None and settings.batch_invariant


@torch.compiler.assume_constant_result
def uses_our_products(device: torch.device) -> bool:
    """Whether to run our GEMMs, attention and experts. On a T4, for one, they spill and use no tensor cores."""
    settings = current_settings()
    if device.type != "meta":
        target = device_for(device.type, -1 if device.index is None else device.index).target
    elif settings and settings.assumed_target:
        target = settings.assumed_target
    else:  # `tilewright.compile` follows a model on meta tensors
        return True
    if target.gemm.measured or target.name == "interpreter":
        return True
    if settings is not None and (settings.mode == "all" or settings.batch_invariant):
        return True
    _warn_of_unmeasured(target.name)
    return False


@cache
def _warn_of_unmeasured(target: str) -> None:
    message = f"Tilewright's products, attention and experts have not been timed on {target}, so `patch` runs PyTorch's"
    warnings.warn(f"{message}. tilewright.enable(mode='all') runs ours.", RuntimeWarning, stacklevel=1)


def is_decoding(x: Tensor) -> bool:
    """Whether to use `project`, the fused GEMM for decoding. It rounds less often, so it is not batch invariant."""
    if torch.is_grad_enabled() or torch.compiler.is_compiling() or is_any_autocast_enabled():
        return False
    settings = current_settings()
    return (
        settings is not None
        and not settings.batch_invariant
        and "mm" in settings.names
        and x.is_cpu == (settings.device_type == "cpu")
        and (x.dtype is not torch.float32 or settings.mode == "all")
        and 0 < x.numel() <= FEW_ROWS * x.size(-1)
        and uses_our_products(x.device)
    )


def projected(x: Tensor, modules: Sequence[Any], gate: str | None = None, head_size: int = 0) -> list[Tensor] | None:
    """Applies the layers in one fused GEMM, or returns None unless they are all plain `nn.Linear` layers."""
    weights, biases = [], []
    for module in modules:
        if (found := plain_linear(module)) is None:
            return None
        weights.append(found[0])
        biases.append(found[1])
    return project(x, weights, biases, gate, head_size)


def each_linear(x: Tensor, modules: Sequence[Any]) -> Sequence[Tensor]:
    """Returns `module(x)` for each module. In training they share one backward, which sums the gradients of `x`."""
    if x.requires_grad and x.ndim > 1 and not torch.compiler.is_compiling():
        layers = [layer for module in modules if (layer := plain_linear(module))]
        if len(layers) == len(modules):
            return joint_linears(x, layers)
    return [module(x) for module in modules]


def linear(module: Any, x: Tensor, decoding: bool, residual: Tensor | None = None) -> Tensor:
    """Returns `residual + module(x)`."""
    found = plain_linear(module) if decoding else None
    if found is None:
        return added(residual, module(x))
    weight, bias = found
    if bias is None and residual is not None and residual.dtype is x.dtype:
        return project(x, [weight], [residual], None, 0)[0]
    return added(residual, project(x, [weight], [bias], None, 0)[0])


def added(residual: Tensor | None, x: Tensor) -> Tensor:
    return x if residual is None else residual + x
