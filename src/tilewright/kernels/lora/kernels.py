"""Each kernel passes once over a large matrix [rows, columns], for several terms of low rank.

A term has a `tall` factor [rows, rank] and a `wide` one [rank, columns], and may have a dropout mask of the large
matrix's shape. Sums that span programs go to float32 partials, which are added in a fixed order.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import triton
import triton.language as tl

from tilewright.kernels.lang.casts import cast
from tilewright.kernels.lang.dependent_launch import wait_for_predecessor
from tilewright.kernels.lang.philox import dropout_kept

TILE = tl.constexpr(64)  # a program's rows in `shrink`, and its columns in `expand`. It steps along the other side
SUMMED = tl.constexpr(512)  # elements that a program of `add_partials` takes
_SPLITS_IN_FLIGHT = tl.constexpr(8)


class Matrix(NamedTuple):
    base: Any
    strides: Any


class Term(NamedTuple):
    """An absent part is an empty tuple, because Triton 3.6 cannot take the length of a tuple that nests a None."""

    tall: Any  # a Matrix, as are the next two
    wide: Matrix
    partials: Any  # its strides are those of the program, and then of a tall or a wide factor
    factor: Any  # on the partials of `shrink`
    rank: tl.constexpr
    width: tl.constexpr  # of a tile that holds the rank
    kept: Any = ()  # a mask in memory
    draw: Any = ()  # or a DropoutDraw, from which it is computed


class Extent(NamedTuple):
    rows: Any
    columns: Any
    span: Any  # the columns of one program of `shrink`, or the rows of one of `expand`
    splits: Any  # how many programs share those


@triton.jit(repr=lambda _: "tilewright_lora_shrink")
def shrink(
    x: Matrix,
    terms: tl.tuple,
    extent: Extent,
    DOT: tl.constexpr,
    PIECES: tl.constexpr,
    STEP: tl.constexpr,
    STAGES: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Each term's partials get `factor * (mask * x) @ wide.T`."""
    wait_for_predecessor(PDL)
    splits = extent.splits
    for program in range(tl.program_id(0), tl.cdiv(extent.rows, TILE) * splits, tl.num_programs(0)):
        split, row = program % splits, (program // splits * TILE + tl.arange(0, TILE))[:, None]
        sums = [tl.zeros((TILE, term.width), tl.float32) for term in terms]  # type: tl.tuple
        end = tl.minimum(extent.columns, (split + 1) * extent.span)
        for first in tl.range(split * extent.span, end, STEP, num_stages=STAGES):
            column = tl.multiple_of(first, STEP) + tl.arange(0, STEP)
            inside = (row < extent.rows) & (column[None, :] < extent.columns)
            tile = tl.load(_address(x, row, column[None, :]), inside, other=0.0)
            added = ()  # type: tl.tuple
            for i in tl.static_range(len(terms)):
                rank = tl.arange(0, terms[i].width)[None, :]
                in_wide = (rank < terms[i].rank) & (column[:, None] < extent.columns)
                wide = tl.load(_address(terms[i].wide, rank, column[:, None]), in_wide, other=0.0)
                masked = _masked(tile, _mask(terms[i], row, first, inside, extent.columns))
                added = added + (sums[i] + _product(masked, wide, DOT, PIECES),)
            sums = added
        for i in tl.static_range(len(terms)):
            rank = tl.arange(0, terms[i].width)[None, :]
            tl.store(_partial(terms[i].partials, split, row, rank), sums[i] * terms[i].factor, row < extent.rows)


@triton.jit(repr=lambda _: "tilewright_lora_expand")
def expand(
    out: Matrix | None,
    addend: Matrix | None,
    x: Matrix | None,
    terms: tl.tuple,
    extent: Extent,
    DOT: tl.constexpr,
    PIECES: tl.constexpr,
    STEP: tl.constexpr,
    STAGES: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """`out` gets `addend` plus each `mask * (tall @ wide)`. Given x, each term's partials get `tall.T @ (mask * x)`.

    A backward needs both, and so computes each mask once.
    """
    wait_for_predecessor(PDL)
    tiles = tl.cdiv(extent.columns, TILE)
    for program in range(tl.program_id(0), extent.splits * tiles, tl.num_programs(0)):
        split, first_column = program // tiles, program % tiles * TILE
        column = first_column + tl.arange(0, TILE)[None, :]
        sums = [tl.zeros((TILE, term.width), tl.float32) for term in terms]  # type: tl.tuple
        if out is not None:
            wides = [_load_wide(term, column, extent.columns) for term in terms]
        end = tl.minimum(extent.rows, (split + 1) * extent.span)
        for first in tl.range(split * extent.span, end, STEP, num_stages=STAGES):
            row = first + tl.arange(0, STEP)[:, None]
            inside, total = (row < extent.rows) & (column < extent.columns), tl.zeros((STEP, TILE), tl.float32)
            if x is not None:
                tile = tl.load(_address(x, row, column), inside, other=0.0)
            added = ()  # type: tl.tuple
            for i in tl.static_range(len(terms)):
                rank = tl.arange(0, terms[i].width)[None, :]
                tall = tl.load(_address(terms[i].tall, row, rank), row < extent.rows, other=0.0)
                mask = _mask(terms[i], row, first_column, inside, extent.columns)
                if x is not None:
                    added = added + (sums[i] + _product(_masked(tile, mask).T, tall, DOT, PIECES),)
                if out is not None:  # it is rounded to DOT, so two pieces are enough
                    total += _masked(_product(tall, wides[i], DOT, 2 if PIECES > 2 else PIECES), mask)
            if x is not None:
                sums = added
            if addend is not None:
                total += tl.load(_address(addend, row, column), inside).to(tl.float32)
            if out is not None:
                tl.store(_address(out, row, column), cast(total, out.base.dtype.element_ty), inside)
        if x is not None:
            for i in tl.static_range(len(terms)):
                rank, across = tl.arange(0, terms[i].width)[None, :], first_column + tl.arange(0, TILE)[:, None]
                in_wide = (rank < terms[i].rank) & (across < extent.columns)
                tl.store(_partial(terms[i].partials, split, rank, across), sums[i], in_wide)


class Sum(NamedTuple):
    """Both tensors are contiguous, and `partials` is [splits, count]."""

    out: Any
    partials: Any
    count: Any
    splits: Any


@triton.jit(repr=lambda _: "tilewright_lora_add_partials")
def add_partials(sums: tl.tuple, PDL: tl.constexpr) -> None:
    wait_for_predecessor(PDL)
    first = tl.program_id(0)
    for i in tl.static_range(len(sums)):
        out, partials, count, splits = sums[i]
        blocks, programs = tl.cdiv(count, SUMMED), tl.num_programs(0)
        for block in range(first, blocks, programs):
            index = tl.cast(block, tl.int64) * SUMMED + tl.arange(0, SUMMED)
            total = tl.zeros((SUMMED,), tl.float32)
            for group in range(0, splits, _SPLITS_IN_FLIGHT):
                for split in tl.static_range(_SPLITS_IN_FLIGHT):
                    inside = (index < count) & (group + split < splits)
                    total += tl.load(partials + tl.cast(group + split, tl.int64) * count + index, inside, other=0.0)
            tl.store(out + index, cast(total, out.dtype.element_ty), index < count)
        first = tl.cast((first + programs - blocks % programs) % programs, tl.int32)  # the next sum starts on idle ones


@triton.jit
def _address(x: Matrix, row: tl.tensor, column: tl.tensor) -> tl.tensor:
    return x.base + row.to(tl.int64) * x.strides[0] + column.to(tl.int64) * x.strides[1]


@triton.jit
def _partial(x: Matrix, split: tl.tensor, row: tl.tensor, column: tl.tensor) -> tl.tensor:
    return _address(Matrix(x.base + tl.cast(split, tl.int64) * x.strides[0], x.strides[1:]), row, column)


@triton.jit
def _load_wide(term: Term, column: tl.tensor, columns: tl.tensor) -> tl.tensor:
    rank = tl.arange(0, term.width)[:, None]
    return tl.load(_address(term.wide, rank, column), (rank < term.rank) & (column < columns), other=0.0)


@triton.jit
def _mask(term: Term, row: tl.tensor, first_column: tl.tensor, inside: tl.tensor, columns: tl.tensor) -> tl.tuple:
    """A tuple of the tile's mask, or an empty one."""
    COLUMNS: tl.constexpr = inside.shape[1]
    mask = ()  # type: tl.tuple
    if len(term.kept) > 0:
        mask = (tl.load(_address(term.kept, row, first_column + tl.arange(0, COLUMNS)[None, :]), inside, other=0) != 0,)
    elif len(term.draw) > 0:
        quad = row.to(tl.uint32) * (columns // 4) + (first_column // 4 + tl.arange(0, COLUMNS // 4)[None, :])
        mask = (dropout_kept(term.draw, quad),)
    return mask


@triton.jit
def _masked(x: tl.tensor, mask: tl.tuple) -> tl.tensor:
    return tl.where(mask[0], x, tl.zeros_like(x)) if len(mask) > 0 else x


@triton.jit
def _product(left: tl.tensor, right: tl.tensor, DOT: tl.constexpr, PIECES: tl.constexpr) -> tl.tensor:
    """Three bfloat16 pieces hold all of a float32, so the tensor cores can give a float32 product.

    They truncate as they add, so the smallest products come first, and the caller adds the result to its own sum.
    """
    lefts, rights = _pieces(left, DOT, PIECES), _pieces(right, DOT, PIECES)
    total = tl.zeros((left.shape[0], right.shape[1]), tl.float32)
    for order in tl.static_range(PIECES - 1, -1, -1):
        for i in tl.static_range(len(lefts)):
            if i <= order and order - i < len(rights):
                total = tl.dot(lefts[i], rights[order - i], total, input_precision="ieee")
    return total


@triton.jit
def _pieces(x: tl.tensor, DOT: tl.constexpr, PIECES: tl.constexpr) -> tl.tuple:
    pieces = (cast(x, DOT),)  # type: tl.tuple
    if x.dtype != DOT:
        rest = x.to(tl.float32)
        for i in tl.static_range(PIECES - 1):
            rest -= pieces[i].to(tl.float32)
            pieces = pieces + (cast(rest, DOT),)
    return pieces
