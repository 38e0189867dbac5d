"""Which calls the Gluon kernel takes, with which tiles, and its launch."""

from __future__ import annotations

from functools import cache
from typing import Any

import torch

from tilewright.core import Planner, Scalar, Spec
from tilewright.core.sizes import maximum, minimum
from tilewright.kernels.attention.forward_kernels import Results
from tilewright.kernels.attention.launcher import L2_GROUP_BYTES, OPTIONS, Launcher
from tilewright.kernels.attention.schedule import Schedule
from tilewright.kernels.attention.tiles import padded
from tilewright.kernels.pointwise import tiling
from tilewright.kernels.pointwise.copying import copy

_ROWS, _WARPGROUP_ROWS, _STAGES = 128, 64, 2
_KEYS = {128: 128, 256: 64}  # of a tile, by the padded head size. At 64 the portable kernel is as quick
_SHARED_BYTES = 200 * 1024
# A smaller call does not repay the counter's launch, nor a tile that is half above the diagonal.
_LEAST_LENGTH, _LEAST_TILES_PER_SM = 512, 2


def takes(p: Planner, launcher: Launcher, out: Spec) -> bool:
    problem, target = launcher.problem, p.target
    (q, k, v), (scale, cap_scale) = problem[:3], problem.scales
    if not target.has_warpgroups or target.shared_bytes < _SHARED_BYTES or p.policy.batch_invariant:
        return False
    if q.dtype.itemsize != 2 or problem.mask or problem.dropout or cap_scale is not None or not scale > 0:
        return False
    if (width := padded(int(q.shape[3]))) not in _KEYS or padded(int(v.shape[3])) != width:
        return False
    batch, heads, q_len, _ = q.shape
    if minimum(q_len, k.shape[2]) < _LEAST_LENGTH or batch * heads * q_len < _LEAST_TILES_PER_SM * target.cores * _ROWS:
        return False
    return all([launcher.descriptor(x, _WARPGROUP_ROWS) for x in (q, k, v, out)])


def launch(p: Planner, launcher: Launcher, results: Results) -> None:
    from tilewright.kernels.attention.hopper import kernel, work  # importing Gluon takes a while

    problem, documents = launcher.problem, launcher.documents
    batch, kv_heads, group, q_len, kv_len = problem.sizes
    heads, tiles, width = batch * kv_heads * group, launcher.count_tiles(q_len, _ROWS), padded(int(problem.q.shape[3]))
    head_bytes = kv_len // (documents.count if documents else 1) * 2 * width * problem.k.dtype.itemsize
    l2_group = maximum(L2_GROUP_BYTES // maximum(head_bytes, 1), 1) * group
    counter, counts = p.empty((1,), torch.int32), (_WARPGROUP_ROWS, _KEYS[width], _KEYS[width])
    tiling.launch(p, copy, [counter], [Scalar(0, torch.int32)], (torch.int32,) * 2)
    p.launch(
        kernel.forward,
        (minimum(heads * tiles, min(p.target.cores, p.target.max_grid[0])),),
        tuple(map(launcher.descriptor, problem[:3], counts)),
        work.Problem(problem.sizes, *problem.band, Scalar(problem.scales[0], torch.float32)),
        results,
        Schedule(heads, tiles, minimum(l2_group, heads), documents),
        counter,
        FORM=_form(work.Form, _KEYS[width], documents is not None),
        options=OPTIONS,
    )


@cache
def _form(cls: Any, keys: int, packed: bool) -> Any:
    """Constants are told apart by identity."""
    return cls(_ROWS, keys, _STAGES, packed)
