"""What our Gluon kernels for Hopper share: rings of tiles between roles, and the layouts of the matrix units.

Importing Gluon takes a while, so only a planner that has chosen such a kernel imports this.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from triton._C.libtriton import ir
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language._core import builtin
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier, tma, warpgroup_mma_wait

WARPGROUP_ROWS = gl.constexpr(64)
# Triton 3.6 has only the second of each pair of names.
async_load: Any = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
async_store: Any = getattr(tma, "async_store", None) or tma.async_copy_shared_to_global
async_load_by_pointer: Any = getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared
barrier: Any = getattr(gl, "barrier", None) or gl.thread_barrier  # among the warps of one role


@builtin
def run_roles(
    consumer: Any,
    CONSUMERS: Any,
    helpers: Any,
    HELPER_WARPS: Any,  # for all helpers, or for each
    REGISTERS: Any,  # of a consumer's thread, and of a helper's
    _semantic: Any = None,
    _generator: Any = None,
) -> None:
    """Each role is a function and its arguments. A consumer is a warpgroup, and also gets its number."""
    consumers = [(consumer[0], (*consumer[1], gl.constexpr(n))) for n in range(gl.constexpr(CONSUMERS).value)]
    others, count = len(consumers) - 1, len(helpers)  # the first consumer has the launch's own warps
    each = [*HELPER_WARPS] if isinstance(HELPER_WARPS, gl.tuple) else [HELPER_WARPS] * count
    warps, registers = [4] * others + each, [REGISTERS[0]] * others + [REGISTERS[1]] * count
    gl.warp_specialize([*consumers, *helpers], warps, registers, _semantic=_semantic, _generator=_generator)


@builtin
def _async_add(descriptor: Any, coordinates: Any, tile: Any, _semantic: Any = None) -> None:
    """Triton 3.6 has the instruction, but no call for it."""
    at = _semantic._convert_to_ir_values(coordinates, require_i64=False)
    _semantic.builder.create_async_tma_reduce(ir.DESCRIPTOR_REDUCE_KIND.ADD, descriptor.handle, at, tile.handle)


async_add: Any = getattr(tma, "async_atomic_add", _async_add)


@gluon.jit
def wait_until_stored() -> None:
    """`tma.store_wait` waits only until TMA has read the tiles."""
    gl.inline_asm_elementwise("cp.async.bulk.wait_group 0; fence.proxy.async.global;", "=r", [], gl.int32, False, 1)
    barrier()


class Ring(NamedTuple):
    """The n-th tile passes through slot n % slots. A slot is `full` once it has arrived, and `empty` once read."""

    tiles: Any  # one array of slots, or several that are filled together
    full: Any
    empty: Any


@gluon.jit
def new_ring(descriptor: tma.tensor_descriptor, SLOTS: gl.constexpr, READERS: gl.constexpr) -> Ring:
    return ring_of(slots_for(descriptor, SLOTS), SLOTS, 1, READERS)


@gluon.jit
def slots_for(descriptor: tma.tensor_descriptor, SLOTS: gl.constexpr) -> gl.shared_memory_descriptor:
    return gl.allocate_shared_memory(descriptor.dtype, _in_slots(SLOTS, descriptor.block_shape), descriptor.layout)


@gluon.constexpr_function
def _in_slots(slots: int, shape: Any) -> list[int]:
    return [slots, *shape]


@gluon.jit
def ring_of(tiles: gl.tuple, SLOTS: gl.constexpr, WRITERS: gl.constexpr, READERS: gl.constexpr) -> Ring:
    full = gl.allocate_shared_memory(gl.int64, [SLOTS, 1], mbarrier.MBarrierLayout())
    empty = gl.allocate_shared_memory(gl.int64, [SLOTS, 1], mbarrier.MBarrierLayout())
    for slot in gl.static_range(SLOTS):
        mbarrier.init(full.index(slot), count=WRITERS)
        mbarrier.init(empty.index(slot), count=READERS)
    return Ring(tiles, full, empty)


@gluon.jit
def wait_until_empty(ring: Ring, n: gl.tensor) -> gl.tensor:
    """Returns the n-th tile's slot, as does `wait_until_full`."""
    slot, phase = _place(ring, n)
    mbarrier.wait(ring.empty.index(slot), phase ^ 1)  # a new barrier counts as having passed an odd phase
    return slot


@gluon.jit
def wait_until_full(ring: Ring, n: gl.tensor) -> gl.tensor:
    slot, phase = _place(ring, n)
    mbarrier.wait(ring.full.index(slot), phase)
    return slot


@gluon.jit
def fill(ring: Ring, n: gl.tensor, descriptor: tma.tensor_descriptor, coordinates: gl.tuple) -> None:
    slot = wait_until_empty(ring, n)
    mbarrier.expect(ring.full.index(slot), descriptor.block_type.nbytes)
    async_load(descriptor, coordinates, ring.full.index(slot), ring.tiles.index(slot))


@gluon.jit
def fill_all(ring: Ring, n: gl.tensor, descriptors: gl.tuple, coordinates: gl.tuple) -> None:
    """Does what `fill` does, in a ring with an array of slots for each descriptor."""
    slot = wait_until_empty(ring, n)
    mbarrier.expect(ring.full.index(slot), _bytes_of(descriptors.type))
    for i in gl.static_range(len(descriptors)):
        async_load(descriptors[i], coordinates, ring.full.index(slot), ring.tiles[i].index(slot))


@gluon.constexpr_function
def _bytes_of(descriptors: Any) -> int:
    return sum([descriptor.block_type.nbytes for descriptor in descriptors.types])


@gluon.jit
def take(ring: Ring, n: gl.tensor) -> Any:
    """Waits for the n-th tile, and returns it as a matrix."""
    return as_matrix(ring.tiles.index(wait_until_full(ring, n)))


@gluon.jit
def as_matrix(block: gl.shared_memory_descriptor) -> Any:
    return block.reshape([block.numel // block.shape[-1], block.shape[-1]])


@gluon.jit
def publish(ring: Ring, n: gl.tensor) -> None:
    """Marks as full a slot that the role wrote itself, without TMA."""
    barrier()  # one thread arrives for its whole role
    mbarrier.arrive(ring.full.index(_place(ring, n)[0]))


@gluon.jit
def release(ring: Ring, n: gl.tensor) -> None:
    barrier()
    mbarrier.arrive(ring.empty.index(_place(ring, n)[0]))


@gluon.jit
def _place(ring: Ring, n: gl.tensor) -> gl.tuple:
    n = gl.cast(n, gl.uint32)
    return (n % ring.full.shape[0]).to(gl.int32), (n // ring.full.shape[0] & 1).to(gl.int32)


@gluon.jit
def new_number_ring(NUMBERS: gl.constexpr, READERS: gl.constexpr) -> Ring:
    """Its slots hold tuples of integers that one role sends to the others. Their length is a power of two."""
    slots = gl.allocate_shared_memory(gl.int32, [2, NUMBERS], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    return ring_of(slots, 2, 1, READERS)


@gluon.jit
def send_numbers(ring: Ring, n: gl.tensor, numbers: gl.tuple) -> None:
    position = gl.arange(0, len(numbers), _in_every_thread(len(numbers), gl.num_warps()))
    vector = position
    for i in gl.static_range(len(numbers)):
        vector = gl.where(position == i, numbers[i], vector)
    ring.tiles.index(wait_until_empty(ring, n)).store(vector)
    publish(ring, n)


@gluon.jit
def receive_numbers(ring: Ring, n: gl.tensor) -> gl.tuple:
    NUMBERS: gl.constexpr = ring.tiles.shape[1]
    layout: gl.constexpr = _in_every_thread(NUMBERS, gl.num_warps())
    vector = ring.tiles.index(wait_until_full(ring, n)).load(layout)
    numbers = ()  # type: gl.tuple
    for i in gl.static_range(NUMBERS):
        numbers = numbers + (gl.sum(gl.where(gl.arange(0, NUMBERS, layout) == i, vector, 0), 0),)
    release(ring, n)
    return numbers


@gluon.constexpr_function
def _in_every_thread(length: int, warps: int) -> Any:
    return gl.BlockedLayout([length], [32], [warps], [0])


@gluon.jit
def wait_for_products(PENDING: gl.constexpr, tiles: gl.tuple) -> gl.tuple:
    return (warpgroup_mma_wait(PENDING, tiles),) if len(tiles) == 1 else warpgroup_mma_wait(PENDING, tiles)


@gluon.jit
def zeros(COLUMNS: gl.constexpr, BITS: gl.constexpr = 16) -> gl.tensor:
    return gl.zeros([WARPGROUP_ROWS, COLUMNS], gl.float32, accumulator_layout(COLUMNS, BITS))


@gluon.constexpr_function
def accumulator_layout(columns: int, bits: int = 16) -> Any:
    """Returns the layout of one warpgroup's product, whose operands have so many bits."""
    return gl.NVMMADistributedLayout(version=[3, 0], warps_per_cta=[4, 1], instr_shape=[16, columns, 256 // bits])


@gluon.constexpr_function
def operand_layout(columns: int, bits: int = 16) -> Any:
    """Returns the layout of a left operand in registers, for a product of so many columns."""
    return gl.DotOperandLayout(operand_index=0, parent=accumulator_layout(columns, bits), k_width=32 // bits)


@gluon.constexpr_function
def store_layout(columns: int) -> Any:
    """Returns an accumulator's layout once a row's four lanes have traded values, to hold eight neighbours each."""
    further = [[0, 2**bit] for bit in range(5, columns.bit_length() - 1)]
    registers, lanes = [[0, 1], [0, 2], [0, 4], [8, 0], *further], [[0, 8], [0, 16], [1, 0], [2, 0], [4, 0]]
    return gl.DistributedLinearLayout(registers, lanes, [[16, 0], [32, 0]], [], [64, columns])


@gluon.jit
def in_thread_order(acc: gl.tensor) -> gl.tensor:
    """An accumulator as a vector in which each thread has runs of four. No value changes its thread."""
    # The dimensions are the warp, a thread's two rows, the row's lanes, 8 columns, their lanes, and a thread's pair.
    vector = acc.reshape([4, 2, 8, acc.shape[1] // 8, 4, 2]).permute(3, 0, 2, 4, 1, 5).reshape([acc.numel])
    return gl.convert_layout(vector, gl.BlockedLayout([4], [32], [4], [0]), assert_trivial=True)


@gluon.jit
def from_thread_order(vector: gl.tensor, like: gl.tensor) -> gl.tensor:
    COLUMNS: gl.constexpr = vector.numel // WARPGROUP_ROWS
    acc = vector.reshape([COLUMNS // 8, 4, 8, 4, 2, 2]).permute(1, 4, 2, 0, 3, 5).reshape([WARPGROUP_ROWS, COLUMNS])
    return gl.convert_layout(acc, like.type.layout, assert_trivial=True)
