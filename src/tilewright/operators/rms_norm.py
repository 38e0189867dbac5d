"""`tilewright.nn.rms_norm`: the norm as language models write it, with the residual sum that comes before it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal, NamedTuple, Self, get_args

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra import libdevice

from tilewright.aten.norms import sum_affine_terms
from tilewright.core import Planner, Scalar, Spec
from tilewright.core.dtypes import compute_dtype
from tilewright.kernels import rows
from tilewright.kernels.lang import states
from tilewright.kernels.lang.casts import round_to
from tilewright.kernels.lang.math import divide
from tilewright.operators.checks import any_requires_grad, checked_sum_dtype, require_same_shape
from tilewright.operators.define import Case, Declaration, Gradients, Output, Sampler, TensorLike, like

Cast = Literal["before_weight", "after_weight"]


def rms_norm(
    x: Tensor,
    weight: Tensor | None,
    eps: float = 1e-6,
    *,
    residual: Tensor | None = None,
    offset: float = 0.0,
    cast: Cast = "before_weight",
) -> Any:
    """Compute `x * rsqrt(mean(x * x) + eps) * (offset + weight)` over the last dimension.

    The defaults are those of Llama, Mistral and Qwen. gpt-oss uses `cast="after_weight"`, and Gemma adds `offset=1.0`.

    Args:
        x: `[..., H]`. If one tensor is float64, all must be.
        weight: `[H]`. None leaves out the last factor.
        eps: Added to the mean square.
        residual: A tensor of x's shape. With it, the function normalises `x + residual` and returns
            `(normalised, x + residual)`. The sum has the same bits as in eager code.
        offset: Added to the weight.
        cast: When to round to x's dtype. With `"before_weight"`, a wider weight widens the result.

    Example:
        ```python
        x, update = torch.randn(2, 5, 32, device=device)
        normalised, x = tw.nn.rms_norm(update, torch.ones(32, device=device), residual=x)
        ```
    """
    if weight is None and offset:
        raise ValueError(f"an offset of {offset} is added to the weight, so the weight cannot be None")
    results = (UnweightedRmsNorm if weight is None else RmsNorm).call(x, weight, residual, eps, offset, cast)
    return results[0] if residual is None else tuple(results)


class Params(NamedTuple):
    width: Scalar
    eps: Scalar
    offset: Scalar
    sum_dtype: Any = None  # what the forward rounds x + residual to, if there is a residual
    normed_dtype: Any = None  # and the normalised value


@triton.jit
def sum_sq(values: tl.tuple, mask: tl.tensor, columns: tl.tensor, params: Params) -> tl.tuple:
    x, residual, _ = values
    x = x if params.sum_dtype is None else round_to(x + residual, params.sum_dtype)
    return (tl.sum(x * x, 1, keep_dims=True),)


@triton.jit
def add_rms_norm(values: tl.tuple, sums: tl.tuple, params: Params) -> tl.tuple:
    x, residual, weight = values
    x = x if params.sum_dtype is None else round_to(x + residual, params.sum_dtype)
    rstd = libdevice.rsqrt(divide(*sums, params.width) + params.eps)
    return round_to(x * rstd, params.normed_dtype) * (weight + params.offset), x


@triton.jit
def sum_sq_and_dot(values: tl.tuple, mask: tl.tensor, columns: tl.tensor, params: Params) -> tl.tuple:
    x, grad, _, weight = values
    return tl.sum(x * x, 1, keep_dims=True), tl.sum(grad * (weight + params.offset) * x, 1, keep_dims=True)


@triton.jit
def add_rms_norm_backward(values: tl.tuple, sums: tl.tuple, params: Params) -> tl.tuple:
    """Returns x's gradient, the row's rstd, and each element's term of the weight's gradient."""
    x, grad, grad_residual, weight = values
    squares, dot = sums
    rstd = libdevice.rsqrt(divide(squares, params.width) + params.eps)
    grad_normed = grad * (weight + params.offset) - x * rstd * divide(dot * rstd, params.width)
    return grad_normed * rstd + grad_residual, rstd, grad * (x * rstd)


_FORWARD = rows.RowOperator(sum_sq, states.add, add_rms_norm, start=(0,), shared=1)
_BACKWARD = rows.RowOperator(sum_sq_and_dot, states.add_pairs, add_rms_norm_backward, start=(0, 0), shared=1)


class RmsNorm(Declaration, name="rms_norm"):
    x: TensorLike
    weight: TensorLike
    residual: TensorLike | None
    eps: float
    offset: float
    cast: str

    public = "tilewright.nn.rms_norm"
    cases = (Case("rms_norm", shape=((4096, 4096), (37, 136)), has_residual=True),)

    def outputs(self) -> list[Output]:
        x, weight, residual = self.x, self.weight, self.residual
        summed = checked_sum_dtype(x, residual, weight=weight)
        if self.cast not in get_args(Cast):
            raise ValueError(f"cast must be 'before_weight' or 'after_weight', not {self.cast!r}")
        promotes = weight is not None and self.cast == "before_weight"
        normed = like(x, torch.promote_types(summed, weight.dtype) if promotes else summed)
        return [normed] if residual is None else [normed, like(x, summed)]

    def plan(self, p: Planner, *outputs: Spec) -> None:
        summed, last = outputs[-1].dtype if self.residual else self.x.dtype, len(self.x.shape) - 1
        compute = compute_dtype(summed)
        normed = summed if self.weight and self.cast == "before_weight" else compute
        roundings = map(tl.constexpr, (self.residual and summed, normed))
        inputs = [self.x, self.residual or Scalar(0, compute), self.weight or Scalar(1, compute)]
        rows.launch(p, _FORWARD, outputs, inputs, last, last, Params(*_scalars(self), *roundings))

    def differentiable_results(self) -> int:
        return 1 + any_requires_grad(self.x, self.residual)

    def save(self, normed: Tensor, summed: Tensor | None = None) -> None:
        self.x, self.residual = self.x if summed is None else summed, None

    def backward(self, needs: Any, grads: Sequence[Any], saved: list[Tensor]) -> Gradients:
        grad, grad_sum = (*grads, None)[:2]
        arguments = grad, grad_sum, self.x, self.weight, self.eps, self.offset, needs.weight
        backward = UnweightedRmsNormBackward if self.weight is None else RmsNormBackward
        grad_x, *grad_weight = [grad_sum] if grad is None else backward.call(*arguments)
        return {"x": grad_x, "residual": grad_x, "weight": grad_weight[0] if grad_weight else None}

    def reference(self) -> list[Tensor]:
        x = self.x if self.residual is None else self.x + self.residual
        wide = x.to(compute_dtype(x.dtype))
        normed = wide * (wide.square().mean(-1, keepdim=True) + self.eps).rsqrt()
        if self.weight is None:
            result = normed.to(x.dtype)
        elif self.cast == "before_weight":
            result = normed.to(x.dtype) * (self.weight + self.offset if self.offset else self.weight)
        else:
            result = (normed * (self.weight.to(wide.dtype) + self.offset)).to(x.dtype)
        return [result] if self.residual is None else [result, x]

    @classmethod
    def sample(cls, draw: Sampler) -> Self:
        x = draw.view("x", shape := draw.shape(least_rank=1), spread=draw.magnitude("x"))
        weight, residual = draw.view("weight", shape[-1:], draw.wide("weight")), draw.maybe("residual", *shape)
        eps, offset = draw.pick("eps", (1e-6, 0.5)), draw.pick("offset", (0.0, 1.0))
        return cls(x, weight, residual, eps, offset, draw.pick("cast", get_args(Cast), costly=True))


class RmsNormBackward(Declaration, name="rms_norm_backward"):
    """Measuring a row again is free while it is in registers, so the forward saves no statistic."""

    grad: TensorLike
    grad_residual: TensorLike | None
    x: TensorLike
    weight: TensorLike
    eps: float
    offset: float
    needs_weight: bool

    def outputs(self) -> list[Output]:
        RmsNorm(self.x, self.weight, self.grad_residual, self.eps, self.offset, "before_weight").outputs()
        require_same_shape(x=self.x, grad=self.grad)
        return [like(self.x), Output(self.weight.shape, self.weight.dtype)] if self.needs_weight else [like(self.x)]

    def plan(self, p: Planner, grad_x: Spec, *grad_weight: Spec) -> None:
        x, compute, last = self.x, compute_dtype(self.x.dtype), len(self.x.shape) - 1
        rstd, params = p.empty((*x.shape[:-1], 1), compute), Params(*_scalars(self))
        inputs = [x, self.grad, self.grad_residual or Scalar(0, compute), self.weight or Scalar(1, compute)]
        if not rows.launch(p, _BACKWARD, [grad_x, rstd], inputs, last, last, params, grad_weight) and grad_weight:
            sum_affine_terms(p, grad_weight, [self.grad, x, rstd], last)


class UnweightedRmsNorm(RmsNorm, name="unweighted_rms_norm"):
    """The released schemas require a weight, so calls without one have operators of their own."""

    weight: TensorLike | None

    cases = (Case("rms_norm, no weight", shape=((4, 1024, 8, 128), (3, 5, 2, 24))),)

    @classmethod
    def sample(cls, draw: Sampler) -> Self:
        return replace(super().sample(draw), weight=None, offset=0.0)


class UnweightedRmsNormBackward(RmsNormBackward, name="unweighted_rms_norm_backward"):
    weight: TensorLike | None


def _scalars(call: RmsNorm | RmsNormBackward) -> list[Scalar]:
    return [Scalar(value, compute_dtype(call.x.dtype)) for value in (call.x.shape[-1], call.eps, call.offset)]
