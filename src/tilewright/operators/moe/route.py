"""`tilewright.moe.route`, and the two operators behind it."""

from __future__ import annotations

from typing import Any, Literal

import torch
from torch import Tensor

from tilewright.core import Planner, Spec
from tilewright.core.dtypes import FLOATS, short_name
from tilewright.kernels.experts import router as routing
from tilewright.operators import library
from tilewright.operators.derivatives import refuse_second_derivative, refuse_tangents
from tilewright.operators.exporting import exportable


@exportable
def route(
    logits: Tensor,
    k: int,
    *,
    scores: Literal["softmax", "sigmoid"] = "softmax",
    renormalize: bool = True,
    out_dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:
    """The weights and int64 ids [..., k] of each token's best experts, from logits [..., E].

    The best comes first, and a tie goes to the lower id.

    scores: a softmax over all E logits, or each logit's sigmoid.
    renormalize: scale the k weights to sum to 1. For a softmax, that equals taking it after the top-k.
    out_dtype: of the weights. None is the logits' dtype.
    """
    if not isinstance(logits, Tensor):
        raise TypeError(f"logits must be a tensor, not {type(logits).__name__}")
    if logits.ndim != 2:
        if logits.ndim == 0:
            raise ValueError("logits must be [..., experts], not a 0-d tensor")
        rows = logits.unsqueeze(0).flatten(0, -2)
        weights, ids = route(rows, k, scores=scores, renormalize=renormalize, out_dtype=out_dtype)
        return weights.view(*logits.shape[:-1], k), ids.view(*logits.shape[:-1], k)
    refuse_tangents("tilewright.moe.route", (logits,))
    if logits.requires_grad and torch.is_grad_enabled():
        return _Differentiable.apply(logits, k, scores, renormalize, out_dtype)
    return _forward(logits, k, scores, renormalize, out_dtype)


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, k: int, scores: str, renormalize: bool, out_dtype: torch.dtype | None
    ) -> tuple[Tensor, Tensor]:
        weights, ids = _forward(logits, k, scores, renormalize, out_dtype)
        ctx.save_for_backward(logits)
        ctx.mark_non_differentiable(ids)
        ctx.scores, ctx.renormalize = scores, renormalize
        if not torch.compiler.is_compiling():
            ctx.set_materialize_grads(False)  # or a kernel fills zeros for the ids
        return weights, ids

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, for_ids: None) -> tuple[Tensor | None, ...]:
        refuse_second_derivative("tilewright.moe.route")
        for_logits = None if grad is None else _backward(grad, ctx.saved_tensors[0], ctx.scores, ctx.renormalize)
        return for_logits, None, None, None, None


def _check(logits: Spec | Tensor, k: int, scores: str, out_dtype: torch.dtype | None) -> None:
    for name, dtype in (("logits", logits.dtype), ("out_dtype", out_dtype or logits.dtype)):
        if dtype not in FLOATS:
            raise TypeError(f"{name} must be a float of 16 to 64 bits, not {short_name(dtype)}")
    if scores not in ("softmax", "sigmoid"):
        raise ValueError(f"scores must be 'softmax' or 'sigmoid', not {scores!r}")
    _, experts = logits.shape
    if experts > routing.MOST_EXPERTS:
        raise ValueError(f"route takes up to {routing.MOST_EXPERTS} experts, and the logits have {experts}")
    if not 0 <= k <= experts:
        raise ValueError(f"k must be from 0 to the number of experts, {experts}, not {k}")


def _plan_forward(
    p: Planner, logits: Spec, k: int, scores: str, renormalize: bool, out_dtype: torch.dtype | None
) -> tuple[Spec, Spec]:
    _check(logits, k, scores, out_dtype)
    shape = (logits.shape[0], k)
    weights, ids = p.empty(shape, out_dtype or logits.dtype), p.empty(shape, torch.int64)
    if k:
        routing.launch(p, routing.route, logits, k, scores == "sigmoid", renormalize, weights, ids)
    return weights, ids


def _fake_forward(
    logits: Tensor, k: int, scores: str, renormalize: bool, out_dtype: torch.dtype | None
) -> tuple[Tensor, Tensor]:
    _check(logits, k, scores, out_dtype)
    shape = (logits.shape[0], k)
    return logits.new_empty(shape, dtype=out_dtype), logits.new_empty(shape, dtype=torch.int64)


def _plan_backward(p: Planner, grad: Spec, logits: Spec, scores: str, renormalize: bool) -> Spec:
    tokens, k = grad.shape
    _check(logits, k, scores, grad.dtype)
    if tokens != logits.shape[0]:
        raise ValueError(f"the gradient is {list(grad.shape)}, and the logits were {list(logits.shape)}")
    result = p.empty(logits.shape, logits.dtype)
    if result.numel:
        routing.launch(p, routing.route_backward, logits, k, scores == "sigmoid", renormalize, grad, result)
    return result


def _fake_backward(grad: Tensor, logits: Tensor, scores: str, renormalize: bool) -> Tensor:
    return logits.new_empty(logits.shape)


_forward = library.define(
    "route",
    "(Tensor logits, int k, str scores, bool renormalize, ScalarType? out_dtype) -> (Tensor, Tensor)",
    _plan_forward,
    _fake_forward,
)
_backward = library.define(
    "route_backward",
    "(Tensor grad, Tensor logits, str scores, bool renormalize) -> Tensor",
    _plan_backward,
    _fake_backward,
)
