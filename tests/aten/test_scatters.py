"""roll, take, index_copy, index_fill and the scatters that reduce, forward and backward, against PyTorch's own."""

import math

import pytest
import torch
from support import DEVICE, ON_GPU, randn, run_ours, served, tensor
from support.calls import edge_values, outcome


def assert_as_stock(function, *inputs, tolerance=0):
    def both_ways():
        leaves = [x.detach().requires_grad_(x.is_floating_point()) for x in inputs]
        y = function(*leaves)
        return y, torch.autograd.grad(y, leaves, grad) if y.requires_grad else ()

    grad = torch.randint_like(function(*inputs), 1, 4)
    assert served(function, *inputs).stride() == function(*inputs).stride()
    torch.testing.assert_close(run_ours(both_ways)[0], both_ways(), rtol=tolerance, atol=tolerance, equal_nan=True)


def ids(below, *shape):
    return torch.randint(below, shape, device=DEVICE)


@pytest.mark.parametrize(
    ("shifts", "dims"), [(1, 0), (8, -1), (-3, 2), ((2, -7), (0, 1)), ((1, 1, 100), (1, -2, 2)), (5, ()), (0, 1)]
)
def test_roll(shifts, dims):
    for x in (randn(3, 5, 16), randn(16, 5, 6, dtype=torch.bfloat16).permute(2, 1, 0)[::2]):
        assert_as_stock(lambda x: x.roll(shifts, dims), x)


def test_take():
    index = ids(48, 3, 5).T - 24
    for x in (randn(4, 6), randn(4, 12)[:, ::2], randn(6, 4).T):
        assert_as_stock(lambda x: x.take(index), x)


@pytest.mark.parametrize("dim", [0, -1])
def test_index_copy_and_fill(dim):
    x, index = randn(8, 8).T, tensor([5, 0, 2])
    assert_as_stock(lambda x, source: x.index_copy(dim, index, source), x, randn(8, 8).narrow(dim, 1, 3))
    assert_as_stock(lambda x: x.index_fill(dim, -index, -math.inf), x.contiguous())
    assert_as_stock(lambda x, value: x.index_fill(dim, index, value), x, tensor(2.5))


@pytest.mark.parametrize("include_self", [True, False])
@pytest.mark.parametrize("dtype", [torch.float32, torch.int64], ids=str)
@pytest.mark.parametrize("name", ["sum", "mean", "prod", "amax", "amin"])
def test_scatter_reduce(name, dtype, include_self):
    x, source, index = (ids(7, 6, 5) - 3).to(dtype), (ids(7, 9, 5) - 3).to(dtype), ids(5, 8, 4)
    source = source[:8, :4] if dtype.is_floating_point else source  # the backward takes no larger source
    assert_as_stock(
        lambda x, source: x.scatter_reduce(0, index, source, name, include_self=include_self), x, source, tolerance=1e-6
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64, torch.int32], ids=str)
@pytest.mark.parametrize(("name", "pairwise"), [("amax", torch.maximum), ("amin", torch.minimum)])
def test_extremes_of_every_three_edge_values(name, pairwise, dtype):
    values = [-math.inf, -2, -0.0, 0.0, 3, math.inf, math.nan, -math.nan]
    values = tensor(values if dtype.is_floating_point else edge_values(dtype), dtype)
    x, a, b = torch.cartesian_prod(values, values, values).T
    index = torch.arange(len(x), device=DEVICE).repeat(2)
    result = served(torch.scatter_reduce, x, 0, index, torch.cat([a, b]), name)
    torch.testing.assert_close(result, pairwise(x, pairwise(a, b)), rtol=0, atol=0, equal_nan=True)


@pytest.mark.filterwarnings("ignore:The reduce argument")
@pytest.mark.parametrize("name", ["add", "multiply"])
def test_scatter_with_reduce(name):
    x, index = ids(5, 4, 6).float(), ids(6, 4, 9)
    for source in (2, ids(4, 4, 9).float()):
        assert torch.equal(served(x.scatter, 1, index, source, reduce=name), x.scatter(1, index, source, reduce=name))


@pytest.mark.parametrize(
    "call",
    [
        lambda x: x.roll((1, 2), 0),
        lambda x: x.roll(1, 2),
        lambda x: x.take(tensor([0], torch.int32)),
        lambda x: x.index_copy(0, tensor([0]), x),
        lambda x: x.index_fill_(0, tensor([0]), x),
        lambda x: x.scatter_reduce(0, x.long() * 0, x, "median"),
    ],
)
def test_pytorch_raises_for_bad_input(call):
    x = randn(2, 3)
    expected, (error, report) = outcome(lambda: call(x)), run_ours(outcome, lambda: call(x))
    assert report.declined and isinstance(expected, Exception) and str(error) == str(expected)


@pytest.mark.skipif(ON_GPU, reason="a device-side assertion ends the process's use of the GPU")
def test_an_index_out_of_range_is_asserted_and_not_written():
    memory = torch.zeros(9)
    for name in ("amax", "prod"):
        with pytest.raises(RuntimeError, match="index out of bounds"):
            served(memory[3:6].scatter_reduce_, 0, tensor([-1, 3]), tensor([2.0, 2.0]), name)
    assert not memory.any()
