"""Plans the convolution's launches."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import torch
import triton.language as tl

from tilewright.core import Multiple, Planner, Spec, are_multiples, cdiv
from tilewright.core.dtypes import compute_dtype
from tilewright.core.sizes import maximum
from tilewright.core.spec import ALIGNMENT
from tilewright.kernels import reduction
from tilewright.kernels.causal_conv import kernels
from tilewright.kernels.causal_conv.kernels import Inputs, View
from tilewright.kernels.hints import ONE, ZERO, moving_strides, needs_int64
from tilewright.kernels.lang.grid import launch_tiles
from tilewright.kernels.pointwise.copying import contiguous, copy_bits

MAX_TAPS = 8  # so that the longest walk, and the inputs before it, fit a 64-bit mask
_FLOATS = {torch.float16: tl.float16, torch.bfloat16: tl.bfloat16, torch.float32: tl.float32, torch.float64: tl.float64}
_OPTIONS = (("enable_reflect_ftz", True),)  # only the fast sigmoid is affected, which then takes four instructions


class Tile(NamedTuple):
    walk: int  # tokens
    step: int  # tokens that are loaded together
    per_thread: int  # channels
    warps: int


_TILES = {"forward": Tile(32, 8, 4, 4), "backward": Tile(56, 8, 4, 2), "update": Tile(1, 1, 1, 4)}


@dataclass(frozen=True)
class Form:
    """What a binary knows of its call."""

    lag: int
    run: int
    step: int
    channels: int
    silu: bool
    packed: bool
    compute: tl.dtype
    rounding: tl.dtype  # of the sum before the activation, as when the two are separate operators
    index: tl.dtype


_form = cache(Form)  # constants are told apart by identity


class ConvProblem(NamedTuple):
    x: Spec
    weight: Spec
    bias: Spec | None
    silu: bool
    state: Spec | None = None  # its last tokens come before x
    cu_seqlens: Spec | None = None
    seq_idx: Spec | None = None

    @property
    def lag(self) -> int:
        return int(self.weight.shape[1]) - 1


def forward(p: Planner, problem: ConvProblem, out: Spec) -> None:
    tile = _TILES["forward"]
    runs, problem = cdiv(out.shape[2], tile.walk), problem._replace(x=_by_token(p, problem.x))
    with _writing_by_token(p, out) as written:
        _launch(p, kernels.tilewright_causal_conv, problem, tile, tile.walk, runs, [written], runs)


def update(p: Planner, problem: ConvProblem, state: Spec, out: Spec) -> None:
    _launch(
        p,
        kernels.tilewright_causal_conv_update,
        problem,
        _TILES["update"],
        0,
        1,
        [out, state],
        KEPT=int(state.shape[2]),
    )


def backward(
    p: Planner, problem: ConvProblem, grad: Spec, grad_x: Spec, grad_before: Spec | None, sums: Spec | None
) -> None:
    """`sums` is [channels, taps] for the weight's gradient, with a last column for the bias's if there is a bias."""
    (batch, channels, length), tile = grad.shape, _TILES["backward"]
    run, compute = tile.walk - problem.lag, compute_dtype(grad.dtype)
    runs, problem = maximum(cdiv(length, run), 1), problem._replace(x=_by_token(p, problem.x))
    partials = sums and p.empty((batch * runs, *sums.shape), compute, (sums.numel, 1, channels))
    with _writing_by_token(p, grad_x) as written:
        tensors = [_by_token(p, grad), written, grad_before, partials]
        _launch(p, kernels.tilewright_causal_conv_backward, problem, tile, run, runs, tensors, runs)
    if sums and partials:
        reduction.sum_partials(p, sums, partials, [0])


def _launch(
    p: Planner,
    kernel: Any,
    problem: ConvProblem,
    tile: Tile,
    run: int,
    runs: int,
    tensors: Sequence[Spec | None],
    *args: Any,
    **constants: Any,
) -> None:
    x, weight, bias, silu, state, cu_seqlens, seq_idx = problem
    (batch, channels, length), lag = x.shape, problem.lag
    vector = ALIGNMENT // x.dtype.itemsize if are_multiples(ALIGNMENT // x.dtype.itemsize, channels) else 1
    inputs = Inputs(
        _view(x),
        View(weight, (ZERO, *weight.strides)),
        bias and View(bias, (ZERO, *bias.strides, ZERO)),
        _view(state.narrow(2, int(state.shape[2]) - lag, lag)) if state else None,
        cu_seqlens and contiguous(p, cu_seqlens),
        seq_idx and View(seq_idx, (seq_idx.strides[0], ZERO, seq_idx.strides[1])),
        cu_seqlens and cu_seqlens.shape[0],
        Multiple(channels, vector),
        length,
    )
    block = tile.per_thread * tile.warps * p.target.warp_size
    index = tl.int64 if needs_int64(*[t for t in (x, weight, state, seq_idx, *tensors) if t]) else tl.int32
    dtypes = _FLOATS[compute_dtype(x.dtype)], _FLOATS[torch.promote_types(x.dtype, weight.dtype)], index
    form = _form(lag, run, tile.step, block, silu, bool(cu_seqlens or seq_idx), *dtypes)
    tiles, views = batch * runs * cdiv(channels, block), [t and _view(t) for t in tensors]
    launch_tiles(
        p, kernel, tiles, inputs, *views, *args, FORM=form, num_warps=tile.warps, options=_OPTIONS, **constants
    )


def _view(x: Spec) -> View:
    batch, channel, token = moving_strides(x)
    vector = ALIGNMENT // x.dtype.itemsize
    if x.aligned and channel == 1 and are_multiples(vector, batch, token):
        return View(x, Multiple((batch, ONE, token), vector))
    return View(x, (batch, channel, token))


def _suits_the_kernels(x: Spec) -> bool:
    """Neighbouring threads take neighbouring channels, which must then be neighbours in memory."""
    return x.strides[1] <= 1 or x.shape[1] == 1 or x.shape[2] <= 1


def _empty_by_token(p: Planner, x: Spec) -> Spec:
    _, channels, length = x.shape
    return p.empty(x.shape, x.dtype, (channels * length, 1, channels))


def _by_token(p: Planner, x: Spec) -> Spec:
    return x if _suits_the_kernels(x) else copy_bits(p, _empty_by_token(p, x), x)


@contextmanager
def _writing_by_token(p: Planner, out: Spec) -> Iterator[Spec]:
    written = out if _suits_the_kernels(out) else _empty_by_token(p, out)
    yield written
    if written is not out:
        copy_bits(p, out, written)
