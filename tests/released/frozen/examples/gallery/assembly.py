"""Inline PTX and AMD assembly, pure and impure, and source that holds quotes and backslashes.

The interpreter runs no assembly, so each kernel also has a branch in plain Triton.
"""

import torch
import triton
import triton.language as tl
from triton.language import target_info

import tilewright as tw


@triton.jit
def xor_kernel(x, y, out, n, BLOCK: tl.constexpr):
    """A docstring with "double" and 'single' quotes, \"\"\"three in a row\"\"\", and a backslash: \\."""
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    a, b = tl.load(x + i, i < n), tl.load(y + i, i < n)
    if target_info.is_cuda():
        bits = tl.inline_asm_elementwise(
            "{\n\t// \"a\" ^ 'b' \\ pure\n\txor.b32 $0, $1, $2;\n}", "=r,r,r", [a, b], tl.int32, is_pure=True, pack=1
        )
    elif target_info.is_hip():
        bits = tl.inline_asm_elementwise(
            "; \"a\" ^ 'b' \\ pure\n\tv_xor_b32 $0, $1, $2", "=v,v,v", [a, b], tl.int32, is_pure=True, pack=1
        )
    else:
        bits = a ^ b
    tl.store(out + i, bits, i < n)


@tw.kernel_op
def xor(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    """Of int32 tensors."""
    out = x.new_empty(x.shape)
    xor_kernel[(triton.cdiv(x.numel(), 256),)](x.contiguous(), y.contiguous(), out, x.numel(), BLOCK=256)
    return out


@triton.jit
def sleepy_copy_kernel(x, out, n, BLOCK: tl.constexpr):
    """Nothing uses the result of this assembly. It stays because it is impure."""
    if target_info.is_cuda():
        tl.inline_asm_elementwise("nanosleep.u32 20; mov.u32 $0, 0;", "=r", [], tl.int32, is_pure=False, pack=1)
    elif target_info.is_hip():
        tl.inline_asm_elementwise("s_sleep 1\n\tv_mov_b32 $0, 0", "=v", [], tl.int32, is_pure=False, pack=1)
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + i, tl.load(x + i, i < n), i < n)


@tw.kernel_op
def sleepy_copy(x: torch.Tensor) -> torch.Tensor:
    out = x.new_empty(x.shape)
    sleepy_copy_kernel[(triton.cdiv(x.numel(), 256),)](x.contiguous(), out, x.numel(), BLOCK=256)
    return out
