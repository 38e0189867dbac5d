"""`tilewright.nn.layer_norm`: the norm with the residual sum that comes before it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import triton
import triton.language as tl
from torch import Tensor

from tilewright.aten import norms
from tilewright.core import Planner, Scalar, Spec
from tilewright.core.dtypes import compute_dtype
from tilewright.kernels import rows
from tilewright.kernels.hints import ONE, ZERO
from tilewright.kernels.lang import states
from tilewright.kernels.lang.casts import round_to
from tilewright.operators.checks import any_requires_grad, checked_sum_dtype, require_same_shape
from tilewright.operators.define import Case, Declaration, Gradients, Output, Sampler, TensorLike, like


def layer_norm(
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    residual: Tensor | None = None,
) -> Any:
    """Compute `F.layer_norm` over the last dimension.

    With a `residual`, it normalises `x + residual` and returns `(normalised, x + residual)`.

    The result has the dtype of x, or of the sum, so a 16-bit x may have a float32 weight and bias. That holds under
    autocast too, where `F.layer_norm` on a GPU returns float32.
    """
    results = LayerNorm.call(x, weight, bias, residual, eps)
    return results[0] if residual is None else tuple(results)


def add_layer_norm(x: Tensor, residual: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float) -> Tensor:
    """`layer_norm(x + residual)`, for post-norm models. The sum is written only if a backward needs it."""
    return AddLayerNorm.call(x, weight, bias, residual, eps, False)[0]


class Params(NamedTuple):
    """The functions of aten/norms.py read all but `sum_dtype`."""

    width: Scalar
    eps: Scalar
    refine_mean: Any
    sum_dtype: Any = None  # what the forward rounds x + residual to, if there is a residual
    centred: Any = ONE
    first_affine: Any = ZERO


@triton.jit
def _summed(x: tl.tensor, residual: tl.tensor, params: Params) -> tl.tensor:
    return x if params.sum_dtype is None else round_to(x + residual, params.sum_dtype)


@triton.jit
def moments_of_sum(values: tl.tuple, mask: tl.tensor, columns: tl.tensor, params: Params) -> tl.tuple:
    x, residual, weight, bias = values
    return norms.row_moments((_summed(x, residual, params), weight, bias), mask, columns, params)


@triton.jit
def residual_layer_norm(values: tl.tuple, moments: tl.tuple, params: Params) -> tl.tuple:
    x, residual, weight, bias = values
    x = _summed(x, residual, params)
    return norms.layer_norm((x, weight, bias), moments, params)[0], x


@triton.jit
def moments_and_dot(values: tl.tuple, mask: tl.tensor, columns: tl.tensor, params: Params) -> tl.tuple:
    """Returns x's moments, and the sums of `grad * weight` alone and times `x - mean`."""
    x, grad, _, weight = values
    count, mean, m2 = norms.row_moments((x, weight, weight), mask, columns, params)
    total, dot = norms.sum_and_dot((grad, x, mean, 1.0, weight), mask, columns, params)
    return count, mean, m2, total, dot


@triton.jit
def _merge(
    count_a: tl.tensor,
    mean_a: tl.tensor,
    m2_a: tl.tensor,
    total_a: tl.tensor,
    dot_a: tl.tensor,
    count_b: tl.tensor,
    mean_b: tl.tensor,
    m2_b: tl.tensor,
    total_b: tl.tensor,
    dot_b: tl.tensor,
) -> tl.tuple:
    """Each part's dot product moves from its own mean to the joint one."""
    count, mean, m2 = states.welford(count_a, mean_a, m2_a, count_b, mean_b, m2_b)
    return count, mean, m2, total_a + total_b, dot_a + dot_b + total_a * (mean_a - mean) + total_b * (mean_b - mean)


@triton.jit
def residual_layer_norm_backward(values: tl.tuple, statistics: tl.tuple, params: Params) -> tl.tuple:
    """Returns x's gradient, the row's rstd and mean, and each element's terms of the weight's and bias's gradients."""
    x, grad, grad_residual, weight = values
    count, mean, m2, total, dot = statistics
    rstd = norms.layer_norm((x, weight, weight), (count, mean, m2), params)[2]
    results = norms.norm_backward((grad, x, mean, rstd, weight), (total, dot * rstd), params)
    return (results[0] + grad_residual, rstd, mean) + results[1:]


_FORWARD = rows.RowOperator(moments_of_sum, states.welford, residual_layer_norm, start=(0,) * 3, shared=2)
_BACKWARD = rows.RowOperator(moments_and_dot, _merge, residual_layer_norm_backward, start=(0,) * 5, shared=1)


class LayerNorm(Declaration, name="layer_norm", accumulates=True):
    x: TensorLike
    weight: TensorLike | None
    bias: TensorLike | None
    residual: TensorLike | None
    eps: float

    public = "tilewright.nn.layer_norm"
    cases = (
        Case("layer_norm", shape=((16384, 1024), (37, 136)), has_weight=True, has_bias=True, has_residual=True),
        Case("layer_norm, long rows", shape=((2, 2**17), (2, 70_001))),
    )

    def outputs(self) -> list[Output]:
        summed = checked_sum_dtype(self.x, self.residual, weight=self.weight, bias=self.bias)
        return [like(self.x, summed)] * (1 if self.residual is None else 2)

    def plan(self, p: Planner, *outputs: Spec) -> None:
        summed, last = outputs[0].dtype, len(self.x.shape) - 1
        zero, one = (Scalar(value, compute_dtype(summed)) for value in (0, 1))
        inputs = [self.x, self.residual or zero, self.weight or one, self.bias or zero]
        params = _params(outputs[0], self.eps)._replace(sum_dtype=tl.constexpr(self.residual and summed))
        rows.launch(p, _FORWARD, outputs, inputs, last, last, params)

    def differentiable_results(self) -> int:
        return 1 + any_requires_grad(self.x, self.residual)

    def save(self, normed: Tensor, summed: Tensor | None = None) -> None:
        self.x, self.residual = self.x if summed is None else summed, None

    def backward(self, needs: Any, grads: Sequence[Any], saved: list[Tensor]) -> Gradients:
        grad, grad_sum = (*grads, None)[:2]
        if grad is None:
            return {"x": grad_sum, "residual": grad_sum, "weight": None, "bias": None}
        bias = self.bias if needs.bias else None
        found = LayerNormBackward.call(grad, grad_sum, self.x, self.weight, bias, self.eps, needs.weight)
        return {"x": found[0], "residual": found[0], "weight": found[1] if needs.weight else None, "bias": found[-1]}

    def reference(self) -> list[Tensor]:
        x = self.x if self.residual is None else self.x + self.residual
        wide = x.to(compute_dtype(x.dtype))
        centred = wide - wide.mean(-1, keepdim=True)
        result = centred * (centred.square().mean(-1, keepdim=True) + self.eps).rsqrt()
        result = result if self.weight is None else result * self.weight
        result = (result if self.bias is None else result + self.bias).to(x.dtype)
        return [result] if self.residual is None else [result, x]

    @classmethod
    def sample(cls, draw: Sampler) -> Self:
        x, weight, bias, eps = _sample(draw)
        return cls(x, weight, bias, draw.maybe("residual", *x.shape), eps)


class AddLayerNorm(LayerNorm, name="add_layer_norm", accumulates=True):
    residual: TensorLike
    keep: bool  # return the sum too

    cases = (
        Case("add_layer_norm", shape=((4096, 768), (37, 136)), has_weight=True, has_bias=True),
        Case("add_layer_norm, no sum", trains=False, shape=((4096, 768), (37, 136)), has_weight=True),
    )

    def outputs(self) -> list[Output]:
        return super().outputs()[: 1 + self.keep]

    def save(self, normed: Tensor, summed: Tensor) -> Sequence[Tensor]:  # type: ignore[override]
        self.x = self.residual = None
        return (summed,)

    def backward(self, needs: Any, grads: Sequence[Any], saved: list[Tensor]) -> Gradients:
        self.x = saved[0]
        return super().backward(needs, grads[:1], saved)

    def reference(self) -> list[Tensor]:
        return super().reference()[:1]

    @classmethod
    def sample(cls, draw: Sampler) -> Self:
        x, weight, bias, eps = _sample(draw)
        return cls(x, weight, bias, draw.view("residual", x.shape, draw.wide("residual")), eps, False)


class LayerNormBackward(Declaration, name="layer_norm_backward"):
    """It measures each row again while the row is in registers, so the forward allocates no statistic."""

    grad: TensorLike
    grad_residual: TensorLike | None
    x: TensorLike
    weight: TensorLike | None
    bias: TensorLike | None  # given only if its gradient is wanted
    eps: float
    needs_weight: bool

    def outputs(self) -> list[Output]:
        checked_sum_dtype(self.x, self.grad_residual, weight=self.weight, bias=self.bias)
        require_same_shape(x=self.x, grad=self.grad)
        affine = [t for t in (self.weight if self.needs_weight else None, self.bias) if t is not None]
        return [like(self.x), *[Output(t.shape, t.dtype) for t in affine]]

    def plan(self, p: Planner, grad_x: Spec, *sums: Spec) -> None:
        x, compute, last = self.x, compute_dtype(self.x.dtype), len(self.x.shape) - 1
        statistics = [p.empty((*x.shape[:-1], 1), compute) for _ in range(2)]
        inputs = [x, self.grad, self.grad_residual or Scalar(0, compute), self.weight or Scalar(1, compute)]
        params = _params(x, self.eps)._replace(first_affine=ZERO if self.needs_weight else ONE)
        if not rows.launch(p, _BACKWARD, [grad_x, *statistics], inputs, last, last, params, sums) and sums:
            norms.sum_affine_terms(p, sums, [self.grad, x, *statistics], last, params.first_affine)


def _params(summed: Spec, eps: float) -> Params:
    width, compute = summed.shape[-1], compute_dtype(summed.dtype)
    return Params(Scalar(width, compute), Scalar(eps, compute), norms.refines_mean(width, summed.dtype))


def _sample(draw: Sampler) -> tuple[Tensor, Tensor | None, Tensor | None, float]:
    x = draw.view("x", draw.shape(least_rank=1), spread=draw.magnitude("x"))
    weight, bias = [draw.maybe(name, x.shape[-1], dtype=draw.wide("affine")) for name in ("weight", "bias")]
    return x, weight, bias, draw.pick("eps", (1e-5, 0.5))
