"""One warp loads tiles by TMA, and two warpgroups each attend with 64 of a tile's queries.

Programs are persistent. The loading warp draws their tiles from a counter, longest first, and runs ahead into the next.
"""

from __future__ import annotations

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from tilewright.kernels.attention.access import address
from tilewright.kernels.attention.forward_kernels import Results, add_sink, finite, fused_softmax_step, scaled_max
from tilewright.kernels.attention.hopper.form import Problem
from tilewright.kernels.attention.hopper.tiles import as_operand, hide_unseen, rows_of, start_scores, store_rows
from tilewright.kernels.attention.hopper.work import Work, coordinates, find_work
from tilewright.kernels.attention.schedule import Schedule
from tilewright.kernels.lang import hopper
from tilewright.kernels.lang.dependent_launch import wait_for_predecessor
from tilewright.kernels.lang.hopper import WARPGROUP_ROWS, Ring, accumulator_layout, release, take
from tilewright.kernels.lang.math import LOG2_E

_CONSUMERS = gl.constexpr(2)


class Rings(NamedTuple):
    numbers: Ring  # of the tiles
    q: Ring  # with a slot for each consumer
    k: Ring
    v: Ring


@gluon.jit(repr=lambda _: "tilewright_hopper_attention_forward")
def forward(
    descriptors: gl.tuple,  # of q, k and v
    problem: Problem,
    results: Results,
    schedule: Schedule,
    counter: gl.tensor,  # it starts at zero
    FORM: gl.constexpr,
    PDL: gl.constexpr,
) -> None:
    rings = Rings(
        hopper.new_number_ring(1, _CONSUMERS),
        hopper.new_ring(descriptors[0], _CONSUMERS, 1),
        hopper.new_ring(descriptors[1], FORM.stages, _CONSUMERS),
        hopper.new_ring(descriptors[2], FORM.stages, _CONSUMERS),
    )
    wait_for_predecessor(PDL)
    hopper.run_roles(
        (_consume, (rings, problem, results, schedule, FORM)),
        _CONSUMERS,
        [(_produce, (rings, problem, descriptors, schedule, counter, FORM))],
        1,
        FORM.registers,
    )


@gluon.jit
def _produce(
    rings: Rings, problem: Problem, descriptors: gl.tuple, schedule: Schedule, counter: gl.tensor, FORM: gl.constexpr
) -> None:
    number, drawn, q_count, count = gl.program_id(0), 0, 0, 0
    while number < schedule.heads * schedule.tiles:
        work = find_work(number, problem, schedule, FORM)
        if work.steps > 0:
            hopper.send_numbers(rings.numbers, drawn, (number,))
            for consumer in gl.static_range(_CONSUMERS):
                at = coordinates(work, work.head, work.queries, consumer * WARPGROUP_ROWS)
                hopper.fill(rings.q, q_count + consumer, descriptors[0], at)
            drawn, q_count = drawn + 1, q_count + _CONSUMERS
            for step in range(work.steps):
                at = coordinates(work, work.head // problem.sizes.group, work.keys, step * FORM.keys)
                hopper.fill(rings.k, count, descriptors[1], at)
                hopper.fill(rings.v, count, descriptors[2], at)
                count += 1
        number = gl.num_programs(0) + gl.atomic_add(counter, 1, sem="relaxed")
    hopper.send_numbers(rings.numbers, drawn, (-1,))


@gluon.jit
def _consume(
    rings: Rings, problem: Problem, results: Results, schedule: Schedule, FORM: gl.constexpr, CONSUMER: gl.constexpr
) -> None:
    number, drawn, count = hopper.receive_numbers(rings.numbers, 0)[0], 0, 0
    while number >= 0:
        work = find_work(number, problem, schedule, FORM)
        first = work.queries.first + CONSUMER * WARPGROUP_ROWS
        _attend(rings, drawn * _CONSUMERS + CONSUMER, count, work, first, problem.scale, results, FORM)
        drawn, count = drawn + 1, count + work.steps
        number = hopper.receive_numbers(rings.numbers, drawn)[0]


@gluon.jit
def _attend(
    rings: Rings,
    q_count: gl.tensor,
    count: gl.tensor,
    work: Work,
    first: gl.tensor,
    scale: gl.tensor,
    results: Results,
    FORM: gl.constexpr,
) -> None:
    """A step starts its own scores and the last step's product with V. Meanwhile the other warpgroup does softmax."""
    WIDTH: gl.constexpr = rings.v.tiles.shape[-1]
    by_result: gl.constexpr = gl.SliceLayout(1, accumulator_layout(WIDTH))
    q, start = take(rings.q, q_count), work.keys.first

    scores = warpgroup_mma_wait(0, [start_scores(q, take(rings.k, count))])
    release(rings.k, count)
    row_max = gl.full([WARPGROUP_ROWS], float("-inf"), gl.float32, gl.SliceLayout(1, scores.type.layout))
    scores = hide_unseen(scores, first, start, work.keys, work.low, work.high)
    row_max, offset, p, _ = fused_softmax_step(scores, row_max, row_max, scale * LOG2_E)
    row_sum, weights, acc = gl.sum(p, 1), as_operand(p, rings.v.tiles), hopper.zeros(WIDTH)
    for _step in range(1, work.steps):
        start += FORM.keys
        pending_scores = start_scores(q, take(rings.k, count + 1))
        pending = warpgroup_mma(weights, take(rings.v, count), acc, is_async=True)
        scores = warpgroup_mma_wait(1, [pending_scores])
        release(rings.k, count + 1)
        scores = hide_unseen(scores, first, start, work.keys, work.low, work.high)
        row_max, offset, p, alpha = fused_softmax_step(scores, row_max, offset, scale * LOG2_E)
        row_sum = gl.fma(row_sum, alpha, gl.sum(p, 1))
        acc, _weights = warpgroup_mma_wait(0, [pending, weights])  # the product reads their registers until then
        release(rings.v, count)
        acc, weights = acc * gl.convert_layout(alpha, by_result)[:, None], as_operand(p, rings.v.tiles)
        count += 1
    release(rings.q, q_count)
    pending = warpgroup_mma(weights, take(rings.v, count), acc, is_async=True)
    factor = _finish_softmax(results, work, first, scaled_max(row_max, offset, scale), row_sum)
    acc, _weights = warpgroup_mma_wait(0, [pending, weights])
    release(rings.v, count)
    store_rows(
        results.out, (work.batch, work.head), work.queries, first, acc * gl.convert_layout(factor, by_result)[:, None]
    )


@gluon.jit
def _finish_softmax(
    results: Results, work: Work, first: gl.tensor, row_max: gl.tensor, row_sum: gl.tensor
) -> gl.tensor:
    """Stores the lse, and returns the factor on the accumulator. A row that saw no key gives zeros for both."""
    alpha = 1.0
    if results.sinks is not None:
        sink = gl.load(address(results.sinks, (work.head,))).to(gl.float32)
        row_max, row_sum, alpha = add_sink(row_max, row_sum, sink)
    row_sum = gl.where(row_sum == 0, 1.0, row_sum)
    if results.lse is not None:
        layout: gl.constexpr = row_sum.type.layout.parent
        rows, valid = rows_of((work.batch, work.head), work.queries, first, layout)
        gl.store(address(results.lse, rows), finite(row_max) + gl.log(row_sum), valid)
    return alpha / row_sum
