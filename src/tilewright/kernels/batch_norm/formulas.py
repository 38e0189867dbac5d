"""The arithmetic of batch norm.

LOAD reads a channel's parameters, before the sums so that their latencies overlap. FINISH turns those and the sums into
the coefficients of FORMULA. Every split of a channel computes them, and the first also writes the channel's results.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import triton
import triton.language as tl
from triton.language.extra import libdevice

from tilewright.kernels.batch_norm.tiles import Share, load_channels, store_channels


class Forward(NamedTuple):
    """Any of the vectors may be None, but inference needs the running statistics."""

    weight: Any
    bias: Any
    running_mean: Any
    running_var: Any
    saved_mean: Any
    saved_rstd: Any
    momentum: Any
    eps: Any


class Backward(NamedTuple):
    weight: Any  # or None, as the gradients may be
    mean: Any
    rstd: Any
    grad_weight: Any
    grad_bias: Any


@triton.jit
def load_forward(share: Share, params: Forward) -> tl.tuple:
    weight, bias = _load_or(params.weight, 1.0, share), _load_or(params.bias, 0.0, share)
    return weight, bias, _load_or(params.running_mean, 0.0, share), _load_or(params.running_var, 0.0, share)


@triton.jit
def _load_or(vector: tl.tensor, DEFAULT: tl.constexpr, share: Share) -> tl.tensor:
    return tl.full((), DEFAULT, tl.float32) if vector is None else load_channels(vector, share)


@triton.jit
def finish_training(moments: tl.tuple, count: tl.tensor, vectors: tl.tuple, share: Share, params: Forward) -> tl.tuple:
    mean, m2 = moments
    weight, bias, running_mean, running_var = vectors
    rstd, momentum = libdevice.rsqrt(m2 / count + params.eps), params.momentum
    if share.split == 0:
        store_channels(params.saved_mean, mean, share)
        store_channels(params.saved_rstd, rstd, share)
        store_channels(params.running_mean, mean * momentum + (1 - momentum) * running_mean, share)
        store_channels(params.running_var, m2 / (count - 1) * momentum + (1 - momentum) * running_var, share)
    return mean, rstd * weight, bias


@triton.jit
def finish_inference(_sums: tl.tuple, _count: tl.tensor, vectors: tl.tuple, share: Share, params: Forward) -> tl.tuple:
    weight, bias, mean, variance = vectors
    rstd = libdevice.rsqrt(variance + params.eps)
    if share.split == 0:
        store_channels(params.saved_mean, mean, share)
        store_channels(params.saved_rstd, rstd, share)
    return mean, rstd * weight, bias


@triton.jit
def batch_norm(x: tl.tensor, mean: tl.tensor, scale: tl.tensor, bias: tl.tensor) -> tl.tensor:
    return (x - mean) * scale + bias  # folding the mean into the bias would cancel where the mean is huge


@triton.jit
def load_backward(share: Share, params: Backward) -> tl.tuple:
    return _load_or(params.weight, 1.0, share), load_channels(params.mean, share), load_channels(params.rstd, share)


@triton.jit
def finish_backward(sums: tl.tuple, count: tl.tensor, vectors: tl.tuple, share: Share, params: Backward) -> tl.tuple:
    """The sums are of grad, and of grad * (x - mean)."""
    total, dot = sums
    weight, mean, rstd = vectors
    if share.split == 0:
        store_channels(params.grad_weight, dot * rstd, share)
        store_channels(params.grad_bias, total, share)
    return mean, rstd * weight, total / count, dot / count * rstd * rstd


@triton.jit
def batch_norm_backward(
    x: tl.tensor, grad: tl.tensor, mean: tl.tensor, scale: tl.tensor, mean_grad: tl.tensor, slope: tl.tensor
) -> tl.tensor:
    return (grad - mean_grad - (x - mean) * slope) * scale
