"""NVIDIA's ranking: a short list of tiles, and a model of their time.

The constants were fitted to bf16 products on an H200 by scripts/fit_gemm_costs.py, and the tiles of 64 rows or more
on an H100 too. Other cards and dtypes reuse them, with their own SM count, shared memory and element sizes.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import lru_cache
from math import ceil
from typing import NamedTuple

import torch

from tilewright.core import cdiv
from tilewright.core.sizes import maximum
from tilewright.kernels.gemm.config import GemmConfig
from tilewright.kernels.gemm.heuristics.resources import (
    k_per_matrix,
    one_row_vector,
    programs_per_sm,
    step_count,
    tile_count,
    transposed_operands,
    weight_matrices,
)
from tilewright.kernels.gemm.problem import Grouping, Layout, Problem
from tilewright.kernels.hints import register_budget
from tilewright.targets import Target


class CandidateTile(NamedTuple):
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
    CandidateTile(128, 256, 128, 8, 4, True): Fit(0.983, 1.37),
    CandidateTile(128, 128, 128, 4, 5, True): Fit(0.836, 1.57),
    CandidateTile(64, 256, 128, 4, 4, True): Fit(0.729, 1.47),
    CandidateTile(64, 128, 256, 4, 4, True): Fit(0.913, 1.44),
    CandidateTile(64, 64, 256, 4, 6, True): Fit(1.03, 1.75),
    CandidateTile(32, 128, 256, 4, 4, True): Fit(0.175, 1.83),
    CandidateTile(32, 64, 512, 4, 4, True): Fit(1.22, 1.55),
    CandidateTile(16, 64, 512, 4, 5, True): Fit(1.12, 2.04),
    CandidateTile(128, 128, 128, 4, 3, False): Fit(1.23, 0.724),
    CandidateTile(128, 64, 128, 4, 4, False): Fit(1.44, 0.537),
    CandidateTile(64, 64, 64, 4, 3, False): Fit(1.52, 0.0846),
    CandidateTile(16, 64, 256, 4, 5, False): Fit(1.72, 0.884),
    CandidateTile(16, 64, 128, 4, 3, False): Fit(1.6, 0.451),
    CandidateTile(16, 16, 512, 2, 4, False): Fit(1.98, 2.37),
    # These two were fitted apart, to 13 single-row products and experts layers.
    CandidateTile(1, 4, 4096, 4, 1, False): Fit(1.0, 0.75),
    CandidateTile(1, 2, 2048, 1, 1, False): Fit(0.75, 0.75),
}
# A tile that is split along K is another compile too, so only these are.
_SPLIT = {(128, 256, 128), (64, 64, 256), (16, 64, 256), (64, 64, 128), (16, 32, 256)}
# This tile's fit holds only while it is memory-bound. With several along M, it is a quarter slower than 64 x 64.
_STREAMING = (32, 128, True)
# float32 and float64 pass through registers, and need smaller tiles.
_WIDE_TILES = [
    CandidateTile(128, 128, 128, 8, 3, False),
    CandidateTile(64, 64, 128, 4, 3, False),
    CandidateTile(32, 32, 128, 4, 3, False),
    CandidateTile(16, 32, 256, 4, 3, False),
    CandidateTile(1, 4, 4096, 4, 1, False),
]
_PACKED_TILES = [
    CandidateTile(128, 128, 128, 4, 3, False),
    CandidateTile(64, 128, 256, 8, 3, False),
    CandidateTile(64, 64, 256, 4, 3, False),
    CandidateTile(32, 128, 256, 4, 3, False),
    CandidateTile(16, 128, 256, 4, 3, False),
    CandidateTile(16, 64, 256, 4, 4, False),
    CandidateTile(1, 4, 2048, 1, 1, False),
]
# Register limits for a thread.
_FOUR_PER_SM = 128  # decoding stalls at every step, which a fourth program on the SM hides
_LOADS_TOGETHER = 128  # without it, ptxas saves registers by waiting for some loads before issuing the rest


@dataclass
class Constants:
    """In microseconds, and in bytes or elements a microsecond."""

    launch: float = 4.7  # as measured between two CUDA events
    memory_rate: float = 4.03e6
    write_share: float = 0.341  # the rest is still in L2 when the kernel ends
    chip_rate: float = 1.53e9  # at the power limit, in rows x columns x bytes of depth
    sm_rate: float = 9.72e6
    feed_rate: float = 2.21e5  # into one SM
    barrier: float = 0.0193
    latency: float = 0.749
    persistent_epilogue: float = 0.0016
    pointer_epilogue: float = 0.332
    store_rate: float = 4.02e4
    unaligned_load_rate: float = 1.21e4
    unaligned_latency: float = 0.652
    unaligned_store_rate: float = 1.12e4
    second_launch: float = 1.73
    partials_rate: float = 8.02e6
    split_latency: float = 0.158  # for each split that is added up
    copy_rate: float = 2.24e6
    locating: float = 0.237  # to find a ragged tile's group
    overlap: float = 2.11  # the power of the norm in which the SMs' time and the chip's limits combine


CONSTANTS = Constants()
_UNFITTED, _ONE_PACKED_ROW = Fit(1.2, 1.0), Fit(0.1, 0.0)
_DECODE_RATE = 5e4  # packed weights a microsecond, on one SM
_ONE_ROW_DECODE_RATE = 1e5  # the one-row kernel has no barriers
_GATHERING = 1.03  # a step of a persistent kernel that loads x by pointer, against one by TMA


def tiles(problem: Problem, target: Target) -> list[GemmConfig]:
    packed, single = problem.is_packed, problem.m == 1 or problem.grouping is Grouping.CHOSEN
    tallest = 16 if problem.grouping is Grouping.CHOSEN else 256  # each of its tiles holds a single row
    configs = [c for c in _configs(problem.dtype, packed, target) if c.block_m <= tallest]
    if not problem.groups and problem.m > _STREAMING[0]:
        configs = [c for c in configs if (c.block_m, c.block_n, c.is_persistent) != _STREAMING]
    by_words = (
        packed and problem.packing.bits == 4 and problem.w is Layout.K_MAJOR and target.gemm.instruction_rows > 16
    )
    if by_words and problem.dtype is torch.bfloat16:
        budget = register_budget(target, _FOUR_PER_SM)
        configs = [replace(c, compiler_options=budget) if c.block_m == 16 else c for c in configs]
    if not single or problem.w is Layout.LINE_MAJOR or problem.dtype.itemsize == 1:
        return [c for c in configs if c.block_m > 1]
    return [c for c in configs if c.block_m > 1 or not packed or one_row_vector(problem, c) > 1]


@lru_cache(maxsize=64)
def _configs(dtype: torch.dtype, packed: bool, target: Target) -> list[GemmConfig]:
    return [
        GemmConfig(
            block_m=tile.rows,
            block_n=tile.columns,
            block_k=max(tile.depth // dtype.itemsize, 16),
            num_warps=tile.warps,
            num_stages=tile.stages,
            is_persistent=tile.persistent,
            compiler_options=register_budget(target, _LOADS_TOGETHER) if tile.rows == tile.warps == 1 else (),
        )
        for tile in (_WIDE_TILES if dtype.itemsize > 2 else _PACKED_TILES if packed else FITS)
    ]


def may_split(problem: Problem, tile: GemmConfig) -> bool:
    packed = problem.is_packed
    return (
        tile.block_m == 16 if packed else (tile.block_m, tile.block_n, tile.block_k * problem.dtype.itemsize) in _SPLIT
    )


def cost(problem: Problem, config: GemmConfig, target: Target) -> dict[str, float]:
    """In microseconds."""
    c, size = CONSTANTS, problem.dtype.itemsize
    m, n, k, batch, splits = problem.m, problem.n, k_per_matrix(problem), problem.batch, config.split_k
    rows, columns, depth = config.block_m, config.block_n, config.block_k * size
    fit = FITS.get((rows, columns, depth, config.num_warps, config.num_stages, config.is_persistent), _UNFITTED)  # type: ignore[call-overload]
    if rows == 1 and problem.is_packed:
        fit = _ONE_PACKED_ROW
    unaligned_x, unaligned_w = problem.x is Layout.UNALIGNED, problem.w is Layout.UNALIGNED

    # One step of one program: how long it keeps an SM busy, and how long it takes with the SM to itself.
    work = rows * columns * depth * (_slowdown(problem) if rows > 1 else 1)
    scalars = 0 if config.realign else (unaligned_x * rows + unaligned_w * columns) * config.block_k
    busy = fit.step * (smooth_max(2, work / c.sm_rate, (rows + columns) * depth / c.feed_rate) + c.barrier)
    if problem.is_packed:
        busy += columns * config.block_k / (_DECODE_RATE if rows > 1 else _ONE_ROW_DECODE_RATE)
    elif problem.gathered and config.is_persistent and not config.realign:
        busy *= _GATHERING
    if scalars:  # which no pipeline loads ahead
        busy += scalars / c.unaligned_load_rate
        alone = busy + c.unaligned_latency
    else:
        alone = smooth_max(2, busy, c.latency / max(config.num_stages - 1, 1))
    stored = (problem.accumulator if splits > 1 else problem.out_dtype).itemsize
    store_time = stored / c.store_rate if problem.out_aligned else 1 / c.unaligned_store_rate
    storing = rows * columns / (1 + problem.gated) * store_time
    epilogue = storing + (c.persistent_epilogue if config.is_persistent else c.pointer_epilogue)
    epilogue += c.locating if problem.groups else 0

    # The busiest SM takes its tiles in rounds of as many as fit on it together.
    tiles, steps = tile_count(problem, config) * splits, cdiv(step_count(problem, config), splits)
    together = programs_per_sm(problem, config, target)
    rounds, rest = divmod(cdiv(tiles, target.cores), together)
    shortest, each = steps * alone + epilogue, steps * busy + storing
    sm_time = rounds * max(shortest, together * each) + (max(shortest, rest * each) if rest else 0)

    kernel = smooth_max(c.overlap, sm_time, memory_time(problem), tiles * steps * work / c.chip_rate)
    useful = min(batch * m * n * k / (rows * columns * config.block_k) * busy / target.cores, sm_time)
    costs = {
        "launch": c.launch + fit.start,
        "main loop": useful,
        "padding, idle SMs and latency": sm_time - useful,
        "memory and power": kernel - sm_time,
    }
    if splits > 1:
        partials = 2 * batch * m * n * splits * stored
        costs["adding up the splits"] = c.second_launch + splits * c.split_latency + partials / c.partials_rate
    if config.realign:
        costs["realigning"] = copy_time(problem, unaligned_x, unaligned_w)
    elif any(turned := transposed_operands(problem, config, target)):
        costs["transposing"] = copy_time(problem, *turned)
    return costs


def copy_time(problem: Problem, of_x: bool, of_w: bool) -> float:
    """Returns the time to copy these operands, and to gather x's rows if they come through an index."""
    c, line = CONSTANTS, k_per_matrix(problem) * problem.dtype.itemsize
    copied = 2 * line * (of_x * problem.batch * problem.m + of_w * (problem.groups or problem.batch) * problem.n)
    gathered = problem.gathered * problem.m * line
    return (of_x + of_w + problem.gathered) * c.second_launch + copied / c.copy_rate + gathered / c.memory_rate


def least_cost_ns(problem: Problem) -> int:
    """No config of a product without groups costs less: this is the launch, and the chip's own limits.

    It is in integers, so that one general plan can decline a product of any large size.
    """
    c, (m, n, k), size = CONSTANTS, problem[:3], problem.dtype.itemsize
    work = problem.batch * m * n * k * size * (int(_slowdown(problem)) if m > 1 and not problem.low_precision else 1)
    read = problem.batch * k * (m * size + n * int(problem.weight_bytes))
    return int(1000 * c.launch) + maximum(work // ceil(c.chip_rate / 1000), read // ceil(c.memory_rate / 1000))


def memory_time(problem: Problem) -> float:
    c, m, n, k = CONSTANTS, problem.m, problem.n, k_per_matrix(problem)
    rows = problem.batch * m * (k * problem.dtype.itemsize + c.write_share * n * problem.out_dtype.itemsize)
    return (rows + weight_matrices(problem) * n * k * problem.weight_bytes) / c.memory_rate


def _slowdown(problem: Problem) -> float:
    """The cost of a byte of K relative to 16-bit operands. TF32 passes through registers, and fp8 is promoted there."""
    if problem.dtype is torch.float32:
        return 8 if not problem.low_precision else 5 if Layout.LINE_MAJOR in (problem.x, problem.w) else 2
    if problem.is_exact_fp8:
        return 1.4
    return 4 if problem.dtype is torch.float64 else 1


def smooth_max(power: float, a: float, b: float, c: float = 0) -> float:
    return (a**power + b**power + c**power) ** (1 / power)
