"""The router's kernels and their launch: each token's k best experts, their weights, and the logits' gradient."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl

from tilewright.core import Planner, Scalar, Spec, cdiv
from tilewright.kernels.gemm.row_matrices import RowMatrix
from tilewright.kernels.hints import next_power_of_2
from tilewright.kernels.lang import math as tm
from tilewright.kernels.lang.casts import cast, widen
from tilewright.kernels.lang.dependent_launch import wait_for_predecessor
from tilewright.kernels.lang.grid import capped_grid
from tilewright.kernels.lang.ordering import sort_key

MOST_EXPERTS = 1024  # one warp holds a token's logits in registers
_SMALLEST_TILE = 128


def launch(p: Planner, kernel: Any, tensors: Sequence[Spec], k: int, scale: Scalar | None, **form: Any) -> None:
    experts = tensors[0].shape[1]
    launch_over_tokens(p, kernel, tensors, next_power_of_2(experts), experts, k, scale, **form)


def launch_over_tokens(
    p: Planner, kernel: Any, tensors: Sequence[Spec], block: int, *arguments: Any, **constants: Any
) -> None:
    """The tile follows from the expert count and no stride is hinted, so a token's sums have one order in any batch."""
    tokens, rows = tensors[0].shape[0], max(_SMALLEST_TILE // block, 1)
    grid = capped_grid(p, cdiv(tokens, rows))
    matrices = [RowMatrix(x, *x.strides) for x in tensors]
    p.computes_in(torch.int64)
    p.launch(kernel, grid, *matrices, tokens, *arguments, num_warps=1, ROWS=rows, BLOCK=block, **constants)


@triton.jit
def tilewright_route(
    logits: tl.tuple,
    weights: tl.tuple,
    ids: tl.tuple,
    tokens: tl.tensor,
    experts: tl.tensor,
    k: tl.tensor,
    scale: tl.tensor,
    SIGMOID: tl.constexpr,
    RENORMALIZE: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    wait_for_predecessor(PDL)
    expert = tl.arange(0, BLOCK)[None, :]
    for first in range(tl.program_id(0) * ROWS, tokens, tl.num_programs(0) * ROWS):
        token = first + tl.arange(0, ROWS)[:, None]
        exists = (token < tokens) & (expert < experts)
        x = tl.load(address(logits, token, expert), exists, other=0)
        rank = ranks(x, exists, k)
        chosen = exists & (rank < k)
        scores = scores_of(widen(x), chosen if RENORMALIZE else exists, SIGMOID, RENORMALIZE)
        if scale is not None:
            scores *= scale
        tl.store(address(weights, token, rank), cast(scores, weights.pointer.dtype.element_ty), chosen)
        tl.store(address(ids, token, rank), expert.to(tl.int64), chosen)


@triton.jit
def tilewright_route_backward(
    logits: tl.tuple,
    grad_weights: tl.tuple,
    grad_logits: tl.tuple,
    tokens: tl.tensor,
    experts: tl.tensor,
    k: tl.tensor,
    scale: tl.tensor,
    SIGMOID: tl.constexpr,
    RENORMALIZE: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """It chooses the experts again, so callers are free to overwrite the ids and the weights."""
    wait_for_predecessor(PDL)
    expert = tl.arange(0, BLOCK)[None, :]
    for first in range(tl.program_id(0) * ROWS, tokens, tl.num_programs(0) * ROWS):
        token = first + tl.arange(0, ROWS)[:, None]
        exists = (token < tokens) & (expert < experts)
        stored = tl.load(address(logits, token, expert), exists, other=0)
        rank = ranks(stored, exists, k)
        chosen = exists & (rank < k)
        counted = chosen if RENORMALIZE or SIGMOID else exists
        x = widen(stored)
        scores = scores_of(x, counted, SIGMOID, RENORMALIZE)
        grad = tl.load(address(grad_weights, token, rank), chosen, other=0).to(x.dtype)
        if RENORMALIZE or not SIGMOID:
            # The scores sum to 1, so this shift changes nothing but keeps a sure expert's gradient from cancelling.
            grad -= tl.sum(tl.where(chosen & (rank == 0), grad, 0), 1, keep_dims=True)
            grad -= tl.sum(tl.where(counted, grad * scores, 0), 1, keep_dims=True)
        if SIGMOID:
            grad *= tm.reciprocal(1 + tl.exp(x))
        if scale is not None:
            grad *= scale
        tl.store(address(grad_logits, token, expert), cast(tl.where(counted, grad * scores, 0), stored.dtype), exists)


@triton.jit
def address(matrix: tl.tuple, row: tl.tensor, column: tl.tensor) -> tl.tensor:
    return matrix.pointer + row.to(tl.int64) * matrix.row_stride + column.to(tl.int64) * matrix.column_stride


@triton.jit
def ranks(values: tl.tensor, exists: tl.tensor, k: tl.tensor) -> tl.tensor:
    """Each value's place among its row's k largest, or BLOCK."""
    BLOCK: tl.constexpr = values.shape[1]
    HAS_SPARE_BITS: tl.constexpr = values.dtype.primitive_bitwidth == 16
    column = tl.arange(0, BLOCK)[None, :]
    keys = sort_key(values, exists, True)
    if HAS_SPARE_BITS:  # with the id in them, no keys tie and a round is one reduction
        keys = keys * BLOCK + column.to(tl.uint32)
    struck_out = tl.full((), (1 << keys.dtype.primitive_bitwidth) - 1, keys.dtype)  # no float has this key
    rank = tl.full(values.shape, BLOCK, tl.int32)
    for place in range(k):
        best = keys == tl.min(keys, 1, keep_dims=True)
        if not HAS_SPARE_BITS:
            best = column == tl.min(tl.where(best, column, BLOCK), 1, keep_dims=True)
        rank = tl.where(best, place, rank)
        keys = tl.where(best, struck_out, keys)
    return rank


@triton.jit
def scores_of(x: tl.tensor, counted: tl.tensor, SIGMOID: tl.constexpr, RENORMALIZE: tl.constexpr) -> tl.tensor:
    """Where scores are normalised, those that are counted sum to 1."""
    # A sigmoid is exp(min(x, 0)) / (1 + exp(-|x|)). In that form it can be shifted, as a softmax is, against 0 / 0.
    exponent = tl.where(counted, tl.where(x > 0, 0, x) if SIGMOID else x, -float("inf"))
    if RENORMALIZE or not SIGMOID:
        exponent -= tl.max(exponent, 1, keep_dims=True)
    scores = tl.exp(exponent)
    if SIGMOID:
        scores = tl.where(counted, tm.divide(scores, 1 + tl.exp(-tl.abs(x))), 0)
    if RENORMALIZE or not SIGMOID:
        scores = tm.divide(scores, tl.sum(scores, 1, keep_dims=True))
    return scores
