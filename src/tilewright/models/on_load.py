"""`tilewright run --patch`: patches each transformers model as it is loaded or built.

TILEWRIGHT_ENABLE may run this as the package is imported, so it imports neither torch nor transformers.
"""

from __future__ import annotations

import traceback
from functools import cache, wraps
from types import ModuleType
from typing import Any

from tilewright.imports import after_import


@cache
def patch_on_load() -> None:
    after_import("transformers.modeling_utils", _wrap_loaders)


def _wrap_loaders(modeling_utils: ModuleType) -> None:
    base = modeling_utils.PreTrainedModel
    load, finish = base.from_pretrained.__func__, base.post_init

    @wraps(load)
    def from_pretrained(cls: type, *args: Any, **kwargs: Any) -> Any:
        loaded = load(cls, *args, **kwargs)
        _patch(loaded[0] if isinstance(loaded, tuple) else loaded)  # `output_loading_info` makes it a pair
        return loaded

    @wraps(finish)
    def post_init(model: Any) -> None:
        finish(model)
        if not is_part_of_other_work(model):
            _patch(model)

    def is_part_of_other_work(model: Any) -> bool:
        """A model inside another is patched with it, and one that is being loaded when its layers are final."""
        for frame, _ in traceback.walk_stack(None):
            owner = frame.f_locals.get("self") if frame.f_code.co_name == "__init__" else None
            if frame.f_code is load.__code__ or (isinstance(owner, base) and owner is not model):
                return True
        return False

    base.from_pretrained, base.post_init = classmethod(from_pretrained), post_init


def _patch(model: Any) -> None:
    from tilewright.models.patch import patch

    patch(model)
