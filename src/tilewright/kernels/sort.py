"""Stable sorts: by a network for short lines, and by radix for the rest."""

from __future__ import annotations

from tilewright.core import Planner, Spec
from tilewright.core.layout import strides_in_order
from tilewright.kernels.lines import Lines, LineView, line_length, lines_along
from tilewright.kernels.pointwise.copying import copy_bits
from tilewright.kernels.radix_sort import planning as radix
from tilewright.kernels.sorting_network import Sorted, sort_by_network

MAX_LENGTH = 2**30  # positions are 32-bit
# A network does O(log² n) work for each element, and a radix sort a constant amount, which is large without PTX.
_MAX_NETWORK, _MAX_PORTABLE_NETWORK = 256, 1024


def launch_sort(
    p: Planner,
    lines: Lines,
    x: LineView,
    out: Sorted,
    length: int,
    kept: int,
    descending: bool,
    subset: LineView | tuple[()] = (),
    bits: int | None = None,
) -> None:
    """Sorts each line, or the `length` positions of it that `subset` lists, and stores the first `kept` results.

    A subset must fit in one tile. `bits` promises that the values are integers in [0, 2**bits), which saves passes.
    """
    bits = bits or 8 * x.base.dtype.itemsize
    if length <= (_MAX_NETWORK if p.target.has_ptx else _MAX_PORTABLE_NETWORK):
        sort_by_network(p, lines, x, out, length, kept, descending, subset)
    elif length <= radix.MAX_TILE:
        radix.sort_in_one_tile(p, lines, x, out, length, kept, descending, bits, subset)
    else:
        radix.sort_in_passes(p, lines, x, out, length, kept, descending, bits)


def sort_along(
    p: Planner, x: Spec, dim: int, values: Spec, indices: Spec, descending: bool, bits: int | None = None
) -> None:
    """Stores as many of each line's first results as `values` has room for. The tensors must not be empty."""
    length, kept, results = line_length(x, dim), line_length(values, dim), [values, indices]
    written = results
    if length > _MAX_NETWORK and x.numel > length:  # a transposing copy costs less than accesses that do not coalesce
        x = x if x.strides[dim] == 1 else copy_bits(p, _with_dense_lines(p, x, dim), x)
        written = [y if y.strides[dim] == 1 else _with_dense_lines(p, y, dim) for y in results]
    lines, (source, *out) = lines_along(dim, (x, *written))
    launch_sort(p, lines, source, Sorted(*out), length, kept, descending, bits=bits)
    for result, buffer in zip(results, written):
        if buffer is not result:
            copy_bits(p, result, buffer)


def _with_dense_lines(p: Planner, like: Spec, dim: int) -> Spec:
    dim %= len(like.shape)
    order = [dim, *[other for other in reversed(range(len(like.shape))) if other != dim]]
    return p.empty(like.shape, like.dtype, strides_in_order(like.shape, order))
