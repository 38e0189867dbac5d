"""_grouped_mm: a product for each group of rows, of columns or of K."""

from __future__ import annotations

import torch

from tilewright.aten.products import product_op
from tilewright.core import Decline, Planner, Spec, cdiv
from tilewright.core.dtypes import HALVES
from tilewright.core.spec import ALIGNMENT
from tilewright.kernels import gemm
from tilewright.kernels.gemm import Grouping, Groups
from tilewright.kernels.gemm.matrices import as_matrices, transposed
from tilewright.kernels.pointwise.formula import require_dtypes

_CUTLASS_GROUP_LIMIT = 1024


@product_op(torch.ops.aten._grouped_mm.default)
def grouped_mm(p: Planner, x: Spec, w: Spec, ends: Spec | None, bias: Spec | None, dtype: torch.dtype | None) -> Spec:
    """As in PyTorch, what lies past the last end is not written."""
    require_dtypes([x], frozenset({*HALVES, torch.float32}))
    if w.dtype is not x.dtype or dtype not in (None, x.dtype) or bias:
        raise Decline("PyTorch refuses a bias, and dtypes that differ")
    count = _group_count(x, w, ends)
    if not all([_has_accepted_layout(p, operand) for operand in (x, w)]):
        raise Decline("PyTorch refuses operands whose rows or columns do not start on 16-byte boundaries")
    if count >= _CUTLASS_GROUP_LIMIT and x.dtype is torch.bfloat16 and p.target.device_type != "cpu":
        raise Decline("PyTorch's bfloat16 kernel limits the number of groups")

    batch = (count,) if len(x.shape) == len(w.shape) else ()
    result = _result(p, (*batch, x.shape[-2], w.shape[-1]), x.dtype)
    out, left, right = as_matrices(result), as_matrices(x), transposed(as_matrices(w))
    if len(x.shape) > len(w.shape):  # ragged columns are the ragged rows of the transposed product
        out, left, right = transposed(out), right, left
    groups = ends and Groups(Grouping.DEPTH if batch else Grouping.ROWS, ends)
    gemm.launch(p, [out], left, [right], gemm.PLAIN, groups=groups)
    return result


def _group_count(x: Spec, w: Spec, ends: Spec | None) -> int:
    ranks = {len(x.shape), len(w.shape)}
    if not ranks <= {2, 3} or x.shape[-1] != w.shape[-2]:
        raise Decline("the shapes cannot be multiplied")
    if (2 in ranks) != bool(ends) or (ends and (len(ends.shape), ends.dtype) != (1, torch.int32)):
        raise Decline("a 2-D operand, and nothing else, takes a vector of int32 offsets")
    count, *others = {tensor.shape[0] for tensor in (x, w, ends) if tensor and len(tensor.shape) != 2}
    if others or not count:
        raise Decline("the numbers of groups differ, or are zero")
    return count


def _has_accepted_layout(p: Planner, x: Spec) -> bool:
    (rows, columns), (down, across) = x.shape[-2:], x.strides[-2:]
    if down == 1 and across >= max(rows, 1):
        step = across
    elif across == 1 and down >= max(columns, 1):
        step = down
    else:
        return False
    return step * x.dtype.itemsize % ALIGNMENT == 0 and (x.aligned or p.target.device_type == "cpu")


def _result(p: Planner, shape: tuple[int, ...], dtype: torch.dtype) -> Spec:
    """PyTorch pads the rows for TMA, except on ROCm."""
    if p.target.backend == "hip":
        return p.empty(shape, dtype)
    vector = ALIGNMENT // dtype.itemsize
    row = cdiv(shape[-1], vector) * vector
    return p.empty(shape, dtype, (shape[-2] * row, row, 1)[-len(shape) :])
