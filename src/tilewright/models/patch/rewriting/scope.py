"""One function that is being rewritten: what its names stand for now, and what has been fused in it."""

from __future__ import annotations

import ast
import copy
import inspect
from collections.abc import Sequence
from types import FunctionType, MethodType, ModuleType
from typing import Any

from torch import nn

from tilewright.models.patch.probing.recognizer import Recognizer
from tilewright.models.patch.rewriting import flow, source

_outlined: dict[tuple[FunctionType, str], FunctionType] = {}  # so that patching again finds them already probed


class Findings:
    """What the rules found in a forward, and in the functions that it calls."""

    def __init__(self, lazy_masks: bool) -> None:
        self.lazy_masks = lazy_masks  # whether to look for the functions that create them
        self.parts: dict[str, None] = {}  # the fused ones' descriptions, in order
        self.misses: dict[str, str] = {}  # why a part that looks like one of ours was left
        self.covered: set[str] = set()  # the children that the fused parts run
        self.lessons: list[tuple[Recognizer[Any], Any]] = []  # functions whose form depends on the module's settings
        self.sites = 0

    def add(self, part: str) -> None:
        self.parts[part] = None
        self.sites += 1


class Scope:
    def __init__(
        self, function: FunctionType, tree: ast.FunctionDef, module: nn.Module | None, found: Findings
    ) -> None:
        self.function, self.tree, self.found = function, tree, found
        self.helpers: dict[str, Any] = {}
        code = function.__code__
        self.locals = {*code.co_varnames, *code.co_cellvars, *flow.written(tree)}
        declared = [
            name for node in ast.walk(tree) if isinstance(node, ast.Global | ast.Nonlocal) for name in node.names
        ]
        self.captured = {*code.co_cellvars, *declared}  # another function may read one of these at any time
        first = code.co_varnames[0] if code.co_argcount else None
        self.self_name = first if module is not None and first not in flow.written(tree) else None
        self.module = module

    def value_of(self, node: ast.expr) -> Any:
        """Of a global, a child module or a method, or None. It only guides the rules, whose helpers look again."""
        match node:
            case ast.Name(name) if name == self.self_name:
                return self.module
            case ast.Name(name) if name not in self.locals:
                return self.function.__globals__.get(name)
            case ast.Attribute(owner, name) if isinstance(found := self.value_of(owner), ModuleType):
                return vars(found).get(name)
            case ast.Attribute(owner, name) if isinstance(found := self.value_of(owner), nn.Module):
                value = found._modules.get(name) if name in found._modules else vars(found).get(name)
                method = inspect.getattr_static(type(found), name, None)
                return MethodType(method, found) if value is None and isinstance(method, FunctionType) else value
        return None

    def is_inert(self, node: ast.expr) -> bool:
        """Whether it gives the same value, and does the same, before and after any call."""
        if isinstance(node, ast.Name):
            return node.id not in self.captured
        value = self.value_of(node)
        return isinstance(node, ast.Constant) or callable(value) or isinstance(value, ModuleType)

    def name_for(self, helper: Any) -> ast.Name:
        name = next((name for name, known in self.helpers.items() if known is helper), None)
        name = name or f"_tilewright_{getattr(helper, '__name__', 'helper')}_{len(self.helpers)}"
        self.helpers[name] = helper
        return ast.Name(name, ast.Load())

    def call(self, at: ast.AST, helper: Any, *args: Any, **kwargs: ast.expr) -> ast.Call:
        """A call of one of our functions, which a traceback shows at the line of the code that it replaces."""
        operands = [x if isinstance(x, ast.expr) else ast.Constant(x) for x in args]
        call = ast.Call(self.name_for(helper), operands, [ast.keyword(name, x) for name, x in kwargs.items()])
        return ast.copy_location(call, at)

    def helper_of(self, node: ast.AST) -> Any:
        return (
            self.helpers.get(node.func.id) if isinstance(node, ast.Call) and isinstance(node.func, ast.Name) else None
        )

    def temporary(self) -> str:
        self.locals.add(name := f"_tilewright_{len(self.locals)}")
        return name

    def outline(self, parameters: Sequence[str], body: flow.Block) -> FunctionType:
        """Some of the function's code as a function of its own, which can be probed."""
        tree: Any = ast.parse(f"def {self.tree.name}({', '.join(parameters)}): pass").body[0]
        for node in ast.walk(tree):
            ast.copy_location(node, self.tree)
        tree.body = copy.deepcopy(body)
        if (key := (self.function, ast.dump(tree))) not in _outlined:
            _outlined[key] = function = source.function_of(tree, self.function, {})
            function.__defaults__ = function.__kwdefaults__ = None
        return _outlined[key]

    def outline_call(self, call: ast.Call) -> tuple[FunctionType, list[ast.expr]] | None:
        """A function that makes this call with its constant arguments, and the other arguments, which it takes."""
        inner, operands = copy.deepcopy(call), list[ast.expr]()
        if any([isinstance(x, ast.Starred) for x in call.args]) or not all([x.arg for x in call.keywords]):
            return None
        if self.self_name and flow.reads(call.func, self.self_name):
            return None

        def parameter(argument: ast.expr, original: ast.expr) -> ast.expr:
            if isinstance(argument, ast.Constant):
                return argument
            operands.append(original)
            return ast.Name(f"_operand_{len(operands)}", ast.Load())

        inner.args = list(map(parameter, inner.args, call.args))
        for keyword, original in zip(inner.keywords, call.keywords):
            keyword.value = parameter(keyword.value, original.value)
        names = [f"_operand_{number + 1}" for number in range(len(operands))]
        return self.outline(names, [ast.copy_location(ast.Return(inner), call)]), operands
