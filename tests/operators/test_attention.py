"""`tw.nn.attention` against its formula in float64."""

from dataclasses import replace

import pytest
import torch
from support import DEVICE, ON_GPU, DryDevice, current_device, ours, randn, standing_in, with_target
from support.attention import assert_as_exact, heads, inputs, left_padded, with_gradients
from support.compare import in_float64
from support.formulas import attention as reference
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

import tilewright as tw
from tilewright.aot import dry_run
from tilewright.aot.crosscompile import trace
from tilewright.targets import SM90, interpreting


def check(*tensors, **options):
    result = with_gradients(tw.nn.attention, *tensors, **options)
    assert {"tilewright::attention", "tilewright::attention_backward"} <= set(tw.report(reset=True).ran)
    exact = with_gradients(reference, *in_float64(tensors), **in_float64(options))
    assert_as_exact(result, with_gradients(reference, *tensors, **options), exact)
    return result


@pytest.mark.quick
@pytest.mark.parametrize(
    ("queries", "keys", "options"),
    [
        (70, 70, {}),
        (150, 150, {"causal": True}),
        (40, 200, {"causal": True, "window": 70}),
        (90, 20, {"causal": True}),  # the first queries see nothing
        (1, 300, {"scale": 0.3}),
        (3, 300, {"causal": True, "window": 200}),
        (40, 9, {"scale": -0.2}),
        (150, 150, {"window": 20}),
        (90, 20, {"window": 3}),
        (3, 300, {"window": 70}),
        (40, 9, {"window": 2**62}),
    ],
)
def test_bands(queries, keys, options):
    check(*inputs(queries, keys), **options)


@pytest.mark.parametrize(
    ("depth", "value_depth", "dtype"),
    [(64, 64, torch.float16), (80, 48, torch.bfloat16), (256, 256, torch.bfloat16), (5, 5, torch.float32)],
)
@pytest.mark.parametrize("queries", [2, 23])
def test_head_sizes_and_groups(depth, value_depth, dtype, queries):
    check(*inputs(queries, 37, depth, count=6, key_heads=2, dtype=dtype, value_depth=value_depth), causal=True)


@pytest.mark.parametrize(
    ("queries", "depth", "value_depth", "dtype"),
    [
        (20, 192, 128, torch.bfloat16),
        (20, 136, 300, torch.float16),
        (20, 512, 512, torch.bfloat16),
        (9, 330, 512, torch.float32),
        (1, 576, 512, torch.bfloat16),
    ],
)
def test_wide_and_unequal_heads(queries, depth, value_depth, dtype):
    check(*inputs(queries, 21, depth, count=4, dtype=dtype, value_depth=value_depth), causal=True)


@pytest.mark.parametrize("cores", [1, 100])
def test_the_key_gradients_of_few_wide_heads_are_split_and_added_up(cores):
    with with_target(replace(current_device().target, cores=cores)):
        check(*inputs(20, 70, 256, batch=2, count=4), left_padded([70, 3], 20, 70))


def _band(queries, keys, window):
    distance = torch.arange(keys - queries, keys, device=DEVICE)[:, None] - torch.arange(keys, device=DEVICE)
    return distance.abs() < window


def _additive(mask, low):
    return torch.zeros(mask.shape, device=DEVICE, dtype=torch.bfloat16).masked_fill(~mask, low)


MASKS = {
    "left padding": lambda m, n: left_padded([n, 7], m, n),
    "padding of keys": lambda m, n: left_padded([n - 70, 0], 1, n),
    "padded window": lambda m, n: _band(m, n, 65) & left_padded([n, 90], 1, n).flip(-1).expand(2, 1, m, n),
    "holes": lambda m, n: torch.rand(m, n, device=DEVICE) < 0.3,
    "transposed, for each head": lambda m, n: (torch.rand(2, n, m, device=DEVICE) < 0.05).mT,
    "holes in some rows": lambda m, n: _band(m, n, 100) & (torch.arange(m * n, device=DEVICE).view(m, n) % 701 != 99),
    "whole rows": lambda m, n: torch.tensor([True, False], device=DEVICE)[:, None, None],
    "minus infinity": lambda m, n: _additive(left_padded([n - 3, 7], m, n), -torch.inf),
    "lowest value": lambda m, n: _additive(left_padded([n, m + 2], m, n), torch.finfo(torch.bfloat16).min),
    "bias": lambda m, n: randn(2, 1, m, n).masked_fill(torch.rand(m, n, device=DEVICE) < 0.2, -torch.inf),
}


@pytest.mark.parametrize("queries", [1, 70])
@pytest.mark.parametrize("name", MASKS)
def test_masks(name, queries):
    check(*inputs(queries, 140, batch=2), MASKS[name](queries, 140), causal=name == "holes")


def test_a_row_of_lowest_values_attends_evenly_as_in_pytorch():
    q, k, v = inputs(2, 9, dtype=torch.float32)
    mask = torch.full((2, 9), torch.finfo(torch.float32).min, device=DEVICE)
    torch.testing.assert_close(tw.nn.attention(q, k, v, mask), v.mean(2, keepdim=True).expand(q.shape))


HUGE_BIASES = [
    (torch.float32, torch.finfo(torch.float32).min),
    (torch.float32, -1e9),
    (torch.bfloat16, torch.finfo(torch.bfloat16).min),
    (torch.bfloat16, 1e30),
    (torch.float16, -1e30),
    (torch.float16, -65504.0),
]


@pytest.mark.parametrize(("dtype", "bias"), HUGE_BIASES)
@pytest.mark.parametrize(
    ("queries", "options", "has_sinks"),
    [(37, {}, False), (70, {"causal": True, "window": 50}, True), (1, {}, True)],
    ids=["plain", "window and sinks", "decode"],
)
def test_rows_whose_keys_all_carry_a_huge_bias(queries, options, has_sinks, dtype, bias):
    mask = torch.zeros(queries, 131, device=DEVICE)
    mask[::3] = bias
    if has_sinks:  # the first ties with the biased keys
        options = options | {"sinks": torch.tensor([bias, 1.0], device=DEVICE)}
    tensors = [*inputs(queries, 131, dtype=dtype), mask]
    # float64 keeps the scores that a bias of -1e9 swallows in float32, so `check` alone would allow too much.
    plain = with_gradients(reference, *tensors, **options)
    torch.testing.assert_close(check(*tensors, **options), plain, atol=0.03, rtol=0.03)


@pytest.mark.parametrize(("queries", "window"), [(90, None), (90, 4), (3, 2)])
def test_causal_queries_that_see_only_padding(queries, window):
    mask = torch.full((2, 1, 1, 90), -1e30, device=DEVICE)
    mask[0, ..., 70:80] = mask[1, ..., 5:60:9] = 0
    check(*inputs(queries, 90, batch=2), mask, causal=True, window=window)


@pytest.fixture
def fused_multiply_add(monkeypatch):
    """The interpreter rounds the product in `tl.fma`, and a GPU does not."""

    def create_fma(self, x, y, z):
        return TensorHandle((x.data.astype("float64") * y.data + z.data).astype(z.data.dtype), z.dtype.scalar)

    monkeypatch.setattr(InterpreterBuilder, "create_fma", create_fma)


@pytest.mark.usefixtures("fused_multiply_add")
@pytest.mark.parametrize(
    ("dtype", "size"),
    [(torch.float16, 1e4), (torch.float16, 1e3), (torch.bfloat16, 3e4), (torch.bfloat16, 1e15), (torch.float32, 1e6)],
)
@pytest.mark.parametrize(("queries", "depth"), [(200, 64), (2, 80)])
def test_large_scores(queries, depth, dtype, size):
    q, k, v = inputs(queries, 200, depth, dtype=dtype)
    sinks = randn(2) if depth == 80 else None
    check(q * size, k * size, v, causal=True, sinks=sinks)


@pytest.mark.usefixtures("fused_multiply_add")
@pytest.mark.parametrize("score", [2**12, 2**26, -(2**26), 2**31, -(2**31)])
def test_equal_large_scores_share_the_weight(score):
    q, k, v = inputs(40, 140, 64)
    q[..., 0], q[..., 1:], k[..., 0] = 3, 0, score
    out, _, _, grad_v = with_gradients(tw.nn.attention, q, k, v, causal=True)
    wanted = with_gradients(reference, *in_float64((q * 0, k, v)), causal=True)
    torch.testing.assert_close(in_float64([out, grad_v]), wanted[::3], atol=0.01, rtol=0.01)
    assert tw.report().ran["tilewright::attention_backward"] == 1


def test_backward_over_some_of_the_keys_keeps_the_given_lse():
    """Ring attention passes each chunk of keys with the result and the lse of all of them."""
    q, k, v = inputs(20, 80, dtype=torch.float32)
    mask, grad = torch.full((1, 80), 300.0, device=DEVICE), torch.ones_like(q)
    out, lse = torch.ops.tilewright.attention(q, k, v, mask, None, False, None, None, True)
    half = k[:, :, :40], v[:, :, :40], mask[:, :40]
    grad_v = torch.ops.tilewright.attention_backward(grad, out, lse, q, *half, False, None, None)[2]
    (wanted,) = torch.autograd.grad(reference(q, k, v.requires_grad_(), mask), v, grad)
    torch.testing.assert_close(grad_v, wanted[:, :, :40], atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("queries", [1, 40])
def test_sinks(queries):
    sinks = torch.tensor([2.0, -torch.inf, 30.0, -1.0], device=DEVICE).bfloat16()
    check(*inputs(queries, 30, count=4, key_heads=2), causal=True, window=8, sinks=sinks)


@pytest.mark.parametrize(
    ("queries", "dtype", "size", "softcap"),
    [
        (40, torch.bfloat16, 6, 50.0),
        (40, torch.float16, 1, 128.0),
        (40, torch.float16, 1e3, 2.0),
        (40, torch.bfloat16, 1, 1e20),
        (40, torch.float32, 0.01, 50.0),
        (1, torch.float16, 3, 5.0),
    ],
)
def test_softcap(queries, dtype, size, softcap):
    q, k, v = inputs(queries, 70, dtype=dtype)
    check(q * size, k * size, v, causal=True, softcap=softcap)


def test_the_mask_and_the_sinks_are_not_capped():
    mask = randn(40, 70) * 4
    mask[::3] = -1e9
    check(*inputs(40, 70), mask, softcap=1.0, scale=-0.5, sinks=randn(2) + 5)


def test_an_infinite_softcap_is_none():
    tensors = inputs(5, 9)
    assert torch.equal(tw.nn.attention(*tensors, softcap=torch.inf), tw.nn.attention(*tensors))


def test_any_strides():
    q, k = heads(2, 2, 40, 64)[..., ::2], heads(1, 2, 41, 32).expand(2, -1, -1, -1)
    check(q, k, randn(2, 2, 32, 41, dtype=q.dtype).mT, causal=True)
    check(heads(1, 1, 70, 33)[..., 1:], heads(1, 1, 9, 33)[..., 1:], heads(1, 1, 9, 32))


def test_a_gradient_of_stride_zero():
    q, k, v = (x.requires_grad_() for x in inputs(40, 8, dtype=torch.float32))
    tw.nn.attention(q, k, v).sum().backward()
    assert q.grad.isfinite().all() and v.grad.sum().item() == pytest.approx(2 * 40 * 32)


@pytest.mark.parametrize(
    ("queries", "keys", "batch", "count"), [(0, 5, 1, 2), (5, 0, 1, 2), (70, 0, 1, 2), (5, 5, 0, 2), (5, 5, 1, 0)]
)
@pytest.mark.parametrize("kind", ["causal", "dropout", "bias by key", "bias by query"])
def test_empty(queries, keys, batch, count, kind):
    options = {
        "causal": {"causal": True},
        "dropout": {"dropout_p": 0.5},
        "bias by key": {"mask": randn(1, keys, dtype=torch.bfloat16)},
        "bias by query": {"mask": randn(queries, 1, dtype=torch.bfloat16)},
    }
    results = with_gradients(tw.nn.attention, *inputs(queries, keys, batch=batch, count=count), **options[kind])
    assert {"tilewright::attention", "tilewright::attention_backward"} <= set(tw.report().ran)
    assert results[0].shape == (batch, count, queries, 32) and not any(x.any() for x in results)


def test_a_nan_stays_in_its_row():
    q, k, v = inputs(40, 40)
    q[0, 1, 3, 0] = torch.nan
    assert tw.nn.attention(q, k, v, causal=True).isnan().any(-1).nonzero().tolist() == [[0, 1, 3]]


def test_a_small_grid_loops():
    target = current_device().target
    with with_target(replace(target, max_grid=(3, 1, 1), has_tma=False)):
        check(*inputs(70, 70, batch=2), left_padded([70, 30], 70, 70))
        check(*inputs(1, 300, batch=2, count=4, key_heads=2))


@pytest.mark.parametrize("window", [None, 50])
@pytest.mark.parametrize("decoding", [False, True])
def test_a_sequence_has_the_same_bits_alone_and_padded(decoding, window):
    keys, length = (1100, 600) if decoding else (150, 77)
    queries = 1 if decoding else keys
    q, k, v = inputs(queries, keys, 64, batch=2)
    mask = left_padded([keys, length], queries, keys)
    with ours(batch_invariant=True):
        batched = tw.nn.attention(q, k, v, mask, causal=True, window=window)
        alone = tw.nn.attention(*(x[1:, :, -length:] for x in (q, k, v)), causal=True, window=window)
    assert torch.equal(batched[1:, :, -length:], alone) and tw.report().ran["tilewright::attention"] == 2


@pytest.mark.parametrize("cores", [8, 200])
def test_decoding_merges_few_splits_and_many(cores):
    q, k, v = inputs(1, 4500, 16, batch=1)
    q, k, v = q[:, :2], k[:, :1], v[:, :1]
    with with_target(replace(current_device().target, cores=cores)):
        actual = tw.nn.attention(q, k, v)
    assert_as_exact([actual], [reference(q, k, v)], [reference(*in_float64((q, k, v)))])
    assert tw.report().ran["tilewright::attention"] == 1


@pytest.mark.parametrize(("batch", "depth"), [(5, 16), (4, 128)])
def test_decoding_that_fills_the_chip_has_no_merge(batch, depth):
    q, k, v = inputs(1, 150, depth, batch=batch)
    q, k, v, mask = q[:, :2], k[:, :1], v[:, :1], torch.arange(150, device=q.device) > 6
    with with_target(replace(current_device().target, cores=4)):
        actual = tw.nn.attention(q, k, v, mask)
    visible = k[:, :, 7:], v[:, :, 7:]
    assert_as_exact([actual], [reference(q, *visible)], [reference(*in_float64((q, *visible)))])
    assert tw.report().ran["tilewright::attention"] == 1
    wide = torch.empty(batch * 32, 1, 1, depth, dtype=torch.bfloat16, device="meta")
    assert len(dry_run.plan(*trace(tw.nn.attention, (wide,) * 3, SM90, "fast"), SM90).plan.launches) == 1


@pytest.mark.parametrize(
    ("kv_heads", "keys", "programs"), [(128, 500, 128), (128, 1024, 256), (128, 2500, 256), (8, 8192, 128)]
)
def test_decoding_puts_several_programs_on_an_sm_only_for_long_keys(kv_heads, keys, programs):
    q, k = (torch.empty(1, kv_heads, length, 96, dtype=torch.bfloat16, device="meta") for length in (1, keys))
    (call,) = trace(tw.nn.attention, (q, k, k), SM90, "fast")
    assert dry_run.plan(call, SM90).plan.launches[0].grid[0] == programs


@pytest.mark.parametrize("visible", [1601, 70])
def test_decoding_long_keys_with_a_head_size_of_96(visible):
    q, k, v = inputs(1, 1601, 96, batch=1, count=2, key_heads=2)
    mask = left_padded([visible], 1, 1601)
    with with_target(replace(current_device().target, cores=2)):
        actual = tw.nn.attention(q, k, v, mask)
    assert_as_exact([actual], [reference(q, k, v, mask)], [reference(*in_float64((q, k, v)), mask)])
    assert tw.report().ran["tilewright::attention"] == 1


@pytest.mark.parametrize("masked", [False, True])
def test_a_new_length_compiles_nothing(masked):
    def call(queries, keys):
        mask = torch.ones(2, 1, queries, keys, dtype=torch.bool, device=DEVICE) if masked else None
        with_gradients(tw.nn.attention, *inputs(queries, keys, batch=2), mask, causal=True)

    with standing_in(DryDevice(SM90 if ON_GPU else interpreting(SM90))) as device:
        call(1, 100), call(100, 100)
        warm = device.compiles
        for length in (1, 2, 16, 33, 64, 129, 1000):
            call(1, length), call(length, length), call(1, 10 * length)
        assert device.compiles == warm > 0


def test_one_graph_serves_every_length_and_window():
    torch.compiler.reset()
    compiled = torch.compile(tw.nn.attention, fullgraph=True, dynamic=True, backend="aot_eager")
    for queries, keys, window, stance in ((5, 9, 3, "default"), (7, 12, 6, "fail_on_recompile")):
        tensors, options = inputs(queries, keys), {"causal": True, "window": window, "scale": 0.3}
        with torch.compiler.set_stance(stance):
            torch.testing.assert_close(*(with_gradients(f, *tensors, **options) for f in (compiled, tw.nn.attention)))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda q, k, v: ((q[0], k, v), {}), r"must be \[batch, heads"),
        (lambda q, k, v: ((q.double(), k.double(), v.double()), {}), "must share a dtype.*q is float64"),
        (lambda q, k, v: ((q, k, v[:, :, 1:]), {}), r"v's batch, heads and length.*v is bfloat16 \[1, 2, 4, 32\]"),
        (lambda q, k, v: ((q, k, v.repeat(1, 1, 1, 17)), {}), "size must be from 1 to 512"),
        (lambda q, k, v: ((q[:, :3], k, v), {}), "multiple of k's"),
        (lambda q, k, v: ((q, k, v, q[0, 0] > 0), {}), "must broadcast"),
        (lambda q, k, v: ((q, k, v, q[..., :5].long()), {}), "bool or floating"),
        (lambda q, k, v: ((q, k, v), {"window": 0}), "window must be at least 1"),
        (lambda q, k, v: ((q, k, v), {"softcap": 0.0}), "softcap must be positive"),
        (lambda q, k, v: ((q, k, v), {"softcap": torch.nan}), "softcap must be positive"),
        (lambda q, k, v: ((q, k, v), {"sinks": q[0, 0, 0]}), "each of the 4 heads"),
        (lambda q, k, v: ((q, k, v, q[..., :5].requires_grad_()), {}), "no gradient for the mask"),
        (lambda q, k, v: ((q, k, v), {"scale": torch.ones((), requires_grad=True)}), "scale gets no gradient"),
    ],
)
def test_bad_input(change, message):
    args, options = change(*inputs(5, 5, count=4, key_heads=2))
    with pytest.raises((ValueError, RuntimeError), match=message):
        tw.nn.attention(*args, **options)


@pytest.mark.gpu
@pytest.mark.parametrize("depth", [64, 128, 256])
@pytest.mark.parametrize("masked", [False, True])
def test_long_sequences_repeat_bit_for_bit(depth, masked):
    tensors = [*inputs(1500, 1500, depth, 2, 8, 2), *([left_padded([1500, 901], 1500, 1500)] if masked else [])]
    first = check(*tensors, causal=True)
    for _ in range(20):
        assert all(map(torch.equal, first, with_gradients(tw.nn.attention, *tensors, causal=True)))
    check(*inputs(1, 9001, depth, 2, 8, 2), *([left_padded([9001, 901], 1, 9001)] if masked else []))


@pytest.mark.gpu
@pytest.mark.parametrize(("depth", "value_depth"), [(192, 128), (512, 512), (576, 512)])
def test_long_sequences_of_wide_heads(depth, value_depth):
    for queries in (700, 1):
        tensors = inputs(queries, 900, depth, 2, 8, 2, value_depth=value_depth)
        check(*tensors, causal=True)
        check(*tensors, left_padded([900, 333], queries, 900), softcap=30.0)


@pytest.mark.gpu
def test_offsets_past_32_bits():
    cache = torch.empty(3, 1, 2**23 + 8, 128, dtype=torch.bfloat16, device=DEVICE)[:, :, :100].normal_()
    for queries in (1, 100):
        check(heads(3, 2, queries, 128), cache, cache)
