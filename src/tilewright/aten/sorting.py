"""sort, and what topk shares with it."""

from __future__ import annotations

import torch

from tilewright.core import Decline, Planner, Spec, dtypes, op
from tilewright.core.layout import like_strides
from tilewright.core.spec import Shape
from tilewright.kernels.lines import line_length, lines_along
from tilewright.kernels.pointwise.formula import output_for, require_dtypes
from tilewright.kernels.sort import launch_sort

aten = torch.ops.aten

# A network does log² work for each element, and PyTorch's radix sort a fixed amount.
LONGEST_FAST_SORT = 512
_LONGEST_LINE = 2**30  # positions are 32-bit


def require_quick_sort(p: Planner, length: int) -> None:
    if p.policy.mode == "fast" and length > LONGEST_FAST_SORT:
        raise Decline("PyTorch is quicker at sorting long lines")


def ordered_results(
    p: Planner, x: Spec, length: int, shape: Shape, strides: Shape | None, values: Spec | None, indices: Spec | None
) -> tuple[Spec, Spec]:
    require_dtypes([x], dtypes.NUMERIC)
    if length > _LONGEST_LINE:
        raise Decline("the line is too long")
    values = output_for(p, values, shape, x.dtype, strides)
    indices = output_for(p, indices, shape, torch.int64, strides)
    if values.dtype is not x.dtype or indices.dtype is not torch.int64:
        raise Decline("an output's dtype is not the result's")
    return values, indices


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
    require_quick_sort(p, length)
    results = ordered_results(p, x, length, x.shape, like_strides(x), values, indices)
    if x.numel:
        lines, operands = lines_along(dim, (x, *results))
        launch_sort(p, lines, operands[0], (operands[1], operands[2]), length, length, descending)
    return results
