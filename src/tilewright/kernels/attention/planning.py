"""Plans attention's launches."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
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
from tilewright.kernels.attention.backward_kernels import Gradients, backward_dkdv, backward_dq
from tilewright.kernels.attention.forward_kernels import Partials, Results
from tilewright.kernels.attention.problem import AttentionProblem
from tilewright.kernels.attention.softcap import LARGEST_FAST_CAP
from tilewright.kernels.attention.tiles import SURVEY_TILES, Pass, Tile, padded, tile_for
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
    split: bool  # the keys are split over programs, and merged afterwards
    anchored: bool  # tiles of keys start where the sequence does
    loops: bool  # the grid is smaller than the work


_form = cache(Form)  # constants are told apart by identity


def _splits_keys(p: Planner, problem: AttentionProblem) -> bool:
    """Whether there are too few rows to fill the chip. Under batch invariance, only the query count may decide."""
    batch, kv_heads, group, q_len, _ = problem.sizes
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
    heads, tiles, results = batch * kv_heads, cdiv(group * q_len, tile.rows), _results(out, lse, sinks)
    if not decoding:
        launcher.launch(forward_kernels.forward, tile, heads, tiles, results)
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
    launcher.launch(forward_kernels.forward, tile, heads * splits, tiles, partials)
    grid, at_once = (min(rows, p.target.max_grid[0]),), _SPLITS_PER_WARP * merge_warps
    p.launch(forward_kernels.merge, grid, partials, results, sizes, SPLITS=at_once, num_warps=merge_warps)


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
    batch, kv_heads, group, q_len, kv_len = problem.sizes
    stats = p.empty((*lse.shape, 4), torch.float32)
    stats_view = _view(stats, Multiple((*stats.strides[:2], tl.constexpr(4)), 4))
    grad_q, grad_k, grad_v, by_row = grads
    tensors = Gradients(_rows(grad), _rows(grad_q), _rows(grad_k), _rows(grad_v), _view(by_row), stats_view)

    tile = launcher.tile(Pass.DQ)
    with_saved = tensors._replace(saved=_results(out, lse, sinks))
    launcher.launch(backward_dq, tile, batch * kv_heads, cdiv(group * q_len, tile.rows), with_saved)
    tile = launcher.tile(Pass.DKDV)
    tensors = tensors._replace(out=launcher.blocks(grad, tile.rows, tile))
    launcher.launch(backward_dkdv, tile, batch * kv_heads, cdiv(kv_len, tile.keys), tensors)


class _Launcher:
    """What the launches of one call share. Making one surveys the mask."""

    def __init__(self, p: Planner, problem: AttentionProblem, decoding: bool) -> None:
        batch, heads, q_len, _ = problem.q.shape
        if batch * heads * q_len > 4 * _MAX_LENGTH or max(heads * q_len, problem.k.shape[2]) > _MAX_LENGTH:
            raise Decline("the sequences are too long for 32-bit positions")
        self._p, self._problem, self._decoding = p, problem, decoding
        self._mask_and_spans = self._survey(problem.mask) if problem.mask and problem.mask.numel else ()

    def tile(self, kind: Pass) -> Tile:
        q, v, mask = self._problem.q, self._problem.v, self._problem.mask
        return tile_for(kind, self._p.target, padded(max(q.shape[3], v.shape[3])), q.dtype.itemsize, bool(mask))

    def blocks(self, x: Spec, count: int, tile: Tile) -> View:
        """A view for `load_block`: a TMA descriptor where the tile and the strides allow one."""
        view = _rows(x)
        if tile.by_tma and self._p.target.has_tma and type(view.strides) is Multiple and x.numel:
            strides = [stride if size > 1 else view.strides.of for size, stride in zip(x.shape[:3], x.strides)]
            if all(strides):
                descriptor = Descriptor(x, x.shape, (*strides, 1), (1, 1, count, padded(x.shape[3])))
                return view._replace(base=descriptor, strides=None)
        return view

    def launch(self, kernel: Any, tile: Tile, heads: int, tiles: int, tensors: tuple[Any, ...]) -> None:
        p, problem, decoding = self._p, self._problem, self._decoding
        q, k, v, sizes = problem.q, problem.k, problem.v, problem.sizes
        programs, invariant = min(heads * tiles, p.target.max_grid[0]), p.policy.batch_invariant
        scale, cap_scale = problem.scales
        scales = Scalar(scale, torch.float32), None if cap_scale is None else Scalar(cap_scale, torch.float32)
        fast_tanh = q.dtype.itemsize == 2 and cap_scale is not None and scale <= LARGEST_FAST_CAP
        fold_scale = q.dtype.itemsize == 2 and scale > 0 and not (problem.mask or invariant or decoding)
        anchored = invariant and kernel is forward_kernels.forward and not decoding
        streams_q = kernel is backward_dkdv
        streamed = sizes.group * sizes.q_len if streams_q else sizes.kv_len
        l2_group = maximum(_L2_GROUP_BYTES // max(streamed * (k.shape[3] + v.shape[3]) * k.dtype.itemsize, 1), 1)
        q_view = self.blocks(q, tile.rows, tile) if streams_q else _rows(q)
        views = q_view, self.blocks(k, tile.keys, tile), self.blocks(v, tile.keys, tile)
        p.launch(
            schedule.attention,
            (programs,),
            Inputs(*views, sizes, *scales, *problem.band, *self._mask_and_spans),
            tensors,
            schedule.Schedule(heads, tiles, minimum(l2_group, heads)),
            PASS=kernel,
            FORM=_form(tile.rows, tile.keys, fold_scale, fast_tanh, decoding, anchored, programs < heads * tiles),
            num_warps=tile.warps,
            options=(("num_stages", tile.stages), *_OPTIONS),
        )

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


def _results(out: Spec, lse: Spec | None, sinks: Spec | None) -> Results:
    return Results(_rows(out), lse and _view(lse), sinks and _view(sinks))
