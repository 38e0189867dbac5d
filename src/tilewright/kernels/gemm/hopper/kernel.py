"""Each consumer, a warpgroup, multiplies 64 lines of the left operand. The producer runs ahead, into the next tile.

The schedule's rows are the left operand's lines, so for a swapped tile they are the result's columns.
"""

from __future__ import annotations

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma, warpgroup_mma, warpgroup_mma_wait

from tilewright.kernels.gemm.hopper import stream_k
from tilewright.kernels.gemm.hopper.producer import Job, Rings, first_line, lines_left, new_rings, produce
from tilewright.kernels.gemm.hopper.results import Corner, chunks_of, new_staging, store_chunks
from tilewright.kernels.gemm.schedule import Span
from tilewright.kernels.lang import hopper
from tilewright.kernels.lang.dependent_launch import wait_for_predecessor
from tilewright.kernels.lang.hopper import WARPGROUP_ROWS, Ring


def _name_in_profiles(specialisation: Any) -> str:
    order, swapped = specialisation.constants["ORDER"], specialisation.constants["FORM"].swapped
    rows, columns = (order.block_n, order.block_m) if swapped else (order.block_m, order.block_n)
    return f"tilewright_hopper_gemm_{rows}x{columns}x{order.block_k}"


@gluon.jit(repr=_name_in_profiles)
def gemm(
    left: gl.tuple,
    right: gl.tuple,  # an operand for each piece
    epilogue: gl.tuple,  # its outputs are, for each width of chunk, a descriptor of each
    schedule: gl.tuple,
    groups: gl.tuple,  # or None
    counter: gl.tensor,  # from which programs draw tiles, or None. It starts at zero
    sharing: gl.tuple,  # or None
    EPILOGUE: gl.constexpr,
    ACTIVATION: gl.constexpr,
    ORDER: gl.constexpr,
    FORM: gl.constexpr,
    PDL: gl.constexpr,
) -> None:
    rings, lines = new_rings(left, right, ORDER, FORM), epilogue.n if FORM.swapped else epilogue.m
    wait_for_predecessor(PDL)
    hopper.run_roles(
        (_consume, (rings, epilogue, lines, sharing, EPILOGUE, ACTIVATION, ORDER, FORM)),
        FORM.consumers,
        [(produce, (rings, left, right, lines, schedule, groups, counter, sharing, ORDER, FORM))],
        4 if FORM.gathers else 1,
        FORM.registers,
    )


@gluon.jit
def _consume(
    rings: Rings,
    epilogue: gl.tuple,
    lines: gl.tensor,
    sharing: gl.tuple,
    EPILOGUE: gl.constexpr,
    ACTIVATION: gl.constexpr,
    ORDER: gl.constexpr,
    FORM: gl.constexpr,
    CONSUMER: gl.constexpr,
) -> None:
    """A tile's last chunks stay in registers, and the next tile's first steps each store one."""
    AT_ONCE: gl.constexpr = FORM.stored_at_once
    DTYPE: gl.constexpr = epilogue.outputs[0][0].dtype
    outputs, staging = epilogue.outputs, new_staging(epilogue.outputs, FORM)
    job, jobs, count = Job(*hopper.receive_numbers(rings.jobs, 0)), 1, 0
    corner, waiting = _corner(job, epilogue, ORDER, FORM, CONSUMER), 0
    held = chunks_of(_zeros(FORM), epilogue, corner, DTYPE, EPILOGUE, ACTIVATION, FORM)[AT_ONCE:]  # for their types
    while job.steps > 0:
        if lines_left(job, lines, ORDER) > CONSUMER * WARPGROUP_ROWS:
            sums = _step(rings.stages, count, _zeros(FORM), False, FORM, CONSUMER)
            for step in range(1, job.steps):
                if step <= waiting:
                    store_chunks(held, AT_ONCE, step - 1, step, outputs, staging, corner, FORM)
                sums = _step(rings.stages, count + step, sums, True, FORM, CONSUMER)
            if job.steps <= waiting:
                store_chunks(held, AT_ONCE, job.steps - 1, waiting, outputs, staging, corner, FORM)
            if FORM.overlaps_steps:
                sums = _wait(0, sums)
                hopper.release(rings.stages, count + job.steps - 1)

            corner, finishes = _corner(job, epilogue, ORDER, FORM, CONSUMER), True
            if sharing is not None:
                sums = stream_k.exchange(sharing, sums, job.slot, job.peers, CONSUMER, FORM)
                finishes = job.peers != stream_k.HANDS_ON
            chunks = chunks_of(sums, epilogue, corner, DTYPE, EPILOGUE, ACTIVATION, FORM)
            if finishes:
                store_chunks(chunks[:AT_ONCE], 0, 0, AT_ONCE, outputs, staging, corner, FORM)
            held, waiting = chunks[AT_ONCE:], gl.where(finishes, FORM.held, 0)
        else:
            for step in range(job.steps):
                hopper.wait_until_full(rings.stages, count + step)
                hopper.release(rings.stages, count + step)
        count += job.steps
        job, jobs = Job(*hopper.receive_numbers(rings.jobs, jobs)), jobs + 1
    store_chunks(held, AT_ONCE, 0, waiting, outputs, staging, corner, FORM)
    tma.store_wait(0)


@gluon.jit
def _corner(job: Job, epilogue: gl.tuple, ORDER: gl.constexpr, FORM: gl.constexpr, CONSUMER: gl.constexpr) -> Corner:
    left, right = job.row + first_line(epilogue.m, CONSUMER, FORM), job.column // (1 if FORM.gate == "" else 2)
    if ORDER.ragged_rows:
        span = Span(job.span_start, job.span_size)
    else:
        left, span = gl.maximum(left, 0), Span(0, gl.where(left < 0, left + WARPGROUP_ROWS, epilogue.m))
    return Corner(job.batch, right, left, span) if FORM.swapped else Corner(job.batch, left, right, span)


@gluon.jit
def _zeros(FORM: gl.constexpr) -> gl.tuple:
    sums = ()  # type: gl.tuple
    for i in gl.static_range(len(FORM.pieces)):
        sums = sums + (hopper.zeros(FORM.pieces[i], FORM.bits),)
    return sums


@gluon.jit
def _step(
    stages: Ring, n: gl.tensor, sums: gl.tuple, FOLLOWS: gl.constexpr, FORM: gl.constexpr, CONSUMER: gl.constexpr
) -> gl.tuple:
    """If steps overlap, its products may still be running when it returns, but not those of the step that it follows.

    Otherwise another consumer has the tensor cores while this one waits.
    """
    slot = hopper.wait_until_full(stages, n)
    if FORM.gathers:
        fence_async_shared()
    left = _oriented(stages.tiles[0].index(slot * FORM.consumers + CONSUMER), not FORM.left_k_major)
    if FORM.left_in_registers:
        left = left.load(hopper.operand_layout(FORM.pieces[0], FORM.bits))
    added, read = (), ()  # type: gl.tuple, gl.tuple
    for i in gl.static_range(len(sums)):
        right = _oriented(stages.tiles[1 + i].index(slot), FORM.right_k_major)
        if FORM.promotes:  # the tensor cores add fp8 at a lower precision
            product = warpgroup_mma(left, right, hopper.zeros(FORM.pieces[i], FORM.bits), use_acc=False, is_async=True)
            added = added + (sums[i] + warpgroup_mma_wait(0, [product]),)
        else:
            if FORM.left_in_registers:  # they must stay as they are until the wait
                left = gl.convert_layout(left, hopper.operand_layout(FORM.pieces[i], FORM.bits), assert_trivial=True)
                read = read + (left,)
            added = added + (warpgroup_mma(left, right, sums[i], use_acc=FOLLOWS, is_async=True),)
    if not FORM.promotes:
        added = _wait(len(sums) if FORM.overlaps_steps else 0, added + read)[: len(sums)]
    if FOLLOWS or not FORM.overlaps_steps:
        hopper.release(stages, n - 1 if FORM.overlaps_steps else n)
    return added


@gluon.jit
def _oriented(block: gl.shared_memory_descriptor, TRANSPOSE: gl.constexpr) -> Any:
    return hopper.as_matrix(block).permute((1, 0)) if TRANSPOSE else hopper.as_matrix(block)


@gluon.jit
def _wait(PENDING: gl.constexpr, sums: gl.tuple) -> gl.tuple:
    return (warpgroup_mma_wait(PENDING, sums),) if len(sums) == 1 else warpgroup_mma_wait(PENDING, sums)
