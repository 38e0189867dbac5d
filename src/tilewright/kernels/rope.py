"""The rotary embedding of queries and keys, in one launch.

The kernel works on pairs of features. It takes each tensor as a tuple of parts, each a pointer and its strides:
two parts hold the pairs' first and second members, and a single part holds them as neighbours.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl

from tilewright.core import Planner, Spec, cdiv
from tilewright.kernels.hints import index_dtype, vector_strides
from tilewright.kernels.lang.casts import cast
from tilewright.kernels.lang.dependent_launch import wait_for_predecessor
from tilewright.kernels.lang.grid import capped_grid
from tilewright.kernels.lang.indexing import offset_of, unravel

# Of [batch, heads, positions, size], fastest first. This is a projection's own order, and its heads share angles.
BY_TOKEN = (3, 1, 2, 0)
# For each layout, whether a pair's members are neighbours in the input, and in the result and the angles.
NEIGHBOURS = {"halves": (False, False), "interleaved": (True, True), "interleaved_to_halves": (True, False)}


@triton.jit
def tilewright_rope(
    jobs: tl.tuple,  # each is (tensors, sizes in vectors, first tile, tiles)
    tiles: tl.tensor,
    transposed: tl.tensor,  # None if the order of the parts takes care of it
    COMPUTE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,  # the pairs in a vector
    INDEX: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    wait_for_predecessor(PDL)
    for tile in range(tl.program_id(0), tiles, tl.num_programs(0)):
        for i in tl.static_range(len(jobs)):
            tensors, sizes, first, count = jobs[i]
            if (tile >= first) & (tile < first + count):
                index = unravel(tl.cast(tile - first, INDEX) * ROWS + tl.arange(0, ROWS)[:, None], sizes)
                _run_tile(tensors, index, index[3] < sizes[3], transposed, COMPUTE, COLUMNS)


@triton.jit
def _run_tile(
    tensors: tl.tuple,  # the result and x, then cos and sin unless x is only copied
    index: tl.tuple,
    mask: tl.tensor,
    transposed: tl.tensor,
    COMPUTE: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    low, high = _load_pairs(tensors[1], index, mask, COMPUTE, COLUMNS)
    if len(tensors) > 2:
        cos_low, cos_high = _load_pairs(tensors[2], index, mask, COMPUTE, COLUMNS)
        sin_low, sin_high = _load_pairs(tensors[3], index, mask, COMPUTE, COLUMNS)
        if transposed is not None:
            sin_low, sin_high = (
                tl.where(transposed != 0, sin_high * -1.0, sin_low),
                tl.where(transposed != 0, sin_low * -1.0, sin_high),
            )
        # The compiler might fuse either product, and choose differently for another layout.
        low, high = tl.fma(low, cos_low, high * sin_low * -1.0), tl.fma(high, cos_high, low * sin_high)
    _store_pairs(tensors[0], index, mask, low, high)


@triton.jit
def _addresses(part: tl.tuple, index: tl.tuple, mask: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    column = index[0] * WIDTH + tl.arange(0, WIDTH)[None, :]
    return tl.broadcast_to(part[0] + offset_of((column,) + index[1:], part[1]), (mask.shape[0], WIDTH))


@triton.jit
def _load_pairs(
    parts: tl.tuple, index: tl.tuple, mask: tl.tensor, COMPUTE: tl.constexpr, COLUMNS: tl.constexpr
) -> tl.tuple:
    if len(parts) == 1:
        both = tl.load(_addresses(parts[0], index, mask, 2 * COLUMNS), mask)
        low, high = tl.split(tl.reshape(both, (mask.shape[0], COLUMNS, 2)))
    else:
        low = tl.load(_addresses(parts[0], index, mask, COLUMNS), mask)
        high = tl.load(_addresses(parts[1], index, mask, COLUMNS), mask)
    return cast(low, COMPUTE), cast(high, COMPUTE)


@triton.jit
def _store_pairs(parts: tl.tuple, index: tl.tuple, mask: tl.tensor, low: tl.tensor, high: tl.tensor) -> None:
    COLUMNS: tl.constexpr = low.shape[1]
    low, high = cast(low, parts[0][0].dtype.element_ty), cast(high, parts[0][0].dtype.element_ty)
    if len(parts) == 1:
        both = tl.reshape(tl.join(low, high), (mask.shape[0], 2 * COLUMNS))
        tl.store(_addresses(parts[0], index, mask, 2 * COLUMNS), both, mask)
    else:
        tl.store(_addresses(parts[0], index, mask, COLUMNS), low, mask)
        tl.store(_addresses(parts[1], index, mask, COLUMNS), high, mask)


def _parts(x: Spec, start: int, size: int, neighbours: bool) -> list[Spec]:
    """Returns the parts that hold `size` features from `start`."""
    if neighbours:
        return [x.narrow(3, start, size)]
    return [x.narrow(3, first, size // 2) for first in (start, start + size // 2)]


def _angle_parts(x: Spec, size: int, neighbours: bool) -> list[Spec]:
    x = x._replace(shape=(x.shape[0], 1, *x.shape[1:]), strides=(x.strides[0], *x.strides))
    return _parts(x, 0, size, neighbours) if x.shape[3] == size else [x, x]


def _strides(x: Spec, width: int) -> tuple[Any, bool]:
    """Returns them in the kernel's order, and whether they allow vectors. A dimension of size 1 is broadcast."""
    plain = tuple([x.strides[dim] if x.shape[dim] > 1 else 0 for dim in BY_TOKEN])
    hinted = vector_strides(x, plain, (), width) if x.shape[3] % width == 0 else None
    return (hinted[0], True) if hinted else (plain, False)


def launch(
    p: Planner,
    outputs: Sequence[Spec],
    inputs: Sequence[Spec],
    cos: Spec,
    sin: Spec,
    layout: str,
    rotary_dim: int,
    transposed: bool,
) -> None:
    """The backward needs the `transposed` rotation, which reads the result's layout and writes the input's."""
    reads, writes = NEIGHBOURS[layout][:: -1 if transposed else 1]
    angles = [_angle_parts(x, rotary_dim, NEIGHBOURS[layout][1]) for x in (cos, sin)]
    work = [
        [_parts(out, 0, rotary_dim, writes), _parts(x, 0, rotary_dim, reads), *angles]
        for out, x in zip(outputs, inputs)
    ]
    if transposed and not (reads or writes):  # swapping the halves of all but sin costs the kernel nothing
        work = [[*[parts[::-1] for parts in tensors[:3]], tensors[3]] for tensors in work]
    if rest := inputs[0].shape[3] - rotary_dim:  # any pairing serves a copy, so it takes the one with whole vectors
        work += [[_parts(x, rotary_dim, rest, reads or writes) for x in pair] for pair in zip(outputs, inputs)]

    # A vector has as many pairs as one access to the widest part holds.
    operands = [(x, 2 // len(parts)) for tensors in work for parts in tensors for x in parts]
    width = max(p.target.vector_bytes // max([x.dtype.itemsize * members for x, members in operands]), 1)
    # The angles need not allow vector loads: they stay in the cache, and gpt-oss has them transposed.
    heads = [(x, 2 // len(parts)) for tensors in work for parts in tensors[:2] for x in parts]
    columns = width if all([_strides(x, width * members)[1] for x, members in heads]) else 1
    tiling = p.target.pointwise
    threads = tiling.warps * p.target.warp_size
    rows, warps = tiling.fit(threads if columns > 1 else threads * tiling.scalars_per_thread, columns)

    jobs, tiles = [], 0
    for tensors in work:
        out, members = tensors[0][0], 2 // len(tensors[0])
        sizes = (out.shape[3] // (members * columns), *[out.shape[dim] for dim in BY_TOKEN[1:]])
        hinted = [tuple([(x, _strides(x, width * 2 // len(parts))[0]) for x in parts]) for parts in tensors]
        count = cdiv(out.numel, rows * columns * members)
        jobs.append((tuple(hinted), sizes, tiles, count))
        tiles += count
    specs = [x for x, _ in operands]
    p.launch(
        tilewright_rope,
        capped_grid(p, tiles),
        tuple(jobs),
        tiles,
        int(transposed) if reads or writes else None,
        COMPUTE=torch.float64 if any([x.dtype is torch.float64 for x in specs]) else torch.float32,
        ROWS=rows,
        COLUMNS=columns,
        INDEX=index_dtype(max([x.numel for x in outputs]), specs),
        num_warps=warps,
    )
