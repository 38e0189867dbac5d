"""What our Gluon kernels for Hopper share: rings of tiles that TMA fills, and the layouts of the matrix units.

Importing Gluon takes a while, so only a planner that has chosen such a kernel imports this.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

WARPGROUP_ROWS = gl.constexpr(64)
# Triton 3.6 has only the second of each pair of names.
_async_load: Any = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
_barrier: Any = getattr(gl, "barrier", None) or gl.thread_barrier


class Ring(NamedTuple):
    """The n-th tile passes through slot n % slots. A slot is `full` once it has arrived, and `empty` once read."""

    tiles: Any
    full: Any
    empty: Any


@gluon.jit
def new_ring(descriptor: tma.tensor_descriptor, SLOTS: gl.constexpr, READERS: gl.constexpr) -> Ring:
    tiles = gl.allocate_shared_memory(descriptor.dtype, _in_slots(SLOTS, descriptor.block_shape), descriptor.layout)
    return _with_barriers(tiles, READERS)


@gluon.jit
def _with_barriers(tiles: gl.shared_memory_descriptor, READERS: gl.constexpr) -> Ring:
    SLOTS: gl.constexpr = tiles.shape[0]
    full = gl.allocate_shared_memory(gl.int64, [SLOTS, 1], mbarrier.MBarrierLayout())
    empty = gl.allocate_shared_memory(gl.int64, [SLOTS, 1], mbarrier.MBarrierLayout())
    for slot in gl.static_range(SLOTS):
        mbarrier.init(full.index(slot), count=1)
        mbarrier.init(empty.index(slot), count=READERS)
    return Ring(tiles, full, empty)


@gluon.constexpr_function
def _in_slots(slots: int, shape: Any) -> list[int]:
    return [slots, *shape]


@gluon.jit
def fill(ring: Ring, n: gl.tensor, descriptor: tma.tensor_descriptor, coordinates: gl.tuple) -> None:
    slot, phase = _place(ring, n)
    mbarrier.wait(ring.empty.index(slot), phase ^ 1)  # a new barrier counts as having passed an odd phase
    mbarrier.expect(ring.full.index(slot), descriptor.block_type.nbytes)
    _async_load(descriptor, coordinates, ring.full.index(slot), ring.tiles.index(slot))


@gluon.jit
def take(ring: Ring, n: gl.tensor) -> Any:
    """Waits for the n-th tile, and returns it as a matrix."""
    slot, phase = _place(ring, n)
    mbarrier.wait(ring.full.index(slot), phase)
    return ring.tiles.index(slot).reshape([ring.tiles.shape[-2], ring.tiles.shape[-1]])


@gluon.jit
def release(ring: Ring, n: gl.tensor) -> None:
    _barrier()  # one thread arrives for its whole role
    mbarrier.arrive(ring.empty.index(_place(ring, n)[0]))


@gluon.jit
def _place(ring: Ring, n: gl.tensor) -> gl.tuple:
    n = gl.cast(n, gl.uint32)
    return (n % ring.tiles.shape[0]).to(gl.int32), (n // ring.tiles.shape[0] & 1).to(gl.int32)


@gluon.jit
def new_number_ring(READERS: gl.constexpr) -> Ring:
    """For integers that one role sends to the others."""
    return _with_barriers(gl.allocate_shared_memory(gl.int32, [2, 1], gl.SwizzledSharedLayout(1, 1, 1, [0])), READERS)


@gluon.jit
def send_number(ring: Ring, n: gl.tensor, number: gl.tensor) -> None:
    slot, phase = _place(ring, n)
    mbarrier.wait(ring.empty.index(slot), phase ^ 1)
    ring.tiles.index(slot).store(gl.full([1], number, gl.int32, _in_every_thread(gl.num_warps())))
    _barrier()
    mbarrier.arrive(ring.full.index(slot))


@gluon.jit
def receive_number(ring: Ring, n: gl.tensor) -> gl.tensor:
    slot, phase = _place(ring, n)
    mbarrier.wait(ring.full.index(slot), phase)
    number = gl.sum(ring.tiles.index(slot).load(_in_every_thread(gl.num_warps())), 0)
    release(ring, n)
    return number


@gluon.constexpr_function
def _in_every_thread(warps: int) -> Any:
    return gl.BlockedLayout([1], [32], [warps], [0])


@gluon.jit
def zeros(COLUMNS: gl.constexpr) -> gl.tensor:
    return gl.zeros([WARPGROUP_ROWS, COLUMNS], gl.float32, accumulator_layout(COLUMNS))


@gluon.constexpr_function
def accumulator_layout(columns: int) -> Any:
    """Of one warpgroup's product."""
    return gl.NVMMADistributedLayout(version=[3, 0], warps_per_cta=[4, 1], instr_shape=[16, columns, 16])


@gluon.constexpr_function
def operand_layout(columns: int) -> Any:
    """Of a 16-bit left operand in registers, for a product of so many columns."""
    return gl.DotOperandLayout(operand_index=0, parent=accumulator_layout(columns), k_width=2)


@gluon.constexpr_function
def store_layout(columns: int) -> Any:
    """An accumulator's, after the four lanes of a row have traded so that each has eight neighbours."""
    further = [[0, 2**bit] for bit in range(5, columns.bit_length() - 1)]
    registers, lanes = [[0, 1], [0, 2], [0, 4], [8, 0], *further], [[0, 8], [0, 16], [1, 0], [2, 0], [4, 0]]
    return gl.DistributedLinearLayout(registers, lanes, [[16, 0], [32, 0]], [], [64, columns])
