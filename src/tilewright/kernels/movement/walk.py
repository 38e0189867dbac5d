"""The iteration space of the movement kernels, which compute one address for each vector.

Dimensions are merged, ordered from fastest to slowest, and measured in vectors. A vector is COLUMNS adjacent elements
of every tensor, or one element if some tensor's layout does not allow that. Every stride is a run-time value, so a
binary depends on the merged rank but not on any size.
"""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from tilewright.core import Multiple, Planner, Spec, are_multiples, cdiv
from tilewright.core.layout import merge_dimensions
from tilewright.core.spec import Shape, new_record
from tilewright.kernels.hints import INT32_REACH
from tilewright.kernels.lang.grid import launch_tiles
from tilewright.kernels.lang.indexing import unravel

_LAUNCH_BOUND_ELEMENTS = 2**20  # up to this size, launch overhead costs more than unvectorised accesses do


@triton.jit
def locate(tile: tl.tensor, sizes: tl.tuple, ROWS: tl.constexpr, INDEX: tl.constexpr) -> tl.tuple:
    """Returns the coordinates and the mask of a tile's vectors, each of shape [ROWS, 1]."""
    coordinates = unravel(tl.cast(tile, INDEX) * ROWS + tl.arange(0, ROWS)[:, None], sizes)
    return coordinates, coordinates[len(sizes) - 1] < sizes[len(sizes) - 1]


@triton.jit
def lanes(COLUMNS: tl.constexpr) -> tl.tensor:
    return tl.arange(0, COLUMNS)[None, :]


class Walk(NamedTuple):
    sizes: Shape
    strides: list[Multiple]  # of each tensor
    extra_strides: tuple[Shape, ...]  # as given to `plan_walk`, over the merged dimensions
    width: int  # elements in a vector

    @property
    def misses_vectors(self) -> bool:
        """Whether the walk is unvectorised, and so large that a vectorised PyTorch kernel would be faster."""
        return self.width == 1 and prod(self.sizes) > _LAUNCH_BOUND_ELEMENTS

    def launch(self, p: Planner, kernel: Any, *args: Any, wide: bool, **constants: Any) -> None:
        """The kernel takes `args`, then `sizes` and `tiles`, and the constants ROWS, COLUMNS and INDEX."""
        tiles = p.target.pointwise
        vectors = prod(self.sizes)
        rows = tiles.warps * p.target.warp_size
        if vectors > p.target.cores * tiles.resident_programs * rows:
            rows *= tiles.vectors_per_thread if self.width > 1 else tiles.scalars_per_thread
        rows, warps = tiles.fit(rows, self.width)
        index = torch.int64 if wide or vectors * self.width > INT32_REACH else torch.int32
        constants.update(ROWS=rows, COLUMNS=self.width, INDEX=index)
        launch_tiles(p, kernel, cdiv(vectors, rows), *args, self.sizes, num_warps=warps, **constants)


def plan_walk(
    p: Planner,
    shape: Shape,
    tensors: Sequence[Spec],
    extra_strides: Sequence[Shape] = (),
    *,
    offsets: Sequence[int] = (),
    order: Shape | None = None,
    uniform_extras: bool = False,
) -> Walk:
    """Merges the dimensions of `shape`, and chooses the vector width.

    tensors: have one itemsize, and strides along `shape`.
    extra_strides: other linear functions of the coordinates that the kernel needs, such as an index tensor's offset.
    offsets: anything else that the kernel adds to an address, in elements. The vector width must divide them.
    order: strides whose memory order the walk follows. The default is the first tensor's.
    uniform_extras: vectorise only if each extra function is constant within a vector.
    """
    sizes, steps = merge_dimensions(shape, [order or tensors[0].strides, *[x.strides for x in tensors], *extra_strides])
    end = 1 + len(tensors)
    width = p.target.vector_bytes // tensors[0].dtype.itemsize
    if (
        not are_multiples(width, sizes[0], *offsets, *[stride for step in steps[1:] for stride in step[1:end]])
        or steps[0][1:end] != (1,) * len(tensors)
        or (uniform_extras and any(steps[0][end:]))
        or not all([x.aligned for x in tensors])
    ):
        width = 1
    else:
        sizes[0] //= width
        steps[0] = tuple([step * width for step in steps[0]])
    strides = tuple(zip(*steps))
    hinted = [new_record(Multiple, (own, width)) for own in strides[1:end]]
    return new_record(Walk, (tuple(sizes), hinted, strides[end:], width))
