"""Runs any number of tiles on a grid of limited size.

    for n in range(program_tiles(tiles)):
        tile = nth_tile(n)

Where each tile has a program the bounds are constants, so the loop is gone before Triton's own passes run. One that
starts at the program's id would last until LLVM's, and a large kernel would spill the values hoisted out of it.
"""

from __future__ import annotations

from typing import Any

import triton
import triton.language as tl

from tilewright.core import Planner
from tilewright.core.sizes import minimum


@triton.jit
def program_tiles(tiles: tl.tensor | None) -> tl.tensor:
    """How many of the tiles this program takes. `tiles` is None if the grid has a program for each."""
    return 1 if tiles is None else tl.cdiv(tiles - tl.program_id(0), tl.num_programs(0))


@triton.jit
def nth_tile(n: tl.tensor) -> tl.tensor:
    return tl.program_id(0) + n * tl.num_programs(0)


def capped_grid(p: Planner, programs: int) -> tuple[int]:
    """Returns a grid within the target's limit, for a kernel that always loops from its program id."""
    return (minimum(programs, p.target.max_grid[0]),)


def launch_tiles(p: Planner, kernel: Any, tiles: int, /, *args: Any, **constants: Any) -> None:
    """The kernel takes `args`, and then the `tiles` that it hands to `program_tiles`."""
    most = p.target.max_grid[0]
    if tiles <= most:
        p.launch(kernel, (tiles,), *args, tl.constexpr(None), **constants)
    else:
        p.launch(kernel, (most,), *args, tiles, **constants)
