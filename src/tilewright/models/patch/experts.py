"""The fused forwards of experts: those on transformers' interface, and blocks that run every expert on every token."""

from __future__ import annotations

import inspect
from types import FunctionType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from tilewright.models.patch import fp8
from tilewright.models.patch.activations import activation_of, learn_activation
from tilewright.models.patch.installation import Fused, bare_forward
from tilewright.models.patch.plain_layers import is_linear
from tilewright.models.patch.probing.dependencies import home_of
from tilewright.models.patch.probing.probe import ARITHMETIC, Mismatch, Probe, agree
from tilewright.models.patch.probing.recognizer import Recognizer
from tilewright.models.patch.serving import UNMEASURED, fused_forward, is_altered, unserved, uses_our_products
from tilewright.runtime.module_calls import note_fused, note_stock

_INTERFACE = "transformers.integrations.moe"


def interface_forward(module: nn.Module, in_fp8: bool = False) -> Fused | None:
    """Such a class has declared its layout to transformers, for any implementation to use."""
    stock = type(module).forward
    if type(stock) is not FunctionType or home_of(stock) != _INTERFACE:
        return None
    interface = inspect.getclosurevars(stock).nonlocals.get("experts_interface")
    if interface is not stock.__globals__["ALL_EXPERTS_FUNCTIONS"]:
        return None
    from tilewright.models.experts import run_experts

    homes = "transformers.integrations.", "tilewright."
    known = {name: function for name, function in interface.items() if home_of(function).startswith(homes)}

    def serve(self: Any, args: Any, kwargs: Any, updates: Any = None) -> Tensor | str:
        name = self.config._experts_implementation
        if name not in (None, "eager") and (name not in known or interface[name] is not known[name]):
            return f"its implementation, {name!r}, is not one of transformers'"
        if len(args) != 3 or kwargs:
            return "it was not given three positional arguments"
        if reason := unserved(args[0]):
            return reason
        if in_fp8 and updates:
            note_stock(fp8.PART, "experts with LoRA adapters do not train in it")
        elif in_fp8 and (result := fp8.experts(self, *args)) is not None:
            return result
        return (
            run_experts(self, args[0], args[1], args[2], updates) if uses_our_products(args[0].device) else UNMEASURED
        )

    def forward(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if isinstance(result := serve(self, args, kwargs), str):
            note_stock("experts", result)
            return stock(self, *args, **kwargs)
        note_fused()
        return result

    vars(forward).update(serve=serve, in_fp8=in_fp8)  # adapters call `serve`
    return forward


class _Stack(NamedTuple):
    """The names in a module that applies expert e to the e-th block of its input's rows."""

    gate_up: str  # [E, H, 2I]
    down: str  # [E, I, H]
    act: str


class _Block(NamedTuple):
    """The names of the children of a block that scales each token's input to each expert by its routing weight."""

    router: str
    stack: str
    shared: str


def _find_stack(probe: Probe) -> _Stack:
    probe.operators, shapes = ARITHMETIC | {"bmm", "tanh"}, probe.dependencies.settings
    down, gate_up = sorted(probe.dependencies.tensors, key=lambda name: shapes[f"{name}.shape"].numel())
    (act,), (count, width, _) = probe.dependencies.children, shapes[f"{gate_up}.shape"]
    first, second, x = probe.random(count, width, 4), probe.random(count, 2, width), probe.random(count, 2, width)
    for name, value in ((gate_up, first / width**0.5), (down, second), (act, torch.tanh)):
        probe.set_attribute(name, value)
    gate, up = (x @ getattr(probe.twin, gate_up)).chunk(2, -1)
    if not agree(probe.run(x.flatten(0, 1)), (gate.tanh() * up @ second).flatten(0, 1), slack=10):
        raise Mismatch("it is not a stack of gated MLPs")
    return _Stack(gate_up, down, act)


def _find_block(probe: Probe) -> _Block:
    probe.operators, children = ARITHMETIC | {"sum", "tanh", "sin"}, probe.twin._modules
    (router,) = [name for name in probe.dependencies.children if is_linear(children[name])]
    (stack,) = [name for name in probe.dependencies.children if _has_stacked_weights(children[name])]
    (shared,) = set(probe.dependencies.children) - {router, stack}
    count, width = children[router].out_features, children[router].in_features
    x, weights, logits = probe.random(2, 3, width), probe.random(6, count), probe.random(6, count)
    factors = probe.random(count).repeat_interleave(6)[:, None]
    rows = x.flatten(0, 1)
    probe.set_attribute(router, lambda x: (weights * x[:, :1], logits))
    probe.set_attribute(stack, lambda x: x.sin() * factors)
    probe.set_attribute(shared, torch.tanh)
    routed = (rows * (weights * rows[:, :1]).T[..., None]).sin() * factors.view(count, 6, 1)
    if not agree(probe.run(x), (rows.tanh() + routed.sum(0), logits), slack=10):
        raise Mismatch("it is not a sum of a shared expert and routed ones")
    return _Block(router, stack, shared)


def _has_stacked_weights(module: nn.Module) -> bool:
    return [x.ndim for x in module.parameters()] == [3, 3]


_STACKS, _BLOCKS = Recognizer(_find_stack, takes_children=True), Recognizer(_find_block, takes_children=True)


def dense_stack_of(block: nn.Module) -> str | None:
    """The name of its experts, if it is such a block, as Llama 4's is."""
    if len(block._modules) != 3 or not any([_has_stacked_weights(x) for x in block.children()]):
        return None
    if isinstance(form := _BLOCKS.learn(type(block).forward, block), str):
        return None
    stack = getattr(block, form.stack)
    names = _STACKS.learn(type(stack).forward, stack)
    return (
        None if isinstance(names, str) or isinstance(learn_activation(getattr(stack, names.act)), str) else form.stack
    )


def _sparsely(block: Any, x: Any) -> Any:
    """Runs only the experts that each token chose. The others get zeros, and would give zeros."""
    if isinstance(form := unserved(x) or _BLOCKS.form(type(block).forward, block), str):
        return form
    router, stack = getattr(block, form.router), getattr(block, form.stack)
    is_stack_altered = bare_forward(stack) is None and is_altered(stack)
    if bare_forward(router) is None or is_stack_altered:
        return "its router or its experts have a hook, or it is being compiled"
    if isinstance(names := _STACKS.form(type(stack).forward, stack), str):
        return names
    gate_up, down = getattr(stack, names.gate_up), getattr(stack, names.down)
    if isinstance(activation := unserved(gate_up, down) or activation_of(getattr(stack, names.act)), str):
        return activation
    if not (activation.gated and uses_our_products(x.device)):
        return UNMEASURED if activation.gated else f"there is no gated {activation.name}"

    from tilewright.models.patch.routing import choice_behind
    from tilewright.operators.moe.experts import experts

    x = x.reshape(-1, x.size(-1))
    dense_weights, logits = router(x)
    if (choice := choice_behind(dense_weights)) is None:
        return "its router ran the stock code"
    weights, ids = choice
    slots: Tensor = (x[:, None] * weights[..., None]).flatten(0, 1)
    ones = slots.new_ones(len(slots), 1)
    routed = experts(slots, gate_up, down, ids.view(-1, 1), ones, activation=activation.gated, transposed=True)
    shared = getattr(block, form.shared)(x)
    return shared.add_(routed.view(*ids.shape, x.size(1)).sum(1)), logits


dense_block = fused_forward("experts", _sparsely, 1)
