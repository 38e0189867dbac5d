"""Makes `experts_implementation="tilewright"` known to transformers, whichever package is imported first.

`import tilewright` runs this, so it imports neither torch nor transformers.
"""

from __future__ import annotations

import sys
import warnings
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_INTERFACE_MODULE = "transformers.integrations.moe"


def register_with_transformers() -> None:
    if (module := sys.modules.get(_INTERFACE_MODULE)) is not None:
        _register(module)
    elif _Watcher not in sys.meta_path:
        sys.meta_path.insert(0, _Watcher)


def _register(module: ModuleType) -> None:
    try:
        module.ExpertsInterface.register("tilewright", _experts_forward)
    except Exception as error:  # whatever has changed there, it must still import
        warnings.warn(f"Tilewright could not register its experts with transformers: {error!r}", stacklevel=2)


def _experts_forward(*args: Any, **kwargs: Any) -> Any:
    """Only a model that uses our experts pays for importing them."""
    from tilewright.integrations.transformers import experts_forward

    return experts_forward(*args, **kwargs)


class _Watcher:
    """A finder that lets the others find the module, and adds one step to its loader.

    It stays on `sys.meta_path`: removing it would make an import in another thread skip a finder.
    """

    @classmethod
    def find_spec(cls, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != _INTERFACE_MODULE:
            return None
        later = sys.meta_path[sys.meta_path.index(cls) + 1 :]
        specs = (finder.find_spec(name, path, target) for finder in later if hasattr(finder, "find_spec"))
        spec = next(filter(None, specs), None)
        if spec and hasattr(spec.loader, "exec_module"):
            spec.loader = _RegisteringLoader(spec.loader)  # type: ignore[assignment]
        return spec


class _RegisteringLoader:
    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        _register(module)
