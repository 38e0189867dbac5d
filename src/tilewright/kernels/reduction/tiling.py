"""Plans a reduction: inner or outer, and split in two launches where its rows alone would not fill the chip."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack
from math import prod
from typing import Any, NamedTuple

import torch

from tilewright.core import Planner, Scalar, Spec, cdiv
from tilewright.core.layout import broadcast_strides, contiguous_strides, merge_dimensions
from tilewright.core.spec import Shape
from tilewright.kernels.hints import index_dtype, power_of_two, register_budget, vector_strides
from tilewright.kernels.lang.states import moments, symmetric_moments
from tilewright.kernels.packing import MANY_ROWS, Packing, needs_packing, packing_for
from tilewright.kernels.reduction.kernel import as_read, as_reduced, reduce

_MERGING_REGISTERS = 32  # for each value of a state, however few lanes a thread has
_STEPS_WORTH_A_SPLIT = 6  # a second launch costs about as much as this many steps of one program
# A batch-invariant schedule serves one row and many alike.
_INVARIANT_STEPS_PER_SPLIT = 8  # over which a program spreads the cost of merging its lanes
_INVARIANT_STEPS_OF_A_WARP = 32  # beyond which a lone row would wait too long for one warp


class Reduction(NamedTuple):
    """An operator's device functions. A state is a tuple of values."""

    combine: Any  # (*state, *state) -> state; associative and commutative
    lift: Any = as_read  # (the inputs' values, position, params) -> state
    finish: Any = as_reduced  # (state, params) -> the outputs' values
    step: Any = None  # a cheaper `combine`, given that the second state is one element at a later position
    positional: bool = False  # `lift` needs positions in PyTorch's order


class _Axes(NamedTuple):
    """Merged dimensions, fastest first, with each tensor's strides over them."""

    sizes: list[int]
    strides: list[Shape]


def launch(
    p: Planner,
    reduction: Reduction,
    outputs: Sequence[Spec],
    inputs: Sequence[Spec],
    dims: Sequence[int],
    dtypes: tuple[torch.dtype, ...],
    start: tuple[Scalar, ...],
    params: tuple[Any, ...] = (),
    *,
    any_order: bool = False,
) -> None:
    """Reduces `inputs`, which broadcast to the first one's shape, over the sorted `dims`.

    The outputs have the kept dimensions, with or without the reduced ones as size 1. `start` is the state
    of no elements, and gives the state its dtypes. `any_order` waives batch invariance, for a result that is
    exact or that sums over the batch.
    """
    shape = inputs[0].shape
    if not any_order and start[0].dtype.is_floating_point and needs_packing(p, shape, dims):
        _plan_packed(p, reduction, outputs, inputs, dims, dtypes, start, params)
        return
    others = [dim for dim in range(len(shape)) if dim not in dims]
    strides = [broadcast_strides(x, shape) for x in inputs]
    kept_strides = [tuple([s[dim] for dim in others]) for s in strides]
    for out in outputs:
        kept_strides.append(out.strides if len(out.shape) == len(others) else tuple([out.strides[d] for d in others]))
    kept = _merge(tuple([shape[dim] for dim in others]), kept_strides)
    if 0 in kept.sizes:
        return

    reduced_shape = tuple([shape[dim] for dim in dims])
    reduced_strides = [tuple([s[dim] for dim in dims]) for s in strides]
    if 0 in reduced_shape:
        reduced = _Axes([0], [(0,)] * len(inputs))
    elif reduction.positional:
        sizes, ordered = _merge(reduced_shape, [contiguous_strides(reduced_shape), *reduced_strides])
        reduced = _Axes(sizes, ordered[1:])
    else:
        reduced = _merge(reduced_shape, reduced_strides)
    _plan(p, reduction, tuple(outputs), tuple(inputs), kept, reduced, dtypes, start, params, may_split=True)


def _plan_packed(
    p: Planner,
    reduction: Reduction,
    outputs: Sequence[Spec],
    inputs: Sequence[Spec],
    dims: Sequence[int],
    dtypes: tuple[torch.dtype, ...],
    start: tuple[Scalar, ...],
    params: tuple[Any, ...],
) -> None:
    if reduction.combine is moments:
        # Threads that merge a row each see the operands in their own order, and any of them may store the result.
        reduction = reduction._replace(combine=symmetric_moments, step=moments)
    packing = packing_for(p, inputs, dims)
    read = tuple([packing.suited_to(x).read(p, x) for x in inputs])
    with ExitStack() as stack:
        # An output's dimensions are the kept ones, so each of its elements is a row.
        written = tuple([stack.enter_context(Packing(out.shape, (), 1).writing(p, out)) for out in outputs])
        rows, length = read[0].shape
        kept = _Axes([rows], [x.strides[:1] for x in read + written])
        reduced = _Axes([length], [x.strides[1:] for x in read])
        _plan(p, reduction, written, read, kept, reduced, dtypes, start, params, may_split=True, invariant=True)


def _merge(shape: Shape, strides: list[Shape]) -> _Axes:
    sizes, steps = merge_dimensions(shape, strides)
    return _Axes(sizes, list(zip(*steps)))


def _plan(
    p: Planner,
    reduction: Reduction,
    outputs: tuple[Spec, ...],
    inputs: tuple[Spec, ...],
    kept: _Axes,
    reduced: _Axes,
    dtypes: tuple[torch.dtype, ...],
    start: tuple[Scalar, ...],
    params: tuple[Any, ...],
    may_split: bool,
    invariant: bool = False,
) -> None:
    """`kept` has the inputs' strides and then the outputs'. An `invariant` plan takes packed rows."""
    rows, length = prod(kept.sizes), prod(reduced.sizes)
    inner = invariant or rows == 1 or (length > 1 and reduced.strides[0][0] < kept.strides[0][0])
    fast, slow = (reduced, kept) if inner else (kept, reduced)
    width, ragged, fast_strides, slow_strides = _vectorise(p, inputs, fast, slow, inner and not invariant)
    vectors = (length + (2 * width - 2 if ragged else 0)) // width if inner else rows // width
    slow_size = rows if inner else length
    if invariant:
        slow_size = MANY_ROWS if vectors <= _INVARIANT_STEPS_OF_A_WARP * p.target.warp_size else 1
    tile = _tile(p, inner, vectors, slow_size, width, len(start), may_split)
    along, across = cdiv(vectors, tile[1]), cdiv(rows if inner else length, tile[0])
    tiles, steps = (across, along) if inner else (along, across)

    filling = p.target.cores * p.target.reduction.programs_per_core
    splits = min(filling, steps // _INVARIANT_STEPS_PER_SPLIT) if invariant else min(filling // tiles, steps // 2)
    if not may_split or splits < 2 or steps - steps // splits < _STEPS_WORTH_A_SPLIT:
        splits = 1
    elif inner and splits > 32:
        splits -= splits % 4  # so that the second launch reads whole vectors

    written, written_strides = outputs, [(*strides, 0) for strides in kept.strides[len(inputs) :]]
    if splits > 1:
        # Each row's partial states lie along the axis that the second launch reads fastest.
        row_step, split_step = (splits, 1) if inner else (1, rows)
        dense = tuple([row_step * stride for stride in contiguous_strides(tuple(kept.sizes[::-1]))[::-1]])
        written = tuple([p.empty((rows * splits,), value.dtype) for value in start])
        written_strides = [(*dense, split_step)] * len(start)

    if width > 1 and not inner:
        hinted = [vector_strides(out, strides, (), width) for out, strides in zip(written, written_strides)]
        written_strides = [pair[0] if pair else plain for pair, plain in zip(hinted, written_strides)]

    programs = min(tiles * splits, p.target.max_grid[0])
    p.launch(
        reduce,
        (programs,),
        written,
        tuple(written_strides),
        inputs,
        (tuple(kept.sizes), slow_strides if inner else fast_strides),
        (tuple(reduced.sizes), fast_strides if inner else slow_strides),
        (tiles, splits, steps),
        start,
        params,
        LIFT=reduction.lift,
        STEP=reduction.step or reduction.combine,
        COMBINE=reduction.combine,
        FINISH=as_reduced if splits > 1 else reduction.finish,
        DTYPES=dtypes,
        INNER=inner,
        TILE=tile,
        RAGGED=ragged,
        TAIL=ragged and (length + sum([(n - 1) * s for n, s in zip(kept.sizes, kept.strides[0])])) % width != 0,
        INDEX=index_dtype(max(rows, length), inputs + written),
        LOOP=programs < tiles * splits,
        num_warps=p.target.reduction.warps,
        options=_register_budget(p, tile, start),
    )
    if splits > 1:
        kept = _Axes(kept.sizes, [dense] * len(start) + kept.strides[len(inputs) :])
        reduced = _Axes([splits], [(split_step,)] * len(start))
        states = tuple([value.dtype for value in start])
        gather = Reduction(reduction.combine, finish=reduction.finish)
        _plan(p, gather, outputs, written, kept, reduced, states, start, params, may_split=False, invariant=invariant)


def _register_budget(p: Planner, tile: tuple[int, int, int], start: tuple[Scalar, ...]) -> tuple[tuple[str, int], ...]:
    """Left to itself, ptxas saves a few registers by waiting for each load before it issues the next."""
    lanes = prod(tile) // (min(p.target.reduction.warps, p.target.max_warps) * p.target.warp_size)
    state = lanes * sum([max(value.dtype.itemsize // 4, 1) for value in start])
    return register_budget(p.target, power_of_two(max(2 * state, _MERGING_REGISTERS * max(len(start), 2))))


def _vectorise(
    p: Planner, inputs: tuple[Spec, ...], fast: _Axes, slow: _Axes, may_be_ragged: bool
) -> tuple[int, bool, tuple[Any, ...], tuple[Any, ...]]:
    """The vector's width, whether rows are ragged, and the inputs' fast and slow strides with their hints."""
    count = len(inputs)
    plain = tuple(fast.strides[:count]), tuple(slow.strides[:count])
    varying = [x.dtype.itemsize for x, strides in zip(inputs, fast.strides) if strides[0]]
    width = p.target.vector_bytes // max(varying, default=p.target.vector_bytes)
    if fast.sizes[0] % width == 0:
        hinted = [vector_strides(*tensor, width) for tensor in zip(inputs, fast.strides, slow.strides)]
        if None not in hinted:
            fast_strides, slow_strides = zip(*hinted)
            return width, False, fast_strides, slow_strides
    if may_be_ragged and count == 1 and plain[0] == ((1,),) and inputs[0].aligned and fast.sizes[0] >= 8 * width:
        only_one_row_ends_it = slow.sizes == [1] or min(slow.strides[0]) >= width
        if only_one_row_ends_it:
            return width, True, *plain
    return 1, False, *plain


def _tile(
    p: Planner, inner: bool, vectors: int, slow_size: int, width: int, states: int, may_split: bool
) -> tuple[int, int, int]:
    """One of a few shapes, so that a new size seldom compiles."""
    tiles, warp = p.target.reduction, p.target.warp_size
    area = tiles.warps * warp * (tiles.vectors_per_thread if width > 1 else tiles.scalars_per_thread)
    enough = 4 * p.target.cores * area  # lanes, to fill the chip
    if vectors <= 1:
        fast = 1
    elif inner:
        # A warp for each row spreads the cost of merging lanes over more steps, if there are rows enough.
        short = vectors < tiles.steps_for_a_whole_tile * states**2 * area and slow_size * warp >= enough
        few = 16 if width == 1 and vectors > 8 else 4  # four single elements a step would fetch each sector many times
        fast = few if vectors <= 16 else warp if vectors <= warp or short else area
    elif vectors >= enough or (slow_size <= 4 and vectors >= area // 2):
        fast = area  # no lanes to merge
    else:
        run = tiles.outer_run if width > 1 else 4 * tiles.outer_run
        fast = run if may_split and vectors >= run and slow_size > 4 * area else 8
    return area // fast, fast, width
