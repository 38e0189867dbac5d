"""The operators behind `tilewright.nn.linear_cross_entropy`: the losses and gradients of all tokens, and of a chunk."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tilewright.core import Planner, Spec
from tilewright.core.dtypes import compute_dtype
from tilewright.kernels import cross_entropy as kernels
from tilewright.operators.checks import require_floats
from tilewright.operators.define import Declaration, Output, SymInt, TensorLike, Written
from tilewright.operators.derivatives import reference_gradients
from tilewright.operators.logit_chunks import over_chunks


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
        bias, all_factors, scale = self.bias, self.factors, self.logit_scale
        if scale is not None:  # the product applies it to the logits, and the factors to their gradient
            bias, all_factors = [None if t is None else t * scale for t in (bias, all_factors)]
        losses = self.x.new_empty(self.target.shape, dtype=compute_dtype(self.x.dtype))

        def visit(logits: Tensor, rows: slice) -> None:
            factors = None if all_factors is None else all_factors[rows]
            losses[rows] = CrossEntropy.call(logits, self.target[rows], factors, self.ignored, self.cap, self.smoothing)

        return [losses, *over_chunks(visit, self.x, self.weight, bias, self.wanted, scale)]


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
