"""Triton 3.6 fills in a tuple argument's constexprs last, and leaves None for them in an enclosing tuple's type.

A loop or a call rebuilds the tuple from that type, and the constexpr turns into None. Triton 3.9 does not need this.
"""

from __future__ import annotations

from typing import Any
from unittest import mock

import triton.language as tl


def keeping_nested_constants() -> Any:
    """A context manager, whose caller holds LANGUAGE_LOCK."""
    from triton.compiler.code_generator import ASTFunction  # it imports Gluon, which a stored binary does not need

    deserialize = ASTFunction.deserialize
    return mock.patch.object(ASTFunction, "deserialize", lambda *args: _retyped(deserialize(*args)))


def _retyped(value: Any) -> Any:
    if isinstance(value, tl.tuple):
        value.type = tl.tuple_type([_retyped(item).type for item in value], value.type.fields)
    return value
