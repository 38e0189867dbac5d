"""How the kernels find a chunk, and read and write its tensors."""

from __future__ import annotations

from typing import Any, NamedTuple

import triton
import triton.language as tl

# The rows of a chunk's factors. The package's docstring defines `a` and `e`. A norm is a reciprocal length, or 1.
READ = tl.constexpr(0)  # a * k_norm
QUERY = tl.constexpr(1)  # a * q_norm * scale
WRITE = tl.constexpr(2)  # e * k_norm * beta
DECAY = tl.constexpr(3)  # over the whole chunk, in every column
REMAINING = tl.constexpr(4)  # e * k_norm
Q_NORM = tl.constexpr(5)
K_NORM = tl.constexpr(6)
BETA = tl.constexpr(7)
FACTOR_ROWS = tl.constexpr(8)


class View(NamedTuple):
    """Tokens as [batch, heads, length, width], or states as [sequences, heads, key size, width]."""

    base: Any  # a pointer, or a TMA descriptor
    strides: Any  # None for a descriptor
    index_dtype: tl.constexpr
    width: tl.constexpr


class Inputs(NamedTuple):
    q: View
    k: View
    v: Any  # a View, or None for a kernel that does not read it
    g: View
    beta: View


class Scratch(NamedTuple):
    """What the forward computes for each chunk of each head. Only the backward asks for the last two."""

    factors: Any  # float32 [FACTOR_ROWS, tokens]
    matrices: Any  # [2 * tokens, tokens]: the inverse, and then the scores
    errors: Any = None  # [value size, tokens]
    states: Any = None  # [value size, key size], at the chunk's start


class Sizes(NamedTuple):
    length: Any
    heads: Any
    group: Any  # value heads for each key head
    cu_seqlens: Any  # contiguous, or None
    spans: Any  # with cu_seqlens: each slot's first token and its document's end


class Chunk(NamedTuple):
    block: tl.tensor  # its index in the Scratch tensors: slot * heads + head
    batch: tl.tensor
    head: tl.tensor
    key_head: tl.tensor
    first: tl.tensor  # token
    count: tl.tensor  # the tokens from `first` to the end of the sequence, which may be more than the chunk holds


@triton.jit
def chunk_at(block: tl.tensor, sizes: Sizes, CHUNK: tl.constexpr) -> Chunk:
    slot, head = block // sizes.heads, block % sizes.heads
    if sizes.spans is None:
        chunks = tl.cdiv(sizes.length, CHUNK)
        batch, first, end = slot // chunks, slot % chunks * CHUNK, sizes.length
    else:
        batch, first, end = tl.zeros_like(slot), tl.load(sizes.spans + 2 * slot), tl.load(sizes.spans + 2 * slot + 1)
    return Chunk(block, batch, head, head // sizes.group, first, end - first)


@triton.jit
def first_chunk(sequence: tl.tensor, head: tl.tensor, sizes: Sizes, CHUNK: tl.constexpr) -> Chunk:
    if sizes.cu_seqlens is None:
        batch, first, end = sequence, tl.zeros_like(sequence), sizes.length
        slot = sequence * tl.cdiv(sizes.length, CHUNK)
    else:
        first = tl.load(sizes.cu_seqlens + sequence).to(tl.int32)
        batch, end = tl.zeros_like(sequence), tl.load(sizes.cu_seqlens + sequence + 1).to(tl.int32)
        slot = first // CHUNK + sequence
    return Chunk(slot * sizes.heads + head, batch, head, head // sizes.group, first, end - first)


@triton.jit
def later_chunk(chunk: Chunk, steps: tl.tensor, sizes: Sizes, CHUNK: tl.constexpr) -> Chunk:
    block, tokens = chunk.block + steps * sizes.heads, steps * CHUNK
    return Chunk(block, chunk.batch, chunk.head, chunk.key_head, chunk.first + tokens, chunk.count - tokens)


@triton.jit
def elements(x: View, start: tl.tuple, row: tl.tensor, column: tl.tensor) -> tl.tensor:
    """`start` is a batch, a head and a row. The offsets from there are the same for every chunk of a loop."""
    base = x.base
    for dim in tl.static_range(3):
        base += tl.cast(start[dim], x.index_dtype) * x.strides[dim]
    return base + (tl.cast(row, x.index_dtype) * x.strides[2] + tl.cast(column, x.index_dtype) * x.strides[3])


@triton.jit
def load_tokens(
    x: View, chunk: Chunk, head: tl.tensor, left: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> tl.tensor:
    """What lies past the sequence's end or the head's width is zero."""
    if x.strides is None:
        tile = x.base.load([chunk.batch, head, chunk.first, left]).reshape(ROWS, COLUMNS)
    else:
        tile = tl.load(*_token_elements(x, chunk, head, left, ROWS, COLUMNS), other=0.0)
    return tile


@triton.jit
def store_tokens(x: View, chunk: Chunk, left: tl.tensor, tile: tl.tensor) -> None:
    ROWS: tl.constexpr = tile.shape[0]
    COLUMNS: tl.constexpr = tile.shape[1]
    if x.strides is None:
        x.base.store([chunk.batch, chunk.head, chunk.first, left], tile.to(x.base.dtype).reshape(1, 1, ROWS, COLUMNS))
    else:
        pointers, inside = _token_elements(x, chunk, chunk.head, left, ROWS, COLUMNS)
        tl.store(pointers, tile.to(x.base.dtype.element_ty), inside)


@triton.jit
def _token_elements(
    x: View, chunk: Chunk, head: tl.tensor, left: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> tl.tuple:
    row, column = tl.arange(0, ROWS)[:, None], left + tl.arange(0, COLUMNS)[None, :]
    inside = row < chunk.count
    if x.width < COLUMNS or x.width & (x.width - 1):
        inside &= column < x.width
    return elements(x, (chunk.batch, head, chunk.first), row, column), inside


@triton.jit
def load_gates(x: View, chunk: Chunk, CHUNK: tl.constexpr) -> tl.tensor:
    """One number for each token, in float32."""
    row = tl.arange(0, CHUNK)
    return tl.load(elements(x, (chunk.batch, chunk.head, chunk.first), row, 0), row < chunk.count, 0.0).to(tl.float32)


@triton.jit
def store_gates(x: View, chunk: Chunk, gates: tl.tensor) -> None:
    row = tl.arange(0, gates.shape[0])
    pointers = elements(x, (chunk.batch, chunk.head, chunk.first), row, 0)
    tl.store(pointers, gates.to(x.base.dtype.element_ty), row < chunk.count)


@triton.jit
def load_state(
    x: View | None, sequence: tl.tensor, head: tl.tensor, key: tl.tensor, value: tl.tensor, KEY_SIZE: tl.constexpr
) -> tl.tensor:
    """`key` and `value` broadcast to the tile. A missing state is zero."""
    if x is None:
        state = tl.zeros((key + value).shape, tl.float32)
    else:
        inside = (key < KEY_SIZE) & (value < x.width)
        state = tl.load(elements(x, (sequence, head, 0), key, value), inside, 0.0).to(tl.float32)
    return state


@triton.jit
def store_state(
    x: View | None,
    sequence: tl.tensor,
    head: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    state: tl.tensor,
    KEY_SIZE: tl.constexpr,
) -> None:
    if x is not None:
        inside = (key < KEY_SIZE) & (value < x.width)
        tl.store(elements(x, (sequence, head, 0), key, value), state.to(x.base.dtype.element_ty), inside)


@triton.jit
def load_rows(
    x: tl.core.base_value,
    block: tl.tensor,
    top: tl.tensor,
    HEIGHT: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """`x` is a contiguous [blocks, HEIGHT, WIDTH], given as a pointer or a TMA descriptor."""
    if isinstance(x, tl.tensor):
        tile = tl.load(_rows(x, block, top, HEIGHT, ROWS, WIDTH))
    else:
        tile = x.load([block, top, 0]).reshape(ROWS, WIDTH)
    return tile


@triton.jit
def store_rows(x: tl.core.base_value, block: tl.tensor, top: tl.tensor, HEIGHT: tl.constexpr, tile: tl.tensor) -> None:
    if isinstance(x, tl.tensor):
        tl.store(_rows(x, block, top, HEIGHT, tile.shape[0], tile.shape[1]), tile.to(x.dtype.element_ty))
    else:
        x.store([block, top, 0], tile.to(x.dtype).reshape(1, tile.shape[0], tile.shape[1]))


@triton.jit
def _rows(
    x: tl.tensor, block: tl.tensor, top: tl.tensor, HEIGHT: tl.constexpr, ROWS: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tensor:
    offsets = tl.arange(0, ROWS)[:, None] * WIDTH + tl.arange(0, WIDTH)[None, :]
    return x + (block.to(tl.int64) * HEIGHT + top) * WIDTH + offsets


@triton.jit
def factor_row(factors: tl.tensor, chunk: Chunk, ROW: tl.constexpr, CHUNK: tl.constexpr) -> tl.tensor:
    """The address of the row's first element."""
    return factors + (chunk.block.to(tl.int64) * FACTOR_ROWS + ROW) * CHUNK


@triton.jit
def load_factor(factors: tl.tensor, chunk: Chunk, ROW: tl.constexpr, CHUNK: tl.constexpr) -> tl.tensor:
    return tl.load(factor_row(factors, chunk, ROW, CHUNK) + tl.arange(0, CHUNK))


@triton.jit
def diagonal(x: tl.tensor) -> tl.tensor:
    index = tl.arange(0, x.shape[0])
    return tl.sum(tl.where(index[:, None] == index[None, :], x, 0.0), 1)


@triton.jit
def matmul(left: tl.tensor, right: tl.tensor, FORM: tl.constexpr, acc: tl.tensor | None = None) -> tl.tensor:
    return tl.dot(left.to(FORM.operand), right.to(FORM.operand), acc, input_precision=FORM.precision)
