"""The loop behind `tilewright.nn.linear_cross_entropy`: a chunk of tokens' logits, their losses, their gradients."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tilewright.core import Planner, Spec, cdiv
from tilewright.core.dtypes import compute_dtype
from tilewright.kernels import cross_entropy as kernels
from tilewright.operators.checks import in_places, require_floats
from tilewright.operators.define import Declaration, Output, SymInt, TensorLike, Written
from tilewright.operators.derivatives import reference_gradients

CHUNK_BYTES = 2**30  # of logits. Each chunk reads and writes the whole of the weight's gradient, so they are large
_FROZEN_DIVISOR = 2  # with no such gradient, a chunk needs only enough rows to keep its products busy
_TILE_ROWS = 128
# Each chunk rounds a 16-bit gradient once as it adds to it. After this many, the gradient moves into a wider total.
_MOST_ROUNDINGS = 8


class Chunks(Declaration, name="linear_cross_entropy"):
    """Returns each row's loss, then the `wanted` gradients of `(losses * factors).sum()`: for x, weight and bias.

    torch.compile sees one operator, since a graph of the loop would serve only one number of chunks.
    """

    x: TensorLike
    weight: TensorLike
    bias: TensorLike | None
    target: TensorLike
    factors: TensorLike | None
    ignored: SymInt
    cap: float | None
    smoothing: float | None
    wanted: list[bool]
    logit_scale: float | None = None

    def outputs(self) -> list[Output]:
        tensors: list[Any] = [x for x, asked in zip((self.x, self.weight, self.bias), self.wanted) if asked]
        return [Output(self.target.shape, compute_dtype(self.x.dtype)), *[Output(x.shape, x.dtype) for x in tensors]]

    def run(self) -> list[Tensor]:
        """Every product has an `out=` or is in place, which keeps autocast from it."""
        x, weight, bias, all_factors, scale = self.x, self.weight, self.bias, self.factors, self.logit_scale
        if scale is not None:  # the product applies it to the logits, and the factors to their gradient
            bias, all_factors = [None if t is None else t * scale for t in (bias, all_factors)]
        losses, *gradients = [x.new_empty(output.shape, dtype=output.dtype) for output in self.outputs()]
        grad_x, grad_weight, grad_bias = in_places(gradients, self.wanted)
        budget = CHUNK_BYTES // (_FROZEN_DIVISOR if grad_weight is None else 1)
        size = _chunk_size(len(x), len(weight) * x.itemsize, budget)
        scratch = x.new_empty(min(size, len(x)), len(weight))
        weight_total = bias_total = None
        for number, first in enumerate(range(0, len(x) or 1, size)):
            rows = slice(first, first + size)
            chunk, logits = x[rows], scratch[: len(x) - first]
            _write_logits(logits, chunk, weight, bias, scale)
            factors = None if all_factors is None else all_factors[rows]
            losses[rows] = CrossEntropy.call(logits, self.target[rows], factors, self.ignored, self.cap, self.smoothing)
            if grad_x is not None:
                torch.mm(logits, weight, out=grad_x[rows])
            if grad_weight is not None:
                restarts = number > 0 and number % _MOST_ROUNDINGS == 0 and x.dtype is not losses.dtype
                if restarts:
                    weight_total = _added(weight_total, grad_weight, losses.dtype)
                if restarts or number == 0:
                    torch.mm(logits.mT, chunk, out=grad_weight)
                else:
                    grad_weight.addmm_(logits.mT, chunk)
            if grad_bias is not None:
                bias_total = _added(bias_total, logits.sum(0, dtype=losses.dtype), losses.dtype)
        if grad_weight is not None and weight_total is not None:
            grad_weight.copy_(weight_total.add_(grad_weight))
        if grad_bias is not None and bias_total is not None:
            grad_bias.copy_(bias_total)
        return [losses, *gradients]


class CrossEntropy(Declaration, name="cross_entropy"):
    """Each row's loss. The logits are overwritten: given `factors`, with each row's gradient times its factor."""

    logits: Written
    target: TensorLike
    factors: TensorLike | None
    ignored: int
    cap: float | None
    smoothing: float | None

    def outputs(self) -> Output:
        require_floats(logits=self.logits, factors=self.factors)
        tokens, _ = self.logits.shape
        if any([x is not None and x.shape != (tokens,) for x in (self.target, self.factors)]):
            raise ValueError(f"the targets and factors must be one for each of {tokens} rows")
        return Output((tokens,), compute_dtype(self.logits.dtype))

    def plan(self, p: Planner, losses: Spec) -> None:
        kernels.launch(p, losses, *self.call.arguments_of(self))

    def reference(self) -> Tensor:
        def losses(logits: Tensor) -> Tensor:
            return plain_losses(logits, self.target, self.ignored, self.cap, self.smoothing)

        result, factors = losses(self.logits), self.factors
        self.logits[:] = torch.nan if factors is None else reference_gradients(losses, [self.logits], [factors])[0]
        return result


def plain_losses(logits: Tensor, target: Tensor, ignored: int, cap: float | None, smoothing: float | None) -> Tensor:
    logits = logits.to(compute_dtype(logits.dtype))
    logits = logits if cap is None else (logits / cap).tanh() * cap
    return F.cross_entropy(logits, target, ignore_index=ignored, reduction="none", label_smoothing=smoothing or 0)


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
