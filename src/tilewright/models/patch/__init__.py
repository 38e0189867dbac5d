"""`tilewright.patch`: replaces the forwards of a model's modules with fused ones, and reports what it did."""

from __future__ import annotations

import sys
from collections import Counter
from collections.abc import Mapping

from torch import nn

from tilewright.models.checkpoints import methods as packed_methods
from tilewright.models.generation import methods
from tilewright.models.patch import fp8_choice, installation, resets, trl_head
from tilewright.models.patch.bnb_layers import is_bnb_layer
from tilewright.models.patch.fp8 import require_support
from tilewright.models.patch.lora import is_lora_layer
from tilewright.models.patch.recognition import Fusion, Recognition
from tilewright.runtime.module_calls import counts_for

_OLDEST_TRANSFORMERS = (5, 17)
_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)


class Patch:
    """What `patch` did. Printing it gives a table.

    Attributes:
        changed: What each patched module now runs, by its name in `model.named_modules()`.
        left: Why each other module was left. Containers and the inner parts of patched modules are not listed.
    """

    def __init__(self, modules: Mapping[str, nn.Module], changed: dict[str, str], left: dict[str, str]) -> None:
        self.changed, self.left, self._modules = changed, left, modules

    def undo(self) -> None:
        """Give every changed module its stock forward again, and free the graphs."""
        forwards = {installation.patched_forward(self._modules[name]) for name in self.changed} - {None}
        for name, module in self._modules.items():
            if name in self.changed or methods.generates(module) or _is_pretrained(module):
                installation.remove(module)
        for module in self._modules[""].modules():  # PEFT's `modules_to_save` puts copies of some into the model
            if installation.patched_forward(module) in forwards:
                installation.remove(module)
        self.free_graphs()

    def free_graphs(self) -> None:
        """Free what `generate` and continuous batching keep between calls. The next call captures again."""
        for module in self._modules.values():
            methods.free_graphs(module)

    def __repr__(self) -> str:
        rows = Counter(
            (status, type(self._modules[name]).__name__, text)
            for status, texts in [("changed", self.changed), ("left", self.left)]
            for name, text in texts.items()
        )
        width = max([len(cls) for _, cls, _ in rows], default=0)
        lines = [f"{status:<7} {count:>4}  {cls:<{width}}  {text}" for (status, cls, text), count in rows.items()]
        return "\n".join([f"Tilewright changed {len(self.changed):,} modules and left {len(self.left):,}", *lines])


def _is_pretrained(module: nn.Module) -> bool:
    return hasattr(type(module), "set_use_kernels")


def _is_listed(module: nn.Module, covered: set[nn.Module]) -> bool:
    is_notable = module not in covered or is_lora_layer(module) or is_bnb_layer(module)
    return is_notable and not isinstance(module, _CONTAINERS)


def patch(model: nn.Module, *, fuse_loss: bool = True, fp8: bool = False) -> Patch:
    """Put fused attention, norms, MLPs, experts and loss into a model, in place, wherever they are provably equal.

    A patched module does what the stock one would have done, or runs the stock code. That holds after any later
    change, such as a new hook, adapter, child module or `eps`. No class or config changes, so other models in the
    process are untouched. Patching again looks at every module afresh, and either result can undo it.

    Use it with `enable`, which serves the remaining operators and lets `generate` replay CUDA graphs.

    Args:
        model: Any module. A model from transformers needs release 5.17 or later.
        fuse_loss: Compute the loss of a call with `labels`, in training mode and with gradients on, without holding
            all the logits. The output's `logits` are then computed on first use.
        fp8: Train large linear layers and experts with FP8 products. The weights, the optimizer and the state dict
            stay as they are. It needs sm89 or later, gfx942, gfx950 or gfx12, and raises before any change on other
            GPUs. A model on the CPU is checked against the current GPU.

    Example:
        ```python
        from transformers import AutoModelForCausalLM, LlamaConfig

        config = LlamaConfig(
            vocab_size=64, hidden_size=32, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2
        )
        model = AutoModelForCausalLM.from_config(config).to(device)
        tokens = torch.tensor([[1, 2, 3]], device=device)

        changes = tw.patch(model)
        assert changes.changed["model.layers.0.mlp"] == "gated MLP"
        patched = model(tokens).logits
        changes.undo()
        torch.testing.assert_close(patched, model(tokens).logits)
        ```

    The fused loss:
        - It is not fused if the head has a hook or an adapter, or if the model does more than scale and cap its logits.
        - If you still hold the output when the backward pass ends, a trained head's weight is copied, so that the
          logits are right after the optimizer's step. After any other in-place change to the weight, using them
          raises. A write through `weight.data` cannot be seen, so read the logits before one.
        - The loss's gradient does not pass through `logits`. `retain_grad` on them raises, and their hooks do not run.
        - Under `torch.compile` and `torch.export`, using `logits` raises, and the loss is fused only where the head's
          result goes straight to transformers' causal loss.
        - No logits are computed for ignored labels. To count them, the host waits for the device once in each step,
          except in a graph. A NaN in an ignored position's last hidden state therefore reaches no gradient.
    """
    if not isinstance(model, nn.Module):
        hint = ". Pass its `.model`" if isinstance(getattr(model, "model", None), nn.Module) else ""
        raise TypeError(
            f"tilewright.patch takes a loaded model, which is a torch.nn.Module, not {type(model).__name__}{hint}"
        )
    for option, value in {"fuse_loss": fuse_loss, "fp8": fp8}.items():
        if isinstance(value, str):  # "false" would count as true
            raise TypeError(f"{option} must be True or False, not {value!r}")
    transformers = sys.modules.get("transformers")
    if transformers and tuple(map(int, transformers.__version__.split(".")[:2])) < _OLDEST_TRANSFORMERS:
        raise RuntimeError(f"tilewright.patch needs transformers 5.17 or later, and this is {transformers.__version__}")
    if fp8:
        require_support(model)

    modules, recognition = dict(model.named_modules()), Recognition(fuse_loss, bool(fp8))
    outcomes: dict[str, Fusion | str] = {}
    covered: set[nn.Module] = set()
    for name, module in reversed(modules.items()):  # children first
        found = outcomes[name] = installation.obstacle(module) or recognition.fusion_of(module)
        if isinstance(found, str):
            installation.remove(module)  # an earlier patch may have changed it
        else:
            installation.install(module, found.forward, counts_for(name, type(module).__name__))
            covered.update(part for child in found.covered for part in module.get_submodule(child).modules())
    if fp8:  # last, so that the parents are recognised as they are without it
        linear_layers = fp8_choice.install(modules)
        outcomes |= linear_layers
        covered -= {modules[name] for name in linear_layers}

    changed, left = {}, {}
    for name, module in modules.items():
        if not isinstance(found := outcomes[name], str):
            changed[name] = found.description
        elif _is_listed(module, covered):
            left[name] = found
    if changed and transformers:
        from tilewright.models.patch.prefetch import prefetch

        for module in filter(methods.generates, modules.values()):
            installation.install_methods(module, methods.METHODS)
        for module in filter(_is_pretrained, modules.values()):
            installation.install_methods(module, resets.METHODS)
            if packed_methods.packed_modules(module):
                installation.install_methods(module, packed_methods.METHODS)
        trl_head.serve_trl()
        prefetch(model, fuse_loss)
    return Patch(modules, changed, left)
