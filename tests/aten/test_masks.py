"""Masks and counts: the operators that are built on stream compaction."""

import pytest
import torch
from support import DEVICE, ON_GPU, current_device, randn, run_ours, served, tensor, with_target
from support.compare import assert_same_layout

import tilewright as tw

aten = torch.ops.aten


def mask_of(*shape, share=0.4):
    return torch.rand(shape, device=DEVICE) < share


def check(function, *args):
    """Everything here moves values, so the results are PyTorch's exactly."""
    expected, found = function(*args), served(function, *args)
    assert_same_layout(found, expected)
    torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)


def with_gradients(function):
    def call(*args):
        args = [x.detach().requires_grad_(x.is_floating_point()) for x in args]
        result = function(*args)
        return result, torch.autograd.grad(result, [x for x in args if x.requires_grad], result.detach())

    return call


@pytest.mark.parametrize("shape", [(), (0, 3), (2048,), (3, 5, 7), (5, 2051)], ids=str)
@pytest.mark.parametrize("share", [0, 0.4, 1])
def test_nonzero(shape, share):
    check(torch.nonzero, mask_of(*shape, share=share))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
def test_nan_and_subnormals_are_nonzero_and_negative_zero_is_not(dtype):
    x = tensor([[0.0, -0.0, torch.nan], [torch.finfo(dtype).tiny / 4, -torch.inf, 0.0]], dtype).T
    assert served(torch.nonzero, x).tolist() == [[0, 1], [1, 1], [2, 0]]
    assert served(torch.count_nonzero, x, 0).tolist() == [1, 2]


@pytest.mark.parametrize("size", [0, 3, 40])
def test_nonzero_static_cuts_short_or_pads(size):
    check(lambda x: torch.nonzero_static(x, size=size, fill_value=-7), mask_of(5, 6))


def test_outputs_keep_their_strides():
    x, mask = randn(4, 6), mask_of(4, 6)
    count = int(mask.sum())
    check(lambda: torch.nonzero(mask, out=torch.empty(count, 2, dtype=torch.int64, device=DEVICE)))
    check(lambda: torch.masked_select(x, mask, out=x.new_empty(2 * count)[::2]))


@pytest.mark.parametrize(("shape", "mask"), [((4, 6), (4, 6)), ((3, 4, 6), (4, 1)), ((6,), (3, 6))], ids=str)
def test_masked_select_and_scatter_broadcast(shape, mask):
    x, mask = randn(*shape[::-1]).permute(*range(len(shape))[::-1]), mask_of(*mask)
    check(torch.masked_select, x, mask)
    check(with_gradients(torch.masked_scatter), x, mask, randn(8, 10).T)


def test_masked_select_has_a_gradient():
    check(with_gradients(torch.masked_select), randn(4, 6), mask_of(4, 6))


INDICES = {
    "all dimensions": lambda: [mask_of(4, 5, 8)],
    "rows": lambda: [mask_of(4, 5)],
    "middle": lambda: [None, mask_of(5)],
    "nothing": lambda: [mask_of(4, share=0)],
    "two masks apart": lambda: [tensor([True, False, True, False]), None, tensor([False, True] * 2 + [False] * 4)],
}


@pytest.mark.parametrize("case", INDICES)
def test_indexing_by_masks(case):
    x, indices = randn(4, 5, 8, dtype=torch.bfloat16), INDICES[case]()
    values = torch.randn_like(aten.index(x, indices))
    check(with_gradients(lambda x: aten.index(x, indices)), x)
    check(with_gradients(lambda x, values: aten.index_put(x, indices, values)), x, values)
    check(aten.index_put, x, indices, values, True)
    check(aten.index_put, x, indices, randn(dtype=x.dtype))


def test_a_mask_beside_an_integer_index():
    check(aten.index, randn(4, 5, 8), [tensor([True, False, True, True]), tensor([[4], [-1]])])


def test_a_mask_needs_no_determinism_and_adds_bools():
    x, mask = mask_of(4, 6), tensor([True, False, True, True])
    torch.use_deterministic_algorithms(True)
    try:
        check(aten.index_put, x, [mask], mask_of(3, 6), True)
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
@pytest.mark.parametrize("repeats", [[], [0], [3], [0, 0, 700, 1, 0, 2, 0]], ids=str)
def test_repeat_interleave(repeats, dtype):
    check(torch.repeat_interleave, tensor(repeats, dtype))
    check(lambda x: torch.repeat_interleave(x, output_size=sum(repeats)), tensor(repeats, dtype))


def test_a_small_grid():
    x, mask = randn(7, 1999), mask_of(7, 1999)
    with with_target(current_device().target.changed(max_grid=(3, 1, 1))):
        check(torch.nonzero, mask)
        check(torch.masked_select, x, mask)
        check(lambda: x.clone().masked_scatter_(mask, x))
        check(torch.repeat_interleave, mask_of(9001, share=0.2).long())


def test_bad_input_gets_pytorchs_error():
    x = randn(4, 6)
    with pytest.raises(IndexError, match="shape of the mask"):
        run_ours(aten.index, x, [mask_of(5)])
    with pytest.raises(RuntimeError, match="shape mismatch"):
        run_ours(aten.index_put, x, [mask_of(4, share=1)], randn(3, 6))
    assert tw.report().declined


@pytest.mark.skipif(ON_GPU, reason="a device-side assertion ends the process")
def test_bad_counts_are_caught():
    with pytest.raises(RuntimeError, match="repeats can not be negative"):
        run_ours(torch.repeat_interleave, tensor([5, -1]))
    with pytest.raises(RuntimeError, match="output_size is not the sum"):
        run_ours(torch.repeat_interleave, tensor([2, 1]), output_size=4)
    with pytest.raises(RuntimeError, match="more elements than the source"):
        run_ours(randn(4).masked_scatter_, mask_of(4, share=1), randn(3))
