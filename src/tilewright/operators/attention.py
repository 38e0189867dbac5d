"""`tilewright.nn.attention`, and the two operators behind it."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from tilewright.core import Planner, Spec
from tilewright.core.dtypes import FLOATS
from tilewright.kernels import attention as template
from tilewright.operators import library
from tilewright.operators.derivatives import refuse_second_derivative
from tilewright.operators.layer_calls import constant, needs_gradient
from tilewright.operators.product_calls import any_requires_grad, autocast, described


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    *,
    causal: bool = False,
    window: int | None = None,
    sinks: Tensor | None = None,
    scale: float | None = None,
) -> Tensor:
    """`softmax(scale * q @ k.mT + mask) @ v`, for q [B, H, M, D], k [B, G, N, D] and v [B, G, N, Dv].

    G divides H. The result is [B, H, M, Dv], and lies in memory as [B, M, H, Dv]. A query that sees no key gives zeros.

    mask: broadcasts to [B, H, M, N]. True shows a key; a float is added to its score.
    causal: the last query sees the last key, and each one before it sees one key fewer.
    window: with `causal`, a query sees only so many keys, its own included.
    sinks: [H], a score for each head that takes part in the softmax and has no value.
    scale: None is 1 / sqrt(D).
    """
    if torch._C._is_any_autocast_enabled():
        q, k, v = autocast(q), autocast(k), autocast(v)
    if needs_gradient("attention", q, k, v, mask, sinks, scale):
        if any_requires_grad(mask):
            raise RuntimeError("tilewright.nn.attention has no gradient for the mask; detach it")
        return _Differentiable.apply(q, k, v, mask, sinks, causal, window, constant("scale", scale))
    return _forward(q, k, v, mask, sinks, causal, window, scale, False)[0]


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *args: Any) -> Tensor:
        out, log_sums = _forward(*args, True)
        ctx.save_for_backward(out, log_sums, *args[:5])
        ctx.options = args[5:]
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative("tilewright.nn.attention")
        out, log_sums, q, k, v, mask, sinks = ctx.saved_tensors
        for_q, for_k, for_v, by_row = _backward(grad, out, log_sums, q, k, v, mask, *ctx.options, sinks)
        for_sinks = by_row.sum((0, 2)).to(sinks.dtype) if ctx.needs_input_grad[4] else None
        return for_q, for_k, for_v, None, for_sinks, None, None, None


def _problem(q: Any, k: Any, v: Any, mask: Any, causal: bool, window: int | None, scale: Any) -> template.Problem:
    if fault := template.fault_in(q, k, v, mask):
        tensors = {"q": q, "k": k, "v": v, "mask": mask}
        given = [f"{name} is {described(x)}" for name, x in tensors.items() if x is not None]
        raise ValueError(f"{fault}; {', '.join(given)}")
    if window is not None and (not causal or window < 1):
        raise ValueError(f"window needs causal=True and at least one key; it is {window}, and causal is {causal}")
    return template.Problem(q, k, v, mask, scale, k.shape[2] - q.shape[2] if causal else None, window)


def _check_sinks(sinks: Any, q: Any) -> None:
    if sinks is not None and (tuple(sinks.shape) != (q.shape[1],) or sinks.dtype not in FLOATS):
        raise ValueError(f"sinks must hold a float for each of the {q.shape[1]} heads, and it is {described(sinks)}")


def _plan_forward(p: Planner, q: Spec, k: Spec, v: Spec, mask: Spec | None, sinks: Spec | None, *options: Any) -> Any:
    problem = _problem(q, k, v, mask, *options[:-1])
    _check_sinks(sinks, q)
    shape = (*q.shape[:3], v.shape[3])
    out = p.empty(shape, q.dtype, template.heads_inside(shape))
    log_sums = p.empty(q.shape[:3], torch.float32) if options[-1] else None
    template.forward(p, problem, out, log_sums, sinks)
    return [out, log_sums] if log_sums else [out]


def _fake_forward(q: Tensor, k: Tensor, v: Tensor, mask: Any, sinks: Any, *options: Any) -> list[Tensor]:
    _problem(q, k, v, mask, *options[:-1])
    _check_sinks(sinks, q)
    out = _new_like(q, (*q.shape[:3], v.shape[3]))
    return [out, q.new_empty(q.shape[:3], dtype=torch.float32)] if options[-1] else [out]


def _plan_backward(p: Planner, grad: Spec, out: Spec, log_sums: Spec, *args: Any) -> tuple[Spec, ...]:
    problem, sinks = _problem(*args[:7]), args[7] if args[7:] else None  # an older workload file has no sinks
    _check_sinks(sinks, problem.q)
    if not template.fits_backward(problem, grad, out, log_sums):
        raise ValueError(f"the gradient is {described(grad)}, and the result was {described(out)}")
    gradients = tuple([p.empty(x.shape, x.dtype, template.heads_inside(x.shape)) for x in problem[:3]])
    return (*gradients, template.backward(p, problem, grad, out, log_sums, gradients, sinks))


def _fake_backward(grad: Tensor, out: Tensor, log_sums: Tensor, *args: Any) -> tuple[Tensor, ...]:
    return (*[_new_like(x, x.shape) for x in args[:3]], log_sums.new_empty(log_sums.shape))


def _new_like(x: Tensor, shape: Any) -> Tensor:
    return x.new_empty_strided(shape, template.heads_inside(shape))


_INPUTS, _OPTIONS = "Tensor q, Tensor k, Tensor v, Tensor? mask", "bool causal, SymInt? window, float? scale"
_forward = library.define(
    "attention",
    f"({_INPUTS}, Tensor? sinks, {_OPTIONS}, bool keep) -> Tensor[]",
    _plan_forward,
    _fake_forward,
    static=["scale"],
)
_backward = library.define(
    "attention_backward",
    f"(Tensor grad, Tensor out, Tensor log_sums, {_INPUTS}, {_OPTIONS}, Tensor? sinks=None)"
    " -> (Tensor, Tensor, Tensor, Tensor)",
    _plan_backward,
    _fake_backward,
    static=["scale"],
)
