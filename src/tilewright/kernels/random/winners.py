"""The end of `multinomial`: checks each row's best score."""

from __future__ import annotations

import triton
import triton.language as tl

from tilewright.core import Planner, Spec, cdiv
from tilewright.kernels.lang.casts import widen
from tilewright.kernels.lang.dependent_launch import wait_for_predecessor
from tilewright.kernels.lang.grid import launch_tiles, nth_tile, program_tiles

_ROWS = 256


@triton.jit(debug=True)
def tilewright_check_winners(
    classes: tl.tensor, scores: tl.tensor, rows: tl.tensor, tiles: tl.tensor, ROWS: tl.constexpr, PDL: tl.constexpr
) -> None:
    wait_for_predecessor(PDL)
    for n in range(program_tiles(tiles)):
        tile = nth_tile(n)
        row = tile * ROWS + tl.arange(0, ROWS)
        score = widen(tl.load(scores + row, row < rows, 1))
        tl.device_assert(score >= 0, "invalid multinomial distribution (sum of probabilities <= 0)")
        tl.store(classes + row, 0, score == 0)  # every quotient underflowed, and PyTorch takes the first of a tie


def check(p: Planner, classes: Spec, scores: Spec) -> None:
    """Both are contiguous."""
    launch_tiles(p, tilewright_check_winners, cdiv(scores.numel, _ROWS), classes, scores, scores.numel, ROWS=_ROWS)
