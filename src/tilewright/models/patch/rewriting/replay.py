"""Writes out a function that has no source, such as one typed at a prompt, if it has no branch.

It runs on stand-ins for its arguments and globals, and each operation on one of them adds a statement.
"""

from __future__ import annotations

import ast
import dis
import inspect
import sys
from collections.abc import Callable, Iterator
from types import CodeType, FunctionType
from typing import Any

# Every other instruction might act on a stand-in without being seen, as `is` does.
_RECORDABLE = (
    *("RESUME", "NOP", "PUSH_NULL", "PRECALL", "KW_NAMES", "POP_TOP", "RETURN_VALUE", "UNPACK_SEQUENCE"),
    *("LOAD_FAST", "LOAD_CONST", "LOAD_SMALL_INT", "LOAD_GLOBAL", "LOAD_ATTR", "LOAD_METHOD", "STORE_FAST"),
    *("CALL", "BINARY_OP", "BINARY_SUBSCR", "BINARY_SLICE", "UNARY_NEGATIVE", "BUILD_TUPLE", "BUILD_SLICE"),
)
_OPERATORS = {"add": "+", "sub": "-", "mul": "*", "truediv": "/", "floordiv": "//", "matmul": "@", "pow": "**"}


def replayed(code: CodeType) -> ast.FunctionDef | None:
    steps = list(dis.get_instructions(code))
    takes_more = code.co_kwonlyargcount or code.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS)
    if takes_more or not all([x.opname.startswith(_RECORDABLE) and not x.argrepr.endswith("=") for x in steps]):
        return None
    lines: list[str] = []
    parameters = code.co_varnames[: code.co_argcount]
    names = {x.argval: _StandIn(x.argval, lines) for x in steps if x.opname == "LOAD_GLOBAL"}
    try:
        lines.append(f"return {FunctionType(code, names)(*[_StandIn(name, lines) for name in parameters])!r}")
        tree: Any = ast.parse(f"def forward({', '.join(parameters)}):\n " + "\n ".join(lines)).body[0]
    except (TypeError, SyntaxError):
        return None
    for node in ast.walk(tree):
        node.lineno = node.end_lineno = code.co_firstlineno  # type: ignore[attr-defined]
        node.col_offset = node.end_col_offset = 0  # type: ignore[attr-defined]
    return None if "super" in names else tree


class _StandIn:
    """Its `repr` is an expression for the value that it stands for."""

    def __init__(self, text: str, lines: list[str]) -> None:
        self.__text, self.__lines = text, lines

    def __repr__(self) -> str:
        return self.__text

    def __assigned(self, expression: str) -> _StandIn:
        self.__lines.append(f"{(name := f'_value_{len(self.__lines)}')} = {expression}")
        return _StandIn(name, self.__lines)

    def __getattr__(self, name: str) -> _StandIn:
        """It is read where it is used, so that the rules can tell what is being called."""
        return _StandIn(f"{self}.{name}", self.__lines)

    def __call__(self, /, *args: Any, **kwargs: Any) -> _StandIn:
        return self.__assigned(f"{self}({', '.join([*map(repr, args), *[f'{k}={x!r}' for k, x in kwargs.items()]])})")

    def __getitem__(self, index: Any) -> _StandIn:
        return self.__assigned(f"{self}[{index!r}]")

    def __neg__(self) -> _StandIn:
        return self.__assigned(f"-{self}")

    def __iter__(self) -> Iterator[_StandIn]:
        """Only the instruction that unpacks it knows its length."""
        frame = sys._getframe(1)
        step = next(x for x in dis.get_instructions(frame.f_code) if x.offset == frame.f_lasti)
        if step.opname != "UNPACK_SEQUENCE":
            raise TypeError("its length is unknown")
        names = [f"_value_{len(self.__lines)}_{index}" for index in range(step.argval)]
        self.__lines.append(f"{', '.join(names)}, = {self}")
        return iter([_StandIn(name, self.__lines) for name in names])

    @staticmethod
    def _operator(template: str) -> Callable[[_StandIn, Any], _StandIn]:
        return lambda self, other: self.__assigned(template.format(self, other))


for _name, _symbol in _OPERATORS.items():
    setattr(_StandIn, f"__{_name}__", _StandIn._operator(f"{{0!r}} {_symbol} ({{1!r}})"))
    setattr(_StandIn, f"__r{_name}__", _StandIn._operator(f"({{1!r}}) {_symbol} {{0!r}}"))
