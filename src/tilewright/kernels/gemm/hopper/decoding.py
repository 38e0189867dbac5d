"""Packed weights go from shared memory to registers, and are decoded there into the left operand.

Of every eight columns, the matrix instruction wants a thread to have two: a byte of nibbles, or two bytes of fp8.
"""

from __future__ import annotations

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tilewright.kernels.gemm import formats, packed
from tilewright.kernels.gemm.hopper.pieces import start_products
from tilewright.kernels.gemm.hopper.producer import Job, Rings, first_column
from tilewright.kernels.gemm.hopper.scales import weight_scale_pointers
from tilewright.kernels.gemm.packed import PackedOperand
from tilewright.kernels.lang import hopper
from tilewright.kernels.lang.hopper import WARPGROUP_ROWS

_FOUR_BYTES = gl.constexpr(
    "{ .reg .b32 low, high; prmt.b32 low, $1, $2, $5; prmt.b32 high, $3, $4, $5; prmt.b32 $0, low, high, 0x5410; }"
)


@gluon.jit
def multiply_packed(
    rings: Rings,
    w: PackedOperand,
    job: Job,
    count: gl.tensor,
    sums: gl.tuple,
    FORM: gl.constexpr,
    CONSUMER: gl.constexpr,
) -> gl.tuple:
    """A job's steps, after `count` others. A group's last tile leaves out the pieces that it has no rows for."""
    if len(sums) == 1 or not FORM.ragged_right or job.span_size - job.column > FORM.offsets[len(sums) - 1]:
        sums = _steps(rings, w, job, count, sums, FORM, CONSUMER)
    else:
        sums = multiply_packed(rings, w, job, count, sums[:-1], FORM, CONSUMER) + sums[-1:]
    return sums


@gluon.jit
def _steps(
    rings: Rings,
    w: PackedOperand,
    job: Job,
    count: gl.tensor,
    sums: gl.tuple,
    FORM: gl.constexpr,
    CONSUMER: gl.constexpr,
) -> gl.tuple:
    """Each step's weights are decoded while the tensor cores multiply those of the step before."""
    slot, left = _take(rings, w, job, count, 0, FORM, CONSUMER)
    for step in range(1, job.steps):
        running = start_products(rings.stages, slot, left, sums, True, FORM)
        slot, left = _take(rings, w, job, count, step, FORM, CONSUMER)
        # The compilers would wait for the products first. They move no work past a volatile copy and a wait's loop.
        left = gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [left], left.dtype, False, 2)
        hopper.wait_until_full(rings.stages, count + step)
        sums = hopper.wait_for_products(0, running)[: len(sums)]
        hopper.release(rings.stages, count + step - 1)
    sums = hopper.wait_for_products(0, start_products(rings.stages, slot, left, sums, True, FORM))[: len(sums)]
    hopper.release(rings.stages, count + job.steps - 1)
    return sums


@gluon.jit
def _take(
    rings: Rings,
    w: PackedOperand,
    job: Job,
    count: gl.tensor,
    step: gl.tensor,
    FORM: gl.constexpr,
    CONSUMER: gl.constexpr,
) -> gl.tuple:
    """Waits for a step's stage, and returns its slot and this consumer's weights."""
    slot = hopper.wait_until_full(rings.stages, count + step)
    own = slot * FORM.consumers + CONSUMER
    corner = job.batch, job.row + CONSUMER * WARPGROUP_ROWS, first_column(job, FORM) + step * FORM.depth
    scale_tiles = [slots.index(own) for slots in rings.scales]
    tile = _decoded(w, rings.stages.tiles[0].index(own), scale_tiles, corner, rings.stages.tiles[1].dtype, FORM)
    return slot, gl.convert_layout(tile, hopper.operand_layout(FORM.pieces[0]), assert_trivial=True)


@gluon.jit
def _decoded(
    w: PackedOperand,
    block: gl.shared_memory_descriptor,
    scale_tiles: gl.tuple,
    corner: gl.tuple,  # (batch, first line, first column)
    DTYPE: gl.constexpr,
    FORM: gl.constexpr,
) -> gl.tensor:
    HOW: gl.constexpr = w.how
    DEPTH: gl.constexpr = FORM.depth
    GATED: gl.constexpr = FORM.gate != ""
    if HOW.bits == 8:
        stored = hopper.as_matrix(block).load(_layout(DEPTH, 2, GATED))
    else:
        stored = _own_nibbles(hopper.as_matrix(block), HOW.high_first, GATED)
    scales, zeros = _scales_like(stored, w, scale_tiles, corner, FORM)
    tile = formats.decode(stored, scales, zeros, DTYPE, HOW)
    if HOW.bits == 4:
        tile = tile.reshape([WARPGROUP_ROWS, DEPTH // 32, 4, 4, 2]).permute(0, 1, 3, 2, 4).reshape(tile.shape)
    if GATED:  # a thread's two lines are 8 apart in the product
        tile = tile.reshape([4, 8, 2, DEPTH]).permute(0, 2, 1, 3).reshape(tile.shape)
    return tile


@gluon.constexpr_function
def _layout(columns: int, each: int, gated: bool, lanes_apart: bool = False) -> Any:
    """Lays out 64 lines, two to a thread. With a gate those are neighbours, so that the thread gets both halves.

    Four lanes share a line, and take `each` columns in turn. With `lanes_apart` they lie along a third axis instead.
    """
    lines = [[1], [2], [4], [8]] if gated else [[8], [1], [2], [4]]
    steps = [[0, 2**bit] for bit in range(columns.bit_length() - 1)]
    first = each.bit_length() - 1
    quad = [[0, 0, 1], [0, 0, 2]] if lanes_apart else steps[first : first + 2]
    registers = [*steps[:first], lines[0], *[step for step in steps[first:] if step not in quad]]
    shape = [64, columns, 4][: 2 + lanes_apart]
    bases = [[(basis + [0, 0])[: len(shape)] for basis in some] for some in (registers, quad + lines[1:], [[16], [32]])]
    return gl.DistributedLinearLayout(*bases, [], shape)


@gluon.jit
def _own_nibbles(block: gl.shared_memory_descriptor, HIGH_FIRST: gl.constexpr, GATED: gl.constexpr) -> gl.tensor:
    """Gives each lane one word for every four, made of its own byte of each, in the pairs that `decode` expects."""
    WORDS: gl.constexpr = block.shape[1]
    layout: gl.constexpr = _layout(WORDS, 4, GATED, True)
    lane = gl.arange(0, 4, gl.SliceLayout(0, gl.SliceLayout(1, layout)))[None, :].expand_dims(1)
    words, lane = gl.broadcast(block.load(gl.SliceLayout(2, layout))[:, :, None], lane)
    a, b, c, d = _quarters(words)
    selector = _quarters(lane)[0] * 0x11 + 0x40
    own = gl.inline_asm_elementwise(_FOUR_BYTES, "=r,r,r,r,r,r", [a, c, b, d, selector], gl.uint32, True, 1)
    # Nibbles trade places, so that each byte's first is in the word's low half and its second in the high one.
    APART: gl.constexpr = 20 if HIGH_FIRST else 12
    traded = (own ^ own >> APART) & (0x0F0F if HIGH_FIRST else 0xF0F0)
    return (own ^ traded ^ traded << APART).reshape([WARPGROUP_ROWS, WORDS])


@gluon.jit
def _quarters(x: gl.tensor) -> gl.tuple:
    even, odd = x.reshape([WARPGROUP_ROWS, x.shape[1] // 4, 2, 2, 4]).permute(0, 1, 4, 2, 3).split()
    a, c = even.split()
    b, d = odd.split()
    return a, b, c, d


@gluon.jit
def _scales_like(
    stored: gl.tensor, w: PackedOperand, tiles: gl.tuple, corner: gl.tuple, FORM: gl.constexpr
) -> gl.tuple:
    """A scale and a zero point for each element."""
    runs = stored.reshape([WARPGROUP_ROWS, FORM.scale_runs, stored.shape[1] // FORM.scale_runs])
    layout: gl.constexpr = gl.SliceLayout(2, runs.type.layout)
    pointers, _ = weight_scale_pointers(w, corner[0], corner[1], corner[2], layout, FORM)
    bits = ()  # type: gl.tuple
    for i in gl.static_range(len(pointers)):
        bits = bits + (packed.in_word(tiles[i].load(layout), pointers[i]),)
    spread = [gl.broadcast(x[:, :, None], runs)[0] for x in packed.scales_and_zeros(w, w.tensors, bits)]
    return [gl.convert_layout(x.reshape(stored.shape), stored.type.layout, assert_trivial=True) for x in spread]
