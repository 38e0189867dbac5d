"""Several linear layers in one launch. A tile is a few lines of one layer's weights."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import triton
import triton.language as tl

from tilewright.core import Spec, cdiv


class Layers(NamedTuple):
    """A gated result has two operands, and any other has one."""

    weights: Any  # for each operand, an item for each result
    addends: Any  # likewise, or empty
    outs: Any  # this and the others have an item for each result
    widths: Any
    first_tiles: Any


def layers_of(
    outs: Sequence[Spec], weights: Sequence[Any], addends: Sequence[Spec], lines: int, is_gated: bool
) -> tuple[Layers, int]:
    """Also returns the number of tiles in all the layers."""

    def by_operand(tensors: Sequence[Any]) -> tuple[Any, ...]:
        return tuple([(x,) for x in tensors]) if is_gated or not tensors else (tuple(tensors),)

    widths = tuple([out.shape[-1] for out in outs])
    *first_tiles, tiles = accumulate([cdiv(width, lines) for width in widths], initial=0)
    return Layers(by_operand(weights), by_operand(addends), tuple(outs), widths, tuple(first_tiles)), tiles


def addends_have_rows(addends: Sequence[Spec]) -> bool:
    """Whether they have a row for each of x's, which biases do not."""
    return bool(addends) and len(addends[0].shape) > 1


@triton.jit
def lines_of(layers: Layers, tile: tl.tensor, LINES: tl.constexpr) -> tl.tuple:
    """Return a tile's lines, and how many its layer has."""
    firsts = layers.first_tiles
    return (tile - of_tile(firsts, firsts, tile)) * LINES + tl.arange(0, LINES), of_tile(layers.widths, firsts, tile)


@triton.jit
def of_tile(items: tl.tuple, first_tiles: tl.tuple, tile: tl.tensor) -> tl.tensor:
    item = items[0]
    for i in tl.static_range(1, len(items)):
        item = tl.where(tile >= first_tiles[i], items[i], item)
    return item


@triton.jit
def added(left: tl.tuple, right: tl.tuple) -> tl.tuple:
    sums = ()  # type: tl.tuple
    for i in tl.static_range(len(left)):
        sums = sums + (left[i] + right[i].to(tl.float32),)
    return sums


@triton.jit
def result_of(totals: tl.tuple, addends: tl.tuple, GATE: tl.constexpr) -> tl.tensor:
    """Adds each operand's addend, if there are any, and applies the gate, if there is one."""
    if len(addends) > 0:
        totals = added(totals, addends)
    return totals[0] if GATE is None else GATE(*totals)
