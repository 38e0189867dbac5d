"""The operators of a replayed step against their references, in what the fuzzer seldom draws."""

import declared_cases
import pytest
import torch
from support import DEVICE, randn

import tilewright as tw
from tilewright.operators.cached_attention import CachedAttention
from tilewright.operators.cases import Case
from tilewright.operators.row_product import NO_NORM, RowProduct


def cached_attention(**choices):
    sizes = {"dtype": torch.float32, "batch": 3, "past": 70, "page": 3, "depths": (40, 24)}
    return CachedAttention.sample(declared_cases.Preset(Case("", **sizes | choices), DEVICE))


def run(call):
    result = call.call(*call.call.arguments_of(call))
    assert tw.report(reset=True).ran.keys() == {call.call.op.name}
    return result


@pytest.mark.parametrize(
    "choices",
    [
        {"first_1": 23, "first_2": 70, "holes_end": 70, "has_sinks": True},
        {"chunk": 20, "first_1": 7, "turned": 0.5, "interleaved": True, "has_norms": True},
        {"window": 1, "first_0": 2**30},
    ],
)
def test_attention_and_the_stored_token(choices):
    call = cached_attention(**choices)
    before = call.memory.clone()
    actual, stored = run(call), call.memory.clone()
    call.memory.copy_(before)
    torch.testing.assert_close([actual, stored], [call.reference(), call.memory], rtol=1e-4, atol=1e-5)
    assert not torch.equal(stored, before)


def test_attention_reads_nothing_outside_its_window():
    call = cached_attention(batch=1, kv_heads=1, window=9)
    expected = call.reference()
    call.memory[: 64 * 40] = torch.nan  # the keys before the window
    torch.testing.assert_close(run(call), expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_row_product_keeps_infinities_and_signs(dtype):
    x, w = torch.ones(1, 8, dtype=dtype, device=DEVICE), randn(5, 8, dtype=dtype)
    w[0, 1], w[1, 2], w[2, 3] = torch.inf, -torch.inf, torch.nan
    (actual,) = run(RowProduct(x, *NO_NORM, [w], [], None))
    torch.testing.assert_close(actual, w.float().sum(1)[None].to(dtype), equal_nan=True)


def test_a_row_product_takes_one_contiguous_row():
    with pytest.raises(ValueError, match="one row"):
        RowProduct.call(randn(2, 8), *NO_NORM, [randn(4, 8)], [], None)
    with pytest.raises(ValueError, match="contiguous"):
        RowProduct.call(randn(1, 8), *NO_NORM, [randn(8, 4).T], [], None)
