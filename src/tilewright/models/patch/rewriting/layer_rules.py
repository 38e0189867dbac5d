"""The rules for code that joins child modules: MLPs, a sum before a norm, and linear layers that share an input."""

from __future__ import annotations

import ast
from typing import Any

from torch import nn

from tilewright.compat import builtin_linear
from tilewright.models.patch import linears, mlps, norms
from tilewright.models.patch.activations import learn_activation
from tilewright.models.patch.plain_layers import is_linear
from tilewright.models.patch.rewriting import flow
from tilewright.models.patch.rewriting.scope import Scope

MLPS = (mlps.gated_mlp, mlps.gated, mlps.merged_mlp, mlps.plain_mlp)
_HALVES = ("chunk(2, dim=-1)", "chunk(2, -1)", "chunk(chunks=2, dim=-1)")

Applied = tuple[ast.expr, ast.expr]  # a callee and its one argument


def applied(node: ast.AST) -> Applied | None:
    match node:
        case ast.Call(callee, [argument], []) if not isinstance(argument, ast.Starred):
            return callee, argument
    return None


def _linear(scope: Scope, node: ast.AST) -> Applied | None:
    return found if (found := applied(node)) and is_linear(scope.value_of(found[0])) else None


def _norm(scope: Scope, node: ast.AST) -> Applied | None:
    if (found := applied(node)) and isinstance(module := scope.value_of(found[0]), nn.Module):
        return None if isinstance(norms.learn_norm(module), str) else found
    return None


def _activation(scope: Scope, node: ast.AST, is_gated: bool = False) -> Applied | None:
    if not isinstance(node, ast.Call) or not callable(act := scope.value_of(node.func)) or len(node.args) != 1:
        return None
    if not isinstance(act, nn.Module) and "lu" not in ast.unparse(node.func).lower() + repr(act).lower():
        return None  # to probe every function would be slow, and each activation of ours ends in "LU"
    if not (found := applied(node)):
        outlined = scope.outline_call(node)
        if outlined is None or len(outlined[1]) != 1:
            return None
        act, found = outlined[0], (scope.name_for(outlined[0]), outlined[1][0])
    form = learn_activation(act)
    return None if isinstance(form, str) or (is_gated and not form.gated) else found


def _mlp(scope: Scope, at: ast.AST, helper: Any, part: str, *args: Any, **kwargs: ast.expr) -> ast.Call:
    scope.found.add(part)
    return scope.call(at, helper, None, *args, **kwargs)


class Mlps(ast.NodeTransformer):
    def __init__(self, scope: Scope) -> None:
        self.scope = scope

    def visit_BinOp(self, node: ast.BinOp) -> ast.AST:
        scope, operands = self.scope, (node.left, node.right)
        for gate_side, up in (operands, operands[::-1]) if isinstance(node.op, ast.Mult) else ():
            if isinstance(up, ast.Name | ast.Call) and (activated := _activation(scope, gate_side, is_gated=True)):
                act, gate = activated
                first, second = _linear(scope, gate), _linear(scope, up)
                is_shared = first and second and isinstance(first[1], ast.Name) and _same(first[1], second[1])
                if first and second and is_shared and gate_side is node.left:
                    return _mlp(scope, node, mlps.gated_mlp, "gated MLP", act, first[0], second[0], first[1])
                in_order = {"gate": gate, "up": up} if gate_side is node.left else {"up": up, "gate": gate}
                return self.generic_visit(_mlp(scope, node, mlps.gated, "gated MLP", act, **in_order))
        return self.generic_visit(node)

    def visit_Call(self, node: ast.Call) -> ast.AST:
        scope = self.scope
        if (activated := _activation(scope, node)) and (projected := _linear(scope, activated[1])):
            return self.generic_visit(_mlp(scope, node, mlps.plain_mlp, "MLP", activated[0], *projected))
        self.generic_visit(node)
        if down := _linear(scope, node):
            inner: Any = down[1]
            if activated := _activation(scope, inner):
                inner = _mlp(scope, inner, mlps.plain_mlp, "MLP", activated[0], None, activated[1])
            if scope.helper_of(inner) in MLPS and isinstance(inner.args[0], ast.Constant):
                inner.args[0] = down[0]
                return inner
        return node


def fuse_merged_gates(scope: Scope, block: flow.Block, following: Any) -> None:
    """`a, b = y.chunk(2, dim=-1)`, and then `act(a) * b` in any order."""
    for index in reversed(range(len(block) - 1)):
        match block[index : index + 2]:
            case [ast.Assign([ast.Tuple([ast.Name(a), ast.Name(b)])], value), user] if whole := _halved(value):
                later = [*block[index + 2 :], *following]
                are_spent = all([flow.is_last_use(x, user, later) and x not in scope.captured for x in (a, b)])
                if are_spent and _fuse_halves(scope, user, whole, a, b):
                    del block[index]


def _halved(node: ast.expr) -> ast.expr | None:
    match node:
        case ast.Call(ast.Attribute(ast.Name("torch"), "chunk"), [whole, *rest], keywords):
            call = ast.Call(ast.Name("chunk"), rest, keywords)
        case ast.Call(ast.Attribute(whole, "chunk"), rest, keywords):
            call = ast.Call(ast.Name("chunk"), rest, keywords)
        case _:
            return None
    return whole if ast.unparse(call) in _HALVES else None


def _fuse_halves(scope: Scope, user: ast.stmt, whole: ast.expr, a: str, b: str) -> bool:
    for node in flow.evaluated(user):
        if (
            isinstance(node, ast.BinOp)
            and isinstance(node.op, ast.Mult)
            and flow.comes_first(node, user, scope.is_inert)
        ):
            for gate_side, up in [(node.left, node.right), (node.right, node.left)]:
                activated = _activation(scope, gate_side, is_gated=True)
                if activated and {ast.unparse(activated[1]), ast.unparse(up)} == {a, b}:
                    operands = *(_linear(scope, whole) or (None, whole)), ast.unparse(up) == b
                    flow.replace(user, node, _mlp(scope, node, mlps.merged_mlp, "gated MLP", activated[0], *operands))
                    return True
    return False


def fuse_sums_into_norms(scope: Scope, block: flow.Block, following: Any) -> None:
    """`h = a + b`, perhaps `residual = h`, and then a statement that begins with `norm(h)`."""
    for index, statement in enumerate(block):
        match statement:
            case ast.Assign([ast.Name(name)], ast.BinOp(left, ast.Add(), right)):
                aliases, rest = [name], block[index + 1 :]
                while rest and (alias := _alias(rest[0], aliases)):
                    aliases, rest = [*aliases, alias], rest[1:]
                for node in flow.evaluated(rest[0]) if rest else ():
                    if (found := _norm(scope, node)) and ast.unparse(found[1]) in aliases:
                        if flow.comes_first(node, rest[0], scope.is_inert):
                            normed = scope.temporary()
                            flow.replace(rest[0], node, ast.Name(normed, ast.Load()))
                            targets = ast.Tuple([ast.Name(x, ast.Store()) for x in (normed, name)], ast.Store())
                            statement.targets, statement.value = [targets], _add_norm(scope, node, left, right, True)
                        break


def _alias(statement: ast.stmt, names: list[str]) -> str | None:
    match statement:
        case ast.Assign([ast.Name(alias)], ast.Name(name)) if name in names:
            return alias
    return None


def _add_norm(scope: Scope, norm_call: Any, a: ast.expr, b: ast.expr, returns_sum: bool) -> ast.Call:
    scope.found.add("residual and norm")
    return scope.call(norm_call, norms.add_norm, norm_call.func, a, b, returns_sum)


class Sums(ast.NodeTransformer):
    """`norm(a + b)`, and `residual + mlp(x)`."""

    def __init__(self, scope: Scope) -> None:
        self.scope = scope

    def visit_Call(self, node: ast.Call) -> ast.AST:
        match _norm(self.scope, node):
            case (_, ast.BinOp(left, ast.Add(), right)):
                node = _add_norm(self.scope, node, left, right, False)
        return self.generic_visit(node)

    def visit_BinOp(self, node: ast.BinOp) -> ast.AST:
        self.generic_visit(node)
        called = applied(node.right) if isinstance(node.op, ast.Add) else None
        if called and mlps.takes_residual(self.scope.value_of(called[0])):
            return self.scope.call(node, mlps.add_mlp, node.left, *called)
        return node


def join_linears(scope: Scope, block: flow.Block, following: Any) -> None:
    """Layers that take one variable, such as Q, K and V, all run where the first one did."""
    groups: dict[str, list[tuple[ast.stmt, ast.Call]]] = {}
    for statement in [*block, ast.Pass()]:
        for node in flow.evaluated(statement):
            if (found := _linear(scope, node)) and isinstance(found[1], ast.Name) and found[1].id not in scope.captured:
                groups.setdefault(found[1].id, []).append((statement, node))  # type: ignore[arg-type]
        for name in list(groups):
            if _works_in_place(scope, statement) or not _only_describes(statement, name, groups[name]):
                groups[name] = [site for site in groups[name] if site[0] is not statement]
                _join(scope, groups.pop(name))
            elif name in flow.written(statement):
                _join(scope, groups.pop(name))


def _works_in_place(scope: Scope, statement: ast.stmt) -> bool:
    """It may then change any tensor, through another name."""
    for call in [node for node in ast.walk(statement) if isinstance(node, ast.Call)]:
        has_flag = getattr(scope.value_of(call.func), "inplace", False) is True
        if has_flag or ast.unparse(call.func).endswith("_") or {x.arg for x in call.keywords} & {"inplace", "out"}:
            return True
    return False


def _only_describes(statement: ast.stmt, name: str, sites: list[tuple[ast.stmt, ast.Call]]) -> bool:
    """Whether a statement cannot change the variable's tensor, since it only projects it or reads its shape."""
    if not isinstance(statement, ast.Assign | ast.Return):
        return False
    if any([isinstance(x, ast.Attribute | ast.Subscript) and type(x.ctx) is ast.Store for x in ast.walk(statement)]):
        return False
    harmless = [x.value for x in ast.walk(statement) if isinstance(x, ast.Attribute) and x.attr in ("shape", "size")]
    return set(flow.reads(statement, name)) <= {*harmless, *[call.args[0] for _, call in sites]}


def _join(scope: Scope, sites: list[tuple[ast.stmt, ast.Call]]) -> None:
    if len(sites) < 2:
        return
    name, first = scope.temporary(), sites[0][1]
    joining = scope.call(first, linears.joined, first.args[0], *[call.func for _, call in sites])
    for statement, call in sites:
        results = ast.Name(name, ast.Load())
        test = ast.NamedExpr(ast.Name(name, ast.Store()), joining) if call is first else results
        popped = ast.Call(ast.Attribute(results, "pop", ast.Load()), [], [])
        flow.replace(statement, call, ast.copy_location(ast.IfExp(test, popped, call), call))


class Linears(ast.NodeTransformer):
    def __init__(self, scope: Scope) -> None:
        self.scope = scope

    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        if self.scope.value_of(node.func) is builtin_linear and not node.keywords:  # as routers call it
            return self.scope.call(node, linears.functional_linear, node.func, *node.args)
        found = _linear(self.scope, node)
        return self.scope.call(node, linears.linear, *found) if found else node


def _same(a: ast.expr, b: ast.expr) -> bool:
    return ast.dump(a) == ast.dump(b)
