"""The gradients of k and v for heads of 256, where one of them fills half of a warpgroup's registers.

Both warpgroups have the same 64 keys. One computes the weights and v's gradient. The other takes the weights from it,
and computes their gradient and k's. Shared memory has no room for q's, which the portable kernel computes.
"""

from __future__ import annotations

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from tilewright.kernels.attention.hopper.form import KeyPass, Problem
from tilewright.kernels.attention.hopper.key_tiles import (
    Loads,
    deltas,
    first_step,
    new_loads,
    next_step,
    produce,
    take_step,
    weights_of,
)
from tilewright.kernels.attention.hopper.tiles import as_operand, start_scores, store_rows
from tilewright.kernels.attention.hopper.work import find_key_work
from tilewright.kernels.attention.schedule import Schedule
from tilewright.kernels.lang import hopper
from tilewright.kernels.lang.dependent_launch import wait_for_predecessor
from tilewright.kernels.lang.hopper import Ring, release

_CONSUMERS = gl.constexpr(2)


@gluon.jit(repr=lambda _: "tilewright_hopper_attention_dkdv")
def backward_dkdv(
    call: KeyPass,
    counter: gl.tensor,  # it starts at zero
    FORM: gl.constexpr,
    PDL: gl.constexpr,
) -> None:
    loads = new_loads(call.of_keys, call.of_queries, _CONSUMERS, 0, FORM)
    weights = gl.allocate_shared_memory(gl.float32, [1, FORM.keys * FORM.rows], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    handed = hopper.ring_of(weights, 1, 1, 1)
    wait_for_predecessor(PDL)
    hopper.run_roles(
        (_consume, (loads, handed, call.problem, call.grads, call.schedule, FORM)),
        _CONSUMERS,
        [(produce, (loads, call.problem, call.of_keys, call.of_queries, call.schedule, counter, FORM))],
        1,
        FORM.registers,
    )


@gluon.jit
def _consume(
    loads: Loads,
    handed: Ring,
    problem: Problem,
    grads: gl.tuple,
    schedule: Schedule,
    FORM: gl.constexpr,
    FOR_K: gl.constexpr,
) -> None:
    number, drawn, count = hopper.receive_numbers(loads.numbers, 0)[0], 0, 0
    while number >= 0:
        work = find_key_work(number, problem, schedule, FORM)
        total, step = hopper.zeros(loads.keys.tiles[0].shape[-1]), first_step(work, FORM)
        hopper.wait_until_full(loads.keys, drawn)
        for _ in range(work.steps):
            k, v, q, do, stats = take_step(loads, count)
            if FOR_K:
                dp = warpgroup_mma_wait(0, [start_scores(v, do)]) - deltas(stats)
                p = handed.tiles.index(hopper.wait_until_full(handed, count)).load(
                    gl.BlockedLayout([4], [32], [4], [0])
                )
                left, right = as_operand(hopper.from_thread_order(p, dp) * dp, q), q
                release(handed, count)
            else:
                scores = warpgroup_mma_wait(0, [start_scores(k, q)])
                p = weights_of(scores, stats, work, work.keys.first, step.start, problem.scale)
                handed.tiles.index(hopper.wait_until_empty(handed, count)).store(hopper.in_thread_order(p))
                hopper.publish(handed, count)
                left, right = as_operand(p, do), do
            total, _left = warpgroup_mma_wait(0, [warpgroup_mma(left, right, total, is_async=True), left])
            release(loads.queries, count)
            count, step = count + 1, next_step(step, work, FORM)
        release(loads.keys, drawn)
        gradient = total * problem.scale if FOR_K else total
        store_rows(grads[1 - FOR_K], (work.written, work.kv_head), work.keys, work.keys.first, gradient)
        drawn += 1
        number = hopper.receive_numbers(loads.numbers, drawn)[0]
