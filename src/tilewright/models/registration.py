"""Makes `experts_implementation="tilewright"` known to transformers, whichever package is imported first.

`import tilewright` runs this, so it imports neither torch nor transformers.
"""

from __future__ import annotations

import warnings
from types import ModuleType
from typing import Any

from tilewright.imports import after_import


def register_with_transformers() -> None:
    after_import("transformers.integrations.moe", _register)


def _register(module: ModuleType) -> None:
    try:
        module.ExpertsInterface.register("tilewright", _experts_forward)
    except Exception as error:  # whatever has changed there, it must still import
        warnings.warn(f"Tilewright could not register its experts with transformers: {error!r}", stacklevel=2)


def _experts_forward(*args: Any, **kwargs: Any) -> Any:
    """Only a model that uses our experts pays for importing them."""
    from tilewright.models.experts import experts_forward

    return experts_forward(*args, **kwargs)
