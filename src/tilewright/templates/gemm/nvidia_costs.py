from __future__ import annotations

from tilewright.targets import Target
from tilewright.templates.gemm.config import GemmConfig
from tilewright.templates.gemm.problem import Problem
from tilewright.templates.gemm.resources import step_count, tile_count


def tiles(problem: Problem, target: Target) -> list[GemmConfig]:
    return [
        GemmConfig(
            block_m=m, block_n=n, block_k=k // problem.dtype.itemsize, num_warps=w, num_stages=s, is_persistent=t
        )
        for m, n, k, w, s, t in [
            (16, 32, 512, 4, 5, False),
            (64, 64, 128, 4, 4, False),
            (128, 128, 128, 4, 4, True),
            (128, 256, 128, 8, 3, True),
        ]
    ]


def middling(tiles: list[GemmConfig]) -> GemmConfig:
    return next(tile for tile in tiles if (tile.block_m, tile.block_n) == (64, 64))


def cost(problem: Problem, config: GemmConfig, target: Target) -> dict[str, float]:
    waves = -(-tile_count(problem, config) * config.split_k // target.cores)
    return {
        "x": waves
        * step_count(problem, config)
        * config.block_k
        / config.split_k
        * (config.block_m + config.block_n)
        / 1e5
        + 3 * (config.split_k > 1)
    }
