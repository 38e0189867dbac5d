"""Each kernel that decodes packed weights gives `dequantize`'s values, and reads nothing outside its tensors."""

from unittest.mock import patch

import numpy as np
import pytest
import torch
from support import DEVICE, ON_GPU, tensor
from support.products import watching
from triton.runtime import interpreter

import tilewright as tw
from tilewright.moe import MXFP4, BlockFP8

KERNELS = {
    "tiled": {"block_m": 16, "block_n": 64, "block_k": 128},
    "tall tiles": {"block_m": 64, "block_n": 64, "block_k": 64},
    "one row, by dot": {"block_m": 1, "block_n": 4 if ON_GPU else 32, "block_k": 1024},
    "one row": {"block_m": 1, "block_n": 4 if ON_GPU else 64, "block_k": 32},
}
kernels = pytest.mark.parametrize("kernel", KERNELS)
dtypes = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)


def assert_as_dequantized(x, packed, kernel):
    """Exactly: each sum has one term that is not zero, and x is a power of two."""
    with watching() as device:
        actual = tw.matmul(x, packed, groups=tensor([len(x)]), out_dtype=torch.float32, split_k=1, **KERNELS[kernel])
    assert device.products
    expected = (x.double()[:, None] * packed.dequantize(x.dtype).double()).sum(-1).float()
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def lifts(dtype, depth):
    """A row of ones, and one that lifts the smallest weights into the normal range."""
    return tensor([[1.0], [2.0**15 if dtype is torch.float16 else 2.0**120]], dtype).expand(2, depth).contiguous()


@kernels
@dtypes
def test_every_mxfp4_value_at_the_edges_of_the_scale(kernel, dtype):
    edges = tensor([0, 1, 2, 101, 102, 103, 112, 127, 140, 141, 142, 143, 252, 253, 254, 255], torch.uint8)
    codes, scales = torch.cartesian_prod(torch.arange(16, device=DEVICE).to(torch.uint8), edges).T
    blocks = torch.zeros(1, len(codes), 1, 16, dtype=torch.uint8, device=DEVICE)
    blocks[0, :, 0, 5] = codes << 4
    assert_as_dequantized(lifts(dtype, 32), MXFP4(blocks, scales.reshape(1, -1, 1).contiguous()), kernel)


@kernels
@dtypes
@pytest.mark.share(5)
def test_block_fp8_at_the_edges_of_the_scale(kernel, dtype):
    scales = tensor([0, 2.0**-149, 2.0**-126, 1e-7, 300, -3e38, torch.inf, torch.nan]).reshape(1, -1, 1)
    values = torch.zeros(1, 8 * 128, 144, dtype=torch.uint8, device=DEVICE)
    values[0, :, 130] = torch.arange(8 * 128, device=DEVICE) % 128
    packed = BlockFP8(values.view(torch.float8_e4m3fn), torch.cat([torch.ones_like(scales), scales], 2))
    assert_as_dequantized(lifts(dtype, 144), packed, kernel)


def test_the_smallest_mxfp4_scale_reaches_the_gradient():
    ones = torch.full((1, 4, 1, 16), 0x22, dtype=torch.uint8, device=DEVICE)
    x = torch.full((2, 32), 2.0**120, dtype=torch.bfloat16, device=DEVICE, requires_grad=True)
    y = tw.matmul(x, MXFP4(ones, torch.zeros_like(ones[..., 0])), groups=tensor([2]))
    y.backward(torch.full_like(y, 2.0**120))
    assert (y == 32 * 2.0**-7).all() and (x.grad == 4 * 2.0**-7).all()


@pytest.mark.skipif(ON_GPU, reason="watches the interpreter's loads")
@pytest.mark.parametrize(("offset", "rows"), [(0, 3), (0, 5), (1, 4), (3, 5), (0, 4)])
def test_no_load_passes_either_end_of_the_scales(offset, rows):
    memory = torch.full((64,), 127, dtype=torch.uint8)
    packed = MXFP4(torch.full((1, rows, 1, 16), 0x22, dtype=torch.uint8), memory[offset:][:rows].view(1, rows, 1))
    read, load = set(), interpreter._interpreter.load

    def recording(pointers, mask, other, dtype):
        read.update((pointers[mask][:, None] + np.arange(dtype.itemsize, dtype=np.uint64)).ravel().tolist())
        return load(pointers, mask, other, dtype)

    with patch.object(interpreter._interpreter, "load", recording):
        assert_as_dequantized(lifts(torch.bfloat16, 32), packed, "tiled")
    assert [place for place in range(64) if memory.data_ptr() + place in read] == list(range(offset, offset + rows))
