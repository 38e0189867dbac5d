"""Huge, constant and masked rows through the norms, softmax and the losses, forward and backward."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, current_device, randn, served, with_target
from triton.runtime.interpreter import InterpreterBuilder

from tilewright.targets import ReductionTiles, RowTiles

each_float = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
# With the tiles below, these rows are resident, streamed and split.
each_path = pytest.mark.parametrize("shape", [(3, 77), (5, 1301), (1, 2089)], ids=str)


@pytest.fixture(autouse=True)
def like_a_gpu(monkeypatch):
    """Small tiles, and a `/` that multiplies by the reciprocal as a GPU's does, so that 41 / 41 is not 1."""

    def divide(self, x, y):
        return self.binary_op(x, y, lambda a, b: a * (1 / b))

    monkeypatch.setattr(InterpreterBuilder, "create_fdiv", divide)
    tiles = RowTiles(resident_bytes=8192, streamed=1024, streamed_warps=4)
    with with_target(replace(current_device().target, cores=4, rows=tiles, reduction=ReductionTiles())):
        yield


def _with_gradient(function, x, grad):
    x = x.detach().requires_grad_()
    y = function(x)
    return y.detach(), torch.autograd.grad(y, x, grad)[0]


def _assert_close(ours, exact):
    """To a few units in the last place of the largest value."""
    bound = 8 * torch.finfo(ours.dtype).eps * exact.abs().max().item()
    torch.testing.assert_close(ours.double(), exact, rtol=0, atol=bound)


@each_float
@each_path
@pytest.mark.parametrize("value", [33333.3, "min"])
def test_layer_norm_of_a_constant_row(value, shape, dtype):
    x = torch.full(shape, torch.finfo(dtype).min if value == "min" else value, dtype=dtype, device=DEVICE)
    grad = randn(*shape, dtype=dtype)

    def layer_norm():
        y, mean, rstd = torch.native_layer_norm(x, shape[1:], None, None, 2**-10)
        wanted = [True, False, False]
        return y, torch.ops.aten.native_layer_norm_backward(grad, x, shape[1:], mean, rstd, None, None, wanted)[0]

    y, grad_x = served(layer_norm)
    assert not y.any()
    _assert_close(grad_x, (grad.double() - grad.double().mean(1, keepdim=True)) * 2**5)


def test_layer_norm_of_a_row_whose_sum_overflows():
    """Its variance overflows too, so PyTorch gives zeros."""
    x = randn(2, 77).bfloat16()
    x[:, ::2] = torch.finfo(x.dtype).min / 4
    assert not served(F.layer_norm, x, [77]).any()


@pytest.mark.parametrize("value", [33333.3, 1e30])
def test_the_variance_of_a_constant_is_zero(value):
    """It is split into parts whose sizes are not powers of two."""
    x = torch.full((30001,), value, device=DEVICE)
    variance, mean = served(torch.var_mean, x)
    assert (variance.item(), mean.item()) == (0, x[0].item())


@each_float
@each_path
@pytest.mark.parametrize("function", [torch.softmax, torch.log_softmax])
def test_softmax_of_a_row_that_a_finite_mask_hides(function, shape, dtype):
    x, grad = torch.full(shape, torch.finfo(dtype).min, dtype=dtype, device=DEVICE), randn(*shape, dtype=dtype)
    results = served(_with_gradient, lambda x: function(x, 1), x, grad)
    for ours, exact in zip(results, _with_gradient(lambda x: function(x, 1), (x - x).double(), grad.double())):
        _assert_close(ours, exact)


@each_float
def test_cross_entropy_of_equal_huge_logits(dtype):
    x, target = torch.full((3, 77), torch.finfo(dtype).max, dtype=dtype, device=DEVICE), torch.arange(3, device=DEVICE)
    results = served(_with_gradient, lambda x: F.cross_entropy(x, target), x, None)
    for ours, exact in zip(results, _with_gradient(lambda x: F.cross_entropy(x, target), (x - x).double(), None)):
        _assert_close(ours, exact)


def test_the_slope_of_tanh_gelu_while_the_square_is_finite():
    x = torch.tensor([1.5e19, -1.5e19], device=DEVICE)
    _, slope = served(_with_gradient, lambda x: F.gelu(x, approximate="tanh"), x, torch.ones_like(x))
    assert slope.tolist() == [1, 0]
