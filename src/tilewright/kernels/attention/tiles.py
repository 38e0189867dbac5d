"""Each attention kernel's tile. It depends on the head size but on no length, so a new length compiles nothing."""

from __future__ import annotations

from dataclasses import dataclass, replace
from enum import Enum
from functools import cache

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


# For 16-bit data, by the largest head size that each serves. Timed on an H100.
_MEASURED = {
    Pass.FORWARD: {64: Tile(64, 64, 4, 2), 128: Tile(64, 64, 4, 3), 256: Tile(128, 64, 8, 2)},
    # A short kernel waits longer for its descriptors than TMA saves it.
    Pass.DECODE: {64: Tile(16, 64, 4, 3, False), 128: Tile(16, 64, 4, 3, False), 256: Tile(16, 32, 4, 3, False)},
    Pass.DQ: {64: Tile(64, 64, 4, 3), 128: Tile(128, 64, 8, 3), 256: Tile(128, 32, 8, 3)},
    Pass.DKDV: {64: Tile(64, 64, 4, 3), 128: Tile(32, 64, 4, 3), 256: Tile(64, 64, 8, 2)},
}
_UNTUNED = {
    Pass.FORWARD: Tile(64, 32, 4, 2),
    Pass.DECODE: Tile(16, 32, 4, 2),
    Pass.DQ: Tile(32, 32, 4, 2),
    Pass.DKDV: Tile(32, 32, 4, 2),
}
SURVEY_TILES = {False: Tile(4, 512, 4, 1), True: Tile(1, 2048, 4, 1)}  # by whether the call decodes
_MASK_BYTES = 16 * 1024  # of shared memory, to turn a tile of the mask into the layout of the scores


@cache
def tile_for(kind: Pass, target: Target, head_dim: int, itemsize: int, masked: bool) -> Tile:
    """`head_dim` is the wider of the padded head sizes."""
    if itemsize == 2 and (target.gemm.measured or target.interpreted):
        tile = _MEASURED[kind][max(head_dim, 64)]
        if masked and kind is Pass.DKDV and head_dim > 128:  # its scores pass through shared memory too
            tile = replace(tile, rows=32)
    else:
        tile = replace(_UNTUNED[kind], by_tma=False)
        if head_dim * itemsize > 256:
            tile = replace(tile, rows=max(tile.rows // 2, 16), keys=16)
    held, streamed = (tile.keys, tile.rows) if kind is Pass.DKDV else (tile.rows, tile.keys)
    # Shared memory holds one tile (two in backward), and two streamed tiles for each stage.
    capacity = (target.shared_bytes - masked * _MASK_BYTES) // (head_dim * itemsize)
    stages = (capacity - held * (2 if kind in (Pass.DQ, Pass.DKDV) else 1)) // (2 * streamed)
    return replace(tile, stages=max(min(stages, tile.stages), 1))


def padded(head_dim: int) -> int:
    return max(next_power_of_2(head_dim), 16)
