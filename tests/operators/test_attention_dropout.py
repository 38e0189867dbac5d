"""Attention's dropout. Values that are an identity show the mask, which the formula is then given."""

import pytest
import torch
from support import DEVICE, randn
from support.attention import assert_as_exact, inputs, left_padded, with_gradients
from support.compare import in_float64
from torch.utils.checkpoint import checkpoint

import tilewright as tw


def attention(*tensors, **options):
    torch.manual_seed(1)
    return tw.nn.attention(*tensors, **options)


def mask_of(batch, heads, queries, keys, p):
    q, k = torch.zeros(batch, heads, queries, 16, device=DEVICE), torch.zeros(batch, 1, keys, 16, device=DEVICE)
    v = torch.eye(keys, device=DEVICE).expand(batch, 1, keys, keys)
    return attention(q.bfloat16(), k.bfloat16(), v.bfloat16(), dropout_p=p) != 0


def formula(q, k, v, shown, kept, p, sinks=None, scale=None):
    k, v = [x.repeat_interleave(q.size(1) // k.size(1), 1) for x in (k, v)]
    scores = (q @ k.mT * (scale or q.size(3) ** -0.5)).masked_fill(~shown, -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks[:, None, None].expand(*scores.shape[:3], 1).to(q.dtype)], 3)
    return (scores.softmax(3)[..., : k.size(2)] * kept / (1 - p)) @ v


@pytest.mark.parametrize(
    ("sizes", "kind"),
    [
        pytest.param({"queries": 70, "keys": 70}, "causal", marks=pytest.mark.quick),
        ({"queries": 5, "keys": 100, "batch": 2}, "padded"),
        ({"queries": 40, "keys": 40}, "packed"),
        ({"queries": 36, "keys": 9, "dtype": torch.float32}, "sinks"),
        ({"queries": 36, "keys": 9, "dtype": torch.float32}, "large"),
        ({"queries": 9, "keys": 9, "depth": 256, "count": 4}, "causal"),
    ],
)
def test_every_pass_drops_the_same_weights(sizes, kind):
    tensors = inputs(**sizes)
    (batch, heads, queries, _), keys = tensors[0].shape, sizes["keys"]
    document = (torch.arange(keys, device=DEVICE) >= 13)[:, None]
    everything, padded = torch.ones(queries, keys, dtype=torch.bool, device=DEVICE), left_padded([100, 37], 5, 100)
    shown, ours, shared = {
        "causal": (everything.tril(), {"causal": True}, {}),
        "padded": (padded, {"mask": padded}, {}),
        "packed": (document == document.T, {"cu_seqlens_q": torch.tensor([0, 13, 40], device=DEVICE)}, {}),
        "sinks": (everything, {}, {"sinks": randn(2)}),
        "large": (everything, {}, {"scale": 4.0}),
    }[kind]
    known = {"shown": shown, "kept": mask_of(batch, heads, queries, keys, 0.3), "p": 0.3}
    result = with_gradients(attention, *tensors, dropout_p=0.3, **ours, **shared)
    assert "tilewright::attention_backward" in tw.report().ran
    exact = with_gradients(formula, *in_float64(tensors), **known, **in_float64(shared))
    assert_as_exact(result, with_gradients(formula, *tensors, **known, **shared), exact)


@pytest.mark.parametrize("p", [0.1, 0.5])
def test_weights_are_dropped_independently(p):
    kept = mask_of(1, 2, 192, 128, p)[0].double()
    noise = (kept - (1 - p)) / (p * (1 - p)) ** 0.5
    pairs = [noise * noise.roll(step, dim) for dim, steps in enumerate([[1], [1, 64], range(1, 64)]) for step in steps]
    assert all(x.mean().abs() < 4.5 / x.numel() ** 0.5 for x in [noise, *pairs])


def test_the_ends_of_the_range():
    tensors = inputs(5, 5)
    assert not any(x.any() for x in with_gradients(attention, *tensors, dropout_p=1.0))
    assert torch.equal(attention(*tensors, dropout_p=1e-12), attention(*tensors))
    for wrong in (-0.1, 1.5, None, float("nan")):
        with pytest.raises(ValueError, match="dropout_p must be a number from 0 to 1"):
            attention(*tensors, dropout_p=wrong)


def test_each_call_has_a_new_mask_and_a_checkpoint_the_same_one():
    def dropping(*tensors):
        return tw.nn.attention(*tensors, dropout_p=0.5)

    tensors = inputs(6, 6)
    assert not torch.equal(dropping(*tensors), dropping(*tensors))
    found = []
    for function in (dropping, lambda *tensors: checkpoint(dropping, *tensors, use_reentrant=False)):
        torch.manual_seed(2)
        found.append(with_gradients(function, *tensors))
    torch.testing.assert_close(*found, rtol=0, atol=0)
