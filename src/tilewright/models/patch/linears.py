"""What the fused forwards share: when they may run, and how they run a module's linear layers.

Hooks and adapters can arrive at any time, so these are asked on every call, and host time counts.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad

from tilewright.models.experts import unhooked
from tilewright.operators.joint_linears import joint_linears
from tilewright.operators.projections import project
from tilewright.runtime.switch import current_settings

_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
_PLAIN_TYPES = (Tensor, nn.Parameter)
_FEW_ROWS = 32  # up to here a product only streams its weights, as fast by our kernel as by the vendor's


def served(x: Any) -> bool:
    """Not a subclass such as DTensor, nor under a transform or a tracer that our operators have no rule for."""
    if type(x) not in _PLAIN_TYPES or x.dtype not in _DTYPES:
        return False
    return torch.compiler.is_compiling() or not (
        x.is_nested
        or torch._C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or torch._C._is_tracing()
    )


def plain_linear(module: Any) -> tuple[Tensor, Tensor | None] | None:
    """Its weight and bias, if calling the module would do nothing but apply them."""
    if type(module) is not nn.Linear or "forward" in module.__dict__ or not unhooked(module):
        return None
    parameters: dict[str, Any] = module._parameters
    weight, bias = parameters.get("weight", False), parameters.get("bias", False)
    return (weight, bias) if type(weight) in _PLAIN_TYPES and (bias is None or type(bias) in _PLAIN_TYPES) else None


def batch_invariant() -> bool:
    settings = None if torch.compiler.is_compiling() else current_settings()
    return settings is not None and settings.batch_invariant


def is_decoding(x: Tensor) -> bool:
    """Whether products of `x` go by `project`. It rounds less often, so batch invariance rules it out."""
    if torch.is_grad_enabled() or torch.compiler.is_compiling() or torch._C._is_any_autocast_enabled():
        return False
    settings = current_settings()
    return (
        settings is not None
        and not settings.batch_invariant
        and "mm" in settings.names
        and x.is_cpu == (settings.device_type == "cpu")
        and (x.dtype is not torch.float32 or settings.mode == "all")
        and 0 < x.numel() <= _FEW_ROWS * x.size(-1)
    )


def projected(x: Tensor, modules: Sequence[Any], gate: str | None = None, head_size: int = 0) -> list[Tensor] | None:
    """`project` for these layers, if they are all plain."""
    weights, biases = [], []
    for module in modules:
        if (found := plain_linear(module)) is None:
            return None
        weights.append(found[0])
        biases.append(found[1])
    return project(x, weights, biases, gate, head_size)


def each_linear(x: Tensor, modules: Sequence[Any]) -> Sequence[Tensor]:
    """`module(x)` for each."""
    if x.requires_grad and x.ndim > 1 and not torch.compiler.is_compiling():
        layers = [layer for module in modules if (layer := plain_linear(module))]
        if len(layers) == len(modules):
            return joint_linears(x, layers)
    return [module(x) for module in modules]


def linear(module: Any, x: Tensor, decoding: bool, residual: Tensor | None = None) -> Tensor:
    """`residual + module(x)`."""
    found = plain_linear(module) if decoding else None
    if found is None:
        return added(residual, module(x))
    weight, bias = found
    if bias is None and residual is not None and residual.dtype is x.dtype:
        return project(x, [weight], [residual], None, 0)[0]
    return added(residual, project(x, [weight], [bias], None, 0)[0])


def added(residual: Tensor | None, x: Tensor) -> Tensor:
    return x if residual is None else residual + x
