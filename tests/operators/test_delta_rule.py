"""The gated delta rule against its recurrence in float64."""

import math
from functools import partial

import pytest
import torch
from support import ON_GPU, DryDevice, randn, standing_in, tensor
from support.compare import in_float64
from support.delta_net import assert_near, assert_near_exact, delta_rule
from support.layers import both_ways

import tilewright as tw
from tilewright.compiler.variant import Variant
from tilewright.runtime import native
from tilewright.targets import SM90

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
ours = partial(tw.nn.gated_delta_rule, output_final_state=True)


def inputs(dtype, length, batch=1, heads=(1, 1), sizes=(16, 16), bounds=None):
    """q, k and v are slices of one tensor, as a model has them."""
    (key_heads, heads), (key, value) = heads, sizes
    widths = [key_heads * key, key_heads * key, heads * value]
    parts = randn(batch, length, sum(widths), dtype=dtype).split(widths, 2)
    given = {name: x.unflatten(2, (-1, size)) for name, x, size in zip("qkv", parts, (key, key, value))}
    return given | {
        "g": -0.05 * randn(batch, length, heads).exp(),
        "beta": randn(batch, length, heads, dtype=dtype).sigmoid(),
        "initial_state": randn(len(bounds) - 1 if bounds else batch, heads, key, value),
        "cu_seqlens": bounds and tensor(bounds, torch.int32),
        "normalize_qk": True,
    }


def check(given, **options):
    return assert_near_exact(ours, delta_rule, given, given["v"].dtype, **options)


@pytest.mark.parametrize(
    ("dtype", "length", "batch", "heads", "sizes"),
    [
        (BF16, 131, 1, (1, 1), (128, 128)),
        (BF16, 40, 1, (1, 1), (256, 72)),
        (FP16, 33, 2, (1, 1), (16, 16)),
        (FP32, 37, 1, (2, 4), (20, 7)),
        *[
            pytest.param(*row, marks=pytest.mark.gpu)
            for row in [
                (BF16, 1000, 3, (4, 8), (128, 128)),
                (BF16, 300, 2, (2, 2), (64, 64)),
                (BF16, 300, 2, (2, 2), (16, 16)),
                (BF16, 300, 2, (2, 2), (96, 256)),
                (BF16, 300, 2, (2, 2), (32, 40)),
                (FP16, 300, 2, (2, 2), (128, 128)),
                (FP32, 300, 2, (2, 2), (128, 128)),
            ]
        ],
    ],
    ids=str,
)
def test_shapes(dtype, length, batch, heads, sizes):
    check(inputs(dtype, length, batch, heads, sizes))


def test_plain_keys_in_any_layout_with_no_states():
    given = inputs(BF16, 70, sizes=(64, 64))
    del given["initial_state"]
    given |= {"k": (given["k"] / 10).transpose(1, 3).contiguous().transpose(1, 3), "g": given["g"].to(BF16)}
    options = {"normalize_qk": False, "scale": 0.5}
    assert tw.nn.gated_delta_rule(**given)[1] is None
    first = lambda function: lambda **given: function(**given)[0]  # noqa: E731
    assert_near_exact(first(tw.nn.gated_delta_rule), first(delta_rule), given | options, BF16)


def test_a_gradient_through_the_final_state_alone():
    second = lambda function: lambda **given: function(**given)[1]  # noqa: E731
    assert_near_exact(second(ours), second(delta_rule), inputs(FP32, 9), FP32, frozen=["q"])


@pytest.mark.parametrize(
    ("dtype", "sizes", "bounds"),
    [
        (BF16, (16, 16), [0, 63, 63, 130]),
        pytest.param(BF16, (128, 128), [0, 0, 1, 64, 128, 129, 700, 1001, 1001], marks=pytest.mark.gpu),
    ],
)
def test_packed_documents(dtype, sizes, bounds):
    given = inputs(dtype, bounds[-1], sizes=sizes, bounds=bounds)
    clean = check(given)[0]
    last = max(bound for bound in bounds if bound < bounds[-1])
    for name in ("q", "k", "v", "g", "beta"):
        given[name][:, last:] = math.nan
    assert torch.equal(ours(**given)[0][:, :last], clean[:, :last])


@pytest.mark.skipif(ON_GPU, reason="a device-side assertion ends the process's use of the GPU")
@pytest.mark.parametrize("bounds", [[1, 9], [0, 8], [0, 10], [0, 5, 3, 9]])
def test_bad_bounds_fail_an_assertion(bounds):
    with pytest.raises(Exception, match="cu_seqlens must rise from 0 to the number of tokens"):
        ours(**inputs(FP32, 9, bounds=bounds))


@pytest.mark.parametrize(("dtype", "sizes", "length"), [(BF16, (128, 128), 1), (FP32, (20, 7), 3)])
def test_decoding(dtype, sizes, length):
    given = inputs(dtype, length, 2, (1, 2), sizes)
    (out, state), exact = ours(**given), delta_rule(**in_float64(given))
    assert_near(out, exact[0], dtype, 0.5)
    assert_near(state, exact[1], FP32)


@pytest.mark.parametrize("dtype", [BF16, FP32])
def test_a_few_huge_decays_leave_the_small_ones_exact(dtype):
    given = inputs(dtype, 40)
    given["g"][0, [0, 3, 4, 33], 0] = tensor([-90, -1e30, -math.inf, -1e4])
    grad_g = check(given)[5]
    assert not grad_g[0, [3, 4, 33]].any()


def test_under_strong_decay_its_tiny_gradient_keeps_its_precision():
    given = inputs(BF16, 70)
    check(given | {"g": given["g"] - 20})


def test_equal_keys_that_overwrite_each_other():
    given = inputs(BF16, 64)
    given |= {"k": given["k"][:, :1].expand(1, 64, 1, 16), "g": 0 * given["g"], "beta": torch.ones_like(given["beta"])}
    check(given, slack=2)


def test_zero_keys_and_zero_beta():
    given = inputs(FP32, 9)
    given["q"][:, 1] = given["k"][:, 2] = given["beta"][:, 3] = 0
    check(given)


@pytest.mark.parametrize(("dtype", "factor"), [(FP16, 1e4), (BF16, 1e12)])
def test_large_values_stay_finite(dtype, factor):
    given = inputs(dtype, 33)
    given |= {name: given[name] * factor for name in ("q", "k", "v")}
    given |= {"initial_state": given["initial_state"] * factor * 10, "scale": 0.01}
    for actual, exact in zip(ours(**given), delta_rule(**in_float64(given))):
        assert_near(actual, exact, dtype)


@pytest.mark.parametrize(("batch", "length"), [(1, 0), (0, 9)])
def test_no_tokens(batch, length):
    given = inputs(FP32, length, batch)
    out, state, *_, grad_state = both_ways(ours, given)
    assert out.shape == given["v"].shape and torch.equal(state, given["initial_state"])
    assert torch.equal(
        grad_state, torch.randn(state.shape, generator=torch.Generator().manual_seed(1)).to(BF16).to(state)
    )


@pytest.mark.gpu
def test_gradients_repeat_and_a_sequence_ignores_its_batch():
    given = inputs(BF16, 1000, 3, (4, 8), (128, 128))
    first = both_ways(ours, given)
    assert all(all(map(torch.equal, first, both_ways(ours, given))) for _ in range(5))
    alone = ours(**{name: x[1:2] if isinstance(x, torch.Tensor) else x for name, x in given.items()})
    assert torch.equal(alone[0], first[0][1:2]) and torch.equal(alone[1], first[1][1:2])


def training_step(batch, length):
    x = torch.empty(batch, length, 768, dtype=BF16, requires_grad=True)
    mixed = tw.nn.causal_conv1d(x.mT, x.new_empty(768, 4).requires_grad_(), activation="silu").mT
    q, k, v = mixed.unflatten(2, (6, 128)).chunk(3, 2)
    gates = torch.empty(batch, length, 2)
    out, _ = tw.nn.gated_delta_rule(q, k, v, gates, gates, normalize_qk=True)
    out.backward(torch.empty_like(out))


def test_a_new_length_needs_no_planner_and_no_binary():
    with standing_in(DryDevice(SM90), ("cpu", -1)) as device:
        training_step(4, 1024)
        training_step(4, 1000)
        hits = native.load().general_counts()[1]
        training_step(4, 997)
        assert native.load().general_counts()[1] == hits + 4
        assert len({Variant(launch).identity() for launch in device.launches}) == 9


def test_no_launch_has_more_descriptors_than_the_native_module_takes():
    with standing_in(DryDevice(SM90), ("cpu", -1)) as device:
        training_step(2, 100)
    assert max(sum(bool(x.block) for x in Variant(launch).arguments) for launch in device.launches) == 8


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: {"q": x["q"][0]}, r"must be \[batch, length, heads, head size\]"),
        (lambda x: {"v": x["v"].half()}, "must share a dtype"),
        (lambda x: {"k": x["k"][..., :8]}, "k must have q's shape"),
        (lambda x: {"v": x["v"][:, :, :1]}, "multiple of k's"),
        (lambda x: {"v": x["v"].repeat(1, 1, 1, 17)}, "from 1 to 256"),
        (lambda x: {"g": x["g"].mT}, r"g must be \[batch, length, v's heads\]"),
        (lambda x: {"beta": x["beta"].long()}, "beta must be a float"),
        (lambda x: {"initial_state": x["initial_state"][:1]}, "initial_state must be"),
        (lambda x: {"cu_seqlens": tensor([0, 2, 5])}, "a batch of 1"),
        (lambda x: {"cu_seqlens": tensor([0.0, 5.0])}, "int32 or int64"),
        (lambda x: {"cu_seqlens": tensor([0])}, "at least one document"),
        (lambda x: {"cu_seqlens": [0, 5]}, "cu_seqlens must be a tensor"),
    ],
)
def test_bad_input_is_named(change, message):
    given = inputs(FP32, 5, 2, (2, 2))
    with pytest.raises((TypeError, ValueError), match=message):
        ours(**given | change(given))
