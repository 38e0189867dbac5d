"""The loop behind the operators of a language model's head. It holds the logits of one chunk of tokens at a time."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from tilewright.core import cdiv
from tilewright.core.dtypes import compute_dtype
from tilewright.kernels.hints import to_four_bits
from tilewright.operators.checks import in_places

CHUNK_BYTES = 2**30  # of logits. Each chunk reads and writes the whole of the weight's gradient, so they are large
_FROZEN_DIVISOR = 2  # with no such gradient, a chunk needs only enough rows to keep its products busy
_TILE_ROWS = 128
# Each chunk rounds a 16-bit gradient once as it adds to it. After this many, the gradient moves into a wider total.
_MOST_ROUNDINGS = 8


def over_chunks(
    visit: Callable[[Tensor, slice], None],
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    wanted: Sequence[bool],
    scale: float | None = None,
    width: int | None = None,
) -> list[Tensor]:
    """Calls `visit(logits, rows)` with `scale * x[rows] @ weight.T + bias`, in rows that may be padded to `width`.

    Returns the `wanted` gradients, of x, weight and bias. If there are any, `visit` must turn the logits into their
    gradient. Every product has an `out=` or is in place, which keeps autocast from it.
    """
    gradients = [x.new_empty(t.shape) for t, asked in zip((x, weight, bias), wanted) if asked and t is not None]
    grad_x, grad_weight, grad_bias = in_places(gradients, wanted)
    budget, wide = CHUNK_BYTES // (_FROZEN_DIVISOR if grad_weight is None else 1), compute_dtype(x.dtype)
    size = _chunk_size(len(x), len(weight) * x.itemsize, budget)
    # The allocator would keep a new block for each new longest length, so nearby lengths ask for one size.
    scratch = x.new_empty(to_four_bits(min(size, len(x))), width or len(weight))
    weight_total = bias_total = None
    for number, first in enumerate(range(0, len(x) or 1, size)):
        rows = slice(first, first + size)
        chunk = x[rows]
        padded = scratch[: len(chunk)]
        logits = padded[:, : len(weight)] if width else padded
        _write_logits(logits, chunk, weight, bias, scale)
        visit(padded, rows)
        if grad_x is not None:
            torch.mm(logits, weight, out=grad_x[rows])
        if grad_weight is not None:
            restarts = number > 0 and number % _MOST_ROUNDINGS == 0 and x.dtype is not wide
            if restarts:
                weight_total = _added(weight_total, grad_weight, wide)
            if restarts or number == 0:
                torch.mm(logits.mT, chunk, out=grad_weight)
            else:
                grad_weight.addmm_(logits.mT, chunk)
        if grad_bias is not None:
            bias_total = _added(bias_total, logits.sum(0, dtype=wide), wide)
    if grad_weight is not None and weight_total is not None:
        grad_weight.copy_(weight_total.add_(grad_weight))
    if grad_bias is not None and bias_total is not None:
        grad_bias.copy_(bias_total)
    return gradients


def _write_logits(logits: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, scale: float | None) -> None:
    """`scale * x @ weight.T + bias`."""
    if bias is not None:
        torch.addmm(bias, x, weight.mT, alpha=1 if scale is None else scale, out=logits)
    elif scale is not None:
        logits.addmm_(x, weight.mT, beta=0, alpha=scale)
    else:
        torch.mm(x, weight.mT, out=logits)


def _added(total: Tensor | None, term: Tensor, dtype: torch.dtype) -> Tensor:
    return term.to(dtype) if total is None else total.add_(term)


def _chunk_size(tokens: int, row_bytes: int, budget: int) -> int:
    """As few chunks as fit, about equal, and in whole tiles of a product."""
    tiles, most = cdiv(tokens, _TILE_ROWS) or 1, max(budget // (row_bytes * _TILE_ROWS), 1)
    return cdiv(tiles, cdiv(tiles, most)) * _TILE_ROWS
