"""Each attention kernel's tile. It follows the head size and never a length, so that a new length compiles nothing."""

from __future__ import annotations

from dataclasses import dataclass, replace
from enum import Enum
from functools import cache

from tilewright.targets import Target


class Pass(Enum):
    FORWARD = "forward"
    DECODE = "decode"
    FOR_QUERIES = "for queries"
    FOR_KEYS = "for keys"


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
    Pass.FOR_QUERIES: {64: Tile(64, 64, 4, 3), 128: Tile(128, 64, 8, 3), 256: Tile(128, 32, 8, 3)},
    Pass.FOR_KEYS: {64: Tile(64, 64, 4, 3), 128: Tile(32, 64, 4, 3), 256: Tile(64, 64, 8, 2)},
}
_MODEST = {
    Pass.FORWARD: Tile(64, 32, 4, 2),
    Pass.DECODE: Tile(16, 32, 4, 2),
    Pass.FOR_QUERIES: Tile(32, 32, 4, 2),
    Pass.FOR_KEYS: Tile(32, 32, 4, 2),
}
_MASK_BYTES = 16 * 1024  # of shared memory, to turn a tile of the mask into the layout of the scores


@cache
def tile_for(kind: Pass, target: Target, depth: int, itemsize: int, masked: bool) -> Tile:
    """`depth` is the wider of the padded head sizes."""
    if itemsize == 2 and (target.gemm.measured or target.interpreted):
        tile = _MEASURED[kind][max(depth, 64)]
        if masked and kind is Pass.FOR_KEYS and depth > 128:  # its scores pass through shared memory too
            tile = replace(tile, rows=32)
    else:
        tile = replace(_MODEST[kind], by_tma=False)
        if depth * itemsize > 256:
            tile = replace(tile, rows=max(tile.rows // 2, 16), keys=16)
    while _shared_bytes(kind, tile, depth, itemsize) + masked * _MASK_BYTES > target.shared_bytes and tile.stages > 1:
        tile = replace(tile, stages=tile.stages - 1)
    return tile


def _shared_bytes(kind: Pass, tile: Tile, depth: int, itemsize: int) -> int:
    held, streamed = (tile.keys, tile.rows) if kind is Pass.FOR_KEYS else (tile.rows, tile.keys)
    backward = kind in (Pass.FOR_QUERIES, Pass.FOR_KEYS)
    return ((1 + backward) * held + 2 * tile.stages * streamed) * depth * itemsize
