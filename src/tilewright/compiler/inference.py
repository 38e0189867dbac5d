"""Finds what a device function returns, without running it on a GPU."""

from __future__ import annotations

from typing import Any

import torch
import triton
import triton.language as tl

from tilewright.compiler.build import run_front_end
from tilewright.compiler.interpreter.run import interpret
from tilewright.compiler.lock import LANGUAGE_LOCK
from tilewright.compiler.variant import TRITON_DTYPES, Variant
from tilewright.core import Launch
from tilewright.targets import Target

_TORCH_DTYPES = {triton_dtype: dtype for dtype, triton_dtype in TRITON_DTYPES.items()}
_returned: list[Any] = []


def result_dtypes(
    function: Any, dtypes: tuple[torch.dtype, ...], statics: tuple[tl.constexpr, ...], target: Target
) -> list[torch.dtype]:
    """Of `function(*tiles, *statics)`, given the tiles' dtypes. A fault in the function raises Triton's own error."""
    variant = Variant(Launch(_probe, (1,), (statics,), {"FUNCTION": function, "DTYPES": dtypes}, 1))
    with LANGUAGE_LOCK:
        if target.interpreted:
            interpret(variant, (1, 1, 1), b"")
        else:
            run_front_end(variant, target)
        returned = _returned.pop()
    results = list(returned) if isinstance(returned, tuple | tl.tuple) else [returned]
    if not results or not all(isinstance(x, tl.tensor) and x.dtype in _TORCH_DTYPES for x in results):
        raise TypeError(f"{function.__name__} must return a value or a tuple of values computed from its arguments")
    return [_TORCH_DTYPES[x.dtype] for x in results]


def _record(value: Any) -> None:
    _returned.append(value)


_record.__triton_builtin__ = True  # type: ignore[attr-defined]


@triton.jit
def _probe(statics: tl.tuple, FUNCTION: tl.constexpr, DTYPES: tl.constexpr) -> None:
    tiles = ()  # type: tl.tuple
    for i in tl.static_range(len(DTYPES)):
        tiles = tiles + (tl.full((2,), 1, DTYPES[i]),)
    _record(FUNCTION(*tiles, *statics))
