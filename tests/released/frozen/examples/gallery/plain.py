"""A plain launch with a backward, a launch in place, and two launches with scratch between them."""

import torch
import triton
import triton.language as tl

import tilewright as tw


@triton.jit
def add_kernel(x, y, out, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + i, tl.load(x + i, i < n) + tl.load(y + i, i < n), i < n)


@tw.kernel_op
def add(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    x, y = x.contiguous(), y.contiguous()
    out = torch.empty_like(x)
    n = x.numel()
    add_kernel[(triton.cdiv(n, 1024),)](x, y, out, n, BLOCK=1024)
    return out


@add.backward
def add_backward(grad, x, y):
    return grad, grad


@tw.kernel_op(mutates=["x"])
def add_in_place(x: torch.Tensor, y: torch.Tensor) -> None:
    if not x.is_contiguous():
        raise ValueError("x must be contiguous")
    add_kernel[(triton.cdiv(x.numel(), 1024),)](x, y.contiguous(), x, x.numel(), BLOCK=1024)


@triton.jit
def max_kernel(x, out, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + tl.program_id(0), tl.max(tl.load(x + i, i < n, other=-float("inf"))))


@tw.kernel_op
def largest(x: torch.Tensor) -> torch.Tensor:
    """Of at most 256 * 256 elements."""
    programs = triton.cdiv(x.numel(), 256)
    assert 0 < programs <= 256
    partial, out = x.new_empty(programs), x.new_empty(1)
    max_kernel[(programs,)](x.reshape(-1), partial, x.numel(), BLOCK=256)
    max_kernel[(1,)](partial, out, programs, BLOCK=256)
    return out.view(())
