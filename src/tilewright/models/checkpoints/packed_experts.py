"""The experts of any family on transformers' experts interface, with packed weights."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from tilewright.models.checkpoints.layers import PackedModule, frozen
from tilewright.models.checkpoints.read_only import ReadOnlyWeight
from tilewright.models.checkpoints.stacks import Stack, reorder_rows_
from tilewright.models.experts import experts_activation, product_dtype, weight_names
from tilewright.operators.checks import as_dtype
from tilewright.operators.moe.experts import experts
from tilewright.operators.moe.grouped import grouped_matmul
from tilewright.operators.moe.sort import sort
from tilewright.operators.packed_weight import PackedWeight, blocking_of

_MODULE_STATE = frozenset(vars(nn.Module())) | {"forward", "_old_forward", "_hf_hook"}


def adopt(module: nn.Module, source: nn.Module, without: set[str]) -> None:
    """Gives `module` the attributes, parameters, buffers and children of `source`."""
    skipped = _MODULE_STATE | without
    vars(module).update({name: x for name, x in vars(source).items() if name not in skipped})
    for table in ("_parameters", "_buffers", "_modules"):
        getattr(module, table).update({name: x for name, x in getattr(source, table).items() if name not in skipped})
    module._non_persistent_buffers_set |= source._non_persistent_buffers_set
    module.training = source.training


class PackedExperts(PackedModule):
    """It has the settings, biases and gate of the module that it replaces."""

    has_gate: bool
    has_bias: bool
    is_transposed: bool
    input_orders: Tensor | None
    hidden_orders: Tensor | None

    def __init__(self, plain: Any, up: Stack, down: Stack, dtype: torch.dtype) -> None:
        super().__init__(dtype)
        adopt(self, plain, without=set(weight_names(plain)))
        self.family, self.up_name = type(plain), weight_names(plain)[0]
        if down.orders is not None:  # the gate acts on each column alone, so up can produce them in down's order
            reorder_rows_(up.weight, down.orders[:, 0])
        self.hold(self.up_name, up.weight)
        self.hold("down_proj", down.weight)
        for name, orders in (("input_orders", up.orders), ("hidden_orders", down.orders)):
            self.register_parameter(name, None if orders is None else frozen(orders))

    def _apply_gate(self, gate_up: Tensor) -> Tensor:
        return self.family._apply_gate(self, gate_up)

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        x = as_dtype(hidden_states, product_dtype(hidden_states, hidden_states.dtype))
        run = self._experts if self.input_orders is None else self._ordered_experts
        return as_dtype(run(x, top_k_index, top_k_weights), hidden_states.dtype)

    def _experts(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        activation, interleaved = experts_activation(self)
        up, down = self.held(self.up_name), self.held("down_proj")
        biases = {}
        if self.has_bias:
            names = {"gate_up_bias": f"{self.up_name}_bias", "down_bias": "down_proj_bias"}
            biases = {option: as_dtype(getattr(self, name), x.dtype) for option, name in names.items()}
        return experts(x, up, down, ids, weights, activation=activation, interleaved=interleaved, **biases)

    def _ordered_experts(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        """Each slot becomes a token of its own, with its columns in its expert's order."""
        orders: Any = self.input_orders
        copies, known = x[:, None].expand(-1, ids.size(1), -1), ids.clamp(0, len(orders) - 1)
        slots = [copies.gather(2, order[known]).flatten(0, 1) for order in orders.unbind(1)]
        routed = ids.reshape(-1, 1), weights.reshape(-1, 1)
        result = self._experts(slots[0], *routed) if len(slots) == 1 else self._gate_and_up_apart(slots, *routed)
        return result.view(*ids.shape, result.size(1)).sum(1)

    def _gate_and_up_apart(self, slots: list[Tensor], ids: Tensor, weights: Tensor) -> Tensor:
        """Quantisers give both the same order. Where they differ, half of each product is wasted."""
        up, down = self.held(self.up_name), self.held("down_proj")
        routing = sort(ids, len(up.values))
        halves = [grouped_matmul(x, up, None, routing, gather=True).chunk(2, 1)[i] for i, x in enumerate(slots)]
        hidden = self._apply_gate(torch.cat(halves, 1))
        return grouped_matmul(hidden, down, None, routing, scatter=True, row_scale=weights)

    def held_names(self) -> set[str]:
        return super().held_names() | {"input_orders", "hidden_orders"}

    def stack(self, name: str) -> Stack:
        """That weight as it was given."""
        weight = self.held(name)
        if name != self.up_name:
            return Stack(weight, self.hidden_orders)
        if self.hidden_orders is not None:
            weight = PackedWeight(weight.values.clone(), weight.scales.clone())
            reorder_rows_(weight, self.hidden_orders[:, 0].argsort())
        return Stack(weight, self.input_orders)

    def unpacked(self, name: str) -> Tensor:
        """That weight as the family has it."""
        stack = self.stack(name)
        each = 1 if stack.orders is None else stack.orders.size(1)
        weight = stack.weight.values.new_empty(stack.weight.shape, dtype=self.dtype)
        for rows, matrix in zip(weight.view(len(weight) * each, -1, weight.size(2)), stack.matrices(each)):
            rows.copy_(matrix.dequantize(self.dtype))
        return weight.mT.contiguous() if self.is_transposed else weight

    def __getattr__(self, name: str) -> Any:
        if name not in self.__dict__.get("_scale_dtypes", ()):
            return super().__getattr__(name)
        weight = self.held(name)
        count, n, k = weight.shape
        shape = (count, k, n) if self.is_transposed else (count, n, k)
        return ReadOnlyWeight(lambda: self.unpacked(name), shape, self.dtype, weight.values.device)

    def extra_repr(self) -> str:
        up = self.held(self.up_name)
        return f"{self.family.__name__}, format={blocking_of(up.values, up.scales).format.name}"
