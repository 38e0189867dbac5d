"""The fused layers compile for each target, without spills, and with 64-bit offsets where they need them."""

from functools import partial

import pytest
import torch
from torch.utils._pytree import tree_leaves

import tilewright as tw
from tilewright.aot import dry_run
from tilewright.aot.build import build_kernels
from tilewright.aot.crosscompile import trace
from tilewright.operators.glu import glu_linear
from tilewright.targets import GFX942, SM90


def step(tokens):
    def new(*shape):
        return torch.empty(shape, dtype=torch.bfloat16, requires_grad=True)

    x, angles = new(tokens, 2048), new(1, tokens, 64).detach()
    q, k = (new(1, tokens, heads, 64).transpose(1, 2) for heads in (32, 8))
    loss = tw.nn.linear_cross_entropy(x, new(128256, 2048), torch.empty(tokens, dtype=torch.int64))
    results = [tw.nn.rms_norm(x, new(2048), residual=x), tw.nn.rope(q, k, angles, angles), loss]
    results = tree_leaves([*results, glu_linear(x, x, new(8, 2048), None, "swiglu")])
    torch.autograd.backward(results, [torch.empty_like(result) for result in results])


def own_calls(tokens, target):
    return [call for call in trace(step, (tokens,), target, "fast") if call.op.startswith("tilewright::")]


@pytest.mark.parametrize("target", [SM90, GFX942], ids=lambda target: target.name)
def test_a_training_step_cross_compiles(target):
    build = build_kernels(own_calls(8192, target), target, None, {})
    assert not build.failures and len(build.kernels) >= 9
    assert not any(kernel.spills for kernel in build.kernels.values())


def test_label_smoothing_adds_little_code_to_a_streamed_row():
    """A sum that is not spread over the threads unrolls into megabytes, and takes minutes to compile."""

    def code_size(smoothing):
        x, weight, target = torch.empty(512, 64), torch.empty(128256, 64), torch.empty(512, dtype=torch.int64)
        loss = partial(tw.nn.linear_cross_entropy, label_smoothing=smoothing)
        kernels = tw.compile(loss, x.requires_grad_(), weight, target, target="sm90")
        return sum(len(kernel.stages["ptx"]) for kernel in kernels if kernel.name == "tilewright_cross_entropy")

    assert 0 < code_size(0.1) < 2 * code_size(0.0)


def test_float32_adapters_of_a_high_rank_do_not_spill():
    def train(x, weight, a, b):
        return torch.autograd.grad(tw.nn.lora_linear(x, weight, a, b), [x, a, b], weight)

    x, a, b = [torch.empty(shape, requires_grad=True) for shape in ((4096, 4096), (64, 4096), (4096, 64))]
    kernels = [k for k in tw.compile(train, x, x.detach(), a, b, target="sm90") if k.name == "tilewright_lora_expand"]
    assert kernels and not any(kernel.spills for kernel in kernels)


def test_offsets_past_32_bits_are_wide():
    calls = [
        call for call in own_calls(2**20 + 8, SM90) if call.op.startswith(("rms", "rope", "glu"), len("tilewright::"))
    ]
    assert [dry_run.plan(call, SM90).plan.launches[0].constants["INDEX"] for call in calls] == [torch.int64] * 6
