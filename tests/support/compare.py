"""Whether our result is PyTorch's."""

import torch
from torch.utils._pytree import tree_leaves, tree_map

ULPS = 4


def in_float64(values):
    def widen(x):
        if isinstance(x, torch.Tensor) and x.is_floating_point():
            return x.detach().double().requires_grad_(x.requires_grad)
        return torch.float64 if isinstance(x, torch.dtype) and x.is_floating_point else x

    return tree_map(widen, values)


def assert_same_layout(ours, stock):
    for actual, expected in zip(tree_leaves(ours), tree_leaves(stock), strict=True):
        if isinstance(expected, torch.Tensor):
            assert (actual.dtype, actual.shape, actual.device) == (expected.dtype, expected.shape, expected.device)
            assert _strides(actual) == _strides(expected), f"strides {actual.stride()}, not {expected.stride()}"


def _strides(x):
    return [stride for size, stride in zip(x.shape, x.stride(), strict=True) if size > 1 and x.numel()]


def assert_agrees(ours, stock, exact=None, *, scale=0.0, overall=False, inputs=()):
    """Layouts and integers are equal. A float is within a few last places of stock's, or no further from
    the float64 result `exact` than twice stock's own error.

    Where a formula subtracts, its error follows the terms and not the result: `scale` is their size.
    Where results come from sums, errors fall on other elements than stock's: `overall` allows its worst anywhere.
    """
    assert_same_layout(ours, stock)
    references = tree_leaves(stock if exact is None else exact)
    for actual, expected, reference in zip(tree_leaves(ours), tree_leaves(stock), references, strict=True):
        if not isinstance(expected, torch.Tensor):
            assert actual == expected
            continue
        good = (
            _close(actual, expected, reference, scale, overall) if expected.is_floating_point() else actual == expected
        )
        if not good.all():
            shown = [x for x in inputs if isinstance(x, torch.Tensor) and x.shape == good.shape]
            rows = [
                f"{[x[tuple(i)].item() for x in shown]} -> {actual[tuple(i)].item()}, not {expected[tuple(i)].item()}"
                for i in (~good).nonzero()[:6]
            ]
            raise AssertionError(f"{(~good).sum()} of {good.numel()} differ in {expected.dtype}: {'; '.join(rows)}")


def _close(actual, expected, exact, scale, overall):
    info = torch.finfo(expected.dtype)
    sixteen_bits = info.bits <= 16
    actual, expected, exact = (x.detach().double() for x in (actual, expected, exact))
    size = torch.where(expected.isfinite(), expected, exact).abs().clamp(min=info.tiny)
    last_places = (1 if sixteen_bits else ULPS) * info.eps * size
    allowed = (last_places + ULPS * min(info.eps, 2**-23) * scale).nan_to_num(0, 0, 0)
    stock_error = (expected - exact).abs().nan_to_num(0, 0, 0)
    if overall and stock_error.numel():
        stock_error = stock_error.max()
    return (
        (actual == expected)
        | (actual.isnan() & expected.isnan())
        | ((actual - expected).abs() <= allowed)
        | ((actual - exact).abs() <= 2 * stock_error + allowed)
    )
