"""Each delta rule kernel's tile. It depends on the head sizes but on no length, so a new length compiles nothing."""

from __future__ import annotations

from dataclasses import dataclass, replace
from enum import Enum

from tilewright.targets import Target


class Pass(Enum):
    PREPARE = "prepare"
    SCAN = "scan"
    RECURRENT = "recurrent"
    SCAN_BACKWARD = "backward scan"
    PAIRS = "pair gradients"
    GRADIENTS = "gradients"


@dataclass(frozen=True)
class Tile:
    values: int  # of a head's values: a scan's program owns so many, and the other kernels take so many in a step
    warps: int
    stages: int
    by_tma: bool = False  # where the target has it
    registers: int | None = None


# For bfloat16 and keys of up to 128. Timed on an H100.
_MEASURED = {
    Pass.PREPARE: Tile(64, 4, 1),
    Pass.SCAN: Tile(64, 4, 3, by_tma=True),
    Pass.RECURRENT: Tile(32, 4, 1),
    Pass.SCAN_BACKWARD: Tile(64, 4, 3, by_tma=True),
    Pass.PAIRS: Tile(64, 4, 2),
    Pass.GRADIENTS: Tile(32, 4, 2),
}
_UNTUNED = {
    Pass.PREPARE: Tile(32, 4, 1),
    Pass.SCAN: Tile(32, 4, 2),
    Pass.RECURRENT: Tile(32, 4, 1),
    Pass.SCAN_BACKWARD: Tile(32, 4, 2),
    Pass.PAIRS: Tile(32, 4, 1),
    Pass.GRADIENTS: Tile(16, 8, 1),
}
_BYTES_FOR_TWO_STAGES = 160 * 1024


def tile_for(kind: Pass, target: Target, chunk: int) -> Tile:
    if chunk == 64 and (target.gemm.measured or target.interpreted):
        return _MEASURED[kind]
    return _UNTUNED[kind] if target.shared_bytes >= _BYTES_FOR_TWO_STAGES else replace(_UNTUNED[kind], stages=1)
