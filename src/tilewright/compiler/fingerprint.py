"""A digest of kernels and constants that is the same in every process.

Triton's own digest of a function depends on which of its callees were hashed before it, and covers only the name of
a function inside a tuple.
"""

from __future__ import annotations

import ast
import hashlib
from collections.abc import Iterator
from dataclasses import fields, is_dataclass
from types import ModuleType
from typing import Any

import triton.language as tl
from triton._utils import is_namedtuple
from triton.runtime.jit import JITCallable

_CONSTANTS = (JITCallable, tl.constexpr, tl.dtype, int, float, str, tuple)
# By id, because hashing a Triton function computes Triton's digest. Holding the function keeps its id unique.
_references: dict[int, tuple[Any, dict[str, Any]]] = {}


def fingerprint(*values: Any) -> str:
    return hashlib.sha256("\0".join(_words(values, {})).encode()).hexdigest()


def _words(value: Any, seen: dict[int, int]) -> Iterator[str]:
    if isinstance(value, JITCallable):
        if id(value) in seen:
            yield f"function {seen[id(value)]}"
            return
        seen[id(value)] = len(seen)
        yield value.src
        if not value.__module__.startswith("triton."):  # Triton's version stands for what its library calls
            yield from _words(_references_of(value), seen)
    elif isinstance(value, tl.constexpr):
        yield from _words(value.value, seen)
    elif is_dataclass(value) and not isinstance(value, type):
        yield from _words({field.name: getattr(value, field.name) for field in fields(value)}, seen)
    elif isinstance(value, dict):
        yield from _words(sorted(value.items()), seen)
    elif is_namedtuple(value):  # the class, which a kernel may call with positional arguments
        yield from _words((value._fields, value._field_defaults), seen)
    elif isinstance(value, tuple | list):
        yield f"{len(value)} items {getattr(value, '_fields', '')}"
        for item in value:
            yield from _words(item, seen)
    else:
        yield repr(value)


def _references_of(function: Any) -> dict[str, Any]:
    """The functions and constants that its source names."""
    if id(function) not in _references:
        scope = function.get_capture_scope()
        named = {
            ast.unparse(node): value
            for node in ast.walk(function.parse())
            if isinstance(value := _resolve(node, scope), _CONSTANTS) or is_namedtuple(value)
        }
        _references[id(function)] = function, named
    return _references[id(function)][1]


def _resolve(node: ast.AST, scope: dict[str, Any]) -> Any:
    if isinstance(node, ast.Name):
        return scope.get(node.id)
    if isinstance(node, ast.Attribute) and isinstance(owner := _resolve(node.value, scope), ModuleType | type):
        return getattr(owner, node.attr, None)
    return None
