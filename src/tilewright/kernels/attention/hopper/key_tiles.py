"""What the backward kernels share. A program holds a tile of keys, and steps through the queries that see it.

Scores are [keys, queries], so the weights and their gradients are left operands straight from registers.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tilewright.kernels.attention.hopper.form import Problem
from tilewright.kernels.attention.hopper.tiles import hide_unseen
from tilewright.kernels.attention.hopper.work import KeyWork, coordinates, find_key_work
from tilewright.kernels.attention.schedule import Schedule
from tilewright.kernels.lang import hopper
from tilewright.kernels.lang.hopper import Ring, as_matrix
from tilewright.kernels.lang.math import LOG2_E


class Loads(NamedTuple):
    numbers: Ring  # of the tiles
    keys: Ring  # k and v
    queries: Ring  # q, the result's gradient, and the rows' statistics


class Step(NamedTuple):
    """A block of one head's queries."""

    start: Any
    head: Any  # counted from the tile's first


@gluon.jit
def first_step(work: KeyWork, FORM: gl.constexpr) -> Step:
    """Blocks go backwards, so that under a causal mask all tiles begin with the same one and share it in L2."""
    return Step(work.queries.first + (work.end_block - 1) * FORM.rows, 0)


@gluon.jit
def next_step(step: Step, work: KeyWork, FORM: gl.constexpr) -> Step:
    """With a loop over the heads instead, ptxas would compute the mask of every block before it."""
    is_last = step.head + 1 == work.heads
    return Step(gl.where(is_last, step.start - FORM.rows, step.start), gl.where(is_last, 0, step.head + 1))


@gluon.jit
def new_loads(
    of_keys: gl.tuple, of_queries: gl.tuple, CONSUMERS: gl.constexpr, OTHERS: gl.constexpr, FORM: gl.constexpr
) -> Loads:
    """OTHERS are further roles that need the tiles' numbers."""
    return Loads(
        hopper.new_number_ring(1, CONSUMERS + OTHERS),
        hopper.ring_of([hopper.slots_for(x, 1) for x in of_keys], 1, 1, CONSUMERS),
        hopper.ring_of([hopper.slots_for(x, FORM.stages) for x in of_queries], FORM.stages, 1, CONSUMERS),
    )


@gluon.jit
def produce(
    loads: Loads,
    problem: Problem,
    of_keys: gl.tuple,
    of_queries: gl.tuple,
    schedule: Schedule,
    counter: gl.tensor,
    FORM: gl.constexpr,
) -> None:
    """Even the first tile is drawn, so that no tile waits for a program that has not started."""
    number, drawn, count = gl.atomic_add(counter, 1, sem="relaxed"), 0, 0
    while number < schedule.heads * schedule.tiles:
        work = find_key_work(number, problem, schedule, FORM)
        if work.has_tile:
            hopper.send_numbers(loads.numbers, drawn, (number,))
            hopper.fill_all(loads.keys, drawn, of_keys, coordinates(work, work.kv_head, work.keys, 0))
            step = first_step(work, FORM)
            for _ in range(work.steps):
                at = coordinates(work, work.first_head + step.head, work.queries, step.start - work.queries.first)
                hopper.fill_all(loads.queries, count, of_queries, at)
                count, step = count + 1, next_step(step, work, FORM)
            drawn += 1
        number = gl.atomic_add(counter, 1, sem="relaxed")
    hopper.send_numbers(loads.numbers, drawn, (-1,))


@gluon.jit
def take_step(loads: Loads, n: gl.tensor) -> gl.tuple:
    """Waits for the n-th step, and returns k, v, q, the result's gradient and the statistics."""
    slot = hopper.wait_until_full(loads.queries, n)
    held = [as_matrix(x.index(only_slot(n))) for x in loads.keys.tiles]
    return held + [as_matrix(x.index(slot)) for x in loads.queries.tiles]


@gluon.jit
def only_slot(n: gl.tensor) -> gl.tensor:
    """Returns 0 at run time. With a constant slot, all its products' addresses would be hoisted, and would spill."""
    return n >> 31


@gluon.jit
def weights_of(
    scores: gl.tensor,
    stats: gl.shared_memory_descriptor,
    work: KeyWork,
    first: gl.tensor,
    start: gl.tensor,
    scale: gl.tensor,
) -> gl.tensor:
    """Returns the softmax weights of a warpgroup's keys from `first`, for the queries from `start`."""
    scores = hide_unseen(scores, first, start, work.queries, -work.high, -work.low, work.keys)
    shift, log2_norm = _by_column(stats, 0)
    return gl.exp2(gl.fma(scores - shift, scale * LOG2_E, log2_norm))


@gluon.jit
def deltas(stats: gl.shared_memory_descriptor) -> gl.tensor:
    return _by_column(stats, 2)[0]


@gluon.jit
def _by_column(stats: gl.shared_memory_descriptor, FIRST: gl.constexpr) -> gl.tuple:
    """Two statistics from [queries, 4]. A thread reads those of its own columns of the scores."""
    by_column: gl.constexpr = gl.SliceLayout(0, hopper.accumulator_layout(stats.shape[0]))
    pair = stats.slice(FIRST, 2, 1).load(_pair_layout(stats.shape[0])).split()
    return [gl.convert_layout(x, by_column, assert_trivial=True)[None, :] for x in pair]


@gluon.constexpr_function
def _pair_layout(queries: int) -> Any:
    registers = [[0, 1], [1, 0], *[[2**bit, 0] for bit in range(3, queries.bit_length() - 1)]]
    lanes = [[2, 0], [4, 0], [0, 0], [0, 0], [0, 0]]
    return gl.DistributedLinearLayout(registers, lanes, [[0, 0], [0, 0]], [], [queries, 2])
