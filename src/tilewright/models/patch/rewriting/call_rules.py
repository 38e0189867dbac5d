"""The rules for code that a probe recognises as a whole: attention, its masks, rotary embedding, and routing."""

from __future__ import annotations

import ast
import inspect
from typing import Any

from tilewright.compat import builtin_sdpa
from tilewright.models.patch import attention, expert_adapters, masks, rotary
from tilewright.models.patch.probing.dependencies import out_of_hub_wrapper
from tilewright.models.patch.rewriting import flow, source
from tilewright.models.patch.rewriting.scope import Scope

_LAZY_MASK = "lazy mask"
OCCASIONAL = {_LAZY_MASK, expert_adapters.PART}  # most calls have no use for these parts
_SCORING = {"softmax", "sigmoid", "topk"}
_DELTA_NET_PARAMETERS = {"beta", "conv_state", "activation"}  # each of `delta_net.KERNELS` has one


class Calls(ast.NodeTransformer):
    def __init__(self, scope: Scope) -> None:
        self.scope = scope

    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        callee = self.scope.value_of(node.func)
        if expert_adapters.may_have_adapters(callee) and not expert_adapters.may_have_adapters(self.scope.module):
            self.scope.found.add(expert_adapters.PART)
            node.func = self.scope.call(node, expert_adapters.unmerged, node.func)
            return node
        return self._attention(node, callee) or self._delta_net(node, callee) or self._rotary(node, callee) or node

    def visit_Name(self, node: ast.Name) -> ast.AST:
        """A function that creates a mask may be put in a variable before it is called."""
        if not (self.scope.found.lazy_masks and masks.creates_mask(self.scope.value_of(node))):
            return node
        self.scope.found.add(_LAZY_MASK)
        return self.scope.call(node, masks.lazily, node)

    def _through(self, helper: Any, part: str, node: ast.Call) -> ast.Call:
        self.scope.found.add(part)
        call = self.scope.call(node, helper, node.func, *node.args)
        call.keywords = node.keywords
        return call

    def _attention(self, node: ast.Call, callee: Any) -> ast.Call | None:
        scope = self.scope
        if callee is builtin_sdpa:
            return self._through(attention.sdpa, "attention", node)
        if not (
            isinstance(node.func, ast.Name) and len(node.args) > 3 and ast.unparse(node.args[0]) == scope.self_name
        ):
            return None
        functions = [callee]
        if callee is None:  # a variable, which holds transformers' sdpa function or the model's eager one
            named = [scope.value_of(x) for x in ast.walk(scope.tree) if isinstance(x, ast.Name)]
            functions = [x["sdpa"] for x in named if hasattr(x, "get_interface")]
            functions += [x for x in named if functions and len(_parameters(x)) > 5]
        forms = [attention.ATTENTION_FUNCTIONS.learn(function, scope.module) for function in functions]
        if all([isinstance(form, str) for form in forms]):
            if forms:
                scope.found.misses["attention"] = str(forms[-1])
            return None
        scope.found.lessons += [(attention.ATTENTION_FUNCTIONS, function) for function in functions]
        return self._through(attention.attend, "attention", node)

    def _delta_net(self, node: ast.Call, callee: Any) -> ast.Call | None:
        if _DELTA_NET_PARAMETERS.isdisjoint(_parameters(callee)):
            return None
        from tilewright.models.patch import delta_net  # only a model that may need its kernels imports them

        kernel = next((x for x in delta_net.KERNELS if x.parameters <= {*_parameters(callee)}), None)
        if kernel is None:
            return None
        if isinstance(form := kernel.recognizer.learn(callee), str):
            self.scope.found.misses[kernel.description] = form
            return None
        return self._through(kernel, kernel.description, node)

    def _rotary(self, node: ast.Call, callee: Any) -> ast.Call | None:
        if not any([word in name for name in _parameters(callee) for word in ("cos", "freqs")]):
            return None
        outlined = self.scope.outline_call(node)
        if outlined is None or not 2 <= len(outlined[1]) <= 4:
            form: Any = "it takes more than tensors and constants"
        elif self._is_viewed(node):
            form = "its result is viewed, which needs the stock layout"
        elif not isinstance(form := rotary.ROTARIES.learn(outlined[0]), str):
            self.scope.found.add("rotary embedding")
            return self.scope.call(node, rotary.rotary, self.scope.name_for(outlined[0]), *outlined[1])
        self.scope.found.misses["rotary embedding"] = form
        return None

    def _is_viewed(self, call: ast.Call) -> bool:
        nodes = list(ast.walk(self.scope.tree))
        results = {name for x in nodes if isinstance(x, ast.Assign) and x.value is call for name in flow.written(x)}
        views = [x for x in nodes if isinstance(x, ast.Attribute) and x.attr == "view" and x.lineno >= call.lineno]
        return any([x.value is call or ast.unparse(x.value) in results for x in views])


def _parameters(function: Any) -> tuple[str, ...]:
    function = out_of_hub_wrapper(function)
    return function.__code__.co_varnames[: function.__code__.co_argcount] if inspect.isfunction(function) else ()


def fuse_routing(scope: Scope, block: flow.Block, following: Any) -> None:
    """Tries each run of statements that starts at the scores and has a top-k, longest first."""
    _split_casts(block)
    start = next((index for index, statement in enumerate(block) if _attributes([statement]) & _SCORING), len(block))
    for end in range(len(block), start, -1):
        region, later = block[start:end], [*block[end:], *following]
        if not scope.self_name or "topk" not in _attributes(region) or not all(map(_is_plain, region)):
            continue
        inputs = sorted(name for name in scope.locals - {scope.self_name} if flow.is_live(name, region))
        inputs.sort(key=lambda name: not flow.reads(region[0], name))  # the logits, and then a selection bias
        assigned = dict.fromkeys(name for statement in region for name in flow.written(statement))
        outputs = ", ".join(name for name in assigned if flow.is_live(name, later) or name in scope.captured)
        if len(inputs) not in (1, 2) or not outputs:
            continue
        from tilewright.models.patch import routing

        function = scope.outline([scope.self_name, *inputs], [*region, source.parsed(f"return {outputs},", region[-1])])
        if isinstance(form := routing.ROUTERS.learn(function, scope.module), str):
            scope.found.misses.setdefault("router", form)
            continue
        routed, statements = scope.name_for(routing.routed).id, scope.name_for(function).id
        call = f"{routed}({statements}, {scope.self_name}, {', '.join(inputs)})"
        block[start:end] = [source.parsed(f"{outputs}, = {call}", region[0])]
        scope.found.add("router")
        scope.found.lessons.append((routing.ROUTERS, function))
        return


def _split_casts(block: flow.Block) -> None:
    """Gives `.to(x.dtype)` a statement of its own, so that the routing before it does not read `x`."""
    for index, statement in reversed(list(enumerate(block))):
        match statement:
            case ast.Assign([ast.Name(name)], ast.Call(ast.Attribute(value, "to" | "type_as") as method) as cast):
                if _attributes([statement]) & _SCORING and not flow.reads(cast, name):
                    method.value = ast.Name(name, ast.Load())
                    block.insert(index, ast.copy_location(ast.Assign(statement.targets, value), statement))


def _attributes(block: flow.Block) -> set[str]:
    return {node.attr for statement in block for node in ast.walk(statement) if isinstance(node, ast.Attribute)}


def _is_plain(statement: ast.stmt) -> bool:
    kinds = ast.Assign | ast.AugAssign | ast.Expr | ast.If | ast.Raise
    return all([isinstance(x, kinds) for x in ast.walk(statement) if isinstance(x, ast.stmt)])
