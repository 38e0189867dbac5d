"""sort and topk. Both are stable, and topk's result is always sorted."""

from __future__ import annotations

import torch

from tilewright.core import Decline, Planner, Spec, dtypes, op
from tilewright.core.layout import like_strides
from tilewright.core.spec import Shape
from tilewright.kernels.hints import next_power_of_2
from tilewright.kernels.lines import line_length, lines_along
from tilewright.kernels.pointwise.copying import as_bits
from tilewright.kernels.pointwise.formula import require_dtypes, result_for
from tilewright.kernels.sort import MAX_LENGTH, launch_sort, sort_along
from tilewright.kernels.sorting_network import Sorted
from tilewright.kernels.topk import MAX_SELECT_K, launch_rounds, select_top

aten = torch.ops.aten

_MAX_FAST_PORTABLE_LENGTH = 512
# PyTorch reads its keys once in each pass and we read them twice, which tells once they are far too many for L2.
_MAX_FAST_LENGTH, _MAX_FAST_64_BIT_LENGTH = 2**25, 2**22
_MAX_SORTED_FOR_FEW = 2**23  # elements that fast mode sorts for a topk that keeps under a quarter of them
# topk extracts a small k from a short line one element at a time, and sorts a line that is very short or mostly kept.
# Otherwise it finds the top k by radix select, and sorts only those.
_MAX_ROUNDS, _MAX_ROUNDS_LENGTH = 16, 1024
_MAX_FULL_SORT_LENGTH = 128


def _require_fast_sort(p: Planner, x: Spec, length: int) -> None:
    longest = _MAX_FAST_64_BIT_LENGTH if x.dtype.itemsize == 8 else _MAX_FAST_LENGTH
    if p.policy.mode == "fast" and length > (longest if p.target.has_ptx else _MAX_FAST_PORTABLE_LENGTH):
        raise Decline("PyTorch is quicker at sorting long lines")


def _values_and_indices(
    p: Planner, x: Spec, length: int, shape: Shape, strides: Shape | None, values: Spec | None, indices: Spec | None
) -> tuple[Spec, Spec]:
    if length > MAX_LENGTH:
        raise Decline("the line is too long")
    return result_for(p, values, shape, x.dtype, strides), result_for(p, indices, shape, torch.int64, strides)


# PyTorch's overloads without `stable` only call these two.
@op(aten.sort.stable, aten.sort.values_stable)
def sort(
    p: Planner,
    x: Spec,
    stable: bool | None,
    dim: int,
    descending: bool,
    values: Spec | None = None,
    indices: Spec | None = None,
) -> tuple[Spec, Spec]:
    if stable is None:
        raise Decline("stable is None")
    length = line_length(x, dim)
    _require_fast_sort(p, x, length)
    results = _values_and_indices(p, x, length, x.shape, like_strides(x), values, indices)
    if x.numel:
        keys, elements = (as_bits(y) if y.dtype is torch.bool else y for y in (x, results[0]))
        sort_along(p, keys, dim, elements, results[1], descending)
    return results


@op(aten.topk.default, aten.topk.values)
def topk(
    p: Planner,
    x: Spec,
    k: int,
    dim: int,
    largest: bool,
    is_sorted: bool,
    values: Spec | None = None,
    indices: Spec | None = None,
) -> tuple[Spec, Spec]:
    require_dtypes([x], dtypes.NUMERIC)
    length = line_length(x, dim)
    if not 0 <= k <= length or not (k or x.shape):
        raise Decline("k is out of range")
    shape = list(x.shape)
    if shape:
        shape[dim] = k
    results = _values_and_indices(p, x, length, tuple(shape), None, values, indices)
    if 0 in shape:
        return results
    lines, (source, *views) = lines_along(dim, (x, *results))
    out = Sorted(*views)
    if k <= _MAX_ROUNDS and length <= _MAX_ROUNDS_LENGTH:
        launch_rounds(p, lines, source, out, length, k, largest)
    elif length <= max(_MAX_FULL_SORT_LENGTH, next_power_of_2(k)) or k > MAX_SELECT_K:
        _require_fast_sort(p, x, length)
        keeps_few = 4 * k < length and x.numel > _MAX_SORTED_FOR_FEW
        if p.policy.mode == "fast" and k > MAX_SELECT_K and (keeps_few or not is_sorted):
            raise Decline("PyTorch selects so many elements without sorting the whole line")
        sort_along(p, x, dim, *results, largest)
    else:
        _require_fast_sort(p, x, k)
        launch_sort(p, lines, source, out, k, k, largest, select_top(p, lines, source, length, k, largest))
    return results
