"""Every pointwise overload in the registry, in every dtype, on zeros, extremes, infinities and NaN."""

import random
from collections import defaultdict

import pytest
import torch
from support import DEVICE, ON_GPU, ours
from support.calls import POINTWISE, calls, invoke, out_count, outcome, tensor_arguments, value_grid
from support.compare import assert_agrees, in_float64

import tilewright as tw
from tilewright.core import REGISTRY, dtypes

FAMILIES = defaultdict(list)
for _name in POINTWISE:
    FAMILIES[REGISTRY[_name].family].append(_name)

# Their formulas subtract, so a fused multiply-add moves the result by a last place of the terms.
SUBTRACTING = {
    *("add", "sub", "rsub", "addcmul", "addcdiv", "lerp", "logaddexp", "logaddexp2", "lgamma", "logit", "sinc"),
    *("gelu", "gelu_backward", "silu_backward", "mish_backward", "tanh_backward", "hardswish_backward"),
}
INTEGER_DIVISIONS = {"div", "floor_divide", "fmod", "remainder"}

# PyTorch's CPU kernels differ from its GPU kernels, which we follow: these on NaN, infinities and subnormals,
CPU_DIFFERS_AT_EXTREMES = {
    *("elu_backward", "gelu_backward", "glu_backward", "hardshrink_backward", "hardswish_backward"),
    *("hardtanh_backward", "log_sigmoid_backward", "logit_backward", "softshrink_backward"),
    *("fmod", "remainder", "pow"),
}
# and these in the precision of a constant.
CPU_DIFFERS_IN_FLOAT64 = {"hardsigmoid", "hardswish"}


def _inputs(name, dtype):
    family, tensors = REGISTRY[name].family, value_grid([dtype] * len(tensor_arguments(name)))
    if family in INTEGER_DIVISIONS and dtype in dtypes.INTEGRAL:
        # Dividing by zero, or the lowest integer by -1, is undefined on a GPU and fatal on a CPU.
        return [x.masked_fill((x == 0) | (x == dtypes.limits(dtype)[0]), 1) for x in tensors]
    if family in SUBTRACTING and dtype.is_floating_point:
        # Whether a product with the largest float overflows depends on which multiply-adds are fused.
        tensors = [x.masked_fill(x.abs() == torch.finfo(dtype).max, 999) for x in tensors]
    if family in CPU_DIFFERS_AT_EXTREMES and dtype.is_floating_point and not ON_GPU:
        tensors = [x.where((x.abs() > 1e-4) & (x.abs() < 10), 0.0) for x in tensors]
    return tensors


def _outs(name, dtype, arguments):
    """Empty tensors of the results' dtypes, which are the first that PyTorch accepts."""
    for candidate in (torch.bool, dtype, torch.int64, torch.float32):
        outs = [torch.empty(0, dtype=d, device=DEVICE) for d in (candidate, torch.int32)][: out_count(name)]
        if not isinstance(outcome(invoke(name, arguments, outs)), Exception):
            break
    return outs


def _check(name, dtype):
    """The number of calls that ran on our kernel."""
    ran = 0
    for arguments in calls(name, _inputs(name, dtype)):
        outs = _outs(name, dtype, arguments)
        stock = outcome(invoke(name, arguments, outs))
        call = invoke(name, arguments, outs)
        tw.report(reset=True)
        with ours(include=[name if "." in name else f"{name}.default"]):
            result = outcome(call)
        if name not in tw.report().ran:
            assert type(result) is type(stock), f"we give {result}"
            continue
        ran += 1
        assert not isinstance(stock, Exception), f"PyTorch raises {stock}"
        exact = outcome(invoke(name, in_float64(arguments), in_float64(outs)))
        inputs = [x for x in arguments.values() if isinstance(x, torch.Tensor)]
        scale = 0
        if REGISTRY[name].family in SUBTRACTING:
            scale = sum(x.double().abs() for x in inputs) + 1
        try:
            assert_agrees(result, stock, None if isinstance(exact, Exception) else exact, scale=scale, inputs=inputs)
        except AssertionError as error:
            options = {key: value for key, value in arguments.items() if not isinstance(value, torch.Tensor)}
            raise AssertionError(f"{options} {error}") from None
    return ran


@pytest.mark.parametrize("family", FAMILIES)
def test_agrees_with_pytorch(family, request):
    """The interpreter is slow, so there each overload takes a seeded third of the dtypes."""
    every = ON_GPU or request.config.getoption("--every-sample")
    failures = []
    for name in FAMILIES[family]:
        ran = 0
        shuffled = random.Random(name).sample(sorted(dtypes.ALL, key=str), len(dtypes.ALL))
        for index, dtype in enumerate(shuffled):
            if ran and not every and index >= len(shuffled) // 3:
                break
            if family in CPU_DIFFERS_IN_FLOAT64 and dtype is torch.float64 and not ON_GPU:
                continue
            try:
                ran += _check(name, dtype)
            except AssertionError as error:
                failures.append(f"{name} {dtype}: {error}")
        if not ran:
            failures.append(f"{name} never ran on our kernel")
    assert not failures, "\n".join(failures)
