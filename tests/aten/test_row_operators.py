"""softmax and the norms, forward and backward, on every path of the row template."""

import math
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from support import (
    DEVICE,
    ON_GPU,
    DryDevice,
    current_device,
    ours,
    randn,
    run_ours,
    served,
    standing_in,
    tensor,
    with_target,
)
from support.bounds import bounds_checked
from support.compare import assert_agrees, in_float64

import tilewright as tw
from tilewright.aten import norms
from tilewright.core import REGISTRY
from tilewright.operators import library
from tilewright.targets import SM90, RowTiles

FUNCTIONS = {
    "_softmax": lambda x, w, b: x.softmax(-1),
    "_log_softmax": lambda x, w, b: x.log_softmax(-1),
    "native_layer_norm": lambda x, w, b: F.layer_norm(x, w.shape, w, b),
    "_fused_rms_norm": lambda x, w, b: F.rms_norm(x, w.shape, w),
}
# With the tiles below: stacked, resident, odd, streamed, streamed and odd, split, split and odd.
SHAPES = [(70, 8), (3, 1024), (9, 77), (5, 2600), (5, 1301), (1, 5200), (2, 3001)]
SMALL_TILES = {"cores": 4, "rows": RowTiles(resident_bytes=8192, streamed=1024, streamed_warps=4)}


@pytest.fixture
def small_tiles():
    with with_target(replace(current_device().target, **SMALL_TILES, max_grid=(4, 1, 1))):
        yield


def _with_gradients(function, grad, *inputs):
    inputs = [x.detach().requires_grad_() for x in inputs]
    y = function(*inputs)
    return y, *(g for g in torch.autograd.grad(y, inputs, grad, allow_unused=True) if g is not None)


def _check(function, grad, *inputs, scale=4.0):
    result = served(_with_gradients, function, grad, *inputs)
    ran = set(tw.report().ran)
    stock, exact = (_with_gradients(function, *args) for args in [(grad, *inputs), in_float64((grad, *inputs))])
    assert_agrees(result, stock, exact, scale=scale, overall=True)
    return ran


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize("dtype", [pytest.param(torch.bfloat16, marks=pytest.mark.quick), torch.float32], ids=str)
@pytest.mark.parametrize("name", [name for name in FUNCTIONS if REGISTRY[name].runs_on(DEVICE)])
def test_every_path(name, dtype, shape, small_tiles):
    x, grad = randn(*shape, dtype=dtype) * 3, randn(*shape, dtype=dtype)
    ran = _check(FUNCTIONS[name], grad, x, randn(shape[1], dtype=dtype), randn(shape[1], dtype=dtype))
    assert name in ran and any(other.startswith(f"{name}_backward") for other in ran)


@pytest.mark.parametrize("shape", [(19, 1000), (3, 90, 64)], ids=str)
@pytest.mark.parametrize("affine", ["weight", "bias", "both"])
def test_many_rows_give_the_affine_gradients_in_the_same_pass(shape, affine, small_tiles, monkeypatch):
    def norm(x, w, b):
        return F.layer_norm(x, w.shape, None if affine == "bias" else w, None if affine == "weight" else b)

    monkeypatch.setattr(norms, "AFFINE_GRADIENTS", None)  # the separate pass
    _check(norm, randn(*shape), randn(*shape), randn(shape[-1]), randn(shape[-1]), scale=30)


@pytest.mark.parametrize("shape", [(2, 19, 64), (3, 700, 5), (1, 1500, 16), (40, 3, 2)], ids=str)
def test_softmax_along_a_middle_dimension(shape, small_tiles):
    _check(lambda x: x.softmax(1), randn(*shape), randn(*shape))
    _check(lambda x: x.log_softmax(1), tensor(0.5).expand(shape), randn(*shape[::-1]).permute(2, 1, 0))


@pytest.mark.parametrize("width", [4, 5200])
def test_softmax_of_masked_and_nan_rows(width, small_tiles):
    x = torch.full((4, width), -math.inf, device=DEVICE)
    x[0, -2:], x[1, 0], x[2, 1] = 5, math.nan, math.inf
    for rows in (x, x[:1]):
        assert_agrees(served(rows.softmax, 1), rows.softmax(1))
        assert_agrees(served(rows.log_softmax, 1), rows.log_softmax(1))


@pytest.mark.parametrize("shape", [(9, 1027), (2, 5201)], ids=["streamed", "split"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_peeled_rows_count_each_element_at_their_ends_once(shape, dtype, small_tiles):
    x, grad = torch.full(shape, -math.inf, dtype=dtype, device=DEVICE), randn(*shape, dtype=dtype)
    x[:, :17], x[:, -17:] = randn(shape[0], 17), randn(shape[0], 17)
    x[0, :17] = x[0, -17:-1] = -math.inf
    _check(lambda x: x.softmax(-1), grad, x)
    x[0, -1], x[1, 0] = math.inf, math.nan
    _check(lambda x: x.log_softmax(-1), grad, x)
    _check(lambda x: x.log_softmax(-1), tensor(0.5, dtype).expand(shape), grad)
    _check(lambda x: F.layer_norm(x, shape[1:]), grad, randn(*shape, dtype=dtype))


@pytest.mark.skipif(ON_GPU, reason="the interpreter checks the addresses")
@pytest.mark.parametrize("shape", [(5, 1025), (5, 1026), (5, 1027), (2, 5201)], ids=str)
def test_peeled_rows_stay_inside_their_tensors(shape):
    with bounds_checked(replace(SM90, **SMALL_TILES)):
        _check(lambda x: x.log_softmax(-1), randn(*shape), randn(*shape))


def test_only_long_rows_that_are_equally_misaligned_in_all_tensors_are_peeled():
    def peeled(x, **settings):
        with standing_in(DryDevice(SM90)) as device, ours(**settings):
            x.softmax(-1)
        return any(launch.constants.get("PEEL") for launch in device.launches)

    def rows(width):
        return torch.empty(3, width, device=DEVICE)

    assert peeled(rows(50257)) and peeled(rows(50261)[:, :-4])
    assert not any(map(peeled, [rows(50256), rows(1001), rows(50258)[:, :-1], rows(50257)[1:], rows(100514)[:, ::2]]))
    assert not peeled(rows(50257), batch_invariant=True)


@pytest.mark.parametrize("width", [64, 2600])
def test_layer_norm_far_from_zero(width, small_tiles):
    x = (1e5 + torch.arange(width, device=DEVICE) % 2 * 2).expand(5, width)
    torch.testing.assert_close(served(F.layer_norm, x, [width]), x - (1e5 + 1), atol=0.02, rtol=0)


def test_group_norm_serves_a_strided_input_and_an_expanded_gradient():
    x, weight = randn(2, 4, 5, 3).mT.requires_grad_(), randn(8)[::2].requires_grad_()

    def call(x, weight):
        y = F.group_norm(x, 2, weight)
        return y, *torch.autograd.grad(y, (x, weight), y.new_tensor([1, 2, -1, 0, 3]).expand_as(y))

    actual, report = run_ours(call, x, weight)
    assert report.ran["native_group_norm"] == report.ran["native_group_norm_backward"] == 1
    torch.testing.assert_close(actual, call(x, weight), check_stride=True, atol=1e-4, rtol=1e-4)


def test_group_norm():
    x, weight, bias = randn(3, 12, 8, 8), randn(12), randn(12)
    ran = _check(lambda *inputs: F.group_norm(inputs[0], 4, *inputs[1:]), randn(*x.shape), x, weight, bias, scale=30)
    assert {"native_group_norm", "native_group_norm_backward"} <= ran


@pytest.mark.skipif(ON_GPU, reason="test_every_path reaches these through F.rms_norm")
def test_rms_norm_which_pytorch_fuses_only_on_a_gpu():
    def as_our_own(name):
        schema = str(REGISTRY[name].overload._schema)
        return library.Operator(name, schema[schema.index("(") :], REGISTRY[name].planner, lambda *args: None).overload

    x, weight, grad = randn(6, 100), randn(100), randn(6, 100)
    y, rstd = as_our_own("_fused_rms_norm")(x, [100], weight, None)
    gradients = as_our_own("_fused_rms_norm_backward")(grad, x, [100], rstd, weight, [True, True])
    torch.testing.assert_close((y, *gradients), _with_gradients(lambda x, w: F.rms_norm(x, [100], w), grad, x, weight))


@pytest.mark.parametrize("n", [2, 4096])
def test_backward_leaves_a_shared_gradient_alone(n):
    x, grad = torch.ones(3, n, device=DEVICE, requires_grad=True), torch.full((3, n), 3.0, device=DEVICE)
    served(lambda: (x + F.rms_norm(x, [n], eps=0)).backward(grad))
    assert (x.grad == 3).all() and (grad == 3).all()


def test_a_loss_leaves_its_input_alone():
    z, target = torch.zeros(1, 2, device=DEVICE, requires_grad=True), tensor([0])

    def step():
        p = z.softmax(-1)
        F.cross_entropy(p, target).backward()
        return p

    assert served(step).tolist() == [[0.5, 0.5]] and z.grad.tolist() == [[-0.25, 0.25]]
    assert {"nll_loss_forward", "nll_loss_backward"} <= set(tw.report().ran)


@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
def test_nll_loss_with_weights_and_ignored_rows(reduction):
    x, weight, target = randn(7, 300).t(), randn(7).abs(), torch.arange(300, device=DEVICE) % 8
    grad = randn(300) if reduction == "none" else tensor(2.0)
    _check(lambda x: F.nll_loss(x, target, weight.to(x.dtype), ignore_index=7, reduction=reduction), grad, x, scale=30)


@pytest.mark.skipif(ON_GPU, reason="a device-side assertion ends the process's use of the GPU")
def test_a_target_out_of_range_fails_loudly():
    with pytest.raises(RuntimeError, match="target out of bounds"):
        served(F.nll_loss, randn(2, 3), tensor([0, 3]))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64], ids=str)
def test_every_width_has_a_tile_that_a_gpu_takes(dtype):
    with standing_in(DryDevice(SM90)) as device, ours():
        for width in [2**power + odd for power in range(19) for odd in (0, 1)]:
            x, weight = (torch.empty(shape, dtype=dtype, device=DEVICE) for shape in [(2, width), (width,)])
            for function in FUNCTIONS.values():
                _with_gradients(function, x, x, weight, weight)
        assert not tw.report().declined
    assert {launch.num_warps for launch in device.launches} <= {1, 2, 4, 8, 16, 32}


@pytest.mark.parametrize("width", [4, 2600])
def test_a_row_of_stride_0_counts_every_element(width, small_tiles):
    x = torch.zeros(2, width, device=DEVICE, requires_grad=True)
    served(lambda: x.log_softmax(-1).sum().backward())
    expanded = torch.ones(2, 1, device=DEVICE).expand(2, width)
    results = served(lambda: (expanded.softmax(-1), F.layer_norm(expanded, [width]), F.rms_norm(expanded, [width])))
    for result, value in zip((x.grad, *results), (0, 1 / width, 0, 1)):
        torch.testing.assert_close(result, torch.full_like(result, value))


@pytest.mark.parametrize(("width", "is_served"), [(884, False), (888, True), (60, True)])
def test_fast_mode_leaves_the_backward_of_wide_ragged_norms(width, is_served):
    x, weight = [torch.randn(shape, dtype=torch.float16, device=DEVICE) for shape in [(5, width), width]]
    _, mean, rstd = torch.native_layer_norm(x, [width], weight, None, 1e-5)
    with tw.enabled("fast", device=DEVICE):
        torch.ops.aten.native_layer_norm_backward(x, x, [width], mean, rstd, weight, None, [True, True, False])
    assert ("native_layer_norm_backward" in tw.report().ran) == is_served
