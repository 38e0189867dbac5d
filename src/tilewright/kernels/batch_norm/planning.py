"""Plans batch norm's launches."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from tilewright.core import Planner, Scalar, Spec, cdiv
from tilewright.core.dtypes import compute_dtype
from tilewright.kernels.batch_norm import formulas, kernels, schedule, sums
from tilewright.kernels.batch_norm.tiles import Extent
from tilewright.kernels.hints import index_dtype, register_budget
from tilewright.kernels.lang.grid import launch_tiles
from tilewright.kernels.pointwise.copying import new_counters


class Pass(NamedTuple):
    """The device functions of one way to run batch norm."""

    sums: Any  # or None
    merge: Any
    load: Any
    finish: Any
    formula: Any


TRAINING = Pass(sums.moments, sums.merge_moments, formulas.load_forward, formulas.finish_training, formulas.batch_norm)
INFERENCE = Pass(None, None, formulas.load_forward, formulas.finish_inference, formulas.batch_norm)
BACKWARD = Pass(
    sums.gradient_sums, sums.merge_sums, formulas.load_backward, formulas.finish_backward, formulas.batch_norm_backward
)


def launch(p: Planner, kind: Pass, out: Spec | None, inputs: Sequence[Spec], params: Any) -> None:
    """`out` and the inputs are aligned and have one dense layout, with the channels in dimension 1."""
    x = inputs[0]
    problem = schedule.problem_of(p.target, x, len(inputs), kind.sums is not None)
    chosen = schedule.choose(p, problem)
    blocks, splits = cdiv(problem.channels, chosen.tile.channels), cdiv(problem.positions, chosen.chunk)
    extent = Extent(problem.channels, problem.plane, problem.positions, blocks, splits, chosen.chunk)
    index = index_dtype(x.numel, ())
    if index is torch.int64:  # each may fit 32 bits where its product with the channels or the splits does not
        extent = extent._replace(plane=Scalar(extent.plane, index), chunk=Scalar(extent.chunk, index))
    args, compute = (tuple(inputs), extent, params), compute_dtype(x.dtype)
    common: dict[str, Any] = {"SUMS": kind.sums, "TILE": chosen.tile, "INDEX": index}
    common |= {"num_warps": chosen.warps, "options": register_budget(p.target, chosen.registers)}
    mapping = {
        "MERGE": kind.merge,
        "LOAD": kind.load,
        "FINISH": kind.finish,
        "FORMULA": kind.formula,
        "COMPUTE": compute,
    }

    partials = None
    if kind.sums and splits > 1:
        partials = tuple([p.empty((splits, problem.channels), compute) for _ in range(2)])
        if out and chosen.chained:
            arrivals, lag = new_counters(p, blocks), splits + schedule.chain_lag(p.target)
            p.launch(
                kernels.chained, (blocks * splits + lag,), out, partials, arrivals, *args, lag, **common, **mapping
            )
            return
        launch_tiles(p, kernels.sum_splits, blocks * splits, partials, *args, **common)
        if problem.channels_last:  # its grid has one program for each SM
            p.hold_successor()
    launch_tiles(p, kernels.normalise, blocks * splits, out, partials, *args, **common, **mapping)
