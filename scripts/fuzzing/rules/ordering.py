"""Searches, histograms, rolls, and the less common reads and writes through an index."""

from __future__ import annotations

from torch import Size

from fuzzing.draw import Draw
from fuzzing.rules import Arguments, rule, with_size
from tilewright.core.dtypes import HALVES


@rule("searchsorted", "bucketize")
def _search(d: Draw) -> Arguments:
    shape, length = d.shape(), d.size("entries")
    by_row = d.pair.family == "searchsorted" and shape and d.pick("by row", (False, True), costly=True)
    tables = d.tensor("tables", with_size(shape, -1, length) if by_row else [length])
    ordered, order = tables.sort()
    has_sorter = d.pair.family == "searchsorted" and d.pick("sorter", (False, True), costly=True, usually=0.6)
    right = d.pick("right", (False, True), costly=True)
    side = d.pick("side", (None, "right" if right else "left", "right"))
    given = {"sorted_sequence": tables if has_sorter else ordered, "sorter": order if has_sorter else None}
    return given | {"boundaries": ordered, "right": right, "side": side}


@rule("isin")
def _isin(d: Draw) -> Arguments:
    tests = Size([d.size("tests", d.elements)])
    return {"elements": d.shape(), "test_elements": tests, "assume_unique": False}


@rule("bincount")
def _bincount(d: Draw) -> Arguments:
    length = d.size("length", d.elements)
    ids = d.indices("ids", [length], 0, d.pick("bins", (5, 1, 300, 9000)))
    d.values = ("ties",)  # whole numbers, whose sum is the same in any order
    weights = Size([length]) if d.pick("weighted", (False, True), costly=True) else None
    return {"self": ids, "weights": weights, "minlength": d.pick("minlength", (0, 7, 400))}


@rule("histc")
def _histc(d: Draw) -> Arguments:
    low, high = d.pick("range", ((0, 0), (-2, 5), (0, 7), (-0.3, 1.7), (3, 3), (2, 1)), costly=True)
    x, bins = d.tensor("self", d.shape()), d.pick("bins", (7, 1, 100, 9000))
    if x.dtype in HALVES:  # with more bins, PyTorch's CPU kernel writes past the last
        bins = min(bins, 100)
    return {"self": x, "bins": bins, "min": low, "max": high}


@rule("unique_consecutive")
def _unique_consecutive(d: Draw) -> Arguments:
    return {"dim": None}


@rule("roll")
def _roll(d: Draw) -> Arguments:
    shape = d.shape()
    count = d.pick("dimensions", (1, 2, 0), costly=True) if shape else 0
    dims = [d.pick(f"dim {i}", range(-len(shape), len(shape)), costly=True) for i in range(count)]
    return {
        "self": shape,
        "dims": dims,
        "shifts": [d.pick(f"shift {i}", (1, -3, 8, 0, 1000)) for i in range(count or 1)],
    }


@rule("take")
def _take(d: Draw) -> Arguments:
    shape = d.shape(least=1)
    picked = [d.size("rows"), d.size("columns")][: d.pick("index's rank", (1, 2, 0), costly=True)]
    return {"self": shape, "index": d.indices("index", picked, -shape.numel(), shape.numel(), narrow=False)}


@rule("index_copy", "index_fill")
def _by_slices(d: Draw) -> Arguments:
    shape = d.shape(least_rank=1, least=1)
    dim = d.dim(shape)
    picked = with_size(shape, dim, d.size("count", max(shape[dim], 5)))
    lowest = -shape[dim] if d.pair.family == "index_fill" else 0
    index = d.indices("index", [picked[dim]], lowest, shape[dim], narrow=False)
    return {"self": shape, "dim": dim, "index": index, "source": picked}


@rule("scatter")
def _scatter(d: Draw) -> Arguments:
    name = d.pick("reduce", ("add", "multiply"), costly=True)
    return _scattered(d) | {"reduce": name}


@rule("scatter_reduce")
def _scatter_reduce(d: Draw) -> Arguments:
    name = d.pick("reduce", ("amax", "amin", "sum", "mean", "prod"), costly=True)
    if name not in ("amax", "amin"):
        d.values = ("near one",) if name == "prod" else ("normal", "ties")
    return _scattered(d) | {"reduce": name}


def _scattered(d: Draw) -> Arguments:
    shape = d.shape(least_rank=1, least=1)
    dim = d.dim(shape)
    picked = with_size(shape, dim, d.size("count", max(shape[dim], 5)))
    index = d.indices("index", picked, 0, shape[dim], narrow=False)
    return {"self": shape, "dim": dim, "index": index, "src": picked}
