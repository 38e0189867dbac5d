"""What the quantising kernel computes from its inputs. Each prologue returns tiles that lie side by side."""

from __future__ import annotations

from typing import Any, NamedTuple

import triton
import triton.language as tl

from tilewright.kernels.gemm.row_matrices import pointers
from tilewright.kernels.gemm.scaled import SCALE_BLOCK

BLOCK = SCALE_BLOCK  # the side of a tile, so that it holds all the values that share a scale


class Source(NamedTuple):
    """Matrices to read. It starts as a RowMatrix does."""

    pointer: Any
    row_stride: Any
    column_stride: Any
    width: Any
    batch_stride: Any


class Place(NamedTuple):
    """Where a program reads. `column` counts tiles."""

    batch: Any
    rows: Any
    in_rows: Any
    column: Any


class Routed(NamedTuple):
    """For the rows of experts, whose activations are multiplied by their routing weights."""

    factors: Any  # each row's routing weight
    dots: Any  # in the backward, pointers to each row's part of that weight's gradient


@triton.jit
def _load(x: Source, at: Place, WIDTH: tl.constexpr) -> tl.tensor:
    """What lies outside reads as zero, which every activation and its gradient keep."""
    columns = at.column * WIDTH + tl.arange(0, WIDTH)[None, :]
    inside = at.in_rows[:, None] & (columns < x.width)
    return tl.load(pointers(x, at.rows[:, None], columns) + at.batch * x.batch_stride, inside, other=0)


@triton.jit
def _pre_activations(inputs: tl.tuple, at: Place, WIDTH: tl.constexpr, INTERLEAVED: tl.constexpr) -> tl.tuple:
    if INTERLEAVED:
        values = tl.split(_load(inputs[0], at, 2 * WIDTH).reshape(BLOCK, WIDTH, 2))
    else:
        values = [_load(x, at, WIDTH) for x in inputs]
    return [x.to(tl.float32) for x in values]


@triton.jit
def copy(
    inputs: tl.tuple,
    at: Place,
    routed: Routed,
    FORWARD: tl.constexpr,
    BACKWARD: tl.constexpr,
    INTERLEAVED: tl.constexpr,
) -> tl.tuple:
    return (_load(inputs[0], at, BLOCK).to(tl.float32),)


@triton.jit
def activation(
    inputs: tl.tuple,
    at: Place,
    routed: Routed,
    FORWARD: tl.constexpr,
    BACKWARD: tl.constexpr,
    INTERLEAVED: tl.constexpr,
) -> tl.tuple:
    hidden = FORWARD(*_pre_activations(inputs, at, BLOCK, INTERLEAVED))
    if routed is not None:
        hidden *= routed.factors[:, None]
    return (hidden,)


@triton.jit
def activation_backward(
    inputs: tl.tuple,  # the activation's gradient, and then the pre-activations
    at: Place,
    routed: Routed,
    FORWARD: tl.constexpr,
    BACKWARD: tl.constexpr,
    INTERLEAVED: tl.constexpr,
) -> tl.tuple:
    WIDTH: tl.constexpr = BLOCK // 2 if INTERLEAVED else BLOCK
    grad, pre = _load(inputs[0], at, WIDTH).to(tl.float32), _pre_activations(inputs[1:], at, WIDTH, INTERLEAVED)
    if routed is not None:
        tl.store(routed.dots, tl.sum(grad * FORWARD(*pre), 1))
        grad *= routed.factors[:, None]
    grads = BACKWARD(grad, *pre)
    if INTERLEAVED:
        tiles = (tl.interleave(*grads),)
    elif len(pre) == 1:
        tiles = (grads,)
    else:
        tiles = grads
    return tiles
