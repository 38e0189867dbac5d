"""What the operators behind `tilewright.nn` and the router should return.

A twin takes its operator's arguments in float64. It gives NaN where the operator may leave anything.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tilewright.operators import attention, cross_entropy_operators, glu, rms_norm, rope
from tilewright.operators.moe import route
from tilewright.verification import eager_layers, formulas
from tilewright.verification.gradients import gradients
from tilewright.verification.open_results import MASKED


def _rms_norm(x: Tensor, weight: Tensor, residual: Tensor | None, eps: float, offset: float, cast: str) -> Any:
    return eager_layers.rms_norm(x, weight, eps, residual=residual, offset=offset)


def _rms_norm_backward(
    grad: Tensor, for_sum: Tensor | None, x: Tensor, weight: Tensor, eps: float, offset: float, needs_weight: bool
) -> list[Tensor]:
    for_x, for_weight = gradients(partial(eager_layers.rms_norm, eps=eps, offset=offset), [x, weight], grad)
    return [for_x if for_sum is None else for_x + for_sum, for_weight][: 1 + needs_weight]


def _rope_backward(for_q: Tensor, for_k: Tensor, cos: Tensor, sin: Tensor, *layout: Any) -> list[Tensor]:
    """The rotation is linear, so its gradient is the same at any q and k."""
    return gradients(lambda q, k: eager_layers.rope(q, k, cos, sin), [for_q, for_k], [for_q, for_k])


def _glu(gate: Tensor, up: Tensor, activation: str) -> Tensor:
    return formulas.GATED[activation](gate, up)


def _glu_backward(grad: Tensor, gate: Tensor, up: Tensor, activation: str, again: bool) -> list[Tensor]:
    return [*gradients(formulas.GATED[activation], [gate, up], grad), _glu(gate, up, activation)][: 2 + again]


def _cross_entropy(logits: Tensor, target: Tensor, factors: Any, ignored: int, cap: Any, smoothing: Any) -> Tensor:
    def losses(z: Tensor) -> Tensor:
        capped = z if cap is None else (z / cap).tanh() * cap
        return F.cross_entropy(capped, target, ignore_index=ignored, reduction="none", label_smoothing=smoothing or 0)

    result = losses(logits)
    logits[:] = torch.nan if factors is None else gradients(losses, [logits], factors)[0]
    return result


def _scores(q: Tensor, k: Tensor, mask: Tensor | None, *options: Any) -> Tensor:
    """In float32, as in PyTorch's kernels, a mask of -1e9 swallows the score that it is added to."""
    return formulas.attention_scores(q, k, mask, *options).float().double()


def _attention(q: Tensor, k: Tensor, v: Tensor, mask: Any, sinks: Any, *options: Any) -> list[Tensor]:
    out, log_sums = formulas.attend(_scores(q, k, mask, *options[:-1]), v, sinks)
    return [out, log_sums.where(log_sums.abs() < MASKED, torch.nan)][: 1 + options[-1]]


def _attention_backward(grad: Tensor, out: Tensor, log_sums: Tensor, *args: Any) -> list[Tensor]:
    """The operator is not given the sinks, so the weights come from the log sums, which include them."""
    pulls = (grad * out).sum(-1)

    def numerator_and_denominator(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        weights = (_scores(q, k, *args[3:]) - log_sums[..., None]).exp()
        return weights @ formulas.for_each_head(v, q), weights.sum(-1)

    return [*gradients(numerator_and_denominator, args[:3], [grad, -pulls]), pulls]


def _route_backward(grad: Tensor, logits: Tensor, *form: Any) -> list[Tensor]:
    return gradients(lambda z: formulas.route(z, grad.shape[1], *form)[0], [logits], grad)


TWINS: dict[Any, Callable[..., Any]] = {
    rms_norm._forward: _rms_norm,
    rms_norm._backward: _rms_norm_backward,
    rope._forward: eager_layers.rope,
    rope._backward: _rope_backward,
    glu._forward: _glu,
    glu._backward: _glu_backward,
    cross_entropy_operators.losses: _cross_entropy,
    cross_entropy_operators.scaled: lambda x, factor, dtype: x * factor,
    attention._forward: _attention,
    attention._backward: _attention_backward,
    route._forward: lambda *args: formulas.route(*args[:-1]),
    route._backward: _route_backward,
}
