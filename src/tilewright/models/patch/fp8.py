"""`patch(fp8=True)`: which layers train in FP8, and their fused forwards. A call that cannot runs as without it."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from types import ModuleType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tilewright.compat import builtin_linear
from tilewright.models.patch.installation import bare_forward, patched_forward
from tilewright.models.patch.serving import is_altered, unserved
from tilewright.operators.activations import GATED
from tilewright.operators.checks import as_dtype, autocast_dtype
from tilewright.operators.joint_linears import taped_linear
from tilewright.operators.tracing import is_saving_graph
from tilewright.runtime.device import device_for
from tilewright.runtime.module_calls import note_fused, note_nothing_to_fuse, note_stock
from tilewright.runtime.switch import current_settings
from tilewright.targets import Target

# Quantising an element costs about as much time as FP8 saves on 400 of its multiplications. So a weight needs more
# rows than that, and an activation more of `in * out / (in + out)`. Launches and experts' padding need a margin.
LEAST_SIZE, LEAST_ROWS, LEAST_ROWS_PER_EXPERT = 512, 1024, 1024
PART = "FP8"
TOO_SMALL = "it is too small to gain from FP8"


def require_support(model: nn.Module) -> None:
    """A model on the CPU is taken to be on its way to the accelerator, if there is one."""
    for device in {x.device for x in model.parameters()}:
        if device.type == "cpu" and torch.accelerator.is_available():
            kind = torch.accelerator.current_accelerator().type  # type: ignore[union-attr]
            device = torch.device(kind, torch.accelerator.current_device_index())
        _is_fnuz(device)


@torch.compiler.assume_constant_result
def _is_fnuz(device: torch.device) -> bool:
    """Which e4m3 the device multiplies. It raises if there is none."""
    if device.type != "meta":
        return _is_fnuz_on(device_for(device.type, -1 if device.index is None else device.index).target)
    settings = current_settings()
    return bool(settings and settings.assumed_target and _is_fnuz_on(settings.assumed_target))


def _is_fnuz_on(target: Target) -> bool:
    if not target.gemm.fp8_dtypes:
        raise RuntimeError(
            f"fp8=True needs a GPU with FP8 matrix instructions, and {target.name} has none. "
            "NVIDIA's have them from sm89 on, and AMD's from gfx942 on"
        )
    return torch.float8_e4m3fn not in target.gemm.fp8_dtypes


def is_large(weight: Tensor) -> bool:
    rows, columns = weight.shape[-2:]
    return rows * columns >= LEAST_SIZE * (rows + columns) and weight.numel() > 0


def _functions() -> ModuleType:
    """Only a model that trains in FP8 imports its kernels."""
    from tilewright.operators.fp8 import functions

    return functions


def forward(self: Any, input: Any) -> Any:
    """Of an `nn.Linear`, for a parent that does not do its work."""
    layer = self.weight, self.bias
    if not torch.is_grad_enabled():
        note_nothing_to_fuse()
    elif reason := _obstacle(input, [layer]):
        note_stock(PART, reason)
    else:
        note_fused()
        return _functions().linears(input, [layer], _is_fnuz(input.device))[0]
    return taped_linear(input, *layer)


def is_fp8_layer(module: Any) -> bool:
    """Whether calling it would run `forward` and nothing else."""
    return getattr(bare_forward(module), "fused", None) is forward


def has_fp8(model: nn.Module) -> bool:
    fused = [getattr(patched_forward(module), "fused", None) for module in model.modules()]
    return any([x is forward or getattr(x, "in_fp8", False) for x in fused])


def _obstacle(x: Any, layers: Sequence[Any]) -> str | None:
    """Why layers that share the input `x` cannot take it in FP8."""
    parameters = [t for layer in layers for t in layer if t is not None]
    if reason := _obstacle_in(x, parameters):
        return reason
    if not x.ndim or any([w.ndim != 2 or w.shape[1] != x.shape[-1] for w, _ in layers]):
        return "its input does not fit its weight"
    return f"a call of under {LEAST_ROWS:,} rows gains nothing" if x.numel() < LEAST_ROWS * x.shape[-1] else None


def _obstacle_in(x: Any, parameters: Sequence[Tensor]) -> str | None:
    if reason := unserved(x, *parameters):
        return reason
    if F.linear is not builtin_linear or is_saving_graph():
        return "F.linear was replaced, or a graph was being saved"
    dtype = autocast_dtype(x)
    is_alike = all([autocast_dtype(t) is dtype and t.device == x.device for t in parameters])
    return None if is_alike else "its input and its parameters differ in dtype or device"


def _layers_of(modules: Iterable[Any]) -> list[Any] | None:
    if not torch.is_grad_enabled() or not all(map(is_fp8_layer, modules)):
        return None
    return [(module.weight, module.bias) for module in modules]


def _count(modules: Iterable[Any]) -> None:
    note_fused()
    for module in modules:
        bare_forward(module).counts[None] += 1


def joined(x: Any, modules: Sequence[Any]) -> list[Tensor] | None:
    """Each module's result, if several can share one quantisation of `x`. The others are called."""
    sharing = [module for module in modules if is_fp8_layer(module)]
    if len(sharing) < 2 or not (layers := _layers_of(sharing)) or _obstacle(x, layers):
        return None
    others = [module for module in modules if module not in sharing]
    if any([type(module) is not nn.Linear or is_altered(module) for module in others]):
        return None  # a hook must run in its turn
    _count(sharing)
    results = iter(_functions().linears(x, layers, _is_fnuz(x.device)))
    return [taped_linear(x, m.weight, m.bias) if m in others else next(results) for m in modules]


def mlp(x: Any, firsts: Sequence[Any], down: Any, activation: str) -> Tensor | None:
    """The whole MLP, whose activation is computed as it is quantised. None if a layer must be called."""
    if not (layers := _layers_of((*firsts, down))) or _obstacle(x, layers[:-1]):
        return None
    *first_layers, (weight, bias) = layers
    widths = [w.shape[0] for w, _ in first_layers]
    if len(set(widths)) > 1 or sum(widths) != weight.shape[1] * (1 + (activation in GATED)):
        return None
    if _obstacle_in(x, [weight] if bias is None else [weight, bias]):
        return None
    _count((*firsts, down))
    return _functions().mlp(x, first_layers, (weight, bias), activation, _is_fnuz(x.device))


def obstacle_in_experts(module: Any) -> str | None:
    """Why experts on transformers' interface cannot be in FP8, as they are now."""
    if isinstance(found := _expert_form(module), str):
        return found
    return None if all([is_large(weight) for weight, _ in found[:2]]) else "they are too small to gain"


def _expert_form(module: Any) -> tuple[Any, Any, str, bool] | str:
    """Both layers, with weights [E, out, in], the activation and whether it is interleaved. Or why there are none."""
    from tilewright.models.experts import experts_activation, weight_names

    names = weight_names(module)
    found = [module._parameters.get(name + kind) for name in names for kind in ("", "_bias")[: 1 + module.has_bias]]
    if any([type(x) is not nn.Parameter or not x.is_floating_point() or x.itemsize < 2 for x in found]):
        return "their weights are packed, adapted or not plain parameters"
    if getattr(module, "has_post_expert_norm", False):
        return "each one's output is normalised"
    activation, interleaved = experts_activation(module)
    if not isinstance(activation, str):
        return "their activation is not one that we fuse"
    layers = zip(found[::2], found[1::2]) if module.has_bias else [(weight, None) for weight in found]
    first, down = [(weight.mT if module.is_transposed else weight, bias) for weight, bias in layers]
    return first, down, activation, interleaved


def experts(module: Any, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor | None:
    """None if they must run as without FP8."""
    if not torch.is_grad_enabled():
        return None
    form = _expert_form(module)
    if reason := form if isinstance(form, str) else _obstacle_in_routed(x, ids, weights, form[0][0], form[1][0]):
        note_stock(PART, reason)
        return None
    return as_dtype(_functions().experts(x, ids, weights, *form, _is_fnuz(x.device)), x.dtype)


def _obstacle_in_routed(x: Tensor, ids: Tensor, weights: Tensor, first: Tensor, down: Tensor) -> str | None:
    if reason := unserved(weights) or _obstacle_in(x, [first, down]):
        return reason
    if ids.ndim != 2 or ids.shape != weights.shape or x.shape != (ids.shape[0], first.shape[2]):
        return "their input does not fit their weights or their routing"
    is_few = ids.numel() < LEAST_ROWS_PER_EXPERT * first.shape[0]
    return f"a call of under {LEAST_ROWS_PER_EXPERT:,} rows for each expert gains nothing" if is_few else None
