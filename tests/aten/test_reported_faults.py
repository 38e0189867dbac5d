"""Faults that users of similar libraries hit, each small and at a size that takes many tiles."""

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, DryDevice, current_device, ours, randn, served, standing_in, tensor

import tilewright as tw

pytestmark = pytest.mark.quick
sizes = pytest.mark.parametrize("n", [1, 40_001])


def _same(x):
    (value,) = set(x.flatten().tolist())
    return value


@sizes
def test_floor_division_of_floats_by_an_int(n):
    x = tensor([7.0, -7.0]).repeat(n)
    assert served(lambda: x // 2).tolist() == [3, -4] * n


@sizes
def test_numbers_are_not_narrowed(n):
    one, zero = tensor([1.0] * n, torch.float64), tensor([0] * n)
    small = tensor([2.0**-10] * n, torch.float16)
    assert _same(served(lambda: one * 0.1)) == 0.1
    assert _same(served(lambda: zero + (2**53 + 1))) == 2**53 + 1
    assert _same(served(lambda: small * 2.0**17)) == 128


def test_empty_input():
    x = torch.empty(2, 0, dtype=torch.int32, device=DEVICE)
    result = served(lambda: (x + x[:1]).exp())
    assert (result.shape, result.dtype) == ((2, 0), torch.float32)


@sizes
def test_a_stride_0_gradient_and_a_shared_one(n):
    x = torch.zeros(n, device=DEVICE, requires_grad=True)
    grad = tensor(3.0).expand(n)
    served(lambda: (x + F.silu(x)).backward(grad))
    assert (_same(x.grad), _same(grad)) == (4.5, 3)


@sizes
def test_the_first_write_is_applied_once(n):
    x = torch.ones(n, device=DEVICE)
    with standing_in(type(current_device())(current_device().target, 0, current_device()._cuda_driver)):
        served(x.mul_, 2)
        assert tw.report().compiles == 1
    assert _same(x) == 2


@sizes
def test_out_may_be_a_strided_view(n):
    base, x = torch.zeros(n, 3, device=DEVICE), torch.ones(n, device=DEVICE)
    served(torch.add, x, x, alpha=2, out=base[:, 1])
    assert base.tolist() == [[0, 3, 0]] * n


def test_a_batch_past_the_second_grid_limit():
    x, bias = randn(70_000, 3, 2).transpose(1, 2), randn(3)
    assert torch.equal(served(torch.add, x, bias), x + bias)


def test_a_thousand_lengths_share_a_handful_of_binaries():
    x = torch.empty(2**22, device=DEVICE)
    with standing_in(DryDevice(current_device().target)), ours():
        for length in [*range(1, 501), *range(4000, 2_000_000, 3993)]:
            x[:length] + x[:length]
        report = tw.report()
    assert (report.ran, report.compiles) == ({"add.Tensor": 1000}, 2)


def test_offsets_past_32_bits():
    """Two rows of a tensor whose pages are otherwise never touched."""
    base = torch.empty(2049, 2**20, dtype=torch.int8, device=DEVICE)
    rows = base[::2048, :4096]
    rows.copy_(tensor([[1], [2]]))
    served(rows.add_, 5)
    assert (_same(base[0, :4096]), _same(base[2048, :4096])) == (6, 7)


@pytest.mark.gpu
def test_more_than_2_to_the_31_elements():
    x = served(torch.zeros, 2049, 2**20, dtype=torch.int8, device="cuda")
    row = torch.zeros(2049, 1, dtype=torch.bool, device="cuda")
    row[2048] = True
    served(x.masked_fill_, row, 3)
    assert (x[2048] == 3).all() and x.count_nonzero() == 2**20
    for function in (lambda: x + 1, lambda: x.flatten()[1:] + 1, lambda: x.t().contiguous()):
        assert torch.equal(served(function), function())
    assert served(torch.arange, 2**31 + 5, dtype=torch.float64, device="cuda")[-1].item() == 2**31 + 4
