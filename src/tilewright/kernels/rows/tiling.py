"""Plans a row operator: how rows are tiled, and whether they are read once, streamed or split."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack
from math import prod
from typing import Any, NamedTuple

import triton.language as tl

from tilewright.core import Decline, Multiple, Planner, Scalar, Spec, are_multiples, cdiv
from tilewright.core.dtypes import compute_dtype
from tilewright.core.layout import broadcast_strides, merge_dimensions
from tilewright.kernels import reduction
from tilewright.kernels.hints import ONE, ZERO, index_dtype, next_power_of_2
from tilewright.kernels.lang import states
from tilewright.kernels.packing import MANY_ROWS, needs_packing, packing_for
from tilewright.kernels.rows.kernel import RESIDENT, SPLIT_MAP, SPLIT_REDUCE, STREAMED, rows
from tilewright.targets import Target

_MIN_SPLIT_STEPS = 4  # one program finishes a shorter row sooner than two more launches would
_MIN_INVARIANT_SPLIT_STEPS = 32  # large batches must then split too, so rows as long as a vocabulary are streamed
_MIN_COLUMN_SUM_TILES = 4  # per program, since writing its partial column sums costs about as much as one tile


class RowOperator(NamedTuple):
    """An operator's device functions. Statistics are a tuple of [rows, 1] values."""

    reduce: Any  # (the inputs' values, column mask, the number of columns in the mask, params) -> statistics
    combine: Any  # (*statistics, *statistics) -> statistics
    map: Any  # (the inputs' values, statistics, params) -> (*results, *saved statistics, *terms of column sums)
    start: tuple[float, ...]  # the identity of `combine`
    padding: float = 0.0  # the value that inputs have past the end of a row
    shared: int = 0  # the number of trailing inputs that all rows share, such as a weight and a bias


class _RowTile(NamedTuple):
    rows: int
    columns: int
    warps: int
    streamed: bool = False  # one contiguous row, which is too long for the registers


def launch(
    p: Planner,
    operator: RowOperator,
    outputs: Sequence[Spec],
    inputs: Sequence[Spec | Scalar],
    first: int,
    last: int,
    params: tuple[Any, ...] = (),
    column_sums: Sequence[Spec] = (),
) -> bool:
    """A row spans dimensions `first` to `last` of the first output. All other operands broadcast to its shape.

    Returns whether the contiguous `column_sums` were filled too. That happens only for many rows of modest width.
    """
    dims = range(first, last + 1)
    if not outputs[0].shape or not needs_packing(p, outputs[0].shape, dims):
        return _plan(p, operator, outputs, inputs, first, last, params, column_sums)
    packing = packing_for(p, [x for x in (*outputs, *inputs) if type(x) is Spec], dims)
    packed = list(inputs)
    for i, x in enumerate(inputs):
        if type(x) is Spec and i < len(inputs) - operator.shared:
            packed[i] = packing.suited_to(x).read(p, x)
        elif type(x) is Spec:
            row = packing.one_row().read(p, x)
            packed[i] = row._replace(shape=row.shape[1:], strides=row.strides[1:])
    with ExitStack() as stack:
        written = [stack.enter_context(packing.suited_to(out).writing(p, out)) for out in outputs]
        return _plan(p, operator, written, packed, 1, 1, params, column_sums, invariant=True)


def _plan(
    p: Planner,
    operator: RowOperator,
    outputs: Sequence[Spec],
    inputs: Sequence[Spec | Scalar],
    first: int,
    last: int,
    params: tuple[Any, ...],
    column_sums: Sequence[Spec],
    invariant: bool = False,
) -> bool:
    """A batch-`invariant` plan needs packed rows. The number of rows then affects only the grid."""
    shape = outputs[0].shape
    if 0 in shape:
        return False
    operands = (*outputs, *inputs)
    tensors = [x for x in operands if type(x) is Spec]
    strides = [broadcast_strides(x, shape) for x in tensors]
    stop = last + 1
    widths, column_steps = merge_dimensions(shape[first:stop], [s[first:stop] for s in strides])
    if len(widths) > 1:
        raise Decline("a row is not evenly strided")
    width, columns = widths[0], column_steps[0]
    sizes, row_steps = merge_dimensions(shape[:first] + shape[stop:], [s[:first] + s[stop:] for s in strides])
    if sizes == [1]:
        row_steps = [(0,) * len(tensors)]

    # As in an outer reduction, adjacent rows may be adjacent in memory. Vectors then run across the rows.
    outer = row_steps[0][0] == 1 < width
    widest = p.target.vector_bytes // max([x.dtype.itemsize for x, step in zip(tensors, columns) if step], default=1)
    row_strides = list(zip(*row_steps))
    hinted, vector = _hint_strides(tensors, columns, row_strides, sizes[0] if outer else width, outer, widest)
    compute = compute_dtype(tensors[len(outputs)].dtype)
    # In registers, a full-size input is held widened and a weight as it is stored. The first output needs no space.
    itemsizes = [compute.itemsize if x.shape == shape else x.dtype.itemsize for x, s in zip(tensors, columns) if s]
    row_count = MANY_ROWS if invariant else sizes[0]
    tile = _tile(p.target, width, row_count, outer, vector, sum(itemsizes[1:]) or compute.itemsize)
    # Where a row's body starts depends on its place in the batch, and so would the order of its sum.
    may_peel = vector < widest and tile.streamed and not (outer or invariant)
    edge_width = 0
    if peeled := may_peel and width >= 2 * widest and _equally_misaligned(tensors, columns, row_strides, widest):
        tile, edge_width = tile._replace(columns=p.target.rows.streamed), widest + width % widest
        width, vector = width - edge_width, widest

    row_tiles, steps = cdiv(sizes[0], tile.rows) * prod(sizes[1:]), cdiv(width, tile.columns)
    resident = steps == 1 and not peeled
    start = () if resident else tuple([Scalar(value, compute) for value in operator.start])
    remaining = iter(hinted)
    all_strides = tuple([next(remaining) if type(x) is Spec else () for x in operands])

    def launch_phase(
        phase: tl.constexpr, splits: int = 1, partials: tuple[Spec, ...] = (), sums: tuple[Spec, ...] = ()
    ) -> None:
        programs = sums[0].shape[0] if sums else min(row_tiles * splits, p.target.max_grid[0])
        p.launch(
            rows,
            (programs,),
            operands,
            all_strides,
            (Multiple(sizes[0], vector if outer else 1), *sizes[1:]),
            Multiple(width, 1 if outer else vector),
            edge_width if peeled else ZERO,
            (row_tiles * splits, splits),
            partials,
            sums,
            start,
            params,
            REDUCE=operator.reduce,
            COMBINE=operator.combine,
            MAP=operator.map,
            OUTPUTS=len(outputs),
            PADDING=operator.padding,
            PHASE=phase.value,
            ROWS=tile.rows,
            COLUMNS=tile.columns,
            PEEL=vector if peeled else 0,
            INDEX=index_dtype(prod(shape), tensors),
            LOOP=bool(sums) or programs < row_tiles * splits,
            STAGES=p.target.rows.summing_stages if sums else None,
            num_warps=tile.warps,
        )

    fits = resident and width * compute.itemsize <= p.target.rows.summing_bytes
    if column_sums and vector > 1 and not outer and fits:
        summing, programs = _summing_tile(p.target, tile, compute.itemsize)
        if invariant or row_tiles >= _MIN_COLUMN_SUM_TILES * programs:
            tile, sums = summing, tuple([p.empty((min(programs, row_tiles), width), compute) for _ in column_sums])
            launch_phase(RESIDENT, sums=sums)
            flat = [total._replace(shape=(width,), strides=(1,)) for total in column_sums]
            add = reduction.Reduction(states.add if len(sums) == 1 else states.add_pairs)
            zeros = (Scalar(0, compute),) * len(sums)
            reduction.launch(p, add, flat, sums, [0], (compute,) * len(sums), zeros, any_order=True)
            return True

    splits = min(steps, 2 * p.target.cores // (1 if invariant else row_tiles))
    if splits < 3 or steps < (_MIN_INVARIANT_SPLIT_STEPS if invariant else _MIN_SPLIT_STEPS):
        launch_phase(RESIDENT if resident else STREAMED)
        return False
    partials = tuple([p.empty((row_tiles * tile.rows, splits), compute) for _ in start])
    statistics = tuple([p.empty((row_tiles * tile.rows,), compute) for _ in start])
    launch_phase(SPLIT_REDUCE, splits, partials)
    combine = reduction.Reduction(operator.combine)
    reduction.launch(p, combine, statistics, partials, [1], (compute,) * len(start), start)
    launch_phase(SPLIT_MAP, steps, statistics)
    return False


def _hint_strides(
    tensors: list[Spec], columns: Sequence[int], row_strides: list[Any], fast_size: int, outer: bool, vector: int
) -> tuple[list[Any], int]:
    """Returns each tensor's hinted (column, row) strides, and the vector width that all tensors allow."""
    if fast_size % vector:
        vector = 1
    groups = [(own, (column,)) if outer else ((column,), own) for column, own in zip(columns, row_strides)]
    for x, (along, across) in zip(tensors, groups):
        if along[0] == 1 and (not x.aligned or not are_multiples(vector, *along[1:], *across)):
            vector = 1
    hinted = []
    for x, (along, across) in zip(tensors, groups):
        if along[0] == 1:
            along, across = Multiple((ONE,) + along[1:], vector), Multiple(across, vector)
        elif along[0] == 0 and not outer and x.shape != tensors[0].shape:
            # Load one value per row. An expanded input must not take this path: a row's sum would count it only once.
            along = (ZERO,)
        hinted.append((across, along) if outer else (along, across))
    return hinted, vector


def _equally_misaligned(tensors: list[Spec], columns: Sequence[int], row_strides: list[Any], vector: int) -> bool:
    """Whether rows are contiguous, and each starts at the same place within a vector in all the tensors."""
    for x, column, strides in zip(tensors, columns, row_strides):
        if column and (
            column != 1 or not x.aligned or any([(a - b) % vector for a, b in zip(strides, row_strides[0])])
        ):
            return False
    return True


def _tile(target: Target, width: int, row_count: int, outer: bool, vector: int, bytes_per_element: int) -> _RowTile:
    """`bytes_per_element` is the register space that all inputs together need for one element of a row."""
    tiles, warp = target.rows, target.warp_size
    max_warps = 1024 // warp
    bytes_per_element = next_power_of_2(bytes_per_element)
    resident = tiles.resident_bytes // bytes_per_element // (1 if vector > 1 else 2)
    columns = next_power_of_2(max(width, 8))
    min_tile = 4 * warp * tiles.small_per_thread  # short rows are stacked until a tile has this many elements
    if outer:
        rows = min(next_power_of_2(row_count), max(min_tile // columns, 32))
        if rows * columns > resident // 2:
            rows = min(rows, 16)
            columns = columns if rows * columns <= resident // 2 else tiles.streamed // 2 // rows
    elif columns > resident:
        return _RowTile(1, tiles.streamed // (1 if vector > 1 else 2), min(tiles.streamed_warps, max_warps), True)
    elif vector == 1 and warp < columns <= min_tile:
        # Use one warp. Without vectors, Triton would spread even a short row over several warps, which needs barriers.
        return _RowTile(max(min_tile // 2 // columns, 1), columns, 1)
    else:
        rows = max(min_tile // columns, 1)
    per_thread = tiles.bytes_per_thread // bytes_per_element // (1 if vector > 1 else 2)
    return _RowTile(rows, columns, min(max(rows * columns // (per_thread * warp), 4), max_warps))


def _summing_tile(target: Target, tile: _RowTile, itemsize: int) -> tuple[_RowTile, int]:
    """Returns the tile with enough warps to hold column sums too, and the number of programs resident at once."""
    tiles = target.rows
    threads = tile.rows * tile.columns * itemsize // tiles.summing_bytes_per_thread
    threads = min(max(threads, 4 * target.warp_size), 1024)
    programs = target.cores * max(tiles.summing_threads_per_core // threads, 1)
    return tile._replace(warps=threads // target.warp_size), min(programs, target.max_grid[0])
