"""When packed weights are written out in full before their product."""

from __future__ import annotations

from tilewright.core.policy import Pins
from tilewright.kernels.gemm.heuristics import hopper_choices
from tilewright.kernels.gemm.problem import Grouping, Problem
from tilewright.targets import Target

# Rows for each matrix. At the first, the copy takes no more than a few times the memory of x and the result.
_ROWS_FOR_PORTABLE, _ROWS_FOR_GLUON = 256, 4096


def is_worth_unpacking(problem: Problem, target: Target, pins: Pins, batch_invariant: bool) -> bool:
    """A caller who pins a field means the kernel that decodes."""
    if batch_invariant or problem.grouping is Grouping.CHOSEN or dict(pins).keys() - {"fused_scatter"}:
        return False
    rows = _ROWS_FOR_PORTABLE if hopper_choices.against_product(problem, target) else _ROWS_FOR_GLUON
    return problem.m >= rows * (problem.groups or 1)
