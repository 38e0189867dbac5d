"""A matrix product of any strides, whose backward is two more."""

import torch
import triton
import triton.language as tl

import tilewright as tw

SIDE, DEPTH = 64, 32


@triton.jit
def matmul_kernel(a, b, out, m, n, k, a_strides, b_strides, SIDE: tl.constexpr, DEPTH: tl.constexpr):
    i = tl.program_id(0) * SIDE + tl.arange(0, SIDE)[:, None]
    j = tl.program_id(1) * SIDE + tl.arange(0, SIDE)[None, :]
    total = tl.zeros((SIDE, SIDE), tl.float32)
    for start in range(0, k, DEPTH):
        step = start + tl.arange(0, DEPTH)
        left = tl.load(a + i * a_strides[0] + step[None, :] * a_strides[1], (i < m) & (step[None, :] < k), other=0.0)
        right = tl.load(b + step[:, None] * b_strides[0] + j * b_strides[1], (step[:, None] < k) & (j < n), other=0.0)
        total = tl.dot(left, right, total, input_precision="ieee")
    tl.store(out + i * n + j, total, (i < m) & (j < n))


@tw.kernel_op
def matmul(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    (m, k), n = a.shape, b.shape[1]
    if b.shape[0] != k:
        raise ValueError(f"cannot multiply {list(a.shape)} by {list(b.shape)}")
    out = a.new_empty(m, n)
    grid = (triton.cdiv(m, SIDE), triton.cdiv(n, SIDE))
    matmul_kernel[grid](a, b, out, m, n, k, a.stride(), b.stride(), SIDE, DEPTH, num_stages=2)
    return out


@matmul.backward
def matmul_backward(grad, a, b):
    return matmul(grad, b.t()), matmul(a.t(), grad)
