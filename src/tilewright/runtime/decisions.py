"""Remembers decisions that depend only on tensors' metadata, which takes Python longer to read than a launch takes."""

from __future__ import annotations

from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar

from torch.compiler import is_dynamo_compiling

from tilewright.runtime import native

_Function = TypeVar("_Function", bound=Callable[..., Any])
_MAX_DECISIONS = 256  # of one function. When there are more, it starts again from nothing


def remembered(decide: _Function) -> _Function:
    """For `decide(subject, *tensors)`, whose result holds no tensor.

    Of all that can change, it may read only the grad mode, whether autocast is on, and each tensor's type, dtype,
    device, shape, strides and `requires_grad`. A call with anything but plain tensors and None is decided anew.
    """
    known: dict[bytes, tuple[Any, Any]] = {}  # holding the subject keeps its address unique

    @wraps(decide)
    def recall(*args: Any) -> Any:
        if is_dynamo_compiling() or (key := _describe(*args)) is None:
            return decide(*args)
        if (found := known.get(key)) is None:
            if len(known) >= _MAX_DECISIONS:
                known.clear()
            found = known[key] = decide(*args), args[0]
        return found[0]

    return recall  # type: ignore[return-value]


def _describe_when_loaded(*args: Any) -> bytes | None:
    global _describe
    if native.is_loaded():
        _describe = native.load().describe
    return None


_describe: Callable[..., bytes | None] = _describe_when_loaded
