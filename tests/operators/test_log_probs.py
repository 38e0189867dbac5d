"""token_log_probs against a linear layer, PyTorch's log_softmax and its Categorical."""

import math
from functools import partial

import pytest
import torch
from support import DEVICE, ON_GPU, eager_layers, randn, tensor
from support.layers import assert_as_eager, both_ways
from torch.utils.flop_counter import FlopCounterMode

import tilewright as tw
from tilewright.operators import logit_chunks
from tilewright.operators.log_probs import summarize


def problem(shape=(2, 3), classes=37, dtype=torch.float32, width=16):
    target = torch.randint(classes, shape, device=DEVICE)
    target.view(-1)[1::4] = -100
    return {"x": randn(*shape, width, dtype=dtype), "weight": randn(classes, width, dtype=dtype) / 2, "target": target}


@pytest.mark.parametrize(
    ("sizes", "options"),
    [
        pytest.param({"dtype": torch.bfloat16}, {"entropy": True, "temperature": 0.7}, marks=pytest.mark.quick),
        ({"dtype": torch.float16, "classes": 40}, {}),
        ({"dtype": torch.float64}, {"entropy": True, "softcap": 1.5, "temperature": 2, "logit_scale": -3}),
        ({"shape": ()}, {"entropy": True}),
        ({"shape": (0,)}, {"entropy": True}),
        ({"classes": 1}, {"entropy": True}),
        ({}, {"entropy": True, "temperature": 1e-3}),
        ({"shape": (3,), "classes": 9001, "width": 2}, {"entropy": True}),
    ],
)
def test_results_and_gradients(sizes, options):
    assert_as_eager("token_log_probs", problem(**sizes) | options)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("entropy", [False, True])
def test_chunks_of_a_frozen_head(dtype, entropy, monkeypatch):
    monkeypatch.setattr(logit_chunks, "CHUNK_BYTES", 1)
    monkeypatch.setattr(logit_chunks, "_TILE_ROWS", 4)
    given = problem((6,), dtype=dtype) | {"bias": randn(37, dtype=dtype), "entropy": entropy}
    assert_as_eager("token_log_probs", given, ["weight", "bias"])


def test_the_entropy_alone_has_a_gradient():
    given = problem() | {"bias": randn(37), "entropy": True}
    assert_as_eager("token_log_probs", given, around=lambda function: lambda **given: function(**given)[1])


def test_a_class_may_be_ruled_out():
    bias = tensor([-math.inf] * 20 + [torch.finfo(torch.float32).min] + [0.0] * 16)
    given = problem() | {"target": tensor([[21, 30, 36]] * 2), "bias": bias, "entropy": True}
    assert all(x.isfinite().all() for x in assert_as_eager("token_log_probs", given))


def test_a_large_shared_bias_changes_nothing():
    bias, target = 1e6 + torch.arange(9.0, device=DEVICE), tensor([2])
    found = tw.nn.token_log_probs(randn(1, 2), torch.zeros(9, 2, device=DEVICE), target, bias, entropy=True)
    exact = torch.distributions.Categorical(logits=torch.arange(9.0, device=DEVICE))
    torch.testing.assert_close(found, (exact.log_prob(target), exact.entropy()[None]))


def test_a_nearly_certain_target_keeps_its_precision():
    given = {"x": randn(1, 2), "weight": torch.zeros(3, 2, device=DEVICE), "target": tensor([1])}
    log_prob, grad = both_ways(tw.nn.token_log_probs, given | {"bias": tensor([0.0, 22.0, 0.0])}, ["x", "weight"])
    torch.testing.assert_close(log_prob, tensor([-2 * math.exp(-22)]), atol=0, rtol=1e-5)
    torch.testing.assert_close(grad[1], -2 * grad[0], atol=0, rtol=1e-5)


@pytest.mark.filterwarnings("ignore:All-NaN")
def test_a_nan_stays_in_its_own_token():
    given = problem((3,)) | {"target": tensor([1, 2, 3])}
    given["x"][1, 0] = math.nan
    for values in tw.nn.token_log_probs(**given, entropy=True):
        assert values.isnan().tolist() == [False, True, False]
    grad_x = both_ways(tw.nn.token_log_probs, given | {"entropy": True}, ["weight"])[-1]
    assert grad_x.isnan().any(1).tolist() == [False, True, False]


def test_the_other_statistics_and_argmax_among_ties():
    logits = randn(4, 5000).round()
    logits[:, [7, 4500]] = 9
    target = tensor([7, 4500, 3, -100])
    _, _, mean, log_sum_squares, is_argmax = summarize(
        torch.eye(4, device=DEVICE), logits.T, target, None, 2, None, None
    )
    counts = tensor([1, 1, 1, 0])
    torch.testing.assert_close(mean, logits.mean(1) / 2 * counts)
    torch.testing.assert_close(log_sum_squares, (logits / 2).softmax(1).square().sum(1).log() * counts)
    assert is_argmax.tolist() == [True, False, False, False]


def flops(function, given, frozen=()):
    with FlopCounterMode(display=False) as counter:
        both_ways(function, given, frozen)
    return counter.get_total_flops()


def test_a_frozen_head_takes_two_products():
    assert flops(tw.nn.token_log_probs, problem(), ["weight"]) == 2 * (2 * 6 * 37 * 16)


@pytest.mark.parametrize("ignored", [0, 2, 6])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("token_log_probs", {"entropy": True}),
        ("linear_cross_entropy", {}),
        ("linear_cross_entropy", {"reduction": "none"}),
    ],
)
def test_ignored_tokens_can_be_skipped(name, options, ignored):
    given = problem() | {"target": tensor([[5, 0, 7], [8, 36, 1]])} | options
    given["target"].T[: ignored // 2] = -100
    skipping = partial(getattr(tw.nn, name), skip_ignored=True)
    expected = both_ways(getattr(eager_layers, name), given)
    torch.testing.assert_close(both_ways(skipping, given), expected, equal_nan=True, atol=1e-4, rtol=1e-4)
    assert 6 * flops(skipping, given) == (6 - ignored) * flops(getattr(tw.nn, name), given)


def test_autocast():
    given, narrowing = problem(), torch.autocast(DEVICE, torch.bfloat16)
    ours, stock = [both_ways(narrowing(x.token_log_probs), given) for x in (tw.nn, eager_layers)]
    torch.testing.assert_close(ours[0], stock[0], atol=1e-5, rtol=1e-5)
    torch.testing.assert_close(ours[1:], stock[1:], atol=0.03, rtol=0.02)


@pytest.mark.skipif(ON_GPU, reason="a device-side assertion ends the process's use of the GPU")
@pytest.mark.parametrize("wrong", [-1, 37, 2**32])
def test_a_target_out_of_bounds_is_refused(wrong):
    with pytest.raises(RuntimeError, match="out of bounds"):
        tw.nn.token_log_probs(**problem((1,)) | {"target": tensor([wrong])})


@pytest.mark.parametrize("temperature", [0, -1, math.inf, math.nan, None, "1"])
def test_a_bad_temperature_is_named(temperature):
    with pytest.raises(ValueError, match="temperature must be a positive"):
        tw.nn.token_log_probs(**problem(), temperature=temperature)


@pytest.mark.gpu
@pytest.mark.parametrize("classes", [50_257, 151_936])
@pytest.mark.parametrize("frozen", [[], ["weight"]])
def test_a_vocabulary(classes, frozen):
    assert_as_eager("token_log_probs", problem((300,), classes, torch.bfloat16, 64) | {"entropy": not frozen}, frozen)
