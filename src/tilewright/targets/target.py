"""What a planner may know of a chip."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

REGISTERS_PER_SM = 65_536  # on every NVIDIA chip
_OWN_DISPATCH_KEYS = ("cpu", "cuda", "xpu", "mps", "mtia", "hpu")


@dataclass(frozen=True)
class PointwiseTiles:
    """How much of a pointwise op one program takes."""

    warps: int = 4
    resident_programs: int = 16  # on one SM. Work that fits in a single wave gets one vector for each thread
    vectors_per_thread: int = 2
    scalars_per_thread: int = 4  # where operands cannot be read in vectors
    transpose_side: int = 64
    transpose_warps: int = 4
    transposes: bool = True  # use a 2-D tile for transposed operands. Otherwise go in the output's order
    max_tile: int | None = None  # elements
    tile_warps: tuple[tuple[int, int], ...] = ()  # (least tile size, num_warps), by rising size

    def fit(self, rows: int, columns: int) -> tuple[int, int]:
        """The rows that the tile may keep, and its warps."""
        if self.max_tile:
            rows = min(rows, self.max_tile // columns)
        warps = self.warps
        for least, count in self.tile_warps:
            if rows * columns >= least:
                warps = count
        return rows, warps

    def within(self, max_tile: int) -> PointwiseTiles:
        """Large tensors get tiles of about `max_tile` elements, and none gets more."""
        return replace(
            self,
            max_tile=max_tile,
            vectors_per_thread=max(max_tile // 512, 1),
            scalars_per_thread=max_tile // 128,
            transpose_side=min(1 << (max_tile.bit_length() - 1) // 2, 64),
        )


@dataclass(frozen=True)
class ReductionTiles:
    warps: int = 4
    vectors_per_thread: int = 2  # in one loop iteration
    scalars_per_thread: int = 8
    steps_for_a_whole_tile: int = 2  # rows shorter than this many tiles get a warp each
    outer_run: int = 32  # neighbouring vectors that a long outer reduction reads from each row
    programs_per_core: int = 8  # the programs on each SM that a split reduction aims for


@dataclass(frozen=True)
class RowTiles:
    """Bytes are those of the inputs in registers. Rows that cannot be read in vectors get half of each size."""

    small_per_thread: int = 8  # elements; short rows are stacked until a tile has this many
    bytes_per_thread: int = 256
    resident_bytes: int = 128 * 1024  # of the longest row that is read only once
    streamed: int = 16384  # elements in one step over a longer row
    streamed_warps: int = 16
    # A kernel that also sums columns stays on the chip and loops over rows. Bytes are those of one fp32 row.
    summing_bytes: int = 32 * 1024
    summing_bytes_per_thread: int = 64
    summing_threads_per_core: int = 512
    summing_stages: int = 3


@dataclass(frozen=True)
class MatrixUnits:
    instruction_rows: int = 16  # M of the fastest matrix instruction
    has_tf32: bool = True
    fp8_dtypes: frozenset[torch.dtype] = frozenset()
    tiles_agree: bool = False  # every tile was seen to give the same bits for 16-bit operands
    measured: bool = False  # our products and attention were timed on this architecture, and ranked by it
    chiplets: int = 1
    largest_tile: int = 128 * 256  # elements, unless pinned
    roomy_accumulators: int | None = None  # the most for a thread whose registers also hold operands
    prefers_tma: bool = True  # where the target has it. A pin may ask for it anyway
    compiler_options: Mapping[str, Sequence[int]] = field(default_factory=dict)  # each one's values, the default first


@dataclass(frozen=True, eq=False)
class Target:
    name: str
    backend: str  # Triton's name for its back end, or "interpreter"
    arch: int | str
    device_type: str  # of the tensors, and so of the PyTorch kernels that ours must agree with
    cores: int  # SMs on NVIDIA, CUs on CDNA, and workgroup processors on RDNA
    warp_size: int
    shared_bytes: int  # that one program may use
    max_grid: tuple[int, int, int]
    vendor: str = "unknown"
    max_warps: int = 32  # of one program
    grid_follows_cores: bool = False  # a grid may have at most one program for each SM
    nominal_warp_size: int | None = None  # what Triton reports, if that is under the 32 that planners assume
    vector_bytes: int = 16  # the widest access of one thread
    dependent_launch: bool = False  # programmatic dependent launch: a kernel may start before the last one ends
    has_tma: bool = False
    has_warpgroups: bool = False  # Hopper's matrix instructions, which our Gluon kernels need
    random_blocks: int = 0  # the largest grid of PyTorch's random kernels, which shapes their stream, if we know it
    missing_dtypes: frozenset[torch.dtype] = frozenset()
    pointwise: PointwiseTiles = field(default_factory=PointwiseTiles)
    reduction: ReductionTiles = field(default_factory=ReductionTiles)
    rows: RowTiles = field(default_factory=RowTiles)
    gemm: MatrixUnits = field(default_factory=MatrixUnits)

    @property
    def interpreted(self) -> bool:
        return self.backend == "interpreter"

    @property
    def has_ptx(self) -> bool:
        """That of sm80 or later, which our inline assembly needs."""
        return self.backend == "cuda" and self.vendor == "nvidia" and int(self.arch) >= 80

    @property
    def dispatch_key(self) -> str:
        return self.device_type.upper() if self.device_type in _OWN_DISPATCH_KEYS else "PrivateUse1"

    def changed(self, **fields: Any) -> Target:
        """Like `replace`, but also updates the fields that are derived from these."""
        if (warp_size := fields.get("warp_size")) is not None:
            fields |= {"warp_size": max(warp_size, 32), "nominal_warp_size": warp_size if warp_size < 32 else None}
        target = replace(self, **fields)
        if target.grid_follows_cores:
            return replace(target, max_grid=(target.cores, *target.max_grid[1:]))
        return target
