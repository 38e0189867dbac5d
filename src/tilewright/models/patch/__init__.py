"""`tilewright.patch`: replaces the forwards of a model's modules with fused ones, and reports what it did."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping

import transformers
from torch import nn

from tilewright.models.patch import installation
from tilewright.models.patch.kinds import LOSS, Kind, kind_of
from tilewright.models.patch.prefetch import prefetch

_OLDEST_TRANSFORMERS = (5, 17)
_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)


class Patch:
    """What `tilewright.patch` did. Printing it gives a table.

    changed: what each patched module now runs, by its name in `model.named_modules()`.
    left: why each of the others was left. Containers and the inner parts of patched modules are not listed.
    """

    def __init__(self, modules: Mapping[str, nn.Module], changed: dict[str, str], left: dict[str, str]) -> None:
        self.changed, self.left, self._modules = changed, left, modules

    def undo(self) -> None:
        """Gives every changed module its stock forward again."""
        for name in self.changed:
            installation.remove(self._modules[name])

    def __repr__(self) -> str:
        rows = Counter(
            (status, type(self._modules[name]).__name__, text)
            for status, texts in [("changed", self.changed), ("left", self.left)]
            for name, text in texts.items()
        )
        width = max([len(cls) for _, cls, _ in rows], default=0)
        lines = [f"{status:<7} {count:>4}  {cls:<{width}}  {text}" for (status, cls, text), count in rows.items()]
        return "\n".join([f"Tilewright changed {len(self.changed):,} modules and left {len(self.left):,}", *lines])


def patch(model: nn.Module, *, fuse_loss: bool = True) -> Patch:
    """Swaps our attention, fused layers and experts into a transformers model, in place, wherever it can verify them.

    fuse_loss: a training step with `labels` then never holds the logits, and reading its `logits` raises.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"tilewright.patch takes a loaded model, which is a torch.nn.Module, not {type(model).__name__}"
        )
    if isinstance(fuse_loss, str):  # "false" would count as true
        raise TypeError(f"fuse_loss must be True or False, not {fuse_loss!r}")
    if tuple(map(int, transformers.__version__.split(".")[:2])) < _OLDEST_TRANSFORMERS:
        raise RuntimeError(f"tilewright.patch needs transformers 5.17 or later, and this is {transformers.__version__}")

    modules = dict(model.named_modules())
    kinds = {cls: kind_of(cls) for cls in set(map(type, modules.values()))}
    changed, left = {}, {}
    inner_parts: set[nn.Module] = set()
    for name, module in modules.items():
        kind = kinds[type(module)]
        if isinstance(kind, str):
            if module not in inner_parts and not isinstance(module, _CONTAINERS):
                left[name] = kind
        elif obstacle := _obstacle(module, kind, fuse_loss):
            installation.remove(module)  # an earlier patch may have changed it
            left[name] = obstacle
        else:
            installation.install(module, kind.fused)
            changed[name] = kind.description
            children = [module._modules.get(child) for child in kind.parts]
            inner_parts.update(part for child in children if child is not None for part in child.modules())
    if changed:
        prefetch(model, fuse_loss)
    return Patch(modules, changed, left)


def _obstacle(module: nn.Module, kind: Kind, fuse_loss: bool) -> str | None:
    if kind is LOSS and not fuse_loss:
        return "fuse_loss is off"
    return installation.obstacle(module) or kind.obstacle(module)
