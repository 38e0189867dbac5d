"""Dot products, products with an activation, another dtype or a scaling recipe, and assertions."""

import math
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, ON_GPU, current_device, ours, randn, run_ours, served, tensor, with_target
from support.compare import assert_agrees, in_float64
from torch.nn.functional import ScalingType

from tilewright.aot import dry_run
from tilewright.core import REGISTRY, Policy
from tilewright.targets import SM90

FP8 = torch.float8_e4m3fn
needs_fp8 = pytest.mark.skipif(FP8 not in current_device().target.gemm.fp8_dtypes, reason="needs fp8")


@pytest.mark.parametrize(
    "function",
    [
        lambda x: torch.dot(x[0], x[1]),
        lambda x: torch.vdot(x[:, 0], x[:, 3]),
        lambda x: torch.dot(x[0, :0], x[1, :0]),
        lambda x: x.sqrt().nansum(1),
        lambda x: x[:, :40].sqrt().aminmax(dim=0),
        lambda x: x[0].aminmax(),
        lambda x: torch._foreach_max([x[0], x[1].sqrt(), x[2, :1].clone(), -x[0].abs()]),
        lambda x: torch.eye(40, 70, dtype=x.dtype, device=DEVICE),
        lambda x: [torch.linspace(-1.5, 7, steps, dtype=x.dtype, device=DEVICE) for steps in (0, 1, 2, 2051)],
    ],
)
def test_reductions_and_factories_on_a_small_grid(function):
    x = randn(3, 2052)
    with with_target(replace(current_device().target, max_grid=(2, 1, 1))):
        result = served(function, x)
    assert_agrees(result, function(x), function(x.double()), scale=50)


@pytest.mark.parametrize("use_gelu", [False, True])
def test_addmm_activation(use_gelu):
    tensors = randn(24), randn(5, 40) / 4, randn(40, 24)
    tensors[1][0, 0] = math.nan
    bias, x, w = in_float64(tensors)
    exact = F.gelu(x @ w + bias, approximate="tanh" if ON_GPU else "none") if use_gelu else (x @ w + bias).relu()
    result = served(torch._addmm_activation, *tensors, use_gelu=use_gelu)
    torch.testing.assert_close(result, exact.float(), rtol=1e-5, atol=1e-5, equal_nan=True)


WITH_OUT_DTYPE = {
    "mm.dtype": lambda c, x, w, **given: torch.mm(x[0], w[0], **given),
    "bmm.dtype": lambda c, x, w, **given: torch.bmm(x, w, **given),
    "addmm.dtype": lambda c, x, w, **given: torch.addmm(c[0], x[0], w[0], beta=0.5, **given),
    "baddbmm.dtype": lambda c, x, w, **given: torch.baddbmm(c, x, w, alpha=2, **given),
}


@pytest.mark.parametrize("name", [*list(WITH_OUT_DTYPE)[:3], pytest.param("baddbmm.dtype", marks=pytest.mark.gpu)])
def test_a_float32_result_of_16_bit_operands(name):
    """PyTorch has these only on a GPU. Elsewhere those with a meta kernel are planned."""
    tensors = randn(2, 40, 24), randn(2, 40, 64, dtype=torch.bfloat16), randn(2, 64, 24, dtype=torch.bfloat16)
    product = WITH_OUT_DTYPE[name]
    if ON_GPU:
        result = served(product, *tensors, out_dtype=torch.float32)
        torch.testing.assert_close(result, product(*in_float64(tensors)).float(), rtol=1e-5, atol=1e-4)
    elif name == "addmm.dtype" and torch.__version__ < "2.13":
        pytest.skip("PyTorch's own meta kernel raises")
    else:
        (call,) = dry_run.calls_of(lambda: product(*tensors, out_dtype=torch.float32), SM90, Policy("all"))
        assert call.op == name and dry_run.plan(call, SM90).plan.results[0].dtype is torch.float32


@needs_fp8
@pytest.mark.skipif(not REGISTRY["_scaled_mm_v2"].runs_on(DEVICE), reason="torch 2.11 has it only on a GPU")
@pytest.mark.parametrize("recipe", ["TensorWise", "RowWise", "BlockWise1x128"])
def test_scaled_mm_by_recipe(recipe):
    m, n, k = 20, 144, 256
    x, w = randn(m, k).to(FP8), randn(n, k).to(FP8).t()
    if recipe == "BlockWise1x128":
        scales, w_recipe = (randn(2, m).t(), randn(2, 4).t()), ScalingType.BlockWise128x128
        each = (
            scales[0].repeat_interleave(128, 1),
            scales[1].repeat_interleave(128, 0).repeat_interleave(128, 1)[:k, :n],
        )
    else:
        scales = each = (randn(m, 1), randn(1, n)) if recipe == "RowWise" else (randn(1), randn(1))
        w_recipe = getattr(ScalingType, recipe)
    result = served(F.scaled_mm, x, w, scales[0], getattr(ScalingType, recipe), scales[1], w_recipe)
    exact = (x.double() * each[0]) @ (w.double() * each[1])
    torch.testing.assert_close(result, exact.bfloat16(), rtol=2**-7, atol=2**-9 * exact.abs().max().item())


def test_an_assertion_that_holds():
    _, report = run_ours(lambda: [torch._assert_async(tensor([-0.5])), torch._assert_async(tensor(True), 'it\'s "so"')])
    assert report.ran == {"_assert_async": 1, "_assert_async.msg": 1}
    with ours(), pytest.raises(RuntimeError, match="more than one value"):
        torch._assert_async(tensor([1, 1]))


@pytest.mark.skipif(ON_GPU, reason="a device-side assertion ends the process")
def test_an_assertion_that_fails_gives_its_message():
    with ours(), pytest.raises(RuntimeError, match=r"device-side assert.*the mask is empty"):
        torch._assert_async(tensor(False), "the mask is empty")


def test_aminmax_of_everything_leaves_keepdim_to_pytorch():
    """Its CPU kernel keeps the dimensions, and its CUDA kernel drops them."""
    x = randn(2, 3)
    (least, _), report = run_ours(x.aminmax, keepdim=True)
    assert least.shape == x.aminmax(keepdim=True).min.shape and "keepdim" in str(report.reasons["aminmax"])
