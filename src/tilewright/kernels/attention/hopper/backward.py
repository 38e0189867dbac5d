"""The backward in one pass of five products. Two warpgroups each own 64 of a tile's keys.

The gradient of a block of queries needs all of the tile's keys. So the warpgroups share the gradient of their scores,
and each computes half of it. `query_sums` adds those across tiles.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, warpgroup_mma, warpgroup_mma_wait

from tilewright.kernels.attention.hopper import query_sums
from tilewright.kernels.attention.hopper.form import KeyPass, Problem
from tilewright.kernels.attention.hopper.key_tiles import (
    Loads,
    deltas,
    first_step,
    new_loads,
    next_step,
    only_slot,
    produce,
    take_step,
    weights_of,
)
from tilewright.kernels.attention.hopper.query_sums import QuerySums
from tilewright.kernels.attention.hopper.tiles import as_operand, start_scores, store_rows
from tilewright.kernels.attention.hopper.work import KeyWork, find_key_work
from tilewright.kernels.attention.schedule import Schedule
from tilewright.kernels.lang import hopper
from tilewright.kernels.lang.dependent_launch import wait_for_predecessor
from tilewright.kernels.lang.hopper import WARPGROUP_ROWS, Ring, release

_CONSUMERS = gl.constexpr(2)


class Rings(NamedTuple):
    loads: Loads
    ds: Ring  # the gradient of the scores
    dq: Ring


@gluon.jit(repr=lambda _: "tilewright_hopper_attention_backward")
def backward(
    call: KeyPass,
    counter: gl.tensor,  # it starts at zero
    sums: QuerySums,
    FORM: gl.constexpr,
    PDL: gl.constexpr,
) -> None:
    layout: gl.constexpr = gl.NVMMASharedLayout.get_default_for([FORM.keys, FORM.rows], call.of_keys[0].dtype)
    ds = gl.allocate_shared_memory(call.of_keys[0].dtype, [1, FORM.keys, FORM.rows], layout)
    loads = new_loads(call.of_keys, call.of_queries, _CONSUMERS, query_sums.WRITERS, FORM)
    rings = Rings(loads, hopper.ring_of(ds, 1, _CONSUMERS, _CONSUMERS), query_sums.new_ring(sums, _CONSUMERS))
    wait_for_predecessor(PDL)
    hopper.run_roles(
        (_consume, (rings, call.problem, call.grads, call.schedule, FORM)),
        _CONSUMERS,
        [
            (produce, (loads, call.problem, call.of_keys, call.of_queries, call.schedule, counter, FORM)),
            (query_sums.write, (loads.numbers, rings.dq, sums, call.problem, call.schedule, FORM, 0)),
            (query_sums.write, (loads.numbers, rings.dq, sums, call.problem, call.schedule, FORM, 1)),
        ],
        1,
        FORM.registers,
    )


@gluon.jit
def _consume(
    rings: Rings, problem: Problem, grads: gl.tuple, schedule: Schedule, FORM: gl.constexpr, CONSUMER: gl.constexpr
) -> None:
    WIDTH: gl.constexpr = rings.loads.keys.tiles[0].shape[-1]
    number, drawn, count = hopper.receive_numbers(rings.loads.numbers, 0)[0], 0, 0
    while number >= 0:
        work = find_key_work(number, problem, schedule, FORM)
        first, step = work.keys.first + CONSUMER * WARPGROUP_ROWS, first_step(work, FORM)
        dk, dv = hopper.zeros(WIDTH), hopper.zeros(WIDTH)
        hopper.wait_until_full(rings.loads.keys, drawn)
        for _ in range(work.steps):
            dk, dv = _step(rings, count, dk, dv, work, first, step.start, problem.scale, CONSUMER)
            count, step = count + 1, next_step(step, work, FORM)
        release(rings.loads.keys, drawn)
        store_rows(grads[0], (work.written, work.kv_head), work.keys, first, dk * problem.scale)
        store_rows(grads[1], (work.written, work.kv_head), work.keys, first, dv)
        drawn += 1
        number = hopper.receive_numbers(rings.loads.numbers, drawn)[0]


@gluon.jit
def _step(
    rings: Rings,
    n: gl.tensor,
    dk: gl.tensor,
    dv: gl.tensor,
    work: KeyWork,
    first: gl.tensor,
    start: gl.tensor,
    scale: gl.tensor,
    CONSUMER: gl.constexpr,
) -> gl.tuple:
    """The product for dv runs while the other warpgroup catches up, and that for dk while dq is sent off."""
    OWN: gl.constexpr = CONSUMER * WARPGROUP_ROWS
    k, v, q, do, stats = take_step(rings.loads, n)
    pending_scores = start_scores(k.slice(OWN, WARPGROUP_ROWS), q)
    pending_dp = start_scores(v.slice(OWN, WARPGROUP_ROWS), do)
    p = weights_of(warpgroup_mma_wait(1, [pending_scores]), stats, work, first, start, scale)
    ds, weights = as_operand(p * (warpgroup_mma_wait(0, [pending_dp]) - deltas(stats)), q), as_operand(p, do)

    hopper.wait_until_empty(rings.ds, n)
    all_ds = rings.ds.tiles.index(only_slot(n))
    all_ds.slice(OWN, WARPGROUP_ROWS).store(ds)
    fence_async_shared()
    hopper.publish(rings.ds, n)
    pending_dv = warpgroup_mma(weights, do, dv, is_async=True)
    hopper.wait_until_full(rings.ds, n)
    pending_dq = _start_half_of_dq(all_ds, k, CONSUMER)
    pending_dk = warpgroup_mma(ds, q, dk, is_async=True)

    # A product reads its operands' registers until it is waited for.
    dq, dv, _weights = warpgroup_mma_wait(1, [pending_dq, pending_dv, weights])
    query_sums.send(rings.dq, n, dq, CONSUMER)
    release(rings.ds, n)
    dk, _ds = warpgroup_mma_wait(0, [pending_dk, ds])
    release(rings.loads.queries, n)
    return dk, dv


@gluon.jit
def _start_half_of_dq(ds: gl.shared_memory_descriptor, k: gl.shared_memory_descriptor, HALF: gl.constexpr) -> Any:
    """64 by 64: half of a wide head's columns, or half of a narrow head's queries."""
    if k.shape[1] > WARPGROUP_ROWS:
        left, right = ds, k.slice(HALF * 64, 64, 1)
    else:
        left, right = ds.slice(HALF * 64, 64, 1), k
    return warpgroup_mma(left.permute((1, 0)), right, hopper.zeros(64), use_acc=False, is_async=True)
