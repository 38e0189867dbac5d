"""Products of tiles. A head of q or k comes as a tuple of pieces, whose widths are powers of two."""

from __future__ import annotations

import triton
import triton.language as tl

from tilewright.kernels.attention.access import View, address

_CHUNK = tl.constexpr(64)


@triton.jit
def matmul(left: tl.tensor, right: tl.tensor, acc: tl.tensor | None = None) -> tl.tensor:
    return tl.dot(left, right, acc, input_precision="ieee")


@triton.jit
def inner_products(left: tl.tuple, right: tl.tuple) -> tl.tensor:
    """`left @ right.T`, for two heads in the same pieces."""
    acc = matmul(left[0], right[0].T)
    for piece in tl.static_range(1, len(left)):
        acc = matmul(left[piece], right[piece].T, acc)
    return acc


@triton.jit
def add_products(accs: tl.tuple, weights: tl.tensor, right: tl.tuple) -> tl.tuple:
    """`accs + weights @ right`, piece by piece."""
    sums = ()  # type: tl.tuple
    for piece in tl.static_range(len(right)):
        sums = sums + (matmul(weights.to(right[piece].dtype), right[piece], accs[piece]),)
    return sums


@triton.jit
def shared_by_columns(first: tl.tensor, second: tl.tensor, position: tl.tensor) -> tl.tuple:
    """Returns two products unchanged, and lets two warp groups each compute half of their columns.

    If a product feeds another, Triton lays all warps along its rows, so with 64 rows both groups compute all of it.
    It does not follow a value through a branch, and no position takes this one.
    """
    if position == -(2**31):
        first, second = first * 2.0, second * 2.0
    return first, second


@triton.jit
def zeros_for(tiles: tl.tuple) -> tl.tuple:
    return [tl.zeros(tile.shape, tl.float32) for tile in tiles]


@triton.jit
def chunked_products(
    left: tl.tuple,
    left_rows: tl.tuple,
    left_valid: tl.tensor,
    right: tl.tuple,
    right_rows: tl.tuple,
    right_valid: tl.tensor,
) -> tl.tensor:
    """`inner_products` of rows that stay in memory, for heads too wide for shared memory. Invalid rows are zero."""
    acc = tl.zeros((left_valid.shape[0], right_valid.shape[0]), tl.float32)
    for piece in tl.static_range(len(left)):
        for first in tl.range(0, left[piece].head_dim, _CHUNK, num_stages=1):
            chunk = _load_chunk(left[piece], left_rows, left_valid, first)
            acc = matmul(chunk, _load_chunk(right[piece], right_rows, right_valid, first).T, acc)
    return acc


@triton.jit
def _load_chunk(x: View, rows: tl.tuple, valid: tl.tensor, first: tl.tensor) -> tl.tensor:
    column = first + tl.arange(0, _CHUNK)[None, :]
    pointers = address(x, rows)[:, None] + column.to(x.index_dtype) * x.strides[-1]
    return tl.load(pointers, valid[:, None] & (column < x.head_dim), other=0.0)
