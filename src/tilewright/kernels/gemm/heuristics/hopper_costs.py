"""The Gluon kernel's tiles, and a model of their time. scripts/fit_gemm_costs.py fits it with the portable kernel's."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Flag, auto
from typing import NamedTuple

from tilewright.core import cdiv
from tilewright.kernels.gemm.config import GemmConfig
from tilewright.kernels.gemm.heuristics import nvidia_costs
from tilewright.kernels.gemm.heuristics.nvidia_costs import memory_time, smooth_max
from tilewright.kernels.gemm.heuristics.resources import expected_row_tiles, step_count, tile_count
from tilewright.kernels.gemm.hopper.geometry import WARPGROUP_LINES, Shares, geometry_of, shares_for
from tilewright.kernels.gemm.problem import Layout, Problem
from tilewright.targets import Target


class Tile(NamedTuple):
    rows: int
    columns: int
    depth: int  # in bytes, so that it serves every dtype
    stages: int


class Use(Flag):
    """Each use of a tile is another compile."""

    PLAIN = 0
    FUSED = auto()  # with a gate or groups too
    SHARED = auto()  # with stream-K too


class Fit(NamedTuple):
    step: float = 1.0  # times what the formula gives
    start: float = 1.0  # microseconds
    use: Use = Use.PLAIN


FITS = {
    Tile(64, 64, 256, 6): Fit(0.799, 1.7, Use.SHARED),
    Tile(64, 96, 256, 5): Fit(0.883, 1.81),
    Tile(64, 192, 128, 6): Fit(0.82, 1.46),
    Tile(64, 256, 128, 5): Fit(0.825, 1.32),
    Tile(128, 80, 128, 7): Fit(1.01, 1.88),
    Tile(128, 128, 128, 6): Fit(0.91, 1.21, Use.SHARED),
    Tile(128, 144, 128, 5): Fit(1.06, 1.33),
    Tile(128, 160, 128, 5): Fit(1.01, 1.17),
    Tile(128, 192, 128, 5): Fit(0.914, 1.12, Use.SHARED),
    Tile(128, 256, 128, 4): Fit(0.918, 0.593, Use.FUSED | Use.SHARED),
    Tile(128, 320, 128, 3): Fit(0.927, 0.972),
    Tile(192, 128, 128, 5): Fit(0.928, 1.06, Use.SHARED),
    Tile(192, 192, 128, 4): Fit(0.929, 0.713, Use.FUSED | Use.SHARED),
    Tile(96, 64, 256, 5): Fit(1.0, 1.55, Use.SHARED),
    Tile(144, 64, 128, 7): Fit(0.951, 1.58),
    Tile(144, 128, 128, 5): Fit(1.05, 1.3),
    Tile(160, 128, 128, 5): Fit(1.01, 1.09, Use.SHARED),
    Tile(208, 128, 128, 4): Fit(1.04, 1.13),
    Tile(272, 128, 128, 4): Fit(0.979, 0.691),
    Tile(320, 128, 128, 3): Fit(0.923, 1.03, Use.SHARED),
}


@dataclass
class Constants:
    """In microseconds, and in bytes a microsecond."""

    sm_rate: float = 6.61e6  # in rows x columns x bytes of depth
    chip_rate: float = 3.25e9  # the same at the power limit
    feed_rate: float = 1.18e5  # into one SM
    l2_rate: float = 3.96e7  # into all
    feeding: float = 8.16  # the power of the norm in which an SM's products and loads combine
    overlap: float = 2.34  # and that for the SMs' time and the chip's limits
    latency: float = 0.667
    zero_fill: float = 1.55  # a line past an operand's end takes so many times as long to load
    zero_rate: float = 8.58e5  # and delays the step besides
    evening: float = 0.229  # the share of what partial tiles save that reaches the busiest SM
    next_tile: float = 0.124
    store_rate: float = 5.72e4  # for a tile that another follows
    last_store_rate: float = 2.60e4
    exchange: float = 1.16
    exchange_rate: float = 1.19e5
    helped: float = 1.04  # a wave with helpers takes so many times as long, since they share fewer operands


CONSTANTS = Constants()
_COUNTER = 1.0  # the launch that zeroes it
_GATHERING = {1: 1.04, 2: 1.04, 3: 1.07}  # a step that gathers against one by TMA, by consumers
_PROMOTING = {1: 1.8, 2: 1.15, 3: 1.15}  # by consumers. One alone leaves the tensor cores idle while it adds
_LEAST_SHARING_GAIN = 0.03


def _shares(problem: Problem, config: GemmConfig, target: Target) -> Shares:
    tiles, steps = max(tile_count(problem, config), 1), step_count(problem, config)
    return shares_for(tiles, steps, config, problem.dtype.itemsize, target.cores - config.idle_sms)


def is_worth_sharing(problem: Problem, config: GemmConfig, target: Target) -> bool:
    shares, steps = _shares(problem, config, target), step_count(problem, config)
    return steps - shares.last_steps > _LEAST_SHARING_GAIN * steps * (1 + shares.whole_tiles / target.cores)


def cost(problem: Problem, config: GemmConfig, target: Target) -> dict[str, float]:
    """In microseconds."""
    c, shared, geometry = CONSTANTS, nvidia_costs.CONSTANTS, geometry_of(problem, config)
    depth, sms = config.block_k * problem.dtype.itemsize, target.cores - config.idle_sms
    fit = FITS.get(Tile(config.block_m, config.block_n, depth, config.num_stages)) or Fit(1.05)
    tiles, steps, area = tile_count(problem, config), step_count(problem, config), config.block_m * config.block_n
    height, width = geometry.consumers * WARPGROUP_LINES, sum(geometry.pieces)
    lines, across = (problem.n, problem.m) if geometry.swapped else (problem.m, problem.n)

    def step_time(left: float, zeros: float) -> float:
        loaded = (left + width + (c.zero_fill - 1) * zeros) * depth
        time = fit.step * smooth_max(
            c.feeding, left * width * depth / c.sm_rate, loaded / c.feed_rate, c.latency / config.num_stages
        )
        time += zeros * depth / c.zero_rate
        return time * (
            _GATHERING[geometry.consumers]
            if geometry.gathers
            else _PROMOTING[geometry.consumers]
            if problem.is_exact_fp8
            else 1
        )

    # Consumers that have no lines in a tile leave the SM to the others.
    if problem.has_ragged_rows:
        busy = (
            WARPGROUP_LINES * expected_row_tiles(problem, WARPGROUP_LINES) / max(expected_row_tiles(problem, height), 1)
        )
        mean = slowest = step_time(min(busy, height), 0)
    else:
        down, zeros = cdiv(lines, height), -across % width / cdiv(across, width) ** 0.5
        last = cdiv(lines - (down - 1) * height, WARPGROUP_LINES) * WARPGROUP_LINES
        full, edge = (
            step_time(height, zeros),
            step_time(last, zeros + -lines % WARPGROUP_LINES * (geometry.swapped or problem.batch > 1)),
        )
        busy, mean = height - (height - last) / down, full + (edge - full) / down
        slowest = max(full, edge) if down > 1 else edge

    stored = area * problem.out_dtype.itemsize / (1 + problem.gated)
    between = c.next_tile + stored / c.store_rate
    waves = max(tiles / sms + 0.5, 1) if problem.groups else cdiv(tiles, sms)
    last_steps, exchange = float(steps), 0.0
    if config.stream_k:
        shares = _shares(problem, config, target)
        last_steps = shares.last_steps * (c.helped if shares.helpers else 1)
        exchange = c.exchange + (shares.parts + (shares.helpers > 0)) * area * 4 / c.exchange_rate
    sm_time = (waves - 1) * (steps * (slowest + c.evening * (mean - slowest)) + between) + last_steps * slowest

    power = tiles * steps * depth * (busy * width / c.chip_rate + (busy + width) / c.l2_rate)
    kernel = smooth_max(c.overlap, sm_time, memory_time(problem), power)
    useful = min(tiles * steps * mean / sms, sm_time)
    costs = {
        "launch": shared.launch + fit.start + stored / c.last_store_rate + _COUNTER * bool(problem.groups),
        "main loop": useful,
        "padding, idle SMs and latency": sm_time - useful,
        "memory and power": kernel - sm_time,
    }
    if config.stream_k:
        costs["adding up the shares"] = exchange
    if config.realign:
        turned = [side is Layout.LINE_MAJOR and problem.dtype.itemsize != 2 for side in (problem.x, problem.w)]
        costs["realigning"] = nvidia_costs.copy_time(problem, *turned)
    return costs
