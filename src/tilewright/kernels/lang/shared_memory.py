"""Memory that one program may read and write at any address, which Triton's language does not offer.

With PTX it is shared memory. Elsewhere it is the program's own part of a buffer in global memory. Either way it is
addressed by ordinary pointers, and a barrier must come between one thread's write and another's read.
"""

from __future__ import annotations

from typing import Any

import torch
import triton
import triton.language as tl

from tilewright.core import Planner
from tilewright.core.sizes import minimum
from tilewright.kernels.lang.grid import launch_tiles

_PROGRAMS_PER_SM = 8  # that get a part of the buffer


@triton.jit
def allocate(buffer: tl.tensor, BYTES: tl.constexpr) -> tl.tensor:
    """Returns a pointer to bytes. With Triton's own shared memory they may come to 48 KiB."""
    if buffer is None:
        declaration: tl.constexpr = f"{{ .shared .align 16 .b8 memory[{BYTES}]; mov.u32 $0, memory; }}"
        start = tl.inline_asm_elementwise(declaration, "=r", [], tl.uint32, False, 1)
        memory = start.to(tl.uint64).to(tl.pointer_type(tl.uint8))
    else:
        memory = buffer + tl.program_id(0) * BYTES
    return memory


@triton.jit
def read(pointers: tl.tensor, PTX: tl.constexpr) -> tl.tensor:
    """Elements are integers. A uint16 comes back as an int32."""
    BITS: tl.constexpr = pointers.dtype.element_ty.primitive_bitwidth
    if PTX:
        load: tl.constexpr = f"ld.shared.u{BITS} $0, [$1];"
        if BITS == 64:
            x = tl.inline_asm_elementwise(load, "=l,r", [_address(pointers)], tl.int64, False, 1)
        else:
            x = tl.inline_asm_elementwise(load, "=r,r", [_address(pointers)], tl.int32, False, 1)
    else:
        x = tl.load(pointers)
    return x.to(tl.int32 if BITS == 16 else pointers.dtype.element_ty)


@triton.jit
def write(pointers: tl.tensor, x: tl.tensor, mask: tl.tensor, PTX: tl.constexpr) -> None:
    """`x` has the dtype that `read` gives."""
    if PTX:
        BITS: tl.constexpr = pointers.dtype.element_ty.primitive_bitwidth
        store: tl.constexpr = f"{{ .reg .pred p; setp.ne.u32 p, $3, 0; @p st.shared.u{BITS} [$1], $2; }}"
        operands = _address(pointers), x, tl.cast(mask, tl.int32)
        tl.inline_asm_elementwise(store, "=r,r,l,r" if BITS == 64 else "=r,r,r,r", operands, tl.int32, False, 1)
    else:
        tl.store(pointers, x, mask)


@triton.jit
def increment(pointers: tl.tensor) -> None:
    """Atomic, and only for PTX. The tensor must have an element for every thread, or some would count twice."""
    tl.inline_asm_elementwise("red.shared.add.u32 [$1], 1;", "=r,r", [_address(pointers)], tl.int32, False, 1)


@triton.jit
def warp_barrier(PTX: tl.constexpr) -> None:
    """Orders the accesses of each aligned 32 elements, in tensors that have one element for each thread."""
    if PTX:
        tl.inline_asm_elementwise("bar.warp.sync -1;", "=r", [], tl.int32, False, 1)
    else:
        tl.debug_barrier()


@triton.jit
def _address(pointers: tl.tensor) -> tl.tensor:
    return pointers.to(tl.uint64).to(tl.uint32)


def launch_with_memory(p: Planner, kernel: Any, tiles: int, size: int, /, *args: Any, **constants: Any) -> None:
    """The kernel takes `args`, the `buffer` for `allocate`, `tiles` for `program_tiles`, and `size` as BYTES."""
    if p.target.has_ptx:
        launch_tiles(p, kernel, tiles, *args, tl.constexpr(None), BYTES=size, **constants)
    else:
        programs = minimum(tiles, min(_PROGRAMS_PER_SM * p.target.cores, p.target.max_grid[0]))
        p.launch(kernel, (programs,), *args, p.empty((programs * size,), torch.uint8), tiles, BYTES=size, **constants)
