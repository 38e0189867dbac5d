"""Identifies the GEMM kernel's code, so that a stored timing is trusted only for the code that was timed."""

from __future__ import annotations

import ast
import builtins
import hashlib
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

import triton.language as tl
from triton.runtime.jit import JITFunction

from tilewright.kernels.gemm.kernel import gemm, tilewright_gemm_sum

# These names count by their spelling. Any other counts by the order in which it first appears.
_LANGUAGE_NAMES: dict[type, set[str]] = {ast.Name: {*dir(builtins)}, ast.Attribute: {*dir(tl), *dir(tl.tensor)}}


@cache
def kernel_revision() -> str:
    """The Gluon kernel counts by its files, which spares importing it."""
    here = Path(__file__).parent
    files = [*sorted(here.glob("hopper/*.py")), here.parent / "lang" / "hopper.py"]
    return code_digest(gemm, tilewright_gemm_sum, modules=[ast.parse(path.read_bytes()) for path in files])


def code_digest(*kernels: Any, modules: Sequence[ast.Module] = ()) -> str:
    """A digest of the kernels and their callees. Comments, docstrings, formatting and renames do not change it."""
    functions, numbers, words = [*kernels, *modules], {}, []  # type: list[Any], dict[str, int], list[Any]
    for function in functions:  # the list grows as callees are found
        tree, scope = (function, {}) if type(function) is ast.Module else (function.parse(), function.__globals__)
        for node in _nodes(tree):
            name = getattr(node, "id", None) or getattr(node, "attr", None) or getattr(node, "arg", "")
            value = _value_of(node, scope)
            if isinstance(value, JITFunction) and not any([value is known for known in functions]):
                functions.append(value)
            constant = repr(value) if isinstance(node, ast.Constant) or isinstance(value, tl.constexpr) else ""
            spelling = name if name in _LANGUAGE_NAMES.get(type(node), ()) else numbers.setdefault(name, len(numbers))
            words.append((type(node).__name__, spelling, constant))
    return hashlib.sha256(repr(words).encode()).hexdigest()[:16]


def _value_of(node: ast.AST, scope: dict[str, Any]) -> Any:
    """Returns what a constant, a global or a module's attribute stands for. Triton's own code is not followed."""
    if isinstance(node, ast.Attribute):
        module = _value_of(node.value, scope)
        is_followed = isinstance(module, ModuleType) and module.__name__.partition(".")[0] != "triton"
        return getattr(module, node.attr, None) if is_followed else None
    return scope.get(node.id) if isinstance(node, ast.Name) else getattr(node, "value", None)


def _nodes(tree: ast.AST) -> Iterator[ast.AST]:
    """Depth first, without docstrings."""
    if not (isinstance(tree, ast.Expr) and isinstance(tree.value, ast.Constant)):
        yield tree
        for child in ast.iter_child_nodes(tree):
            yield from _nodes(child)
