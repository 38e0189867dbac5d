"""Plain twins of the grouped product and of the experts layer, and their comparison with ours."""

import pytest
import torch
import torch.nn.functional as F

import tilewright as tw
from support import DEVICE, current_device, randn
from support.compare import in_float64
from support.products import assert_product
from tilewright.core.tolerance import is_float
from tilewright.operators import activations

PATHS = {
    "pointer": {"is_persistent": False, "split_k": 1, "fused_scatter": False},
    "persistent": {"is_persistent": True, "split_k": 1},
    "realigned": {"realign": True},
    "split": {"split_k": 2, "block_k": 32},
    "fused scatter": {"fused_scatter": True},
}


def on_path(name):
    if name in ("persistent", "realigned") and not current_device().target.has_tma:
        pytest.skip("needs TMA")
    return tw.gemm.constraints(**PATHS[name])


def random_ids(tokens, per_token, experts):
    return torch.rand(tokens, experts, device=DEVICE).topk(per_token).indices


def matrices(experts, rows, columns, dtype):
    return (randn(experts, rows, columns) / max(columns, 1) ** 0.5).to(dtype)


def activate(x, activation, interleaved):
    return activation(x) if callable(activation) else activations.plain_activation(x, activation, interleaved)


def plain_grouped(
    x,
    w,
    ids=None,
    ends=None,
    bias=None,
    row_scale=None,
    gather=False,
    scatter=False,
    activation=None,
    interleaved=False,
):
    slots = tokens = torch.arange(len(x), device=x.device)
    if ids is not None:
        members = [(ids.flatten() == group).nonzero()[:, 0] for group in range(len(w))]
        slots, ends = torch.cat(members), torch.tensor(list(map(len, members))).cumsum(0)
        tokens = slots // max(ids.shape[1], 1)
    stops = ends.clamp(0, len(w) if w.ndim == 2 else len(slots)).cummax(0).values.tolist()
    spans = list(map(slice, [0, *stops], stops))
    if w.ndim == 2:
        return torch.stack([x[:, span] @ w[span] for span in spans])
    inputs, biases = x[tokens] if gather else x, [0] * len(w) if bias is None else bias
    rows = torch.cat([inputs[span] @ matrix + addend for span, matrix, addend in zip(spans, w, biases)])
    rows = activate(rows, activation, interleaved)
    if row_scale is not None:
        rows = (rows * row_scale.flatten()[slots][: len(rows), None]).to(rows.dtype)
    if scatter:
        return rows.new_zeros(len(ids), rows.shape[1]).index_add(0, tokens, rows)
    return F.pad(rows, (0, 0, 0, (len(x) if ids is None else ids.numel()) - len(rows)))


def plain_experts(
    x,
    gate_up,
    down,
    ids,
    weights,
    gate_up_bias=None,
    down_bias=None,
    activation="swiglu",
    interleaved=False,
    transposed=False,
):
    total = torch.zeros_like(x)
    for expert, (first, second) in enumerate(zip(*[w.mT if transposed else w for w in (gate_up, down)])):
        tokens, choices = torch.where(ids == expert)
        before = F.linear(x[tokens], first, None if gate_up_bias is None else gate_up_bias[expert])
        rows = F.linear(
            activate(before, activation, interleaved), second, None if down_bias is None else down_bias[expert]
        )
        total = total.index_add(0, tokens, (rows * weights[tokens, choices, None]).to(x.dtype))
    return total


def both_ways(function, arguments, grad, frozen=()):
    """The result, and the gradient of each float tensor that is not frozen."""
    leaves = {name: x.detach().requires_grad_() for name, x in arguments.items() if is_float(x) and name not in frozen}
    result = function(**arguments | leaves)
    return [result.detach(), *torch.autograd.grad(result, list(leaves.values()), grad.to(result.dtype))]


def assert_matches(ours, plain, arguments, grad=None, frozen=(), operator="experts"):
    """With at most twice the twin's error against float64, with autograd and without."""
    tw.report(reset=True)
    with torch.no_grad():
        alone = ours(**arguments)
    grad = randn(*alone.shape, dtype=alone.dtype) if grad is None else grad
    found = both_ways(ours, arguments, grad, frozen)
    report = tw.report()
    assert {f"tilewright::{operator}", f"tilewright::{operator}_backward"} & set(report.ran) and not report.declined
    stock, exact = (both_ways(plain, given, grad, frozen) for given in (arguments, in_float64(arguments)))
    assert_product(*[[x.contiguous() for x in xs] for xs in ([alone, *found], [stock[0], *stock], [exact[0], *exact])])
    return found
