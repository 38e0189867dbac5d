"""The fused optimizers and GradScaler. The reference is each optimizer's plain Python form, in float64."""

from dataclasses import replace

import pytest
import torch
from support import DEVICE, ON_GPU, current_device, ours, randn, run_ours, served, tensor, with_target
from support.compare import assert_agrees
from torch.optim import SGD, Adagrad, Adam, AdamW

import tilewright as tw

SCALE = 1024.0


def small_target():
    """Three programs, and no float64 or int64."""
    return replace(current_device().target, max_grid=(3, 1, 1), missing_dtypes=frozenset({torch.float64, torch.int64}))


def _parameters(dtype):
    weights = [randn(4, 8, side, side).to(dtype, memory_format=torch.channels_last) for side in (1, 3)]
    return [randn().to(dtype), randn(0).to(dtype), randn(1003).to(dtype), *weights]


def _train(optimizer, options, start, grads, dtype, fused, scaled=False):
    """Returns the parameters, their gradients and their states. With `scaled`, the second step overflows."""
    parameters = [x.to(dtype, copy=True).requires_grad_() for x in start]
    options = {name: x if fused or not torch.is_tensor(x) else x.item() for name, x in options.items()}
    stepper = optimizer(parameters, **{"lr": 0.125, **options}, fused=fused, foreach=False)
    for number, step in enumerate(grads):
        for parameter, grad in zip(parameters, step):
            parameter.grad = grad.to(dtype, copy=True) * (SCALE if scaled and fused else 1)
        if scaled and fused:  # as GradScaler does
            stepper.grad_scale, stepper.found_inf = tensor(SCALE), tensor(float(number == 1))
        if fused or not scaled or number != 1:
            stepper.step()
    states = [x for each in parameters for name, x in sorted(stepper.state[each].items()) if name != "step"]
    return [x.detach() for x in (*parameters, *[x.grad for x in parameters], *states)]


@pytest.mark.parametrize(
    ("optimizer", "dtype", "options", "scaled"),
    [
        (Adam, torch.float32, {"amsgrad": True, "weight_decay": 0.1, "betas": (0.5, 0.5)}, True),
        (AdamW, torch.bfloat16, {"amsgrad": True, "maximize": True}, False),
        (AdamW, torch.float64, {"lr": 0.25}, True),
        (SGD, torch.float32, {}, False),
        (SGD, torch.float32, {"lr": 0.25, "weight_decay": 0.1}, True),
        (SGD, torch.float16, {"momentum": 0.9, "dampening": 0.25, "maximize": True, "weight_decay": 0.1}, False),
        (SGD, torch.float32, {"momentum": 0.9, "nesterov": True}, True),
        (Adagrad, torch.float32, {"lr_decay": 0.1, "weight_decay": 0.1, "maximize": True}, False),
        (Adagrad, torch.bfloat16, {"lr": 0.25, "initial_accumulator_value": 0.5}, False),
    ],
)
def test_a_fused_step_on_channels_last_weights(optimizer, dtype, options, scaled):
    """A learning rate that is given goes in a tensor."""
    if optimizer is Adagrad and ON_GPU and torch.__version__ < "2.13":
        pytest.skip("this torch's Adagrad refuses `fused=True` on a GPU")
    options = options | ({"lr": tensor(options["lr"])} if "lr" in options else {})
    start = _parameters(dtype)
    grads = [[torch.randn_like(x) * size for x in start] for size in (1, 2, 0.25)]
    result, report = run_ours(_train, optimizer, options, start, grads, dtype, True, scaled)
    name = f"_fused_{optimizer.__name__.lower()}_" + ".tensor_lr" * ("lr" in options)
    assert report.ran[name] == 3 and name not in report.declined, report
    exact = _train(optimizer, options, start, grads, torch.float64, False, scaled)
    for actual, expected in zip(result, exact, strict=True):
        tolerance = 16 * torch.finfo(dtype).eps * (1 if dtype.itemsize == 2 else 8)
        torch.testing.assert_close(actual.double(), expected, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("optimizer", [Adam, SGD])
def test_a_small_grid_without_float64(optimizer):
    start = [randn(size) for size in (40_003, *range(1, 8))]
    grads, options = [[torch.randn_like(x) for x in start]], {"momentum": 0.9} if optimizer is SGD else {}
    with with_target(small_target()):
        result, report = run_ours(_train, optimizer, options, start, grads, torch.float32, True)
    assert not report.declined, report
    exact = _train(optimizer, options, start, grads, torch.float64, False)
    torch.testing.assert_close(result, exact, rtol=1e-4, atol=1e-5, check_dtype=False)


def test_a_nan_gradient_leaves_the_maximum_of_amsgrad():
    param, grad, mean, square, most = (tensor([1.0, 1.0]) for _ in range(5))
    grad[0] = torch.nan
    numbers = {"lr": 0.1, "beta1": 0.5, "beta2": 0.5, "weight_decay": 0, "eps": 0, "amsgrad": True, "maximize": False}
    served(torch._fused_adam_, [param], [grad], [mean], [square], [most], [tensor(1.0)], **numbers)
    assert most.tolist() == [1, 1] and param.isnan().tolist() == square.isnan().tolist() == [True, False]


@pytest.mark.parametrize("inv_scale", [0.25, 1.0])
@pytest.mark.parametrize(("position", "value"), [(0, 6e4), (7, torch.inf), (20_002, torch.nan), (17_000, -torch.inf)])
def test_unscaling_finds_each_value_that_is_not_finite(position, value, inv_scale):
    grads = [randn(size, dtype=torch.float16) for size in (5, 0, 9, 64, 20_003)]
    grads[-1][position] = value
    expected, versions, found = [x * inv_scale for x in grads], [x._version for x in grads], tensor(0.0)
    with with_target(small_target()):
        served(torch._amp_foreach_non_finite_check_and_unscale_, grads, found, tensor(inv_scale))
    assert found == (value != 6e4) and [x._version for x in grads] == versions
    assert_agrees(grads, expected)


@pytest.mark.parametrize(
    ("before", "found_inf", "after"),
    [((8, 0), 0, (8, 1)), ((8, 2), 0, (16, 0)), ((8, 2), 1, (2, 0)), ((2.0**127, 2), 0, (2.0**127, 0))],
)
def test_the_scale_grows_and_backs_off(before, found_inf, after):
    scale, streak = tensor([float(before[0])]), tensor(before[1], torch.int32)
    assert served(torch._amp_update_scale_, scale, streak, tensor(float(found_inf)), 2.0, 0.25, 3) is scale
    assert (scale.item(), streak.item()) == after


@pytest.mark.parametrize("options", [{"fused": True}, {"foreach": True}])
def test_a_gradient_scaler_with_clipping_needs_no_other_kernel(options):
    start = _parameters(torch.float32)[2:]

    def train():
        parameters = [x.clone().requires_grad_() for x in start]
        stepper, scaler = AdamW(parameters, **options), torch.amp.GradScaler(DEVICE, growth_interval=1)
        for size in (1, 1e36):
            stepper.zero_grad()
            scaler.scale(sum((x * x).sum() for x in parameters) * size).backward()
            scaler.unscale_(stepper)
            torch.nn.utils.clip_grad_norm_(parameters, 1.0, foreach=True)
            scaler.step(stepper)
            scaler.update()
        return parameters, scaler.get_scale()

    with ours(count_unserved=True):
        result = train()
    report = tw.report()
    assert not report.unserved and not [name for name in report.declined if "foreach" in name or "fused" in name], (
        report
    )
    torch.testing.assert_close(result, train())
