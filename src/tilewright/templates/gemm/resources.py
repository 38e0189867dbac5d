"""What a config takes of a chip, estimated without compiling it."""

from __future__ import annotations

from tilewright.targets import Target
from tilewright.templates.gemm.config import GemmConfig
from tilewright.templates.gemm.problem import Problem

_SCRATCH_BYTES = 2304  # barriers, and a bias on its way to the accumulators' layout
_REGISTERS_PER_CORE = 65_536
_OTHER_REGISTERS = 48  # of a thread, beside its accumulators


def tile_count(problem: Problem, config: GemmConfig) -> int:
    """Without the splits."""
    return problem.batch * -(-problem.m // config.block_m) * -(-problem.n // config.columns)


def step_count(problem: Problem, config: GemmConfig) -> int:
    """Along K, over all splits. An empty product takes one, which reads nothing."""
    return -(-problem.k // config.block_k) or 1


def is_swapped(config: GemmConfig, target: Target) -> bool:
    """Whether the rows are too few to be a matrix instruction's left side, and the columns are not."""
    return 1 < config.block_m < target.gemm.instruction_rows <= (config.side_n or config.block_n)


def shared_bytes(problem: Problem, config: GemmConfig, target: Target) -> int:
    if config.block_m == 1:
        return (config.num_stages - 1) * (1 + config.block_n) * config.block_k * problem.dtype.itemsize
    # An asynchronous matrix instruction still reads one stage while the others load.
    asynchronous = target.has_tma and max(config.block_m, config.block_n) >= target.gemm.instruction_rows
    buffers = config.num_stages if asynchronous else max(config.num_stages - 1, 1)
    loads = buffers * (config.block_m + config.columns) * config.block_k * problem.dtype.itemsize
    if not config.is_persistent:
        return loads
    stored = problem.accumulator if config.split_k > 1 else problem.out_dtype
    staging = (
        config.block_m
        * (config.block_n // config.epilogue_subtile + config.side_n)
        * stored.itemsize
        // (1 + problem.gated)
    )
    return loads + staging + _SCRATCH_BYTES


def accumulator_registers(problem: Problem, config: GemmConfig, target: Target) -> int:
    """Of one thread. Exact fp8 sums need a second set, for the matrix unit's own partial sums."""
    words = problem.accumulator.itemsize // 4 * (2 if problem.dtype.itemsize == 1 and not problem.low_precision else 1)
    lanes = config.block_k if config.block_m == 1 else config.block_m
    return lanes * config.columns * words // (config.num_warps * target.warp_size)


def programs_per_core(problem: Problem, config: GemmConfig, target: Target) -> int:
    registers = (
        (accumulator_registers(problem, config, target) + _OTHER_REGISTERS) * config.num_warps * target.warp_size
    )
    # The driver keeps 1 KiB of shared memory for each program.
    by_memory = (target.shared_bytes + 1024) // (shared_bytes(problem, config, target) + 1024)
    return max(min(by_memory, _REGISTERS_PER_CORE // registers, 8), 1)
