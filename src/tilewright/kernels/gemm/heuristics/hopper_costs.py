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
from tilewright.kernels.gemm.hopper.geometry import (
    WARPGROUP_LINES,
    Geometry,
    Shares,
    geometry_of,
    shares_for,
    sides,
    transposed_operands,
)
from tilewright.kernels.gemm.problem import Problem, WeightFormat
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
    LONG = auto()  # likewise, in a product that takes a millisecond
    SHARED = auto()  # with stream-K too


class Fit(NamedTuple):
    step: float = 1.0  # times what the formula gives
    start: float = 1.0  # microseconds
    use: Use = Use.PLAIN


FITS = {
    Tile(64, 64, 256, 6): Fit(0.768, 1.83, Use.SHARED),
    Tile(64, 96, 256, 5): Fit(0.863, 1.84),
    Tile(64, 192, 128, 6): Fit(0.796, 1.59),
    Tile(64, 256, 128, 5): Fit(0.808, 1.45),
    Tile(128, 80, 128, 7): Fit(0.973, 2.04),
    Tile(128, 128, 128, 6): Fit(0.909, 1.35, Use.SHARED),
    Tile(128, 144, 128, 5): Fit(1.07, 1.48),
    Tile(128, 160, 128, 5): Fit(1.02, 1.27),
    Tile(128, 192, 128, 5): Fit(0.927, 1.16, Use.SHARED),
    Tile(128, 256, 128, 4): Fit(0.932, 0.653, Use.FUSED | Use.SHARED),
    Tile(128, 320, 128, 3): Fit(0.943, 0.88, Use.LONG),
    Tile(192, 128, 128, 5): Fit(0.94, 1.11, Use.SHARED),
    Tile(192, 192, 128, 4): Fit(0.947, 0.688, Use.FUSED | Use.SHARED),
    Tile(192, 256, 128, 3): Fit(0.963, 0.7, Use.LONG),
    Tile(96, 64, 256, 5): Fit(0.958, 1.63, Use.SHARED),
    Tile(144, 64, 128, 7): Fit(0.927, 1.63),
    Tile(144, 128, 128, 5): Fit(1.07, 1.26),
    Tile(160, 128, 128, 5): Fit(1.02, 1.13),
    Tile(208, 128, 128, 4): Fit(1.04, 1.23),
    Tile(160, 192, 128, 4): Fit(0.951, 1.18),
    Tile(224, 128, 128, 4): Fit(0.996, 1.03),
    Tile(256, 128, 128, 4): Fit(0.936, 1.0),
    Tile(192, 160, 128, 4): Fit(0.96, 1.2),
    Tile(272, 128, 128, 4): Fit(0.986, 0.739),
    Tile(320, 128, 128, 3): Fit(0.938, 0.985, Use.SHARED),
}


# For packed weights, which are the columns. They were timed apart, on an H100.
PACKED_FITS = {
    Tile(16, 192, 256, 6): Fit(1.0, 1.7, Use.FUSED | Use.SHARED),
    Tile(64, 192, 256, 4): Fit(1.0, 2.0, Use.FUSED | Use.SHARED),
    Tile(64, 128, 256, 5): Fit(1.2, 1.0, Use.SHARED),
    Tile(128, 128, 256, 4): Fit(1.07, 1.0, Use.SHARED),
    Tile(128, 192, 128, 5): Fit(0.97, 1.5, Use.FUSED | Use.SHARED),
    Tile(256, 128, 128, 5): Fit(0.98, 0.0, Use.FUSED),
}
# For block scales, whose 128 lines must each have a piece.
SCALED_TILES = (Tile(128, 256, 128, 4), Tile(192, 128, 128, 5), Tile(128, 128, 128, 6))


def fits_for(problem: Problem) -> dict[Tile, Fit]:
    if problem.block_scaled:
        return {tile: FITS[tile]._replace(use=Use.FUSED) for tile in SCALED_TILES}
    return PACKED_FITS if problem.is_packed else FITS


@dataclass
class Constants:
    """In microseconds, and in bytes a microsecond."""

    sm_rate: float = 6.70e6  # in rows x columns x bytes of depth
    chip_rate: float = 2.81e9  # the same at the power limit
    feed_rate: float = 1.14e5  # into one SM
    l2_rate: float = 4.20e7  # into all
    feeding: float = 9.3  # the power of the norm in which an SM's products and loads combine
    overlap: float = 2.43  # and that for the SMs' time and the chip's limits
    latency: float = 0.667
    zero_fill: float = 1.6  # a line past an operand's end takes so many times as long to load
    zero_rate: float = 1.11e6  # and delays the step besides
    evening: float = 0.219  # the share of what partial tiles save that reaches the busiest SM
    next_tile: float = 0.0892
    store_rate: float = 5.34e4  # for a tile that another follows
    last_store_rate: float = 2.55e4
    exchange: float = 1.34
    exchange_rate: float = 1.32e5
    helped: float = 1.04  # a wave with helpers takes so many times as long, since they share fewer operands


CONSTANTS = Constants()
_UNFITTED = Fit(1.05)
_PACKED_SM_RATE = 2.78e6  # in terms
# Of one SM, in weights.
_DECODE_RATES = {
    WeightFormat.FP8: 3.05e4,
    WeightFormat.INT4: 3.05e4,
    WeightFormat.NF4: 2.3e4,
    WeightFormat.MXFP4: 2.3e4,
}
_COUNTER = 1.0  # the launch that zeroes it
_LEAST_SHARING_GAIN = 0.03
# A product of so many microseconds runs wholly at the power limit. Loads take this share of a 128 x 256 tile's energy.
_HEATING, _LOADS_SHARE, _USUAL_LOADS = 2500, 0.2, 1 / 128 + 1 / 256


def _shares(problem: Problem, config: GemmConfig, target: Target) -> Shares:
    tiles, steps = max(tile_count(problem, config), 1), step_count(problem, config)
    return shares_for(tiles, steps, config, problem.dtype.itemsize, target.cores - config.idle_sms)


def is_worth_sharing(problem: Problem, config: GemmConfig, target: Target) -> bool:
    shares, steps = _shares(problem, config, target), step_count(problem, config)
    return steps - shares.last_steps > _LEAST_SHARING_GAIN * steps * (1 + shares.whole_tiles / target.cores)


def _slowdown(geometry: Geometry) -> float:
    """Returns a step's time relative to those that were fitted, which load 16-bit operands by TMA."""
    if geometry.gathers:
        return 1.07 if geometry.consumers > 2 else 1.04
    if geometry.consumers == 1 and (geometry.promotes or geometry.left_in_registers):
        return 1.8  # it leaves the tensor cores idle between its steps
    return 1.12 if geometry.promotes else 1.0


class _Steps(NamedTuple):
    mean: float  # microseconds, over the tiles
    slowest: float
    lines: float  # of the left operand that an average tile multiplies


def _step_times(problem: Problem, config: GemmConfig, geometry: Geometry, fit: Fit) -> _Steps:
    """Consumers that have no lines in a tile leave the SM to the others."""
    c, (height, width), depth = CONSTANTS, sides(problem, config), config.block_k * problem.dtype.itemsize

    def time(lines: float, zeros: float) -> float:
        products = lines * width * depth / c.sm_rate
        loads = (lines + width + (c.zero_fill - 1) * zeros) * depth / c.feed_rate
        step = fit.step * smooth_max(c.feeding, products, loads, c.latency / config.num_stages)
        return (step + zeros * depth / c.zero_rate) * _slowdown(geometry)

    if problem.is_packed:  # a ragged tile skips its empty pieces
        piece = geometry.pieces[0] if problem.groups else width
        filled = piece * expected_row_tiles(problem, piece) / max(expected_row_tiles(problem, width), 1)
        products = height * filled * config.block_k / _PACKED_SM_RATE
        step = fit.step * smooth_max(3, products, max(height, 128) * config.block_k / _DECODE_RATES[problem.packing])
        return _Steps(step, step, height)
    if problem.has_ragged_rows:
        blocks = max(expected_row_tiles(problem, WARPGROUP_LINES), 1) / max(expected_row_tiles(problem, height), 1)
        busy = min(blocks * WARPGROUP_LINES, height)
        return _Steps(time(busy, 0), time(busy, 0), busy)
    left, right = (problem.n, problem.m) if geometry.swapped else (problem.m, problem.n)
    down, zeros = cdiv(left, height), -right % width / cdiv(right, width) ** 0.5
    last = cdiv(left - (down - 1) * height, WARPGROUP_LINES) * WARPGROUP_LINES
    unshifted = -left % WARPGROUP_LINES if geometry.swapped or problem.batch > 1 else 0
    full, edge = time(height, zeros), time(last, zeros + unshifted)
    return _Steps(full + (edge - full) / down, max(full, edge) if down > 1 else edge, height - (height - last) / down)


def cost(problem: Problem, config: GemmConfig, target: Target) -> dict[str, float]:
    """In microseconds."""
    c, shared, geometry = CONSTANTS, nvidia_costs.CONSTANTS, geometry_of(problem, config)
    depth, sms = config.block_k * problem.dtype.itemsize, target.cores - config.idle_sms
    fit = fits_for(problem).get(Tile(config.block_m, config.block_n, depth, config.num_stages), _UNFITTED)
    tiles, steps, area = tile_count(problem, config), step_count(problem, config), config.block_m * config.block_n
    (mean, slowest, busy), width = _step_times(problem, config, geometry, fit), sides(problem, config)[1]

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
    if problem.is_packed:  # its steps were timed whole
        kernel = max(sm_time, memory_time(problem))
    else:
        kernel = smooth_max(c.overlap, sm_time, memory_time(problem), power)
        loads = (1 / busy + 1 / width) / _USUAL_LOADS
        kernel *= 1 + min(kernel / _HEATING, 1) * _LOADS_SHARE * min(loads - 1, 1)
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
        costs["realigning"] = nvidia_costs.copy_time(problem, *transposed_operands(problem, config))
    return costs
