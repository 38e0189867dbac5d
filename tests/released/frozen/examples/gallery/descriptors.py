"""Tensor descriptors in 1-D and 2-D, made on the host or on the device, and block pointers.

A descriptor needs an aligned tensor whose rows are a multiple of 16 bytes apart.
"""

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

import tilewright as tw

HAS_BLOCK_POINTERS = tuple(map(int, triton.__version__.split(".")[:2])) < (3, 9)


@triton.jit
def host_1d_kernel(x, out, BLOCK: tl.constexpr):
    start = tl.program_id(0) * BLOCK
    out.store([start], -x.load([start]))


@tw.kernel_op
def negate_host_1d(x: torch.Tensor) -> torch.Tensor:
    out = torch.empty_like(x)
    source, destination = (TensorDescriptor.from_tensor(tensor, [128]) for tensor in (x, out))
    host_1d_kernel[(triton.cdiv(x.numel(), 128),)](source, destination, BLOCK=128)
    return out


@triton.jit
def host_2d_kernel(x, out, SIDE: tl.constexpr):
    corner = [tl.program_id(0) * SIDE, tl.program_id(1) * SIDE]
    out.store(corner, -x.load(corner))


@tw.kernel_op
def negate_host_2d(x: torch.Tensor) -> torch.Tensor:
    out = torch.empty_like(x)
    source, destination = (TensorDescriptor.from_tensor(tensor, [32, 32]) for tensor in (x, out))
    host_2d_kernel[(triton.cdiv(x.shape[0], 32), triton.cdiv(x.shape[1], 32))](source, destination, SIDE=32)
    return out


@triton.jit
def device_1d_kernel(x, out, n, BLOCK: tl.constexpr):
    source = tl.make_tensor_descriptor(x, [n], [1], [BLOCK])
    destination = tl.make_tensor_descriptor(out, [n], [1], [BLOCK])
    start = tl.program_id(0) * BLOCK
    destination.store([start], -source.load([start]))


@tw.kernel_op
def negate_device_1d(x: torch.Tensor) -> torch.Tensor:
    out = x.new_empty(x.shape)
    device_1d_kernel[(triton.cdiv(x.numel(), 128),)](x.contiguous(), out, x.numel(), BLOCK=128)
    return out


@triton.jit
def device_2d_kernel(x, out, rows, columns, SIDE: tl.constexpr):
    source = tl.make_tensor_descriptor(x, [rows, columns], [columns, 1], [SIDE, SIDE])
    destination = tl.make_tensor_descriptor(out, [rows, columns], [columns, 1], [SIDE, SIDE])
    corner = [tl.program_id(0) * SIDE, tl.program_id(1) * SIDE]
    destination.store(corner, -source.load(corner))


@tw.kernel_op
def negate_device_2d(x: torch.Tensor) -> torch.Tensor:
    rows, columns = x.shape
    out = x.new_empty(rows, columns)
    device_2d_kernel[(triton.cdiv(rows, 32), triton.cdiv(columns, 32))](x.contiguous(), out, rows, columns, SIDE=32)
    return out


@triton.jit
def block_pointer_kernel(x, out, rows, columns, row_stride, column_stride, SIDE: tl.constexpr):
    corner = (tl.program_id(0) * SIDE, tl.program_id(1) * SIDE)
    source = tl.make_block_ptr(x, (rows, columns), (row_stride, column_stride), corner, (SIDE, SIDE), (1, 0))
    destination = tl.make_block_ptr(out, (rows, columns), (columns, 1), corner, (SIDE, SIDE), (1, 0))
    tl.store(destination, -tl.load(source, boundary_check=(0, 1)), boundary_check=(0, 1))


@tw.kernel_op
def negate_by_block_pointers(x: torch.Tensor) -> torch.Tensor:
    rows, columns = x.shape
    out = x.new_empty(rows, columns)
    block_pointer_kernel[(triton.cdiv(rows, 32), triton.cdiv(columns, 32))](x, out, rows, columns, *x.stride(), SIDE=32)
    return out
