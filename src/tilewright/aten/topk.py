"""topk: by rounds for a few of a short line, by a sort for most of a line, and else by a threshold and a sort of k.

The result is always sorted, with ties in order of index.
"""

from __future__ import annotations

from math import isqrt

import torch

from tilewright.aten.sorting import ordered_results, require_quick_sort
from tilewright.core import Decline, Planner, Spec, cdiv, op
from tilewright.kernels.hints import power_of_two
from tilewright.kernels.lines import Lines, Operand, in_vectors, line_length, lines_along
from tilewright.kernels.sort import Results, launch_sort
from tilewright.kernels.topk import group_minima, select_by_threshold, topk_by_rounds

aten = torch.ops.aten

MOST_ROUNDS = 16
LONGEST_LINE_BY_ROUNDS = 1024
ROUNDS_TILE = 512  # elements
ROUNDS_WARPS = 1  # more would share a long line, and meet at a barrier in every round
LONGEST_LINE_SORTED_WHOLE = 128
SELECT_BLOCKS = (512, 8192)  # the least and the most keys that one program searches
SELECT_ELEMENTS_PER_THREAD = 16
GROUP_SIZES = (4, 256)
MINIMA_TILE = 4096

_UNSIGNED = {1: torch.uint8, 2: torch.uint16, 4: torch.uint32, 8: torch.uint64}


def _launch_rounds(p: Planner, lines: Lines, x: Operand, out: Results, length: int, k: int, largest: bool) -> None:
    block = max(power_of_two(length), 16)
    count, vector = max(ROUNDS_TILE // block, 1), p.target.vector_bytes // x[0].dtype.itemsize
    p.launch(
        topk_by_rounds,
        (lines.tiles(count),),
        *(x, out, lines.sizes, in_vectors(length, x), k),
        LARGEST=largest,
        LINES=count,
        BLOCK=block,
        RUN=min(p.target.warp_size * vector // count, block),
        SLOTS=power_of_two(k),
        INDEX=lines.index_dtype,
        num_warps=ROUNDS_WARPS,
    )


def _select(p: Planner, lines: Lines, x: Operand, length: int, k: int, largest: bool) -> Operand:
    """The positions of each line's best k, in rising order.

    They lie in the k groups whose own best are best. So a line too long for one program is read once, for its
    groups' minima, and the same search among those says which groups to look in.
    """
    groups: Operand | tuple[()] = ()
    group, candidates, bound = 1, length, in_vectors(length, x)
    if length > SELECT_BLOCKS[1]:
        group = min(max(power_of_two(isqrt(length // k)), GROUP_SIZES[0]), GROUP_SIZES[1])
        group = min(group, SELECT_BLOCKS[1] // power_of_two(k))
        count, blocks = cdiv(length, group), cdiv(length, MINIMA_TILE)
        minima = lines.scratch(p, count, _UNSIGNED[x[0].dtype.itemsize])
        p.launch(
            group_minima,
            (lines.tiles(1) * blocks,),
            *(x, minima, lines.sizes, bound, blocks),
            LARGEST=largest,
            GROUPS=MINIMA_TILE // group,
            GROUP=group,
            INDEX=lines.index_dtype,
        )
        groups, candidates = _select(p, lines, minima, count, k, largest=False), k * group
    block = max(power_of_two(candidates), SELECT_BLOCKS[0])
    chosen = lines.scratch(p, k, torch.int32)
    p.launch(
        select_by_threshold,
        (lines.tiles(1),),
        *(x, groups, chosen, lines.sizes, bound, k),
        LARGEST=largest,
        GROUP=group,
        BLOCK=block,
        INDEX=lines.index_dtype,
        num_warps=max(block // (SELECT_ELEMENTS_PER_THREAD * p.target.warp_size), 1),
    )
    return chosen


@op(aten.topk.default, aten.topk.values)
def topk(
    p: Planner,
    x: Spec,
    k: int,
    dim: int,
    largest: bool,
    _sorted: bool,
    values: Spec | None = None,
    indices: Spec | None = None,
) -> tuple[Spec, Spec]:
    length = line_length(x, dim)
    if not 0 <= k <= length or not (k or x.shape):
        raise Decline("k is out of range")
    shape = list(x.shape)
    if shape:
        shape[dim] = k
    results = ordered_results(p, x, length, tuple(shape), None, values, indices)
    if 0 in shape:
        return results
    lines, operands = lines_along(dim, (x, *results))
    source, out = operands[0], (operands[1], operands[2])
    if k <= MOST_ROUNDS and length <= LONGEST_LINE_BY_ROUNDS:
        _launch_rounds(p, lines, source, out, length, k, largest)
    elif length <= max(LONGEST_LINE_SORTED_WHOLE, power_of_two(k)) or k * GROUP_SIZES[0] > SELECT_BLOCKS[1]:
        require_quick_sort(p, length)
        launch_sort(p, lines, source, out, length, k, largest)
    else:
        require_quick_sort(p, k)
        launch_sort(p, lines, source, out, k, k, largest, _select(p, lines, source, length, k, largest))
    return results
