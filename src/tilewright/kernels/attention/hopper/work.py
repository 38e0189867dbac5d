"""Which tile of queries a program has, and which keys that tile sees."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tilewright.kernels.attention.documents import find_document
from tilewright.kernels.attention.problem import Sizes
from tilewright.kernels.attention.schedule import Schedule, locate_tile
from tilewright.kernels.lang.hopper import WARPGROUP_ROWS


@dataclass(frozen=True)
class Form:
    rows: int
    keys: int
    stages: int
    packed: bool
    owns_keys: bool = False  # for `find_document`


class Problem(NamedTuple):
    sizes: Sizes
    low: Any  # query i sees keys i + low to i + high
    high: Any
    scale: Any


class Axis(NamedTuple):
    """The queries or the keys of one sequence."""

    begin: Any
    end: Any
    first: Any  # of the first tile. It lies before `begin` where the tiles are aligned to a document's end


class Work(NamedTuple):
    batch: Any
    head: Any
    queries: Axis
    keys: Axis
    low: Any
    high: Any
    steps: Any  # tiles of keys. It is 0 only for a spare slot of packed documents


@gluon.jit
def find_work(number: gl.tensor, problem: Problem, schedule: Schedule, FORM: gl.constexpr) -> Work:
    head, rank = locate_tile(number, schedule)
    sizes, low, high, has_tile = problem.sizes, problem.low, problem.high, True
    q_begin, q_end, k_begin, k_end = 0, sizes.q_len, 0, sizes.kv_len
    if FORM.packed:  # a descriptor gives zeros before a document but not after it, so tiles are aligned to its end
        q_begin, q_end, k_begin, k_end, rank, has_tile = find_document(schedule.documents, rank, 1, FORM)
        low, high, first = low + k_end - q_end, high + k_end - q_end, q_end - (rank + 1) * FORM.rows
    else:
        first = (schedule.tiles - 1 - rank) * FORM.rows
    start, stop = gl.maximum(first + low, k_begin), gl.minimum(gl.minimum(first + FORM.rows, q_end) + high, k_end)
    steps, heads = gl.cdiv(gl.maximum(stop - start, 1), FORM.keys), sizes.kv_heads * sizes.group
    keys = Axis(k_begin, k_end, stop - steps * FORM.keys if FORM.packed else start)
    return Work(head // heads, head % heads, Axis(q_begin, q_end, first), keys, low, high, gl.where(has_tile, steps, 0))


@gluon.jit
def coordinates(work: Work, head: gl.tensor, axis: Axis, offset: gl.tensor) -> gl.tuple:
    """A descriptor of packed documents has the document's start in the place of the batch."""
    return work.batch + axis.begin, head, axis.first + offset - axis.begin, 0


@gluon.jit
def hide_unseen(scores: gl.tensor, work: Work, first: gl.tensor, start: gl.tensor) -> gl.tensor:
    """For a warpgroup's queries from `first`, and the keys from `start`."""
    layout: gl.constexpr = scores.type.layout
    all_see_from = gl.maximum(first + WARPGROUP_ROWS - 1 + work.low, work.keys.begin)
    all_see_to = gl.minimum(first + work.high + 1, work.keys.end)
    if (start < all_see_from) | (start + scores.shape[1] > all_see_to):
        query = first + gl.arange(0, WARPGROUP_ROWS, gl.SliceLayout(1, layout))
        step = gl.arange(0, scores.shape[1], gl.SliceLayout(0, layout))[None, :]
        begin = gl.maximum(query + work.low, work.keys.begin) - start
        end = gl.minimum(query + work.high + 1, work.keys.end) - start
        scores = gl.where((step >= begin[:, None]) & (step < end[:, None]), scores, float("-inf"))
    return scores


@gluon.jit
def rows_of(work: Work, first: gl.tensor, layout: gl.constexpr) -> gl.tuple:
    """The coordinates of a warpgroup's queries, and which of them are in the sequence."""
    query = first + gl.arange(0, WARPGROUP_ROWS, gl.SliceLayout(1, layout))
    return (work.batch, work.head, query), (query >= work.queries.begin) & (query < work.queries.end)
