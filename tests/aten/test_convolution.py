"""Convolution and both its gradients, against PyTorch's CPU kernels in float64."""

import random
from functools import partial
from math import prod

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, ON_GPU, current_device, ours, randn, run_ours, served, with_target

import tilewright as tw
from tilewright.aot import dry_run
from tilewright.core import Policy
from tilewright.targets import SM90

convolution = torch.ops.aten.convolution.default


def with_gradients(x, weight, bias, *options, grad=None):
    leaves = [each.detach().requires_grad_() for each in (x, weight, bias)]
    result = convolution(*leaves, *options)
    if grad is None:
        grad = (torch.arange(result.numel(), device="cpu") % 7 - 3).view(result.shape).to(result)
    return result, *torch.autograd.grad(result, leaves, grad)


def channels_last(x):
    return x.movedim(1, -1).contiguous().movedim(-1, 1)


def check(x, weight, bias, *options):
    """Small integers make every sum exact, in any order and in TF32."""
    with ours(include="convolution"):
        tw.report(reset=True)
        actual = with_gradients(x, weight, bias, *options)
    assert tw.report().ran == {"convolution": 1, "convolution_backward": 1}, tw.report()
    exact = with_gradients(*[each.cpu().double() for each in (x, weight, bias)], *options)
    for name, mine, right in zip(["the result", "x's gradient", "the weight's", "the bias's"], actual, exact):
        assert torch.equal(mine.cpu(), right.to(x.dtype)), (
            f"{name}, for {list(x.shape)}, {list(weight.shape)}, {options}"
        )
    if ON_GPU:
        for mine, stock in zip(actual, with_gradients(x, weight, bias, *options)):
            assert all(a == b or size == 1 for a, b, size in zip(mine.stride(), stock.stride(), mine.shape))


def drawn_call(draw, groups, inputs, outputs):
    rank, transposed = draw.choice([1, 2, 2, 3]), draw.random() < 0.3
    taps, stride, dilation, padding = [
        [draw.choice(choices) for _ in range(rank)] for choices in ([1, 2, 3, 3], [1, 1, 2, 3], [1, 1, 2], [0, 1, 2])
    ]
    if rank == 3:  # each phase is a launch
        stride[0] = stride[1] = 1
    extra = [draw.randrange(step) * transposed for step in stride]
    sizes = [draw.randint(5, [300, 12, 6][rank - 1]) for _ in range(rank)]
    dtype = draw.choice([torch.bfloat16, torch.bfloat16, torch.float32, torch.float16, torch.float64])
    sides = (inputs * groups, outputs) if transposed else (outputs * groups, inputs)
    shapes = (draw.randint(1, 3), inputs * groups, *sizes), (*sides, *taps), (outputs * groups,)
    x, weight, bias = [randn(*shape).round().to(dtype) for shape in shapes]
    x = draw.choice([x, channels_last(x), channels_last(x), x.flip(-1).transpose(0, -1).contiguous().transpose(0, -1)])
    weight = draw.choice([weight, channels_last(weight)])
    if rank == 3 and not ON_GPU:
        x, weight = x.clone(memory_format=torch.contiguous_format), weight.clone(memory_format=torch.contiguous_format)
    return x, weight, bias, stride, padding, dilation, transposed, extra, groups


@pytest.mark.parametrize("seed", range(14))
def test_dense_and_grouped(seed):
    draw = random.Random(seed)
    check(*drawn_call(draw, draw.choice([1, 1, 2]), draw.choice([3, 4, 8, 11]), draw.choice([2, 8, 16])))


@pytest.mark.parametrize("seed", range(14))
def test_depthwise(seed):
    draw = random.Random(seed)
    check(*drawn_call(draw, draw.choice([3, 8, 32]), 1, 1))


@pytest.mark.parametrize(("taps", "stride", "padding"), [(1, 1, 0), (1, 2, 0), (3, 2, 1), (4, 4, 0)])
def test_a_resnets_layers(taps, stride, padding):
    x, weight = [channels_last(randn(*shape).round().bfloat16()) for shape in [(2, 64, 9, 8), (64, 64, taps, taps)]]
    check(x, weight, randn(64).round().bfloat16(), [stride], [padding], [1], False, [0], 1)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(("shape", "dtype"), [((3, 24, 5, 8), torch.bfloat16), ((2, 19, 128), torch.float32)])
def test_one_tap_in_channels_first(shape, dtype, transposed):
    sides = (shape[1], 40) if transposed else (40, shape[1])
    x, weight, bias = [randn(*each).round().to(dtype) for each in [shape, (*sides, *[1] * (len(shape) - 2)), [40]]]
    check(x, weight, bias, [1], [0], [1], transposed, [0], 1)


def test_one_tap_in_channels_first_copies_nothing():
    plan = planned_gradient(meta(64, 256, 28, 28), meta(64, 256, 1, 1), 1).plan
    assert plan.launches and all("gemm" in launch.kernel.__name__ for launch in plan.launches)


@pytest.mark.parametrize(("channels", "precision"), [(8, "ieee"), (64, "tf32")])
def test_few_channels_keep_float32s_precision(channels, precision):
    x, weight = meta(2, channels, 9, 9).float(), meta(64, channels, 3, 3).float()
    (launch,) = [each for each in planned_gradient(x, weight, 1).plan.launches if "TILING" in each.constants]
    assert launch.constants["TILING"].precision == precision


@pytest.mark.parametrize("layout", [channels_last, torch.Tensor.contiguous])
def test_a_wide_depthwise_filter(layout):
    x, weight = [layout(randn(*shape).round().bfloat16()) for shape in [(2, 8, 13, 27), (8, 1, 7, 7)]]
    check(x, weight, randn(8).round().bfloat16(), [1], [3], [1], False, [0], 8)


@pytest.mark.parametrize("groups", [1, 4])
def test_an_infinity_reaches_only_the_windows_that_hold_it(groups):
    x, weight = channels_last(randn(1, 4, 6, 11)), randn(4, 4 // groups, 3, 3)
    x[0, 1, 5, 10] = torch.inf
    given = x, weight, randn(4), [1], [0], [1], False, [0], groups
    grad = torch.ones(1, 4, 4, 9, device=DEVICE)
    with ours(include="convolution"):
        actual = with_gradients(*given, grad=grad)
    exact = with_gradients(*[each.cpu().double() for each in given[:3]], *given[3:], grad=grad.cpu().double())
    assert tw.report().ran["convolution_backward"]
    for mine, right in zip(actual, exact):
        torch.testing.assert_close(mine.cpu().double(), right, atol=0.05, rtol=0.01)


def test_only_the_wanted_gradients_are_computed():
    x, weight = randn(2, 4, 9), randn(6, 4, 3).requires_grad_()
    result = F.conv1d(x, weight)
    backward = torch.ops.aten.convolution_backward
    options = None, [1], [0], [1], False, [0], 1, [False, True, False]
    gradients = served(backward, result.detach(), x, weight.detach(), *options)
    assert [each is None for each in gradients] == [True, False, True]


@pytest.mark.parametrize(
    "call",
    [
        lambda x, w: F.conv2d(x, w[:, :3]),
        lambda x, w: F.conv2d(x, w, stride=0),
        lambda x, w: F.conv2d(x, w, dilation=4),
        lambda x, w: F.conv2d(x, w, w[0, 0, 0]),
        lambda x, w: F.conv2d(x, w.double()),
        lambda x, w: F.conv_transpose2d(x, w, output_padding=1),
    ],
)
def test_bad_arguments_raise_pytorchs_error(call):
    with pytest.raises(RuntimeError):
        run_ours(call, randn(1, 4, 6, 6), randn(4, 4, 3, 3))
    assert "convolution" in tw.report().declined


def planned_gradient(x, weight, groups):
    """Hopper's plan for the weight's gradient, with as much padding as keeps the sizes."""
    options = [1], [weight.shape[-1] // 2], [1], False, [0], groups, [False, True, False]
    grad = x.new_empty(len(x), len(weight), *x.shape[2:])
    backward = partial(torch.ops.aten.convolution_backward, grad, x, weight, None, *options)
    (call,) = dry_run.calls_of(backward, SM90, Policy("all"))
    return dry_run.plan(call, SM90)


def meta(*shape):
    return torch.empty(shape, dtype=torch.bfloat16, device="meta")


@pytest.mark.parametrize(
    ("image", "weight"),
    [((1, 1024, 1024), (1, 1, 3, 3)), ((64, 8, 2**21), (64, 1, 31, 31))],
    ids=["padded channels", "partial sums"],
)
def test_scratch_that_needs_64_bit_offsets_is_declined(image, weight):
    x = meta(2**30 // prod(image), *image)
    assert "scratch" in planned_gradient(x, meta(*weight), weight[0]).declined


@pytest.mark.parametrize(
    ("x", "taps"),
    [
        (meta(4, 4096, 2048).mT, [3]),  # a state-space model hands its convolution such a view
        (channels_last(meta(4, 2048, 2, 4096)), [3, 3]),
        (channels_last(meta(1, 768, 32, 56, 56)), [7, 7, 7]),
        (meta(1, 768, 32, 56, 56), [7, 7, 7]),
    ],
)
def test_a_weights_gradient_fills_the_gpu_with_little_scratch(x, taps):
    plan = planned_gradient(x, meta(x.shape[1], 1, *taps), x.shape[1]).plan
    (launch,) = [each for each in plan.launches if "weight_gradient" in each.kernel.__name__]
    assert launch.grid[0] >= 4 * SM90.cores and launch.args[2].numel * 4 < x.nbytes


@pytest.mark.parametrize("layout", [channels_last, torch.Tensor.contiguous])
@pytest.mark.parametrize(("shape", "cores"), [((2, 4, 139, 133), 132), ((2, 32, 5, 4, 9), 1)], ids=["long", "deep"])
def test_a_weights_gradient_splits_long_rows_and_loops_over_planes(shape, cores, layout):
    if len(shape) == 5 and layout is channels_last and not ON_GPU:
        pytest.skip("PyTorch keeps this call on the CPU")
    x, weight = [layout(randn(*each).round()) for each in [shape, (shape[1], 1, *[3] * (len(shape) - 2))]]
    with with_target(current_device().target.changed(cores=cores)):
        check(x, weight, randn(shape[1]).round(), [1], [1], [1], False, [0], shape[1])


@pytest.mark.parametrize(("stride", "padding"), [(2**30, 0), (2**20, 2**20)])
def test_a_huge_stride_reads_nothing_outside_the_input(stride, padding):
    call = partial(F.conv1d, randn(1, 2, 3).round(), randn(2, 1, 2).round(), None, stride, padding, groups=2)
    assert torch.equal(run_ours(call)[0], call())


def test_fast_mode_leaves_a_float32_convolution_to_the_vendor():
    tw.report(reset=True)
    with ours(mode="fast"):
        F.conv2d(randn(1, 16, 6, 6), randn(16, 16, 3, 3))
    assert "vendor" in str(tw.report().reasons["convolution"])


@pytest.mark.parametrize(
    ("x", "weight", "is_taken"),
    [
        (meta(256, 3, 224, 224), (64, 3, 7, 7), True),
        (meta(256, 3, 224, 224).float(), (64, 3, 7, 7), False),
        (meta(256, 64, 56, 56), (64, 64, 3, 3), True),
        (meta(256, 1024, 32, 32), (1024, 1024, 3, 3), False),
        (meta(64, 512, 7, 7), (512, 512, 3, 3), False),
        (channels_last(meta(128, 24, 80, 80)), (24, 24, 3, 3), False),
        (meta(32, 512, 1, 1000), (512, 1, 1, 9), True),
        (meta(32, 512, 1, 1000).half(), (512, 1, 1, 9), False),
        (channels_last(meta(256, 64, 56, 56)), (64, 64, 3, 3), False),
        (channels_last(meta(4, 64, 56, 56)), (64, 64, 3, 3), True),
        (channels_last(meta(4, 64, 56, 56)), (64, 32, 3, 3), False),
        (channels_last(meta(64, 256, 56, 56)), (64, 256, 1, 1), True),
        (channels_last(meta(128, 144, 56, 56)), (24, 144, 1, 1), False),
        (channels_last(meta(256, 256, 56, 56)), (64, 256, 1, 1), False),
    ],
)
def test_fast_mode_takes_only_the_classes_that_we_win(x, weight, is_taken):
    convolve = partial(F.conv2d, x, x.new_empty(weight), padding=int(weight[-1] > 1), groups=x.shape[1] // weight[1])
    (call,) = dry_run.calls_of(convolve, SM90, Policy("fast"))
    assert (dry_run.plan(call, SM90).plan is not None) == is_taken
