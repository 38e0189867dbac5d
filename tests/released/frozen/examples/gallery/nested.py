"""Nested jit calls, in a module that imports the language's names directly and has no `tl`."""

import torch
from triton import cdiv, jit
from triton.language import arange, constexpr, float32, load, program_id, sqrt, store

import tilewright as tw


@jit
def square(value):
    return value * value


@jit
def load_square(pointers, mask):
    return square(load(pointers, mask).to(float32))


@jit
def hypot_kernel(x, y, out, n, BLOCK: constexpr):
    i = program_id(0) * BLOCK + arange(0, BLOCK)
    store(out + i, sqrt(load_square(x + i, i < n) + load_square(y + i, i < n)), i < n)


@tw.kernel_op
def hypot(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    out = x.new_empty(x.shape)
    hypot_kernel[(cdiv(x.numel(), 512),)](x.contiguous(), y.contiguous(), out, x.numel(), 512)
    return out
