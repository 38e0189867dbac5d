"""Multi-tensor kernels for foreach: each program looks up its tensor, then works as the one-tensor kernel does."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any

import torch
import triton
import triton.language as tl

from tilewright.core import Decline, Launch, Planner, Scalar, Spec, cdiv
from tilewright.core.layout import is_dense
from tilewright.kernels.hints import INT32_REACH, ONE, named_after
from tilewright.kernels.lang import math as tm
from tilewright.kernels.lang.casts import cast, round_to, widen
from tilewright.kernels.lang.dependent_launch import wait_for_predecessor
from tilewright.kernels.lang.states import fold
from tilewright.kernels.pointwise.kernel import by_vectors, evaluate, evaluate_tail
from tilewright.kernels.reduction import Reduction

_SLOTS = 32  # tensors per launch. Shorter lists are padded, so that one binary serves every length
_STEPS = tl.constexpr(8)  # tiles in a chunk, which one program takes, to amortise the lookup of its tensor
_PARTIALS = tl.constexpr(512)  # partial results that the second launch of a reduction reads in one step

_Slot = tuple[Any, ...]  # one tensor's arguments, flat so that `_find_slot` can select each with `tl.where`


@triton.jit
def _find_slot(chunk: tl.tensor, slots: tl.tuple, firsts: tl.tuple) -> tl.tuple:
    """Returns a chunk's slot, and its index among that slot's chunks. `firsts` has each slot's first one."""
    found, first = slots[0], firsts[0]
    for slot in tl.static_range(1, len(slots)):
        reached = chunk >= firsts[slot]
        chosen = ()  # type: tl.tuple
        for i in tl.static_range(len(found)):
            chosen = chosen + (tl.where(reached, slots[slot][i], found[i]),)
        found, first = chosen, tl.where(reached, firsts[slot], first)
    return found, chunk - first


@triton.jit(repr=named_after("FORMULA", "tilewright_foreach"))
def pointwise_batch(
    slots: tl.tuple,  # each is (numel, *operands)
    firsts: tl.tuple,
    chunks: tl.tensor,
    strides: tl.tuple,
    statics: tl.tuple,
    FORMULA: tl.constexpr,
    DTYPES: tl.constexpr,
    OUTPUTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    LOOP: tl.constexpr,  # there are more chunks than programs
    PDL: tl.constexpr,
) -> None:
    wait_for_predecessor(PDL)
    first = tl.program_id(0)
    for index in range(first, chunks if LOOP else first + 1, tl.num_programs(0) if LOOP else 1):
        slot, chunk = _find_slot(tl.cast(index, tl.int32), slots, firsts)
        numel, operands = slot[0], slot[1:]
        for tile in range(chunk * _STEPS, _end_tile(chunk, numel, ROWS, COLUMNS)):
            coordinates, mask = by_vectors(tl.cast(tile, tl.int32), (numel,), ROWS, COLUMNS)
            evaluate(operands, strides, coordinates, mask, statics, FORMULA, DTYPES, OUTPUTS)
        if COLUMNS > 1:  # noqa: SIM102 (only the outer test is made at compile time)
            if chunk == 0:
                evaluate_tail(operands, strides, numel, statics, FORMULA, DTYPES, OUTPUTS, COLUMNS)


@triton.jit
def _end_tile(chunk: tl.tensor, numel: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tensor:
    return tl.minimum(chunk * _STEPS + _STEPS, tl.cdiv(numel // COLUMNS, ROWS))


@triton.jit
def _tail(chunk: tl.tensor, numel: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tuple:
    """Returns the positions and the mask of the elements after the last whole vector, which the first chunk takes."""
    at = numel // COLUMNS * COLUMNS + tl.arange(0, ROWS)[:, None] * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    return at, (at < numel) & (chunk == 0)


@triton.jit
def tilewright_foreach_partials(
    slots: tl.tuple,  # each is (numel, tensor)
    firsts: tl.tuple,
    chunks: tl.tensor,
    partials: tl.tensor,
    start: tl.tensor,
    params: tl.tuple,
    TRANSFORM: tl.constexpr,
    COMBINE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    LOOP: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    wait_for_predecessor(PDL)
    first = tl.program_id(0)
    for index in range(first, chunks if LOOP else first + 1, tl.num_programs(0) if LOOP else 1):
        slot, chunk = _find_slot(tl.cast(index, tl.int32), slots, firsts)
        numel, x = slot
        tail, tail_mask = _tail(chunk, numel, ROWS, COLUMNS)
        state = _load_terms(x, tail, tail_mask, start, params, TRANSFORM)
        for tile in range(chunk * _STEPS, _end_tile(chunk, numel, ROWS, COLUMNS)):
            coordinates, mask = by_vectors(tl.cast(tile, tl.int32), (numel,), ROWS, COLUMNS)
            state = COMBINE(state, _load_terms(x, coordinates[0], mask, start, params, TRANSFORM))[0]
        total = fold(fold((state,), 1, COMBINE), 0, COMBINE)[0]
        tl.store(tl.broadcast_to(partials + index, total.shape), total)


@triton.jit
def _load_terms(
    x: tl.tensor, at: tl.tensor, mask: tl.tensor, start: tl.tensor, params: tl.tuple, TRANSFORM: tl.constexpr
) -> tl.tensor:
    return tl.where(mask, TRANSFORM((round_to(tl.load(x + at, mask), start.dtype),), at, params)[0], start)


@triton.jit
def tilewright_foreach_finish(
    slots: tl.tuple,  # each is (first partial, end, result)
    firsts: tl.tuple,
    chunks: tl.tensor,  # one for each slot
    partials: tl.tensor,
    start: tl.tensor,
    params: tl.tuple,
    COMBINE: tl.constexpr,
    FINISH: tl.constexpr,
    LOOP: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    wait_for_predecessor(PDL)
    first = tl.program_id(0)
    for index in range(first, chunks if LOOP else first + 1, tl.num_programs(0) if LOOP else 1):
        begin, end, out = _find_slot(tl.cast(index, tl.int32), slots, firsts)[0]
        state = tl.broadcast_to(start, (_PARTIALS,))
        for position in range(begin, end, _PARTIALS):
            at = position + tl.arange(0, _PARTIALS)
            state = COMBINE(state, tl.load(partials + at, at < end, other=start))[0]
        result = FINISH(fold((state,), 0, COMBINE), params)[0]
        tl.store(tl.broadcast_to(out, result.shape), cast(result, out.dtype.element_ty))


@triton.jit
def tilewright_foreach_unscale(
    slots: tl.tuple,  # each is (numel, tensor)
    firsts: tl.tuple,
    chunks: tl.tensor,
    found_inf: tl.tensor,
    inv_scale: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    LOOP: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Every program that writes `found_inf` writes 1, so their order does not matter."""
    wait_for_predecessor(PDL)
    first, factor = tl.program_id(0), tl.load(inv_scale)
    for index in range(first, chunks if LOOP else first + 1, tl.num_programs(0) if LOOP else 1):
        slot, chunk = _find_slot(tl.cast(index, tl.int32), slots, firsts)
        numel, x = slot
        tail, tail_mask = _tail(chunk, numel, 1, COLUMNS)
        largest = tl.broadcast_to(_unscale(x + tail, tail_mask, factor), (ROWS, COLUMNS))
        for tile in range(chunk * _STEPS, _end_tile(chunk, numel, ROWS, COLUMNS)):
            coordinates, mask = by_vectors(tl.cast(tile, tl.int32), (numel,), ROWS, COLUMNS)
            largest = tm.maximum(largest, _unscale(x + coordinates[0], mask, factor))
        if tl.min((largest < float("inf")).to(tl.int32)) == 0:
            tl.store(found_inf, 1.0)


@triton.jit
def _unscale(pointers: tl.tensor, mask: tl.tensor, factor: tl.tensor) -> tl.tensor:
    """Returns the magnitudes that it read. Before a fused optimizer the factor is 1, and it only reads."""
    x = widen(tl.load(pointers, mask, other=0))
    tl.store(pointers, cast(x * factor, pointers.dtype.element_ty), mask & (factor != 1))
    return tl.abs(x)


def merge_pointwise(p: Planner, launches: Sequence[Launch]) -> None:
    """Plans independent pointwise launches again, merging those that apply one formula to dense tensors.

    A launch's statics are passed once for all tensors, so arguments that the tensors share belong there.
    """
    groups: dict[tuple[Any, ...], list[tuple[Launch, _Slot]]] = {}
    for launch in launches:
        operands, strides, sizes, _, statics = launch.args
        constants = launch.constants
        if len(sizes) > 1 or constants["INDEX"] is torch.int64 or any([s and s != (1,) for s in strides]):
            p.launch(launch.kernel, launch.grid, *launch.args, num_warps=launch.num_warps, **constants)
            continue
        kinds = tuple([(type(x), x.dtype, bool(s)) for x, s in zip(operands, strides)])
        key = (constants["FORMULA"].fn, constants["DTYPES"], constants["COLUMNS"], kinds, repr(statics))
        groups.setdefault(key, []).append((launch, sizes + operands))

    for group in groups.values():
        members, slots = zip(*group)
        _, strides, _, _, statics = members[0].args
        strides = tuple([(ONE,) if s else () for s in strides])
        shared = {name: members[0].constants[name] for name in ("FORMULA", "DTYPES", "OUTPUTS", "COLUMNS")}
        rows, warps = _tile(p, shared["COLUMNS"])
        for batch, counts in _batches(slots, rows, shared["COLUMNS"]):
            _launch(p, pointwise_batch, batch, counts, strides, statics, ROWS=rows, **shared, num_warps=warps)


def reduce_each(
    p: Planner, kind: Reduction, outputs: Sequence[Spec], inputs: Sequence[Spec], start: Scalar, params: tuple[Any, ...]
) -> None:
    """Reduces dense tensors of one dtype, each to its own 0-d output. The state must be a single value."""
    columns = _vector_width(p, inputs)
    (rows, warps), results = _tile(p, columns), iter(outputs)
    shared = {"COMBINE": kind.combine, "num_warps": warps}
    first_pass = {"TRANSFORM": kind.transform, "ROWS": rows, "COLUMNS": columns, **shared}
    for batch, counts in _batches([(x.numel, x) for x in inputs], rows, columns):
        args = (p.empty((sum(counts),), start.dtype), start, params)
        _launch(p, tilewright_foreach_partials, batch, counts, *args, **first_pass)
        spans = [(end - count, end, next(results)) for count, end in zip(counts, accumulate(counts))]
        _launch(p, tilewright_foreach_finish, spans, [1] * len(spans), *args, FINISH=kind.finish, **shared)


def unscale_each(p: Planner, tensors: Sequence[Spec], found_inf: Spec, inv_scale: Spec) -> None:
    """Multiplies dense tensors of one dtype by `inv_scale`, and sets `found_inf` if an element was not finite."""
    columns = _vector_width(p, tensors)
    rows, warps = _tile(p, columns)
    tile = {"ROWS": rows, "COLUMNS": columns, "num_warps": warps}
    for batch, counts in _batches([(x.numel, x) for x in tensors], rows, columns):
        _launch(p, tilewright_foreach_unscale, batch, counts, found_inf, inv_scale, **tile)


def require_dense(tensors: Sequence[Spec]) -> None:
    """Declines the tensors that `reduce_each` and `unscale_each` cannot take."""
    if not tensors or any([x.dtype is not tensors[0].dtype or not is_dense(x) for x in tensors]):
        raise Decline("the tensors are not dense and of one dtype")
    if any([x.numel > INT32_REACH for x in tensors]):
        raise Decline("a tensor has over 2**31 elements")


def _vector_width(p: Planner, tensors: Sequence[Spec]) -> int:
    return p.target.vector_bytes // tensors[0].dtype.itemsize if all([x.aligned for x in tensors]) else 1


def _tile(p: Planner, columns: int) -> tuple[int, int]:
    """Returns a tile's rows and warps."""
    tiles = p.target.pointwise
    per_thread = tiles.vectors_per_thread if columns > 1 else tiles.scalars_per_thread
    return tiles.fit(tiles.warps * p.target.warp_size * per_thread, columns)


def _batches(slots: Sequence[_Slot], rows: int, columns: int) -> Iterator[tuple[list[_Slot], list[int]]]:
    """Yields each launch's slots, and the number of chunks for each slot."""
    for first in range(0, len(slots), _SLOTS):
        batch, counts = [], []
        for numel, *operands in slots[first : first + _SLOTS]:
            for i, x in enumerate(operands):
                if type(x) is Spec:  # drop the pointer hints that differ between tensors, so that one binary serves all
                    operands[i] = x._replace(aligned=columns > 1 and x.aligned, small_storage=False)
            batch.append((numel, *operands))
            counts.append(cdiv(numel, _STEPS.value * rows * columns) or 1)
        yield batch, counts


def _launch(p: Planner, kernel: Any, batch: Sequence[_Slot], counts: list[int], *args: Any, **constants: Any) -> None:
    """A padding slot starts after the last chunk, so no program reaches it."""
    spare = _SLOTS - len(batch)
    *firsts, chunks = 0, *accumulate(counts)
    slots, programs = (*batch, *[batch[0]] * spare), min(chunks, p.target.max_grid[0])
    p.launch(
        kernel, (programs,), slots, (*firsts, *[chunks] * spare), chunks, *args, LOOP=programs < chunks, **constants
    )
