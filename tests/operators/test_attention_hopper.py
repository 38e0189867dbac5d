"""Attention's Gluon kernels. Without a Hopper GPU they can only be planned and compiled."""

from dataclasses import replace
from functools import partial
from itertools import pairwise
from unittest import mock

import pytest
import torch
import triton
from support import DEVICE, DryDevice, current_device, ours, randn, standing_in, with_target
from support.attention import assert_as_exact, inputs, with_gradients
from support.compare import in_float64
from support.formulas import attention as formula

import tilewright as tw
from tilewright.kernels.attention.hopper import planning
from tilewright.targets import SM90, named

on_hopper = pytest.mark.skipif(not current_device().target.has_warpgroups, reason="needs a Hopper GPU")


def empty(heads=32, length=4000, depth=128, dtype=torch.bfloat16, device="meta"):
    return torch.empty(1, heads, length, depth, dtype=dtype, device=device)


def launched(target, x, **options):
    """The names of the Gluon kernels of both directions."""
    with standing_in(DryDevice(target)) as device:
        with_gradients(tw.nn.attention, x, x, x, **options)
    return [launch.kernel.__name__ for launch in device.launches if launch.kernel.is_gluon()]


@pytest.mark.parametrize(
    ("depth", "is_packed"), [pytest.param(128, True, marks=pytest.mark.quick), (64, False), (256, False)]
)
@pytest.mark.share(1)
def test_they_compile(depth, is_packed):
    boundaries = torch.empty(5, dtype=torch.int32, device="meta") if is_packed else None
    call = partial(tw.nn.attention, causal=True, cu_seqlens_q=boundaries, sinks=torch.empty(32, device="meta"))
    x = empty(depth=depth, length=5000).requires_grad_()

    @torch.enable_grad()
    def train():
        torch.autograd.grad(call(x, x, x), x, x)

    kernels = [k for k in tw.compile(train, target="sm90") if "hopper" in k.name and k.matrix_instruction]
    most = 16 if depth > 64 or triton.__version__.startswith("3.6.") else 72  # a later ptxas loads the statistics early
    assert len(kernels) == 2 and all(k.matrix_instruction.startswith("wgmma") and k.spills <= most for k in kernels)


def test_they_take_only_large_plain_calls_on_hopper():
    new, small = partial(empty, heads=2, length=600, device=DEVICE), replace(SM90, cores=2)
    assert launched(small, new()) == launched(small, new(depth=96), window=400) == ["forward", "backward"]
    assert launched(small, new(depth=256)) == ["forward", "backward_dkdv"]
    assert launched(small, new(depth=64), causal=True) == ["backward"]
    assert not launched(SM90, new()) and not launched(replace(named("sm100"), cores=2), new())
    for x in (new(heads=8, length=300), new(depth=32), new(dtype=torch.float32), new(depth=256)[..., ::2]):
        assert not launched(small, x)
    for options in ({"softcap": 30.0}, {"dropout_p": 0.1}, {"window": 50}):
        assert not launched(small, new(), **options)
    assert not launched(small, new(), cu_seqlens_q=torch.zeros(9, dtype=torch.int32, device=DEVICE))
    with ours(batch_invariant=True):
        assert not launched(small, new())


def test_where_it_cannot_compile_the_portable_kernel_runs():
    class Failing(DryDevice):
        def _load(self, variant):
            if variant.kernel.is_gluon():
                raise RuntimeError("a later Gluon lacks a name")
            return super()._load(variant)

    x = empty(heads=2, length=600, device=DEVICE)
    with standing_in(Failing(replace(SM90, cores=2))) as device, pytest.warns(RuntimeWarning, match="lacks a name"):
        tw.nn.attention(x, x, x)
    assert not device.launches[-1].kernel.is_gluon() and tw.report().ran == {"tilewright::attention": 1}


def on_gluon(function, *args, cores=3, **options):
    """With few SMs, each program takes many tiles. With many, a tile's group of heads is split."""
    everything = dict.fromkeys(("_LEAST_SPAN", "_LEAST_NARROW_SPAN", "_LEAST_ROWS_PER_SM"), 0)
    with (
        with_target(replace(current_device().target, cores=cores)) as device,
        mock.patch.multiple(planning, **everything),
    ):
        result = function(*args, **options)
    assert sum(x.kernel.is_gluon() for x, _ in device._variants.values()) == 1 + (function is with_gradients)
    return result


def assert_right(tensors, reference=formula, cores=3, **options):
    result = on_gluon(with_gradients, tw.nn.attention, *tensors, cores=cores, **options)
    exact = with_gradients(reference, *in_float64(tensors), **in_float64(options))
    assert_as_exact(result, with_gradients(reference, *tensors, **options), exact)


@on_hopper
@pytest.mark.parametrize(
    ("depth", "dtype"), [(64, torch.bfloat16), (128, torch.bfloat16), (96, torch.float16), (256, torch.bfloat16)]
)
def test_bands(depth, dtype):
    bands = [{}, {"causal": True}, {"window": 1}, {"window": 200}, {"causal": True, "window": 129}]
    for queries, keys in [(512, 512), (643, 643), (515, 901), (901, 515)]:
        for options in bands:
            assert_right(inputs(queries, keys, depth, count=4, key_heads=2, batch=2, dtype=dtype), **options)


@on_hopper
@pytest.mark.parametrize("depth", [64, 128, 256])
def test_uneven_splits_of_a_group(depth):
    for cores in (14, 132):
        assert_right(inputs(700, 700, depth, count=7, dtype=torch.bfloat16), cores=cores, causal=True)


@on_hopper
@pytest.mark.parametrize("depth", [128, 256])
def test_sinks_and_huge_scores(depth):
    q, k, v = inputs(600, 600, depth, count=4, dtype=torch.bfloat16)
    assert_right([q, k, v], causal=True, sinks=3 * randn(4))
    assert_right([q * 300, k * 300, v], causal=True)


@on_hopper
@pytest.mark.parametrize("depth", [64, 128, 256])
def test_documents_see_nothing_outside_themselves(depth):
    def one_by_one(q, k, v, cu_seqlens_q, **options):
        out = torch.zeros_like(q)
        for rows in [slice(*pair) for pair in pairwise(cu_seqlens_q.tolist())]:
            out[:, :, rows] = formula(q[:, :, rows], k[:, :, rows], v[:, :, rows], **options)
        return out

    tensors = inputs(1200, 1200, depth, count=4, key_heads=2, dtype=torch.bfloat16)
    boundaries = torch.tensor([3, 131, 131, 132, 900, 1190], dtype=torch.int32, device=DEVICE)
    for options in ({}, {"causal": True}, {"causal": True, "window": 70}):
        assert_right(tensors, one_by_one, cu_seqlens_q=boundaries, **options)
    train = partial(on_gluon, with_gradients, tw.nn.attention, *tensors, cu_seqlens_q=boundaries)
    clean = train()
    for x in tensors:
        x[:, :, :3] = x[:, :, 131] = x[:, :, 1190:] = torch.nan
    for x in clean:
        x.detach()[:, :, 131] = torch.nan
    torch.testing.assert_close(train(), clean, rtol=0, atol=0, equal_nan=True)


@on_hopper
@pytest.mark.parametrize("depth", [64, 128, 256])
def test_they_repeat_bit_for_bit_under_load_and_in_a_graph(depth):
    leaves = [x.requires_grad_() for x in inputs(1100, 1100, depth, count=16, key_heads=8, dtype=torch.bfloat16)]
    load, beside, differences = randn(2048, 2048).bfloat16(), torch.cuda.Stream(), 0

    def train():
        out = tw.nn.attention(*leaves, causal=depth > 64)
        return torch.cat([out.detach(), *torch.autograd.grad(out, leaves, leaves[0].detach())], 1)

    with with_target(current_device().target) as device:
        first = train()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            replayed = train()
        for _ in range(5000):
            with torch.cuda.stream(beside):
                load @ load
            graph.replay()
            differences += (train() != first).any() | (replayed != first).any()
    assert not differences and sum(x.kernel.is_gluon() for x, _ in device._variants.values()) == 2
