"""Searches, histograms and unique, against PyTorch's own kernels and Python's."""

import math
from collections import Counter
from dataclasses import replace
from functools import partial

import pytest
import torch
from support import DEVICE, current_device, randn, run_ours, served, tensor, with_target
from support.calls import edge_values, outcome

WIDTHS = [torch.uint8, torch.bfloat16, torch.float32, torch.int64, torch.float64]


def assert_as_stock(function):
    torch.testing.assert_close(served(function), function(), rtol=0, atol=0, equal_nan=True, check_stride=True)


def edges(dtype, *shape):
    values = tensor(edge_values(dtype), dtype)
    return values[torch.randint(len(values), shape, device=DEVICE)]


def ids(below, *shape):
    return torch.randint(below, shape, device=DEVICE)


@pytest.mark.parametrize("dtype", WIDTHS, ids=str)
@pytest.mark.parametrize("right", [False, True])
def test_searchsorted_of_edge_values(dtype, right):
    tables, values = edges(dtype, 3, 21).sort()[0], edges(dtype, 3, 40)
    assert_as_stock(lambda: torch.searchsorted(tables, values, right=right))


@pytest.mark.filterwarnings("ignore:.*non-contiguous")
def test_searchsorted_forms():
    table, values = randn(16), randn(5, 7).T
    ordered, sorter = table.sort()
    assert_as_stock(lambda: torch.searchsorted(table, values, sorter=sorter, side="right", out_int32=True))
    assert_as_stock(lambda: torch.searchsorted(ordered[:0], values))
    assert_as_stock(lambda: torch.searchsorted(ordered.half()[::2], 0.1))
    assert_as_stock(lambda: torch.bucketize(values, ordered.long(), right=True))


@pytest.mark.parametrize("dtype", WIDTHS, ids=str)
@pytest.mark.parametrize("tests", [0, 5, 70])
def test_isin(dtype, tests):
    x, table = torch.cat([edges(dtype, 30), ids(9, 7).to(dtype)]), edges(dtype, tests)
    expected = [any(value == entry for entry in table.tolist()) for value in x.tolist()]
    assert served(torch.isin, x, table).tolist() == expected
    assert served(torch.isin, x, table, invert=True).tolist() == [not found for found in expected]


def test_isin_of_numbers_and_mixed_dtypes():
    x, floats = ids(5, 4, 6).T, tensor([1.0, 2.5])
    for call in (lambda: torch.isin(x, 3), lambda: torch.isin(3, x), lambda: torch.isin(x, floats)):
        assert_as_stock(call)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int64], ids=str)
def test_bincount(dtype):
    x, weights = ids(200, 9000).to(dtype)[::2], ids(9, 4500)
    assert_as_stock(lambda: x.bincount())
    assert_as_stock(lambda: x.bincount(minlength=9000))
    assert_as_stock(lambda: x[:99].bincount(weights[:99]))
    assert_as_stock(lambda: x[:0].bincount(minlength=3))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_histc(dtype):
    on_edges = torch.arange(-4, 75, device=DEVICE).to(dtype) / 10
    odd = torch.cat([on_edges, tensor([math.nan, math.inf, -math.inf], dtype)])
    assert_as_stock(lambda: odd.histc(70, 0, 7))
    assert_as_stock(lambda: odd.histc(9000, -0.3, 1.7))
    assert_as_stock(lambda: on_edges.histc(13))
    assert_as_stock(lambda: on_edges[5].expand(3, 2).histc(4))


@pytest.mark.parametrize("dtype", [torch.int8, torch.int32, torch.int64], ids=str)
def test_histc_of_integers_as_on_a_gpu(dtype):
    x = (ids(20, 100) - 5).to(dtype)
    with with_target(replace(current_device().target, device_type="cuda")):
        counts, spread = served(torch.histc, x, 8, 0, 7), served(torch.histc, x.clamp(-4, 8), 3)
    assert counts.dtype is dtype and counts.tolist() == [x.tolist().count(value) for value in range(8)]
    thirds = Counter(min((value + 4) // 4, 2) for value in x.clamp(-4, 8).tolist())
    assert spread.tolist() == [thirds[third] for third in range(3)]


@pytest.mark.parametrize("function", [torch.unique, torch.unique_consecutive])
@pytest.mark.parametrize("dtype", WIDTHS, ids=str)
def test_unique(function, dtype):
    x = edges(dtype, 9, 11).T
    x = x.where(x == x, 1)
    assert_as_stock(lambda: function(x, return_inverse=True, return_counts=True))


def test_unique_of_nan_nothing_and_many_ids():
    values, counts = served(torch.unique, tensor([math.nan, 1.0, math.nan, 1.0]), return_counts=True)
    assert values[0] == 1 and values[1:].isnan().all() and counts.tolist() == [2, 1, 1]
    for x in (tensor(2.0), randn(0, 2), ids(257, 4100), ids(257, 4100).int() - 1):
        assert_as_stock(partial(x.unique, return_inverse=True))


@pytest.mark.parametrize(
    "call",
    [
        lambda: torch.searchsorted(randn(3), randn(2), sorter=tensor([0, 1, 3])),
        lambda: torch.searchsorted(randn(3), randn(2), sorter=tensor([0, -1, 2])),
        lambda: torch.searchsorted(randn(2, 3), randn(3, 3)),
        lambda: torch.searchsorted(randn(3), randn(2), right=True, side="left"),
        lambda: tensor([1, -1]).bincount(),
        lambda: tensor([1, 2]).bincount(randn(3)),
        lambda: tensor([1.0, math.inf]).histc(),
        lambda: tensor([1.0, math.nan]).histc(),
        lambda: randn(3).histc(4, 2, 1),
        lambda: torch.isin(tensor([True]), tensor([True])),
    ],
)
def test_pytorch_raises_for_bad_input(call):
    expected, (error, report) = outcome(call), run_ours(outcome, call)
    assert report.declined and isinstance(expected, Exception)
    assert str(error).replace("-nan", "nan") == str(expected).replace("-nan", "nan")


def test_a_small_grid():
    x, table = randn(9000), randn(70).sort()[0]
    with with_target(replace(current_device().target, max_grid=(2, 1, 1))):
        assert_as_stock(lambda: (torch.bucketize(x[:1100], table), x.histc(9, -2, 2), x[:1100].roll(3)))
