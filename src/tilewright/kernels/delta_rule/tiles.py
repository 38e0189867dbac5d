"""The delta rule's tiles and arithmetic. They depend on no length, so a new length compiles nothing."""

from __future__ import annotations

from dataclasses import dataclass, replace
from enum import Enum
from typing import NamedTuple

import torch
import triton.language as tl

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


class Arithmetic(NamedTuple):
    operand: tl.dtype  # of a product
    precision: str = "ieee"  # if that is float32


# For chunks of 64 on Hopper. Timed on an H100 or an H200.
_HOPPER = {
    Pass.PREPARE: Tile(64, 4, 1, registers=128),
    Pass.SCAN: Tile(64, 4, 3, by_tma=True),
    Pass.RECURRENT: Tile(16, 1, 1),  # one warp sums over the keys with no barrier
    Pass.SCAN_BACKWARD: Tile(64, 4, 3, by_tma=True),
    Pass.PAIRS: Tile(64, 4, 2, by_tma=True, registers=168),
    Pass.GRADIENTS: Tile(64, 4, 2, by_tma=True),
}
# Without a register count, ptxas gives a kernel that spills only 32.
_UNTUNED = {
    Pass.PREPARE: Tile(32, 4, 1, registers=255),
    Pass.SCAN: Tile(32, 4, 2, registers=255),
    Pass.RECURRENT: Tile(32, 4, 1),
    Pass.SCAN_BACKWARD: Tile(32, 4, 2, registers=255),
    Pass.PAIRS: Tile(32, 4, 1, registers=255),
    Pass.GRADIENTS: Tile(16, 4, 1, registers=255),
}
_BYTES_FOR_TWO_STAGES = 96 * 1024


def chunk_for(target: Target, dtype: torch.dtype, key_width: int, value_width: int) -> int:
    """Tokens in a chunk. Without a matrix instruction, chunks of 64 take minutes to compile."""
    lacks_instruction = target.backend == "cuda" and not target.gemm.has_tf32
    if dtype is not torch.bfloat16 or lacks_instruction:
        return 32 if target.interpreted else 16
    # With narrower heads, ptxas 12.8 can build a descriptor for Hopper's 64-row instruction from an unset register.
    on_hopper = target.gemm.measured and min(key_width, value_width) >= 64
    return 64 if key_width <= 128 and (on_hopper or target.interpreted) else 32


def tile_for(kind: Pass, target: Target, chunk: int, key_width: int) -> Tile:
    if chunk == 64 or target.interpreted:
        return _HOPPER[kind]
    tile = _UNTUNED[kind]
    if target.shared_bytes < _BYTES_FOR_TWO_STAGES:
        tile = replace(tile, stages=1, values=16 if key_width > 128 else tile.values)
    return tile


def arithmetic_for(target: Target, dtype: torch.dtype, normalize: bool) -> tuple[Arithmetic, Arithmetic]:
    """Returns the arithmetic of most products, and then of those that build the inverse."""
    has_tf32 = target.gemm.has_tf32 and not target.interpreted
    if dtype is not torch.bfloat16:  # a state can pass float16's range while the results do not
        splits = dtype is torch.float16 and has_tf32 and target.backend == "cuda"  # AMD's back end has no tf32x3
        wide = Arithmetic(tl.float32, "tf32x3" if splits else "ieee")
        return wide, wide
    # Errors in the inverse compound, so it needs more bits than bfloat16 has. Unit keys keep it in float16's range.
    inverse = Arithmetic(tl.float16) if normalize else Arithmetic(tl.float32, "tf32" if has_tf32 else "ieee")
    return Arithmetic(tl.bfloat16), inverse
