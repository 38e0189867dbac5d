"""Attention's Gluon kernel. Without a Hopper GPU it can only be planned and compiled."""

from dataclasses import replace
from functools import partial
from itertools import pairwise

import pytest
import torch
from support import DEVICE, DryDevice, current_device, ours, randn, standing_in, with_target
from support.attention import assert_as_exact, inputs, with_gradients
from support.compare import in_float64
from support.formulas import attention as formula

import tilewright as tw
from tilewright.targets import SM90, named

NAME = "tilewright_hopper_attention_forward"
on_hopper = pytest.mark.skipif(not current_device().target.has_warpgroups, reason="needs a Hopper GPU")


def empty(heads=32, length=4000, depth=128, dtype=torch.bfloat16, device="meta"):
    return torch.empty(1, heads, length, depth, dtype=dtype, device=device)


def launched(target, x, **options):
    with standing_in(DryDevice(target)) as device:
        tw.nn.attention(x, x, x, **options)
    return any(launch.kernel.is_gluon() for launch in device.launches)


@pytest.mark.quick
@pytest.mark.parametrize(("depth", "is_packed"), [(128, True), (256, False)])
def test_it_compiles(depth, is_packed, request):
    if depth == 256:
        request.getfixturevalue("slow")
    boundaries = torch.empty(5, dtype=torch.int32, device="meta") if is_packed else None
    call = partial(tw.nn.attention, causal=True, cu_seqlens_q=boundaries, sinks=torch.empty(32, device="meta"))
    x = empty(depth=depth).requires_grad_()
    (kernel,) = [k for k in tw.compile(torch.enable_grad()(call), x, x, x, target="sm90") if k.name == NAME]
    assert kernel.matrix_instruction.startswith("wgmma") and kernel.spills <= (depth == 256) * 16


def test_it_takes_only_large_plain_calls_on_hopper():
    new, small = partial(empty, heads=2, length=600, device=DEVICE), replace(SM90, cores=2)
    assert launched(small, new()) and launched(small, new(depth=96), window=50)
    assert not launched(SM90, new()) and not launched(replace(named("sm100"), cores=2), new())
    for x in (new(heads=8, length=300), new(depth=64), new(dtype=torch.float32), new(depth=256)[..., ::2]):
        assert not launched(small, x)
    assert not launched(small, new(), softcap=30.0) and not launched(small, new(), dropout_p=0.1)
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


def on_gluon(function, *args, **options):
    """With few SMs, each program takes many tiles."""
    with with_target(replace(current_device().target, cores=3)) as device:
        result = function(*args, **options)
    assert any(x.kernel.is_gluon() for x, _ in device._variants.values())
    return result


def assert_right(tensors, reference=formula, **options):
    result = on_gluon(with_gradients, tw.nn.attention, *tensors, **options)
    exact = with_gradients(reference, *in_float64(tensors), **in_float64(options))
    assert_as_exact(result, with_gradients(reference, *tensors, **options), exact)


@on_hopper
@pytest.mark.parametrize(("depth", "dtype"), [(128, torch.bfloat16), (96, torch.float16), (256, torch.bfloat16)])
def test_bands(depth, dtype):
    bands = [{}, {"causal": True}, {"window": 1}, {"window": 200}, {"causal": True, "window": 129}]
    for queries, keys in [(512, 512), (643, 643), (515, 901), (901, 515)]:
        for options in bands:
            assert_right(inputs(queries, keys, depth, count=4, key_heads=2, batch=2, dtype=dtype), **options)


@on_hopper
def test_sinks_and_huge_scores():
    q, k, v = inputs(600, 600, 128, count=4, dtype=torch.bfloat16)
    assert_right([q, k, v], causal=True, sinks=3 * randn(4))
    assert_right([q * 300, k * 300, v], causal=True)


@on_hopper
@pytest.mark.parametrize("depth", [128, 256])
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
    clean = on_gluon(tw.nn.attention, *tensors, cu_seqlens_q=boundaries)
    for x in tensors:
        x[:, :, :3] = x[:, :, 131] = x[:, :, 1190:] = clean[:, :, 131] = torch.nan
    found = on_gluon(tw.nn.attention, *tensors, cu_seqlens_q=boundaries)
    torch.testing.assert_close(found, clean, rtol=0, atol=0, equal_nan=True)


@on_hopper
def test_it_repeats_bit_for_bit_under_load_and_in_a_graph():
    tensors, load = inputs(1100, 1100, 128, count=32, key_heads=8, dtype=torch.bfloat16), randn(2048, 2048).bfloat16()
    first, differences, beside = tw.nn.attention(*tensors, causal=True), 0, torch.cuda.Stream()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        replayed = tw.nn.attention(*tensors, causal=True)
    for _ in range(5000):
        with torch.cuda.stream(beside):
            load @ load
        graph.replay()
        differences += (tw.nn.attention(*tensors, causal=True) != first).any() | (replayed != first).any()
    assert not differences and any(x.kernel.is_gluon() for x, _ in current_device()._variants.values())
