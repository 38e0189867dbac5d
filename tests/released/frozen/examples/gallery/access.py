"""Strided 2-D access, loops and conditions, atomics, and bool masks."""

import torch
import triton
import triton.language as tl

import tilewright as tw


@triton.jit
def transpose_kernel(x, out, shape, strides, SIDE: tl.constexpr):
    i = tl.program_id(0) * SIDE + tl.arange(0, SIDE)[:, None]
    j = tl.program_id(1) * SIDE + tl.arange(0, SIDE)[None, :]
    inside = (i < shape[0]) & (j < shape[1])
    tl.store(out + j * shape[0] + i, tl.load(x + i * strides[0] + j * strides[1], inside), inside)


@tw.kernel_op
def transpose(x: torch.Tensor) -> torch.Tensor:
    rows, columns = x.shape
    out = x.new_empty(columns, rows)
    transpose_kernel[(triton.cdiv(rows, 32), triton.cdiv(columns, 32))](x, out, (rows, columns), x.stride(), SIDE=32)
    return out


@triton.jit
def row_extremes_kernel(x, lows, highs, columns, row_stride, column_stride, BLOCK: tl.constexpr):
    row = tl.program_id(0)
    low, high = float("inf"), -float("inf")
    for start in range(0, columns, BLOCK):
        j = start + tl.arange(0, BLOCK)
        values = tl.load(x + row * row_stride + j * column_stride, j < columns).to(tl.float32)
        low = tl.minimum(low, tl.min(tl.where(j < columns, values, low)))
        most = tl.max(tl.where(j < columns, values, high))
        if most > high:
            high = most
    tl.store(lows + row, low)
    tl.store(highs + row, high)


@tw.kernel_op
def row_extremes(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    rows, columns = x.shape
    lows, highs = x.new_empty(rows), x.new_empty(rows)
    row_extremes_kernel[(rows,)](x, lows, highs, columns, *x.stride(), BLOCK=32, num_warps=1)
    return lows, highs


@triton.jit
def histogram_kernel(ids, counts, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.atomic_add(counts + tl.load(ids + i, i < n, other=0), 1, i < n)


@tw.kernel_op
def histogram(ids: torch.Tensor, bins: int) -> torch.Tensor:
    """`torch.zeros` is an operator of its own, so this function runs as Python."""
    counts = torch.zeros(bins, dtype=torch.int32, device=ids.device)
    histogram_kernel[(triton.cdiv(ids.numel(), 256),)](ids.contiguous(), counts, ids.numel(), BLOCK=256)
    return counts


@triton.jit
def positive_kernel(x, wanted, out, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    mask = tl.load(wanted + i, i < n, other=False)
    tl.store(out + i, tl.load(x + i, mask, other=0.0) > 0, i < n)


@tw.kernel_op
def positive_among(x: torch.Tensor, wanted: torch.Tensor) -> torch.Tensor:
    out = x.new_empty(x.shape, dtype=torch.bool)
    positive_kernel[(triton.cdiv(x.numel(), 512),)](x.contiguous(), wanted.contiguous(), out, x.numel(), BLOCK=512)
    return out
