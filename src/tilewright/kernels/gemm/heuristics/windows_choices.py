"""The configs of a convolution's implicit GEMM. Only the pipeline of loads by pointer reads windows."""

from __future__ import annotations

from dataclasses import replace

from tilewright.core import cdiv
from tilewright.core.dtypes import HALVES
from tilewright.kernels.gemm.config import GemmConfig
from tilewright.kernels.gemm.heuristics.ranking import rank
from tilewright.kernels.gemm.heuristics.resources import programs_per_sm, step_count, tile_count
from tilewright.kernels.gemm.problem import Layout, Problem
from tilewright.kernels.hints import next_power_of_2
from tilewright.targets import Target

_BY_POINTER = (("is_persistent", False), ("warp_specialized", False))
_LEAST_STEPS = 4  # in a split


def _tile(rows: int, columns: int, warps: int, stages: int) -> GemmConfig:
    return GemmConfig(block_m=rows, block_n=columns, block_k=64, num_warps=warps, num_stages=stages)


# Timed on an H100 over ResNet-50's layers. Addresses cost more than in a plain product, so tiles have more warps.
_NARROW, _SQUARE, _WIDE = _tile(128, 64, 4, 3), _tile(128, 128, 8, 3), _tile(128, 256, 8, 4)
_SMALL, _TALL = _tile(64, 64, 4, 4), _tile(256, 128, 8, 4)


def configs(problem: Problem, target: Target, batch_invariant: bool) -> list[GemmConfig]:
    """The best first."""
    ranked = rank(
        problem._replace(m=_coarse(problem.m), k=_coarse(problem.k)), target, _BY_POINTER, batch_invariant
    ).candidates
    others = [config for config, _ in ranked if config.block_m > 1]
    if not target.gemm.measured or problem.dtype not in HALVES or problem.batch > 1:
        return others
    if problem.x is Layout.LINE_MAJOR:
        return [_over_pixels(problem, target), *others]
    tile = _NARROW if problem.n <= _NARROW.block_n else _SQUARE
    if problem.n % _WIDE.block_n == 0 and 3 * tile_count(problem, _WIDE) >= 2 * target.cores:
        tile = _WIDE
    return [tile, *others] if 3 * tile_count(problem, tile) >= 2 * target.cores else others


def _over_pixels(problem: Problem, target: Target) -> GemmConfig:
    """A weight's gradient has few tiles and a long K, which is split to fill one wave."""
    tile = _SMALL if problem.m <= _SMALL.block_m else _SQUARE if problem.m < _TALL.block_m else _TALL
    steps, room = step_count(problem, tile), target.cores * programs_per_sm(problem, tile, target)
    splits = max(min(room // tile_count(problem, tile), steps // _LEAST_STEPS), 1)
    return replace(tile, split_k=cdiv(steps, cdiv(steps, splits)))


def _coarse(side: int) -> int:
    """A side may count pixels, and each ranking needs a general plan of its own."""
    return side if side <= 64 else next_power_of_2(side)
