"""The role that hands out a program's jobs and loads their operands."""

from __future__ import annotations

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier

from tilewright.kernels.gemm.hopper.scales import copy_block_scales, copy_weight_scales, new_slots
from tilewright.kernels.gemm.hopper.stream_k import Sharing, my_share
from tilewright.kernels.gemm.loads import BlockCursor, PointerOperand, TmaOperand, gather_row_index, tile_cursor
from tilewright.kernels.gemm.packed import PackedOperand
from tilewright.kernels.gemm.scaled import BlockScales
from tilewright.kernels.gemm.schedule import Span, TilePosition, count_ragged_tiles, count_tiles, locate
from tilewright.kernels.lang import hopper
from tilewright.kernels.lang.hopper import WARPGROUP_ROWS, Ring


class Job(NamedTuple):
    """A tile of the result, or some of its steps along K."""

    batch: Any  # or the group
    row: Any  # the left operand's first line. A ragged side is counted from the span's start
    column: Any  # the right one's
    steps: Any  # 0 ends the program
    span_start: Any  # without groups, the first step's place along K
    span_size: Any
    slot: Any  # these two are as in stream_k.Share, with the slot counted over all tiles
    peers: Any


_JOB_FIELDS = gl.constexpr(len(Job._fields))


class Rings(NamedTuple):
    jobs: Ring
    stages: Ring  # its tiles are the left operand's, with a slot for each consumer in each stage, and each piece's
    scales: Any  # more arrays that are filled with the stages


@gluon.jit
def new_rings(left: gl.tuple, right: gl.tuple, FORM: gl.constexpr) -> Rings:
    SLOTS: gl.constexpr = FORM.stages * FORM.consumers
    if FORM.gathers:
        DTYPE: gl.constexpr = left.pointer.dtype.element_ty
        layout: gl.constexpr = gl.NVMMASharedLayout.get_default_for([WARPGROUP_ROWS, FORM.depth], DTYPE)
        left_tiles = gl.allocate_shared_memory(DTYPE, [SLOTS, WARPGROUP_ROWS, FORM.depth], layout)
    else:
        left_tiles = hopper.slots_for(left.descriptor, SLOTS)
    right_tiles = [hopper.slots_for(piece.descriptor, FORM.stages) for piece in right]  # type: gl.tuple
    WRITERS: gl.constexpr = 1 + 32 * FORM.copying_warps  # each thread that copies arrives
    jobs = hopper.new_number_ring(_JOB_FIELDS, FORM.consumers + FORM.is_packed)
    return Rings(
        jobs, hopper.ring_of((left_tiles,) + right_tiles, FORM.stages, WRITERS, FORM.consumers), new_slots(FORM)
    )


@gluon.jit
def lines_left(job: Job, lines: gl.tensor, ORDER: gl.constexpr, FORM: gl.constexpr) -> gl.tensor:
    """Counts the left operand's lines from the tile's first. A consumer that has none only passes the stages on."""
    return (job.span_size if ORDER.ragged_rows and not FORM.swapped else lines) - job.row


@gluon.jit
def first_line(lines: gl.tensor, CONSUMER: gl.constexpr, FORM: gl.constexpr) -> gl.tensor:
    """A consumer's first line, counted from the job's row.

    Shifting makes the operand's first block of 64 lines the partial one, so that no load passes its end. That block's
    first line is negative: it is loaded from line 0, and its store leaves out the lines that the next block has.
    """
    return CONSUMER * WARPGROUP_ROWS - (-lines & (WARPGROUP_ROWS - 1) if FORM.shifted else 0)


@gluon.jit
def produce(
    rings: Rings,
    left: gl.tuple,
    right: gl.tuple,
    scales: gl.tuple,
    lines: gl.tensor,
    schedule: gl.tuple,
    groups: gl.tuple,
    counter: gl.tensor,
    sharing: Sharing,
    ORDER: gl.constexpr,
    FORM: gl.constexpr,
) -> None:
    if ORDER.ragged_rows:
        group = gl.arange(0, ORDER.bins, gl.BlockedLayout([ORDER.bins // 32], [32], [gl.num_warps()], [0]))
        counts = count_ragged_tiles(schedule, groups, group, ORDER)
    else:
        counts = count_tiles(schedule, groups, ORDER)
    sent, number = (0, 0), gl.program_id(0)
    while number < (counts.tiles if sharing is None else sharing.shares.whole_tiles):
        at = locate(number, counts, schedule, groups, ORDER)
        sent = _run(rings, sent, left, right, scales, lines, _job(at, 0, at.k_steps, 0, 0, ORDER, FORM), 0, ORDER, FORM)
        number = gl.num_programs(0) + (number if counter is None else gl.atomic_add(counter, 1, sem="relaxed"))
    if sharing is not None:
        share = my_share(sharing.shares)
        for tile in range(share.first, sharing.shares.tiles, share.stride):
            at = locate(sharing.shares.whole_tiles + tile, counts, schedule, groups, ORDER)
            job = _job(
                at, share.first_step, share.steps, tile * sharing.shares.parts + share.slot, share.peers, ORDER, FORM
            )
            sent = _run(rings, sent, left, right, scales, lines, job, share.first_step, ORDER, FORM)
    hopper.send_numbers(rings.jobs, sent[0], Job(0, 0, 0, 0, 0, 0, 0, 0))


@gluon.jit
def _job(
    at: TilePosition,
    first_step: gl.tensor,
    steps: gl.tensor,
    slot: gl.tensor,
    peers: gl.tensor,
    ORDER: gl.constexpr,
    FORM: gl.constexpr,
) -> Job:
    row, column = (at.column, at.row) if FORM.ragged_right else (at.row, at.column)
    start = first_step * FORM.depth if ORDER.grouping == "none" else at.span.start
    return Job(at.batch, row, column, steps, start, at.span.size, slot, peers)


@gluon.jit
def copy_scales(rings: Rings, w: PackedOperand, FORM: gl.constexpr) -> None:
    """The role that copies the scales of packed weights. The producer has no time to."""
    job, jobs, count = Job(*hopper.receive_numbers(rings.jobs, 0)), 1, 0
    while job.steps > 0:
        for step in range(job.steps):
            slot, k = hopper.wait_until_empty(rings.stages, count + step), first_column(job, FORM) + step * FORM.depth
            copy_weight_scales(w, job.batch, job.row, k, rings.scales, slot, FORM)
            async_copy.mbarrier_arrive(rings.stages.full.index(slot), increment_count=False)
        count += job.steps
        job, jobs = Job(*hopper.receive_numbers(rings.jobs, jobs)), jobs + 1


@gluon.jit
def first_column(job: Job, FORM: gl.constexpr) -> gl.tensor:
    """Returns the first column of packed weights that a job reads."""
    return 0 if FORM.ragged_right else job.span_start


@gluon.jit
def _run(
    rings: Rings,
    sent: gl.tuple,
    left: gl.tuple,
    right: gl.tuple,
    scales: BlockScales,
    lines: gl.tensor,
    job: Job,
    first_step: gl.tensor,
    ORDER: gl.constexpr,
    FORM: gl.constexpr,
) -> gl.tuple:
    """`sent` counts the jobs and the steps so far, and is returned with this job's.

    TMA takes twice as long over a line that it fills with zeros. So an idle consumer's lines are not loaded, and
    ragged rows run on into the next group, whose results the store cuts off.
    """
    hopper.send_numbers(rings.jobs, sent[0], job)
    CONSUMERS: gl.constexpr = FORM.consumers
    LEFT_BYTES: gl.constexpr = 0 if FORM.gathers else left.descriptor.block_type.nbytes
    RIGHT_BYTES: gl.constexpr = FORM.offsets[-1] * FORM.depth * FORM.bits // 8
    busy = gl.minimum(gl.cdiv(lines_left(job, lines, ORDER, FORM), WARPGROUP_ROWS), CONSUMERS)
    if FORM.gathers:
        rows = ()  # type: gl.tuple
        for consumer in gl.static_range(CONSUMERS):
            rows = rows + (_gathered_rows(left, job, consumer * WARPGROUP_ROWS, ORDER.block_k),)
    else:
        rows = _cursor(left, job, job.row, not FORM.swapped, ORDER)
    columns = _cursor(right[0], job, job.column, FORM.swapped, ORDER)

    for step in range(job.steps):
        slot, k = hopper.wait_until_empty(rings.stages, sent[1] + step), (first_step + step) * FORM.depth
        full = rings.stages.full.index(slot)
        for number in gl.static_range(1, CONSUMERS + 1):  # Gluon wants a constant number of bytes
            mbarrier.expect(full, RIGHT_BYTES + number * LEFT_BYTES, pred=busy == number)
        for i in gl.static_range(len(FORM.pieces)):
            _load(right[i], columns, FORM.offsets[i], k, full, rings.stages.tiles[1 + i].index(slot))
        for consumer in gl.static_range(CONSUMERS):
            if consumer < busy:
                tile = rings.stages.tiles[0].index(slot * CONSUMERS + consumer)
                if FORM.gathers:
                    _gather(left, rows[consumer], k, tile)
                else:
                    offset = gl.maximum(first_line(lines, consumer, FORM), -job.row)
                    _load(left, rows, offset, k // FORM.per_element, full, tile)
        if FORM.block_scaled:
            copy_block_scales(scales, job.batch, rows.line, job.column, rows.k_start + k, rings.scales, slot, FORM)
        if FORM.gathers or FORM.block_scaled:
            async_copy.mbarrier_arrive(full, increment_count=False)
    return sent[0] + 1, sent[1] + job.steps


@gluon.jit
def _cursor(matrix: TmaOperand, job: Job, first: gl.tensor, IS_X: gl.constexpr, ORDER: gl.constexpr) -> BlockCursor:
    if IS_X and ORDER.ragged_rows:
        return BlockCursor((0,), job.span_start + first, 0)
    else:
        k_span = Span(job.span_start, job.span_size) if ORDER.grouping == "ragged depth" else None
        return tile_cursor(matrix, job.batch, first, None, k_span, ORDER.block_m, gl.int32)


@gluon.jit
def _load(
    matrix: TmaOperand,
    cursor: BlockCursor,
    offset: gl.tensor,
    k: gl.tensor,
    full: gl.shared_memory_descriptor,
    tile: gl.shared_memory_descriptor,
) -> None:
    line = cursor.line + offset
    if matrix.paired:  # the halves' lines follow each other, or alternate
        at = (0, line // 2, k) if tile.shape[1] == 2 else (line // 2, 0, k)  # type: gl.tuple
    else:
        at = (line, cursor.k_start + k) if matrix.k_major else (cursor.k_start + k, line)
    hopper.async_load(matrix.descriptor, cursor.outer + at, full, tile)


@gluon.jit
def _gathered_rows(x: PointerOperand, job: Job, OFFSET: gl.constexpr, BLOCK_K: gl.constexpr) -> gl.tensor:
    """Their places in x, which are negative for those that read as zero."""
    layout: gl.constexpr = gl.BlockedLayout([1, 8], [256 // BLOCK_K, BLOCK_K // 8], [4, 1], [1, 0])
    rows = job.row + OFFSET + gl.arange(0, WARPGROUP_ROWS, gl.SliceLayout(1, layout))
    index = gather_row_index(x.gather, job.span_start + rows, rows < job.span_size)
    return gl.where((rows < job.span_size) & (index < x.lines), index, -1)


@gluon.jit
def _gather(x: PointerOperand, rows: gl.tensor, k: gl.tensor, tile: gl.shared_memory_descriptor) -> None:
    """Hopper's TMA cannot gather, so each thread copies vectors."""
    ks = k + gl.arange(0, tile.shape[1], gl.SliceLayout(0, rows.type.layout.parent))[None, :]
    pointers = x.pointer + rows[:, None].to(gl.int64) * x.line_stride + ks
    hopper.async_load_by_pointer(tile, pointers, (rows[:, None] >= 0) & (ks < x.k), cache_modifier=".cg")
