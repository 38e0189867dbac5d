"""Applies the rules to a forward, and to the methods and helper functions that it calls."""

from __future__ import annotations

import ast
from collections.abc import Callable
from types import FunctionType, MethodType
from typing import Any

from torch import nn

from tilewright.models.patch import mlps, norms
from tilewright.models.patch.dropout import dropout
from tilewright.models.patch.installation import callee, is_patched
from tilewright.models.patch.probing.dependencies import out_of_hub_wrapper
from tilewright.models.patch.rewriting import call_rules, flow, layer_rules, source
from tilewright.models.patch.rewriting.scope import Findings, Scope
from tilewright.runtime.module_calls import note_nothing_to_fuse

_MAX_DEPTH = 2
_JOINING = {"attention", "rotary embedding", "delta rule"}


def rewritten_forward(module: nn.Module, lazy_masks: bool) -> tuple[FunctionType | None, Findings]:
    """The forward is None if no rule applies."""
    found = Findings(lazy_masks)
    return _rewritten(type(module).forward, module, found, 0), found


def _rewritten(stock: Any, module: nn.Module | None, found: Findings, depth: int) -> FunctionType | None:
    function = source.undecorated(stock)
    if function is None or (tree := source.tree_of(function)) is None:
        if not depth:
            found.misses["forward"] = "it has branches and no source, or a decorator that hides it"
        return None
    scope, sites = Scope(function, tree, module, found), found.sites

    flow.sink_sum_into_branches(tree.body)
    _on_blocks(scope, call_rules.fuse_routing)
    call_rules.Calls(scope).visit(tree)
    _on_blocks(scope, _inline_temporaries)
    _on_blocks(scope, layer_rules.fuse_merged_gates)
    layer_rules.Mlps(scope).visit(tree)
    _on_blocks(scope, layer_rules.fuse_sums_into_norms)
    layer_rules.Sums(scope).visit(tree)
    if depth < _MAX_DEPTH:
        _Callees(scope, depth).visit(tree)
    if found.sites == sites:
        return None
    if found.parts.keys() & _JOINING:  # elsewhere each layer's result may have a backward of its own
        _on_blocks(scope, layer_rules.join_linears)
    layer_rules.Linears(scope).visit(tree)

    found.covered |= _children_named(scope)
    takes_residual = not depth and function is stock and _add_residual_keyword(scope)
    _Children(scope).rewrite()
    if not depth and found.parts.keys() <= call_rules.OCCASIONAL:
        tree.body.insert(0, source.parsed(f"{scope.name_for(note_nothing_to_fuse).id}()", tree.body[0]))
    result = source.function_of(tree, function, scope.helpers)
    if takes_residual:
        result.__kwdefaults__ = {**(result.__kwdefaults__ or {}), mlps.RESIDUAL: None}
    return source.decorated_like(stock, result)


def _on_blocks(scope: Scope, rule: Callable[[Scope, flow.Block, Any], None]) -> None:
    for block, following in flow.blocks(scope.tree.body):
        rule(scope, block, following)


def _inline_temporaries(scope: Scope, block: flow.Block, following: Any) -> None:
    flow.inline_temporaries(block, following, scope.is_inert, scope.captured)


def _children_named(scope: Scope) -> set[str]:
    calls = [node for node in ast.walk(scope.tree) if isinstance(node, ast.Call) and scope.helper_of(node)]
    children = [x for call in calls for x in call.args if isinstance(scope.value_of(x), nn.Module)]
    return {x.attr for x in children if isinstance(x, ast.Attribute)}


def _add_residual_keyword(scope: Scope) -> bool:
    """To a forward that returns an MLP's result, so that its parent's sum can join the last product."""
    returns = [node for node in ast.walk(scope.tree) if isinstance(node, ast.Return)]
    if returns != scope.tree.body[-1:] or scope.helper_of(call := returns[0].value) not in layer_rules.MLPS:  # type: ignore[arg-type]
        return False
    scope.tree.args.kwonlyargs.append(ast.arg(mlps.RESIDUAL))
    scope.tree.args.kw_defaults.append(ast.Constant(None))
    call.keywords.append(ast.keyword("residual", ast.Name(mlps.RESIDUAL, ast.Load())))  # type: ignore[union-attr]
    return True


class _Children(ast.NodeTransformer):
    """Reads a child module without `nn.Module.__getattr__`, which takes ten times as long, and calls it directly."""

    def __init__(self, scope: Scope) -> None:
        self.scope, self.table = scope, ""

    def rewrite(self) -> None:
        tree = self.scope.tree
        if [x.arg for x in ast.walk(tree) if isinstance(x, ast.arg)].count(self.scope.self_name or "") > 1:
            return  # an inner function has a `self` of its own
        tree.body = [self.visit(statement) for statement in tree.body]
        if self.table:
            tree.body.insert(0, source.parsed(f"{self.table} = {self.scope.self_name}._modules", tree.body[0]))

    def visit_Call(self, node: ast.Call) -> ast.AST:
        child = self.scope.value_of(node.func)
        self.generic_visit(node)
        helper = norms.call_norm if norms.is_fused_norm(child) else dropout if type(child) is nn.Dropout else None
        if helper and (operands := layer_rules.applied(node)):
            return self.scope.call(node, helper, *operands)
        if isinstance(child, nn.Module) and is_patched(child):
            node.func = self.scope.call(node, callee, node.func)
        return node

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        module, owner, name = self.scope.module, self.scope.self_name, node.attr
        if module is None or getattr(node.value, "id", "") != owner or not isinstance(node.ctx, ast.Load):
            return self.generic_visit(node)
        is_child = name in module._modules and not hasattr(type(module), name)
        if not is_child or type(module).__getattr__ is not nn.Module.__getattr__:
            return node
        children = self.table = self.table or self.scope.temporary()
        return source.parsed(f"{children}[{name!r}] if {name!r} in {children} else {owner}.{name}", node).value


class _Callees(ast.NodeTransformer):
    """A rewritten copy of a method or of a function from the same file runs while the original is still in place."""

    def __init__(self, scope: Scope, depth: int) -> None:
        self.scope, self.depth = scope, depth

    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        scope, called = self.scope, self.scope.value_of(node.func)
        is_method = isinstance(called, MethodType) and called.__self__ is scope.module
        stock = called.__func__ if is_method else called
        function = source.undecorated(plain := out_of_hub_wrapper(stock))
        if function is None or (not is_method and function.__globals__ is not scope.function.__globals__):
            return node
        if fused := _rewritten(plain, scope.module if is_method else None, scope.found, self.depth + 1):
            choose = _method_or_fused if is_method else _function_or_fused
            node.func = scope.call(node, choose, node.func, scope.name_for(stock), scope.name_for(fused))
        return node


def _function_or_fused(called: Any, stock: Any, fused: Any) -> Any:
    return fused if called is stock else called


def _method_or_fused(called: Any, stock: Any, fused: Any) -> Any:
    return fused.__get__(called.__self__) if getattr(called, "__func__", None) is stock else called
