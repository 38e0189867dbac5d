"""Chooses each module's fused forward by what the module does. No class or attribute is trusted by its name."""

from __future__ import annotations

from typing import Any, NamedTuple

from torch import nn

from tilewright.models.patch import bnb_layers, experts, fp8, linears, lora, loss, mlps, norms
from tilewright.models.patch.activations import learn_activation
from tilewright.models.patch.installation import Fused, is_patched
from tilewright.models.patch.probing.dependencies import home_of
from tilewright.models.patch.rewriting.forward import rewritten_forward
from tilewright.setting_up import setting_up

NO_FUSED_FORM = "there is no fused form of it"


class Fusion(NamedTuple):
    description: str
    forward: Fused
    covered: frozenset[str] = frozenset()  # the names of the modules inside it whose work it does


class Recognition:
    """For one model. A module's children must be patched before it is asked about."""

    def __init__(self, fuse_loss: bool, fp8: bool = False) -> None:
        self._fuse_loss, self._fp8 = fuse_loss, fp8
        self._rewrites: dict[Any, Any] = {}
        self._attends = False  # some module has our attention, which can take a mask that was never built

    @setting_up()
    def fusion_of(self, module: nn.Module) -> Fusion | str:
        """Or why it has none."""
        if home_of(type(module).forward).startswith("tilewright."):
            return "it already runs on Tilewright's kernels"
        if lora.is_lora_layer(module):
            return lora.obstacle(module) or Fusion("LoRA", linears.group_forward, frozenset(module._modules))
        if bnb_layers.is_bnb_layer(module):
            return bnb_layers.obstacle(module) or Fusion("NF4", linears.group_forward)
        found = _experts(module, self._fp8) or _as_a_whole(module) or self._by_parts(module)
        if (head := loss.head_of(module)) is None:
            return found
        if not self._fuse_loss:
            return "fuse_loss is off" if isinstance(found, str) else found
        inner = Fusion("", type(module).forward) if isinstance(found, str) else found
        description = ", ".join(filter(None, [inner.description, "linear cross-entropy, in training"]))
        return Fusion(description, loss.with_fused_loss(inner.forward, module, head), inner.covered | {head})

    def _by_parts(self, module: nn.Module) -> Fusion | str:
        """Modules of one class and with like children share a rewritten forward."""
        children = [
            (name, type(x), x is not None and is_patched(x), _activation(x)) for name, x in module._modules.items()
        ]
        functions = [(name, _activation(x)) for name, x in vars(module).items() if callable(x) and "act" in name]
        if (key := (type(module), self._attends, *children, *functions)) not in self._rewrites:
            self._rewrites[key] = rewritten_forward(module, self._attends)
        forward, found = self._rewrites[key]
        self._attends |= "attention" in found.parts
        for recognizer, function in found.lessons:
            recognizer.learn(function, module)
        misses = [f"its {part}: {reason}" for part, reason in found.misses.items() if part not in found.parts]
        if forward is not None:
            return Fusion("; not ".join([", ".join(found.parts), *misses]), forward, frozenset(found.covered))
        if "norm" in type(module).__name__.lower() and isinstance(reason := norms.learn_norm(module), str):
            return reason
        return "; ".join(misses) or NO_FUSED_FORM


def _experts(module: nn.Module, wants_fp8: bool) -> Fusion | None:
    if forward := experts.interface_forward(module):
        description, obstacle = "experts", wants_fp8 and fp8.obstacle_in_experts(module)
        if obstacle:
            description = f"experts; not FP8: {obstacle}"
        elif wants_fp8:
            description, forward = "experts, in FP8", experts.interface_forward(module, in_fp8=True) or forward
        return Fusion(description, forward, frozenset(module._modules))
    if stack := experts.dense_stack_of(module):
        description = "experts; not FP8: they are not on transformers' interface" if wants_fp8 else "experts"
        return Fusion(description, experts.dense_block, frozenset([stack]))
    return None


def _as_a_whole(module: nn.Module) -> Fusion | None:
    if not isinstance(form := norms.learn_norm(module), str):
        return Fusion("LayerNorm" if form.is_centred else "RMSNorm", norms.norm)
    if not module._modules and [x.ndim for x in module.parameters()] == [1] and norms.takes_tensors(module, 2):
        from tilewright.models.patch import delta_net

        if delta_net.is_gated_norm(module):
            return Fusion("gated RMSNorm", delta_net.gated_norm)
    is_sequence = type(module).forward is nn.Sequential.forward and home_of(nn.Sequential.forward).startswith("torch.")
    return Fusion("MLP", mlps.sequential) if is_sequence and mlps.has_mlp(module) else None


def _activation(act: Any) -> Any:
    return None if act is None else learn_activation(act)
