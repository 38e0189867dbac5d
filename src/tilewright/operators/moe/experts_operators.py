"""The operators behind `tilewright.moe.experts`: their rules, their planners, and their shapes for torch.compile.

These have no PyTorch kernel to fall back on, so a planner raises for bad input and may name sizes.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from tilewright.core import Planner, Spec
from tilewright.core.dtypes import FLOATS, short_name
from tilewright.kernels.experts import layer
from tilewright.kernels.experts.sort import SortedSlots
from tilewright.kernels.gemm import activations
from tilewright.operators import library
from tilewright.operators.moe.expert_weights import check_bias, fake_weight_gradient, weight_operand, weight_shape
from tilewright.operators.moe.sort import check_expert_count, fake_routing
from tilewright.operators.product_calls import PRODUCT_TRAITS, described

SCHEMA = (
    "Tensor x, Tensor gate_up, Tensor down, Tensor? gate_up_bias, Tensor? down_bias, Tensor weights, Tensor ids, "
    "Tensor? gate_up_scales, Tensor? down_scales, str activation, bool interleaved, bool transposed, SymInt expected"
)


class Arguments(NamedTuple):
    """In SCHEMA's order. A tensor is a Spec for the planner, and a fake tensor for torch.compile."""

    x: Any
    gate_up: Any
    down: Any
    gate_up_bias: Any
    down_bias: Any
    weights: Any
    ids: Any
    gate_up_scales: Any
    down_scales: Any
    activation: str  # or empty for a callable, which runs between two grouped products and may take any width
    interleaved: bool
    transposed: bool
    expected: int

    def sizes(self) -> tuple[Any, Any, Any]:
        """(experts, the pre-activations' width, the result's). Raises if the arguments do not go together."""
        x, ids = self.x, self.ids
        gated = not self.activation or activations.named(self.activation).gated
        if len(x.shape) != 2 or len(ids.shape) != 2 or ids.shape[0] != x.shape[0] or self.weights.shape != ids.shape:
            raise ValueError(
                f"x {list(x.shape)}, ids {list(ids.shape)} and weights {list(self.weights.shape)} "
                "must be [T, H], [T, K] and [T, K]"
            )
        if x.dtype not in FLOATS or self.weights.dtype not in FLOATS or ids.dtype not in (torch.int32, torch.int64):
            kinds = [short_name(tensor.dtype) for tensor in (x, self.weights, ids)]
            raise ValueError("x and weights must be floats and ids int32 or int64, not {}, {} and {}".format(*kinds))
        up = weight_shape("gate_up", self.gate_up, self.gate_up_scales, self.transposed, x.dtype)
        down = weight_shape("down", self.down, self.down_scales, self.transposed, x.dtype)
        if up != (down[0], down[2] * (1 + gated) if self.activation else up[1], x.shape[1]):
            inner = "2I" if gated else "I"
            layout = f"[E, H, {inner}] and [E, I, H]" if self.transposed else f"[E, {inner}, H] and [E, H, I]"
            raise ValueError(
                f"gate_up {list(self.gate_up.shape)} and down {list(self.down.shape)} must be {layout}, "
                f"for x {list(x.shape)} and activation={self.activation or 'a callable'!r}"
            )
        check_expert_count(up[0])
        check_bias("gate_up_bias", self.gate_up_bias, up[:2], x.dtype)
        check_bias("down_bias", self.down_bias, down[:2], x.dtype)
        if self.interleaved and not gated:
            raise ValueError("interleaved=True needs a gated activation")
        if self.expected < 0:
            raise ValueError(f"expected_tokens must not be negative, and is {self.expected}")
        return up[0], up[1], down[1]

    def planned(self, p: Planner) -> layer.Layer:
        self.sizes()
        p.never_decline_for_speed()
        up = weight_operand(p, self.gate_up, self.gate_up_scales, self.transposed)
        down = weight_operand(p, self.down, self.down_scales, self.transposed)
        biases, activation = (self.gate_up_bias, self.down_bias), activations.named(self.activation)
        return layer.Layer(
            self.x, self.ids, self.weights, up, down, *biases, activation, self.interleaved, self.expected
        )


def _plan_forward(p: Planner, *args: Any) -> list[Spec]:
    return layer.forward(p, Arguments(*args[:-1]).planned(p), keep=args[-1])


def _fake_forward(*args: Any) -> list[torch.Tensor]:
    call = Arguments(*args[:-1])
    (experts, before, width), (tokens, per_token) = call.sizes(), call.ids.shape
    results = [call.x.new_empty(tokens, width)]
    if args[-1]:
        results += [call.x.new_empty(tokens * per_token, before), *fake_routing(call.ids, experts)]
    return results


def _plan_backward(p: Planner, *args: Any) -> list[Spec]:
    call, (grad, (kept, *routing), wanted) = Arguments(*args[:-3]), args[-3:]
    if (grad.shape, grad.dtype) != ((call.x.shape[0], call.sizes()[2]), call.x.dtype):
        raise ValueError(f"the gradient is {described(grad)}, which the result was not")
    return layer.backward(p, call.planned(p), grad, kept, SortedSlots(*routing), wanted)


def _fake_backward(*args: Any) -> list[torch.Tensor]:
    """A weight's gradient is [E, out, in], whatever `transposed` says."""
    call, (_, (kept, *_), wanted) = Arguments(*args[:-3]), args[-3:]
    results = [call.weights.new_empty(call.weights.shape)]
    for place, x in enumerate(call[:5]):
        if wanted[place] and place == 2:
            results.append(fake_weight_gradient(x.mT if call.transposed else x))
        elif wanted[place]:
            results.append(x.new_empty((1, *kept.shape) if place == 1 else x.shape))
    return results


def _plan_gate_up_gradient(p: Planner, *args: Any) -> Spec:
    call, (pulled, routing) = Arguments(*args[:-2]), args[-2:]
    if (pulled.shape, pulled.dtype) != ((1, call.ids.numel, call.sizes()[1]), call.x.dtype):
        raise ValueError(f"the gradient is {described(pulled)}, which the pre-activations were not")
    return layer.gate_up_gradient(p, call.planned(p), pulled, SortedSlots(*routing))


def _fake_gate_up_gradient(*args: Any) -> torch.Tensor:
    call = Arguments(*args[:-2])
    return fake_weight_gradient(call.gate_up.mT if call.transposed else call.gate_up)


forward = library.define(
    "experts", f"({SCHEMA}, bool keep) -> Tensor[]", _plan_forward, _fake_forward, **PRODUCT_TRAITS
)
backward = library.define(
    "experts_backward",
    f"({SCHEMA}, Tensor grad, Tensor[] saved, bool[] wanted) -> Tensor[]",
    _plan_backward,
    _fake_backward,
    **PRODUCT_TRAITS,
)
gate_up_gradient = library.define(
    "experts_gate_up_gradient",
    f"({SCHEMA}, Tensor pulled, Tensor[] routing) -> Tensor",
    _plan_gate_up_gradient,
    _fake_gate_up_gradient,
    **PRODUCT_TRAITS,
)
