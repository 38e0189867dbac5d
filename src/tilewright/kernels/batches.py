"""Multi-tensor kernels for foreach: each program looks up its tensor, then works as the one-tensor kernel does."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any

import torch
import triton
import triton.language as tl

from tilewright.core import Launch, Planner, Scalar, Spec, cdiv
from tilewright.kernels.hints import ONE, named_after
from tilewright.kernels.lang.casts import cast, round_to
from tilewright.kernels.lang.dependent_launch import wait_for_predecessor
from tilewright.kernels.lang.states import fold
from tilewright.kernels.pointwise.kernel import by_vectors, evaluate, evaluate_tail
from tilewright.kernels.reduction import Reduction

_SLOTS = 32  # tensors per launch. Shorter lists are padded, so that one binary serves every length
_STEPS = tl.constexpr(8)  # tiles per program, to amortise the lookup of its tensor
_PARTIALS = tl.constexpr(512)  # partial results that the second launch of a reduction reads in one step

_Slot = tuple[Any, ...]  # one tensor's arguments, flat so that `_find_slot` can select each with `tl.where`


@triton.jit
def _find_slot(slots: tl.tuple, firsts: tl.tuple) -> tl.tuple:
    """Returns this program's slot, and its index among that slot's programs. `firsts` has each slot's first one."""
    program = tl.program_id(0)
    found, first = slots[0], firsts[0]
    for slot in tl.static_range(1, len(slots)):
        reached = program >= firsts[slot]
        chosen = ()  # type: tl.tuple
        for i in tl.static_range(len(found)):
            chosen = chosen + (tl.where(reached, slots[slot][i], found[i]),)
        found, first = chosen, tl.where(reached, firsts[slot], first)
    return found, program - first


@triton.jit(repr=named_after("FORMULA", "tilewright_foreach"))
def pointwise_batch(
    slots: tl.tuple,  # each is (numel, *operands)
    firsts: tl.tuple,
    strides: tl.tuple,
    statics: tl.tuple,
    FORMULA: tl.constexpr,
    DTYPES: tl.constexpr,
    OUTPUTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    wait_for_predecessor(PDL)
    slot, chunk = _find_slot(slots, firsts)
    numel, operands = slot[0], slot[1:]
    for tile in range(chunk * _STEPS, tl.minimum(chunk * _STEPS + _STEPS, tl.cdiv(numel // COLUMNS, ROWS))):
        coordinates, mask = by_vectors(tl.cast(tile, tl.int32), (numel,), ROWS, COLUMNS)
        evaluate(operands, strides, coordinates, mask, statics, FORMULA, DTYPES, OUTPUTS)
    if COLUMNS > 1:  # noqa: SIM102 (only the outer test is made at compile time)
        if chunk == 0:
            evaluate_tail(operands, strides, numel, statics, FORMULA, DTYPES, OUTPUTS, COLUMNS)


@triton.jit
def tilewright_foreach_partials(
    partials: tl.tensor,
    slots: tl.tuple,  # each is (numel, tensor)
    firsts: tl.tuple,
    start: tl.tensor,
    params: tl.tuple,
    TRANSFORM: tl.constexpr,
    COMBINE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    wait_for_predecessor(PDL)
    slot, chunk = _find_slot(slots, firsts)
    numel, x = slot
    tail = numel // COLUMNS * COLUMNS + tl.arange(0, ROWS)[:, None] * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    state = _load_terms(x, tail, (tail < numel) & (chunk == 0), start, params, TRANSFORM)
    for tile in range(chunk * _STEPS, tl.minimum(chunk * _STEPS + _STEPS, tl.cdiv(numel // COLUMNS, ROWS))):
        coordinates, mask = by_vectors(tl.cast(tile, tl.int32), (numel,), ROWS, COLUMNS)
        state = COMBINE(state, _load_terms(x, coordinates[0], mask, start, params, TRANSFORM))[0]
    total = fold(fold((state,), 1, COMBINE), 0, COMBINE)[0]
    tl.store(tl.broadcast_to(partials + tl.program_id(0), total.shape), total)


@triton.jit
def _load_terms(
    x: tl.tensor, at: tl.tensor, mask: tl.tensor, start: tl.tensor, params: tl.tuple, TRANSFORM: tl.constexpr
) -> tl.tensor:
    return tl.where(mask, TRANSFORM((round_to(tl.load(x + at, mask), start.dtype),), at, params)[0], start)


@triton.jit
def tilewright_foreach_finish(
    partials: tl.tensor,
    slots: tl.tuple,  # each is (first partial, end, result)
    firsts: tl.tuple,
    start: tl.tensor,
    params: tl.tuple,
    COMBINE: tl.constexpr,
    FINISH: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    wait_for_predecessor(PDL)
    slot, _ = _find_slot(slots, firsts)
    begin, end, out = slot
    state = tl.broadcast_to(start, (_PARTIALS,))
    for first in range(begin, end, _PARTIALS):
        at = first + tl.arange(0, _PARTIALS)
        state = COMBINE(state, tl.load(partials + at, at < end, other=start))[0]
    result = FINISH(fold((state,), 0, COMBINE), params)[0]
    tl.store(tl.broadcast_to(out, result.shape), cast(result, out.dtype.element_ty))


def merge_pointwise(p: Planner, launches: Sequence[Launch]) -> None:
    """Plans independent pointwise launches again, merging those that apply one formula to dense tensors."""
    groups: dict[tuple[Any, ...], list[tuple[Launch, _Slot]]] = {}
    for launch in launches:
        operands, strides, sizes, _, statics = launch.args
        constants = launch.constants
        if len(sizes) > 1 or constants["INDEX"] is torch.int64 or any([s and s != (1,) for s in strides]):
            _launch_alone(p, launch)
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
        for number, (batch, counts) in enumerate(_batches(slots, rows, shared["COLUMNS"])):
            if sum(counts) <= p.target.max_grid[0]:
                args = (*_padded(batch, counts), strides, statics)
                p.launch(pointwise_batch, (sum(counts),), *args, ROWS=rows, **shared, num_warps=warps)
            else:  # only the one-tensor kernel can loop over more tiles than the grid allows
                for launch in members[number * _SLOTS : (number + 1) * _SLOTS]:
                    _launch_alone(p, launch)


def reduce_each(
    p: Planner, kind: Reduction, outputs: Sequence[Spec], inputs: Sequence[Spec], start: Scalar, params: tuple[Any, ...]
) -> None:
    """Reduces dense tensors of one dtype, each to its own 0-d output. The state must be a single value."""
    columns = p.target.vector_bytes // inputs[0].dtype.itemsize if all([x.aligned for x in inputs]) else 1
    (rows, warps), results = _tile(p, columns), iter(outputs)
    shared = {"COMBINE": kind.combine, "num_warps": warps}
    first_pass = {"TRANSFORM": kind.transform, "ROWS": rows, "COLUMNS": columns, **shared}
    for batch, counts in _batches([(x.numel, x) for x in inputs], rows, columns):
        partials, ends = p.empty((sum(counts),), start.dtype), list(accumulate(counts))
        args = (partials, *_padded(batch, counts), start, params)
        p.launch(tilewright_foreach_partials, (ends[-1],), *args, **first_pass)
        spans = [(end - count, end, next(results)) for count, end in zip(counts, ends)]
        args = (partials, *_padded(spans, [1] * len(spans)), start, params)
        p.launch(tilewright_foreach_finish, (len(spans),), *args, FINISH=kind.finish, **shared)


def _launch_alone(p: Planner, launch: Launch) -> None:
    p.launch(launch.kernel, launch.grid, *launch.args, num_warps=launch.num_warps, **launch.constants)


def _tile(p: Planner, columns: int) -> tuple[int, int]:
    """Returns a tile's rows and warps."""
    tiles = p.target.pointwise
    per_thread = tiles.vectors_per_thread if columns > 1 else tiles.scalars_per_thread
    return tiles.fit(tiles.warps * p.target.warp_size * per_thread, columns)


def _batches(slots: Sequence[_Slot], rows: int, columns: int) -> Iterator[tuple[list[_Slot], list[int]]]:
    """Yields each launch's slots, and the number of programs for each slot."""
    for first in range(0, len(slots), _SLOTS):
        batch, counts = [], []
        for numel, *operands in slots[first : first + _SLOTS]:
            for i, x in enumerate(operands):
                if type(x) is Spec:  # drop the pointer hints that differ between tensors, so that one binary serves all
                    operands[i] = x._replace(aligned=columns > 1 and x.aligned, small_storage=False)
            batch.append((numel, *operands))
            counts.append(cdiv(numel, _STEPS.value * rows * columns) or 1)
        yield batch, counts


def _padded(batch: Sequence[_Slot], counts: list[int]) -> tuple[tuple[_Slot, ...], tuple[int, ...]]:
    """Returns the kernels' `slots` and `firsts`. A padding slot starts after the last program, so none reaches it."""
    spare = _SLOTS - len(batch)
    *firsts, end = 0, *accumulate(counts)
    return (*batch, *[batch[0]] * spare), (*firsts, *[end] * spare)
