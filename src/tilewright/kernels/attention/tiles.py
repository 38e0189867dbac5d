"""Each attention kernel's tile. It depends on the head size but on no length, so a new length compiles nothing."""

from __future__ import annotations

from dataclasses import dataclass, replace
from enum import Enum
from functools import cache

import torch

from tilewright.kernels.hints import next_power_of_2
from tilewright.targets import Target


class Pass(Enum):
    FORWARD = "forward"
    DECODE = "decode"
    DQ = "dq"
    DKDV = "dk and dv"


@dataclass(frozen=True)
class Tile:
    rows: int
    keys: int
    warps: int
    stages: int
    by_tma: bool = True  # where the target has it
    registers: int | None = None  # a limit for each thread, so that one more program fits on an SM
    apart: bool = False  # dk and dv each have a launch, since their accumulators do not fit in registers together
    chunked: bool = False  # no head stays in shared memory; see `chunked_products`


# For 16-bit data, by the largest head size that each serves. Timed on an H100.
_MEASURED = {
    Pass.FORWARD: {
        64: Tile(64, 64, 4, 2),
        128: Tile(64, 64, 4, 3),
        192: Tile(128, 64, 8, 3),
        256: Tile(128, 64, 8, 2),
        576: Tile(64, 32, 8, 2),
    },
    # A short kernel waits longer for its descriptors than TMA saves it.
    Pass.DECODE: {128: Tile(16, 64, 4, 3, False), 256: Tile(16, 32, 4, 3, False), 576: Tile(16, 32, 4, 2, False)},
    Pass.DQ: {
        64: Tile(64, 64, 4, 3),
        192: Tile(128, 64, 8, 3),
        256: Tile(128, 32, 8, 3),
        576: Tile(64, 32, 8, 1),
    },
    Pass.DKDV: {
        64: Tile(64, 64, 4, 3),
        128: Tile(32, 64, 4, 3),
        192: Tile(32, 64, 4, 3),
        256: Tile(64, 64, 8, 2),
        576: Tile(16, 64, 8, 2, apart=True),
    },
}
_UNTUNED = {
    Pass.FORWARD: Tile(64, 32, 4, 2),
    Pass.DECODE: Tile(16, 32, 4, 2),
    Pass.DQ: Tile(32, 32, 4, 2),
    Pass.DKDV: Tile(32, 32, 4, 2),
}
STATISTICS_TILE = Tile(64, 32, 4, 1, by_tma=False)  # it is memory-bound, so many programs must fit on an SM
_CHUNKED = Tile(16, 16, 4, 1, by_tma=False, apart=True, chunked=True)
# By whether the call decodes. One warp for each row needs no barrier, and decoding has too few rows for that.
_SURVEY = {False: Tile(1, 512, 1, 1), True: Tile(1, 2048, 4, 1)}
_INTERPRETED_SURVEY = Tile(32, 128, 1, 1)
# With a bool mask and heads of 64, these keep as many programs on an SM as without, and no loop spills.
_MASKED_REGISTERS = {Pass.FORWARD: 128, Pass.DQ: 168}
# Shared memory that turns a tile of a float mask into the layout of the scores, by whether the head is over 256.
_MASK_BYTES = {False: 16 * 1024, True: 24 * 1024}
_WIDEST_WHOLE_HEAD = 128


@cache
def tile_for(
    kind: Pass,
    target: Target,
    key_dim: int,
    value_dim: int,
    itemsize: int,
    mask: torch.dtype | None,
    capped: bool,
    sees_all: bool,
) -> Tile:
    has_bias = mask not in (None, torch.bool)
    key_width, value_width = sum(map(padded, pieces_of(key_dim))), padded(value_dim)
    width = max(key_width, value_width)
    if itemsize == 2 and (target.gemm.measured or target.interpreted):
        tile = next(tile for most, tile in _MEASURED[kind].items() if width <= most)
        if has_bias and kind is Pass.DKDV and width > 128:  # its scores pass through shared memory too
            tile = replace(tile, rows=min(tile.rows, 32))
        if sees_all and kind is Pass.FORWARD and width == 64:  # a third stage pays only where no loop is cut short
            tile = replace(tile, stages=3)
        if mask is torch.bool and width == 64 and not capped:
            tile = replace(tile, registers=_MASKED_REGISTERS.get(kind))
    elif width > 256:
        return _CHUNKED
    else:
        tile = replace(_UNTUNED[kind], by_tma=False)
        if width * itemsize > 256:
            tile = replace(tile, rows=max(tile.rows // 2, 16), keys=16)
    held, streamed = (tile.keys, tile.rows) if kind is Pass.DKDV else (tile.rows, tile.keys)
    # Shared memory holds q (and in backward a tile as wide as v), and for each stage a tile of each width.
    both = key_width + value_width
    capacity = (target.shared_bytes - has_bias * _MASK_BYTES[width > 256]) // itemsize
    stages = (capacity - held * (both if kind in (Pass.DQ, Pass.DKDV) else key_width)) // (streamed * both)
    return replace(tile, stages=max(min(stages, tile.stages), 1))


def survey_tile(target: Target, decoding: bool) -> Tile:
    return _INTERPRETED_SURVEY if target.interpreted else _SURVEY[decoding]


def pieces_of(head_dim: int) -> tuple[int, ...]:
    """A wide head of q or k is two tiles where that pads it less: 192 is 128 and 64."""
    first = padded(head_dim) // 2
    return (first, head_dim - first) if _WIDEST_WHOLE_HEAD < head_dim <= first * 3 // 2 else (head_dim,)


def padded(head_dim: int) -> int:
    return max(next_power_of_2(head_dim), 16)
