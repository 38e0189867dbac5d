"""Makes a caller's table of groups' ends safe to follow, and zeroes the rows that no group will write."""

from __future__ import annotations

from collections.abc import Sequence

import torch
import triton
import triton.language as tl

from tilewright.core import Planner, Spec, cdiv
from tilewright.kernels.gemm.row_matrices import pointers, row_matrix
from tilewright.kernels.gemm.schedule import GroupTable, bins_for
from tilewright.kernels.hints import index_dtype
from tilewright.kernels.lang.dependent_launch import wait_for_predecessor
from tilewright.kernels.lang.math import maximum

_ZEROED_TILE = (16, 256)


@triton.jit
def tilewright_sanitize_ends(
    sanitized: tl.tensor,
    outputs: tl.tuple,
    groups: tl.tuple,
    BINS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    INDEX: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    wait_for_predecessor(PDL)
    count, length = groups.num_groups, groups.length
    group = tl.arange(0, BINS)
    ends = tl.load(groups.pointer + group.to(INDEX) * groups.stride, group < count, other=0)
    ends = tl.minimum(tl.maximum(ends, 0), length).to(tl.int32)
    if tl.program_id(0) == 0:
        tl.store(sanitized + group, tl.associative_scan(ends, 0, maximum), group < count)
    for first in range(tl.max(ends) + tl.program_id(0) * ROWS, length, tl.num_programs(0) * ROWS):
        rows = tl.cast(first, INDEX) + tl.arange(0, ROWS)[:, None]
        for i in tl.static_range(len(outputs)):
            for start in range(0, outputs[i].width, COLUMNS):
                columns = tl.cast(start, INDEX) + tl.arange(0, COLUMNS)[None, :]
                tl.store(pointers(outputs[i], rows, columns), 0, (rows < length) & (columns < outputs[i].width))


def sanitize_ends(p: Planner, ends: Spec, length: int, outputs: Sequence[Spec] = ()) -> Spec:
    """Ends that never go backwards or leave [0, length]. The `outputs`' rows after the last become zeros."""
    sanitized, (rows, columns) = p.empty(ends.shape, torch.int32), _ZEROED_TILE
    programs = min(cdiv(length, rows), 2 * p.target.cores, p.target.max_grid[0]) if outputs else 1
    p.launch(
        tilewright_sanitize_ends,
        (max(programs, 1),),
        sanitized,
        tuple(map(row_matrix, outputs)),
        GroupTable(ends, ends.strides[0], ends.numel, length),
        BINS=bins_for(ends.numel),
        ROWS=rows,
        COLUMNS=columns,
        INDEX=index_dtype(length, [ends, *outputs]),
    )
    return sanitized
