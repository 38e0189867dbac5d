"""Elementwise losses and the loss of images, against PyTorch's kernels and against float64."""

import math
from dataclasses import replace
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, ON_GPU, current_device, ours, randn, run_ours, served, tensor, with_target
from support.compare import assert_agrees, in_float64

import tilewright as tw

REDUCTIONS = ["none", "mean", "sum"]


def _both_ways(loss, x, *args):
    x = x.detach().requires_grad_()
    y = loss(x, *args)
    grad = (torch.arange(y.numel(), device=DEVICE) % 5 - 1.5).view(y.shape).to(y.dtype)
    return y.detach(), torch.autograd.grad(y, x, grad)[0]


def _check(loss, *tensors, ran=()):
    with ours(count_unserved=True):
        result = _both_ways(loss, *tensors)
    report = tw.report(reset=True)
    assert report.ran.keys() >= set(ran) and not report.declined and not report.unserved, report
    assert_agrees(result, _both_ways(loss, *tensors), _both_ways(loss, *in_float64(tensors)), scale=4, inputs=tensors)


def _with_logits(x, target, weight, **options):
    return F.binary_cross_entropy_with_logits(x, target, weight, pos_weight=weight[:1] + 1, **options)


LOSSES = {
    "huber_loss": lambda x, target, _, **options: F.huber_loss(x, target, delta=0.5, **options),
    "smooth_l1_loss": lambda x, target, _, **options: F.smooth_l1_loss(x, target, beta=0.75, **options),
    "soft_margin_loss": lambda x, target, _, **options: F.soft_margin_loss(x, target, **options),
    "binary_cross_entropy": F.binary_cross_entropy,
    "binary_cross_entropy_with_logits": _with_logits,
}


@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize("name", LOSSES)
def test_a_loss_on_a_small_grid(name, reduction):
    dtype = torch.float64 if reduction == "sum" else torch.float32
    x, target, weight = (
        randn(67, 33, dtype=dtype).t(),
        randn(33, 67, dtype=dtype).sigmoid(),
        randn(67, dtype=dtype).abs(),
    )
    x = x.sigmoid() if name == "binary_cross_entropy" else x
    with with_target(replace(current_device().target, max_grid=(2, 1, 1))):
        _check(partial(LOSSES[name], reduction=reduction), x, target, weight, ran=[name])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", LOSSES)
def test_edge_values(name, dtype):
    """PyTorch's CPU kernel gives a NaN error a finite gradient of smooth L1, and its GPU kernel does not."""
    values = [0, 1e-30, 0.25, 0.5, 0.75, 1]
    if name != "binary_cross_entropy":
        values += [-0.5, 30, -80, math.inf, -math.inf, *[math.nan] * (ON_GPU or name != "smooth_l1_loss")]
    x, target = torch.cartesian_prod(tensor(values), tensor([0, 0.25, 1])).to(dtype).t().contiguous()
    _check(partial(LOSSES[name], reduction="none"), x, target, torch.ones_like(x), ran=[name])


@pytest.mark.parametrize("loss", [F.l1_loss, partial(F.kl_div, reduction="batchmean")])
def test_the_composite_losses_need_no_other_kernel(loss):
    _check(loss, randn(5, 7), randn(5, 7).softmax(1))


@pytest.mark.skipif(ON_GPU, reason="a device-side assertion ends the process")
@pytest.mark.parametrize(("x", "target"), [(1.5, 0.5), (0.5, -0.1), (math.nan, 0.5)])
def test_a_value_that_is_no_probability_is_an_error(x, target):
    with ours(), pytest.raises(RuntimeError, match=r"device-side assert.*between 0 and 1"):
        F.binary_cross_entropy(tensor([0.5, x]), tensor([0.5, target]), reduction="none")


def test_a_threshold_that_is_not_positive_is_pytorchs():
    with ours(), pytest.raises(RuntimeError, match="non-positive"):
        F.huber_loss(randn(3), randn(3), delta=0)


@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize(("shape", "dtype"), [((3, 35, 9, 40), torch.bfloat16), ((2, 5, 23, 27), torch.float32)])
def test_the_loss_of_images_on_a_small_grid(shape, dtype, reduction):
    x, weight = randn(*shape, dtype=dtype), randn(shape[1], dtype=dtype).abs()
    target = torch.randint(shape[1], (shape[0], *shape[:1:-1]), device=DEVICE).mT
    target[0, 0], x[0, :, 0] = 255, math.nan  # ignored pixels count for nothing, whatever they hold
    loss = partial(F.nll_loss, reduction=reduction, ignore_index=255)
    with with_target(replace(current_device().target, max_grid=(2, 1, 1))):
        _check(loss, x, target, weight, ran=["nll_loss2d_forward", "nll_loss2d_backward"])


def test_cross_entropy_of_channels_last_images_and_of_none_that_count():
    x, target = randn(2, 4, 3, 8).to(memory_format=torch.channels_last), torch.randint(4, (2, 3, 8), device=DEVICE)
    _check(F.cross_entropy, x, target, ran=["nll_loss2d_forward", "nll_loss2d_backward"])
    assert_agrees(served(F.nll_loss, x, target), F.nll_loss(x, target), scale=1)
    (loss, grad), _ = run_ours(_both_ways, F.cross_entropy, x, torch.full_like(target, -100))
    assert loss.isnan() and not grad.any()


@pytest.mark.skipif(ON_GPU, reason="a device-side assertion ends the process")
@pytest.mark.parametrize("bad", [-1, 4, 2**32])
def test_a_pixel_with_no_such_class_is_an_error(bad):
    with ours(), pytest.raises(RuntimeError, match="target out of bounds"):
        F.nll_loss(randn(1, 4, 1, 2), tensor([[[0, bad]]]))
