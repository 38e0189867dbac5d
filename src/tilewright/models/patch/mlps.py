"""The fused forms of MLPs. Each takes the layers and the activation, and calls those that it cannot fuse.

`down` is the linear layer that follows, if any, and `residual` is added to the result.
"""

from __future__ import annotations

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from tilewright.kernels.gemm.heuristics.ranking import is_tall
from tilewright.models.patch import fp8
from tilewright.models.patch.activations import activation_of, learn_activation
from tilewright.models.patch.installation import bare_forward
from tilewright.models.patch.layer_groups import Group, group_of
from tilewright.models.patch.linears import (
    added,
    each_linear,
    fusable_rows,
    group_results,
    is_decoding,
    linear,
    takes_epilogue,
)
from tilewright.models.patch.plain_layers import is_linear, plain_linear, plain_linears
from tilewright.models.patch.serving import unserved
from tilewright.operators.activations import UNGATED
from tilewright.operators.glu import Glu, activate, activation_linear, glu_linear, merged_glu, merged_glu_linear
from tilewright.operators.matmul import matmul
from tilewright.operators.projections import FEW_ROWS, project
from tilewright.runtime.module_calls import NO_FUSED_PART, note_fused, note_stock, outcome

RESIDUAL = "_tilewright_residual"  # the keyword by which a forward that is one MLP takes its parent's residual


def gated_mlp(down: Any, act: Any, gate_proj: Any, up_proj: Any, x: Any, residual: Any = None) -> Any:
    """`down(act(gate_proj(x)) * up_proj(x))`."""
    if not (name := _name(act, x, is_gated=True)):
        return linear(down, act(gate_proj(x)) * up_proj(x), residual)
    if not (layers := plain_linears((gate_proj, up_proj))):
        if not is_dynamo_compiling() and (group := group_of(x, (gate_proj, up_proj))):
            return _group_mlp(down, act, name, group, x, residual)
        if (result := fp8.mlp(x, (gate_proj, up_proj), down, name)) is not None:
            return added(residual, result)
        return gated(down, act, linear(gate_proj, x), linear(up_proj, x), residual)
    weights, biases = layers
    if is_decoding(x) and weights[0].shape == weights[1].shape:
        return linear(down, project(x, weights, biases, name, 0)[0], residual, decodes=True)
    gate, up = each_linear(x, layers)
    return _glu(down, act, name, gate, up, residual)


def _group_mlp(down: Any, act: Any, name: str, group: Group, x: Tensor, residual: Any) -> Any:
    if not group.casts or group.layers[0].weight.shape != group.layers[1].weight.shape:
        gate, up = group_results(group, x)
        return _glu(down, act, name, gate, up, residual)
    if takes_epilogue(group, x):
        return linear(down, group.fused(x, group.bases()[1], name), residual, decodes=True)
    gate, up = group.products(x)
    # bitsandbytes widens both, and `down` narrows their GLU again. Ours computes in float32 without those copies.
    if gate.dtype is not group.casts.result is torch.float32 and (last := group_of(gate, (down,), is_narrowed=True)):
        return added(residual, group_results(last, Glu.call(gate, up, name))[0])
    gate, up = group.cast_back((gate, up))
    return _glu(down, act, name, gate, up, residual)


def gated(down: Any, act: Any, gate: Any, up: Any, residual: Any = None) -> Any:
    """`down(act(gate) * up)`."""
    return _glu(down, act, _name(act, gate, up, is_gated=True), gate, up, residual)


def merged_mlp(down: Any, act: Any, proj: Any, x: Any, gate_first: bool, residual: Any = None) -> Any:
    """`gated` of the two halves of `proj(x)`."""
    if gate_first and (layer := _fusable(proj, x)) and (name := _name(act, x, is_gated=True)):
        return linear(down, matmul(x, layer[0].mT, layer[1], activation=name), residual)
    if gate_first and (result := _in_fp8(down, act, proj, x, is_gated=True)) is not None:
        return added(residual, result)
    gate_up = linear(proj, x)
    if not (name := _name(act, gate_up, is_gated=True)) or gate_up.size(-1) % 2:
        first, second = gate_up.chunk(2, -1)
        return linear(down, act(first) * second if gate_first else first * act(second), residual)
    if torch.is_grad_enabled() and (layer := plain_linear(down)):
        return added(residual, merged_glu_linear(gate_up, *layer, name, gate_first=gate_first))
    return linear(down, merged_glu(gate_up, name, gate_first=gate_first), residual)


def plain_mlp(down: Any, act: Any, proj: Any, x: Any, residual: Any = None) -> Any:
    """`down(act(proj(x)))`."""
    if (layer := _fusable(proj, x)) and (name := _name(act, x)) in UNGATED:  # these are also epilogues
        return linear(down, matmul(x, layer[0].mT, layer[1], activation=name), residual)
    if (result := _in_fp8(down, act, proj, x, is_gated=False)) is not None:
        return added(residual, result)
    hidden = linear(proj, x)
    if not (name := _name(act, hidden)):
        return linear(down, act(hidden), residual)
    if torch.is_grad_enabled() and (layer := plain_linear(down)):
        return added(residual, activation_linear(hidden, *layer, name))
    return linear(down, activate(hidden, name), residual)


def add_mlp(residual: Any, mlp: Any, x: Any) -> Any:
    """`residual + mlp(x)`. In decoding, the MLP's last product adds the residual."""
    forward = None if torch.is_grad_enabled() else bare_forward(mlp)
    if forward is None or residual is None or RESIDUAL not in (forward.fused.__kwdefaults__ or ()):
        return residual + mlp(x)
    outer, outcome.reason = outcome.reason, NO_FUSED_PART
    result = forward.fused(mlp, x, **{RESIDUAL: residual})
    forward.counts[outcome.reason] += 1
    outcome.reason = outer
    return result


def takes_residual(module: Any) -> bool:
    fused = getattr(getattr(module, "forward", None), "fused", None)
    return RESIDUAL in (getattr(fused, "__kwdefaults__", None) or ())


def has_mlp(sequence: nn.Module) -> bool:
    modules = list(sequence._modules.values())
    return any([is_linear(a) and not isinstance(learn_activation(b), str) for a, b in pairwise(modules)])


def sequential(self: Any, input: Any) -> Any:
    """`nn.Sequential`'s forward, where a linear layer and the activation after it are an MLP."""
    modules = list(self)
    while modules:
        if len(modules) > 1 and type(modules[0]) is nn.Linear and not isinstance(activation_of(modules[1]), str):
            down = modules[2] if len(modules) == 3 and type(modules[2]) is nn.Linear else None
            input = plain_mlp(down, modules[1], modules[0], input)
            modules = modules[2:] if down is None else []
        else:
            input, modules = modules[0](input), modules[1:]
    return input


def _name(act: Any, *tensors: Any, is_gated: bool = False) -> str | None:
    """Of the activation for our kernels. If they cannot run, the report is told why."""
    form = unserved(*tensors) or activation_of(act)
    name = None if isinstance(form, str) else form.gated if is_gated else form.name
    if name:
        note_fused()
    else:
        note_stock("MLP", form if isinstance(form, str) else f"there is no gated {form.name}")
    return name


def _glu(down: Any, act: Any, name: str | None, gate: Tensor, up: Tensor, residual: Any) -> Any:
    if name and (up is None or gate.shape != up.shape):
        note_stock("MLP", "its gate and its values differ in shape")
    elif name and torch.is_grad_enabled() and (layer := plain_linear(down)):
        return added(residual, glu_linear(gate, up, *layer, name))
    elif name:
        return linear(down, Glu.call(gate, up, name), residual)
    return linear(down, act(gate) * up, residual)


def _in_fp8(down: Any, act: Any, proj: Any, x: Any, is_gated: bool) -> Tensor | None:
    name = fp8.is_fp8_layer(proj) and _name(act, x, is_gated=is_gated)
    return fp8.mlp(x, (proj,), down, name) if name else None


def _fusable(proj: Any, x: Any) -> tuple[Tensor, Tensor | None] | None:
    """Between decoding and a tall product, fusing saves less than the planning of each new length costs."""
    if not (rows := fusable_rows(x)) or not (layer := plain_linear(proj)):
        return None
    return layer if rows <= FEW_ROWS or is_tall(rows, layer[0].shape[0]) else None
