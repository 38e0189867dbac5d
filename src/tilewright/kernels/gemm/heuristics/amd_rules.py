"""AMD's ranking: the nearer a config is to what published rules give, the better. It has not been measured."""

from __future__ import annotations

from itertools import product
from math import log2

from tilewright.core import cdiv
from tilewright.kernels.gemm.config import GemmConfig
from tilewright.kernels.gemm.heuristics.resources import step_count, tile_count
from tilewright.kernels.gemm.problem import Problem
from tilewright.kernels.hints import next_power_of_2
from tilewright.targets import Target

_SIDES = (32, 64, 128, 256)
_STEPS_IN_A_SPLIT = 4  # at least
_THIN = 32  # rows of a tile that reads each weight about once, so that caching them is waste


def tiles(problem: Problem, target: Target) -> list[GemmConfig]:
    defaults = tuple(sorted((name, values[0]) for name, values in target.gemm.compiler_options.items()))
    shallow = problem.is_packed and target.warp_size == 32
    return [
        GemmConfig(
            block_m=rows,
            block_n=columns,
            block_k=32 if shallow else 128 // problem.dtype.itemsize,
            # Enough for each to have a matrix instruction, and then to keep the sums in registers.
            num_warps=2 if rows * columns <= 1024 else 4 if rows * columns <= 4096 else 8,
            num_stages=2,
            group_m=4,
            xcd_swizzle=target.gemm.chiplets,
            w_cache_modifier=".cg" if rows <= _THIN else None,
            compiler_options=defaults,
        )
        for rows, columns in product((16, *_SIDES), _SIDES)
        if _leaves_registers(rows, columns, problem, target)
    ]


def _leaves_registers(rows: int, columns: int, problem: Problem, target: Target) -> bool:
    """Whether registers are left for packed weights, a gate or groups. Larger tiles compile with spills."""
    if problem.is_packed:
        return rows <= 2 * target.warp_size and columns <= 128
    return rows * columns <= 128 * 256 or not (problem.gated or problem.groups)


def may_split(problem: Problem, tile: GemmConfig) -> bool:
    return True


def cost(problem: Problem, config: GemmConfig, target: Target) -> dict[str, float]:
    """A cost counts doublings away from the rules. The batch helps to fill the chip, and K is split last."""
    rows = _block_m(problem, target)
    row_tiles = problem.batch * cdiv(problem.m, rows)
    columns = min(next_power_of_2(max(row_tiles * problem.n // target.cores, 1)), next_power_of_2(problem.n or 1))
    columns = min(max(columns, _SIDES[0]), _SIDES[-1], target.gemm.largest_tile // rows)
    splits = min(target.cores // max(tile_count(problem, config), 1), step_count(problem, config) // _STEPS_IN_A_SPLIT)
    return {
        "block_m is further from the rule": 1.25 * abs(log2(config.block_m / rows)),
        "block_n is further from the rule": abs(log2(config.block_n / columns)),
        "split_k is further from the rule": 0.25 * abs(log2(config.split_k / max(splits, 1))),
    }


def _block_m(problem: Problem, target: Target) -> int:
    tallest = 256 if target.gemm.largest_tile >= 256 * 256 else 128
    if problem.m >= 512 and problem.n * problem.batch >= 2048:
        return tallest
    if problem.m >= 512:
        return tallest // 2
    return min(next_power_of_2(max(problem.m, 16)), 64)
