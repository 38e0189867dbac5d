"""`tilewright.moe.experts`: a Mixture-of-Experts layer from its routing on, and its gradients."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tilewright.compat import is_any_autocast_enabled
from tilewright.operators.activations import UserFormula, activation_name
from tilewright.operators.checks import autocast
from tilewright.operators.exporting import serve_version_1
from tilewright.operators.glu import merged_glu
from tilewright.operators.moe.expert_weights import values_and_scales
from tilewright.operators.moe.experts_operators import Experts
from tilewright.operators.moe.grouped import grouped_matmul
from tilewright.operators.moe.packed import Weights
from tilewright.operators.moe.sort import sort
from tilewright.operators.tape import taped
from tilewright.operators.tracing import is_saving_graph

LowRank = tuple[Tensor, Tensor]  # [E, in, rank] and [E, rank, out]


def experts(
    x: Tensor,
    gate_up: Weights,
    down: Weights,
    ids: Tensor,
    weights: Tensor,
    *,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    activation: str | UserFormula | Callable[[Tensor], Tensor] = "swiglu",
    interleaved: bool = False,
    transposed: bool = False,
    expected_tokens: int | None = None,
) -> Tensor:
    """Send each token through its experts, and sum `weight * down(activation(gate_up(x)))` over them.

    Args:
        x: `[T, H]`, in a float of 16 to 64 bits, or up to 32 with packed weights.
        gate_up: `[E, 2I, H]` with E up to 4096, or `[E, I, H]` if the activation has no gate. It may be packed.
        down: `[E, H, I]`. It may be packed. Packed weights are frozen, but gradients flow through them.
        ids: int32 or int64 `[T, K]`. An id outside `[0, E)` is an empty slot, which adds nothing.
        weights: `[T, K]`, in any float dtype.
        gate_up_bias: `[E, 2I]`.
        down_bias: `[E, H]`, added before the routing weight is applied.
        activation: A name or a `pointwise` function, as for `matmul`, is fused. Any other callable runs between the
            products, on `[T * K, 2I]` sorted by expert and in gate_up's column order. It must treat each row alone.
            The rows of empty slots hold filler that reaches no result or gradient.
        interleaved: Gate and up alternate, instead of being two halves. It applies only to a fused activation.
        transposed: The weights are `[E, H, 2I]` and `[E, I, H]`.
        expected_tokens: A hint of the tokens for an expert that has any. It changes only the speed, and with MXFP4
            the order of a sum.

    Example:
        ```python
        x = torch.randn(6, 64, device=device, dtype=torch.bfloat16)
        gate_up = tw.moe.MXFP4.quantize(torch.randn(4, 2 * 32, 64, device=device) / 8)
        down = tw.moe.MXFP4.quantize(torch.randn(4, 64, 32, device=device) / 8)
        weights, ids = tw.moe.route(torch.randn(6, 4, device=device), 2)

        packed = tw.moe.experts(x, gate_up, down, ids, weights)
        plain = tw.moe.experts(x, gate_up.dequantize(), down.dequantize(), ids, weights)
        torch.testing.assert_close(packed, plain, atol=0.02, rtol=0.02)
        ```
    """
    # Host time counts here, so the arguments are checked by the planner, once for each signature.
    gate_up, up_scales = values_and_scales("gate_up", gate_up)
    down, down_scales = values_and_scales("down", down)
    tensors: tuple[Any, ...] = (x, gate_up, down, gate_up_bias, down_bias)
    if is_any_autocast_enabled():
        tensors = tuple([autocast(tensor) for tensor in tensors])
    name = activation_name(activation) if isinstance(activation, (str, UserFormula)) else ""
    args: Any = (*tensors, weights, ids, up_scales, down_scales, name, interleaved, transposed, expected_tokens or 0)
    if not name:
        Experts.call.check_types(args)
        if not callable(activation):
            raise TypeError(f"activation must be a name or a callable, not {activation!r}")
        return adapted_experts(Experts(*args, keep=False), activation, (), ())  # type: ignore[misc]
    return Experts.call(*args, False)[0]


serve_version_1("experts", lambda *args: Experts.call(*args, False))


def experts_call(
    x: Tensor,
    gate_up: Tensor,
    down: Tensor,
    ids: Tensor,
    weights: Tensor,
    *,
    gate_up_bias: Tensor | None,
    down_bias: Tensor | None,
    transposed: bool,
) -> Experts:
    """For `adapted_experts`, with weights that are not packed."""
    return Experts(x, gate_up, down, gate_up_bias, down_bias, weights, ids, None, None, "", False, transposed, 0, False)


def adapted_experts(
    call: Experts, activation: Any, to_gate_up: Sequence[LowRank], to_down: Sequence[LowRank]
) -> Tensor:
    """`call` with low-rank updates of its weights, which are never merged. `activation` is a callable or gated name."""
    call.checked_outputs()
    experts, _, inner = call.projections()[1].checked_shape(call.x.dtype)
    routing = sort(call.ids, experts)
    up, down = [w.for_matmul() for w in call.projections()]
    pre = grouped_matmul(call.x, up, call.gate_up_bias, routing, gather=True, expected_tokens=call.expected)
    for first, second in to_gate_up:
        low = grouped_matmul(call.x, first, None, routing, gather=True, expected_tokens=call.expected)
        pre = taped(torch.add, pre, grouped_matmul(low, second, None, routing, expected_tokens=call.expected))
    if callable(activation) and (torch.is_grad_enabled() or is_saving_graph()):  # a saved graph may be trained later
        # An empty slot's gradient is zero, but zero times an infinite slope would still reach the callable's own
        # parameters. So it sees a copy of a real row there.
        filled = torch.arange(pre.shape[0], device=pre.device)[:, None] < routing.ends[-1]
        pre = torch.where(filled, pre, torch.where(filled[:1], pre[:1].detach(), 1))
    hidden = activation(pre) if callable(activation) else merged_glu(pre, activation)
    shape = pre.shape[0], inner
    if not isinstance(hidden, Tensor) or tuple(hidden.shape) != shape:
        found = list(hidden.shape) if isinstance(hidden, Tensor) else type(hidden).__name__
        raise ValueError(
            f"the activation made {found} of {list(pre.shape)}, and down takes {list(shape)}; "
            "a callable gets both halves of a gate, and must combine them itself"
        )
    hidden = hidden.to(pre.dtype)
    to_tokens: dict[str, Any] = {"scatter": True, "row_scale": call.weights, "expected_tokens": call.expected}
    result = grouped_matmul(hidden, down, call.down_bias, routing, **to_tokens)
    for first, second in to_down:
        low = grouped_matmul(hidden, first, None, routing, expected_tokens=call.expected)
        result = taped(torch.add, result, grouped_matmul(low, second, None, routing, **to_tokens))
    return result
