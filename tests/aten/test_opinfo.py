"""PyTorch's own samples and error inputs, for every OpInfo that reaches an operator in the registry."""

import random
import warnings
from functools import partial
from itertools import islice
from typing import NamedTuple

import pytest
import torch
from support import DEVICE, ON_GPU, ours, run_ours
from support.calls import copy_of, outcome
from support.compare import assert_agrees, in_float64
from support.opinfo import OPINFOS, RANDOM
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

import tilewright as tw
from tilewright.core import op

DTYPES = [torch.float32, torch.bfloat16, torch.int64]
SHARE = dict(zip(DTYPES, (2 if ON_GPU else 1, 1, 1)))  # samples of each OpInfo, without --every-sample
POOL = 200  # they are drawn from the first so many, since making thousands takes seconds
# Why the samples above may be left to PyTorch.
EXPECTED_DECLINES = {
    "16-bit floats are rounded to decimals only on a GPU",
    "a scalar argument is of another kind than the tensors",
    "an index is a mask, or is neither int64 nor int32",
    "int64 is not served",
    "its tensors are on different devices",  # a GPU's samples copy from the host
    "the dtype cannot hold the range's kind of number",
    "the index's rank is not the tensor's",
    "the input is empty, or does not end in the normalized shape",
    "the input is empty, or the groups do not divide its channels",
    "there is no atomic addition of bfloat16",
    "there is nothing to draw",
    "an output overlaps another argument in memory",  # circular padding
    "slices along a dimension are not served",
    "bfloat16 is not served",
    "several samples are asked for",
    "a number is outside the range that the kernel serves",  # logit's eps
}


def _unchanged(values):
    return values


def _bound(function, sample, convert=_unchanged):
    first, args, kwargs = convert((sample.input, sample.args, sample.kwargs))
    return partial(function, first, *args, **kwargs)


def _call(*trial):
    return _bound(*trial)()


def _copies(values):
    return tree_map(lambda x: copy_of(x.detach()) if isinstance(x, torch.Tensor) else x, values)


def _tensors(values):
    return [x for x in tree_leaves(values) if isinstance(x, torch.Tensor)]


def _expanded(values):
    """The first input with stride 0 along its last dimension."""
    x = values[0]
    if isinstance(x, torch.Tensor) and x.dim() and x.numel():
        x = x.detach()[..., :1].expand(x.shape).requires_grad_(x.requires_grad)
    return x, *values[1:]


def _with_gradients(function, expanded=False):
    def call(*args, **kwargs):
        result = function(*args, **kwargs)
        outputs = [y for y in _tensors(result) if y.requires_grad]
        inputs = [x for x in _tensors((args, kwargs)) if x.requires_grad]
        if not outputs or not inputs:
            return result
        grads = [(torch.arange(y.numel(), device=y.device) % 7 / 4 - 0.5).view(y.shape).to(y.dtype) for y in outputs]
        if expanded:
            grads = [y.new_ones(()).expand(y.shape) for y in outputs]
        return result, torch.autograd.grad(outputs, inputs, grads, allow_unused=True)

    return call


def _with_out(results):
    return lambda values: _copies((*values[:2], {**values[2], "out": tree_map(torch.empty_like, results)}))


def _without_tie_order(function):
    """Unless it sorts stably, PyTorch may order equal values any way. The indices must still point at them."""

    def call(x, *args, **kwargs):
        values, indices = function(x, *args, **kwargs)
        if kwargs.get("stable"):
            return values, indices
        dim = kwargs.get("dim", (*args[function is torch.topk :], -1)[0])
        assert torch.equal(x.gather(dim, indices), values)
        return values.detach().sort(dim)[0] if function is torch.topk else values.detach(), torch.zeros_like(indices)

    return call


def _without_values(function):
    """PyTorch's CPU generator has another stream than ours, so only the results' layouts can agree."""

    def call(*args, **kwargs):
        result = function(*args, **kwargs)
        return torch.empty_strided(result.shape, result.stride(), dtype=result.dtype).zero_()

    return call


def _seeded(function):
    return lambda *args, **kwargs: torch.manual_seed(0) and function(*args, **kwargs)


def _on_own_statistics(function):
    """A batch norm updates its running statistics, which samples share."""

    def call(x, *args, **kwargs):
        return function(x, *tree_map_only(torch.Tensor, lambda t: t if t.requires_grad else copy_of(t), args), **kwargs)

    return call


def _with_detached_statistics(function):
    """On a constant group, the gradient through `rstd` multiplies the last place of a mean by `eps ** -1.5`."""

    def call(*args):
        y, mean, rstd = function(*args)
        return y, mean.detach(), rstd.detach()

    return call


class _Trial(NamedTuple):
    function: object
    sample: object
    convert: object = _unchanged


def _trials(info, sample):
    function = _without_tie_order(info.op) if info.name in ("sort", "topk") else info.op
    in_place = info.inplace_variant
    if info.name.removeprefix("nn.functional.") in RANDOM:
        repeatable = _seeded if ON_GPU else _without_values
        function, in_place = repeatable(function), in_place and repeatable(in_place)
    if "batch_norm" in info.name:
        function = _on_own_statistics(function)
    on_constant_rows = _with_detached_statistics(function) if info.name == "native_group_norm" else function
    yield _Trial(_with_gradients(function), sample)
    yield _Trial(_with_gradients(function), sample.noncontiguous())
    yield _Trial(_with_gradients(on_constant_rows, expanded=True), sample, _expanded)
    if in_place:
        yield _Trial(in_place, sample, _copies)
    if info.supports_out:
        yield _Trial(function, sample, _with_out(_call(info.op, sample, _copies)))


def _run_ours(trials):
    """Each one's outcome and report. They share one block, because switching costs more than most calls."""
    calls = [_bound(*trial) for trial in trials]
    tw.report(reset=True)
    with ours():
        return [(outcome(call), tw.report(reset=True)) for call in calls]


def _compare(function, sample, convert, result):
    stock = outcome(lambda: _call(function, sample, convert))
    if isinstance(stock, Exception) or isinstance(result, Exception):
        assert type(result) is type(stock), f"we give {result}, and PyTorch {stock}"
        return
    exact = outcome(lambda: _call(function, sample, lambda values: in_float64(convert(values))))
    inputs = [x.detach() for x in _tensors((sample.input, sample.args, stock)) if x.numel()]
    scale = max((x.double().nan_to_num(0, 0, 0).abs().max().item() for x in inputs), default=0)
    assert_agrees(
        result, stock, None if isinstance(exact, Exception) else exact, scale=scale, overall=True, inputs=inputs
    )


def _reasons(report):
    return {reason for reasons in report.reasons.values() for reason in reasons}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("info", OPINFOS, ids=lambda info: info.full_name)
@pytest.mark.share(110)
def test_samples(info, request):
    trials, every = [], request.config.getoption("--every-sample")
    for dtype in (dtype for dtype in DTYPES if info.supports_dtype(dtype, DEVICE)):
        if "batch_norm" in info.name and dtype is torch.bfloat16 and not ON_GPU:
            continue  # PyTorch's CPU kernels save 16-bit statistics, and their gradients then differ by layout
        differentiable = info.supports_autograd and dtype in info.supported_backward_dtypes(DEVICE)
        samples = info.sample_inputs(DEVICE, dtype, requires_grad=differentiable and dtype.is_floating_point)
        samples = list(islice(samples, None if every else POOL))
        if not every:
            samples = random.Random(f"{info.full_name} {dtype}").sample(samples, min(SHARE[dtype], len(samples)))
        trials += [trial for sample in samples for trial in _trials(info, sample)]
    reached, plain_trials = [], 0
    for trial, (result, report) in zip(trials, _run_ours(trials)):
        try:
            _compare(*trial, result)
        except AssertionError as error:
            raise AssertionError(f"{error}\n{trial.sample.summary()}") from None
        if trial.convert is _unchanged and not isinstance(result, Exception):
            plain_trials += 1
            reached += [report] * bool(report.ran or report.declined)
    assert any(report.ran for report in reached)
    # The list is complete for the seeded share on a CPU. A GPU has other samples, some with reasons of their own.
    unexpected = [reasons for report in reached if (reasons := _reasons(report) - EXPECTED_DECLINES)]
    assert len(unexpected) <= (len(reached) // 2 if ON_GPU or every else 0), unexpected
    assert 3 * len(reached) >= plain_trials, "most samples reached none of our operators"


@pytest.mark.parametrize("info", [i for i in OPINFOS if i.error_inputs_func], ids=lambda info: info.full_name)
def test_error_inputs(info):
    for case in info.error_inputs(DEVICE):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", UserWarning)
            stock = outcome(lambda case=case: _call(info.op, case.sample_input))
            error, _ = run_ours(outcome, lambda case=case: _call(info.op, case.sample_input))
        assert type(error) is type(stock)
        # PyTorch's CPU kernels name an index that is out of range. Ours assert, as its GPU kernels do.
        if isinstance(stock, Exception) and "device-side assert" not in str(error):
            assert str(error).splitlines()[:1] == str(stock).splitlines()[:1]


def test_a_composite_overload_cannot_be_registered():
    """Autograd differentiates its parts, so a kernel for the whole would cut the gradient."""
    with pytest.raises(ValueError, match="einsum has no kernel of its own"):
        op(torch.ops.aten.einsum.default)(lambda p, *args: None)
    assert "einsum" not in tw.ops() and len(tw.ops()) >= 450
