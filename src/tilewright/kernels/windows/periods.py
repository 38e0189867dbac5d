"""Turns the periods of an operator's axes into the stencil kernel's tables."""

from __future__ import annotations

from functools import lru_cache
from itertools import product
from math import prod
from typing import Any, NamedTuple

_WeightedPositions = tuple[tuple[int, float], ...]  # one result's taps in the source


class Period(NamedTuple):
    """The taps of an axis's first few results. Those of the next few are the same, but `advance` further on."""

    results: tuple[_WeightedPositions, ...]
    advance: int

    @property
    def terms(self) -> int:
        return sum(map(len, self.results))

    def repeated(self, times: int) -> Period:
        shifts = [n * self.advance for n in range(times)]
        results = [tuple([(at + shift, weight) for at, weight in taps]) for shift in shifts for taps in self.results]
        return Period(tuple(results), self.advance * times)

    def transposed(self) -> Period:
        """The period of the backward pass."""
        results: list[list[tuple[int, float]]] = [[] for _ in range(self.advance)]
        for result, taps in enumerate(self.results):
            for position, weight in taps:
                periods, source = divmod(position, self.advance)
                results[source].append((result - periods * len(self.results), weight))
        return Period(tuple([tuple(sorted(taps)) for taps in results]), len(self.results))


@lru_cache(maxsize=256)
def tables(periods: tuple[Period, ...], load_width: int, descending: bool) -> dict[str, Any]:
    """The kernel's constants that describe one block. Vectors cover the patch's own stretch, and scalars its halo."""
    patch: dict[tuple[int, ...], int] = {}
    result_shifts: list[int] = []
    load_widths, load_shifts, bounds, taps = [], [], [0], []
    for slowest_first in product(*[enumerate(period.results) for period in periods[::-1]]):
        result, along_axes = zip(*slowest_first)
        own = []
        for tap in product(*along_axes):
            positions, weights = zip(*tap)
            column, *outer = positions[::-1]
            if (column, *outer) not in patch:
                width = load_width if 0 <= column < periods[0].advance else 1
                start = column - column % width
                load_widths.append(width)
                load_shifts += [start, *outer]
                patch |= {(start + i, *outer): len(patch) + i for i in range(width)}
            own.append((patch[column, *outer], float(prod(weights))))
        result_shifts += result[::-1]
        taps += own[::-1] if descending else own
        bounds.append(len(taps))
    return {  # flat, because Triton 3.6 cannot take nested tuples of constants into a loop
        "BLOCK": tuple([len(period.results) for period in periods]),
        "ADVANCE": tuple([period.advance for period in periods]),
        "LOAD_WIDTHS": tuple(load_widths),
        "LOAD_SHIFTS": tuple(load_shifts),
        "RESULT_SHIFTS": tuple(result_shifts),
        "TAP_BOUNDS": tuple(bounds),
        "TAP_ELEMENTS": tuple([element for element, _ in taps]),
        "TAP_WEIGHTS": tuple([weight for _, weight in taps]),
    }
