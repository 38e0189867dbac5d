"""unique and unique_consecutive, over all elements. As on a GPU, unique always sorts, and no NaN equals another."""

from __future__ import annotations

import torch

from tilewright.aten.comparison import ne
from tilewright.aten.fills import fill
from tilewright.core import Decline, Planner, Spec, dtypes, op
from tilewright.core.dtypes import INDEX_DTYPES
from tilewright.kernels import compaction
from tilewright.kernels.bounds import read_bound
from tilewright.kernels.movement import indexed
from tilewright.kernels.pointwise import Value, formula
from tilewright.kernels.pointwise.copying import contiguous
from tilewright.kernels.pointwise.formula import require_dtypes
from tilewright.kernels.radix_sort.planning import MAX_TILE
from tilewright.kernels.sort import MAX_LENGTH, sort_along
from tilewright.kernels.views import flattened, view

aten = torch.ops.aten

_MAX_FAST_BITS = 24  # of the largest id, up to which fast mode takes the call


@op(aten._unique2.default)
def unique(p: Planner, x: Spec, _sorted: bool, with_inverse: bool, with_counts: bool) -> tuple[Spec, Spec, Spec]:
    require_dtypes([x], dtypes.NUMERIC)
    if x.numel > MAX_LENGTH:
        raise Decline("the line is too long")
    if not x.numel:
        return _runs(p, x, x, None, with_inverse, with_counts)
    flat, bits = flattened(contiguous(p, x)), None
    # Ids seldom need more than two or three of the sort's passes, and the rest take longer than a sync does.
    if x.dtype in INDEX_DTYPES and x.numel > MAX_TILE and (bound := read_bound(p, flat)):
        bits = bound.bit_length()
    if p.policy.mode == "fast" and not (p.target.has_ptx and (bits or 64) <= _MAX_FAST_BITS):
        raise Decline("PyTorch is as quick, unless the values are ids that need few of the sort's passes")
    ordered, order = p.empty(flat.shape, x.dtype), p.empty(flat.shape, torch.int32)
    sort_along(p, flat, 0, ordered, order, descending=False, bits=bits)
    return _runs(p, x, ordered, order, with_inverse, with_counts)


@op(aten._unique.default)
def unique_without_counts(p: Planner, x: Spec, is_sorted: bool, with_inverse: bool) -> tuple[Spec, Spec]:
    return unique(p, x, is_sorted, with_inverse, False)[:2]


@op(aten.unique_consecutive.default)
def unique_consecutive(
    p: Planner, x: Spec, with_inverse: bool, with_counts: bool, dim: int | None
) -> tuple[Spec, Spec, Spec]:
    require_dtypes([x], dtypes.ALL)
    if dim is not None and not (dim == 0 and len(x.shape) == 1):
        raise Decline("slices along a dimension are not served")
    if p.policy.mode == "fast":
        raise Decline("PyTorch is as quick")
    return _runs(p, x, flattened(contiguous(p, x)), None, with_inverse, with_counts)


@formula(dtypes.INTEGERS)
def difference(a: Value, b: Value) -> Value:
    return a - b


@formula(dtypes.INTEGERS)
def predecessor(x: Value) -> Value:
    return x - 1


def _runs(
    p: Planner, x: Spec, line: Spec, order: Spec | None, with_inverse: bool, with_counts: bool
) -> tuple[Spec, Spec, Spec]:
    """Finds the runs of equal elements in `line`, whose element i is element `order[i]` of `x`."""
    length = line.numel
    if not length:  # PyTorch's GPU kernel then gives the inverse its shape, whether or not it is wanted
        shape = x.shape if with_inverse or p.target.device_type != "cpu" else (0,)
        return p.empty((0,), x.dtype), p.empty(shape, torch.int64), p.empty((0,), torch.int64)
    is_first = p.empty((length,), torch.bool)
    fill(p, is_first.narrow(0, 0, 1), 1)
    ne(p, line.narrow(0, 1, length - 1), line.narrow(0, 0, length - 1), out=is_first.narrow(0, 1, length - 1))
    tally = compaction.count(p, is_first)
    runs = compaction.read_total(p, tally)

    values = p.empty((runs,), x.dtype)
    compaction.select(p, tally, values, line)
    inverse = p.empty(x.shape if with_inverse else (0,), torch.int64)
    if with_inverse:
        runs_so_far = p.empty((length,), tally.counts.dtype)
        compaction.running_totals(p, tally, runs_so_far)
        run = predecessor(p, runs_so_far, out=p.empty((length,), torch.int64) if order else flattened(inverse))
        if order:
            indexed.scatter(p, indexed.slices(flattened(inverse), 0, order), run, distinct=True)
    counts = p.empty((runs if with_counts else 0,), torch.int64)
    if with_counts:
        starts = p.empty((runs + 1,), torch.int64)
        compaction.coordinates(p, tally, view(starts, (runs, 1), (1, 1)))
        fill(p, starts.narrow(0, runs, 1), length)
        difference(p, starts.narrow(0, 1, runs), starts.narrow(0, 0, runs), out=counts)
    return values, inverse, counts
