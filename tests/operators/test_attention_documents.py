"""`tw.nn.attention` over packed documents, against the formula on each document alone."""

from dataclasses import replace
from itertools import accumulate, pairwise

import pytest
import torch
from support import DEVICE, ON_GPU, DryDevice, current_device, ours, randn, standing_in, with_target
from support.attention import assert_as_exact, inputs, with_gradients
from support.bounds import bounds_checked
from support.compare import in_float64
from support.formulas import attention as formula
from triton.language.semantic import TritonSemantic

import tilewright as tw
from tilewright.targets import SM90, interpreting


def boundaries(*lengths, dtype=torch.int32):
    return torch.tensor([0, *accumulate(lengths)], dtype=dtype, device=DEVICE)


def one_by_one(q, k, v, mask=None, *, cu_seqlens_q, cu_seqlens_k=None, **options):
    out = q.new_zeros(*q.shape[:3], v.shape[3])
    for_k = cu_seqlens_q if cu_seqlens_k is None else cu_seqlens_k
    for queries, keys in zip(*(pairwise(x.tolist()) for x in (cu_seqlens_q, for_k))):
        rows, columns = slice(*queries), slice(*keys)
        part = None if mask is None else mask[..., rows, columns]
        out[:, :, rows] = formula(q[:, :, rows], k[:, :, columns], v[:, :, columns], part, **options)
    return out


def check(*tensors, **options):
    result = with_gradients(tw.nn.attention, *tensors, **options)
    assert {"tilewright::attention", "tilewright::attention_backward"} <= set(tw.report(reset=True).ran)
    exact = with_gradients(one_by_one, *in_float64(tensors), **in_float64(options))
    assert_as_exact(result, with_gradients(one_by_one, *tensors, **options), exact)
    return result


@pytest.mark.quick
@pytest.mark.parametrize("options", [{}, {"causal": True, "softcap": 3.0}, {"window": 9}])
def test_each_document_sees_only_itself(options):
    check(*inputs(150, 150), cu_seqlens_q=boundaries(0, 75, 1, 0, 64, 10, dtype=torch.int64), **options)


@pytest.mark.parametrize("options", [{}, {"causal": True, "window": 30}])
def test_queries_and_keys_of_other_lengths(options):
    for_q, for_k = boundaries(1, 20, 0, 9, 3), boundaries(100, 4, 7, 0, 30)
    check(*inputs(33, 141), cu_seqlens_q=for_q, cu_seqlens_k=for_k.long(), sinks=randn(2), **options)


def test_a_mask_applies_too():
    mask = torch.rand(80, 80, device=DEVICE) < 0.7
    mask[:50] = torch.arange(80, device=DEVICE) < 30
    check(*inputs(80, 80), mask, cu_seqlens_q=boundaries(10, 40, 30), causal=True)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_tokens_outside_a_document_never_reach_it(dtype):
    """The first and last tokens are in no document."""
    tensors, options = inputs(60, 60, dtype=dtype), {"cu_seqlens_q": boundaries(20, 5, 25) + 3, "softcap": 9.0}
    clean = check(*tensors, **options)
    assert not any(x[:, :, :3].any() or x[:, :, 53:].any() for x in clean)
    for x, expected in zip(tensors, clean[1:]):
        x[:, :, :3] = x[:, :, 23:28] = x[:, :, 53:] = expected[:, :, 23:28] = clean[0][:, :, 23:28] = torch.nan
    torch.testing.assert_close(
        with_gradients(tw.nn.attention, *tensors, **options), clean, rtol=0, atol=0, equal_nan=True
    )


@pytest.mark.parametrize(
    ("given", "meant"),
    [([-5, 12, 7, 2**40, 3], [0, 12, 12, 30, 30]), ([-(2**40), -1], [0, 0]), ([9], [9]), ([2**32 + 4, 20], [30, 30])],
)
def test_bad_boundaries_are_clamped_and_put_in_order(given, meant):
    tensors = inputs(30, 30)
    first, second = (
        with_gradients(tw.nn.attention, *tensors, cu_seqlens_q=torch.tensor(x, device=DEVICE)) for x in (given, meant)
    )
    assert all(map(torch.equal, first, second)) and first[0].any() == (meant[0] < meant[-1])


@pytest.mark.parametrize("depth", [64, 256])
@pytest.mark.parametrize("lengths", [(70, 5), (75,), (75, 0), None])
@pytest.mark.parametrize("batch_invariant", [False, True])
def test_no_tile_reads_past_the_last_token(depth, lengths, batch_invariant, request):
    """A descriptor of packed documents does not end where its tensor does, and a GPU faults only now and then."""
    if (depth, lengths, batch_invariant) != (64, (70, 5), False):
        request.getfixturevalue("slow")
    tensors = [x.cpu().bfloat16() for x in inputs(75, 75, depth, count=4)]
    with bounds_checked(SM90), tw.enabled(device="cpu", batch_invariant=batch_invariant, include=[]):
        with_gradients(tw.nn.attention, *tensors, causal=True, cu_seqlens_q=lengths and boundaries(*lengths).cpu())
    assert "tilewright::attention_backward" in tw.report().ran


def test_many_strided_boundaries_on_a_small_grid():
    given = boundaries(3, *[0] * 140, 6, 5).repeat_interleave(2)[::2]
    tensors = inputs(14, 14)
    with with_target(replace(current_device().target, max_grid=(1, 1, 1))):
        out = tw.nn.attention(*tensors, cu_seqlens_q=given)
    assert torch.equal(out, tw.nn.attention(*tensors, cu_seqlens_q=boundaries(3, 6, 5)))


def test_wide_heads_whose_key_gradients_are_split():
    with with_target(replace(current_device().target, cores=16)):
        check(*inputs(12, 12, 256, count=5), cu_seqlens_q=boundaries(7, 4), causal=True)


def test_a_document_has_the_same_bits_alone_and_packed():
    tensors = inputs(130, 130, 64)
    with ours(batch_invariant=True):
        packed = tw.nn.attention(*tensors, causal=True, cu_seqlens_q=boundaries(21, 100, 9))
        alone = tw.nn.attention(*(x[:, :, 21:121] for x in tensors), causal=True)
    assert torch.equal(packed[:, :, 21:121], alone)


@pytest.mark.skipif(ON_GPU, reason="it counts the interpreter's products")
def test_the_work_follows_the_documents(monkeypatch):
    products, dot = [], TritonSemantic.dot
    monkeypatch.setattr(TritonSemantic, "dot", lambda *args, **kwargs: products.append(1) or dot(*args, **kwargs))
    with_gradients(tw.nn.attention, *inputs(256, 256, count=1), cu_seqlens_q=boundaries(64, 64, 64, 64))
    assert len(products) == 4 * (2 + 3 + 4)


def test_new_documents_compile_nothing():
    def call(*lengths):
        with_gradients(tw.nn.attention, *inputs(sum(lengths), sum(lengths)), cu_seqlens_q=boundaries(*lengths))

    with standing_in(DryDevice(SM90 if ON_GPU else interpreting(SM90))) as device:
        call(100, 30)
        warm = device.compiles
        call(1), call(16), call(*[7] * 15), call(*[1] * 1000), call(4000, 96)
        assert device.compiles == warm > 0


def test_one_graph_serves_any_number_of_documents():
    torch.compiler.reset()
    compiled = torch.compile(tw.nn.attention, fullgraph=True, dynamic=True, backend="aot_eager")
    for lengths, stance in (((5, 4), "default"), ((3, 6, 2, 2), "fail_on_recompile")):
        tensors, options = inputs(sum(lengths), sum(lengths)), {"cu_seqlens_q": boundaries(*lengths), "softcap": 2.0}
        with torch.compiler.set_stance(stance):
            torch.testing.assert_close(*(with_gradients(f, *tensors, **options) for f in (compiled, tw.nn.attention)))


@pytest.mark.parametrize(
    ("batch", "options", "message"),
    [
        (2, lambda x: {"cu_seqlens_q": x}, "batch of one"),
        (1, lambda x: {"cu_seqlens_k": x}, "needs cu_seqlens_q"),
        (1, lambda x: {"cu_seqlens_q": x.float()}, "cu_seqlens_q must be int32 or int64"),
        (1, lambda x: {"cu_seqlens_q": x, "cu_seqlens_k": x[None]}, "cu_seqlens_k must be int32 or int64"),
        (1, lambda x: {"cu_seqlens_q": x[:0]}, r"documents \+ 1"),
        (1, lambda x: {"cu_seqlens_q": x, "cu_seqlens_k": x[1:]}, "they hold 2 and 1"),
        (1, lambda x: {"cu_seqlens_q": x.tolist()}, "cu_seqlens_q must be a tensor"),
    ],
)
def test_bad_input(batch, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        tw.nn.attention(*inputs(5, 5, batch=batch), **options(boundaries(2, 3)))


@pytest.mark.gpu
@pytest.mark.parametrize(("depth", "value_depth"), [(128, 128), (192, 128), (256, 256)])
def test_long_documents_repeat_bit_for_bit(depth, value_depth):
    tensors = inputs(3000, 3000, depth, count=8, key_heads=2, value_depth=value_depth)
    options = {"cu_seqlens_q": boundaries(1301, 0, 17, 1024, 600), "causal": True}
    first = check(*tensors, **options)
    for _ in range(20):
        assert all(map(torch.equal, first, with_gradients(tw.nn.attention, *tensors, **options)))
