"""What the operators that multiply matrices should return. The rules are those of layer_twins.py.

A backward twin starts from the pre-activations that its operator was given. Exact ones could lie across a kink.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from tilewright.operators import matmul_operators, projections
from tilewright.operators.matmul_arguments import Arguments
from tilewright.operators.moe import experts_operators, grouped_operators, sort
from tilewright.operators.moe.packed import MXFP4, BlockFP8
from tilewright.verification.formulas import GATED, activate, gates_first, grouped, padded, placed, sort_slots
from tilewright.verification.gradients import gradients


def _matmul(*args: Any) -> list[Tensor]:
    call, keep = Arguments(*args[:-1]), args[-1]
    product = call.x @ call.w
    for factor in (call.scale, call.x_scale, call.w_scale):
        product = product if factor is None else product * factor
    before = gates_first(product if call.bias is None else product + call.bias, call.interleaved)
    return [activate(before, call.activation), before][: 1 + keep]


def _matmul_out(*args: Any) -> None:
    args[-1][0].copy_(_matmul(*args[:-1], False)[0])


def _activation_backward(grad: Tensor, kept: Tensor, activation: str, interleaved: bool, dtype: Any) -> Tensor:
    return _in_columns(gradients(lambda x: activate(x, activation), [kept], grad)[0], interleaved)


def _project(x: Tensor, weights: list[Tensor], addends: list[Any], gate: str | None, head_size: int) -> list[Tensor]:
    products = [x @ w.mT + (0 if addend is None else addend) for w, addend in zip(weights, addends)]
    products = [GATED[gate](*products)] if gate else products
    return [y.unflatten(-1, (-1, head_size)) if head_size else y for y in products]


def _grouped_matmul(*args: Any) -> list[Tensor]:
    call, keep = grouped_operators.Arguments(*args[:-1]), args[-1]
    if call.has_ragged_depth:
        return [grouped(call.x, call.w, None, call.ends)]
    before = gates_first(_before(call, call.x, _matrices(call.w, call.scales, True), call.bias), call.interleaved)
    return [_after(call, before, call.row_scale), padded(before, _row_count(call))][: 1 + keep]


def _grouped_matmul_backward(*args: Any) -> list[Tensor]:
    call, (grad, kept, wanted) = grouped_operators.Arguments(*args[:-3]), args[-3:]
    operands = [call.x, _matrices(call.w, call.scales, True), call.bias]
    before = _before(call, *operands)
    before = before if kept is None else kept[: len(before)]
    pulled, for_scale = gradients(partial(_after, call), [before, call.row_scale], grad)
    for_x, for_w, for_bias = gradients(partial(_before, call), operands, _in_columns(pulled, call.interleaved))
    return list(compress([for_x, for_w.mT, for_bias, for_scale], wanted))


def _before(call: grouped_operators.Arguments, x: Tensor, w: Tensor, bias: Tensor | None) -> Tensor:
    return grouped(x[call.tokens] if call.gather else x, w, bias, call.ends)


def _after(call: grouped_operators.Arguments, before: Tensor, row_scale: Tensor | None) -> Tensor:
    tokens, count = (call.tokens, len(call.rows)) if call.scatter else (None, _row_count(call))
    return placed(activate(before, call.activation), row_scale, call.slots, tokens, count)


def _row_count(call: grouped_operators.Arguments) -> int:
    return len(call.slots if call.gather else call.x)


def _experts(*args: Any) -> list[Tensor]:
    call, keep = experts_operators.Arguments(*args[:-1]), args[-1]
    routing = sort_slots(call.ids, len(call.down))
    up, down = _expert_matrices(call)
    before = gates_first(_up(routing, call.x, up, call.gate_up_bias), call.interleaved)
    result = _down(call, routing, before, down, call.down_bias, call.weights)
    return [result, padded(before, call.ids.numel(), torch.nan), *routing] if keep else [result]


def _experts_backward(*args: Any) -> list[Tensor]:
    call, (grad, (kept, *routing), wanted) = experts_operators.Arguments(*args[:-3]), args[-3:]
    up, down = _expert_matrices(call)
    later = [kept[: routing[0][-1]], down, call.down_bias, call.weights]
    pulled, for_down, for_down_bias, for_weights = gradients(partial(_down, call, routing), later, grad)
    pulled = _in_columns(pulled, call.interleaved)
    for_x, for_up_bias = gradients(lambda x, bias: _up(routing, x, up, bias), [call.x, call.gate_up_bias], pulled)
    found = [for_x, padded(pulled, len(kept), torch.nan)[None], for_down.mT, for_up_bias, for_down_bias]
    return [for_weights, *compress(found, wanted)]


def _gate_up_gradient(x: Tensor, *args: Any) -> Tensor:
    pulled, (ends, tokens, *_) = args[-2:]
    return grouped(pulled[0].mT, x[tokens], None, ends)


def _up(routing: list[Tensor], x: Tensor, w: Tensor, bias: Tensor | None) -> Tensor:
    return grouped(x[routing[1]], w, bias, routing[0])


def _down(call: Any, routing: list[Tensor], before: Tensor, w: Tensor, bias: Any, weights: Tensor) -> Tensor:
    ends, tokens, slots, _ = routing
    return placed(grouped(activate(before, call.activation), w, bias, ends), weights, slots, tokens, len(weights))


def _expert_matrices(call: experts_operators.Arguments) -> list[Tensor]:
    pairs = (call.gate_up, call.gate_up_scales), (call.down, call.down_scales)
    return [_matrices(w, scales, call.transposed) for w, scales in pairs]


def _matrices(w: Tensor, scales: Tensor | None, transposed: bool) -> Tensor:
    """[E, in, out]."""
    if scales is None:
        return w if transposed else w.mT
    packed = MXFP4(w, scales) if w.dtype is torch.uint8 else BlockFP8(w.to(torch.float8_e4m3fn), scales.float())
    return packed.dequantize(torch.float64).mT


def _in_columns(x: Tensor, interleaved: bool) -> Tensor:
    """Undoes `gates_first`."""
    return torch.stack(x.tensor_split(2, -1), -1).flatten(-2) if interleaved else x


TWINS: dict[Any, Callable[..., Any]] = {
    matmul_operators.new: _matmul,
    matmul_operators.into: _matmul_out,
    matmul_operators.activation_backward: _activation_backward,
    projections.project: _project,
    sort._sort: sort_slots,
    grouped_operators.forward: _grouped_matmul,
    grouped_operators.backward: _grouped_matmul_backward,
    experts_operators.forward: _experts,
    experts_operators.backward: _experts_backward,
    experts_operators.gate_up_gradient: _gate_up_gradient,
}
