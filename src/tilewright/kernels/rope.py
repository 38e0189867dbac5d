"""The rotary embedding of queries and keys, in one launch."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl

from tilewright.core import Planner, Spec, cdiv
from tilewright.kernels.hints import index_dtype, vector_strides
from tilewright.kernels.lang.dependent_launch import wait_for_predecessor
from tilewright.kernels.pointwise.kernel import by_vectors, evaluate

# Of [batch, heads, positions, size], fastest first. This is a projection's own order, and its heads share angles.
BY_TOKEN = (3, 1, 2, 0)


@triton.jit
def _rotated(
    low: tl.tensor, high: tl.tensor, cos_low: tl.tensor, cos_high: tl.tensor, sin_low: tl.tensor, sin_high: tl.tensor
) -> tl.tuple:
    # The compiler might fuse either product, and choose differently for another layout.
    return tl.fma(low, cos_low, high * sin_low * -1.0), tl.fma(high, cos_high, low * sin_high)


@triton.jit
def tilewright_rope(
    jobs: tl.tuple,  # q's and k's: (operands, strides, sizes, first tile, tiles), as the pointwise kernel takes them
    tiles: tl.tensor,
    DTYPES: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    INDEX: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    wait_for_predecessor(PDL)
    for tile in range(tl.program_id(0), tiles, tl.num_programs(0)):
        for i in tl.static_range(2):
            operands, strides, sizes, first, count = jobs[i]
            if (tile >= first) & (tile < first + count):
                coordinates, mask = by_vectors(tl.cast(tile - first, INDEX), sizes, ROWS, COLUMNS)
                evaluate(operands, strides, coordinates, mask, (), _rotated, DTYPES, 2)


def _halves(x: Spec, half: int) -> list[Spec]:
    return [x.narrow(3, start, half) for start in (0, x.shape[3] - half)]


def _strides(x: Spec, width: int) -> tuple[Any, bool]:
    """In the kernel's order, and whether they allow vectors. A dimension of one element is broadcast."""
    plain = tuple([x.strides[dim] if x.shape[dim] > 1 else 0 for dim in BY_TOKEN])
    hinted = vector_strides(x, plain, (), width) if x.shape[3] % width == 0 else None
    return (hinted[0], True) if hinted else (plain, False)


def launch(p: Planner, outputs: Sequence[Spec], inputs: Sequence[Spec], cos: Spec, sin: Spec, transposed: bool) -> None:
    """The `transposed` rotation, which the backward needs, swaps the halves of all but sin."""
    half, tiling, step = inputs[0].shape[3] // 2, p.target.pointwise, -1 if transposed else 1
    cos, sin = (x._replace(shape=(x.shape[0], 1, *x.shape[1:]), strides=(x.strides[0], *x.strides)) for x in (cos, sin))
    angles = [*_halves(cos, half)[::step], *_halves(sin, half)]
    heads = [[*_halves(out, half)[::step], *_halves(x, half)[::step]] for out, x in zip(outputs, inputs)]
    tensors = [*heads[0], *heads[1], *angles]
    width = p.target.vector_bytes // max([x.dtype.itemsize for x in tensors])
    threads = tiling.warps * p.target.warp_size
    # The angles need not allow vector loads: they stay in the cache, and gpt-oss has them transposed.
    columns = width if all([_strides(x, width)[1] for x in heads[0] + heads[1]]) else 1
    rows, warps = tiling.fit(threads if columns > 1 else threads * tiling.scalars_per_thread, columns)

    jobs, tiles = [], 0
    for own in heads:
        operands, count = (*own, *angles), cdiv(own[0].numel, rows * columns)
        strides = tuple([_strides(x, width)[0] for x in operands])
        jobs.append((operands, strides, tuple([own[0].shape[dim] for dim in BY_TOKEN]), tiles, count))
        tiles += count
    p.launch(
        tilewright_rope,
        (min(tiles, p.target.max_grid[0]),),
        tuple(jobs),
        tiles,
        DTYPES=(torch.float64 if any([x.dtype is torch.float64 for x in tensors]) else torch.float32,) * 8,
        ROWS=rows,
        COLUMNS=columns,
        INDEX=index_dtype(max([x.numel for x in outputs]), tensors),
        num_warps=warps,
    )
