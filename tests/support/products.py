"""Operands, a tolerance and a record of launches, for the tests of matrix products."""

from contextlib import contextmanager
from dataclasses import replace

import torch
from torch.utils._pytree import tree_leaves

from support import DEVICE, INDEX, ON_GPU, current_device, randn, standing_in
from support.compare import assert_agrees
from tilewright.kernels.gemm.kernel import gemm
from tilewright.runtime.device import Device

FLOATS = [torch.bfloat16, torch.float16, torch.float32, torch.float64]
# Aligned in every dtype, and no multiple of a tile.
M, N, K = (400, 528, 1040) if ON_GPU else (48, 80, 144)

LAYOUTS = {
    "rows": lambda *shape, dtype: randn(*shape, dtype=dtype),
    "columns": lambda *shape, dtype: randn(*shape[:-2], shape[-1], shape[-2], dtype=dtype).mT,
    "padded": lambda *shape, dtype: randn(*shape[:-1], shape[-1] + 16, dtype=dtype)[..., : shape[-1]],
    "offset": lambda *shape, dtype: randn(*shape[:-1], shape[-1] + 1, dtype=dtype)[..., 1:],
    "stepped": lambda *shape, dtype: randn(*shape[:-1], 2 * shape[-1], dtype=dtype)[..., ::2],
    "one row": lambda *shape, dtype: randn(shape[-1], dtype=dtype).expand(shape),
    "one column": lambda *shape, dtype: randn(*shape[:-1], 1, dtype=dtype).expand(shape),
    "one value": lambda *shape, dtype: randn(dtype=dtype).expand(shape),
}


def fp8_dtype():
    """The 4-bit-exponent format that the tests' device multiplies, or None."""
    return min(current_device().target.gemm.fp8_dtypes, key=str, default=None)


def assert_product(ours, stock, exact):
    """Sums cancel, so an element's error follows the size of its whole tensor."""
    for actual, expected, reference in zip(*map(tree_leaves, (ours, stock, exact)), strict=True):
        size = reference.detach().nan_to_num(0, 0, 0).abs().max().item() if reference.numel() else 0
        # Stock's float64 is the reference itself, and on a GPU it splits float32 sums that we add in one run.
        slack = 8 if expected.dtype is torch.float64 or ON_GPU else 1
        assert_agrees(actual, expected, reference, scale=slack * size, overall=True)


class Watched(Device):
    """Runs its kernels, and records each launch that is planned."""

    def __init__(self, target):
        super().__init__(target, max(INDEX, 0), current_device()._cuda_driver)
        self.launches = []

    def launcher(self, launch):
        self.launches.append(launch)
        return super().launcher(launch)

    @property
    def products(self):
        return [launch for launch in self.launches if launch.kernel is gemm]


def schedule_of(launch):
    """(tiles, splits, group_m)."""
    row_tiles, column_tiles, batch, group_m, splits, _ = launch.args[3]
    return row_tiles * column_tiles * batch * splits, splits, group_m


def watching(**changes):
    return standing_in(Watched(replace(current_device().target, **changes)))


@contextmanager
def float32_precision(name, settings=torch.backends.cuda.matmul):
    before, settings.fp32_precision = settings.fp32_precision, name
    try:
        yield
    finally:
        settings.fp32_precision = before


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device=DEVICE)
