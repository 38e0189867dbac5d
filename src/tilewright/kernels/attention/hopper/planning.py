"""Which calls the Gluon kernels take, with which tiles, and their launches."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from tilewright.core import Descriptor, Planner, Scalar, Spec, cdiv
from tilewright.core.sizes import maximum, minimum
from tilewright.kernels.attention.forward_kernels import Results
from tilewright.kernels.attention.hopper.form import Form, KeyPass, Problem, form_for
from tilewright.kernels.attention.launcher import OPTIONS, Launcher
from tilewright.kernels.attention.schedule import Schedule
from tilewright.kernels.attention.tiles import padded
from tilewright.kernels.attention.views import rows_view
from tilewright.kernels.lang.gluon import importing_gluon
from tilewright.kernels.lang.grid import capped_grid
from tilewright.kernels.pointwise.copying import new_counters

_WARPGROUP_ROWS = 64
# A tile's queries and keys, by the padded head size.
_FORWARD_TILES = {64: (128, 128), 128: (128, 128), 256: (128, 64)}
_BACKWARD_TILES = {64: (128, 128), 128: (64, 128), 256: (64, 64)}
_WIDEST_IN_ONE_PASS = 128
_SHARED_BYTES = 220 * 1024
# A smaller call does not repay the counter's launch, nor a tile that is half above the diagonal.
_LEAST_LENGTH, _LEAST_ROWS_PER_SM = 512, 120
_LEAST_SPAN = 384  # of a window, or of an average document. A shorter one leaves much of each tile hidden
_LEAST_NARROW_SPAN = 4096  # below it the portable forward is as quick for heads of 64, unless all see all
_KEY_TILES_PER_SM = 1.75  # with fewer, the longest tile of a causal mask outlasts all the others
# A tile of keys follows the one before it by a step. Unless many heads run together, most SMs start by waiting.
# Too many, and their queries and sums no longer fit in L2.
_HEADS_TOGETHER, _LONG_HEADS_TOGETHER, _LONG_TILES = 16, 8, 32
_KEYS_PER_SUM = 16


def takes_forward(p: Planner, launcher: Launcher, out: Spec) -> bool:
    problem = launcher.problem
    sees_all = problem.ahead is None and problem.window is None and not problem.boundaries
    return _serves(p, launcher, [out], _LEAST_SPAN if sees_all or problem.q.shape[3] > 64 else _LEAST_NARROW_SPAN)


def takes_backward(p: Planner, launcher: Launcher, tensors: Sequence[Spec]) -> bool:
    return _serves(p, launcher, tensors, _LEAST_SPAN)


def sums_queries(launcher: Launcher) -> bool:
    """Whether the backward computes q's gradient too."""
    return launcher.problem.q.shape[3] <= _WIDEST_IN_ONE_PASS


def _serves(p: Planner, launcher: Launcher, others: Sequence[Spec], least_span: int) -> bool:
    problem, target = launcher.problem, p.target
    (q, k, v), (scale, cap_scale) = problem[:3], problem.scales
    if not target.has_warpgroups or target.shared_bytes < _SHARED_BYTES or p.policy.batch_invariant:
        return False
    if q.dtype.itemsize != 2 or problem.mask or problem.dropout or cap_scale is not None or not scale > 0:
        return False
    if (width := padded(int(q.shape[3]))) not in _FORWARD_TILES or padded(int(v.shape[3])) != width:
        return False
    batch, heads, q_len, _ = q.shape
    if minimum(q_len, k.shape[2]) < _LEAST_LENGTH or batch * heads * q_len < _LEAST_ROWS_PER_SM * target.cores:
        return False
    span = k.shape[2] // maximum(problem.boundaries[0].shape[0] - 1, 1) if problem.boundaries else k.shape[2]
    if minimum(span, problem.window or span) < least_span:
        return False
    return all([launcher.descriptor(x, _WARPGROUP_ROWS) for x in (q, k, v, *others)])


def _grid(p: Planner, schedule: Schedule) -> tuple[int]:
    return capped_grid(p, minimum(schedule.heads * schedule.tiles, p.target.cores))


def _problem(launcher: Launcher, splits: int = 1) -> Problem:
    problem = launcher.problem
    return Problem(problem.sizes, *problem.band, Scalar(problem.scales[0], torch.float32), splits)


def forward(p: Planner, launcher: Launcher, results: Results) -> None:
    with importing_gluon():
        from tilewright.kernels.attention.hopper.forward import forward as kernel

    problem, documents = launcher.problem, launcher.documents
    batch, kv_heads, group, q_len, kv_len = problem.sizes
    rows, keys = _FORWARD_TILES[width := padded(int(problem.q.shape[3]))]
    heads, l2_group = batch * kv_heads * group, launcher.heads_in_l2(kv_len, 2 * width) * group
    schedule = Schedule(heads, launcher.count_tiles(q_len, rows), minimum(l2_group, heads), documents)
    p.launch(
        kernel,
        _grid(p, schedule),
        tuple(map(launcher.descriptor, problem[:3], (_WARPGROUP_ROWS, keys, keys))),
        _problem(launcher),
        results,
        schedule,
        new_counters(p, 1),
        FORM=form_for(rows, keys, documents is not None, False),
        options=OPTIONS,
    )


def backward(p: Planner, launcher: Launcher, grad: Spec, stats: Spec, grads: Sequence[Spec]) -> None:
    """`grads` are those of q, k and v. The rows' statistics are already in `stats`."""
    problem, documents = launcher.problem, launcher.documents
    batch, kv_heads, group, _, kv_len = problem.sizes
    rows, keys = _BACKWARD_TILES[padded(int(problem.q.shape[3]))]
    tiles = launcher.count_tiles(kv_len, keys)
    wanted = minimum(cdiv(int(_KEY_TILES_PER_SM * p.target.cores), batch * kv_heads * tiles), group)
    splits = cdiv(group, cdiv(group, wanted))  # so that none is empty
    parts = [p.empty((splits * batch, *x.shape[1:]), x.dtype) if splits > 1 else x for x in grads[1:3]]
    heads, together = batch * kv_heads * splits, _HEADS_TOGETHER if tiles <= _LONG_TILES else _LONG_HEADS_TOGETHER
    schedule = Schedule(heads, tiles, minimum(together, heads), documents)
    of_stats: Any = launcher.descriptor(stats, rows)
    call = KeyPass(
        (launcher.descriptor(problem.k, keys), launcher.descriptor(problem.v, keys)),
        (
            launcher.descriptor(problem.q, rows),
            launcher.descriptor(grad, rows),
            of_stats._replace(block=(1, 1, rows, 4)),
        ),
        _problem(launcher, splits),
        tuple(map(rows_view, parts)),
        schedule,
    )
    form = form_for(rows, keys, documents is not None, True)
    if sums_queries(launcher):
        _in_one_pass(p, launcher, call, form, grads[0])
    else:
        with importing_gluon():
            from tilewright.kernels.attention.hopper.wide_backward import backward_dkdv
        p.launch(backward_dkdv, _grid(p, schedule), call, new_counters(p, 1), FORM=form, options=OPTIONS)
    if splits > 1:
        launcher.add_splits(tuple(map(rows_view, parts)), tuple(map(rows_view, grads[1:3])), splits, _KEYS_PER_SUM)


def _in_one_pass(p: Planner, launcher: Launcher, call: KeyPass, form: Form, grad_q: Spec) -> None:
    with importing_gluon():
        from tilewright.kernels.attention.hopper import query_sums
        from tilewright.kernels.attention.hopper.backward import backward as kernel

    slots, (lines, width) = launcher.count_tiles(grad_q.shape[2], form.rows), query_sums.HALF_BLOCK
    count = grad_q.shape[0] * grad_q.shape[1] * slots
    blocks, counters = p.empty((count * 2 * lines, width), torch.float32), new_counters(p, 4 + count)
    sums = query_sums.QuerySums(blocks, counters.narrow(0, 4, count), slots)  # the tiles' counter comes first
    by_tma = sums._replace(blocks=Descriptor(blocks, blocks.shape, blocks.strides, query_sums.HALF_BLOCK))
    p.launch(kernel, _grid(p, call.schedule), call, counters, by_tma, FORM=form, options=OPTIONS)
    p.launch(
        query_sums.finish,
        (count,),
        sums,
        rows_view(grad_q),
        call.problem,
        launcher.documents,
        FORM=form_for(form.rows, form.keys, form.packed, False),
        num_warps=8,
    )
