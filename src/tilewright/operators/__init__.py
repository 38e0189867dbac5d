"""Functions that users call on tensors, with their autograd and torch.compile rules."""

import pkgutil
from importlib import import_module


def define_operators() -> None:
    """All of our own, which are otherwise defined as their functions are first used."""
    for module in pkgutil.walk_packages(__path__, f"{__name__}."):
        import_module(module.name)
