"""Reads the range of some integers on the host, where a result's size or an error depends on it."""

from __future__ import annotations

import torch
import triton
import triton.language as tl

from tilewright.core import Planner, Scalar, Spec
from tilewright.kernels import reduction
from tilewright.kernels.lang import states

_UNBOUNDED = tl.constexpr(2**63 - 1)


@triton.jit
def _negative_as_largest(values: tl.tuple, position: tl.tensor, params: tl.tuple) -> tl.tuple:
    (x,) = values
    return (tl.where(x < 0, _UNBOUNDED, x),)


def read_bound(p: Planner, x: Spec) -> int | None:
    """Returns the least n for which all of `x` is in [0, n), or None if there is none. It waits for the device."""
    largest, kind = p.empty((), torch.int64), reduction.Reduction(states.maximum, _negative_as_largest)
    start = (Scalar(0, torch.int64),)
    reduction.launch(p, kind, [largest], [x], range(len(x.shape)), (torch.int64,), start, any_order=True)
    value = p.read(largest)
    return value + 1 if value < _UNBOUNDED.value else None
