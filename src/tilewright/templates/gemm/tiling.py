"""Plans a product: chooses its config, and launches the kernels that the config calls for."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch

from tilewright.core import Decline, InapplicableConstraint, Planner, Spec
from tilewright.core.policy import Pins
from tilewright.templates.gemm import fast_mode, matrices
from tilewright.templates.gemm.config import GemmConfig
from tilewright.templates.gemm.epilogue import Epilogue, describe, in_vectors
from tilewright.templates.gemm.kernel import Tiling, gemm, tilewright_gemm_sum
from tilewright.templates.gemm.problem import Layout, Problem
from tilewright.templates.gemm.ranking import led_by, rank
from tilewright.templates.gemm.resources import is_swapped, programs_per_core, step_count, tile_count
from tilewright.templates.hints import INT32_REACH, index_dtype

_FP8_TERMS_BETWEEN_PROMOTIONS = 128  # as in cuBLAS
_SUM_TILE = (4, 128)

_tiling = cache(Tiling)  # a binary's key holds its address


def launch(
    p: Planner,
    outputs: Sequence[Spec],
    x: Spec,
    weights: Sequence[Spec],
    epilogue: Epilogue,
    *,
    fast_accumulation: bool = False,
    pins: Pins = (),
) -> None:
    """`x` is [batch, M, K], each weight [batch, N, K], and each output [batch, M, N].

    The epilogue gets two products from two weights, or from the even and odd lines of one with 2N.
    """
    (batch, m, n), k = outputs[0].shape, x.shape[2]
    if not outputs[0].numel:
        return
    width = len(weights) * weights[0].shape[1]
    if max(m, width, k) > INT32_REACH:
        raise Decline("a side of the product passes 2**31")
    layouts = {matrices.layout_of(w) for w in weights}
    problem = Problem(
        m,
        width,
        k,
        x.dtype,
        outputs[0].dtype,
        batch,
        matrices.layout_of(x),
        layouts.pop() if len(layouts) == 1 else Layout.UNALIGNED,
        in_vectors(outputs[0]),
        gated=width > n,
        low_precision=fast_accumulation or (x.dtype is torch.float32 and p.policy.tf32 and p.target.gemm.has_tf32),
    )
    p.problems.append(problem)
    config = _choose(p, problem, tuple(sorted(dict(p.policy.pins + pins).items())))
    if config.split_k == 1:
        return _multiply(p, problem, config, outputs, x, weights, epilogue)
    partials = [p.empty((batch * config.split_k, m, n), problem.accumulator) for _ in range(1 + problem.gated)]
    _multiply(p, problem, config, partials, x, weights, Epilogue())
    _sum_splits(p, outputs, partials, epilogue)


def _choose(p: Planner, problem: Problem, pins: Pins) -> GemmConfig:
    ranking = rank(problem, p.target, pins, p.policy.batch_invariant)
    if winner := p.winner_for(problem):
        ranking = led_by(winner, ranking, p.target, pins, p.policy.batch_invariant)
    p.decisions.append(ranking)
    # Whoever pins a field wants to see our kernel.
    if p.policy.mode == "fast" and not pins and (reason := fast_mode.why_not(problem, ranking, p.target)):
        raise Decline(reason)
    if p.attempt >= len(ranking.candidates):
        failure = InapplicableConstraint if pins else Decline
        raise failure(f"once compiled, every config that is left exceeds {p.target.name}'s shared memory")
    return ranking.candidates[p.attempt].config


def _multiply(
    p: Planner,
    problem: Problem,
    config: GemmConfig,
    outputs: Sequence[Spec],
    x: Spec,
    weights: Sequence[Spec],
    epilogue: Epilogue,
) -> None:
    tiles = programs = tile_count(problem, config) * config.split_k
    if tiles > INT32_REACH:
        raise Decline("the product has more than 2**31 tiles")
    widths = (config.block_n, config.side_n) if config.side_n else (config.block_n // len(weights),) * len(weights)
    block = side_block = None
    if config.is_persistent:
        together = 1 if config.idle_sms else programs_per_core(problem, config, p.target)
        programs = (p.target.cores - config.idle_sms) * together
        block = (config.block_m, config.block_n // (1 + problem.gated) // config.epilogue_subtile)
        side_block = (config.block_m, config.side_n)
        x, *weights = [matrices.realigned(p, matrix) for matrix in (x, *weights)]
    if config.side_n:
        weights = [weights[0]] * 2
    if config.is_persistent:
        left = matrices.by_descriptor(x, config.block_m, config.block_k)
        right = [matrices.by_descriptor(w, width, config.block_k) for w, width in zip(weights, widths)]
    else:
        left, right = matrices.by_pointer(x), [matrices.by_pointer(w) for w in weights]
    programs = min(programs, tiles, p.target.max_grid[0])

    exact_fp8 = problem.dtype.itemsize == 1 and not problem.low_precision
    row_tiles, column_tiles = -(-problem.m // config.block_m), -(-problem.n // config.columns)
    steps = -(-step_count(problem, config) // config.split_k)
    p.launch(
        gemm,
        (programs,),
        left,
        tuple(right),
        describe(outputs, epilogue, block),
        describe(outputs, epilogue, side_block) if config.side_n else (),
        (tiles, steps),
        (row_tiles * column_tiles,) if problem.batch * config.split_k > 1 else (),
        (config.split_k,) if config.split_k > 1 else (),
        () if problem.m == config.block_m == 1 else (row_tiles, column_tiles, min(config.group_m, row_tiles)),
        EPILOGUE=epilogue.function,
        ACTIVATION=epilogue.activation,
        TILING=_tiling(
            rows=config.block_m,
            widths=widths,
            columns=config.columns if config.side_n else widths[0],
            depth=config.block_k,
            stages=config.num_stages,
            loop=config.is_persistent or programs < tiles,
            persistent=config.is_persistent,
            swapped=is_swapped(config, p.target),
            subtiles=config.epilogue_subtile,
            xcds=config.xcd_swizzle,
            w_cache_modifier=config.w_cache_modifier or "",
            interleaved=problem.gated and len(weights) == 1,
            precision="tf32" if problem.dtype is torch.float32 and problem.low_precision else "ieee",
            promote_every=min(config.block_k, _FP8_TERMS_BETWEEN_PROMOTIONS) if exact_fp8 else None,
        ),
        ACCUMULATOR=problem.accumulator,
        INDEX=_index_dtype([x, *weights, *outputs], epilogue),
        num_warps=config.num_warps,
        options=(("num_stages", config.num_stages), *config.compiler_options),
    )


def _sum_splits(p: Planner, outputs: Sequence[Spec], partials: Sequence[Spec], epilogue: Epilogue) -> None:
    (batch, m, n), (rows, columns) = outputs[0].shape, _SUM_TILE
    row_tiles, column_tiles = -(-m // rows), -(-n // columns)
    tiles = batch * row_tiles * column_tiles
    p.launch(
        tilewright_gemm_sum,
        (min(tiles, p.target.max_grid[0]),),
        tuple(partials),
        describe(outputs, epilogue),
        (tiles, row_tiles, column_tiles, partials[0].shape[0] // batch),
        EPILOGUE=epilogue.function,
        ACTIVATION=epilogue.activation,
        ROWS=rows,
        COLUMNS=columns,
        INDEX=_index_dtype([*partials, *outputs], epilogue),
        LOOP=tiles > p.target.max_grid[0],
    )


def _index_dtype(tensors: list[Any], epilogue: Epilogue) -> torch.dtype:
    return index_dtype(0, tensors + [x for group in epilogue.groups for x in group if type(x) is Spec])
