"""route with a selection bias, groups and a scale, against transformers' routers and the plain formula."""

from importlib import import_module
from types import SimpleNamespace

import pytest
import torch
from support import DEVICE, randn, tensor
from support.compare import assert_agrees

import tilewright as tw
from tilewright.operators.moe.route import Route

INF, NAN = float("inf"), float("nan")


def by_expert(route, logits, grad):
    """The weights as [tokens, experts], which hides the order of the ids, and the logits' gradient."""
    logits = logits.detach().requires_grad_()
    weights, ids = route(logits)
    dense = weights.new_zeros(logits.shape).scatter(1, ids, weights)
    return dense, ids.sort()[0], torch.autograd.grad(dense, logits, grad.to(dense.dtype))[0]


@pytest.mark.parametrize(
    ("family", "name", "experts", "groups", "kept", "renormalize"),
    [
        ("deepseek_v3", "DeepseekV3", 256, 8, 4, True),
        ("deepseek_v3", "DeepseekV3", 15, 3, 2, False),
        ("glm4_moe", "Glm4Moe", 160, 1, 1, True),
        ("deepseek_v2", "DeepseekV2", 160, 8, 3, False),
    ],
)
def test_as_transformers(family, name, experts, groups, kept, renormalize):
    router = getattr(import_module(f"transformers.models.{family}.modeling_{family}"), f"{name}TopkRouter")
    bias, logits, grad = randn(experts) / 2 - 1, randn(5, experts) * 2, randn(5, experts)
    logits[0] -= 50  # the sigmoids' sum is near 1e-20
    logits[1] -= 200  # they all underflow
    state = {"num_experts": experts, "hidden_dim": experts, "top_k": 6, "num_group": groups, "topk_group": kept}
    state |= {"weight": torch.eye(experts, device=DEVICE), "e_score_correction_bias": bias}
    state |= {"norm_topk_prob": renormalize, "routed_scaling_factor": 2.5, "topk_method": "group_limited_greedy"}
    options = {"group_score": "max"} if family == "deepseek_v2" else {"scores": "sigmoid", "selection_bias": bias}
    options |= {"groups": groups, "top_groups": kept, "renormalize": renormalize, "scale": 2.5}
    ours = by_expert(lambda x: tw.moe.route(x, 6, **options), logits, grad)
    assert tw.report().ran == {"tilewright::route": 1, "tilewright::route_backward": 1}
    stock = by_expert(lambda x: router.forward(SimpleNamespace(**state), x)[1:], logits, grad)
    assert ours[2].isfinite().all()
    torch.testing.assert_close(ours, stock)


@pytest.mark.parametrize("scores", ["softmax", "sigmoid"])
@pytest.mark.parametrize("renormalize", [False, True])
@pytest.mark.parametrize(
    ("dtype", "has_bias", "groups", "by_max"),
    [
        (torch.bfloat16, True, 4, False),
        (torch.float64, False, 3, True),
        (torch.float32, True, 1, False),
        (torch.float32, False, 1, False),
    ],
)
def test_every_form(dtype, has_bias, groups, by_max, renormalize, scores):
    logits, grad, bias = randn(12, 11, dtype=dtype).T * 3, randn(11, 12), randn(24)[::2] if has_bias else None
    logits[0, 0], logits[1, 5] = 70, -INF  # under a softmax, the bias may choose only scores near 1e-30
    options = 3, scores, renormalize, None, bias, groups, min(groups, 2), by_max, 1.5
    ours = by_expert(lambda x: Route.call(x, *options), logits, grad)
    plain, exact = (by_expert(lambda x: Route(x, *options).reference(), x, grad) for x in (logits, logits.double()))
    assert_agrees(*[[x.contiguous() for x in each] for each in (ours, plain, exact)], scale=4.0, overall=True)


def test_ties_go_to_the_lower_group_and_id_and_a_best_score_may_count_twice():
    logits = tensor([[0.0] * 9, [-9, -9, 9, 2, 2, -9, 0, 0, 0], [-INF] * 8 + [0]])
    _, ids = tw.moe.route(logits, 2, scores="sigmoid", groups=3, top_groups=1)
    assert ids.tolist() == [[0, 1], [3, 4], [8, 6]]


@pytest.mark.parametrize("scores", ["softmax", "sigmoid"])
def test_a_nan_row_gets_distinct_ids_and_harms_no_other(scores):
    logits, grad, bias = randn(4, 9), randn(4, 9), randn(9)

    def route(x):
        return tw.moe.route(x, 4, scores=scores, selection_bias=bias, groups=3, top_groups=2)

    clean = by_expert(route, logits, grad)
    logits[1], logits[2, 7] = NAN, NAN
    weights, ids, _ = spoilt = by_expert(route, logits, grad)
    assert all(len(set(row) & set(range(9))) == 4 for row in ids.tolist()) and weights[1:3].isnan().any(1).all()
    assert all(torch.equal(a[::3], b[::3]) for a, b in zip(spoilt, clean))


@pytest.mark.parametrize(("tokens", "k"), [(0, 2), (3, 0)])
def test_empty_results(tokens, k):
    logits, bias = randn(tokens, 8), randn(8)
    assert not by_expert(lambda x: tw.moe.route(x, k, selection_bias=bias), logits, logits)[2].any()


def test_the_bias_gets_no_gradient_and_may_change_before_the_backward():
    logits, bias = randn(2, 3, 8).requires_grad_(), torch.nn.Parameter(randn(8))
    weights, ids = tw.moe.route(logits, 2, scores="sigmoid", renormalize=False, selection_bias=bias)
    with torch.no_grad():
        bias.neg_()
    weights.sum().backward()
    assert bias.grad is None
    torch.testing.assert_close(logits.grad, torch.autograd.grad(logits.sigmoid().gather(-1, ids).sum(), logits)[0])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"groups": 3, "top_groups": 1}, "groups must divide the number of experts, 8"),
        ({"groups": 0}, "groups must divide"),
        ({"groups": 2}, "top_groups must be from 1 to the number of groups, 2, not None"),
        ({"top_groups": 2}, "number of groups, 1, not 2"),
        ({"groups": 4, "top_groups": 1}, "k is 3, but the best 1 of 4 groups hold only 2"),
        ({"groups": 8, "top_groups": 4}, "at least two experts in a group"),
        ({"group_score": "mean"}, "not 'mean'"),
        ({"selection_bias": torch.zeros(1, 8, device=DEVICE)}, r"must be \[8\], not \[1, 8\]"),
        ({"selection_bias": torch.arange(8, device=DEVICE)}, "selection_bias must be a float"),
        ({"scale": torch.ones((), requires_grad=True)}, "scale gets no gradient"),
    ],
)
def test_bad_input_is_named(options, message):
    with pytest.raises((TypeError, ValueError, RuntimeError), match=message):
        tw.moe.route(randn(2, 8), 3, **options)
