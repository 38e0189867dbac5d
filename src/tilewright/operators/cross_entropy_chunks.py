"""The loop behind `tilewright.nn.linear_cross_entropy`: a chunk of tokens' logits, their losses, their gradients."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tilewright.core import cdiv
from tilewright.core.dtypes import compute_dtype
from tilewright.operators import cross_entropy_operators as operators
from tilewright.operators.product_calls import in_places

CHUNK_BYTES = 2**30  # of logits. Each chunk reads and writes the whole of the weight's gradient, so they are large
_TILE_ROWS = 128
# Each chunk rounds a 16-bit gradient once as it adds to it. After this many, the gradient moves into a wider total.
_MOST_ROUNDINGS = 8


def losses_and_gradients(*args: Any) -> list[Tensor]:
    """torch.compile sees one operator, since a graph of the loop would serve only one number of chunks."""
    return (_opaque if torch.compiler.is_compiling() else _loop)(*args)


def _loop(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    factors: Tensor | None,
    ignored: int,
    cap: float | None,
    smoothing: float | None,
    wanted: Sequence[bool],
) -> list[Tensor]:
    """Each row's loss, then the `wanted` gradients of `(losses * factors).sum()`: for x, weight and bias.

    Every product has an `out=` or is in place, which keeps autocast from it.
    """
    losses, *gradients = _empty_results(x, weight, bias, target, wanted)
    for_x, for_weight, for_bias = in_places(gradients, wanted)
    size = _chunk_size(len(x), len(weight) * x.itemsize)
    scratch = x.new_empty(min(size, len(x)), len(weight))
    weight_total = bias_total = None
    for number, first in enumerate(range(0, len(x) or 1, size)):
        rows = slice(first, first + size)
        chunk, logits = x[rows], scratch[: len(x) - first]
        if bias is None:
            torch.mm(chunk, weight.mT, out=logits)
        else:
            torch.addmm(bias, chunk, weight.mT, out=logits)
        own_factors = None if factors is None else factors[rows]
        losses[rows] = operators.losses(logits, target[rows], own_factors, ignored, cap, smoothing)
        if for_x is not None:
            torch.mm(logits, weight, out=for_x[rows])
        if for_weight is not None:
            restarts = number > 0 and number % _MOST_ROUNDINGS == 0 and x.dtype is not losses.dtype
            if restarts:
                weight_total = _added(weight_total, for_weight, losses.dtype)
            if restarts or number == 0:
                torch.mm(logits.mT, chunk, out=for_weight)
            else:
                for_weight.addmm_(logits.mT, chunk)
        if for_bias is not None:
            bias_total = _added(bias_total, logits.sum(0, dtype=losses.dtype), losses.dtype)
    if for_weight is not None and weight_total is not None:
        for_weight.copy_(weight_total.add_(for_weight))
    if for_bias is not None and bias_total is not None:
        for_bias.copy_(bias_total)
    return [losses, *gradients]


def _added(total: Tensor | None, term: Tensor, dtype: torch.dtype) -> Tensor:
    return term.to(dtype) if total is None else total.add_(term)


def _chunk_size(tokens: int, row_bytes: int) -> int:
    """As few chunks as fit, about equal, and in whole tiles of a product."""
    tiles, most = cdiv(tokens, _TILE_ROWS) or 1, max(CHUNK_BYTES // (row_bytes * _TILE_ROWS), 1)
    return cdiv(tiles, cdiv(tiles, most)) * _TILE_ROWS


def _empty_results(x: Tensor, weight: Tensor, bias: Any, target: Tensor, *rest: Any) -> list[Tensor]:
    gradients = [tensor.new_empty(tensor.shape) for tensor, asked in zip((x, weight, bias), rest[-1]) if asked]
    return [x.new_empty(target.shape, dtype=compute_dtype(x.dtype)), *gradients]


_opaque = torch.library.custom_op("tilewright::linear_cross_entropy", _loop, mutates_args=())
_opaque.register_fake(_empty_results)
