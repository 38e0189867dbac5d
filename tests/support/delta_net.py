"""The parts of a gated delta net in plain PyTorch, and a comparison with them, forward and backward."""

from itertools import pairwise

import torch
import torch.nn.functional as F

from support.compare import in_float64
from support.layers import both_ways, own_calls

# The worst error, as a share of the largest value.
TOLERANCES = {torch.bfloat16: 2**-6, torch.float16: 2**-10, torch.float32: 2**-18, torch.float64: 2**-45}


def assert_near_exact(ours, plain, given, dtype, frozen=(), slack=1):
    """Returns our results and gradients."""
    calls = own_calls()
    found = both_ways(ours, given, frozen)
    assert own_calls() >= calls + 2
    for place, (actual, exact) in enumerate(zip(found, both_ways(plain, in_float64(given), frozen), strict=True)):
        assert_near(actual, exact, dtype, slack, f"result or gradient {place}")
    return found


def assert_near(actual, exact, dtype, slack=1, name="the result"):
    assert actual.shape == exact.shape
    if exact.numel():
        error, largest = (actual - exact).abs().max().item(), exact.abs().max().item()
        allowed = slack * TOLERANCES[dtype] * largest + torch.finfo(actual.dtype).tiny
        assert error <= allowed, f"{name} is off by {error:.3g}, in values up to {largest:.3g}"


def delta_rule(q, k, v, g, beta, initial_state=None, cu_seqlens=None, scale=None, normalize_qk=False):
    """The result and the final state."""
    if normalize_qk:
        q, k = [x / (x.square().sum(-1, keepdim=True) + 1e-6).sqrt() for x in (q, k)]
    q, k = [x.repeat_interleave(v.shape[2] // x.shape[2], 2) for x in (q, k)]
    results, finals = [v[:, :0]], []
    for number, span in enumerate(pairwise([0, v.shape[1]] if cu_seqlens is None else cu_seqlens.tolist())):
        state = v.new_zeros(len(v), *k.shape[2:], v.shape[3])
        if initial_state is not None:
            state = initial_state if cu_seqlens is None else initial_state[number : number + 1]
        for t in range(*span):
            state = state * g[:, t, :, None, None].exp()
            error = v[:, t, :, None] - k[:, t, :, None] @ state
            state = state + beta[:, t, :, None, None] * k[:, t, :, :, None] * error
            results.append((q[:, t, :, None] @ state).transpose(1, 2))
        finals.append(state)
    return torch.cat(results, 1) * (scale or q.shape[3] ** -0.5), torch.cat(finals)


def convolution(x, weight, bias=None, activation=None, initial_state=None, cu_seqlens=None):
    lag, pieces = weight.shape[1] - 1, []
    for first, end in pairwise([0, x.shape[2]] if cu_seqlens is None else cu_seqlens.unique().tolist()):
        piece = F.pad(x[:, :, first:end], (lag, 0))
        if first == 0 and initial_state is not None:
            piece = torch.cat([initial_state, x[:, :, :end]], 2)[:, :, -end - lag :]
        pieces.append(F.conv1d(piece, weight[:, None], bias, groups=len(weight)))
    return F.silu(torch.cat(pieces, 2)) if activation else torch.cat(pieces, 2)
