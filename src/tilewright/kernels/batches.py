"""Many tensors to a launch: each program finds its tensor, then does what the one-tensor kernel would."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any

import torch
import triton
import triton.language as tl

from tilewright.core import Launch, Planner, Scalar, Spec, cdiv
from tilewright.kernels.hints import ONE
from tilewright.kernels.lang.casts import cast, round_to
from tilewright.kernels.lang.dependent_launch import wait_for_predecessor
from tilewright.kernels.lang.states import fold
from tilewright.kernels.pointwise.kernel import by_vectors, evaluate, evaluate_rest
from tilewright.kernels.reduction import Reduction

_SLOTS = 32  # always this many, so that one binary serves every list; spare slots get no programs
_STEPS = tl.constexpr(8)  # tiles that a program takes, over which it spreads the cost of finding its tensor
_PARTIALS = tl.constexpr(512)


@triton.jit
def _find(slots: tl.tuple, firsts: tl.tuple) -> tl.tuple:
    """The values of the last slot whose first program is not after this one, and this one's number in it."""
    program = tl.program_id(0)
    found, first = slots[0], firsts[0]
    for slot in tl.static_range(1, len(slots)):
        reached = program >= firsts[slot]
        chosen = ()  # type: tl.tuple
        for i in tl.static_range(len(found)):
            chosen = chosen + (tl.where(reached, slots[slot][i], found[i]),)
        found, first = chosen, tl.where(reached, firsts[slot], first)
    return found, program - first


@triton.jit(repr=lambda specialisation: f"tilewright_foreach_{specialisation.constants['FORMULA'].__name__}")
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
    slot, chunk = _find(slots, firsts)
    for tile in range(chunk * _STEPS, tl.minimum(chunk * _STEPS + _STEPS, tl.cdiv(slot[0] // COLUMNS, ROWS))):
        coordinates, mask = by_vectors(tl.cast(tile, tl.int32), slot[:1], ROWS, COLUMNS)
        evaluate(slot[1:], strides, coordinates, mask, statics, FORMULA, DTYPES, OUTPUTS)
    if COLUMNS > 1:  # noqa: SIM102 (this test is static, the next is not)
        if chunk == 0:
            evaluate_rest(slot[1:], strides, slot[0], statics, FORMULA, DTYPES, OUTPUTS, COLUMNS)


@triton.jit
def tilewright_foreach_partials(
    partials: tl.tensor,
    slots: tl.tuple,  # each is (numel, tensor)
    firsts: tl.tuple,
    start: tl.tensor,
    params: tl.tuple,
    LIFT: tl.constexpr,
    COMBINE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    wait_for_predecessor(PDL)
    slot, chunk = _find(slots, firsts)
    numel, x = slot
    rest = numel // COLUMNS * COLUMNS + tl.arange(0, ROWS)[:, None] * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    state = _lift(x, rest, (rest < numel) & (chunk == 0), start, params, LIFT)
    for tile in range(chunk * _STEPS, tl.minimum(chunk * _STEPS + _STEPS, tl.cdiv(numel // COLUMNS, ROWS))):
        coordinates, mask = by_vectors(tl.cast(tile, tl.int32), (numel,), ROWS, COLUMNS)
        state = COMBINE(state, _lift(x, coordinates[0], mask, start, params, LIFT))[0]
    total = fold(fold((state,), 1, COMBINE), 0, COMBINE)[0]
    tl.store(tl.broadcast_to(partials + tl.program_id(0), total.shape), total)


@triton.jit
def _lift(
    x: tl.tensor, at: tl.tensor, mask: tl.tensor, start: tl.tensor, params: tl.tuple, LIFT: tl.constexpr
) -> tl.tensor:
    return tl.where(mask, LIFT((round_to(tl.load(x + at, mask), start.dtype),), at, params)[0], start)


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
    begin, end, out = _find(slots, firsts)[0]
    state = tl.broadcast_to(start, (_PARTIALS,))
    for first in range(begin, end, _PARTIALS):
        at = first + tl.arange(0, _PARTIALS)
        state = COMBINE(state, tl.load(partials + at, at < end, other=start))[0]
    result = FINISH(fold((state,), 0, COMBINE), params)[0]
    tl.store(tl.broadcast_to(out, result.shape), cast(result, out.dtype.element_ty))


def merge_pointwise(p: Planner, launches: Sequence[Launch]) -> None:
    """Plans independent launches of the pointwise kernel as few, those over dense tensors together."""
    groups: dict[tuple[Any, ...], list[Launch]] = {}
    for launch in launches:
        operands, strides, sizes, _, statics = launch.args
        constants = launch.constants
        if len(sizes) > 1 or constants["INDEX"] is torch.int64 or any([s and s != (1,) for s in strides]):
            p.launch(launch.kernel, launch.grid, *launch.args, num_warps=launch.num_warps, **constants)
            continue
        kinds = tuple([(type(x), x.dtype, bool(s)) for x, s in zip(operands, strides)])
        key = (constants["FORMULA"].fn, constants["DTYPES"], constants["COLUMNS"], kinds, repr(statics))
        groups.setdefault(key, []).append(launch)

    for group in groups.values():
        _, strides, _, _, statics = group[0].args
        shared = {name: group[0].constants[name] for name in ("FORMULA", "DTYPES", "OUTPUTS", "COLUMNS")}
        slots = [(launch.args[2][0], *launch.args[0]) for launch in group]
        (rows, warps), steps = _tile(p, shared["COLUMNS"]), tuple([(ONE,) if s else () for s in strides])
        for number, (batch, counts) in enumerate(_batches(p, slots, rows, shared["COLUMNS"])):
            programs = sum(counts)
            if programs > p.target.max_grid[0]:  # the one-tensor kernel can loop, and this one cannot
                for launch in group[number * _SLOTS : (number + 1) * _SLOTS]:
                    p.launch(launch.kernel, launch.grid, *launch.args, num_warps=launch.num_warps, **launch.constants)
                continue
            arguments = (*_padded(batch, counts), steps, statics)
            p.launch(
                pointwise_batch,
                (programs,),
                *arguments,
                ROWS=rows,
                **shared,
                num_warps=warps,
            )


def reduce_each(
    p: Planner, kind: Reduction, outputs: Sequence[Spec], inputs: Sequence[Spec], start: Scalar, params: tuple[Any, ...]
) -> None:
    """Reduces dense tensors of one dtype, each to its own 0-d output. The state must be a single value."""
    columns = p.target.vector_bytes // inputs[0].dtype.itemsize if all([x.aligned for x in inputs]) else 1
    (rows, warps), results = _tile(p, columns), iter(outputs)
    for batch, counts in _batches(p, [(x.numel, x) for x in inputs], rows, columns):
        partials, ends = p.empty((sum(counts),), start.dtype), list(accumulate(counts))
        shared = {"COMBINE": kind.combine, "num_warps": warps}
        arguments = (partials, *_padded(batch, counts), start, params)
        p.launch(
            tilewright_foreach_partials,
            (ends[-1],),
            *arguments,
            LIFT=kind.lift,
            ROWS=rows,
            COLUMNS=columns,
            **shared,
        )
        spans = [(end - count, end, next(results)) for count, end in zip(counts, ends)]
        arguments = (partials, *_padded(spans, [1] * len(spans)), start, params)
        p.launch(tilewright_foreach_finish, (len(spans),), *arguments, FINISH=kind.finish, **shared)


def _tile(p: Planner, columns: int) -> tuple[int, int]:
    """Its rows and warps."""
    tiles = p.target.pointwise
    per_thread = tiles.vectors_per_thread if columns > 1 else tiles.scalars_per_thread
    return tiles.fit(tiles.warps * p.target.warp_size * per_thread, columns)


def _batches(p: Planner, slots: list[Any], rows: int, columns: int) -> Iterator[tuple[list[Any], list[int]]]:
    """Each launch's slots, and the programs of each slot. Pointers are made alike, to share one binary."""
    for first in range(0, len(slots), _SLOTS):
        batch: list[Any] = [
            tuple(
                [
                    x._replace(aligned=columns > 1 and x.aligned, small_storage=False) if type(x) is Spec else x
                    for x in slot
                ]
            )
            for slot in slots[first : first + _SLOTS]
        ]
        counts = [cdiv(slot[0], _STEPS.value * rows * columns) or 1 for slot in batch]
        yield batch, counts


def _padded(batch: list[Any], counts: list[int]) -> tuple[tuple[Any, ...], tuple[int, ...]]:
    spare = _SLOTS - len(batch)
    firsts = [0, *accumulate(counts)]
    return tuple(batch + batch[:1] * spare), tuple(firsts[:-1] + firsts[-1:] * spare)
