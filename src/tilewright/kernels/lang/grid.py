"""Runs any number of tiles on a grid of limited size. Where each tile has a program, the loop compiles to nothing."""

from __future__ import annotations

from typing import Any

import triton
import triton.language as tl

from tilewright.core import Planner


@triton.jit
def tile_range(tiles: tl.tensor) -> tl.tuple:
    """Returns the start, end and step of this program's tiles. `tiles` is None if the grid has a program for each."""
    first = tl.program_id(0)
    if tiles is None:
        end, step = first + 1, 1
    else:
        end, step = tiles, tl.num_programs(0)
    return first, end, step


def launch_tiles(p: Planner, kernel: Any, tiles: int, /, *args: Any, **constants: Any) -> None:
    """The kernel takes `args`, and then the `tiles` that it hands to `tile_range`."""
    most = p.target.max_grid[0]
    if tiles <= most:
        p.launch(kernel, (tiles,), *args, tl.constexpr(None), **constants)
    else:
        p.launch(kernel, (most,), *args, tiles, **constants)
