"""When packed weights are written out in full before their product."""

from __future__ import annotations

from tilewright.core.policy import Pins
from tilewright.kernels.gemm.heuristics import hopper_choices
from tilewright.kernels.gemm.problem import Grouping, Problem
from tilewright.targets import Target

_ROWS_FOR_PORTABLE, _ROWS_FOR_GLUON = 256, 4096  # for each matrix
# The copy may have so many elements, or so many times those of x and the result.
_SMALL_COPY, _MOST_GROWTH = 2**28, 2


def is_worth_unpacking(problem: Problem, target: Target, pins: Pins, batch_invariant: bool) -> bool:
    """A caller who pins a field means the kernel that decodes."""
    if batch_invariant or problem.grouping is Grouping.CHOSEN or dict(pins).keys() - {"fused_scatter"}:
        return False
    (m, n, k), matrices = problem[:3], problem.groups or 1
    rows = _ROWS_FOR_PORTABLE if hopper_choices.against_product(problem, target) else _ROWS_FOR_GLUON
    copied = matrices * n * k
    return m >= rows * matrices and (copied <= _SMALL_COPY or copied <= _MOST_GROWTH * m * (n + k))
