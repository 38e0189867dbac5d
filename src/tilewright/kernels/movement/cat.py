"""The concatenation kernel. It iterates over the output, so its stores coalesce however narrow the inputs are."""

from __future__ import annotations

from collections.abc import Sequence

import triton
import triton.language as tl

from tilewright.core import Decline, Multiple, Planner, Spec
from tilewright.core.layout import is_dense
from tilewright.core.spec import Shape
from tilewright.kernels.hints import INT32_REACH, needs_int64, next_power_of_2
from tilewright.kernels.lang.dependent_launch import wait_for_predecessor
from tilewright.kernels.lang.grid import nth_tile, program_tiles
from tilewright.kernels.lang.indexing import offset_of
from tilewright.kernels.movement.walk import lanes, locate, plan_walk
from tilewright.kernels.views import replaced


@triton.jit
def tilewright_cat(
    out: tl.tensor,
    out_strides: tl.tuple,
    position_strides: tl.tuple,  # give a position that increases along the joined dimension
    pieces: tl.tuple,
    sizes: tl.tuple,
    tiles: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    INDEX: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    wait_for_predecessor(PDL)
    for n in range(program_tiles(tiles)):
        tile = nth_tile(n)
        coordinates, mask = locate(tile, sizes, ROWS, INDEX)
        position = offset_of(coordinates, position_strides)
        for i in tl.static_range(len(pieces)):
            piece, strides, shift, start = pieces[i]  # `start` is the position at which the piece begins
            address = piece + (offset_of(coordinates, strides) - shift)
            if i == 0:  # noqa: SIM108 (Triton needs `source` to be defined before an expression names it)
                source = address
            else:
                source = tl.where(position >= start, address, source)
        source += lanes(COLUMNS)
        if COLUMNS > 1:  # newer versions of Triton lose a pointer's alignment across `tl.where`
            SIZE: tl.constexpr = out.dtype.element_ty.primitive_bitwidth // 8
            source = tl.multiple_of(source, (SIZE, SIZE * COLUMNS))
        values = tl.load(source, mask)
        tl.store(out + offset_of(coordinates, out_strides) + lanes(COLUMNS), values, mask)


def launch_cat(p: Planner, out: Spec, group: Sequence[Spec], dim: int, position_strides: Shape) -> None:
    """Plans `out = cat(group, dim)`, where `out` is viewed as integers of the inputs' width."""
    pieces, shifts, starts, start = [], [], [], 0
    for x in group:
        # The stride of a dimension of size 1 is arbitrary, so choose the one that lets the dimension merge.
        strides = x.strides if x.shape[dim] > 1 else replaced(x.strides, dim, position_strides[dim])
        # The kernel selects between base pointers, which AMD's buffer loads for small storages cannot do.
        pieces.append(Spec(x.slot, out.dtype, x.shape, strides, x.aligned, False, x.offset))
        shifts.append(start * strides[dim])
        starts.append(start * position_strides[dim])
        start += x.shape[dim]
    walk = plan_walk(p, out.shape, [out, *pieces], [position_strides], offsets=shifts)
    # PyTorch vectorises its loads of dense inputs even when it cannot vectorise its stores.
    if walk.misses_vectors and p.policy.mode == "fast" and all(map(is_dense, group)):
        raise Decline("PyTorch is faster at joining large dense tensors that do not split into vectors")
    (out_strides, *piece_strides), (merged_position,) = walk.strides, walk.extra_strides
    described = list(zip(pieces, piece_strides, [Multiple(shift, walk.width) for shift in shifts], starts))
    # Repeat the last piece up to a power of two, so that most numbers of pieces share a binary.
    described += described[-1:] * (next_power_of_2(len(group)) - len(group))
    wide = needs_int64(out, *group) or max(*shifts, start * position_strides[dim]) > INT32_REACH
    walk.launch(p, tilewright_cat, out, out_strides, merged_position, tuple(described), wide=wide)
