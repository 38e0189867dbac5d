"""NVIDIA's ranking: a short list of tiles, and a model of their time.

The constants were fitted to bf16 products on an H200, by scripts/fit_gemm_costs.py. Other cards and dtypes
reuse them, with their own cores, shared memory and element sizes.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import torch

from tilewright.targets import Target
from tilewright.templates.gemm.config import GemmConfig
from tilewright.templates.gemm.problem import Grouping, Layout, Problem
from tilewright.templates.gemm.resources import depth_of_one, programs_per_core, step_count, tile_count, weight_matrices


class Tile(NamedTuple):
    """Its depth is in bytes, so that it serves every dtype."""

    rows: int
    columns: int
    depth: int
    warps: int
    stages: int
    persistent: bool


class Fit(NamedTuple):
    step: float = 1.0  # times what the formula gives
    start: float = 0.5  # microseconds


# Each tile is another compile, so these are the few that came within 1% of some 90 on average.
FITS = {
    Tile(128, 256, 128, 8, 4, True): Fit(0.973, 1.14),
    Tile(128, 128, 128, 4, 5, True): Fit(0.784, 1.27),
    Tile(64, 256, 128, 4, 4, True): Fit(0.612, 1.36),
    Tile(64, 128, 256, 4, 4, True): Fit(0.785, 1.35),
    Tile(64, 64, 256, 4, 6, True): Fit(0.977, 1.66),
    Tile(32, 64, 512, 4, 4, True): Fit(0.976, 1.71),
    Tile(16, 64, 512, 4, 5, True): Fit(0.785, 2.18),
    Tile(128, 128, 128, 4, 3, False): Fit(1.15, 0.495),
    Tile(128, 64, 128, 4, 4, False): Fit(1.3, 0.47),
    Tile(64, 64, 64, 4, 3, False): Fit(1.22, 0.0701),
    Tile(16, 64, 256, 4, 5, False): Fit(1.36, 0.899),
    Tile(16, 64, 128, 4, 3, False): Fit(1.23, 0.462),
    Tile(16, 16, 512, 2, 4, False): Fit(1.57, 2.41),
    Tile(1, 8, 1024, 4, 4, False): Fit(1.22, 1.35),
    Tile(1, 4, 2048, 4, 3, False): Fit(0.387, 1.39),
}
# Likewise each tile that is also split along K.
_SPLIT = {(128, 256, 128), (64, 64, 256), (16, 64, 256), (64, 64, 128), (16, 32, 256)}
# float32 and float64 pass through registers, and need smaller tiles.
_WIDE_TILES = [
    Tile(128, 128, 64, 8, 3, False),
    Tile(64, 64, 128, 4, 3, False),
    Tile(32, 32, 128, 4, 3, False),
    Tile(16, 32, 256, 4, 3, False),
    Tile(1, 4, 2048, 4, 3, False),
]


@dataclass
class Constants:
    """In microseconds, and in bytes or elements a microsecond."""

    launch: float = 4.68  # as a pair of events sees it
    memory_rate: float = 3.91e6
    write_share: float = 0.353  # the rest is still in L2 when the kernel ends
    chip_rate: float = 1.67e9  # at the power limit, in rows x columns x bytes of depth
    core_rate: float = 1.03e7
    feed_rate: float = 1.82e5  # into one core
    barrier: float = 0.0201
    latency: float = 0.736
    persistent_epilogue: float = 0.0103
    pointer_epilogue: float = 0.352
    store_rate: float = 4.43e4
    unaligned_load_rate: float = 1.23e4
    unaligned_latency: float = 0.583
    unaligned_store_rate: float = 1.12e4
    second_launch: float = 1.41
    partials_rate: float = 7.71e6
    split_latency: float = 0.167  # for each split that is added up
    copy_rate: float = 2.18e6
    overlap: float = 1.88  # the power of the norm in which the cores' time and the chip's limits combine


CONSTANTS = Constants()


def tiles(problem: Problem, target: Target) -> list[GemmConfig]:
    one_row = (
        (problem.m == 1 or problem.grouping is Grouping.CHOSEN)
        and problem.w is not Layout.LINE_MAJOR
        and problem.dtype.itemsize > 1
    )
    return [
        config
        for config in _configs(problem.dtype)
        if (one_row or config.block_m > 1) and (target.has_tma or not config.side_n)
    ]


@cache
def _configs(dtype: torch.dtype) -> list[GemmConfig]:
    return [
        GemmConfig(
            block_m=tile.rows,
            block_n=(block_n := 1 << tile.columns.bit_length() - 1),
            side_n=tile.columns - block_n,
            block_k=max(tile.depth // dtype.itemsize, 16),
            num_warps=tile.warps,
            num_stages=tile.stages,
            is_persistent=tile.persistent,
        )
        for tile in (FITS if dtype.itemsize <= 2 else _WIDE_TILES)
    ]


def middling(tiles: list[GemmConfig]) -> GemmConfig:
    return next(tile for tile in tiles if (tile.block_m, tile.block_n) == (64, 64))


def may_split(problem: Problem, tile: GemmConfig) -> bool:
    return (tile.block_m, tile.columns, tile.block_k * problem.dtype.itemsize) in _SPLIT


def cost(problem: Problem, config: GemmConfig, target: Target) -> dict[str, float]:
    """In microseconds."""
    c, size = CONSTANTS, problem.dtype.itemsize
    m, n, k, batch, splits = problem.m, problem.n, depth_of_one(problem), problem.batch, config.split_k
    rows, columns, depth = config.block_m, config.columns, config.block_k * size
    fit = FITS.get((rows, columns, depth, config.num_warps, config.num_stages, config.is_persistent), _UNFITTED)  # type: ignore[call-overload]
    unaligned_x, unaligned_w = problem.x is Layout.UNALIGNED, problem.w is Layout.UNALIGNED

    # One step of one program: how long it keeps a core busy, and how long it takes with the core to itself.
    work = rows * columns * depth * (_slowdown(problem) if rows > 1 else 1)
    scalars = 0 if config.realign else (unaligned_x * rows + unaligned_w * columns) * config.block_k
    busy = fit.step * (_norm(2, work / c.core_rate, (rows + columns) * depth / c.feed_rate) + c.barrier)
    if scalars:  # which no pipeline loads ahead
        busy += scalars / c.unaligned_load_rate
        alone = busy + c.unaligned_latency
    else:
        alone = _norm(2, busy, c.latency / max(config.num_stages - 1, 1))
    stored = (problem.accumulator if splits > 1 else problem.out_dtype).itemsize
    storing = (
        rows
        * columns
        / (1 + problem.gated)
        * (stored / c.store_rate if problem.out_aligned else 1 / c.unaligned_store_rate)
    )
    epilogue = storing + (c.persistent_epilogue if config.is_persistent else c.pointer_epilogue)

    # The busiest core takes its tiles in rounds of as many as fit on it together.
    tiles, steps = tile_count(problem, config) * splits, -(-step_count(problem, config) // splits)
    together = programs_per_core(problem, config, target)
    rounds, rest = divmod(-(-tiles // target.cores), together)
    shortest, each = steps * alone + epilogue, steps * busy + storing
    cores = rounds * max(shortest, together * each) + (max(shortest, rest * each) if rest else 0)

    moved = (
        batch * m * (k * size + c.write_share * n * problem.out_dtype.itemsize)
        + weight_matrices(problem) * n * k * problem.weight_bytes
    )
    kernel = _norm(c.overlap, cores, moved / c.memory_rate, tiles * steps * work / c.chip_rate)
    useful = min(batch * m * n * k / (rows * columns * config.block_k) * busy / target.cores, cores)
    costs = {
        "launch": c.launch + fit.start,
        "main loop": useful,
        "padding, idle cores and latency": cores - useful,
        "memory and power": kernel - cores,
    }
    if splits > 1:
        partials = 2 * batch * m * n * splits * stored
        costs["adding up the splits"] = c.second_launch + splits * c.split_latency + partials / c.partials_rate
    if config.realign:
        copied = 2 * (unaligned_x * batch * m + unaligned_w * (problem.groups or batch) * n) * k * size
        copies = unaligned_x + unaligned_w + problem.gathered
        costs["realigning"] = (
            copies * c.second_launch + copied / c.copy_rate + problem.gathered * m * k * size / c.memory_rate
        )
    return costs


_UNFITTED = Fit(1.2, 1.0)


def _slowdown(problem: Problem) -> float:
    """Of a byte of depth, against 16-bit operands. From the data sheet's rates; TF32 is rounded in registers."""
    if problem.dtype is torch.float32:
        return 2 if problem.low_precision else 8
    return 4 if problem.dtype is torch.float64 else 1


def _norm(power: float, a: float, b: float, c: float = 0) -> float:
    """A smooth maximum."""
    return (a**power + b**power + c**power) ** (1 / power)
