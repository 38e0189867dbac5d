"""The order in which statements evaluate their parts, and which variables they read."""

from __future__ import annotations

import ast
import copy
from collections.abc import Callable, Iterator, Sequence

Block = list[ast.stmt]

# Each of these evaluates all of its parts, from first to last.
_STRICT = (ast.Call, ast.keyword, ast.BinOp, ast.UnaryOp, ast.Attribute, ast.Subscript, ast.Tuple, ast.Starred)


def evaluated(statement: ast.stmt) -> Iterator[ast.expr]:
    """The expressions that a simple statement always evaluates, in order. A conditional one is a single step."""

    def steps(node: ast.AST) -> Iterator[ast.expr]:
        if isinstance(node, _STRICT):
            for part in ast.iter_child_nodes(node):
                yield from steps(part)
        if isinstance(node, ast.expr):
            yield node

    if isinstance(statement, ast.Assign | ast.AnnAssign | ast.Return | ast.Expr) and statement.value:
        yield from steps(statement.value)


def reads(node: ast.AST, name: str) -> list[ast.Name]:
    """`x += 1` and `del x` count too."""
    updated = [x.target for x in ast.walk(node) if isinstance(x, ast.AugAssign)]
    names = [x for x in ast.walk(node) if isinstance(x, ast.Name) and x.id == name]
    return [x for x in names if not isinstance(x.ctx, ast.Store) or x in updated]


def written(node: ast.AST) -> list[str]:
    return [x.id for x in ast.walk(node) if isinstance(x, ast.Name) and not isinstance(x.ctx, ast.Load)]


def is_live(name: str, following: Sequence[ast.stmt]) -> bool:
    """Whether the statements may read a variable's present value."""
    for statement in following:
        if isinstance(statement, ast.If):
            if reads(statement.test, name) or is_live(name, statement.body) or is_live(name, statement.orelse):
                return True
        elif reads(statement, name):
            return True
        if is_ended_by(statement, name):
            return False
    return False


def is_last_use(name: str, statement: ast.stmt, following: Sequence[ast.stmt]) -> bool:
    """Whether the statement reads the variable once, and nothing reads that value again."""
    return len(reads(statement, name)) == 1 and (is_ended_by(statement, name) or not is_live(name, following))


def is_ended_by(statement: ast.stmt, name: str) -> bool:
    if isinstance(statement, ast.If):
        return all([any([is_ended_by(x, name) for x in branch]) for branch in (statement.body, statement.orelse)])
    if isinstance(statement, ast.Assign):
        targets = [x for target in statement.targets for x in getattr(target, "elts", [target])]
        return any([isinstance(x, ast.Name) and x.id == name for x in targets])
    return isinstance(statement, ast.Return)


def blocks(block: Block, following: Sequence[ast.stmt] = ()) -> Iterator[tuple[Block, Sequence[ast.stmt]]]:
    """Each list of statements that runs at most once, with those that run after it. The caller may change a list."""
    yield block, following
    for index, statement in enumerate(block):
        if isinstance(statement, ast.If):
            for branch in (statement.body, statement.orelse):
                yield from blocks(branch, [*block[index + 1 :], *following])


def comes_first(use: ast.expr, statement: ast.stmt, is_inert: Callable[[ast.expr], bool]) -> bool:
    """Whether a statement evaluates only inert expressions before `use`, apart from `use`'s own parts."""
    parts = set(ast.walk(use))
    for step in evaluated(statement):
        if step is use:
            return True
        if step not in parts and not is_inert(step):
            return False
    return False


def replace(root: ast.AST, old: ast.AST, new: ast.AST) -> None:
    class Replacer(ast.NodeTransformer):
        def visit(self, node: ast.AST) -> ast.AST:
            return new if node is old else self.generic_visit(node)

    Replacer().visit(root)


def inline_temporaries(
    block: Block, following: Sequence[ast.stmt], is_inert: Callable[[ast.expr], bool], captured: set[str]
) -> None:
    """Turns `h = f(x); y = g(h)` into `y = g(f(x))`, where that runs the same calls in the same order.

    A rule then needs one pattern for all the ways in which its expression can be spread over lines.
    """
    for index in reversed(range(len(block) - 1)):
        match block[index : index + 2]:
            case [ast.Assign(targets=[ast.Name(id=name)], value=value), user] if name not in captured:
                is_spent = is_last_use(name, user, [*block[index + 2 :], *following]) and not written(value)
                if is_spent and comes_first(use := reads(user, name)[0], user, is_inert):
                    replace(user, use, value)
                    del block[index]


def sink_sum_into_branches(block: Block) -> None:
    """Turns `h = a + b; if x is not None: A; B` into two straight paths, so that the sum meets the norm after it."""
    for index in range(len(block) - 1):
        match block[index : index + 2]:
            case [
                ast.Assign([ast.Name(name)], ast.BinOp(ast.Name(), ast.Add(), ast.Name())) as total,
                ast.If(ast.Compare(ast.Name(tested), [ast.Is() | ast.IsNot()], [ast.Constant()])) as choice,
            ] if tested != name:
                rest = block[index + 2 :]
                choice.body = [copy.deepcopy(total), *choice.body, *copy.deepcopy(rest)]
                choice.orelse = [total, *choice.orelse, *rest]
                block[index:] = [choice]
                return
