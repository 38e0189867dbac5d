"""A digest of kernels and constants that is the same in every process.

Triton's own digest of a function depends on which of its callees were hashed before it, and covers only the name of
a function inside a tuple.
"""

from __future__ import annotations

import ast
import hashlib
import inspect
from dataclasses import fields, is_dataclass
from types import ModuleType, NoneType
from typing import Any

import triton.language as tl
from triton._utils import is_namedtuple
from triton.runtime.jit import JITCallable

_ATOMS = {str, int, float, bool, NoneType}
_CONSTANTS = (JITCallable, tl.constexpr, tl.dtype, int, float, str, tuple)
# By id, because hashing a Triton function computes Triton's digest. Holding the function keeps its id unique.
_references: dict[int, tuple[Any, dict[str, Any]]] = {}


def fingerprint(*values: Any) -> str:
    words: list[str] = []
    _spell(values, words, {})
    return hashlib.sha256("\0".join(words).encode()).hexdigest()


def _spell(value: Any, words: list[str], seen: dict[int, int]) -> None:
    if type(value) in _ATOMS:
        words.append(repr(value))
    elif isinstance(value, tuple | list):
        words.append(f"{len(value)} items {getattr(value, '_fields', '')}")
        for item in value:
            _spell(item, words, seen)
    elif isinstance(value, JITCallable):
        if id(value) in seen:
            words.append(f"function {seen[id(value)]}")
            return
        seen[id(value)] = len(seen)
        words.append(value.src)
        if not value.__module__.startswith("triton."):  # Triton's version stands for what its library calls
            _spell(_references_of(value), words, seen)
    elif _is_our_builtin(value):
        words.append(inspect.getsource(value))
    elif isinstance(value, tl.constexpr):
        _spell(value.value, words, seen)
    elif is_dataclass(value) and not isinstance(value, type):
        _spell({field.name: getattr(value, field.name) for field in fields(value)}, words, seen)
    elif isinstance(value, dict):
        _spell(sorted(value.items()), words, seen)
    elif is_namedtuple(value):  # the class, which a kernel may call with positional arguments
        _spell((value._fields, value._field_defaults), words, seen)
    else:
        words.append(repr(value))


def _is_our_builtin(value: Any) -> bool:
    """Python that runs in the compiler."""
    return inspect.isfunction(value) and tl.core.is_builtin(value) and not value.__module__.startswith("triton.")


def _references_of(function: Any) -> dict[str, Any]:
    """The functions and constants that its source names."""
    if id(function) not in _references:
        scope = function.get_capture_scope() if function.fn.__closure__ else function.__globals__
        named: dict[str, Any] = {}
        _resolve(function.parse(), scope, named)
        kept = {
            name: x for name, x in named.items() if isinstance(x, _CONSTANTS) or is_namedtuple(x) or _is_our_builtin(x)
        }
        _references[id(function)] = function, kept
    return _references[id(function)][1]


def _resolve(node: Any, scope: dict[str, Any], named: dict[str, Any]) -> str:
    """Adds the value of each global, and of each attribute of a module or class. Returns the node's name, if any."""
    if type(node) is ast.Name:
        named[node.id] = scope.get(node.id)
        return node.id
    if type(node) is ast.Attribute:
        if isinstance(named.get(owner := _resolve(node.value, scope, named)), ModuleType | type):
            named[name := f"{owner}.{node.attr}"] = getattr(named[owner], node.attr, None)
            return name
    elif type(node) is list or isinstance(node, ast.AST):
        for part in node if type(node) is list else vars(node).values():
            if type(part) not in _ATOMS:
                _resolve(part, scope, named)
    return ""
