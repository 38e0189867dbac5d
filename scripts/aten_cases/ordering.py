"""The radix sort, and the operators that search, count and scatter."""

from __future__ import annotations

import torch

from aten_cases import Maker, case


@case
def short_sorts(new: Maker) -> object:
    return new(5, 37).sort(), new(3, 1031, dtype=torch.float64).sort(descending=True)


@case
def radix_sort(new: Maker) -> object:
    return new(70_001).sort()


@case
def sorted_ids(new: Maker) -> object:
    """The skipped id has most of them, so that few rows are summed."""
    return torch.ops.aten.embedding_dense_backward(new(8195, 3), new.ids(2, 8195), 2, 0, False)


@case
def searches(new: Maker) -> object:
    return torch.searchsorted(new(3, 37), new(3, 131)), torch.isin(new(131), new(67)), torch.isin(new(131), new(5))


@case
def histograms(new: Maker) -> object:
    return new(4099, dtype=torch.float32).histc(37, 0, 1), new(131, dtype=torch.float32).histc(9001, 0, 1)


@case
def rolls(new: Maker) -> object:
    return new(3, 5, 7, 16).roll((1, -2), (1, 2)), new(9, 67).roll(5)


@case
def scatter_reductions(new: Maker) -> object:
    index = new.ids(9, 5, 67)
    table, source = new(9, 67, dtype=torch.float32), new(5, 67, dtype=torch.float32)
    halves = new(9, 67).scatter_reduce(0, index, new(5, 67), "amin")
    return table.scatter_reduce(0, index, source, "amax"), table.scatter_reduce(0, index, source, "prod"), halves
