"""The kernels that `F.scaled_dot_product_attention` chooses among.

Either direction may be PyTorch's, so the saved lse has the shape and the layout that its own kernel gives it.
"""

from __future__ import annotations

from math import log
from typing import Any

import torch

from tilewright.aten.fills import fill
from tilewright.core import Decline, Planner, Spec, cdiv, op
from tilewright.core.layout import like_strides, strides_in_order
from tilewright.kernels import attention
from tilewright.kernels.attention import AttentionProblem, heads_inside

aten = torch.ops.aten
_TRAITS: dict[str, Any] = {"static": ["dropout_p", "scale"], "accumulates": True}
_TRAITS["host_scalars"] = ["philox_seed", "philox_offset"]  # which some of PyTorch's kernels leave on the CPU
_DECODING_QUERIES = 8  # such calls are memory-bound, so they need no tuning
# PyTorch's GPU kernels multiply a bias by log2(e). From here down that overflows, so a row of them gives zeros.
_OVERFLOWING_BIAS = torch.finfo(torch.float32).min * log(2)
LARGEST_SDPA_DEPTH = 256  # the head size up to which we take PyTorch's attention. Our own operator goes further
_EFFICIENT_ROWS = 32  # the memory-efficient kernel pads its lse to a multiple, with infinity


def _problem(
    p: Planner, inputs: tuple[Any, ...], dropout_p: float, causal: bool, scale: float | None
) -> AttentionProblem:
    q, k, v, mask = inputs
    if p.target.device_type != "cpu" and p.target.vendor != "nvidia":
        raise Decline("what this vendor's kernel saves for backward is not known")
    if dropout_p:
        raise Decline("dropout needs PyTorch's random numbers")
    if fault := attention.fault_in(q, k, v, mask):
        raise Decline(fault)
    if max(q.shape[3], v.shape[3]) > LARGEST_SDPA_DEPTH:
        raise Decline(f"a head's size must be from 1 to {LARGEST_SDPA_DEPTH}")
    if mask and (len(mask.shape) not in (2, 4) or mask.dtype not in (q.dtype, torch.float32)):
        raise Decline("the mask is not an additive one of two or four dimensions")
    if mask and causal:  # PyTorch documents this as an error, though some of its kernels accept it
        raise Decline("a mask comes together with is_causal")
    if not (q.numel and k.numel):
        raise Decline("a sequence is empty")
    hidden_bias = -torch.inf if p.target.device_type == "cpu" else _OVERFLOWING_BIAS
    problem = AttentionProblem(q, k, v, mask, scale, 0 if causal else None, hidden_bias=hidden_bias)
    may_decline = p.policy.mode == "fast" and not p.target.interpreted and q.shape[2] > _DECODING_QUERIES
    if may_decline and (not p.target.gemm.measured or q.dtype is torch.float32):
        raise Decline("our attention has not been tuned for this architecture and dtype")
    return problem


def _like(p: Planner, q: Spec, head_dim: int) -> Spec:
    shape = (*q.shape[:3], head_dim)
    fastest_first = sorted(range(4), key=lambda dim: -q.strides[dim])[::-1]
    return p.empty(shape, q.dtype, like_strides(q) if shape == q.shape else strides_in_order(shape, fastest_first))


def _by_token(p: Planner, x: Spec, head_dim: int) -> Spec:
    shape = (*x.shape[:3], head_dim)
    return p.empty(shape, x.dtype, heads_inside(shape))


def _rows_of(lse: Spec, queries: int) -> Spec:
    """Drop cuDNN's last dimension of one, or the memory-efficient kernel's padding."""
    if len(lse.shape) < 3 or lse.shape[2] < queries:
        raise Decline("the lse does not match the inputs")
    return lse._replace(shape=(*lse.shape[:2], queries), strides=lse.strides[:3])


def _gradients(p: Planner, problem: AttentionProblem, grad: Spec, out: Spec, lse: Spec, new: Any) -> tuple[Spec, ...]:
    lse = _rows_of(lse, problem.q.shape[2])
    if not attention.fits_backward(problem, grad, out, lse):
        raise Decline("the gradient or what was saved does not match the inputs")
    gradients = tuple([new(p, x, x.shape[3]) for x in (problem.q, problem.k, problem.v)])
    attention.backward(p, problem, grad, out, lse, (*gradients, p.empty(lse.shape, torch.float32)))
    return gradients


def _unused_seeds(p: Planner) -> tuple[Spec, Spec]:
    return p.empty((), torch.int64), p.empty((), torch.int64)


@op(aten._scaled_dot_product_cudnn_attention.default, **_TRAITS)
def cudnn(p: Planner, q: Spec, k: Spec, v: Spec, mask: Spec | None, keep: bool, *options: Any) -> tuple[Any, ...]:
    dropout_p, causal, debug, scale = options
    problem = _problem(p, (q, k, v, mask), dropout_p or debug, causal, scale)
    out, lse = _like(p, q, v.shape[3]), p.empty((*q.shape[:3], 1), torch.float32) if keep else None
    attention.forward(p, problem, out, lse and _rows_of(lse, q.shape[2]))
    return out, lse, None, None, q.shape[2], k.shape[2], *_unused_seeds(p), None


@op(aten._scaled_dot_product_cudnn_attention_backward.default, **_TRAITS)
def cudnn_backward(p: Planner, grad: Spec, q: Spec, k: Spec, v: Spec, out: Spec, lse: Spec, *rest: Any) -> Any:
    _seed, _offset, mask, *_packed_lengths, dropout_p, causal, scale = rest
    problem = _problem(p, (q, k, v, mask), dropout_p, causal, scale)
    return _gradients(p, problem, grad, out, lse, _like)


def _flash_problem(
    p: Planner, q: Spec, k: Spec, v: Spec, dropout_p: float, causal: bool, scale: Any
) -> AttentionProblem:
    problem = _problem(p, (q, k, v, None), dropout_p, causal, scale)
    # Unlike the other kernels, flash attention lets the last query see the last key.
    return problem._replace(ahead=k.shape[2] - q.shape[2]) if causal else problem


@op(aten._scaled_dot_product_flash_attention.default, **_TRAITS)
def flash(p: Planner, q: Spec, k: Spec, v: Spec, dropout_p: float, causal: bool, debug: bool, scale: Any) -> Any:
    problem = _flash_problem(p, q, k, v, dropout_p or debug, causal, scale)
    out, lse = _like(p, q, v.shape[3]), p.empty(q.shape[:3], torch.float32)
    attention.forward(p, problem, out, lse)
    unused = p.empty((2,), torch.uint64), p.empty((), torch.uint64), p.empty((0,), q.dtype)
    return out, lse, None, None, q.shape[2], k.shape[2], *unused


@op(aten._scaled_dot_product_flash_attention_backward.default, **_TRAITS)
def flash_backward(p: Planner, grad: Spec, q: Spec, k: Spec, v: Spec, out: Spec, lse: Spec, *rest: Any) -> Any:
    *_packed_lengths, dropout_p, causal, _seed, _offset, scale = rest
    return _gradients(p, _flash_problem(p, q, k, v, dropout_p, causal, scale), grad, out, lse, _like)


@op(aten._scaled_dot_product_efficient_attention.default, **_TRAITS)
def efficient(p: Planner, q: Spec, k: Spec, v: Spec, mask: Spec | None, keep: bool, *options: Any) -> tuple[Any, ...]:
    problem, queries = _problem(p, (q, k, v, mask), *options), q.shape[2]
    out = _by_token(p, q, v.shape[3])
    lse = p.empty((*q.shape[:2], cdiv(queries, _EFFICIENT_ROWS) * _EFFICIENT_ROWS if keep else 0), torch.float32)
    if keep:
        fill(p, lse, float("inf"))
    attention.forward(p, problem, out, _rows_of(lse, queries) if keep else None)
    return out, lse, *_unused_seeds(p)


@op(aten._scaled_dot_product_efficient_attention_backward.default, **_TRAITS)
def efficient_backward(p: Planner, grad: Spec, q: Spec, k: Spec, v: Spec, mask: Spec | None, *rest: Any) -> Any:
    out, lse, _seed, _offset, dropout_p, (*_, wants_mask), causal, scale = rest
    if mask and wants_mask:
        raise Decline("the mask's gradient is asked for")
    return *_gradients(p, _problem(p, (q, k, v, mask), dropout_p, causal, scale), grad, out, lse, _by_token), None


@op(aten._scaled_dot_product_flash_attention_for_cpu.default, **_TRAITS)
def for_cpu(p: Planner, q: Spec, k: Spec, v: Spec, dropout_p: float, causal: bool, mask: Any, scale: Any) -> Any:
    problem = _problem(p, (q, k, v, mask), dropout_p, causal, scale)
    out = _like(p, q, v.shape[3])
    lse = p.empty(q.shape[:3], torch.float32, strides_in_order(q.shape[:3], (1, 2, 0)))
    attention.forward(p, problem, out, lse)
    return out, lse


@op(aten._scaled_dot_product_flash_attention_for_cpu_backward.default, **_TRAITS)
def for_cpu_backward(p: Planner, grad: Spec, q: Spec, k: Spec, v: Spec, out: Spec, lse: Spec, *rest: Any) -> Any:
    dropout_p, causal, mask, scale = rest
    return _gradients(p, _problem(p, (q, k, v, mask), dropout_p, causal, scale), grad, out, lse, _by_token)
