"""The causal convolution against PyTorch's in float64."""

import math

import pytest
import torch
from support import randn, tensor
from support.compare import in_float64
from support.delta_net import assert_near, assert_near_exact, convolution
from support.layers import both_ways, own_calls

import tilewright as tw
from tilewright.operators.causal_conv import causal_conv1d_update

BF16, FP16, FP32, FP64 = torch.bfloat16, torch.float16, torch.float32, torch.float64
ours = tw.nn.causal_conv1d


def inputs(dtype, batch, channels, length, taps=4):
    x, weight = randn(batch, length, channels, dtype=dtype).mT, randn(channels, taps, dtype=dtype)
    return {"x": x, "weight": weight, "activation": "silu"}


@pytest.mark.parametrize(
    ("dtype", "shape", "taps", "frozen"),
    [
        (BF16, (1, 24, 57), 4, []),
        (FP16, (2, 5, 2), 8, ["weight"]),
        (FP32, (1, 3, 9), 1, ["x", "bias"]),
        (FP64, (1, 8, 6), 3, ["weight", "bias"]),
        pytest.param(BF16, (3, 1544, 1001), 4, [], marks=pytest.mark.gpu),
    ],
)
def test_with_a_bias_and_a_state(dtype, shape, taps, frozen):
    given = inputs(dtype, *shape, taps)
    given |= {"bias": randn(shape[1], dtype=dtype), "initial_state": randn(*shape[:2], taps, dtype=dtype)}
    assert assert_near_exact(ours, convolution, given, dtype, frozen, 2)[0].mT.is_contiguous()


def test_channels_first_with_a_wider_weight():
    given = {"x": randn(2, 6, 11, dtype=BF16), "weight": randn(6, 2)}
    out = assert_near_exact(ours, convolution, given, BF16)[0]
    assert out.is_contiguous() and out.dtype is BF16


@pytest.mark.parametrize(
    "bounds", [[0, 0, 1, 3, 3, 31, 33, 52, 54, 60], pytest.param([*range(0, 999, 7)], marks=pytest.mark.gpu)]
)
def test_packed_documents(bounds):
    given, cu_seqlens = inputs(FP32, 1, 8, bounds[-1]), tensor(bounds)
    out = assert_near_exact(ours, convolution, given | {"cu_seqlens": cu_seqlens}, FP32)[0]
    seq_idx = torch.repeat_interleave(cu_seqlens.diff())[None].int()
    given["x"][:, :, : bounds[5]] = math.nan
    assert torch.equal(ours(**given, seq_idx=seq_idx)[:, :, bounds[5] :], out[:, :, bounds[5] :])


def test_the_activation_saturates():
    given = inputs(BF16, 1, 8, 5)
    assert_near_exact(ours, convolution, given | {"x": given["x"] * 1e18}, BF16)


@pytest.mark.parametrize("shape", [(0, 8, 5), (2, 8, 0)])
def test_no_tokens(shape):
    out, *gradients = both_ways(ours, inputs(FP32, *shape) | {"initial_state": randn(*shape[:2], 3)})
    assert out.shape == shape and not any(x.any() for x in gradients)


@pytest.mark.parametrize(("dtype", "length", "kept"), [(BF16, 1, 4), (FP32, 2, 3), (FP32, 5, 4)])
def test_update(dtype, length, kept):
    given, state, calls = inputs(dtype, 2, 136, length), randn(2, 136, kept, dtype=dtype), own_calls()
    exact, joined = convolution(**in_float64(given), initial_state=state.double()), torch.cat([state, given["x"]], 2)
    assert_near(causal_conv1d_update(state=state, **given), exact, dtype)
    assert torch.equal(state, joined[:, :, length:]) and own_calls() == calls + 1


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda: {"weight": randn(8, 1, 4)}, r"weight \[channels, taps\]"),
        (lambda: {"weight": randn(8, 9)}, "from 1 to 8 taps"),
        (lambda: {"weight": randn(8, 4).double()}, "all must be"),
        (lambda: {"bias": randn(5)}, "one for each channel"),
        (lambda: {"activation": "relu"}, "None or 'silu'"),
        (lambda: {"initial_state": randn(2, 8, 2)}, "at least 3"),
        (lambda: {"cu_seqlens": tensor([0, 5])}, "a batch of 1"),
        (lambda: {"seq_idx": tensor([0] * 5)}, r"seq_idx must be int32 or int64 \[2, 5\]"),
    ],
)
def test_bad_input_is_named(change, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ours(**inputs(FP32, 2, 8, 5) | change())
