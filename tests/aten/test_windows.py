"""Pooling, upsampling and padding give PyTorch's values, indices, gradients and strides."""

from dataclasses import replace
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, DryDevice, current_device, ours, randn, run_ours, served, standing_in, with_target
from support.calls import outcome
from support.compare import assert_agrees, assert_same_layout

import tilewright as tw
from tilewright.kernels.windows import tiling
from tilewright.targets import SM90

aten = torch.ops.aten
INF, NAN = float("inf"), float("nan")

max_pool = partial(F.max_pool2d, return_indices=True)


def channels_last(x):
    return x.movedim(1, -1).contiguous().movedim(-1, 1)


def both_ways(function, x, grad=None):
    """The results, and then the input's gradient."""
    x = x.detach().requires_grad_()
    results = function(x)
    y, *indices = results if isinstance(results, tuple) else (results,)
    if grad is None:
        grad = torch.arange(y.numel(), device=y.device) * 7 % 11 / 4 - 1
        grad = torch.empty_like(y).copy_(grad.view(y.shape))
    return y, *indices, *torch.autograd.grad(y, x, grad)


def check(function, x, grad=None):
    actual, expected = served(both_ways, function, x, grad), both_ways(function, x, grad)
    exact = both_ways(function, x.double(), None if grad is None else grad.double())
    assert_agrees(actual, expected, exact, scale=4.0, overall=True)


def check_exactly(function, x, grad=None):
    actual, expected = served(both_ways, function, x, grad), both_ways(function, x, grad)
    assert_same_layout(actual, expected)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def resize(mode, **options):
    return partial(F.interpolate, mode=mode, **options)


def pad(mode, *padding):
    return partial(F.pad, pad=padding, mode=mode)


# A function, and the sizes of its input's axes.
CASES = {
    "max 3/2/1": (lambda x: max_pool(x, 3, 2, 1), (7, 16)),
    "max, odd": (lambda x: max_pool(x, 3, 2, ceil_mode=True), (8, 11)),
    "max, dilated": (lambda x: max_pool(x, (2, 3), (3, 1), 1, (3, 2)), (9, 8)),
    "max, long window": (lambda x: max_pool(x, (2, 8), (1, 3), (0, 4), (1, 2), True), (3, 17)),
    "max 3-D": (lambda x: F.max_pool3d(x, 2, (1, 2, 2), (1, 0, 0), return_indices=True), (3, 5, 4)),
    "average 2": (lambda x: F.avg_pool2d(x, 2), (5, 16)),
    "average, padding not counted": (lambda x: F.avg_pool2d(x, 3, 1, 1, count_include_pad=False), (4, 6)),
    "average, overhanging": (lambda x: F.avg_pool2d(x, (3, 8), (2, 5), (1, 2), True), (6, 11)),
    "average, divisor": (lambda x: F.avg_pool2d(x, 3, 3, 1, divisor_override=-5), (7, 8)),
    "average 3-D": (lambda x: F.avg_pool3d(x, (1, 2, 3), 2, (0, 1, 1), True, False), (3, 4, 5)),
    "adaptive max": (lambda x: F.adaptive_max_pool2d(x, (3, 7), True), (8, 5)),
    "adaptive max 3-D": (lambda x: F.adaptive_max_pool3d(x, (1, 2, 3), True), (2, 4, 5)),
    "adaptive average": (lambda x: F.adaptive_avg_pool2d(x, (4, 3)), (2, 11)),
    "adaptive average 3-D": (lambda x: F.adaptive_avg_pool3d(x, (2, 1, 4)), (3, 2, 6)),
    "nearest, doubled": (resize("nearest", scale_factor=2), (3, 8)),
    "nearest, to a size": (resize("nearest", size=(3, 13)), (7, 5)),
    "nearest 3-D": (resize("nearest", scale_factor=(1, 2, 4)), (2, 3, 2)),
    "nearest-exact": (resize("nearest-exact", scale_factor=1.7), (11,)),
    "linear": (resize("linear", scale_factor=3.3), (9,)),
    "bilinear, doubled": (resize("bilinear", scale_factor=2), (3, 8)),
    "bilinear, by four": (resize("bilinear", scale_factor=(1, 4)), (2, 3)),
    "bilinear, corners": (resize("bilinear", size=(6, 5), align_corners=True), (3, 12)),
    "bilinear, single corners": (resize("bilinear", size=(4, 1), align_corners=True), (1, 3)),
    "trilinear": (resize("trilinear", size=(3, 2, 5)), (2, 5, 4)),
    "bicubic, doubled": (resize("bicubic", scale_factor=(1, 2)), (3, 4)),
    "bicubic": (resize("bicubic", scale_factor=(0.6, 3.0)), (7, 6)),
    "reflection": (pad("reflect", 1, 2, -1, 2), (6, 7)),
    "reflection, overlapping": (pad("reflect", 4, 3), (5,)),
    "reflection 3-D": (pad("reflect", 1, -1, 0, 1, 1, 1), (3, 2, 4)),
    "replication": (pad("replicate", 3, -2, 2, 1), (1, 5)),
    "replication 3-D": (pad("replicate", -1, 1, 1, 1, 2, 0), (2, 3, 3)),
}


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("layout", [torch.clone, channels_last], ids=["channels first", "channels last"])
def test_both_directions(name, layout):
    function, sizes = CASES[name]
    x = layout(randn(2, 8, *sizes))
    if name.startswith("average,"):  # with padding, PyTorch 2.11's CUDA gradient for channels-last is wrong
        expected = [layout(y) for y in both_ways(function, x.contiguous())]
        assert_agrees(list(served(both_ways, function, x)), expected, scale=4.0)
    else:
        check(function, x)


@pytest.mark.parametrize("name", ["max 3/2/1", "average 2", "bilinear, doubled", "bilinear, corners"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64], ids=str)
def test_other_floats(name, dtype):
    function, sizes = CASES[name]
    check(function, randn(1, 3, *sizes, dtype=dtype))


@pytest.mark.parametrize(
    ("name", "dtype"), [("nearest, doubled", torch.uint8), ("reflection", torch.int64), ("replication", torch.int8)]
)
def test_integers_are_copied(name, dtype):
    function, sizes = CASES[name]
    x = torch.randint(100, (2, 3, *sizes), dtype=dtype, device=DEVICE)
    assert torch.equal(served(function, x), function(x))


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        *[(name, torch.clone) for name in ("max 3/2/1", "max, long window", "max 3-D", "adaptive max")],
        *[(name, channels_last) for name in ("max 3/2/1", "adaptive max")],
    ],
)
def test_maxima_of_ties_nan_and_infinities(name, layout):
    """The first of equal maxima wins, and the last NaN. An infinite gradient reaches only the winner."""
    function, sizes = CASES[name]
    choices = torch.tensor([-INF, -INF, -0.0, 0.0, 1.0, 1.0, INF, NAN], device=DEVICE)
    x = layout(torch.stack([choices[torch.randint(most, sizes)] for most in (2, 4, 6, 8)])[None])
    grad = torch.ones_like(function(x)[0])
    grad[..., 0], grad[..., 0, -1] = INF, NAN
    check_exactly(function, x, grad)


def test_an_all_negative_infinity_window_has_cudas_index_in_channels_last():
    x = torch.full((1, 2, 2, 4), -INF, device=DEVICE)
    x[0, 1, 1, 3] = 0
    with with_target(replace(current_device().target, device_type="cuda")):
        assert served(max_pool, x, 2)[1].flatten().tolist() == [0, 2, 0, 7]
        assert served(max_pool, channels_last(x), 2)[1].flatten().tolist() == [0, 0, 0, 7]


@pytest.mark.parametrize("name", ["average 2", "adaptive average", "nearest, to a size", "reflection", "replication"])
def test_infinities_stay_in_their_windows(name):
    function, sizes = CASES[name]
    x = randn(1, 2, *sizes)
    grad = torch.randn_like(function(x))
    for tensor in (x, grad):
        tensor[0, 0, 0, 0], tensor[0, 0, -1, -1], tensor[0, 1, 0, 2] = INF, -INF, NAN
    check(function, x, grad)


@pytest.mark.gpu  # the interpreter does not fuse a multiply-add
def test_a_mean_is_rounded_as_a_division_is():
    check_exactly(lambda x: F.avg_pool2d(x, (1, 7)), randn(1, 4, 16, 70), torch.zeros(1, 4, 16, 10, device=DEVICE))


LAYOUTS = {
    "no batch": lambda: randn(3, 6, 8),
    "some channels": lambda: randn(2, 7, 6, 8)[:, 2:5],
    "some channels, last": lambda: channels_last(randn(2, 16, 6, 8))[:, 4:12],
    "three channels, last": lambda: channels_last(randn(2, 3, 6, 8)),
    "one channel, last": lambda: channels_last(randn(2, 1, 6, 8)),
    "misaligned": lambda: randn(2, 3, 6, 12)[..., 1:9],
    "transposed": lambda: randn(2, 3, 8, 6).mT,
    "expanded": lambda: randn(2, 1, 6, 1).expand(2, 3, 6, 8),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout(layout):
    x = LAYOUTS[layout]()
    check_exactly(lambda x: max_pool(x, 2), x, randn().expand(*x.shape[:-2], 3, 4))


def test_out_is_resized_or_filled():
    x = channels_last(randn(2, 4, 6, 6))
    expected = aten.max_pool2d_with_indices(x, [2, 2])
    out = {"out": x.new_empty(0), "indices": torch.empty_like(expected[1])}
    actual = served(aten.max_pool2d_with_indices.out, x, [2, 2], **out)
    assert actual[0] is out["out"]
    assert_agrees(actual, expected)


@pytest.mark.parametrize("name", ["max 3/2/1", "bilinear, corners"])
def test_a_small_grid_and_many_planes_for_each_thread(name, monkeypatch):
    """The batch is no multiple of the lanes, and the programs loop over their tiles."""
    monkeypatch.setattr(tiling, "_BUSY_THREADS", 0)
    target, (function, sizes) = current_device().target, CASES[name]
    tiles = replace(target.pointwise, warps=1, vectors_per_thread=1)
    with with_target(replace(target, max_grid=(2, 1, 1), pointwise=tiles)):
        check(function, randn(3, 5, *sizes))


@pytest.mark.parametrize("name", ["max 3/2/1", "adaptive average", "bilinear, corners"])
def test_indices_of_64_bits(name, monkeypatch):
    monkeypatch.setattr(tiling, "index_dtype", lambda *_: torch.int64)
    function, sizes = CASES[name]
    with with_target(current_device().target):
        check(function, randn(1, 3, *sizes))


@pytest.mark.parametrize(
    "call",
    [
        lambda x: F.max_pool2d(x, 2, padding=2),
        lambda x: F.max_pool2d(x, 7),
        lambda x: F.avg_pool2d(x, 2, divisor_override=0),
        lambda x: F.avg_pool3d(x, 3, padding=1),
        lambda x: F.pad(x, (5, 0, 0, 0), "reflect"),
        lambda x: F.pad(x, (-3, -2, -3, -2), "replicate"),
        lambda x: aten.upsample_nearest2d(x, [0, 3]),
        lambda x: aten.avg_pool2d_backward(x, x, [2], [2], [0], False, True, None),
    ],
)
def test_bad_input_raises_pytorchs_error(call):
    x = randn(1, 2, 5, 5)
    expected, (actual, report) = outcome(lambda: call(x)), run_ours(outcome, lambda: call(x))
    assert isinstance(expected, RuntimeError) and report.declined
    assert str(actual).splitlines()[0] == str(expected).splitlines()[0]


@pytest.mark.parametrize("name", ["max 3/2/1", "adaptive average", "bicubic", "nearest, to a size", "replication"])
def test_other_image_sizes_need_no_other_constants(name):
    function, _ = CASES[name]
    constants = []
    for sizes in ((16, 32), (40, 48), (24, 80)):
        x = randn(2, 3, *sizes).requires_grad_()
        with standing_in(DryDevice(replace(SM90, device_type=DEVICE))) as device, ours():
            y = function(x)[0] if "max" in name else function(x)
            torch.autograd.grad(y, x, y.detach())
        constants.append([launch.constants for launch in device.launches])
    assert len(constants[0]) == 2 and constants[0] == constants[1] == constants[2]


@pytest.mark.parametrize(
    ("function", "shape", "layout", "declined"),
    [
        (lambda x: F.max_pool2d(x, 3, 2, 1), (2, 8, 16, 16), channels_last, None),
        (lambda x: F.avg_pool2d(x, 7, 1), (2, 8, 7, 7), channels_last, None),
        (lambda x: F.avg_pool2d(x, 16), (2, 8, 16, 16), channels_last, "avg_pool2d"),
        (lambda x: F.max_pool2d(x, 9, 1, 4), (2, 8, 16, 16), torch.clone, "max_pool2d_with_indices_backward"),
        (lambda x: F.max_pool3d(x, 3, 1, 1), (2, 8, 4, 4, 4), torch.clone, "max_pool3d_with_indices_backward"),
        (lambda x: F.adaptive_max_pool2d(x, 1), (2, 8, 16, 16), torch.clone, "adaptive_max_pool2d_backward"),
        (pad("replicate", 4, 4, 4, 4), (2, 8, 16, 16), torch.clone, "replication_pad2d_backward"),
        (resize("bilinear", size=1), (2, 8, 16, 16), torch.clone, "upsample_bilinear2d_backward"),
    ],
)
def test_fast_mode_declines_where_pytorch_is_quicker(function, shape, layout, declined):
    x = layout(randn(*shape)).requires_grad_()
    with ours(mode="fast"):
        y = function(x)
        torch.autograd.grad(y, x, y.detach())
    assert list(tw.report().declined) == ([declined] if declined else [])
