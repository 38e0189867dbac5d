"""Plans attention's launches."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache
from math import ceil, gcd, prod
from typing import Any

import torch

from tilewright.core import Decline, Descriptor, Multiple, Planner, Scalar, Spec, cdiv
from tilewright.core.spec import ALIGNMENT, Shape
from tilewright.kernels.attention import forward_kernels, schedule
from tilewright.kernels.attention.access import padded
from tilewright.kernels.attention.backward_kernels import for_keys, for_queries
from tilewright.kernels.attention.problem import Problem, is_too_long
from tilewright.kernels.attention.tiles import Pass, Tile, tile_for
from tilewright.kernels.attention.visibility import tilewright_attention_survey
from tilewright.kernels.hints import ONE, index_dtype

_MOST_DECODING_ROWS = 64  # queries, times the heads that share their keys
_MOST_DECODING_LANES = 2  # for each core
_ENOUGH_CORES = 15 / 16
_SPLITS_FOR_A_WARP, _MOST_MERGING_WARPS = 16, 4
_INVARIANT_KEYS_IN_A_SPLIT = 512
_TEAM_BYTES = 16 * 2**20  # of the L2 cache
_FLUSHED = (("enable_reflect_ftz", True),)  # to keep a subnormal weight, exp2 takes four instructions for one


@dataclass(frozen=True)
class Form:
    """What a binary knows of its call."""

    depth: int
    value_depth: int
    folded: bool  # see visibility.scores_of
    anchored: bool  # tiles of keys start where the sequence does
    loops: bool  # the grid is smaller than the work


_form = cache(Form)  # constants are told apart by identity


def _splits_keys(p: Planner, problem: Problem) -> bool:
    """Whether there are too few rows to fill the chip. Under batch invariance no size but one query may decide."""
    batch, key_heads, group, queries, _ = problem.sizes
    if p.policy.batch_invariant:
        return queries == 1
    has_few_rows = queries == 1 or group * queries <= _MOST_DECODING_ROWS
    return has_few_rows and batch * key_heads < _MOST_DECODING_LANES * p.target.cores


def forward(p: Planner, problem: Problem, out: Spec, log_sums: Spec | None, sinks: Spec | None = None) -> None:
    """`log_sums` is float32 [batch, heads, queries]."""
    if not out.numel:
        return
    decoding = _splits_keys(p, problem)
    call = _Call(p, problem, [out], decoding)
    batch, key_heads, group, queries, keys = problem.sizes
    tile = call.tile(Pass.DECODE if decoding else Pass.FORWARD)
    lanes, tiles = batch * key_heads, cdiv(group * queries, tile.rows)
    inputs = (_rows(problem.q), call.lines(problem.k, tile.keys, tile), call.lines(problem.v, tile.keys, tile))
    results = (_rows(out), _each(log_sums), _each(sinks))
    if not decoding:
        call.launch(forward_kernels.forward, tile, lanes, tiles, (*inputs, results, ()))
        return

    # Even one split is merged, so that a growing sequence never needs another binary.
    steps = cdiv(min(keys, queries + (problem.window or keys)), tile.keys)
    if p.policy.batch_invariant:
        share, merging_warps = _INVARIANT_KEYS_IN_A_SPLIT // tile.keys, 1
        splits = max(cdiv(keys, _INVARIANT_KEYS_IN_A_SPLIT), 1)
    else:  # one program on each core keeps the memory busy, and leaves the least to merge
        filling = ceil(_ENOUGH_CORES * p.target.cores / (lanes * tiles))
        share, merging_warps = 0, 1 if filling <= _SPLITS_FOR_A_WARP else _MOST_MERGING_WARPS
        splits = max(min(filling, steps), 1)
    rows, width = prod(out.shape[:3]), padded(out.shape[3])
    scratch = p.empty((rows * splits * (width + 2),), torch.float32)  # one allocation, since host time counts
    states = (scratch.narrow(0, rows * splits * width, 2 * rows * splits)._replace(aligned=False), scratch)
    call.tensors.append(scratch)
    call.launch(forward_kernels.forward, tile, lanes * splits, tiles, (*inputs, (), (splits, share, states)))
    p.launch(
        forward_kernels.merge,
        (min(rows, p.target.max_grid[0]),),
        *(states, results, problem.sizes, splits),
        AT_ONCE=_SPLITS_FOR_A_WARP * merging_warps,
        DEPTH=out.shape[3],
        INDEX=call.index(),
        num_warps=merging_warps,
    )


def backward(p: Planner, problem: Problem, grad: Spec, out: Spec, log_sums: Spec, gradients: tuple[Spec, ...]) -> Spec:
    """Fills the gradients of q, k and v. Returns each row's product of its result with `grad`."""
    call = _Call(p, problem, [grad, out, *gradients], False)
    batch, key_heads, group, queries, keys = problem.sizes
    q, k, v = problem[:3]
    levels, pulls = (p.empty(q.shape[:3], torch.float32) for _ in range(2))
    statistics = tuple([(x, (*x.strides[:2], ONE)) for x in (levels, pulls)])

    tile = call.tile(Pass.FOR_QUERIES)
    inputs = (_rows(q), call.lines(k, tile.keys, tile), call.lines(v, tile.keys, tile), _rows(grad))
    tensors = (*inputs, _rows(out), _each(log_sums), _rows(gradients[0]), statistics)
    call.launch(for_queries, tile, batch * key_heads, cdiv(group * queries, tile.rows), tensors)

    tile = call.tile(Pass.FOR_KEYS)
    counts = (tile.rows, tile.keys, tile.keys, tile.rows)
    lines = [call.lines(x, count, tile) for x, count in zip((q, k, v, grad), counts)]
    results = (_rows(gradients[1]), _rows(gradients[2]))
    call.launch(for_keys, tile, batch * key_heads, cdiv(keys, tile.keys), (*lines, results, statistics))
    return pulls


class _Call:
    """What the launches of one call share. Making one surveys the mask."""

    def __init__(self, p: Planner, problem: Problem, others: list[Spec], decoding: bool) -> None:
        if is_too_long(problem):
            raise Decline("the sequences are too long for 32-bit positions")
        self._p, self._problem, self._decoding = p, problem, decoding
        self.tensors = [*filter(None, problem[:4]), *others]
        self._sight = problem.band + (self._survey(problem.mask) if problem.mask and problem.mask.numel else ())

    def index(self) -> torch.dtype:
        return index_dtype(0, self.tensors)

    def tile(self, kind: Pass) -> Tile:
        q, _, v, mask = self._problem[:4]
        return tile_for(kind, self._p.target, padded(max(q.shape[3], v.shape[3])), q.dtype.itemsize, bool(mask))

    def lines(self, x: Spec, count: int, tile: Tile) -> tuple[Any, ...]:
        """For access.load_lines."""
        if tile.by_tma and self._p.target.has_tma and _is_in_vectors(x) and x.numel:
            vector = ALIGNMENT // x.dtype.itemsize
            strides = [stride if size > 1 else vector for size, stride in zip(x.shape[:3], x.strides)]
            if all(strides):
                return (Descriptor(x, x.shape, (*strides, 1), (1, 1, count, padded(x.shape[3]))),)
        return _rows(x)

    def launch(self, kernel: Any, tile: Tile, lanes: int, tiles: int, tensors: tuple[Any, ...]) -> None:
        p, problem = self._p, self._problem
        q, k, v = problem[:3]
        programs, invariant = min(lanes * tiles, p.target.max_grid[0]), p.policy.batch_invariant
        folded = q.dtype.itemsize == 2 and problem.factor > 0 and not (problem.mask or invariant or self._decoding)
        anchored = invariant and kernel is forward_kernels.forward and not self._decoding
        streamed = problem.sizes[2] * q.shape[2] if kernel is for_keys else k.shape[2]
        team = max(_TEAM_BYTES // max(streamed * (k.shape[3] + v.shape[3]) * k.dtype.itemsize, 1), 1)
        p.launch(
            schedule.attention,
            (programs,),
            tensors,
            (problem.sizes, self._sight, Scalar(problem.factor, torch.float32)),
            (lanes, tiles, min(team, lanes)),
            PASS=kernel,
            TILE=tile,
            FORM=_form(q.shape[3], v.shape[3], folded, anchored, programs < lanes * tiles),
            INDEX=self.index(),
            num_warps=tile.warps,
            options=(("num_stages", tile.stages), *(_FLUSHED if p.target.backend == "cuda" else ())),
        )

    def _survey(self, mask: Spec) -> tuple[Any, ...]:
        p, keys = self._p, self._problem.k.shape[2]
        strides = _steps(mask, 4)
        shape = tuple([size if stride else 1 for size, stride in zip(self._problem.q.shape[:3], strides)])
        spans = p.empty((*shape, 3), torch.int32)
        self.tensors.append(spans)
        source = mask.reinterpret(torch.int8) if mask.dtype is torch.bool else mask
        # Rows are as long as the sequence, so a binary that knew them to be aligned would serve one length in 16.
        operand = (source._replace(aligned=False), (*strides[:3], ONE if strides[3] == 1 or keys == 1 else strides[3]))
        rows, columns = (1, 2048) if self._decoding else (4, 512)
        grid = (min(cdiv(prod(shape), rows), p.target.max_grid[0]),)
        sizes = (prod(shape), *shape[1:], keys)
        p.launch(tilewright_attention_survey, grid, operand, spans, sizes, ROWS=rows, KEYS=columns, INDEX=self.index())
        return (spans, _steps(spans, 4)[:3]), operand


def _steps(x: Spec, rank: int) -> Shape:
    """Strides that broadcast. That of a dimension of one could be anything, and must not choose a binary."""
    return (0,) * (rank - len(x.shape)) + tuple([stride if size > 1 else 0 for size, stride in zip(x.shape, x.strides)])


def _is_in_vectors(x: Spec) -> bool:
    return x.aligned and x.strides[3] == 1 and gcd(*_steps(x, 4)[:3]) * x.dtype.itemsize % ALIGNMENT == 0


def _rows(x: Spec) -> tuple[Any, ...]:
    strides = _steps(x, 4)
    return x, Multiple((*strides[:3], ONE), ALIGNMENT // x.dtype.itemsize) if _is_in_vectors(x) else strides


def _each(x: Spec | None) -> tuple[Any, ...]:
    """A value for each row, or for each head."""
    return (x, _steps(x, len(x.shape))) if x else ()
