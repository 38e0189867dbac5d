"""Launches one pass of attention, after the small kernels that prepare its mask and its documents."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cache
from math import prod
from typing import Any

import torch

from tilewright.core import Decline, Descriptor, Multiple, Planner, Scalar, Spec, cdiv
from tilewright.core.layout import contiguous_strides
from tilewright.core.sizes import maximum, minimum
from tilewright.core.spec import Shape
from tilewright.kernels.attention import forward_kernels, schedule
from tilewright.kernels.attention.access import View
from tilewright.kernels.attention.backward_kernels import add_splits, backward_dkdv
from tilewright.kernels.attention.documents import Documents, tidy_boundaries
from tilewright.kernels.attention.dropout import Dropout, scale_for, threshold_for
from tilewright.kernels.attention.masks import WORD_BITS, survey
from tilewright.kernels.attention.pages import Pages
from tilewright.kernels.attention.problem import AttentionProblem
from tilewright.kernels.attention.softcap import LARGEST_FAST_CAP
from tilewright.kernels.attention.tiles import Pass, Tile, padded, survey_tile, tile_for
from tilewright.kernels.attention.views import index_view, piece_views, pieces, rows_view, view_of
from tilewright.kernels.attention.visibility import Inputs
from tilewright.kernels.hints import ONE, moving_strides, register_budget
from tilewright.kernels.lang.grid import capped_grid

_MAX_LENGTH = 2**28  # sums of a few positions must fit 32 bits
_L2_GROUP_BYTES = 16 * 2**20
OPTIONS = (
    ("enable_fp_fusion", False),  # as an fma, score * scale - row_max is far from 0 at a large maximum
    ("enable_reflect_ftz", True),  # to keep a subnormal weight, exp2 takes four instructions for one
)


@dataclass(frozen=True)
class Form:
    """What a binary knows of its call."""

    rows: int
    keys: int
    has_bias: bool  # the mask is a float one
    fold_scale: bool  # scores stay unscaled, and the scale joins the multiplication by log2(e)
    fast_tanh: bool
    split: bool  # several programs share a tile's loop, and their sums are merged afterwards
    anchored: bool  # tiles of keys start where the sequence does
    loops: bool  # the grid is smaller than the work
    packed: bool  # a tile belongs to one of several documents
    paged: bool  # a tile belongs to a request, whose keys are in a paged cache
    owns_keys: bool  # a program has a tile of keys and loops over queries
    chunked: bool  # see `chunked_products`
    shares_columns: bool  # see `shared_by_columns`


_form = cache(Form)  # constants are told apart by identity


class Launcher:
    """What the launches of one call share. Making one surveys the mask and tidies the documents' boundaries."""

    def __init__(self, p: Planner, problem: AttentionProblem, decoding: bool) -> None:
        batch, heads, q_len, _ = problem.q.shape
        if batch * heads * q_len > 4 * _MAX_LENGTH or max(heads * q_len, problem.k.shape[2]) > _MAX_LENGTH:
            raise Decline("the sequences are too long for 32-bit positions")
        self._p, self.problem, self._decoding = p, problem, decoding
        self._has_bias = problem.mask is not None and problem.mask.dtype is not torch.bool
        self._mask_and_spans = self._survey(problem.mask) if problem.mask and problem.mask.numel else ()
        self.documents = self._tidy(problem.boundaries) if problem.boundaries else None
        self.pages: Pages | None = None

    def tile(self, kind: Pass) -> Tile:
        q, v, mask = self.problem.q, self.problem.v, self.problem.mask
        heads, capped = (int(q.shape[3]), int(v.shape[3]), q.dtype.itemsize), self.problem.scales[1] is not None
        sees_all = mask is None and self.problem.ahead is None and self.problem.window is None
        tile = tile_for(kind, self._p.target, *heads, mask.dtype if mask else None, capped, sees_all)
        if self.problem.dropout:  # the hashes need registers, and would spill
            tile = replace(tile, rows=min(tile.rows, 32) if kind is Pass.DKDV else tile.rows, registers=None)
        # Anchored tiles overrun a document's end, where only a load by pointer gives zeros.
        overruns = self.documents and self._p.policy.batch_invariant and kind is Pass.FORWARD
        return replace(tile, by_tma=False) if overruns else tile

    def count_tiles(self, length: int, tile: int) -> int:
        return length // tile + self.documents.count if self.documents else cdiv(length, tile)

    def heads_in_l2(self, length: int, width: int) -> int:
        """How many KV heads can run together, if each streams so many rows. Of documents, only one is read at once."""
        rows = length // (self.documents.count if self.documents else 1)
        return maximum(_L2_GROUP_BYTES // maximum(rows * width * self.problem.k.dtype.itemsize, 1), 1)

    def blocks(self, x: Spec, count: int, tile: Tile) -> View:
        """A view for `load_block`: a TMA descriptor where the tile and the strides allow one."""
        view, descriptor = rows_view(x), self.descriptor(x, count) if tile.by_tma else None
        return view._replace(base=descriptor, strides=None) if descriptor else view

    def descriptor(self, x: Spec, count: int) -> Descriptor | None:
        """Returns a TMA descriptor for blocks of `count` positions of one head, or None if `x` allows none."""
        hinted, shape = rows_view(x).strides, x.shape
        if not (self._p.target.has_tma and type(hinted) is Multiple and x.numel):
            return None
        strides = [stride if size > 1 else hinted.of for size, stride in zip(shape[:3], x.strides)]
        if self.documents:
            shape, strides[0] = (shape[2], *shape[1:]), strides[2]
        return Descriptor(x, shape, (*strides, 1), (1, 1, count, padded(int(shape[3])))) if all(strides) else None

    def launch(
        self, kernel: Any, tile: Tile, heads: int, tiles: int, tensors: tuple[Any, ...], split: bool = False
    ) -> None:
        p, problem, documents = self._p, self.problem, self.documents
        (q, k, v), sizes, owns_keys = problem[:3], problem.sizes, kernel is backward_dkdv
        programs = min(heads * tiles, p.target.max_grid[0])
        l2_group = self.heads_in_l2(sizes.group * sizes.q_len if owns_keys else sizes.kv_len, k.shape[3] + v.shape[3])
        q_views = tuple([self.blocks(x, tile.rows, tile) for x in pieces(q)]) if owns_keys else piece_views(q)
        k_views = tuple([self.blocks(x, tile.keys, tile) for x in pieces(k)])
        views = q_views, k_views, self.blocks(v, tile.keys, tile)
        scale, cap_scale = [x if x is None else Scalar(x, torch.float32) for x in problem.scales]
        limit = register_budget(p.target, tile.registers) if tile.registers else ()
        inputs = Inputs(*views, sizes, scale, cap_scale, *problem.band, *self._mask_and_spans)
        p.launch(
            schedule.attention,
            (programs,),
            inputs._replace(dropout=problem.dropout and _dropout(*problem.dropout), pages=self.pages),
            tensors,
            schedule.Schedule(heads, tiles, minimum(l2_group, heads), documents),
            PASS=kernel,
            FORM=self._form(kernel, tile, split, loops=programs < heads * tiles),
            num_warps=tile.warps,
            options=(("num_stages", tile.stages), *OPTIONS, *limit),
        )

    def add_splits(self, sums: tuple[View, ...], totals: tuple[View, ...], splits: int, keys: int) -> None:
        """Adds up the splits' gradients of k and v, in tiles of so many keys."""
        p, sizes = self._p, self.problem.sizes
        grid = capped_grid(p, sizes.batch * sizes.kv_heads * cdiv(sizes.kv_len, keys))
        p.launch(add_splits, grid, sums, totals, sizes, splits, KEYS=keys)

    def _form(self, kernel: Any, tile: Tile, split: bool, loops: bool) -> Form:
        problem, invariant, decoding = self.problem, self._p.policy.batch_invariant, self._decoding
        (scale, cap_scale), is_half = problem.scales, problem.q.dtype.itemsize == 2
        return _form(
            rows=tile.rows,
            keys=tile.keys,
            has_bias=self._has_bias,
            fold_scale=is_half and scale > 0 and not (self._has_bias or invariant or decoding),
            fast_tanh=is_half and cap_scale is not None and scale <= LARGEST_FAST_CAP,
            split=split,
            anchored=invariant and kernel is forward_kernels.forward and not decoding,
            loops=loops,
            packed=self.documents is not None,
            paged=self.pages is not None,
            owns_keys=kernel is backward_dkdv,
            chunked=tile.chunked,
            shares_columns=tile.warps == 8 and (tile.keys if kernel is backward_dkdv else tile.rows) == 64,
        )

    def _tidy(self, boundaries: tuple[Spec, Spec]) -> Documents:
        p, sizes, count = self._p, self.problem.sizes, boundaries[0].shape[0] + 1
        if count * sizes.kv_heads > _MAX_LENGTH:
            raise Decline("there are too many documents for 32-bit positions")
        documents = Documents(p.empty((count + 1, 2), torch.int32), count)
        given = tuple(map(index_view, boundaries))
        grid = capped_grid(p, 2)
        p.launch(tidy_boundaries, grid, given, (sizes.q_len, sizes.kv_len), documents, num_warps=1)
        return documents

    def _survey(self, mask: Spec) -> tuple[View, View]:
        p, problem, has_bias, tile = self._p, self.problem, self._has_bias, survey_tile(self._p.target, self._decoding)
        strides, kv_len = (0,) * (4 - len(mask.shape)) + moving_strides(mask), problem.k.shape[2]
        rows = tuple([size if stride else 1 for size, stride in zip(problem.q.shape[:3], strides)])
        words = cdiv(kv_len, WORD_BITS.value) if strides[3] and not has_bias else 0  # equal cells make no holes
        scratch = p.empty((prod(rows) * (3 + words),), torch.int32)  # one allocation, since host time counts
        spans, bits = _table(scratch, 0, rows, 3), _table(scratch, prod(rows) * 3, rows, words)
        # Rows are as long as the sequence, so a binary that knew them to be aligned would serve one length in 16.
        source = (mask if has_bias else mask.reinterpret(torch.int8))._replace(aligned=False)
        cells = view_of(source, (*strides[:3], ONE if strides[3] == 1 or kv_len == 1 else strides[3]))
        grid = capped_grid(p, cdiv(prod(rows), tile.rows))
        arguments = (
            cells,
            spans,
            None if has_bias else bits,
            (*rows, kv_len),
            Scalar(problem.hidden_bias, torch.float32),
        )
        p.launch(survey, grid, *arguments, TILE=tile, num_warps=tile.warps)
        return cells if has_bias else bits, spans


def _dropout(seeds: Spec, p: float) -> Dropout:
    return Dropout(view_of(seeds), Scalar(threshold_for(p), torch.int32), Scalar(scale_for(p), torch.float32))


def _table(scratch: Spec, start: int, rows: Shape, width: int) -> View:
    """A part of `scratch` that has `width` elements for each of the mask's rows."""
    shape, part = (*rows, width), scratch._replace(aligned=False).narrow(0, start, 0)
    table = part._replace(shape=shape, strides=contiguous_strides(shape))
    return view_of(table, moving_strides(table)[:3])
