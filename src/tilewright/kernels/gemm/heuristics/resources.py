"""What a config takes of a chip, estimated without compiling it."""

from __future__ import annotations

from math import ceil, exp, sqrt, tanh

import torch

from tilewright.core import cdiv
from tilewright.core.spec import ALIGNMENT
from tilewright.kernels.gemm.config import GemmConfig
from tilewright.kernels.gemm.problem import Grouping, Layout, Problem
from tilewright.targets import Target
from tilewright.targets.target import REGISTERS_PER_SM

_SCRATCH_BYTES = 2304  # barriers, and a bias on its way to the accumulators' layout
_MOST_WARPS = 32  # on an SM, as the costs were fitted
_OTHER_REGISTERS = 48  # of a thread, beside its accumulators
_READS_THAT_REPAY_X, _READS_THAT_REPAY_W = 1024, 128  # a copy of it: a K-major x costs an eighth, and w over half


def tile_count(problem: Problem, config: GemmConfig) -> int:
    """The tiles of the result, without splits. With ragged rows it is the expected number."""
    return problem.batch * expected_row_tiles(problem, config.block_m) * cdiv(problem.n, config.block_n)


def most_row_tiles(problem: Problem, rows: int) -> int:
    if problem.grouping is Grouping.CHOSEN:
        return problem.m
    part_filled = min(problem.groups, problem.m) if problem.grouping is Grouping.ROWS else 1
    return (problem.m + part_filled * (rows - 1)) // rows


def expected_row_tiles(problem: Problem, rows: int) -> int:
    """Assumes that rows fall into groups at random."""
    if problem.grouping is not Grouping.ROWS or not problem.m:
        return most_row_tiles(problem, rows)
    mean = max(problem.expected, problem.m / problem.groups)
    # A group has tile j + 1 if it has more than j * rows. The logistic curve stands in for Poisson's tail.
    sure, spread = max(int(mean // rows) - 1, 1), 0.59 * sqrt(mean)
    likely = sum([0.5 + 0.5 * tanh((mean - j * rows - 0.5) / (2 * spread)) for j in range(sure, sure + 4)])
    return ceil(problem.m / mean * (sure - exp(-mean) + likely))


def weight_matrices(problem: Problem) -> int:
    """The number of weight matrices that the product reads."""
    return expected_row_tiles(problem, 2**30) if problem.has_ragged_rows else problem.batch


def k_per_matrix(problem: Problem) -> int:
    """The K of one matrix of the result. With ragged K it is the groups' mean."""
    return cdiv(problem.k, problem.groups) if problem.grouping is Grouping.DEPTH else problem.k


def step_count(problem: Problem, config: GemmConfig) -> int:
    """The steps along K, over all splits. An empty product takes one, which reads nothing."""
    return cdiv(k_per_matrix(problem), config.block_k) or 1


def is_swapped(problem: Problem, config: GemmConfig, narrowest: int, target: Target) -> bool:
    """Whether the weights go on a matrix instruction's left side, which is the wide one and can be in registers."""
    wanted = config.block_m < target.gemm.instruction_rows or problem.is_packed
    return wanted and config.block_m > 1 and 16 < target.gemm.instruction_rows <= narrowest


def transposed_operands(problem: Problem, config: GemmConfig, target: Target) -> tuple[bool, bool]:
    """Whether x, and whether w, is first copied so that it runs along its lines.

    Exact float32 has no matrix instruction. Threads then read K-major tiles from shared memory with bank conflicts.
    """
    is_exact = problem.dtype is torch.float32 and not problem.low_precision and not problem.is_packed
    if not (is_exact and target.gemm.measured) or config.block_m == 1 or config.is_persistent or problem.groups:
        return False, False
    return (
        bool(problem.x is Layout.K_MAJOR and problem.n >= _READS_THAT_REPAY_X and not problem.m % 4),
        bool(
            problem.w is Layout.K_MAJOR
            and problem.m >= _READS_THAT_REPAY_W
            and not problem.n % (8 if problem.gated else 4)
        ),
    )


def one_row_vector(problem: Problem, config: GemmConfig) -> int:
    """How many weights along K a thread of a one-row kernel loads at once. It is 1 for other kernels."""
    if config.block_m > 1 or problem.w is not Layout.K_MAJOR:
        return 1
    if not problem.is_packed:
        return ALIGNMENT // problem.dtype.itemsize
    vector = ALIGNMENT * 8 // problem.packing.bits
    fits = problem.dtype.itemsize == 2 and problem.x is Layout.K_MAJOR and config.block_k >= 32 * vector
    return vector if fits else 1


def shared_bytes(problem: Problem, config: GemmConfig, target: Target) -> int:
    if config.block_m == 1:
        return 0
    stage = int((config.block_m * problem.dtype.itemsize + config.block_n * problem.weight_bytes) * config.block_k)
    # An asynchronous matrix instruction still reads one stage while the others load.
    asynchronous = target.has_tma and max(config.block_m, config.block_n) >= target.gemm.instruction_rows
    buffers = config.num_stages if asynchronous else max(config.num_stages - 1, 1)
    loads = buffers * stage
    if not config.is_persistent:
        return loads
    stored = problem.accumulator if config.split_k > 1 else problem.out_dtype
    staging = config.block_m * config.block_n * stored.itemsize // config.epilogue_subtile // (1 + problem.gated)
    return loads + staging + _SCRATCH_BYTES


def accumulator_registers(problem: Problem, config: GemmConfig, target: Target) -> int:
    """Counts those of one thread. Exact fp8 sums need a second set, for the tensor cores' own partial sums."""
    words = problem.accumulator.itemsize // 4 * (2 if problem.is_exact_fp8 else 1)
    lanes = config.block_k // one_row_vector(problem, config) if config.block_m == 1 else config.block_m
    return lanes * config.block_n * words // (config.num_warps * target.warp_size)


def programs_per_sm(problem: Problem, config: GemmConfig, target: Target) -> int:
    threads = config.num_warps * target.warp_size
    decoded = 0 if not problem.is_packed else config.block_n * config.block_k * 3 // 4
    registers = (accumulator_registers(problem, config, target) + _OTHER_REGISTERS) * threads + decoded
    # The driver keeps 1 KiB of shared memory for each program.
    by_memory = (target.shared_bytes + 1024) // (shared_bytes(problem, config, target) + 1024)
    return max(min(by_memory, REGISTERS_PER_SM // registers, _MOST_WARPS // config.num_warps), 1)
