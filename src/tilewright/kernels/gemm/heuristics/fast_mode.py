"""The classes of product that fast mode takes from the vendor's library. It keeps the rest.

On Hopper, aligned products of many rows are level with cuBLAS on average, and some are a seventh slower.
"""

from __future__ import annotations

from math import inf

from tilewright.core.dtypes import HALVES
from tilewright.kernels.gemm.heuristics.nvidia_costs import least_cost_ns
from tilewright.kernels.gemm.heuristics.ranking import Ranking
from tilewright.kernels.gemm.problem import Layout, Problem
from tilewright.targets import Target

_DECODING_ROWS = 64
# Predicted nanoseconds. Below this, PyTorch's call takes the host longer than our kernel takes the GPU.
_HOST_BOUND = 14_000
_TINY = 7_500  # with more rows or another dtype, our kernel is the slower one sooner
_LONG = 20_000
_STREAMED_DEPTH = 768  # a K that fills most of the loads of the tiles for a single row
_VENDORS_CLASS = "cuBLAS is at least as quick on this class of product"


def why_not(problem: Problem, ranking: Ranking, target: Target) -> str | None:
    """Why PyTorch should take the product, or None if ours is quicker with host time counted."""
    if ranking.winner:
        return None if ranking.winner.beats_stock else "PyTorch was quicker when this product was tuned"
    if reason := why_never(problem, target):
        return reason
    wins = target.interpreted or problem.groups or _wins(problem, 1000 * ranking.candidates[0].total)
    return None if wins else _VENDORS_CLASS


def why_never(problem: Problem, target: Target) -> str | None:
    """The reasons that need no ranking of the configs, for a product that was not tuned."""
    if target.interpreted:
        return None
    if not target.gemm.measured:
        return "products have not been timed on this architecture; `tilewright tune` does that"
    if problem.groups:
        return None if problem.aligned and problem.out_aligned else "PyTorch's grouped product needs no copy here"
    # Ours wins below one time or above another, so these two extremes decide most products.
    return None if _wins(problem, least_cost_ns(problem)) or _wins(problem, inf) else _VENDORS_CLASS


def _wins(problem: Problem, time: float) -> bool:
    half = problem.dtype in HALVES
    if time <= (_HOST_BOUND if half and problem.m <= _DECODING_ROWS else _TINY):
        return True
    return half and (_is_good_for_one_row(problem, time) or _slows_cublas(problem, time))


def _is_good_for_one_row(problem: Problem, time: float) -> bool:
    streams = time <= _LONG or problem.k >= _STREAMED_DEPTH
    return problem.m == problem.batch == 1 and problem.w is Layout.K_MAJOR and streams


def _slows_cublas(problem: Problem, time: float) -> bool:
    """Rows that are not whole vectors send it to kernels for older chips, and odd ones to its slowest."""
    if not problem.out_aligned and problem.m > 1 and problem.n > 1 and problem.n % 8:
        return problem.n % 2 == 1 or time > _LONG
    return not problem.aligned and problem.k % 2 == 1 and (problem.batch == 1 or problem.n <= 128)
