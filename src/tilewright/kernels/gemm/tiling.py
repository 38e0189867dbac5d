"""Plans a product: chooses its config, and launches the kernels that the config calls for."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, cast

import torch

from tilewright.core import Decline, InapplicableConstraint, Planner, Spec, cdiv
from tilewright.core.policy import Pins
from tilewright.kernels.gemm import matrices, packed
from tilewright.kernels.gemm.config import GemmConfig, merged
from tilewright.kernels.gemm.epilogue import PLAIN, Epilogue, epilogue_arguments
from tilewright.kernels.gemm.heuristics import fast_mode, windows_choices
from tilewright.kernels.gemm.heuristics.ranking import led_by, rank_under
from tilewright.kernels.gemm.heuristics.resources import (
    is_swapped,
    most_row_tiles,
    one_row_vector,
    programs_per_sm,
    step_count,
    transposed_operands,
)
from tilewright.kernels.gemm.heuristics.unpacking import is_worth_unpacking
from tilewright.kernels.gemm.hopper import planning as hopper
from tilewright.kernels.gemm.kernel import Tiling, gemm, tilewright_gemm_sum
from tilewright.kernels.gemm.loads import RAGGED_LIMIT
from tilewright.kernels.gemm.matrices import Indexed
from tilewright.kernels.gemm.packed import Packed
from tilewright.kernels.gemm.problem import Grouping, Groups, Layout, Problem, WeightFormat
from tilewright.kernels.gemm.product import Product, group_arguments, operands_index_dtype, ragged_axes, tile_order
from tilewright.kernels.gemm.scaled import Scaled, block_scales
from tilewright.kernels.gemm.scatter import Scatter, as_column, gather_rows, sum_slots, zero_empty_slots
from tilewright.kernels.gemm.schedule import TileSchedule
from tilewright.kernels.gemm.unpack import unpacked
from tilewright.kernels.gemm.windows import Block, Windows
from tilewright.kernels.hints import INT32_REACH
from tilewright.kernels.lang.grid import capped_grid

_FP8_TERMS_BETWEEN_PROMOTIONS = 128  # as in cuBLAS
_MOST_SHUFFLED_ROWS = 32  # the shuffle sends x through registers, which costs too much with more rows
_DRIFTING_WAVES = 8
_SHARING_ROWS = 128  # a shorter tile only streams its weights, and shares nothing
_STEPS_WORTH_A_PROGRAM = 16
_SUM_TILE = (4, 128)
_MOST_GROUPS = 4096

_tiling = cache(Tiling)  # constants are told apart by identity


def launch(
    p: Planner,
    outputs: Sequence[Spec],
    x: Spec | Indexed | Scaled | Windows,
    weights: Sequence[Spec | Packed | Scaled | Windows],
    epilogue: Epilogue,
    *,
    groups: Groups | None = None,
    scatter: Scatter | None = None,
    fast_accumulation: bool = False,
    pins: Pins = (),
    rows: Block | None = None,
) -> None:
    """`x` is [batch, M, K], each weight [batch, N, K], and each output [batch, M, N].

    The epilogue gets two products from two weights, or from the even and odd lines of one with 2N.
    With ragged rows, x and the outputs have a batch of one, and rows in no group are not written. With ragged
    depth, x and the weights do. With a `scatter`, the first output is [1, tokens, N]. `rows` places the outputs' rows.
    """
    if not outputs[0].numel:
        return
    scales, operands = None, cast(Sequence[Any], weights)
    if isinstance(x, Scaled):
        scales, x, operands = block_scales(x, *operands), x.values, [operands[0].values]
    problem = _problem(p, outputs[0], x, operands, groups, scatter, fast_accumulation, scales is not None)
    pins = merged(p.policy.pins, pins) if pins else p.policy.pins
    if problem.is_packed and is_worth_unpacking(problem, p.target, pins, p.policy.batch_invariant):
        operands = [unpacked(p, w, problem.dtype) for w in operands]
        problem = _problem(p, outputs[0], x, operands, groups, scatter, fast_accumulation, False)
    if rows or any([isinstance(operand, Windows) for operand in (x, *operands)]):
        config = _choose_for_windows(p, problem)
        placed = [Indexed(out, rows) if rows else out for out in outputs]
        return _finish(p, Product(problem, config, x, operands, None, None), placed, epilogue)
    p.problems.append(problem)
    written = [*outputs, *([scatter.scratch] if scatter and scatter.scratch else [])]
    config = _choose(p, problem, pins, partial(hopper.obstacle, written, operands, epilogue), epilogue)
    product = Product(problem, config, x, operands, groups, scales)
    if scatter is None:
        return _finish(p, product, outputs, epilogue)

    out, *others = outputs
    # The epilogue scales a row before rounding it and the sum scales it after, so batch invariance keeps to the sum.
    if config.fused_scatter and problem.scattered == 1 and not (scatter.factors and p.policy.batch_invariant):
        zero_empty_slots(p, out, scatter)
        epilogue = epilogue._replace(row_scale=scatter.factors and Indexed(as_column(scatter.factors), scatter.slots))
        return _finish(p, product, [Indexed(out, scatter.slots), *others], epilogue)
    terms = scatter.scratch or p.empty((1, problem.m, out.shape[2]), out.dtype)
    _finish(p, product, [Indexed(terms, scatter.slots) if config.fused_scatter else terms, *others], epilogue)
    sum_slots(p, out, terms, scatter, in_slots=config.fused_scatter)


def _problem(
    p: Planner,
    out: Spec,
    x: Spec | Indexed | Windows,
    weights: Sequence[Spec | Packed | Windows],
    groups: Groups | None,
    scatter: Scatter | None,
    fast_accumulation: bool,
    block_scaled: bool,
) -> Problem:
    left, first = x.tensor if isinstance(x, Indexed) else x, weights[0]
    (batch, m, n), k, width = out.shape, left.shape[2], len(weights) * first.shape[1]
    m *= scatter.per_token if scatter else 1
    grouping = groups.grouping if groups else Grouping.NONE
    count = 0 if not groups else batch if grouping is Grouping.DEPTH else first.shape[0]
    if max(m, width, k) > (RAGGED_LIMIT.value if groups else INT32_REACH):
        raise Decline("a side of the product passes 2**31, or 2**30 if it has groups")
    if count > _MOST_GROUPS:
        raise Decline(f"the product has more than {_MOST_GROUPS} groups")
    ragged_x, ragged_w = ragged_axes(grouping, block_scaled)
    layouts = {matrices.layout_of(w, ragged_w) for w in weights}
    return Problem(
        m,
        width,
        k,
        left.dtype,
        out.dtype,
        batch,
        matrices.layout_of(left, ragged_x),
        layouts.pop() if len(layouts) == 1 else Layout.UNALIGNED,
        matrices.in_vectors(out),
        gated=width > n,
        low_precision=fast_accumulation or (left.dtype is torch.float32 and p.policy.tf32 and p.target.gemm.has_tf32),
        grouping=grouping,
        groups=count,
        expected=min(groups.expected, m) if groups and grouping is Grouping.ROWS else 0,
        gathered=left is not x,
        scattered=scatter.per_token if scatter and grouping is Grouping.ROWS else 0,
        packing=first.packing if isinstance(first, Packed) else WeightFormat.NONE,
        block_scaled=block_scaled,
    )


def _choose(
    p: Planner, problem: Problem, pins: Pins, against_gluon: Callable[[], str | None], epilogue: Epilogue
) -> GemmConfig:
    # A caller who pins a field wants our kernel, even where PyTorch's is faster.
    winner, may_decline = p.winner_for(problem), p.policy.mode == "fast" and not pins
    if may_decline and not winner and (reason := fast_mode.why_never(problem, p.target)):
        raise Decline(reason)
    try:
        ranking = rank_under(p.policy, problem, p.target, pins, against_gluon, epilogue.activation is not None)
    except InapplicableConstraint:
        if pins:
            raise
        raise Decline(f"no tile of a product fits {p.target.name}") from None
    if winner:
        ranking = led_by(winner, ranking)
    p.decisions.append(ranking)
    if may_decline and (reason := fast_mode.why_not(problem, ranking, p.target)):
        raise Decline(reason)
    if p.attempt >= len(ranking.candidates):
        failure = InapplicableConstraint if pins else Decline
        raise failure(f"once compiled, every config that is left exceeds {p.target.name}'s shared memory")
    return ranking.candidates[p.attempt].config


def _choose_for_windows(p: Planner, problem: Problem) -> GemmConfig:
    """The tuner cannot time such a product, and no pin applies to it."""
    p.decisions.append(configs := windows_choices.configs(problem, p.target, p.policy.batch_invariant))
    if p.attempt >= len(configs):
        raise Decline(f"no tile of a product fits {p.target.name}")
    return configs[p.attempt]


def _finish(p: Planner, product: Product, outputs: Sequence[Spec | Indexed], epilogue: Epilogue) -> None:
    problem, splits = product.problem, product.config.split_k
    if splits == 1:
        return _multiply(p, product, outputs, epilogue)
    n = problem.n // (1 + problem.gated)
    partials = [p.empty((problem.batch * splits, problem.m, n), problem.accumulator) for _ in range(1 + problem.gated)]
    _multiply(p, product, partials, PLAIN._replace(terms=[*PLAIN.terms] * len(partials)))

    rows, columns = _SUM_TILE
    schedule = TileSchedule(most_row_tiles(problem, rows), cdiv(n, columns), problem.batch)
    groups, grouping = group_arguments(problem, product.groups if problem.has_ragged_rows else None, schedule.row_tiles)
    p.launch(
        tilewright_gemm_sum,
        capped_grid(p, schedule.row_tiles * schedule.column_tiles * problem.batch),
        tuple(partials),
        epilogue_arguments(outputs, epilogue),
        schedule,
        groups,
        splits,
        EPILOGUE=epilogue.function,
        ACTIVATION=epilogue.activation,
        ORDER=tile_order(rows, columns, 1, loop=True, batched=problem.batch > 1, **grouping),
        INDEX=operands_index_dtype(partials, outputs, *epilogue.terms, epilogue.row_scale),
    )


def _would_drift(problem: Problem, config: GemmConfig, waves: int) -> bool:
    """Whether persistent programs would drift apart over many grouped tiles, and stop sharing operands in L2.

    One program for each tile keeps them in order. But then each tile must fill the pipeline, and a gate's epilogue
    no longer overlaps the next tile's loads.
    """
    long_enough = step_count(problem, config) >= _STEPS_WORTH_A_PROGRAM * (4 if problem.gated else 1)
    return problem.has_ragged_rows and config.block_m >= _SHARING_ROWS and waves >= _DRIFTING_WAVES and long_enough


def _is_worth_prefetching(problem: Problem) -> bool:
    """On an H100, 4-bit experts gained 8 to 12% with a K of about 3,000, and lost 2% with 2,048 and 768."""
    return problem.has_ragged_rows and problem.k > 2048


def _multiply(p: Planner, product: Product, outputs: Sequence[Spec | Indexed], epilogue: Epilogue) -> None:
    problem, config, _, weights, *_ = product
    row_tiles, column_tiles = most_row_tiles(problem, config.block_m), cdiv(problem.n, config.block_n)
    tiles = programs = problem.batch * row_tiles * column_tiles * config.split_k
    if tiles > INT32_REACH:
        raise Decline("the product has more than 2**31 tiles")
    if config.warp_specialized:
        return hopper.launch(p, product, outputs, epilogue)
    # With few rows the product is memory-bound, and two plain descriptors read faster than a paired one.
    wide = config.is_persistent and config.block_m >= p.target.gemm.instruction_rows
    paired = wide and matrices.can_pair(weights)
    columns, block = config.block_n // (1 if paired else len(weights)), None
    if config.is_persistent:
        together = 1 if config.idle_sms else programs_per_sm(problem, config, p.target)
        if config.idle_sms or not _would_drift(problem, config, tiles // p.target.cores):
            programs = (p.target.cores - config.idle_sms) * together
        block = (config.block_m, config.block_n // (1 + problem.gated) // config.epilogue_subtile)
    programs = min(programs, tiles, p.target.max_grid[0])

    left, right = _operands(p, product, columns, paired)
    groups, grouping = group_arguments(problem, product.groups, row_tiles)
    steps = cdiv(step_count(problem, config), config.split_k)
    swapped = is_swapped(problem, config, columns, p.target)
    vector = one_row_vector(problem, config)
    unrolled = problem.is_packed and vector > 1
    # Triton cannot compile the shuffle of an x that is stored by columns.
    may_shuffle = config.block_m <= _MOST_SHUFFLED_ROWS and problem.x is Layout.K_MAJOR
    shuffled = swapped and may_shuffle and all(map(packed.can_shuffle, weights))
    p.launch(
        gemm,
        (programs,),
        left,
        right,
        epilogue_arguments(outputs, epilogue, block, problem.has_ragged_rows),
        TileSchedule(row_tiles, column_tiles, problem.batch, min(config.group_m, row_tiles), config.split_k, steps),
        groups,
        product.scales,
        EPILOGUE=epilogue.function,
        ACTIVATION=epilogue.activation,
        ORDER=tile_order(
            config.block_m,
            columns,
            config.block_k,
            loop=config.is_persistent or programs < tiles,
            xcds=config.xcd_swizzle,
            batched=problem.batch > 1,
            split=config.split_k > 1,
            one_row=problem.m == config.block_m == 1,
            **grouping,
        ),
        TILING=_tiling(
            block_m=config.block_m,
            block_n=columns,
            block_k=config.block_k,
            persistent=config.is_persistent,
            swapped=swapped,
            shuffled=shuffled,
            vector=vector,
            unrolled=unrolled,
            depth=int(problem.k) if unrolled else 0,
            steps=int(steps) if unrolled else 0,
            prefetches=shuffled and p.target.has_ptx and _is_worth_prefetching(problem),
            subtiles=config.epilogue_subtile,
            w_cache_modifier=config.w_cache_modifier or "",
            interleaved=problem.gated and len(right) == 1,
            precision="tf32" if problem.dtype is torch.float32 and problem.low_precision else "ieee",
            promote_every=min(config.block_k, _FP8_TERMS_BETWEEN_PROMOTIONS) if problem.is_exact_fp8 else None,
        ),
        DTYPE=problem.dtype,
        INDEX=operands_index_dtype(product.x, weights, outputs, *epilogue.terms, epilogue.row_scale),
        num_warps=config.num_warps,
        options=(("num_stages", config.num_stages), *config.compiler_options),
    )


def _operands(p: Planner, product: Product, columns: int, paired: bool) -> tuple[Any, Any]:
    problem, config, x, weights, *_ = product
    if not config.is_persistent:
        turns_x, turns_w = transposed_operands(problem, config, p.target)
        if turns_x and isinstance(x, Spec):
            x = matrices.realigned(p, x, k_major=False)
        if turns_w:
            weights = [matrices.realigned(p, w, k_major=False) if isinstance(w, Spec) else w for w in weights]
        if turns_x or turns_w:
            p.hold_successor()
        return matrices.by_pointer(p, x), tuple([matrices.by_pointer(p, w) for w in weights])

    ragged_x, ragged_w = ragged_axes(problem.grouping)
    aligned = [matrices.realigned(p, w, ragged_w) for w in weights if isinstance(w, Spec)]
    right: tuple[Any, ...]
    if paired:
        right = (matrices.by_paired_descriptor(aligned[0], aligned[1], columns, config.block_k),)
    else:
        right = tuple([matrices.by_descriptor(w, columns, config.block_k, ragged_w) for w in aligned])
    if isinstance(x, Spec):
        x = matrices.realigned(p, x, ragged_x)
    elif config.realign and isinstance(x.row_index, Spec):
        x = gather_rows(p, x)
    else:  # Hopper's TMA cannot gather
        return matrices.by_pointer(p, x), right
    return matrices.by_descriptor(x, config.block_m, config.block_k, ragged_x), right
