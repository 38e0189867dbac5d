"""Finds the globals and closure variables that launch code reads. A replay is valid only while they stay the same."""

from __future__ import annotations

import builtins
import dis
from collections.abc import Callable, Iterator
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from tilewright.compat import builtin_functions
from tilewright.custom.kernel_op import gluon_types
from tilewright.custom.kernel_op.interception import host_functions

_LIBRARIES = ("torch", "triton", "math", "operator", "itertools", "functools")
_IMMUTABLE = (type(None), int, float, str, bytes, range, torch.dtype, torch.memory_format, tl.dtype, tl.constexpr)
# These depend only on their arguments. torch's operators pass too, because the trace checks each call to one.
_PURE = (
    *(triton.cdiv, triton.next_power_of_2, tl.constexpr, TensorDescriptor),
    *(torch.Tensor, torch.Size, torch.finfo, torch.iinfo, torch.get_default_dtype),
    *(torch.cuda.device, torch.cuda.get_device_properties, torch.cuda.get_device_capability),
    *(abs, all, any, bool, dict, divmod, enumerate, filter, float, int, isinstance, len, list, map, max, min),
    *(next, pow, range, reversed, round, set, slice, sorted, str, sum, tuple, zip),
)
_PURE_MODULES = ("math", "operator", "_operator", "itertools", "_functools")
_SETTING = (type(None), int, str)
_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD")
_SAME_OBJECT = "IS_OP on two variables"
_MISSING = object()
_Use = tuple[str, Any, list[str]]  # an instruction, its name, and the attributes that are then taken of it


class OutsideReads:
    """Scans the bytecode of a function, and of the functions and hooks that it names, without running any of it."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.obstacle: str | None = None  # why it can never be replayed
        self.bindings: list[tuple[Any, str, Any]] = []  # a namespace, a name, and the value that it must keep
        self._seen: set[int] = set()
        self._check(function.__name__, function)

    def _check(self, name: str, value: Any) -> None:
        if isinstance(value, _IMMUTABLE) or id(value) in self._seen or _is_pure(value):
            return
        self._seen.add(id(value))
        if isinstance(value, tuple | frozenset):
            parts = list(value)
        elif isinstance(value, FunctionType) and not _in_a_library(value.__module__) and not _has_state(value):
            parts = [*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()]
            self._scan(value)
        elif (hooks := host_functions(value)) is not None:
            parts = hooks
        else:
            self.obstacle = self.obstacle or f"it uses {name}, which a replay would not follow"
            return
        for part in parts:
            self._check(name, part)

    def _scan(self, function: FunctionType) -> None:
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or ()))
        for operation, name, attributes in _uses(function.__code__):
            if operation in ("STORE_GLOBAL", "IMPORT_NAME") or (operation == "STORE_DEREF" and name in cells):
                self.obstacle = self.obstacle or f"it {'imports' if 'IMPORT' in operation else 'assigns to'} {name}"
            elif operation == _SAME_OBJECT:  # a plan's key does not say whether two arguments are one tensor
                self.obstacle = self.obstacle or "it compares two variables by `is`"
            elif operation == "LOAD_GLOBAL" and name.isidentifier():  # pytest's rewritten asserts load other names
                self._follow(function.__globals__, name, attributes)
            elif operation == "LOAD_DEREF" and name in cells:
                self._follow(_Cell(cells[name]), name, attributes)

    def _follow(self, namespace: Any, name: str, attributes: list[str]) -> None:
        value = namespace.get(name, _MISSING)
        if value is _MISSING:
            self._check(name, getattr(builtins, name, _MISSING))
        elif isinstance(value, ModuleType) and _in_a_library(value.__name__):
            while attributes and isinstance(value, ModuleType):
                name, value = f"{value.__name__}.{attributes[0]}", getattr(value, attributes.pop(0), _MISSING)
            if name.startswith("torch.") and not name.startswith("torch.version") and isinstance(value, _SETTING):
                value = _MISSING  # a setting, such as torch.backends.cudnn.allow_tf32
            self._check(name, value)
        else:
            if not any([namespace is known and name == key for known, key, _ in self.bindings]):
                self.bindings.append((namespace, name, value))
            if isinstance(value, ModuleType) and attributes:
                self._follow(vars(value), attributes[0], attributes[1:])
            else:
                self._check(name, value)


class _Cell:
    """Lets a closure variable be read like a dict of globals."""

    def __init__(self, cell: Any) -> None:
        self._cell = cell

    def get(self, name: str, default: Any = None) -> Any:
        try:
            return self._cell.cell_contents
        except ValueError:
            return default


def _uses(code: CodeType) -> Iterator[_Use]:
    """Yields each instruction with the attribute loads that follow it, for nested functions too."""
    uses: list[_Use] = []
    for instruction in dis.get_instructions(code):
        if instruction.opname in _ATTRIBUTE_LOADS:
            uses[-1][2].append(instruction.argval)
        elif instruction.opname == "IS_OP" and _may_be_tensors(*uses[-2:]):
            uses.append((_SAME_OBJECT, "", []))
        elif instruction.opname != "EXTENDED_ARG":
            uses.append((instruction.opname, instruction.argval, []))
    yield from uses
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _uses(constant)


def _may_be_tensors(before: _Use, last: _Use) -> bool:
    """Whether both sides of an `is` may be tensors. A constant, a global or an attribute such as a dtype is not one."""
    is_one_variable = last[0].startswith("LOAD_") and isinstance(last[1], str)  # Python 3.13 loads two at once
    sides = [before, last] if is_one_variable else [last]
    return not any([taken or operation in ("LOAD_CONST", "LOAD_GLOBAL") for operation, _, taken in sides])


def _is_pure(value: Any) -> bool:
    if any([value is pure for pure in _PURE]) or (isinstance(value, type) and issubclass(value, Exception)):
        return True
    if gluon_types.is_layout(type(value)):
        return True
    if isinstance(value, type) and (gluon_types.is_layout(value) or gluon_types.is_descriptor(value)):
        return True
    if isinstance(value, type | BuiltinFunctionType) and value.__module__ in _PURE_MODULES:
        return True
    if isinstance(value, type) and value.__bases__ == (tuple,) and hasattr(value, "_fields"):  # a NamedTuple class
        return all([name.startswith("_") or name in value._fields for name in vars(value)])
    name = getattr(value, "__name__", None)
    return isinstance(name, str) and getattr(builtin_functions, name, _MISSING) is value


def _in_a_library(module: str | None) -> bool:
    return (module or "").partition(".")[0] in _LIBRARIES


def _has_state(function: FunctionType) -> bool:
    return bool(vars(function).keys() - {"__wrapped__"})
