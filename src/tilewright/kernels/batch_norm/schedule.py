"""Chooses batch norm's tile, and how each channel is shared among programs. The figures were measured on Hopper."""

from __future__ import annotations

from typing import NamedTuple

from tilewright.core import Planner, Spec, cdiv
from tilewright.core.sizes import maximum, minimum
from tilewright.kernels.batch_norm.tiles import Tile
from tilewright.kernels.hints import next_power_of_2
from tilewright.targets import Target

# Channels first.
_STACKED_STEPS = 8  # up to this many loads for each thread, a channel gets one warp and needs no barrier
_BYTES_PER_WARP = 7 * 2**10  # a longer channel gets more warps, so that fewer are in flight and they stay in L2
_MAX_UNSPLIT_BYTES = 2**17  # one SM reads this much in the time of a second launch
_MIN_CHAINED_BYTES, _MAX_CHAINED_BYTES = 3 * 2**16, 2**23  # shorter channels stay in L2 anyway, and longer never do
# Channels last.
_LINE_VECTORS = 8  # a tile's rows are whole cache lines. Half lines were up to a quarter slower
_MAX_UNSPLIT_ROWS = 1024
_MIN_SPLIT_ROWS = 128
_FEW_SPLITS, _MAX_SPLITS = 32, 128  # every program of the second launch merges all the splits of its channels
# Both.
_CACHED_BYTES_PER_SM = 300 * 2**10  # what L2 still holds when the second pass starts


class Problem(NamedTuple):
    """See `tiles` for the terms."""

    channels_last: bool
    channels: int
    plane: int
    positions: int
    vector: int
    position_bytes: int  # of one channel of one input
    inputs: int
    has_sums: bool


class Schedule(NamedTuple):
    tile: Tile
    warps: int
    registers: int
    chunk: int  # positions for each program
    chained: bool = False


def problem_of(target: Target, x: Spec, inputs: int, has_sums: bool) -> Problem:
    channels, itemsize = x.shape[1], x.dtype.itemsize
    plane = x.strides[1] if channels > 1 else x.numel
    last, widest = plane == 1, target.vector_bytes // itemsize
    vector = next(width for width in (widest, max(widest // 2, 1), 1) if (channels if last else plane) % width == 0)
    each = 1 if last else vector
    return Problem(
        last, channels, plane // each, x.numel // channels // each, vector, each * itemsize, inputs, has_sums
    )


def choose(p: Planner, problem: Problem) -> Schedule:
    return _channels_last(p.target, problem) if problem.channels_last else _channels_first(p, problem)


def _channels_first(p: Planner, problem: Problem) -> Schedule:
    """Under batch invariance the schedule ignores the number of channels, which holds instance norm's batch."""
    target, invariant = p.target, p.policy.batch_invariant
    channels, positions, warp = problem.channels, problem.positions, target.warp_size
    unroll = (4 if problem.position_bytes > 4 else 8) // problem.inputs

    def with_warps(warps: int, chunk: int, is_split: bool = False, chained: bool = False) -> Schedule:
        warps = min(warps, target.max_warps)
        # With fewer splits in a tile than threads, Triton 3.6 moves the merged sums through dozens of barriers.
        tile = Tile(False, 1, warps * warp, problem.vector, unroll, warps * warp if is_split else 1)
        return Schedule(tile, warps, 64, chunk, chained)

    if positions <= _STACKED_STEPS * warp:
        return Schedule(Tile(False, 4, warp, problem.vector, 1 if positions <= warp else unroll, 1), 4, 64, positions)
    if not problem.has_sums:
        return with_warps(4, 2 * unroll * 4 * warp)

    size, threads = positions * problem.position_bytes, min(8, target.max_warps) * warp
    if not invariant and size > _MAX_UNSPLIT_BYTES:
        chunk = maximum(2 * unroll * threads, cdiv(positions, threads))
        if _is_worth_chaining(target, problem, (channels + 1) * cdiv(positions, chunk)):
            return with_warps(8, chunk, is_split=True, chained=True)
        if 4 * channels < 3 * target.cores:
            splits = minimum(4 * target.cores // channels, threads)
            return with_warps(8, maximum(_in_whole_lines(positions, splits), unroll * threads), is_split=True)

    warps = next((warps for warps in (4, 8, 16) if size <= warps * _BYTES_PER_WARP), 32)
    if not invariant and warps < 32 and channels * warps < 16 * target.cores and positions >= 2 * unroll * warps * warp:
        warps *= 2  # the GPU would be less than a quarter full
    return with_warps(warps, positions)


def _is_worth_chaining(target: Target, problem: Problem, programs: int) -> bool:
    """It needs a program for each share, and a chip that is known to start them in order."""
    size = problem.positions * problem.position_bytes
    return (
        (target.has_ptx or target.interpreted)
        and _MIN_CHAINED_BYTES <= size < _MAX_CHAINED_BYTES
        and size * problem.channels * problem.inputs > target.cores * _CACHED_BYTES_PER_SM
        and programs + chain_lag(target) <= target.max_grid[0]
    )


def chain_lag(target: Target) -> int:
    """The programs between a channel's last sum and its first map. With fewer they wait, and with more L2 forgets."""
    return 2 * target.cores


def _channels_last(target: Target, problem: Problem) -> Schedule:
    channels, positions, vector, warp = problem.channels, problem.positions, problem.vector, target.warp_size
    across = _LINE_VECTORS if vector > 1 else 4 * _LINE_VECTORS
    if channels < across * vector:
        across = next_power_of_2(channels // vector)
    # More threads on an SM were slower, since each repeats the work that a program does once for its channels.
    is_large = channels * positions * problem.position_bytes > target.cores * _CACHED_BYTES_PER_SM
    warps = min(16 if is_large and problem.has_sums else 8, target.max_warps)
    rows = warps * warp // across
    unroll = 1 if positions <= 2 * rows else 8 // problem.inputs if problem.has_sums else 4
    tile = Tile(True, across * vector, rows, vector, unroll, 1)
    if not problem.has_sums:
        return Schedule(tile, warps, 64, unroll * rows)

    splits = minimum(target.cores // cdiv(channels, tile.channels), _MAX_SPLITS)
    if splits < 2 or positions <= _MAX_UNSPLIT_ROWS:
        return Schedule(tile, warps, 128, positions)
    tile = tile._replace(
        splits=max(_FEW_SPLITS if splits <= _FEW_SPLITS else _MAX_SPLITS, warps * warp // tile.channels)
    )
    return Schedule(tile, warps, 128, maximum(_in_whole_lines(positions, splits), _MIN_SPLIT_ROWS))


def _in_whole_lines(positions: int, splits: int) -> int:
    return cdiv(positions, splits * _LINE_VECTORS) * _LINE_VECTORS
