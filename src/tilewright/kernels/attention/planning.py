"""Plans attention's launches."""

from __future__ import annotations

from collections.abc import Sequence
from math import ceil, prod

import torch
import triton.language as tl

from tilewright.core import Multiple, Planner, Spec, cdiv
from tilewright.core.sizes import maximum, minimum
from tilewright.kernels.attention import forward_kernels
from tilewright.kernels.attention.backward_kernels import Gradients, backward_dkdv, backward_dq, backward_statistics
from tilewright.kernels.attention.forward_kernels import Partials, Results
from tilewright.kernels.attention.hopper import planning as hopper
from tilewright.kernels.attention.launcher import Launcher
from tilewright.kernels.attention.problem import AttentionProblem, Sizes
from tilewright.kernels.attention.tiles import STATISTICS_TILE, Pass, Tile, padded
from tilewright.kernels.attention.views import piece_views, rows_view, view_of
from tilewright.kernels.lang.grid import capped_grid
from tilewright.kernels.pointwise.copying import zero

_MAX_DECODE_ROWS = 64  # queries, times the heads that share their keys
_MAX_DECODE_HEADS_PER_SM = 2
_ENOUGH_SMS = 15 / 16
_DECODE_PROGRAMS_PER_SM = 2  # on an H100, a third adds more to the merge than it takes off the reads
_MIN_STEPS_PER_EXTRA_SPLIT = 8  # a shorter split spends its time filling the pipeline
_LEAST_WIDE_HEAD = 128  # one program then has enough loads in flight
_SPLITS_PER_WARP, _MAX_MERGE_WARPS = 16, 4
_INVARIANT_KEYS_PER_SPLIT = 512
# Wide heads come few to a model, so their tiles of keys alone would leave SMs idle.
_LEAST_SPLIT_DEPTH, _LEAST_SPLIT_GROUP = 256, 4
_DKDV_PROGRAMS_PER_SM, _MAX_DKDV_SPLITS, _KEYS_PER_SUM = 2, 4, 4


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
    launcher = Launcher(p, problem, decoding)
    batch, kv_heads, group, q_len, kv_len = problem.sizes
    tile = launcher.tile(Pass.DECODE if decoding else Pass.FORWARD)
    heads, tiles = batch * kv_heads, launcher.count_tiles(group * q_len, tile.rows)
    if not decoding and hopper.takes_forward(p, launcher, out):
        return hopper.forward(p, launcher, results_of(out, lse, sinks))
    if not decoding:
        return launcher.launch(forward_kernels.forward, tile, heads, tiles, results_of(out, lse, sinks))

    # The merge costs 2 to 3 µs, but no length decides on it, so that a growing sequence never needs another binary.
    if p.policy.batch_invariant:
        steps, merge_warps = _INVARIANT_KEYS_PER_SPLIT // tile.keys, 1
        splits = max(cdiv(kv_len, _INVARIANT_KEYS_PER_SPLIT), 1)
    else:  # short sequences get one program on each SM, which leaves the least to merge
        filling = cdiv(ceil(_ENOUGH_SMS * p.target.cores), heads * tiles)
        if filling == 1 and (heads * tiles > p.target.cores or out.shape[3] >= _LEAST_WIDE_HEAD):
            return launcher.launch(forward_kernels.forward, tile, heads, tiles, results_of(out, lse, sinks))
        steps, merge_warps = 0, 1 if filling <= _SPLITS_PER_WARP else _MAX_MERGE_WARPS
        key_tiles = cdiv(min(kv_len, q_len + (problem.window or kv_len)), tile.keys)
        splits = maximum(maximum(minimum(filling, key_tiles), _splits_for_long_keys(p, heads * tiles, key_tiles)), 1)
    launch_splits(p, launcher, tile, heads, tiles, (out, lse, sinks), splits, steps, merge_warps)


def launch_splits(
    p: Planner,
    launcher: Launcher,
    tile: Tile,
    heads: int,
    tiles: int,
    tensors: tuple[Spec, Spec | None, Spec | None],
    splits: int,
    steps: int,
    merge_warps: int,
) -> None:
    """The forward pass over splits of the keys, and their merge. `tensors` are those of `results_of`."""
    partials = partials_for(p, tensors[0], splits, steps)
    launcher.launch(forward_kernels.forward, tile, heads * splits, tiles, partials, split=True)
    merge(p, partials, results_of(*tensors), launcher.problem.sizes, merge_warps)


def partials_for(p: Planner, out: Spec, splits: int, steps: int = 0) -> Partials:
    rows, width = prod(out.shape[:3]), padded(out.shape[3])
    scratch = p.empty((rows * splits * (width + 2),), torch.float32)  # one allocation, since host time counts
    stats = scratch.narrow(0, rows * splits * width, 2 * rows * splits)._replace(aligned=False)
    return Partials(stats, view_of(scratch, (tl.constexpr(width),), width), splits, steps)


def merge(p: Planner, partials: Partials, results: Results, sizes: Sizes, warps: int) -> None:
    grid = capped_grid(p, prod(sizes[:4]))
    p.launch(forward_kernels.merge, grid, partials, results, sizes, SPLITS=_SPLITS_PER_WARP * warps, num_warps=warps)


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
    grad_q, grad_k, grad_v, by_row = grads
    if not grad_q.numel:  # a loop over the queries takes at least one step, which would read out of bounds
        zero(p, grad_k)
        zero(p, grad_v)
        return
    launcher = Launcher(p, problem, False)
    batch, kv_heads, group, q_len, _ = problem.sizes
    stats = p.empty((*lse.shape, 4), torch.float32)
    stats_view = view_of(stats, Multiple((*stats.strides[:2], tl.constexpr(4)), 4))
    tensors = Gradients(rows_view(grad), piece_views(grad_q), None, None, view_of(by_row), stats_view)

    in_gluon = hopper.takes_backward(p, launcher, [grad, grad_q, grad_k, grad_v])
    kernel, tile = backward_dq, launcher.tile(Pass.DQ)
    if in_gluon and hopper.sums_queries(launcher):
        kernel, tile = backward_statistics, STATISTICS_TILE
    tiles = launcher.count_tiles(group * q_len, tile.rows)
    with_saved = tensors._replace(saved=results_of(out, lse, sinks))
    launcher.launch(kernel, tile, batch * kv_heads, tiles, with_saved)
    if in_gluon:
        hopper.backward(p, launcher, grad, stats, grads)
    else:
        _key_gradients(p, launcher, tensors, grad, grad_k, grad_v)


def _key_gradients(p: Planner, launcher: Launcher, tensors: Gradients, grad: Spec, grad_k: Spec, grad_v: Spec) -> None:
    problem, tile = launcher.problem, launcher.tile(Pass.DKDV)
    batch, kv_heads, group, _, kv_len = problem.sizes
    heads, tiles = batch * kv_heads, launcher.count_tiles(kv_len, tile.keys)
    tensors = tensors._replace(out=launcher.blocks(grad, tile.rows, tile))
    sums_k, sums_v, splits = grad_k, grad_v, 1
    # The model alone decides this, and even one split is added up, so that no length needs another binary.
    if split := grad_k.shape[3] >= _LEAST_SPLIT_DEPTH and group >= _LEAST_SPLIT_GROUP:
        filling = cdiv(_DKDV_PROGRAMS_PER_SM * p.target.cores, maximum(heads * tiles, 1))
        splits = _MAX_DKDV_SPLITS if p.policy.batch_invariant else minimum(filling, _MAX_DKDV_SPLITS)
        sums_k, sums_v = [p.empty((splits * batch, *x.shape[1:]), torch.float32) for x in (grad_k, grad_v)]
        tensors = tensors._replace(splits=splits)
    k, v = piece_views(sums_k), rows_view(sums_v)
    for part_k, part_v in [(k, None), (None, v)] if tile.apart else [(k, v)]:
        parts = tensors._replace(k=part_k, v=part_v)
        launcher.launch(backward_dkdv, tile, heads * splits, tiles, parts, split=split)
    if split:
        launcher.add_splits((*k, v), (*piece_views(grad_k), rows_view(grad_v)), splits, _KEYS_PER_SUM)


def results_of(out: Spec, lse: Spec | None, sinks: Spec | None) -> Results:
    return Results(rows_view(out), lse and view_of(lse), sinks and view_of(sinks))
