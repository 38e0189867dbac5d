"""How the kernels read and write tensors of [batch, heads, length, head_dim].

A row is one query of one head. The query heads that share a KV head alternate in its rows, so that one tile of K and V
serves them all. `kv_id` numbers the KV heads of the whole batch.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import triton
import triton.language as tl

from tilewright.kernels.lang.indexing import offset_of


class View(NamedTuple):
    base: Any  # a pointer, or a TMA descriptor
    strides: Any  # None for a descriptor
    index_dtype: tl.constexpr
    head_dim: tl.constexpr
    width: tl.constexpr  # of a tile that holds a head


class Rows(NamedTuple):
    batch: tl.tensor
    head: tl.tensor
    query: tl.tensor


@triton.jit
def locate_rows(kv_id: tl.tensor, row: tl.tensor, sizes: tl.tuple) -> Rows:
    return Rows(kv_id // sizes.kv_heads, kv_id % sizes.kv_heads * sizes.group + row % sizes.group, row // sizes.group)


@triton.jit
def address(x: View, coordinates: tl.tuple) -> tl.tensor:
    """Coordinates that are left out at the end are zero."""
    wide = ()  # type: tl.tuple
    for dim in tl.static_range(len(coordinates)):
        wide = wide + (tl.cast(coordinates[dim], x.index_dtype),)
    return x.base + offset_of(wide, x.strides[: len(coordinates)])


@triton.jit
def load_rows(x: View, rows: tl.tuple) -> tl.tensor:
    return tl.load(*row_elements(x, rows), other=0.0)


@triton.jit
def store_rows(x: View, rows: tl.tuple, valid: tl.tensor, tile: tl.tensor) -> None:
    pointers, inside = row_elements(x, rows)
    tl.store(pointers, tile.to(pointers.dtype.element_ty), valid[:, None] & inside)


@triton.jit
def load_block(x: View, start: tl.tuple, extent: tl.tuple, BLOCK: tl.constexpr) -> tl.tensor:
    """Load BLOCK consecutive positions of one head. Those outside `extent`, the sequence's interval, are zero.

    A descriptor of packed documents has the document's start in the place of the batch. So it gives zeros before a
    document, but not after it, where it may even leave the tensor. No tile may reach there.
    """
    batch, head, first = start
    if x.strides is None:
        tile = x.base.load([batch + extent[0], head, first - extent[0], 0]).reshape(BLOCK, x.width)
    else:
        rows, valid = block_rows(start, extent, BLOCK)
        pointers, inside = row_elements(x, rows)
        tile = tl.load(pointers, valid[:, None] & inside, other=0.0)
    return tile


@triton.jit
def block_rows(start: tl.tuple, extent: tl.tuple, BLOCK: tl.constexpr) -> tl.tuple:
    """Return a block's coordinates, and which of its positions lie in `extent`."""
    position = start[2] + tl.arange(0, BLOCK)
    return (start[0], start[1], position), (position >= extent[0]) & (position < extent[1])


@triton.jit
def load_row_pieces(pieces: tl.tuple, rows: tl.tuple) -> tl.tuple:
    return [load_rows(piece, rows) for piece in pieces]


@triton.jit
def load_block_pieces(pieces: tl.tuple, start: tl.tuple, extent: tl.tuple, BLOCK: tl.constexpr) -> tl.tuple:
    return [load_block(piece, start, extent, BLOCK) for piece in pieces]


@triton.jit
def row_elements(x: View, rows: tl.tuple) -> tl.tuple:
    column = tl.arange(0, x.width)[None, :]
    return address(x, rows)[:, None] + column.to(x.index_dtype) * x.strides[-1], column < x.head_dim
