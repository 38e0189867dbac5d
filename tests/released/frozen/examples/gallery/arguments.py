"""Optional, None, bool, float and equal-to-1 arguments, and a string that selects a branch."""

import torch
import triton
import triton.language as tl

import tilewright as tw


@triton.jit
def affine_kernel(x, bias, out, n, step, scale, negate, BLOCK: tl.constexpr = 512):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    value = tl.load(x + i * step, i < n).to(tl.float32) * scale  # Triton makes a constant of a step of 1
    if bias is not None:
        value += tl.load(bias + i, i < n)
    if negate:
        value = -value
    tl.store(out + i, value, i < n)


@tw.kernel_op
def affine(
    x: torch.Tensor, bias: torch.Tensor | None = None, scale: float = 1.0, *, negate: bool = False
) -> torch.Tensor:
    (n,) = x.shape
    out = x.new_empty(n)
    bias = None if bias is None else bias.contiguous()
    affine_kernel[(triton.cdiv(n, 512),)](x, bias, out, n, x.stride(0), scale, negate)
    return out


@triton.jit
def activate_kernel(x, out, n, KIND: tl.constexpr, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    value = tl.load(x + i, i < n).to(tl.float32)
    if KIND == "relu":
        value = tl.maximum(value, 0.0)
    else:
        tl.static_assert(KIND == "sigmoid", "kind must be relu or sigmoid")
        value = tl.sigmoid(value)
    tl.store(out + i, value, i < n)


@tw.kernel_op
def activate(x: torch.Tensor, kind: str) -> torch.Tensor:
    out = x.new_empty(x.shape)
    activate_kernel[(triton.cdiv(x.numel(), 512),)](x.contiguous(), out, x.numel(), KIND=kind, BLOCK=512)
    return out


@activate.backward
def activate_backward(grad, x, kind, result):
    return grad * (result > 0) if kind == "relu" else grad * result * (1 - result)
