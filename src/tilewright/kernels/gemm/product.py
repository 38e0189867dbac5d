"""A product with its config, and the arguments that the portable kernel and the Gluon one share."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import torch

from tilewright.core import Decline, Spec
from tilewright.kernels.gemm.config import GemmConfig
from tilewright.kernels.gemm.matrices import LINES, K
from tilewright.kernels.gemm.problem import Grouping, Groups, Problem
from tilewright.kernels.gemm.scaled import BlockScales
from tilewright.kernels.gemm.schedule import GroupTable, TileOrder, bins_for
from tilewright.kernels.hints import INT32_REACH, needs_int64

tile_order = cache(TileOrder)  # a binary's key holds a constant by address, so equal ones must be one object


class Product(NamedTuple):
    problem: Problem
    config: GemmConfig
    x: Any  # a Spec, Indexed or Windows
    weights: Sequence[Any]  # Specs, Packed or Windows
    groups: Groups | None
    scales: BlockScales | None


def ragged_axes(grouping: Grouping, block_scaled: bool = False) -> tuple[int | None, int | None]:
    """Those of x and of the weights along which a group may start anywhere."""
    if grouping is Grouping.DEPTH:
        return (None, None) if block_scaled else (K, K)
    return (None, None) if grouping is Grouping.NONE else (LINES, None)


def group_arguments(
    problem: Problem, groups: Groups | None, row_tiles: int
) -> tuple[GroupTable | None, dict[str, Any]]:
    """A kernel's `groups`, and TileOrder's fields for them."""
    if groups is None:
        return None, {}
    bins = bins_for(problem.groups) if groups.grouping is Grouping.ROWS else 1
    if row_tiles * bins > INT32_REACH:
        raise Decline("the product has too many groups and rows together")
    length = problem.k if groups.grouping is Grouping.DEPTH else problem.m
    table = GroupTable(groups.table, groups.table.strides[0], problem.groups, length)
    return table, {"grouping": groups.grouping.value, "bins": bins}


def operands_index_dtype(*operands: Any) -> torch.dtype:
    """As `hints.index_dtype`, for Specs nested in tuples, such as packed or gathered operands."""
    return torch.int64 if _any_needs_int64(operands) else torch.int32


def _any_needs_int64(values: Sequence[Any]) -> bool:
    for value in values:  # every new shape comes here, and any() would take twice as long
        if type(value) is Spec:
            if not value.small_storage and needs_int64(value):
                return True
        elif value and isinstance(value, (list, tuple)) and _any_needs_int64(value):
            return True
    return False
