"""Whether our result is PyTorch's. The rule is in tilewright/core/tolerance.py."""

import torch
from torch.utils._pytree import tree_leaves, tree_map

from tilewright.core.tolerance import agreeing, is_float, layout_difference

__all__ = ["assert_agrees", "assert_same_layout", "in_float64"]


def assert_same_layout(ours, stock):
    for actual, expected in zip(tree_leaves(ours), tree_leaves(stock), strict=True):
        if isinstance(expected, torch.Tensor) and (difference := layout_difference(actual, expected)):
            raise AssertionError(difference)


def assert_agrees(ours, stock, exact=None, *, scale=0.0, overall=False, inputs=()):
    assert_same_layout(ours, stock)
    references = tree_leaves(stock if exact is None else exact)
    for actual, expected, reference in zip(tree_leaves(ours), tree_leaves(stock), references, strict=True):
        if not isinstance(expected, torch.Tensor):
            assert actual == expected
            continue
        good = agreeing(actual, expected, reference, scale, overall)
        if not good.all():
            shown = [x for x in inputs if isinstance(x, torch.Tensor) and x.shape == good.shape]
            rows = [
                f"{[x[tuple(i)].item() for x in shown]} -> {actual[tuple(i)].item()}, not {expected[tuple(i)].item()}"
                for i in (~good).nonzero()[:6]
            ]
            raise AssertionError(f"{(~good).sum()} of {good.numel()} differ in {expected.dtype}: {'; '.join(rows)}")


def in_float64(values):
    def widen(x):
        if is_float(x):
            return x.detach().double().requires_grad_(x.requires_grad)
        return torch.float64 if isinstance(x, torch.dtype) and x.is_floating_point else x

    return tree_map(widen, values)
