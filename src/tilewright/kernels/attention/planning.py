"""Plans attention's launches."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from math import ceil, prod
from typing import Any

import torch
import triton.language as tl

from tilewright.core import Decline, Descriptor, Multiple, Planner, Scalar, Spec, are_multiples, cdiv
from tilewright.core.sizes import maximum, minimum
from tilewright.core.spec import ALIGNMENT, Shape
from tilewright.kernels.attention import forward_kernels, schedule
from tilewright.kernels.attention.access import View
from tilewright.kernels.attention.backward_kernels import Gradients, add_splits, backward_dkdv, backward_dq
from tilewright.kernels.attention.documents import Documents, tidy_boundaries
from tilewright.kernels.attention.forward_kernels import Partials, Results
from tilewright.kernels.attention.problem import AttentionProblem
from tilewright.kernels.attention.softcap import LARGEST_FAST_CAP
from tilewright.kernels.attention.tiles import SURVEY_TILES, Pass, Tile, padded, pieces_of, tile_for
from tilewright.kernels.attention.visibility import Inputs, survey
from tilewright.kernels.hints import ONE, needs_int64

_MAX_LENGTH = 2**28  # sums of a few positions must fit 32 bits
_MAX_DECODE_ROWS = 64  # queries, times the heads that share their keys
_MAX_DECODE_HEADS_PER_SM = 2
_ENOUGH_SMS = 15 / 16
_DECODE_PROGRAMS_PER_SM = 2  # on an H100, a third adds more to the merge than it takes off the reads
_MIN_STEPS_PER_EXTRA_SPLIT = 8  # a shorter split spends its time filling the pipeline
_SPLITS_PER_WARP, _MAX_MERGE_WARPS = 16, 4
_INVARIANT_KEYS_PER_SPLIT = 512
# Wide heads come few to a model, so their tiles of keys alone would leave SMs idle.
_LEAST_SPLIT_DEPTH, _LEAST_SPLIT_GROUP = 256, 4
_DKDV_PROGRAMS_PER_SM, _MAX_DKDV_SPLITS, _KEYS_PER_SUM = 2, 4, 4
_L2_GROUP_BYTES = 16 * 2**20
_OPTIONS = (
    ("enable_fp_fusion", False),  # as an fma, score * scale - row_max is far from 0 at a large maximum
    ("enable_reflect_ftz", True),  # to keep a subnormal weight, exp2 takes four instructions for one
)


@dataclass(frozen=True)
class Form:
    """What a binary knows of its call."""

    rows: int
    keys: int
    fold_scale: bool  # scores stay unscaled, and the scale joins the multiplication by log2(e)
    fast_tanh: bool
    split: bool  # several programs share a tile's loop, and their sums are merged afterwards
    anchored: bool  # tiles of keys start where the sequence does
    loops: bool  # the grid is smaller than the work
    packed: bool  # a tile belongs to one of several documents
    owns_keys: bool  # a program has a tile of keys and loops over queries
    chunked: bool


_form = cache(Form)  # constants are told apart by identity


def _splits_keys(p: Planner, problem: AttentionProblem) -> bool:
    """Whether there are too few rows to fill the chip. Under batch invariance, only the query count may decide."""
    batch, kv_heads, group, q_len, _ = problem.sizes
    if problem.boundaries:
        return False
    if p.policy.batch_invariant:
        return q_len == 1
    has_few_rows = q_len == 1 or group * q_len <= _MAX_DECODE_ROWS
    return has_few_rows and batch * kv_heads < _MAX_DECODE_HEADS_PER_SM * p.target.cores


def _splits_for_long_keys(p: Planner, programs: int, key_tiles: int) -> int:
    """One program has too few loads in flight to use an SM's share of the bandwidth, least of all for a narrow head."""
    return minimum(_DECODE_PROGRAMS_PER_SM * p.target.cores // programs, key_tiles // _MIN_STEPS_PER_EXTRA_SPLIT)


def forward(p: Planner, problem: AttentionProblem, out: Spec, lse: Spec | None, sinks: Spec | None = None) -> None:
    """`lse` is float32 [batch, heads, queries]."""
    if not out.numel:
        return
    decoding = _splits_keys(p, problem)
    launcher = _Launcher(p, problem, decoding)
    batch, kv_heads, group, q_len, kv_len = sizes = problem.sizes
    tile = launcher.tile(Pass.DECODE if decoding else Pass.FORWARD)
    heads, tiles = batch * kv_heads, launcher.count_tiles(group * q_len, tile.rows)
    if not decoding:
        for first in range(0, value_dim := int(out.shape[3]), tile.value_columns):
            v, columns = [x.narrow(3, first, min(tile.value_columns, value_dim - first)) for x in (problem.v, out)]
            launcher.launch(forward_kernels.forward, tile, heads, tiles, _results(columns, lse, sinks), v)
        return

    # Even one split is merged, so that a growing sequence never needs another binary.
    if p.policy.batch_invariant:
        steps, merge_warps = _INVARIANT_KEYS_PER_SPLIT // tile.keys, 1
        splits = max(cdiv(kv_len, _INVARIANT_KEYS_PER_SPLIT), 1)
    else:  # short sequences get one program on each SM, which leaves the least to merge
        filling = cdiv(ceil(_ENOUGH_SMS * p.target.cores), heads * tiles)
        steps, merge_warps = 0, 1 if filling <= _SPLITS_PER_WARP else _MAX_MERGE_WARPS
        key_tiles = cdiv(min(kv_len, q_len + (problem.window or kv_len)), tile.keys)
        splits = maximum(maximum(minimum(filling, key_tiles), _splits_for_long_keys(p, heads * tiles, key_tiles)), 1)
    rows, width = prod(out.shape[:3]), padded(out.shape[3])
    scratch = p.empty((rows * splits * (width + 2),), torch.float32)  # one allocation, since host time counts
    stats = scratch.narrow(0, rows * splits * width, 2 * rows * splits)._replace(aligned=False)
    partials = Partials(stats, _view(scratch, (tl.constexpr(width),), width), splits, steps)
    launcher.launch(forward_kernels.forward, tile, heads * splits, tiles, partials, problem.v, split=True)
    grid, at_once = (min(rows, p.target.max_grid[0]),), _SPLITS_PER_WARP * merge_warps
    p.launch(
        forward_kernels.merge, grid, partials, _results(out, lse, sinks), sizes, SPLITS=at_once, num_warps=merge_warps
    )


def backward(
    p: Planner,
    problem: AttentionProblem,
    grad: Spec,
    out: Spec,
    lse: Spec,
    grads: Sequence[Spec],
    sinks: Spec | None = None,
) -> None:
    """`grads` are the outputs for q, k and v, and one like `lse` for each row's share of its sink's gradient.

    Without sinks, that one gets the row's delta.
    """
    launcher = _Launcher(p, problem, False)
    batch, kv_heads, group, q_len, _ = problem.sizes
    stats = p.empty((*lse.shape, 4), torch.float32)
    stats_view = _view(stats, Multiple((*stats.strides[:2], tl.constexpr(4)), 4))
    grad_q, grad_k, grad_v, by_row = grads
    tensors = Gradients(_rows(grad), _row_pieces(grad_q), None, None, _view(by_row), stats_view)

    tile = launcher.tile(Pass.DQ)
    with_saved, tiles = (
        tensors._replace(saved=_results(out, lse, sinks)),
        launcher.count_tiles(group * q_len, tile.rows),
    )
    launcher.launch(backward_dq, tile, batch * kv_heads, tiles, with_saved, problem.v)
    tile = launcher.tile(Pass.DKDV)
    _key_gradients(
        p, problem, launcher, tile, tensors._replace(out=launcher.blocks(grad, tile.rows, tile)), grad_k, grad_v
    )


def _key_gradients(
    p: Planner,
    problem: AttentionProblem,
    launcher: _Launcher,
    tile: Tile,
    tensors: Gradients,
    grad_k: Spec,
    grad_v: Spec,
) -> None:
    batch, kv_heads, group, _, kv_len = sizes = problem.sizes
    heads, tiles = batch * kv_heads, launcher.count_tiles(kv_len, tile.keys)
    sums_k, sums_v, splits = grad_k, grad_v, 1
    # The model alone decides this, and even one split is added up, so that no length needs another binary.
    if split := grad_k.shape[3] >= _LEAST_SPLIT_DEPTH and group >= _LEAST_SPLIT_GROUP:
        filling = cdiv(_DKDV_PROGRAMS_PER_SM * p.target.cores, maximum(heads * tiles, 1))
        splits = _MAX_DKDV_SPLITS if p.policy.batch_invariant else minimum(filling, _MAX_DKDV_SPLITS)
        sums_k, sums_v = [p.empty((splits * batch, *x.shape[1:]), torch.float32) for x in (grad_k, grad_v)]
        tensors = tensors._replace(splits=splits)
    k, v = _row_pieces(sums_k), _rows(sums_v)
    for part_k, part_v in [(k, None), (None, v)] if tile.apart else [(k, v)]:
        parts = tensors._replace(k=part_k, v=part_v)
        launcher.launch(backward_dkdv, tile, heads * splits, tiles, parts, problem.v, split=split)
    if split:
        grid = (min(heads * cdiv(kv_len, _KEYS_PER_SUM), p.target.max_grid[0]),)
        p.launch(add_splits, grid, (*k, v), (*_row_pieces(grad_k), _rows(grad_v)), sizes, splits, KEYS=_KEYS_PER_SUM)


class _Launcher:
    """What the launches of one call share. Making one surveys the mask and tidies the documents' boundaries."""

    def __init__(self, p: Planner, problem: AttentionProblem, decoding: bool) -> None:
        batch, heads, q_len, _ = problem.q.shape
        if batch * heads * q_len > 4 * _MAX_LENGTH or max(heads * q_len, problem.k.shape[2]) > _MAX_LENGTH:
            raise Decline("the sequences are too long for 32-bit positions")
        self._p, self._problem, self._decoding = p, problem, decoding
        self._mask_and_spans = self._survey(problem.mask) if problem.mask and problem.mask.numel else ()
        self._documents = self._tidy(problem.boundaries) if problem.boundaries else None

    def tile(self, kind: Pass) -> Tile:
        q, v, mask = self._problem.q, self._problem.v, self._problem.mask
        tile = tile_for(kind, self._p.target, int(q.shape[3]), int(v.shape[3]), q.dtype.itemsize, bool(mask))
        # Anchored tiles overrun a document's end, where only a load by pointer gives zeros.
        overruns = self._documents and self._p.policy.batch_invariant and kind is Pass.FORWARD
        return replace(tile, by_tma=False) if overruns else tile

    def count_tiles(self, length: int, tile: int) -> int:
        return length // tile + self._documents.count if self._documents else cdiv(length, tile)

    def blocks(self, x: Spec, count: int, tile: Tile) -> View:
        """A view for `load_block`: a TMA descriptor where the tile and the strides allow one."""
        view = _rows(x)
        if tile.by_tma and self._p.target.has_tma and type(view.strides) is Multiple and x.numel:
            shape = x.shape
            strides = [stride if size > 1 else view.strides.of for size, stride in zip(shape[:3], x.strides)]
            if self._documents:
                shape, strides[0] = (shape[2], *shape[1:]), strides[2]
            if all(strides):
                descriptor = Descriptor(x, shape, (*strides, 1), (1, 1, count, padded(int(shape[3]))))
                return view._replace(base=descriptor, strides=None)
        return view

    def launch(
        self, kernel: Any, tile: Tile, heads: int, tiles: int, tensors: tuple[Any, ...], v: Spec, split: bool = False
    ) -> None:
        p, problem, documents = self._p, self._problem, self._documents
        q, k, sizes, owns_keys = problem.q, problem.k, problem.sizes, kernel is backward_dkdv
        programs = min(heads * tiles, p.target.max_grid[0])
        streamed = (sizes.group * sizes.q_len if owns_keys else sizes.kv_len) // (documents.count if documents else 1)
        l2_group = maximum(_L2_GROUP_BYTES // maximum(streamed * (k.shape[3] + v.shape[3]) * k.dtype.itemsize, 1), 1)
        q_views = tuple([self.blocks(x, tile.rows, tile) for x in _pieces(q)]) if owns_keys else _row_pieces(q)
        k_views = tuple([self.blocks(x, tile.keys, tile) for x in _pieces(k)])
        scales = [x if x is None else Scalar(x, torch.float32) for x in problem.scales]
        p.launch(
            schedule.attention,
            (programs,),
            Inputs(
                q_views, k_views, self.blocks(v, tile.keys, tile), sizes, *scales, *problem.band, *self._mask_and_spans
            ),
            tensors,
            schedule.Schedule(heads, tiles, minimum(l2_group, heads), documents),
            PASS=kernel,
            FORM=self._form(kernel, tile, split, loops=programs < heads * tiles),
            num_warps=tile.warps,
            options=(("num_stages", tile.stages), *_OPTIONS),
        )

    def _form(self, kernel: Any, tile: Tile, split: bool, loops: bool) -> Form:
        problem, invariant, decoding = self._problem, self._p.policy.batch_invariant, self._decoding
        (scale, cap_scale), is_half = problem.scales, problem.q.dtype.itemsize == 2
        has_bias = problem.mask is not None and problem.mask.dtype is not torch.bool
        return _form(
            rows=tile.rows,
            keys=tile.keys,
            fold_scale=is_half and scale > 0 and not (has_bias or invariant or decoding),
            fast_tanh=is_half and cap_scale is not None and scale <= LARGEST_FAST_CAP,
            split=split,
            anchored=invariant and kernel is forward_kernels.forward and not decoding,
            loops=loops,
            packed=self._documents is not None,
            owns_keys=kernel is backward_dkdv,
            chunked=tile.chunked,
        )

    def _tidy(self, boundaries: tuple[Spec, Spec]) -> Documents:
        p, sizes, count = self._p, self._problem.sizes, boundaries[0].shape[0] + 1
        if count * sizes.kv_heads > _MAX_LENGTH:
            raise Decline("there are too many documents for 32-bit positions")
        documents = Documents(p.empty((count + 1, 2), torch.int32), count)
        given = tuple([_view(x._replace(aligned=False)) for x in boundaries])
        p.launch(
            tidy_boundaries, (min(2, p.target.max_grid[0]),), given, (sizes.q_len, sizes.kv_len), documents, num_warps=1
        )
        return documents

    def _survey(self, mask: Spec) -> tuple[View, View]:
        p, problem, strides, tile = self._p, self._problem, _strides(mask, 4), SURVEY_TILES[self._decoding]
        shape = (*[size if stride else 1 for size, stride in zip(problem.q.shape[:3], strides)], problem.k.shape[2])
        spans = p.empty((*shape[:3], 3), torch.int32)
        source = mask.reinterpret(torch.int8) if mask.dtype is torch.bool else mask
        # Rows are as long as the sequence, so a binary that knew them to be aligned would serve one length in 16.
        key_stride = ONE if strides[3] == 1 or shape[3] == 1 else strides[3]
        views = _view(source._replace(aligned=False), (*strides[:3], key_stride)), _view(spans, _strides(spans, 4)[:3])
        grid = (min(cdiv(prod(shape[:3]), tile.rows), p.target.max_grid[0]),)
        p.launch(survey, grid, *views, shape, Scalar(problem.hidden_bias, torch.float32), TILE=tile)
        return views


def _strides(x: Spec, rank: int) -> Shape:
    """Strides that broadcast. That of a dimension of one could be anything, and must not choose a binary."""
    return (0,) * (rank - len(x.shape)) + tuple([stride if size > 1 else 0 for size, stride in zip(x.shape, x.strides)])


@cache
def _constants(wide: bool, head_dim: int) -> tuple[Any, Any, Any]:
    return tl.constexpr(torch.int64 if wide else torch.int32), tl.constexpr(head_dim), tl.constexpr(padded(head_dim))


def _view(x: Spec, strides: Any = None, head_dim: int = 1) -> View:
    return View(x, strides or _strides(x, len(x.shape)), *_constants(needs_int64(x), int(head_dim)))


def _rows(x: Spec) -> View:
    strides, vector = _strides(x, 4), ALIGNMENT // x.dtype.itemsize
    in_vectors = x.aligned and x.strides[3] == 1 and are_multiples(vector, *strides[:3])
    return _view(x, Multiple((*strides[:3], ONE), vector) if in_vectors else strides, x.shape[3])


def _pieces(x: Spec) -> list[Spec]:
    first, *rest = pieces_of(int(x.shape[3]))
    return [x.narrow(3, 0, first), x.narrow(3, first, *rest)] if rest else [x]


def _row_pieces(x: Spec) -> tuple[View, ...]:
    return tuple(map(_rows, _pieces(x)))


def _results(out: Spec, lse: Spec | None, sinks: Spec | None) -> Results:
    return Results(_rows(out), lse and _view(lse), sinks and _view(sinks))
