"""A loop for `launch_tiles` that is gone before Triton's own passes run, where each tile has a program.

    for n in range(program_tiles(tiles)):
        tile = nth_tile(n)

Its bounds are then constants. A loop over `tile_range` starts at the program's id, so only LLVM removes it. By then
Triton has hoisted values out of it and kept their shared memory for the whole body, and a large kernel spills more.
"""

from __future__ import annotations

import triton
import triton.language as tl


@triton.jit
def program_tiles(tiles: tl.tensor | None) -> tl.tensor:
    """How many of the tiles this program takes. `tiles` is None if the grid has a program for each."""
    return 1 if tiles is None else tl.cdiv(tiles - tl.program_id(0), tl.num_programs(0))


@triton.jit
def nth_tile(n: tl.tensor) -> tl.tensor:
    return tl.program_id(0) + n * tl.num_programs(0)
