from dataclasses import replace

import pytest
import torch
from support import DEVICE, DryDevice, current_device, randn, standing_in, tensor, with_target
from support.compare import assert_agrees

import tilewright as tw
from tilewright.compiler.build import compile_variant
from tilewright.compiler.variant import Variant
from tilewright.operators.moe.route import Route
from tilewright.targets import GFX942, SM90

INF, NAN = float("inf"), float("nan")
FORMS = [{"scores": scores, "renormalize": flag} for scores in ("softmax", "sigmoid") for flag in (True, False)]
forms = pytest.mark.parametrize("form", FORMS, ids=lambda form: f"{form['scores']}-{form['renormalize']}")


def plain_route(logits, k, scores="softmax", renormalize=True):
    return Route(logits, k, scores, renormalize, None).reference()


def both_ways(route, logits, k, grad, **form):
    logits = logits.detach().requires_grad_()
    weights, ids = route(logits, k, **form)
    return weights, ids, torch.autograd.grad(weights, logits, grad.to(weights.dtype))[0]


@forms
@pytest.mark.parametrize(
    ("tokens", "experts", "k", "dtype"),
    [
        (19, 8, 2, torch.float32),
        (3, 128, 8, torch.bfloat16),
        (3, 60, 7, torch.float16),
        (1, 1024, 3, torch.bfloat16),
        (2, 5, 5, torch.float64),
        (2, 1, 1, torch.float32),
    ],
)
def test_weights_ids_and_gradient(tokens, experts, k, dtype, form):
    logits, grad = randn(tokens, experts, dtype=dtype) * 2, randn(tokens, k, dtype=dtype)
    actual = both_ways(tw.moe.route, logits, k, grad, **form)
    assert tw.report().ran == {"tilewright::route": 1, "tilewright::route_backward": 1}
    exact = both_ways(plain_route, logits.double(), k, grad, **form)
    assert_agrees(actual, both_ways(plain_route, logits, k, grad, **form), exact, scale=1.0, overall=True)


def test_the_default_is_a_softmax_after_the_top_k():
    logits = randn(4, 32)
    best = logits.topk(4)
    torch.testing.assert_close(tw.moe.route(logits, 4), (best.values.softmax(-1), best.indices))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_ties_go_to_the_lower_id_and_masked_experts_come_last(dtype):
    logits = tensor([[1, 2, 2, 1, 2], [-0.0, 0, -0.0, 0, 0], [-INF, -INF, -INF, -3, -INF]], dtype)
    weights, ids = tw.moe.route(logits, 4)
    assert ids.tolist() == [[1, 2, 4, 0], [0, 1, 2, 3], [3, 0, 1, 2]]
    assert weights[1:].tolist() == [[0.25] * 4, [1, 0, 0, 0]]


@forms
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_nan_row_gets_distinct_ids_and_harms_no_other(dtype, form):
    logits, grad = randn(4, 6, dtype=dtype), randn(4, 3)
    clean = both_ways(tw.moe.route, logits, 3, grad, **form)
    logits[1], logits[2, 4] = NAN, NAN
    weights, ids, _ = spoilt = both_ways(tw.moe.route, logits, 3, grad, **form)
    assert all(len(set(row) & set(range(6))) == 3 for row in ids.tolist())
    assert weights[1:3, 0].isnan().all()
    assert all(torch.equal(a[::3], b[::3]) for a, b in zip(spoilt, clean))


def test_sigmoids_that_underflow_are_still_renormalised():
    logits = tensor([[-200.0, -201, -300]])
    torch.testing.assert_close(tw.moe.route(logits, 2, scores="sigmoid")[0], logits[:, :2].softmax(-1))


@pytest.mark.parametrize(("shape", "k"), [((0, 8), 2), ((2, 0, 8), 2), ((8,), 2), ((2, 3, 8), 2), ((3, 8), 0)])
def test_leading_dimensions_and_empty_results(shape, k):
    logits, grad = randn(*shape), randn(*shape[:-1], k)
    torch.testing.assert_close(both_ways(tw.moe.route, logits, k, grad), both_ways(plain_route, logits, k, grad))


def test_strided_logits_a_broadcast_gradient_and_wider_weights():
    logits = randn(12, 5, dtype=torch.bfloat16).t()[:, 1::2].requires_grad_()
    weights, ids = tw.moe.route(logits, 2, renormalize=False, out_dtype=torch.float32)
    expected = plain_route(logits.float(), 2, renormalize=False)
    torch.testing.assert_close((weights, ids), expected)
    torch.testing.assert_close(*(torch.autograd.grad(w.sum(), logits) for w in (weights, expected[0])))


def test_a_token_gets_the_same_bits_in_any_batch_and_grid_with_no_new_compile():
    logits, grad = randn(17, 24), randn(17, 3)
    whole = both_ways(tw.moe.route, logits, 3, grad, renormalize=False)
    tw.report(reset=True)
    for rows in (slice(5, 6), slice(1, 17)):
        part = both_ways(tw.moe.route, logits[rows], 3, grad[rows].clone(), renormalize=False)
        assert all(torch.equal(a, b[rows]) for a, b in zip(part, whole))
    assert tw.report().compiles == 0
    with with_target(replace(current_device().target, max_grid=(2, 1, 1))):
        assert all(map(torch.equal, both_ways(tw.moe.route, logits, 3, grad, renormalize=False), whole))


@pytest.mark.gpu
def test_a_cuda_graph_replays_it():
    logits, graph = randn(33, 128), torch.cuda.CUDAGraph()
    tw.moe.route(logits, 8)
    with torch.cuda.graph(graph):
        result = tw.moe.route(logits, 8)
    logits.normal_()
    graph.replay()
    torch.testing.assert_close(result, plain_route(logits, 8))


@pytest.mark.parametrize(
    ("shape", "dtype", "k", "options", "message"),
    [
        ((2, 8), torch.float32, 9, {}, "number of experts, 8, not 9"),
        ((2, 8), torch.float32, -1, {}, "not -1"),
        ((2, 1025), torch.float32, 2, {}, "up to 1024 experts"),
        ((), torch.float32, 1, {}, "0-d"),
        ((2, 8), torch.int64, 2, {}, "logits must be a float"),
        ((2, 8), torch.float32, 2, {"scores": "tanh"}, "not 'tanh'"),
        ((2, 8), torch.float32, 2, {"out_dtype": torch.int32}, "out_dtype must be a float"),
    ],
)
def test_bad_input_is_named(shape, dtype, k, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        tw.moe.route(torch.zeros(shape, dtype=dtype, device=DEVICE), k, **options)


def test_derivatives_that_it_lacks_are_refused():
    logits = randn(2, 4).requires_grad_()
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(tw.moe.route(logits, 2)[0].sum(), logits, create_graph=True)
    with torch.autograd.forward_ad.dual_level(), pytest.raises(RuntimeError, match="no forward-mode"):
        tw.moe.route(torch.autograd.forward_ad.make_dual(randn(2, 4), randn(2, 4)), 2)


@pytest.mark.parametrize("target", [SM90, GFX942], ids=lambda target: target.name)
def test_both_kernels_cross_compile(target):
    kinds = [(128, torch.bfloat16), (1, torch.float64), (8, torch.float32), (300, torch.float16)]
    with standing_in(DryDevice(target)) as device:
        for (experts, dtype), form in zip(kinds, FORMS):
            both_ways(tw.moe.route, randn(3, experts, dtype=dtype), 1, randn(3, 1), **form)
    assert len(device.launches) == 2 * len(kinds)
    for launch in device.launches:
        kernel = compile_variant(Variant(launch), target)
        assert kernel.asm["cubin" if target is SM90 else "hsaco"].startswith(b"\x7fELF")
