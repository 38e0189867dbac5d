"""Each consumer, a warpgroup, multiplies 64 lines of the left operand. The producer runs ahead, into the next tile.

A job's rows are the left operand's lines, so for a swapped tile they are the result's columns.
"""

from __future__ import annotations

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma, warpgroup_mma, warpgroup_mma_wait

from tilewright.kernels.gemm.hopper import stream_k
from tilewright.kernels.gemm.hopper.decoding import multiply_packed
from tilewright.kernels.gemm.hopper.pieces import oriented, start_products
from tilewright.kernels.gemm.hopper.producer import Job, Rings, copy_scales, first_line, lines_left, new_rings, produce
from tilewright.kernels.gemm.hopper.promotion import multiply_scaled
from tilewright.kernels.gemm.hopper.results import Corner, chunks_of, new_staging, store_chunks
from tilewright.kernels.gemm.schedule import Span
from tilewright.kernels.lang import hopper
from tilewright.kernels.lang.dependent_launch import wait_for_predecessor
from tilewright.kernels.lang.hopper import WARPGROUP_ROWS, Ring


def _name_in_profiles(specialisation: Any) -> str:
    form = specialisation.constants["FORM"]
    rows, columns = (form.consumers * WARPGROUP_ROWS.value, form.offsets[-1])[:: -1 if form.swapped else 1]
    return f"tilewright_hopper_gemm_{rows}x{columns}x{form.depth}"


@gluon.jit(repr=_name_in_profiles)
def gemm(
    left: gl.tuple,
    right: gl.tuple,  # an operand for each piece
    scales: gl.tuple,  # BlockScales, the PackedOperand of packed weights, or None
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
    rings = new_rings(left, right, FORM)
    lines = epilogue.n * (1 if FORM.gate == "" else 2) if FORM.swapped else epilogue.m
    wait_for_predecessor(PDL)
    if FORM.is_packed:
        hopper.run_roles(
            (_consume, (rings, scales, epilogue, lines, sharing, EPILOGUE, ACTIVATION, ORDER, FORM)),
            FORM.consumers,
            [
                (copy_scales, (rings, scales, FORM)),
                (produce, (rings, left, right, scales, lines, schedule, groups, counter, sharing, ORDER, FORM)),
            ],
            (FORM.copying_warps, 1),
            FORM.registers,
        )
    else:
        hopper.run_roles(
            (_consume, (rings, scales, epilogue, lines, sharing, EPILOGUE, ACTIVATION, ORDER, FORM)),
            FORM.consumers,
            [(produce, (rings, left, right, scales, lines, schedule, groups, counter, sharing, ORDER, FORM))],
            max(FORM.copying_warps, 1),
            FORM.registers,
        )


@gluon.jit
def _consume(
    rings: Rings,
    scales: gl.tuple,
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
        if lines_left(job, lines, ORDER, FORM) > CONSUMER * WARPGROUP_ROWS:
            if FORM.is_packed:
                sums = multiply_packed(rings, scales, job, count, _zeros(FORM), FORM, CONSUMER)
            elif FORM.block_scaled:
                sums = multiply_scaled(rings, count, job.steps, _zeros(FORM), FORM, CONSUMER)
            else:
                sums = _step(rings, count, _zeros(FORM), False, FORM, CONSUMER)
                for step in range(1, job.steps):
                    if step <= waiting:
                        store_chunks(held, AT_ONCE, step - 1, step, outputs, staging, corner, FORM)
                    sums = _step(rings, count + step, sums, True, FORM, CONSUMER)
                if job.steps <= waiting:
                    store_chunks(held, AT_ONCE, job.steps - 1, waiting, outputs, staging, corner, FORM)
                if FORM.overlaps_steps:
                    sums = hopper.wait_for_products(0, sums)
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
    left, right = job.row + first_line(epilogue.m, CONSUMER, FORM), job.column
    if FORM.gate != "":
        left, right = (left // 2, right) if FORM.swapped else (left, right // 2)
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
    rings: Rings, n: gl.tensor, sums: gl.tuple, FOLLOWS: gl.constexpr, FORM: gl.constexpr, CONSUMER: gl.constexpr
) -> gl.tuple:
    """If steps overlap, its products may still be running when it returns, but not those of the step that it follows.

    Otherwise another consumer has the tensor cores while this one waits.
    """
    slot = hopper.wait_until_full(rings.stages, n)
    if FORM.gathers:
        fence_async_shared()
    left = oriented(rings.stages.tiles[0].index(slot * FORM.consumers + CONSUMER), not FORM.left_k_major)
    if FORM.left_in_registers:
        left = left.load(hopper.operand_layout(FORM.pieces[0], FORM.bits))
    if FORM.promotes:
        sums = _promote(rings.stages, slot, left, sums, FORM)
    else:
        running = start_products(rings.stages, slot, left, sums, FOLLOWS, FORM)
        sums = hopper.wait_for_products(len(sums) if FORM.overlaps_steps else 0, running)[: len(sums)]
    if FOLLOWS or not FORM.overlaps_steps:
        hopper.release(rings.stages, n - 1 if FORM.overlaps_steps else n)
    return sums


@gluon.jit
def _promote(
    stages: Ring, slot: gl.tensor, left: gl.shared_memory_descriptor, sums: gl.tuple, FORM: gl.constexpr
) -> gl.tuple:
    """The tensor cores add fp8 at a lower precision, so each step's product is added here."""
    added = ()  # type: gl.tuple
    for i in gl.static_range(len(sums)):
        right = oriented(stages.tiles[1 + i].index(slot), FORM.right_k_major)
        product = warpgroup_mma(left, right, hopper.zeros(FORM.pieces[i], FORM.bits), use_acc=False, is_async=True)
        added = added + (sums[i] + warpgroup_mma_wait(0, [product]),)
    return added
