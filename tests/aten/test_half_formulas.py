"""The cheaper formulas that 16-bit results use, against float64."""

import math

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, served, tensor

pytestmark = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
MAGNITUDES = [0.0, 1e-40, 1e-7, 0.5, 1.0, 3.0, 6e4, 3e38, math.inf]


def _every_value(dtype):
    return torch.arange(-(2**15), 2**15, device=DEVICE).to(torch.int16).view(dtype)


def _assert_rounded(result, exact):
    """The error is at most 0.51 ulp, and a zero has the right sign."""
    info = torch.finfo(result.dtype)
    ulp = info.eps * 2 ** exact.abs().clamp(min=info.tiny).log2().floor()
    close = ((result - exact).abs() <= 0.51 * ulp) | (result == exact)
    assert torch.where(exact.isnan(), result.isnan(), close & (result.signbit() == exact.signbit())).all()


def test_atan_of_every_value(dtype):
    x = _every_value(dtype)
    _assert_rounded(served(torch.atan, x), x.double().atan())


@pytest.mark.parametrize("function", [torch.sigmoid, F.silu])
def test_sigmoid_and_silu_of_every_value(function, dtype):
    x = _every_value(dtype).clamp(min=-88)  # below this, exp(-x) overflows float32 in PyTorch too
    _assert_rounded(served(function, x), function(x.double()))


def test_atan2_in_every_quadrant_and_at_special_values(dtype):
    special = tensor([*MAGNITUDES, *(-value for value in MAGNITUDES), math.nan]).to(dtype)
    values = torch.cat([special, torch.linspace(-4, 4, 205, device=DEVICE).to(dtype)])
    y, x = values[:, None], values
    _assert_rounded(served(torch.atan2, y, x), torch.atan2(y.double(), x.double()))
