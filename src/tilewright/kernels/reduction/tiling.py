"""Plans a reduction: inner or outer, and split into two launches if there are too few rows to fill the GPU."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack
from functools import lru_cache
from math import prod
from typing import Any, NamedTuple

import torch

from tilewright.core import Planner, Scalar, Spec, cdiv
from tilewright.core.dtypes import compute_dtype
from tilewright.core.layout import broadcast_strides, contiguous_strides, merge_dimensions
from tilewright.core.sizes import minimum
from tilewright.core.spec import Shape
from tilewright.kernels.hints import index_dtype, next_power_of_2, register_budget, vector_strides
from tilewright.kernels.lang.states import add, commutative_welford, welford
from tilewright.kernels.packing import MANY_ROWS, Packing, needs_packing, packing_for
from tilewright.kernels.reduction.kernel import Axes, no_finish, no_transform, reduce
from tilewright.targets import Target

_COMBINE_REGISTERS = 32  # the final cross-lane combine needs about this many for each value of the state
_MIN_STEPS_PER_SPLIT = 2
_MIN_STEPS_SAVED_BY_SPLIT = 6  # a second launch costs about as much as this many steps of one program
# A batch-invariant schedule cannot depend on the number of rows, so these two compromise between one row and many.
_INVARIANT_STEPS_PER_SPLIT = 8  # enough to amortise a program's cross-lane combine
_INVARIANT_MAX_WARP_STEPS = 32  # a longer row gets a whole program, since one warp would be too slow for a single row


class Reduction(NamedTuple):
    """An operator's device functions. A state is a tuple of values."""

    combine: Any  # (*state, *state) -> state; associative and commutative
    transform: Any = no_transform  # (the inputs' values, position, params) -> the state of that one element
    finish: Any = no_finish  # (state, params) -> the outputs' values
    step: Any = None  # a cheaper `combine` for the main loop, where the second state is one element at a later position
    positional: bool = False  # `transform` uses the position, so the reduced dimensions must keep PyTorch's order


_SUM = Reduction(add)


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

    The outputs have the kept dimensions, with or without the reduced ones as size 1. `dtypes` are what the inputs
    are rounded to. `start` is the identity of `combine`, and sets the state's dtypes. `any_order` waives batch
    invariance, for a result that is exact or that sums over the batch.
    """
    shape = inputs[0].shape
    if not any_order and start[0].dtype.is_floating_point and needs_packing(p, shape, dims):
        if reduction.combine is welford:
            # In a butterfly shuffle each thread sees the operands in its own order, and any of them may do the store.
            reduction = reduction._replace(combine=commutative_welford, step=welford)
        packing = packing_for(p, inputs, dims)
        read = tuple([packing.suited_to(x).read(p, x) for x in inputs])
        with ExitStack() as stack:
            # An output has only the kept dimensions, so it is packed as rows of one element.
            written = tuple([stack.enter_context(Packing(out.shape, (), 1).writing(p, out)) for out in outputs])
            rows, length = read[0].shape
            kept = Axes((rows,), [x.strides[:1] for x in read + written])
            reduced = Axes((length,), [x.strides[1:] for x in read])
            _plan(p, reduction, written, read, kept, reduced, dtypes, start, params, may_split=True, invariant=True)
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
        reduced = Axes((0,), [(0,)] * len(inputs))
    elif reduction.positional:
        sizes, ordered = _merge(reduced_shape, [contiguous_strides(reduced_shape), *reduced_strides])
        reduced = Axes(sizes, ordered[1:])
    else:
        reduced = _merge(reduced_shape, reduced_strides)
    _plan(p, reduction, tuple(outputs), tuple(inputs), kept, reduced, dtypes, start, params, may_split=True)


def sum_partials(p: Planner, out: Spec, partials: Spec, dims: Sequence[int]) -> None:
    """Adds up the partial sums that a kernel left, in their compute dtype. It does not keep batch invariance."""
    dtype = compute_dtype(partials.dtype)
    launch(p, _SUM, [out], [partials], dims, (dtype,), (Scalar(0, dtype),), any_order=True)


def _merge(shape: Shape, strides: list[Shape]) -> Axes:
    sizes, steps = merge_dimensions(shape, strides)
    return Axes(tuple(sizes), list(zip(*steps)))


def _plan(
    p: Planner,
    reduction: Reduction,
    outputs: tuple[Spec, ...],
    inputs: tuple[Spec, ...],
    kept: Axes,
    reduced: Axes,
    dtypes: tuple[torch.dtype, ...],
    start: tuple[Scalar, ...],
    params: tuple[Any, ...],
    may_split: bool,
    invariant: bool = False,
) -> None:
    """`kept` holds the inputs' strides and then the outputs'. A batch-`invariant` plan needs packed rows."""
    rows, length = prod(kept.sizes), prod(reduced.sizes)
    inner = invariant or rows == 1 or (length > 1 and reduced.strides[0][0] < kept.strides[0][0])
    fast, slow = (reduced, kept) if inner else (kept, reduced)
    width, unaligned, fast_strides, slow_strides = _vectorise(p, inputs, fast, slow, inner and not invariant)
    vectors = (length + (2 * width - 2 if unaligned else 0)) // width if inner else rows // width
    slow_size = rows if inner else length
    if invariant:
        slow_size = MANY_ROWS if vectors <= _INVARIANT_MAX_WARP_STEPS * p.target.warp_size else 1
    tile = tile_slow, tile_fast, _ = _tile(p, inner, vectors, slow_size, width, len(start), may_split)
    along, across = cdiv(vectors, tile_fast), cdiv(rows if inner else length, tile_slow)
    tiles, steps = (across, along) if inner else (along, across)

    wave = p.target.cores * p.target.reduction.programs_per_core
    if invariant:
        splits = minimum(wave, steps // _INVARIANT_STEPS_PER_SPLIT)
    else:
        waits_on_loads = inner and width == 1 and tiles < p.target.cores  # so each step is worth a program
        splits = minimum(wave // tiles, steps // (1 if waits_on_loads else _MIN_STEPS_PER_SPLIT))
    has_large_partials = not inner and tiles >= p.target.cores
    least_saved = _MIN_STEPS_SAVED_BY_SPLIT * (2 if has_large_partials else 1)
    if not may_split or splits < 2 or steps - steps // splits < least_saved:
        splits = 1
    elif inner and splits > 32:
        splits -= splits % 4  # so that the second launch reads whole vectors

    states = tuple([value.dtype for value in start])
    written, written_strides = outputs, [(*strides, 0) for strides in kept.strides[len(inputs) :]]
    if splits > 1:
        # The partial states are laid out so that the second launch is inner or outer like this one, and coalesced.
        row_step, split_step = (splits, 1) if inner else (1, rows)
        dense = tuple([row_step * stride for stride in contiguous_strides(kept.sizes[::-1])[::-1]])
        written = tuple([p.empty((rows * splits,), dtype) for dtype in states])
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
        Axes(kept.sizes, slow_strides if inner else fast_strides),
        Axes(reduced.sizes, fast_strides if inner else slow_strides),
        (tiles, splits, steps),
        start,
        params,
        TRANSFORM=reduction.transform,
        STEP=reduction.step or reduction.combine,
        COMBINE=reduction.combine,
        FINISH=no_finish if splits > 1 else reduction.finish,
        DTYPES=dtypes,
        INNER=inner,
        TILE=tile,
        UNALIGNED=unaligned,
        TAIL=unaligned and (length + sum([(n - 1) * s for n, s in zip(kept.sizes, kept.strides[0])])) % width != 0,
        INDEX=index_dtype(max(rows, length), inputs + written),
        LOOP=programs < tiles * splits,
        num_warps=p.target.reduction.warps,
        options=_register_budget(p.target, tile, states),
    )
    if splits > 1:
        kept = Axes(kept.sizes, [*[dense] * len(start), *kept.strides[len(inputs) :]])
        reduced = Axes((splits,), [(split_step,)] * len(start))
        second = Reduction(reduction.combine, finish=reduction.finish)
        _plan(p, second, outputs, written, kept, reduced, states, start, params, may_split=False, invariant=invariant)


@lru_cache(maxsize=256)
def _register_budget(target: Target, tile: Shape, dtypes: tuple[torch.dtype, ...]) -> tuple[tuple[str, int], ...]:
    """Without a register budget, ptxas saves a few registers by waiting for each load before it issues the next."""
    lanes = prod(tile) // (min(target.reduction.warps, target.max_warps) * target.warp_size)
    state = lanes * sum([max(dtype.itemsize // 4, 1) for dtype in dtypes])
    return register_budget(target, next_power_of_2(max(2 * state, _COMBINE_REGISTERS * max(len(dtypes), 2))))


def _vectorise(
    p: Planner, inputs: tuple[Spec, ...], fast: Axes, slow: Axes, allow_unaligned: bool
) -> tuple[int, bool, tuple[Any, ...], tuple[Any, ...]]:
    """Returns the vector width, whether rows are UNALIGNED, and the inputs' hinted fast and slow strides."""
    count = len(inputs)
    if count > 1 and slow.sizes == (1,):  # a single row's stride is never used, so it need not be whole vectors
        slow = slow._replace(strides=[(0,)] * count)
    plain = tuple(fast.strides[:count]), tuple(slow.strides[:count])
    varying = [x.dtype.itemsize for x, strides in zip(inputs, fast.strides) if strides[0]]
    width = p.target.vector_bytes // max(varying, default=p.target.vector_bytes)
    if fast.sizes[0] % width == 0:
        hinted = [vector_strides(*tensor, width) for tensor in zip(inputs, fast.strides, slow.strides)]
        if None not in hinted:
            fast_strides, slow_strides = zip(*hinted)
            return width, False, fast_strides, slow_strides
    if allow_unaligned and count == 1 and plain[0] == ((1,),) and inputs[0].aligned and fast.sizes[0] >= 8 * width:
        tail_is_in_one_row = slow.sizes == (1,) or min(slow.strides[0]) >= width
        if tail_is_in_one_row:
            return width, True, *plain
    return 1, False, *plain


def _tile(
    p: Planner, inner: bool, vectors: int, slow_size: int, width: int, states: int, may_split: bool
) -> tuple[int, int, int]:
    """Returns (SLOW, FAST, VECTOR). There are only a few shapes, so that a new size seldom needs a compile."""
    tiles, warp = p.target.reduction, p.target.warp_size
    area = tiles.warps * warp * (tiles.vectors_per_thread if width > 1 else tiles.scalars_per_thread)
    enough = 4 * p.target.cores * area  # this many vectors fill the GPU
    if vectors <= 1:
        fast = 1
    elif inner:
        # With enough rows, giving each one a single warp amortises the cross-lane combine over more steps.
        short = vectors < tiles.steps_for_a_whole_tile * states**2 * area and slow_size * warp >= enough
        few = 16 if width == 1 and vectors > 8 else 4  # 4 scalar loads a step would fetch each sector many times
        fast = few if vectors <= 16 else warp if vectors <= warp or short else area
    elif vectors >= enough or (slow_size <= 4 and vectors >= area // 2):
        fast = area  # each lane has its own output, so there is no cross-lane combine
    else:
        run = tiles.outer_run if width > 1 else 4 * tiles.outer_run
        # A narrow tile gives more programs, but puts the reduced dimension across lanes, which then need shuffles.
        fills_gpu = vectors >= run * p.target.cores or (may_split and vectors >= run and slow_size > 4 * area)
        fast = run if fills_gpu else 8
    return area // fast, fast, width
