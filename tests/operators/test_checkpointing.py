"""Our checkpoint, against PyTorch's and against none."""

import gc
import weakref
from contextlib import nullcontext
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE
from torch.utils import checkpoint as stock

import tilewright as tw
from tilewright.operators import checkpointing
from tilewright.operators.joint_linears import taped_linear

ours, theirs = checkpointing.checkpoint, partial(stock.checkpoint, use_reentrant=False)


def leaves():
    torch.manual_seed(0)
    return [torch.randn(4, 4, device=DEVICE, requires_grad=True) for _ in range(2)]


def twice(loss, x, w):
    return [*torch.autograd.grad(loss, (x, w), retain_graph=True), *torch.autograd.grad(2 * loss, w)]


def second_order(loss, x, w):
    return torch.autograd.grad(torch.autograd.grad(loss, x, create_graph=True)[0].square().sum(), w)


@pytest.mark.parametrize("differentiate", [twice, second_order])
@pytest.mark.parametrize("autocast", [False, True])
def test_gradients_and_the_random_state_are_those_of_no_checkpoint(differentiate, autocast):
    def run(checkpoint):
        def inner(y):
            return F.dropout(y, 0.5).sin() * torch.rand(1).item()

        def layer(x):
            y = (x @ w).tanh()
            (slope,) = torch.autograd.grad(y.sum(), x, create_graph=True)  # a backward inside the forward
            return checkpoint(inner, y) @ w + slope

        x, w = leaves()
        with torch.autocast(DEVICE, torch.bfloat16, autocast):
            loss = checkpoint(layer, checkpoint(layer, x)).float().sum()
        torch.rand(3, device=DEVICE), torch.rand(3)
        return loss, differentiate(loss, x, w), torch.rand(3, device=DEVICE), torch.rand(3)

    with torch.autograd.set_multithreading_enabled(False):  # or a second backward's order of summation would vary
        torch.testing.assert_close(run(ours), run(lambda function, x: function(x)))


def test_it_keeps_no_activation_and_stops_once_it_has_what_was_saved():
    def layer(x):
        hidden.append(weakref.ref((y := x.exp()).untyped_storage()))
        y = y.sin()
        ends.append(checkpointing.is_checkpointed())
        return y + 1

    hidden, ends, (x, _) = [], [], leaves()
    gc.disable()
    try:
        result = ours(layer, given := x * 2)
        given = weakref.ref(given.untyped_storage())
        assert hidden[0]() is None and given() is not None
        result.sum().backward()
        assert len(hidden) == 2 and ends == [True] and hidden[1]() is None and given() is None
    finally:
        gc.enable()


class InPlaceKernel(torch.autograd.Function):
    """It changes its input unseen by autograd, as some libraries' Triton kernels do."""

    forward = staticmethod(lambda ctx, x: (x.data.mul_(2), x)[1])
    backward = staticmethod(lambda ctx, grad: 2 * grad)


def doubled_without_gradient(x):
    with torch.no_grad():
        x.mul_(2)
    return x


@pytest.mark.parametrize(
    ("between", "reason"),
    [
        (lambda x: x, None),
        (lambda x: x.view(2, 2, 4).transpose(0, 1).chunk(2)[1][0], None),
        (lambda x: x.T.contiguous(), "CloneBackward0"),
        (lambda x: x.mul_(2), "MulBackward0"),
        (lambda x: x[1:].mul_(2), "AsStridedBackward0"),
        (InPlaceKernel.apply, "InPlaceKernelBackward"),
        (doubled_without_gradient, "in place"),
        (lambda x: tw.nn.swiglu(x, x.new_ones(2**19)[:4].expand(4, 4)), "large tensors"),
    ],
)
def test_a_tape_is_replayed_only_if_it_has_every_call(between, reason):
    def layer(x):
        runs.append(x)
        return tw.nn.rms_norm(taped_linear(between(tw.nn.swiglu(x, x)), w, None), scale)

    runs, (x, w) = [], leaves()
    w, scale = torch.nn.Parameter(w), torch.rand(4, device=DEVICE)
    found, expected = [twice(each(x).square().sum(), x, w) for each in (partial(ours, layer), layer)]
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    calls = tw.report().modules["checkpoint"]
    assert (len(runs), calls.fused) == ((4, 0) if reason else (2, 2)) and (reason or "") in str(calls.reasons)


def test_an_edit_of_the_last_calls_result_is_not_replayed_away():
    def layer(x):
        return tw.nn.swiglu(x, x).mul_(3).tanh_()

    x = leaves()[0]
    torch.testing.assert_close(*[torch.autograd.grad(each(x).sum(), x) for each in (partial(ours, layer), layer)])


def test_a_weight_that_a_hook_fetches_is_fetched_again():
    def layer(x):
        w.data = stored.clone()
        y = taped_linear(tw.nn.swiglu(x, x), w, None)
        w.data = torch.zeros_like(stored) if released else w.data
        return tw.nn.swiglu(y, y)

    x, stored = leaves()
    w, found = torch.nn.Parameter(stored := stored.detach()), []
    for released, checkpoint in [(True, ours), (False, theirs)]:  # noqa: B007 (`layer` reads it)
        found.append(torch.autograd.grad(checkpoint(layer, x).sum(), w))
    torch.testing.assert_close(*found)
    assert "changed or moved" in str(tw.report().modules["checkpoint"].reasons)


def test_a_tape_holds_no_activation_and_makes_no_cycle():
    def layer(x):
        y = tw.nn.swiglu(x, x)
        storages.extend([weakref.ref(each.untyped_storage()) for each in (x, y)])
        return tw.nn.swiglu(y, y)

    storages = []
    gc.disable()
    try:
        result = ours(layer, leaves()[0] * 2)
        assert [each() is None for each in storages] == [False, True]
        del result
        assert storages[0]() is None
    finally:
        gc.enable()


def test_a_changed_input_or_another_path_is_refused():
    x = leaves()[0] * 2
    result = ours(torch.sin, x)
    x.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.sum().backward()
    rows = iter((2, 3))
    with pytest.raises(stock.CheckpointError, match="saved other tensors"):
        ours(lambda x: (x + 1)[: next(rows)].sin(), x).sum().backward()


@pytest.mark.parametrize(
    "context",
    [torch.autograd.graph.save_on_cpu, partial(stock.set_checkpoint_early_stop, False), partial(torch.device, DEVICE)],
)
def test_an_unusual_call_is_pytorchs(context):
    def layer(x):
        homes.append(checkpointing.compat.saved_tensor_hooks()[1].__module__)
        assert checkpointing.is_checkpointed()
        return x.sin()

    homes, (x, _) = [], leaves()
    for each in (nullcontext, context):
        with each():
            ours(layer, x)
    assert homes == [checkpointing.__name__, stock.__name__] and not checkpointing.is_checkpointed()


def test_it_takes_a_compiled_function():
    def layer(x):
        return (x @ w).sin()

    x, w = leaves()
    inside = partial(ours, torch.compile(layer, backend="aot_eager"))
    torch.testing.assert_close(*[torch.autograd.grad(each(x).sum(), (x, w)) for each in (inside, layer)])
