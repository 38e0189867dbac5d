"""The arguments that must fit one another, by family. A torch.Size stands for a tensor of that shape."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Size

from fuzzing.draw import Draw
from tilewright.imports import import_submodules

Arguments = dict[str, Any]
RULES: dict[str, Callable[[Draw], Arguments]] = {}


def rule(*families: str) -> Callable[[Callable[[Draw], Arguments]], None]:
    return lambda function: RULES.update(dict.fromkeys(families, function))


def with_size(shape: Size, dim: int, size: int) -> Size:
    return Size(size if i == dim % len(shape) else n for i, n in enumerate(shape))


import_submodules(__name__)
