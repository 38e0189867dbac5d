"""Chooses the radix sort's tiles, and plans its passes."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
import triton.language as tl

from tilewright.core import Planner, Spec, cdiv
from tilewright.kernels.hints import next_power_of_2, register_budget
from tilewright.kernels.lang.grid import launch_tiles
from tilewright.kernels.lang.shared_memory import launch_with_memory
from tilewright.kernels.lines import Lines, LineView
from tilewright.kernels.radix_sort import kernels
from tilewright.kernels.radix_sort.tile import DIGIT_BITS, DIGITS, WARP
from tilewright.kernels.sorting_network import UNSIGNED, Sorted

MAX_TILE = 4096  # keys


class _Tile(NamedTuple):
    warps: int  # of 32 lanes
    items: int  # keys for each lane

    @property
    def size(self) -> int:
        return self.warps * WARP.value * self.items

    def memory_bytes(self, key_bytes: int, position_bytes: int) -> int:
        """Returns the size of the arrays that `tile.arrays_in` lays out."""
        return self.size * (max(key_bytes, 4) + position_bytes) + DIGITS.value * (2 * self.warps + 4)

    def constants(self, p: Planner, lines: Lines) -> dict[str, Any]:
        threads = self.warps * WARP.value
        warps = cdiv(threads, p.target.warp_size)
        return {"THREADS": threads, "ITEMS": self.items, "INDEX": lines.index_dtype, "num_warps": warps}


_TILE = _Tile(8, 16)
_WIDE_TILE = _Tile(8, 12)  # for 64-bit keys, to fit in 48 KiB
_PORTABLE_TILE = _Tile(16, 8)  # ranking without votes takes more registers for each item
_LINE_ITEMS = 8  # of a line in one tile, until that has all its warps. Fewer suit a few lines, and more suit many
_REGISTERS = 80  # for three programs on an SM. With four, the scatter spills
_FEW_RUNS = 16  # up to which each scatter sums the counts itself, to save a launch
_SUM_COLUMNS = 8  # digits for one program: a sector of each run's counts
_SUM_ROWS = 64  # for each warp
_MAX_SUM_WARPS = 8


def sort_in_one_tile(
    p: Planner,
    lines: Lines,
    x: LineView,
    out: Sorted,
    length: int,
    kept: int,
    descending: bool,
    bits: int,
    subset: LineView | tuple[()],
) -> None:
    groups = next_power_of_2(length) // WARP.value
    most = _Tile(_TILE.warps, _LINE_ITEMS) if p.target.has_ptx else _PORTABLE_TILE
    warps = min(cdiv(groups, most.items), most.warps)
    tile = _Tile(warps, groups // warps)
    args = (x, subset, out, lines.sizes, length, kept, bits)
    size, constants = tile.memory_bytes(x.base.dtype.itemsize, 2), tile.constants(p, lines)
    launch_with_memory(
        p, kernels.tilewright_radix_sort_lines, lines.tiles(1), size, *args, DESCENDING=descending, **constants
    )


def sort_in_passes(
    p: Planner, lines: Lines, x: LineView, out: Sorted, length: int, kept: int, descending: bool, bits: int
) -> None:
    key_bytes, passes, has_ptx = x.base.dtype.itemsize, cdiv(bits, DIGIT_BITS.value), p.target.has_ptx
    tile = _PORTABLE_TILE if not has_ptx else _WIDE_TILE if key_bytes == 8 else _TILE
    runs, constants = cdiv(length, tile.size), tile.constants(p, lines)
    tiles, unbounded = lines.tiles(1) * runs, tl.constexpr(None)
    counts = p.empty((tiles, DIGITS.value), torch.int32)
    # Between passes a line is padded to whole tiles, so that no access to it needs a mask.
    buffers = [
        Sorted(lines.scratch(p, runs * tile.size, UNSIGNED[key_bytes]), lines.scratch(p, runs * tile.size, torch.int32))
        for _ in range(min(passes - 1, 2))
    ]
    source: tuple[LineView, LineView | tuple[()]] = (x, ())
    for number in range(passes):
        is_first, is_last, low_bit = number == 0, number == passes - 1, number * DIGIT_BITS.value
        source_length = length if is_first else unbounded
        launch_tiles(
            p,
            kernels.tilewright_radix_count,
            tiles,
            *(source[0], counts, lines.sizes, source_length, runs, low_bit),
            DESCENDING=descending and is_first,
            PTX=has_ptx,
            **constants,
        )
        if runs > _FEW_RUNS:
            _sum_counts(p, lines, counts, runs)
        destination = out if is_last else buffers[number % 2]
        launch_with_memory(
            p,
            kernels.tilewright_radix_scatter,
            tiles,
            tile.memory_bytes(key_bytes, 4),
            *(*source, x if is_last else (), destination, counts),
            *(lines.sizes, source_length, kept if is_last else unbounded, runs, low_bit),
            DESCENDING=descending and (is_first or is_last),
            FEW_RUNS=_FEW_RUNS,
            options=register_budget(p.target, _REGISTERS) if has_ptx else (),
            **constants,
        )
        source = destination


def _sum_counts(p: Planner, lines: Lines, counts: Spec, runs: int) -> None:
    warps = 1 if runs <= _SUM_ROWS else _MAX_SUM_WARPS
    launch_tiles(
        p,
        kernels.tilewright_radix_sum_counts,
        lines.tiles(1) * (DIGITS.value // _SUM_COLUMNS),
        *(counts._replace(aligned=False), runs),  # with vector loads, the scan was slower
        ROWS=warps * _SUM_ROWS,
        COLUMNS=_SUM_COLUMNS,
        INDEX=lines.index_dtype,
        num_warps=warps,
    )
