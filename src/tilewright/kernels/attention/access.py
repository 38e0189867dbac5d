"""How the kernels read and write tensors of [batch, heads, lines, columns].

A tensor is passed as (pointer, its strides), or as (descriptor,). `sizes` is (batch, key heads, query heads for
each key head, queries, keys).
"""

from __future__ import annotations

import triton
import triton.language as tl

from tilewright.kernels.lang.indexing import offset_of


@triton.jit
def place_of(lane: tl.tensor, row: tl.tensor, sizes: tl.tuple) -> tl.tuple:
    """The batch, head and query of rows. The heads that share keys take turns, so one tile of keys serves them all."""
    key_heads, group = sizes[1], sizes[2]
    return lane // key_heads, lane % key_heads * group + row % group, row // group


@triton.jit
def address(x: tl.tuple, place: tl.tuple, INDEX: tl.constexpr) -> tl.tensor:
    wide = ()  # type: tl.tuple
    for i in tl.static_range(len(place)):
        wide = wide + (tl.cast(place[i], INDEX),)
    return x[0] + offset_of(wide, x[1])


@triton.jit
def load_rows(x: tl.tuple, place: tl.tuple, DEPTH: tl.constexpr, INDEX: tl.constexpr) -> tl.tensor:
    pointers, inside = _row_elements(x, place, DEPTH, INDEX)
    return tl.load(pointers, inside, other=0.0)


@triton.jit
def store_rows(
    x: tl.tuple, place: tl.tuple, live: tl.tensor, tile: tl.tensor, DEPTH: tl.constexpr, INDEX: tl.constexpr
) -> None:
    pointers, inside = _row_elements(x, place, DEPTH, INDEX)
    tl.store(pointers, tile.to(pointers.dtype.element_ty), live[:, None] & inside)


@triton.jit
def load_lines(
    x: tl.tuple, start: tl.tuple, length: tl.tensor, LINES: tl.constexpr, DEPTH: tl.constexpr, INDEX: tl.constexpr
) -> tl.tensor:
    """Consecutive lines of one head. Those outside the tensor are zero."""
    batch, head, first = start
    if len(x) == 1:
        tile = x[0].load([batch, head, first, 0]).reshape(LINES, padded(DEPTH))
    else:
        line = first + tl.arange(0, LINES)
        pointers, inside = _row_elements(x, (batch, head, line), DEPTH, INDEX)
        tile = tl.load(pointers, ((line >= 0) & (line < length))[:, None] & inside, other=0.0)
    return tile


@triton.jit
def _row_elements(x: tl.tuple, place: tl.tuple, DEPTH: tl.constexpr, INDEX: tl.constexpr) -> tl.tuple:
    column = tl.arange(0, padded(DEPTH))[None, :]
    pointers = address((x[0], x[1][:3]), place, INDEX)[:, None] + column.to(INDEX) * x[1][3]
    return pointers, column < DEPTH


@triton.constexpr_function
def padded(depth: int) -> int:
    """The width of a tile that holds a head."""
    return max(1 << (depth - 1).bit_length(), 16)
