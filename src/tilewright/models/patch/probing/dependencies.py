"""Everything that a function can read by name: other functions, constants, and the attributes of its module.

What a probe found holds only while all of these keep their values.
"""

from __future__ import annotations

import dis
import inspect
import logging
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import cached_property, partial
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from tilewright.models.patch.probing.guards import Link, guard

_CONSTANTS = (type(None), bool, int, float, str, torch.dtype, torch.memory_format)
_PURE_PACKAGES = ("torch", "math", "operator", "_operator", "builtins")
_PURE_BUILTINS = {
    *("abs", "all", "any", "bool", "float", "getattr", "hasattr", "int", "isinstance", "len", "list", "max", "min"),
    *("range", "sum", "tuple", "zip", "AssertionError", "NotImplementedError", "RuntimeError", "ValueError"),
}
_WRITES = ("STORE_GLOBAL", "STORE_ATTR", "DELETE_GLOBAL", "DELETE_ATTR", "IMPORT_NAME")
# transformers' glue asks about the platform and the environment, only to choose among equal kernels.
_GLUE, _PLATFORM_QUESTIONS = "transformers.integrations.", "transformers.utils."
_HUB_WRAPPERS = ("transformers.integrations.hub_kernels", "kernels.")


class Dependencies:
    """Those of `function`, when `module` is its `self` or its first argument.

    obstacle: why running it on a few inputs cannot show all that it does, if so.
    settings: the module's plain attributes that it reads, by dotted path.
    tensors, children: the names of the module's tensors and child modules that it reads.
    """

    def __init__(self, function: Any, module: nn.Module | None = None) -> None:
        self.obstacle: str | None = None
        self.settings: dict[str, Any] = {}
        self.tensors: list[str] = []
        self.children: list[str] = []
        self.constants: set[Any] = set()
        self.functions: list[FunctionType] = []
        self._links: dict[tuple[int, str], Link] = {}
        self._unset: set[str] = set()  # setting one of these on the instance would change what is read
        self._names: set[str] = set()
        self._tables: list[Any] = []
        self._visit(function, "it", is_root=True)
        done: set[str] = set()
        while module is not None and (names := self._names - done):
            done |= names
            for name in sorted(names):
                self._visit_attribute(module, name)
        self._visit_tables()
        self.hold_for = guard(self._links.values(), self.settings, self._unset)  # takes a module of the same class

    @cached_property
    def code_is_unchanged(self) -> Callable[[], bool]:
        """Built on first use, since only torch.compile asks for it."""
        return guard(self._links.values())

    def numbers(self) -> list[Any]:
        """The candidates for a form's numeric parameters."""
        values = [*self.settings.values(), *self.constants]
        return list(dict.fromkeys(x for x in values if type(x) in (int, float)))

    def _link(self, owner: Any, name: str, value: Any) -> bool:
        """Returns whether the link is new."""
        is_new = (id(owner), name) not in self._links
        self._links[id(owner), name] = owner, name, value
        return is_new

    def _refuse(self, obstacle: str) -> None:
        self.obstacle = self.obstacle or obstacle

    def _visit(self, value: Any, name: str, is_root: bool = False, in_glue: bool = False) -> None:
        value = out_of_hub_wrapper(value)
        if is_constant(value):
            self.constants.add(value)
        elif isinstance(value, partial):
            for part in (value.func, *value.args, *value.keywords.values()):
                self._visit(part, name)
        elif isinstance(value, FunctionType) and (is_root or _package(value) != "torch"):
            if not ((in_glue or "torchdynamo" in name) and home_of(value).startswith(_PLATFORM_QUESTIONS)):
                self._visit_function(value)
        elif in_glue or isinstance(value, logging.Logger):
            pass
        elif isinstance(value, Mapping) and _package(type(value)) == "transformers":
            self._tables.append(value)
        elif not isinstance(value, FunctionType | BuiltinFunctionType | ModuleType | type):
            self._refuse(f"it uses `{name}`, which may change")
        elif _package(value) not in _PURE_PACKAGES or (
            name.startswith(("is_", "get_", "are_")) and name != "is_tensor"
        ):
            self._refuse(f"it uses `{name}`, which a probe cannot see into")

    def _visit_function(self, function: FunctionType) -> None:
        if function in self.functions:
            return
        self.functions.append(function)
        in_glue, codes = home_of(function).startswith(_GLUE), list(codes_in(function.__code__))
        constants = {x for code in codes for x in code.co_consts if is_constant(x)}
        constants |= {x for x in function.__defaults__ or () if is_constant(x)}
        names = {name for code in codes for name in code.co_names} | {x for x in constants if isinstance(x, str)}
        self.constants |= constants
        self._names |= names
        self._link(function, "__code__", function.__code__)
        if "cuda" in names and not in_glue:
            self._refuse("it depends on the device")

        free = function.__code__.co_freevars
        for name, cell in zip(free, function.__closure__ or ()):
            if name != "__class__":
                self._link(cell, "cell_contents", cell.cell_contents)
                self._visit_named(cell.cell_contents, name, names, in_glue)
        for step in (step for code in codes for step in dis.get_instructions(code)):
            name = step.argval
            if step.opname in _WRITES or (step.opname == "STORE_DEREF" and name in free):
                self._refuse(f"it sets `{name}`")
            elif step.opname == "LOAD_GLOBAL" and name in function.__globals__:
                self._link(function.__globals__, name, function.__globals__[name])
                self._visit_named(function.__globals__[name], name, names, in_glue)
            elif step.opname == "LOAD_GLOBAL" and name not in _PURE_BUILTINS:
                self._refuse(f"it uses `{name}`, which a probe cannot see into")

    def _visit_named(self, value: Any, name: str, names: set[str], in_glue: bool, depth: int = 0) -> None:
        """Of a Python module, such as `torch`, it may read any attribute whose name it mentions."""
        self._visit(value, name, in_glue=in_glue)
        if isinstance(value, ModuleType) and _package(value) in _PURE_PACKAGES and depth < 3:
            for attribute in sorted(names & vars(value).keys()):
                found = vars(value)[attribute]
                if not is_constant(found) and found is not value:
                    self._link(value, attribute, found)
                    self._visit_named(found, attribute, names, in_glue, depth + 1)

    def _visit_attribute(self, module: nn.Module, name: str) -> None:
        """Nothing tells `self.name` from `x.name`, so every name that the module has counts."""
        if name == "training":  # a probe tries both values
            return
        if name in self.constants and name.isidentifier() and not hasattr(module, name):
            self._unset.add(name)  # it may be read as in `hasattr(self, "name")`
        if hasattr(nn.Module, name) or name.startswith("__"):
            return
        if isinstance(method := inspect.getattr_static(type(module), name, None), FunctionType | staticmethod):
            if name in vars(module):
                self._refuse(f"its `{name}` was replaced")
            self._unset.add(name)
            self._link(type(module), name, getattr(type(module), name))
            self._visit(getattr(method, "__func__", method), name, is_root=True)
        elif hasattr(module, name):
            self._visit_setting(getattr(module, name), name, module)

    def _visit_setting(self, value: Any, path: str, module: nn.Module) -> None:
        if isinstance(value, Tensor) and "." not in path:
            self.tensors.append(path)
            self.settings[f"{path}.shape"] = value.shape
        elif isinstance(value, nn.Module):
            self.children.append(path)
            self.settings[f"{path}.__class__"] = type(value)
        elif isinstance(value, partial):
            self.settings |= {f"{path}.{part}": getattr(value, part) for part in ("func", "args", "keywords")}
            self._visit(value, path)
        elif isinstance(value, MethodType) and value.__self__ is module:
            self.settings[f"{path}.__func__"] = value.__func__
            self._visit(value.__func__, path)
        elif is_constant(value) or isinstance(value, FunctionType | BuiltinFunctionType):
            self.settings[path] = value
            self._visit(value, path)
        elif path == "config":
            for name in sorted(self._names):
                if name.isidentifier() and is_constant(found := getattr(value, name, self)):
                    self.settings[f"config.{name}"] = found
        else:
            self.settings[f"{path}.__class__"] = type(value)
            self._refuse(f"it uses `{path}`, which a probe cannot see into")

    def _visit_tables(self) -> None:
        """transformers' ACT2FN maps a name to the class of an activation. A convolution is given "silu"."""
        for table in self._tables:
            for key in [x for x in {"silu", *self.constants} if isinstance(x, str) and x in table]:
                if self._link(table, key, dict.__getitem__(table, key)):
                    self._link(cls := type(table[key]), "forward", cls.forward)
                    self._visit(cls.forward, key, is_root=True)


def is_constant(value: Any) -> bool:
    return isinstance(value, _CONSTANTS) or (isinstance(value, tuple) and all(map(is_constant, value)))


def codes_in(code: CodeType) -> Iterator[CodeType]:
    yield code
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from codes_in(inner)


def home_of(function: Any) -> str:
    """The Python module that defines a function. `__module__` is not reliable, because a wrapper copies it."""
    return function.__globals__.get("__name__", "") if isinstance(function, FunctionType) else ""


def is_from(packages: Collection[str], function: Any, home: Callable[[Any], str] = home_of) -> bool:
    """Whether these packages define it, and each function that it wraps: their decorator may be on a user's."""
    inner = getattr(function, "__wrapped__", None)
    return home(function).partition(".")[0] in packages and (inner is None or is_from(packages, inner, home))


def out_of_hub_wrapper(function: Any) -> Any:
    """transformers wraps some functions, to swap in an optional package's kernel. This is the plain PyTorch one."""
    forward: Any = getattr(type(function), "forward", None)
    if home_of(forward).startswith(_HUB_WRAPPERS):
        function = inspect.getclosurevars(forward).nonlocals.get("func", function)
    return (
        function.__wrapped__ if home_of(function) == _HUB_WRAPPERS[0] and hasattr(function, "__wrapped__") else function
    )


def _package(value: Any) -> str:
    name = value.__name__ if isinstance(value, ModuleType) else home_of(value) or value.__module__
    return (name or "").partition(".")[0]
