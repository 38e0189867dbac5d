import pytest
import torch
from support import DEVICE, randn, run_ours, served
from support.calls import edge_values

from tilewright.core import dtypes

CASTABLE = sorted(dtypes.CASTABLE, key=str)
FP8 = sorted(dtypes.FP8, key=str)


def _assert_same_bits(result, expected):
    assert result.dtype == expected.dtype
    result, expected = result.cpu(), expected.cpu()
    nan = expected.double().isnan()
    assert torch.equal(result.double().isnan(), nan)
    assert torch.equal(*(x.view(torch.uint8).view(len(x), -1)[~nan] for x in (result, expected)))


@pytest.mark.parametrize("source", CASTABLE, ids=str)
def test_every_pair_of_dtypes(source):
    values = edge_values(torch.float64 if source.is_floating_point else torch.int64) + [200, 257.5, 2**24 + 1]
    x = torch.tensor(values, dtype=torch.float64 if source.is_floating_point else torch.int64).to(source)
    for destination in CASTABLE:
        kept = x
        if source.is_floating_point and not destination.is_floating_point and destination is not torch.bool:
            # Past these a conversion is undefined, and PyTorch's own kernels disagree.
            low = -1 if destination in dtypes.WIDE_UNSIGNED else -(2**31)
            defined = (x.double() > low) & (x.double() < 2**31)
            kept = x.view(torch.uint8).view(len(x), -1)[defined].flatten().view(source)
            if destination is torch.uint16:
                kept = kept[:8]
        kept = kept.to(DEVICE)
        _assert_same_bits(served(kept.to, destination, copy=True), kept.to(destination))


@pytest.mark.quick
@pytest.mark.parametrize("fp8", FP8, ids=str)
def test_fp8_both_ways_for_every_value(fp8):
    every_byte = torch.arange(256, dtype=torch.uint8, device=DEVICE).view(fp8)
    _assert_same_bits(served(every_byte.float), every_byte.float())
    # Every bfloat16 holds each tie between two fp8 values; one more in the last place breaks the ties.
    ties = torch.arange(-(2**15), 2**15, dtype=torch.int32, device=DEVICE) << 16
    x = torch.cat([ties, ties + 1, ties - 1]).view(torch.float32)
    _assert_same_bits(served(x.to, fp8), x.to(fp8))


def test_a_copy_keeps_nan_payloads():
    bits = torch.tensor([0x7FC1, 0x7F81, -0x7F], dtype=torch.int16, device=DEVICE)
    assert served(bits.view(torch.bfloat16).clone).view(torch.int16).tolist() == bits.tolist()


@pytest.mark.parametrize("view", [torch.conj, torch._neg_view])
def test_lazy_bits_are_honoured(view):
    x = torch.view_as_complex(randn(5, 2))
    served(x.clone)
    result, report = run_ours(view(x).clone)
    assert "clone" in report.declined
    assert torch.equal(result, view(x).clone())
