"""FP8 training's operators, against float64 on operands that are rounded here."""

import dataclasses

import declared_cases
import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, ON_GPU, DryDevice, current_device, randn, standing_in, with_target
from support.experts import random_ids

import tilewright as tw
from tilewright import targets
from tilewright.operators.fp8 import functions
from tilewright.operators.fp8.product import PadSlots
from tilewright.operators.fp8.quantize import BLOCKS, LINES, Quantize
from tilewright.runtime import native

FP8S = current_device().target.gemm.fp8_dtypes
pytestmark = pytest.mark.skipif(not FP8S, reason="needs FP8")
FNUZ = torch.float8_e4m3fn not in FP8S
E4M3 = torch.float8_e4m3fnuz if FNUZ else torch.float8_e4m3fn


def rounded(x, lines):
    """To e4m3, with a scale for each `lines` by 128."""
    result = torch.empty_like(x)
    for i in range(0, x.shape[0], lines):
        for j in range(0, x.shape[1], 128):
            block = x[i : i + lines, j : j + 128]
            scale = 2 ** (block.abs().max() / torch.finfo(E4M3).max).log2().ceil().clamp(min=-126)
            result[i : i + lines, j : j + 128] = (block / scale).to(E4M3).double() * scale
    return result


class Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, w):
        ctx.save_for_backward(x, w)
        return rounded(x, 1) @ rounded(w, 128).T

    @staticmethod
    def backward(ctx, grad):
        x, w = ctx.saved_tensors
        return rounded(grad, 1) @ rounded(w, 128), rounded(grad.T, 1) @ rounded(x, 128)


def linear(x, w, b=None):
    return Linear.apply(x, w) + (0 if b is None else b)


def both_ways(function, tensors, grads, wanted):
    leaves = [x.detach().requires_grad_(i in wanted) for i, x in enumerate(tensors)]
    results = function(*leaves)
    results = results if isinstance(results, tuple) else (results,)
    return [*results, *torch.autograd.grad(results, [leaves[i] for i in wanted], grads(results))]


def assert_agrees(ours, reference, tensors, wanted=None):
    """A value between two products may round the other way, after the tensor cores' own error."""
    wanted, grads = range(len(tensors)) if wanted is None else wanted, []
    found = both_ways(ours, tensors, lambda ys: grads.extend(map(torch.randn_like, ys)) or grads, wanted)
    assert tw.report().ran["tilewright::fp8_product"]
    expected = both_ways(
        reference, [x.cpu().double() for x in tensors], lambda _: [g.cpu().double() for g in grads], wanted
    )
    for number, (x, y) in enumerate(zip(found, expected, strict=True)):
        assert (x.cpu() - y).norm() <= (0.012 if ON_GPU else 0.003) * y.norm(), number


def weight(*shape, dtype=torch.float32):
    return randn(*shape, dtype=dtype) * shape[-1] ** -0.5


@pytest.mark.parametrize("name", [name for name in declared_cases.CASES if name.startswith("fp8 ")])
def test_each_case_agrees_with_its_reference(name):
    with tw.verify(mode="all", include=(), device=DEVICE) as verified:
        declared_cases.prepared(name, DEVICE, E4M3)()
    assert verified.agreed.total() == 1


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("fnuz", [False, True])
def test_copies_are_exact_in_any_layout(dtype, fnuz):
    x = randn(131, 140, dtype=dtype) * torch.logspace(-7, 3, 131, device=DEVICE, dtype=dtype)[:, None]
    parts = [x, x.T.contiguous().T, x[:, 1::2], x[:1, :1].expand(131, 3)]
    for kinds in [(LINES, BLOCKS), (BLOCKS, LINES), (BLOCKS, BLOCKS), (LINES, LINES)]:
        call = Quantize(parts, *kinds, False, fnuz, None, 0)
        for found, expected in zip(call.call(*call.call.arguments_of(call)), call.reference(), strict=True):
            assert torch.equal(found.float(), expected)


def test_a_scale_is_the_least_power_of_two_that_fits():
    largest = torch.finfo(torch.float32).max
    x = torch.tensor([[0.0], [1e-45], [448], [448.0001], [-0.875], [largest]], device=DEVICE)
    values, scales = Quantize.call([x], LINES, "", False, False, None, 0)
    assert scales[:6, 0].tolist() == [2.0**-126, 2.0**-126, 1, 2, 2.0**-9, 2.0**120]
    assert values.float()[:6, 0].tolist() == [0, 0, 448, 224, -448, 256]


def test_a_limited_grid_loops():
    x, ids = randn(130, 130), random_ids(130, 2, 3)
    calls = [lambda: Quantize.call([x], LINES, LINES, True, FNUZ, None, 0), lambda: PadSlots.call(ids, 3)]
    expected = [y.float() for call in calls for y in call()]
    with with_target(dataclasses.replace(current_device().target, max_grid=(3, 1, 1))):
        assert all(map(torch.equal, [y.float() for call in calls for y in call()], expected))


@pytest.mark.parametrize("wanted", [range(4), [0], [1], [2, 3]], ids=str)
def test_linears(wanted):
    tensors = [randn(131, 136), weight(140, 136), randn(140), weight(24, 136)]
    assert_agrees(
        lambda x, w, b, v: functions.linears(x, [(w, b), (v, None)], FNUZ),
        lambda x, w, b, v: tuple(
            [y if y.requires_grad else y.requires_grad_() for y in (linear(x, w, b), linear(x, v))]
        ),
        tensors,
        wanted,
    )


def test_an_unused_result_leaves_its_weight_without_a_gradient():
    x, used, unused = [t.requires_grad_() for t in (randn(2, 3, 16), weight(8, 16), weight(8, 16))]
    functions.linears(x, [(unused, None), (used, None)], FNUZ)[1].sum().backward()
    assert unused.grad is None
    torch.testing.assert_close(x.grad[0, 0].double(), rounded(used.detach().double(), 128).sum(0), atol=2e-3, rtol=0)


@pytest.mark.parametrize("wanted", [range(6), [0], [4]], ids=str)
def test_a_gated_mlp(wanted):
    assert_agrees(
        lambda x, g, b, u, d, c: functions.mlp(x, [(g, b), (u, None)], (d, c), "swiglu", FNUZ),
        lambda x, g, b, u, d, c: linear(F.silu(linear(x, g, b)) * linear(x, u), d, c),
        [randn(131, 40), weight(136, 40), randn(136), weight(136, 40), weight(40, 136), randn(40)],
        wanted,
    )


def test_an_mlp_with_no_gate():
    assert_agrees(
        lambda x, u, d: functions.mlp(x, [(u, None)], (d, None), "gelu", FNUZ),
        lambda x, u, d: linear(F.gelu(linear(x, u)), d),
        [randn(9, 40), weight(136, 40), weight(40, 136)],
    )


@pytest.mark.parametrize(("inner", "interleaved"), [(128, False), (40, False), (72, True)])
@pytest.mark.share(1)
def test_experts_with_empty_slots_and_an_idle_expert(inner, interleaved):
    ids = torch.tensor([[0, 2], [2, -1], [3, 3], [0, 0]]).repeat(45, 1)

    def reference(x, factors, gate_up, bias, down, last_bias):
        total = torch.zeros_like(x)
        for e in range(3):
            tokens, choices = torch.where(ids == e)
            if interleaved:
                pre = linear(x[tokens], gate_up[e], bias[e])
                gate, up = pre[:, 0::2], pre[:, 1::2]
            else:
                gate, up = [linear(x[tokens], w, b) for w, b in zip(gate_up[e].chunk(2), bias[e].chunk(2))]
            factor = factors[tokens, choices, None]
            total = total.index_add(0, tokens, linear(F.silu(gate) * up * factor, down[e]) + factor * last_bias[e])
        return total

    def ours(x, factors, gate_up, bias, down, last_bias):
        layers = (gate_up, bias), (down, last_bias)
        return functions.experts(x, ids.to(DEVICE), factors, *layers, "swiglu", interleaved, FNUZ)

    weights = [weight(3, 2 * inner, 40), randn(3, 2 * inner), weight(3, 40, inner), randn(3, 40)]
    assert_agrees(ours, reference, [randn(180, 40), randn(180, 2), *weights])


@pytest.mark.parametrize("edge", [torch.inf, -torch.inf, torch.nan])
@pytest.mark.parametrize("is_backward", [False, True])
def test_what_is_not_finite_reaches_its_row_and_the_weights_gradient(edge, is_backward):
    x, grad, w = (
        randn(5, 16, dtype=torch.bfloat16),
        randn(5, 8, dtype=torch.bfloat16),
        weight(8, 16, dtype=torch.bfloat16),
    )
    (grad if is_backward else x)[2, 3] = edge
    found = both_ways(lambda x, w: functions.linears(x, [(w, None)], FNUZ), [x, w], lambda _: [grad], [0, 1])
    expected = both_ways(F.linear, [x, w], lambda _: [grad], [0, 1])
    for ours, stock in zip(found[:2], expected):
        assert torch.equal(ours.isfinite(), stock.isfinite())
    assert not (found[2].isfinite() & ~expected[2].isfinite()).any()


def test_zeros_give_zeros():
    x, w = torch.zeros(3, 16, device=DEVICE), torch.zeros(16, 16, device=DEVICE)
    found = both_ways(
        lambda x, w: functions.mlp(x, [(w, None)] * 2, (w, None), "swiglu", FNUZ), [x, w], lambda _: [x], [0, 1]
    )
    assert not any(y.any() for y in found)


def test_only_fp8_and_the_pre_activations_are_saved():
    saved, (x, w) = [], [randn(128, 128, dtype=torch.bfloat16).requires_grad_() for _ in "xw"]
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        functions.mlp(x, [(w, None)] * 2, (w, None), "swiglu", FNUZ)
    assert [t.dtype for t in saved if t.numel() >= x.numel()] == [E4M3] * 4 + [torch.bfloat16] * 2


def test_no_token_count_needs_another_kernel():
    w = torch.empty(2048, 2048, dtype=torch.bfloat16, device=DEVICE, requires_grad=True)

    def variants(tokens):
        x = w.new_empty(tokens, 2048, requires_grad=True)
        with standing_in(DryDevice(targets.SM90)) as device:
            y = functions.mlp(x, [(w, None)] * 2, (w, None), "swiglu", False)
            torch.autograd.grad(y, (x, w), torch.empty_like(y))
        return {native.load().variant_key(launch) for launch in device.launches}

    assert variants(8192) == variants(8191) == variants(8065) != set()


def test_bad_arguments_are_named():
    x = randn(4, 8)
    with pytest.raises(ValueError, match="the same rows"):
        Quantize.call([x, x[1:]], LINES, "", False, FNUZ, None, 0)
    with pytest.raises(ValueError, match="one or both copies"):
        Quantize.call([x], "", "", False, FNUZ, None, 0)
    (y,) = functions.linears(x.requires_grad_(), [(x, None)], FNUZ)
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(y.sum(), x, create_graph=True)
