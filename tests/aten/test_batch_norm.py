"""Batch norm and instance norm, against their formulas in float64."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from support import ON_GPU, current_device, ours, randn, run_ours, served, with_target
from support.compare import assert_agrees, assert_same_layout, in_float64

import tilewright as tw
from tilewright.core import REGISTRY, Planner, Policy
from tilewright.core.spec import spec_of
from tilewright.kernels.batch_norm import planning
from tilewright.kernels.batch_norm.kernels import chained
from tilewright.targets import SM90

aten = torch.ops.aten
MOMENTUM, EPS = 0.25, 1e-3
# Each way to share out channels: whole ones, short ones stacked, and splits that are merged.
LAYOUTS = {
    "planes of vectors": ((5, 3, 8, 32), False),
    "odd planes": ((6, 5, 7, 7), False),
    "short channels": ((2, 7, 12), False),
    "split channels": ((3, 2, 24008), False),
    "channels last": ((3, 24, 5, 5), True),
    "odd channels last": ((2, 5, 3, 4, 3), True),
    "split rows": ((4501, 8), True),
}


def made(shape, channels_last, dtype=torch.float32):
    return (
        randn(shape[0], *shape[2:], shape[1], dtype=dtype).movedim(-1, 1)
        if channels_last
        else randn(*shape, dtype=dtype)
    )


def vectors_for(x, dtype):
    """The weight, the bias, and the running mean and variance."""
    *others, variance = [randn(x.shape[1], dtype=dtype) for _ in range(4)]
    return *others, variance.abs()


def formula(x, running_mean, running_var, weight, bias, training, momentum, eps):
    rows = x.movedim(1, -1)
    flat = rows.reshape(-1, x.shape[1])
    mean = flat.sum(0) / len(flat) if training else running_mean
    variance = ((flat - mean) ** 2).sum(0) / len(flat) if training else running_var
    if training:
        running_mean.lerp_(mean.detach(), momentum)
        running_var.lerp_(variance.detach() * len(flat) / (len(flat) - 1), momentum)
    return ((rows - mean) / (variance + eps).sqrt() * weight + bias).movedim(-1, 1)


def step(function, x, grad, weight, bias, mean, variance, training=True):
    leaves = [t.detach().requires_grad_() for t in (x, weight, bias)]
    mean, variance = mean.detach().clone(), variance.detach().clone()
    y = function(leaves[0], mean, variance, *leaves[1:], training, MOMENTUM, EPS)
    return y, mean, variance, *torch.autograd.grad(y, leaves, grad)


def assert_near(found, exact, tolerance=2e-6):
    """Within one rounding of each element, and a few of float32's in the largest."""
    for ours_, truth in zip(found, exact, strict=True):
        atol = (1e-13 if ours_.dtype is torch.float64 else tolerance) * truth.abs().max().item()
        torch.testing.assert_close(ours_.double(), truth, rtol=torch.finfo(ours_.dtype).eps, atol=atol)


def check(*args, training=True):
    found = served(step, F.batch_norm, *args, training)
    assert_same_layout(found, step(F.batch_norm, *args, training))
    assert_near(found, step(formula, *in_float64(args), training))


@pytest.fixture
def many_cores():
    """With one core, the interpreter would never split a channel."""
    with with_target(current_device().target.changed(cores=7)):
        yield


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("dtype", "training"), [(torch.bfloat16, True), (torch.float32, False)], ids=str)
def test_both_directions(layout, dtype, training, many_cores):
    x, grad = (made(*LAYOUTS[layout], dtype) for _ in range(2))
    check(x + 3, grad, *vectors_for(x, torch.float32), training=training)


@pytest.mark.parametrize("layout", ["odd planes", "channels last"])
@pytest.mark.parametrize("dtypes", [(torch.float16, torch.float32), (torch.float64, torch.float64)], ids=str)
def test_other_dtypes(layout, dtypes):
    x, grad = (made(*LAYOUTS[layout], dtypes[0]) for _ in range(2))
    check(x, grad, *vectors_for(x, dtypes[1]))


def test_long_channels_that_overflow_l2_take_one_kernel():
    x, grad = randn(5, 3, 10004) + 3, randn(5, 3, 10004)
    target = current_device().target.changed(cores=1)
    args = (spec_of(x), None, None, None, None, True, MOMENTUM, EPS)
    plan = REGISTRY["native_batch_norm"].plan(Planner(target, Policy(), 1), args)
    assert (plan.launches[-1].kernel is chained) == (target.backend != "hip")
    with with_target(target):
        check(x, grad, *vectors_for(x, torch.float32))


def test_16_bit_parameters():
    x, grad = (made(*LAYOUTS["channels last"], torch.bfloat16) for _ in range(2))
    args = (x, grad, *vectors_for(x, torch.bfloat16))
    exact = step(formula, *in_float64(args))
    assert_agrees(served(step, F.batch_norm, *args), step(F.batch_norm, *args), exact, overall=True)


def test_strided_and_unaligned_tensors():
    x, grad = randn(4, 10, 6)[1:, 1:].mT, randn(6, 9).expand(3, 6, 9)
    weight, bias, mean, variance = randn(6, 4).abs().T
    exact = in_float64((x, mean, variance, weight, bias))
    y, *_ = served(aten.native_batch_norm, x, weight, bias, mean, variance, True, 0.1, 1e-5)
    with torch.no_grad():
        assert_near((y, mean, variance), (formula(*exact, True, 0.1, 1e-5), *exact[1:3]))
    check(x, grad, weight, bias, mean, variance)


@pytest.mark.parametrize("layout", ["odd planes", "split channels", "split rows"])
@pytest.mark.parametrize("first", [0, 3e3], ids=["plain", "outlier first"])
def test_the_variance_survives_a_huge_mean(layout, first, many_cores):
    x = made(*LAYOUTS[layout]) + 1e5
    x[(0, slice(None), *[0] * (x.ndim - 2))] += first
    _, mean, rstd = served(aten.native_batch_norm, x, None, None, None, None, True, 0.0, 0.0)
    variance, exact = torch.var_mean(x.double(), [0, *range(2, x.ndim)], correction=0)
    assert_near((mean, rstd), (exact, variance.rsqrt()), 1e-4)


@pytest.mark.parametrize("layout", ["odd planes", "split rows"])
def test_edge_values_stay_in_their_channel(layout, many_cores):
    x, grad = (made(*LAYOUTS[layout]) for _ in range(2))
    x[:, 0] = 1234.567
    x[-1, 1], x[0, 2], grad[-1, 3] = torch.nan, torch.inf, torch.nan
    weight, bias, *running = vectors_for(x, torch.float32)
    found = served(step, F.batch_norm, x, grad, weight, bias, *running)
    assert (found[0][:, 0] == bias[0]).all()
    for ours_, truth in zip(found, step(formula, *in_float64((x, grad, weight, bias, *running)))):
        assert torch.equal(ours_.isfinite(), truth.isfinite())


@pytest.mark.parametrize("served_alone", ["forward", "backward"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_saved_statistics_suit_pytorchs_kernels(served_alone, dtype):
    """On a GPU, float16 goes by cuDNN's names."""
    x, grad = (made(*LAYOUTS["channels last"], dtype) for _ in range(2))
    args = (x, grad, *vectors_for(x, torch.float32))
    names = [name for name in tw.ops() if "batch_norm" in name and ("backward" in name) == (served_alone == "backward")]
    tw.report(reset=True)
    with ours(include=names):
        found = step(F.batch_norm, *args)
    assert sum(tw.report().ran.values()) == 1
    assert_near(found, step(formula, *in_float64(args)), 1e-5)


@pytest.mark.parametrize("mask", [[True, False, False], [False, True, False], [False, False, True]], ids=str)
@pytest.mark.parametrize("layout", ["split channels", "split rows"])
def test_some_gradients_alone(layout, mask, many_cores):
    x, grad = (made(*LAYOUTS[layout]) for _ in range(2))
    weight = randn(x.shape[1])
    _, *saved = aten.native_batch_norm(x, weight, None, None, None, True, 0.0, EPS)
    call = partial(aten.native_batch_norm_backward, grad, x, weight, None, None, *saved, True, EPS, mask)
    torch.testing.assert_close(served(call), call(), rtol=1e-4, atol=1e-4)


def test_instance_norm_is_batch_invariant_on_request(many_cores):
    x, weight, bias = randn(4, 2, 40000), randn(2), randn(2)
    with ours(batch_invariant=True):
        whole, alone = (F.instance_norm(batch, weight=weight, bias=bias) for batch in (x, x[2:3]))
    assert torch.equal(whole[2:3], alone)
    assert_near([whole], [F.instance_norm(x.double(), weight=weight.double(), bias=bias.double())])


@pytest.mark.parametrize("layout", ["split channels", "split rows"])
def test_a_small_grid(layout):
    x, grad = (made(*LAYOUTS[layout]) for _ in range(2))
    with with_target(current_device().target.changed(cores=7, max_grid=(2, 1, 1))):
        check(x, grad, *vectors_for(x, torch.float32))


@pytest.mark.parametrize("shape", [(2, 64, 323, 323, 323), (2**32, 2)], ids=["huge images", "huge channels"])
def test_factors_of_64_bit_offsets_have_64_bits(shape):
    x = spec_of(torch.empty(shape, dtype=torch.bfloat16, device="meta"))
    args = (x, None, None, None, None, True, MOMENTUM, EPS)
    for launch in REGISTRY["native_batch_norm"].plan(Planner(SM90, Policy(), 1), args).launches:
        (extent,) = [arg for arg in launch.args if isinstance(arg, planning.Extent)]
        assert extent.plane.dtype is extent.chunk.dtype is torch.int64


@pytest.mark.parametrize("layout", ["split channels", "split rows"])
def test_64_bit_offsets(layout, many_cores, monkeypatch):
    monkeypatch.setattr(planning, "index_dtype", lambda *_: torch.int64)
    x, grad = (made(*LAYOUTS[layout]) for _ in range(2))
    check(x, grad, *vectors_for(x, torch.float32))


@pytest.mark.parametrize(("name", "training"), [("cudnn_batch_norm", False), ("miopen_batch_norm", True)])
def test_the_libraries_names_save_what_their_meta_kernels_do(name, training):
    x = torch.empty(4, 16, 5, 5, dtype=torch.float16, device="meta", memory_format=torch.channels_last)
    vectors = [torch.empty(16, device="meta") for _ in range(4)]
    specs = [spec_of(t, slot) for slot, t in enumerate((x, *vectors))]
    plan = REGISTRY[name].plan(Planner(SM90, Policy(), 5), (*specs, training, 0.1, EPS))
    expected = getattr(aten, name)(x, *vectors, training, 0.1, EPS)
    assert [s.shape for s in plan.results] == [t.shape for t in expected]
    # MIOpen saves the weight's dtype too, whatever the meta kernel of torch 2.11 says.
    assert [s.dtype for s in plan.results[:3]] == [x.dtype, torch.float32, torch.float32]
    assert plan.results[0].strides == x.stride()


@pytest.mark.skipif(ON_GPU, reason="the message is the CPU kernel's")
def test_bad_input_gets_pytorchs_error():
    with pytest.raises(RuntimeError, match="mixed dtype"):
        run_ours(F.batch_norm, randn(4, 3), randn(3, dtype=torch.float64), randn(3, dtype=torch.float64))
    assert tw.report().declined
