"""Turns a function into a syntax tree, and a changed tree back into a function."""

from __future__ import annotations
import __future__

import ast
import dis
import inspect
import linecache
import pickle
from collections.abc import Mapping
from functools import lru_cache
from tokenize import TokenError
from types import CellType, CodeType, FunctionType
from typing import Any

from tilewright.models.patch.probing.dependencies import codes_in
from tilewright.models.patch.rewriting.replay import replayed

# How a call is set up depends on the rest of its file, and a jump's distance on that.
_CALL_SETUP = ("PUSH_NULL", "EXTENDED_ARG", "NOP")
_SEES_LOCALS = {"locals", "vars", "eval", "exec", "_getframe", "currentframe"}


def tree_of(function: FunctionType) -> ast.FunctionDef | None:
    return pickle.loads(pickle.dumps(_tree_of(function.__code__)))  # a deep copy, five times as quick


@lru_cache(maxsize=512)
def _tree_of(code: CodeType) -> ast.FunctionDef | None:
    return None if _SEES_LOCALS.intersection(code.co_names) else _from_source(code) or replayed(code)


def _from_source(code: CodeType) -> ast.FunctionDef | None:
    """Returns None if there is no source, or if that is not the code which is running."""
    try:
        lines, first_line = _source_lines(code), code.co_firstlineno
        indented = lines[0][0].isspace()
        statement: Any = ast.parse("if True:\n" * indented + "".join(lines)).body[0]
    except (IndexError, OSError, SyntaxError, TokenError):
        return None
    tree = ast.increment_lineno(statement.body[0] if indented else statement, first_line - 1 - indented)
    if not isinstance(tree, ast.FunctionDef) or _instructions(_compiled(tree, code, [])) != _instructions(code):
        return None
    tree.decorator_list, tree.returns = [], None
    return tree


def _source_lines(code: CodeType) -> list[str]:
    """`inspect.getsourcelines` would first search every loaded module for the code's file."""
    linecache.checkcache(code.co_filename)
    lines = linecache.getlines(code.co_filename)[code.co_firstlineno - 1 :]
    return inspect.getblock(lines) if lines else inspect.getsourcelines(code)[0]


def parsed(text: str, at: ast.AST) -> Any:
    """One statement, which a traceback shows at the place of `at`."""
    statement = ast.parse(text).body[0]
    for node in ast.walk(statement):
        ast.copy_location(node, at)
    return statement


def function_of(tree: ast.FunctionDef, original: FunctionType, helpers: Mapping[str, Any]) -> FunctionType:
    """It shares the original's globals and closure, so it sees whatever is replaced there later."""
    code = _compiled(tree, original.__code__, list(helpers))
    cells = dict(zip(original.__code__.co_freevars, original.__closure__ or ()))
    cells |= {name: CellType(helper) for name, helper in helpers.items()}
    return _copy_of(original, code, tuple(cells[name] for name in code.co_freevars))


def undecorated(function: Any) -> FunctionType | None:
    """The innermost function, if each decorator around it holds the next in its closure."""
    while isinstance(function, FunctionType) and (inner := getattr(function, "__wrapped__", None)):
        function = inner if any([_holds(cell, inner) for cell in function.__closure__ or ()]) else None
    return function if isinstance(function, FunctionType) else None


def decorated_like(original: Any, function: FunctionType) -> FunctionType:
    """Puts copies of the original's decorators around a function."""
    if not hasattr(original, "__wrapped__"):
        return function
    return with_inner(original, decorated_like(original.__wrapped__, function))


def with_inner(wrapper: Any, inner: Any) -> FunctionType:
    """A copy of a decorator's wrapper that calls another function."""
    cells = tuple(CellType(inner) if _holds(cell, wrapper.__wrapped__) else cell for cell in wrapper.__closure__)
    return _copy_of(wrapper, wrapper.__code__, cells)


def _holds(cell: CellType, value: Any) -> bool:
    return cell != CellType() and cell.cell_contents is value


def _copy_of(original: FunctionType, code: CodeType, closure: tuple[CellType, ...]) -> FunctionType:
    function = FunctionType(code, original.__globals__, original.__name__, original.__defaults__, closure)
    function.__kwdefaults__ = original.__kwdefaults__
    return function


def _compiled(tree: ast.FunctionDef, original: CodeType, helpers: list[str]) -> CodeType:
    """The scopes around it give it the same free variables, private names and `super()`. Nothing is run."""
    scopes = original.co_qualname.split(".")
    owner = next((name for name in reversed(scopes[:-1]) if name.isidentifier()), "_")
    free = [name for name in original.co_freevars if name != "__class__"] + helpers
    text = f"def outer({', '.join(free)}):\n global {owner if owner not in free else '_'}\n class {owner}: pass"
    module: Any = ast.parse(text)
    module.body[0].body[1].body = [tree]
    flags = original.co_flags & __future__.annotations.compiler_flag
    code = compile(ast.fix_missing_locations(module), original.co_filename, "exec", flags, dont_inherit=True)
    found = next(inner for inner in list(codes_in(code))[3:] if inner.co_name == tree.name)
    return found.replace(co_qualname=original.co_qualname)


def _instructions(code: CodeType) -> list[tuple[str, Any]]:
    return [
        (step.opname.replace("METHOD", "ATTR"), None if step.opcode in dis.hasjrel else step.argval)
        for inner in codes_in(code)
        for step in dis.get_instructions(inner)
        if step.opname not in _CALL_SETUP and not isinstance(step.argval, CodeType)
    ]
