"""The operators behind `tilewright.matmul(groups=...)`: their rules, planners, and shapes for torch.compile.

These have no PyTorch kernel to fall back on, so a planner raises for bad input and may name sizes.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilewright.core import Planner, Spec
from tilewright.core.dtypes import FLOATS, short_name
from tilewright.core.layout import is_contiguous
from tilewright.kernels.experts import grouped
from tilewright.kernels.experts.sort import SortedSlots
from tilewright.kernels.gemm import activations, as_pins
from tilewright.operators import library
from tilewright.operators.moe.expert_weights import check_bias, fake_weight_gradient, weight_operand, weight_shape
from tilewright.operators.moe.sort import check_expert_count
from tilewright.operators.product_calls import PRODUCT_TRAITS, described, pins_from_text

SCHEMA = (
    "Tensor x, Tensor w, Tensor? bias, Tensor? row_scale, Tensor? scales, Tensor ends, Tensor? tokens, Tensor? slots, "
    "Tensor? rows, bool gather, bool scatter, str? activation, bool interleaved, ScalarType? out_dtype, "
    "SymInt expected, str? pins"
)
Shape = tuple[Any, ...]


class Arguments(NamedTuple):
    """In SCHEMA's order. A tensor is a Spec for the planner, and a fake tensor for torch.compile."""

    x: Any
    w: Any
    bias: Any
    row_scale: Any
    scales: Any  # of packed weights
    ends: Any
    tokens: Any  # these three are the rest of a Routing, or None
    slots: Any
    rows: Any
    gather: bool
    scatter: bool
    activation: str | None
    interleaved: bool
    out_dtype: torch.dtype | None
    expected: int
    pins: str | None  # a dict's repr

    @property
    def has_ragged_depth(self) -> bool:
        return len(self.w.shape) == 2 and self.scales is None

    @property
    def dtype(self) -> torch.dtype:
        return self.out_dtype or self.x.dtype

    def shapes(self) -> tuple[Shape, Shape]:
        """The result's, and the pre-activations'. Raises if the arguments do not go together."""
        x, ends = self.x, self.ends
        if len(x.shape) != 2 or x.dtype not in FLOATS:
            raise ValueError(f"with groups, x must be a matrix of 16- to 64-bit floats, not {described(x)}")
        if self.dtype not in FLOATS:
            raise ValueError(f"out_dtype must be a float of 16 to 64 bits, not {short_name(self.dtype)}")
        if len(ends.shape) != 1 or ends.dtype not in (torch.int32, torch.int64):
            raise ValueError(f"groups must be a Routing, or a vector of int32 or int64 ends, not {described(ends)}")
        check_expert_count(ends.shape[0])
        if self.expected < 0:
            raise ValueError(f"expected_tokens must not be negative, and is {self.expected}")
        gated = self.activation is not None and activations.named(self.activation).gated
        if self.interleaved and not gated:
            raise ValueError("interleaved=True needs a gated activation")
        return self._with_ragged_depth() if self.has_ragged_depth else self._with_ragged_rows(gated)

    def _with_ragged_depth(self) -> tuple[Shape, Shape]:
        x, w = self.x, self.w
        if x.shape[1] != w.shape[0] or x.dtype is not w.dtype:
            raise ValueError(
                f"x is {described(x)} and w is {described(w)}; they must be [M, K] and [K, N] in one dtype"
            )
        if self.gather or self.scatter or any([a is not None for a in (self.bias, self.row_scale, self.activation)]):
            raise ValueError(
                "with a 2-D w the groups divide K, which takes no bias, activation, row_scale, gather or scatter"
            )
        if self.slots is not None and self.slots.shape[0] != x.shape[1]:
            raise ValueError(f"x {list(x.shape)} must have a column for each slot of ids {list(self.rows.shape)}")
        shape = self.ends.shape[0], x.shape[0], w.shape[1]
        return shape, shape

    def _with_ragged_rows(self, gated: bool) -> tuple[Shape, Shape]:
        x, scale = self.x, self.row_scale
        experts, n, k = weight_shape("w", self.w, self.scales, self.scales is None, x.dtype)
        if (experts, k) != (self.ends.shape[0], x.shape[1]):
            raise ValueError(
                f"x {list(x.shape)} in {self.ends.shape[0]} groups needs as many matrices of depth {x.shape[1]}, "
                f"and w {list(self.w.shape)} has {experts} of depth {k}"
            )
        if gated and n % 2:
            raise ValueError(f"a gated activation needs an even number of columns, and w is {list(self.w.shape)}")
        check_bias("bias", self.bias, (experts, n), x.dtype)
        if self.rows is None:
            if self.gather or self.scatter:
                raise ValueError("gather and scatter need groups from tilewright.moe.sort, and these are only ends")
            rows, by_slot = x.shape[0], tuple(x.shape[:1])
        else:
            rows, by_slot = self.slots.shape[0], tuple(self.rows.shape)
            if x.shape[0] != (by_slot[0] if self.gather else rows):
                unit = "token" if self.gather else "slot"
                raise ValueError(
                    f"with gather={self.gather}, x {list(x.shape)} needs a row for each {unit} of ids {list(by_slot)}"
                )
        if scale is not None and (tuple(scale.shape) != by_slot or scale.dtype not in FLOATS):
            raise ValueError(f"row_scale is {described(scale)}; it must be floats {list(by_slot)}")
        return (by_slot[0] if self.scatter else rows, n // 2 if gated else n), (rows, n)

    def planned(self, p: Planner) -> grouped.Product:
        w = weight_operand(p, self.w, self.scales, self.scales is None)
        routing = self.rows and SortedSlots(self.ends, self.tokens, self.slots, self.rows)
        if routing and not all(map(is_contiguous, routing)):
            raise ValueError("the routing's tensors are not as tilewright.moe.sort laid them out")
        activation = None if self.activation is None else activations.named(self.activation)
        options = self.gather, self.scatter, activation, self.interleaved, self.expected
        return grouped.Product(self.x, w, self.bias, self.row_scale, self.ends, routing, *options)


def _plan_forward(p: Planner, *args: Any) -> list[Spec]:
    """The result and, if they are to be kept, the pre-activations."""
    call, keep = Arguments(*args[:-1]), args[-1]
    shapes, pins = call.shapes(), as_pins(None, pins_from_text(call.pins))
    p.never_decline_for_speed()
    if call.has_ragged_depth:
        return [grouped.ragged_depth(p, call.x, call.w, call.ends, call.dtype, pins)]
    outputs = [p.empty(shape, call.dtype) for shape in shapes[: 1 + keep]]
    grouped.forward(p, call.planned(p), outputs[0], outputs[1] if keep else None, pins)
    return outputs


def _fake_forward(*args: Any) -> list[Tensor]:
    call, keep = Arguments(*args[:-1]), args[-1]
    return [call.x.new_empty(shape, dtype=call.dtype) for shape in call.shapes()[: 1 + keep]]


def _plan_backward(p: Planner, *args: Any) -> list[Spec]:
    call, (grad, kept, wanted) = Arguments(*args[:-3]), args[-3:]
    if (grad.shape, grad.dtype) != (call.shapes()[0], call.x.dtype):
        raise ValueError(f"the gradient is {described(grad)}, which the result was not")
    p.never_decline_for_speed()
    return grouped.backward(p, call.planned(p), grad, kept, wanted)


def _fake_backward(*args: Any) -> list[Tensor]:
    """w's gradient is [E, N, K]."""
    wanted = [(place, x) for place, x in enumerate(args[:4]) if args[-1][place]]
    return [fake_weight_gradient(x.mT) if place == 1 else x.new_empty(x.shape) for place, x in wanted]


forward = library.define(
    "grouped_matmul", f"({SCHEMA}, bool keep) -> Tensor[]", _plan_forward, _fake_forward, **PRODUCT_TRAITS
)
backward = library.define(
    "grouped_matmul_backward",
    f"({SCHEMA}, Tensor grad, Tensor? kept, bool[] wanted) -> Tensor[]",
    _plan_backward,
    _fake_backward,
    **PRODUCT_TRAITS,
)
