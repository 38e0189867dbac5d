"""cumsum and cumprod."""

from __future__ import annotations

from functools import partial

import torch

from tilewright.core import Decline, Planner, Spec, dtypes
from tilewright.kernels.lines import line_length
from tilewright.kernels.pointwise import Destination, forms
from tilewright.kernels.pointwise.formula import output_for, require_dtypes
from tilewright.kernels.scan import MAX_UNSPLIT_LENGTH, launch_scan

aten = torch.ops.aten


def _scan(product: bool, p: Planner, x: Spec, dim: int, dtype: torch.dtype | None, out: Destination = None) -> Spec:
    length = line_length(x, dim)
    result = output_for(p, out, x.shape, dtype or (x.dtype if x.dtype.is_floating_point else torch.int64), None)
    if dtype not in (None, result.dtype):
        raise Decline("the output's dtype is not the one asked for")
    require_dtypes([x], dtypes.ALL)
    require_dtypes([result], dtypes.NUMERIC)
    if numel := x.numel:
        one_pass = numel == length and x.dtype is result.dtype
        if p.policy.mode == "fast" and one_pass and length > MAX_UNSPLIT_LENGTH:
            raise Decline("PyTorch scans one long line in one pass, and we take two")
        launch_scan(p, x, result, dim, length, product)
    return result


forms(aten.cumsum, accumulates=True)(partial(_scan, False))
forms(aten.cumprod, accumulates=True)(partial(_scan, True))
