"""The scales of a step. Their rows are too short and too irregular for TMA, so the producer's threads copy words."""

from __future__ import annotations

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tilewright.kernels.gemm import packed, scaled
from tilewright.kernels.gemm.packed import PackedOperand
from tilewright.kernels.gemm.scaled import SCALE_BLOCK, BlockScales
from tilewright.kernels.lang import hopper
from tilewright.kernels.lang.hopper import WARPGROUP_ROWS

_PLAIN = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [1, 0]))
_PLAIN_VECTOR = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))


@gluon.jit
def new_slots(FORM: gl.constexpr) -> gl.tuple:
    """Packed weights have an array for each word that a scale takes. Block scales have x's, and then w's."""
    SLOTS: gl.constexpr = FORM.stages * FORM.consumers
    WORDS: gl.constexpr = FORM.scale_words
    slots = ()  # type: gl.tuple
    for _ in gl.static_range(WORDS):
        slots = slots + (gl.allocate_shared_memory(gl.uint32, [SLOTS, WARPGROUP_ROWS, FORM.scale_runs], _PLAIN),)
    if FORM.block_scaled:
        of_x = gl.allocate_shared_memory(gl.float32, [SLOTS, WARPGROUP_ROWS], _PLAIN_VECTOR)
        slots = of_x, gl.allocate_shared_memory(gl.float32, [FORM.stages * len(FORM.pieces), 1], _PLAIN_VECTOR)
    return slots


@gluon.jit
def weight_scale_pointers(
    w: PackedOperand, batch: gl.tensor, first: gl.tensor, k: gl.tensor, LAYOUT: gl.constexpr, FORM: gl.constexpr
) -> gl.tuple:
    """Returns pointers to the scales of a consumer's lines, and their mask."""
    RUN: gl.constexpr = FORM.depth // FORM.scale_runs
    lines = first + gl.arange(0, WARPGROUP_ROWS, gl.SliceLayout(1, LAYOUT))[:, None]
    columns = k + gl.arange(0, FORM.scale_runs, gl.SliceLayout(0, LAYOUT))[None, :] * RUN
    batch = batch.to(gl.int64 if FORM.wide_index else gl.int32)
    pointers = packed.scale_pointers(w, w.tensors, batch, packed.stored_rows(w, lines).to(batch.dtype), columns)
    return pointers, (lines < w.rows) & (columns < w.row_bytes * (8 // w.how.bits))


@gluon.jit
def copy_weight_scales(
    w: PackedOperand,
    batch: gl.tensor,
    first: gl.tensor,
    k: gl.tensor,
    slots: gl.tuple,
    slot: gl.tensor,
    FORM: gl.constexpr,
) -> None:
    layout: gl.constexpr = gl.BlockedLayout(
        [1, 1], [32 // FORM.scale_runs, FORM.scale_runs], [gl.num_warps(), 1], [1, 0]
    )
    CONSUMERS: gl.constexpr = FORM.consumers
    for consumer in gl.static_range(CONSUMERS):
        pointers, inside = weight_scale_pointers(w, batch, first + consumer * WARPGROUP_ROWS, k, layout, FORM)
        for i in gl.static_range(len(pointers)):
            tile = slots[i].index(slot * CONSUMERS + consumer)
            hopper.async_load_by_pointer(tile, packed.word_pointers(pointers[i]), inside)


@gluon.jit
def copy_block_scales(
    scales: BlockScales,
    batch: gl.tensor,
    row: gl.tensor,
    column: gl.tensor,
    k: gl.tensor,
    slots: gl.tuple,
    slot: gl.tensor,
    FORM: gl.constexpr,
) -> None:
    layout: gl.constexpr = gl.BlockedLayout([1], [32], [1], [0])
    CONSUMERS: gl.constexpr = FORM.consumers
    for consumer in gl.static_range(CONSUMERS):
        rows = row + consumer * WARPGROUP_ROWS + gl.arange(0, WARPGROUP_ROWS, layout)
        tile = slots[0].index(slot * CONSUMERS + consumer)
        hopper.async_load_by_pointer(tile, scaled.block_scale_pointers(scales.x, batch, rows, k))
    for piece in gl.static_range(len(FORM.pieces)):
        block = column // SCALE_BLOCK + gl.arange(piece, piece + 1, layout)
        tile = slots[1].index(slot * len(FORM.pieces) + piece)
        hopper.async_load_by_pointer(tile, scaled.block_scale_pointers(scales.w, batch, block, k))


@gluon.jit
def piece_scales(slots: gl.tuple, slot: gl.tensor, FORM: gl.constexpr, CONSUMER: gl.constexpr) -> gl.tuple:
    """For each piece, a column of factors for its product."""
    rows: gl.constexpr = gl.SliceLayout(1, hopper.accumulator_layout(SCALE_BLOCK, FORM.bits))
    of_x, factors = slots[0].index(slot * FORM.consumers + CONSUMER).load(rows), ()  # type: gl.tensor, gl.tuple
    for piece in gl.static_range(len(FORM.pieces)):
        factors = factors + ((of_x * slots[1].index(slot * len(FORM.pieces) + piece).load(rows))[:, None],)
    return factors
