"""The gated RMSNorm that follows a linear attention layer, with the roundings of transformers' RMSNormGated."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, Self, get_args

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra import libdevice

from tilewright.core import Planner, Scalar, Spec
from tilewright.core.dtypes import compute_dtype
from tilewright.kernels import reduction, rows
from tilewright.kernels.lang import states
from tilewright.kernels.lang.casts import round_to
from tilewright.kernels.lang.math import divide
from tilewright.operators.checks import require_floats, require_one_compute_dtype, require_same_shape
from tilewright.operators.define import Case, Declaration, Gradients, Output, Sampler, TensorLike, like

Activation = Literal["silu", "sigmoid"]


def gated_rms_norm(x: Tensor, gate: Tensor, weight: Tensor, eps: float, *, activation: Activation = "silu") -> Tensor:
    """`weight * (x * rsqrt(mean(x * x) + eps)) * activation(gate)` over the last dimension, in x's dtype."""
    return GatedRmsNorm.call(x, gate, weight, eps, activation)


class Params(NamedTuple):
    width: Scalar
    eps: Scalar
    is_silu: Any
    normed_dtype: Any  # what the normalised value is rounded to
    weighted_dtype: Any  # and its product with the weight


@triton.jit
def _activation(gate: tl.tensor, params: Params) -> tl.tuple:
    """Returns its value and its slope."""
    sigmoid = tl.sigmoid(gate)
    if params.is_silu:
        value, slope = gate * sigmoid, sigmoid * (1 + gate * (1 - sigmoid))
    else:
        value, slope = sigmoid, sigmoid * (1 - sigmoid)
    return value, slope


@triton.jit
def _rstd(squares: tl.tensor, params: Params) -> tl.tensor:
    return libdevice.rsqrt(divide(squares, params.width) + params.eps)


@triton.jit
def sum_sq(values: tl.tuple, mask: tl.tensor, columns: tl.tensor, params: Params) -> tl.tuple:
    x, _, _ = values
    return (tl.sum(x * x, 1, keep_dims=True),)


@triton.jit
def gated_norm(values: tl.tuple, sums: tl.tuple, params: Params) -> tl.tuple:
    x, gate, weight = values
    normed = round_to(x * _rstd(sums[0], params), params.normed_dtype)
    return (round_to(normed * weight, params.weighted_dtype) * _activation(gate, params)[0],)


@triton.jit
def sum_sq_and_dot(values: tl.tuple, mask: tl.tensor, columns: tl.tensor, params: Params) -> tl.tuple:
    x, gate, grad, weight = values
    grad_normed = grad * _activation(gate, params)[0] * weight
    return tl.sum(x * x, 1, keep_dims=True), tl.sum(grad_normed * x, 1, keep_dims=True)


@triton.jit
def gated_norm_backward(values: tl.tuple, sums: tl.tuple, params: Params) -> tl.tuple:
    """Returns x's gradient, the gate's, the row's rstd, and each element's term of the weight's gradient."""
    x, gate, grad, weight = values
    squares, dot = sums
    rstd = _rstd(squares, params)
    value, slope = _activation(gate, params)
    normed = x * rstd
    grad_x = (grad * value * weight - normed * divide(dot * rstd, params.width)) * rstd
    return grad_x, grad * slope * weight * normed, rstd, grad * value * normed


@triton.jit
def weight_terms(values: tl.tuple, position: tl.tensor, params: Params) -> tl.tuple:
    x, gate, grad, rstd = values
    return (grad * _activation(gate, params)[0] * (x * rstd),)


_FORWARD = rows.RowOperator(sum_sq, states.add, gated_norm, start=(0,), shared=1)
_BACKWARD = rows.RowOperator(sum_sq_and_dot, states.add_pairs, gated_norm_backward, start=(0, 0), shared=1)
_WEIGHT_GRADIENT = reduction.Reduction(states.add, weight_terms)


class _Arguments(Declaration):
    x: TensorLike
    gate: TensorLike
    weight: TensorLike
    eps: float
    gating: str  # `verify` takes an argument named activation for one of a product

    def check(self) -> None:
        x, gate, weight = self.x, self.gate, self.weight
        require_floats(x=x, gate=gate, weight=weight)
        require_same_shape(x=x, gate=gate)
        require_one_compute_dtype(x=x, gate=gate, weight=weight)
        if not x.shape or weight.shape != x.shape[-1:]:
            raise ValueError(f"x must be [..., width] and weight [width], not {list(x.shape)} and {list(weight.shape)}")
        if self.gating not in get_args(Activation):
            raise ValueError(f"activation must be 'silu' or 'sigmoid', not {self.gating!r}")

    def params(self) -> Params:
        x = self.x
        scalars = [Scalar(value, compute_dtype(x.dtype)) for value in (x.shape[-1], self.eps)]
        constants = self.gating == "silu", x.dtype, torch.promote_types(x.dtype, self.weight.dtype)
        return Params(*scalars, *map(tl.constexpr, constants))


class GatedRmsNorm(_Arguments, name="gated_rms_norm"):
    public = "gated_rms_norm"
    cases = (Case("gated rms_norm", shape=((65536, 128), (37, 136))),)

    def outputs(self) -> Output:
        self.check()
        return like(self.x)

    def plan(self, p: Planner, out: Spec) -> None:
        last = len(self.x.shape) - 1
        rows.launch(p, _FORWARD, [out], [self.x, self.gate, self.weight], last, last, self.params())

    def backward(self, needs: Any, grads: Sequence[Any], saved: list[Tensor]) -> Gradients:
        found = GatedRmsNormBackward.call(*self.call.arguments_of(self), grads[0], needs.weight)
        return dict(zip(("x", "gate", "weight"), found))

    def reference(self) -> Tensor:
        wide = self.x.to(compute_dtype(self.x.dtype))
        normed = (wide * (wide.square().mean(-1, keepdim=True) + self.eps).rsqrt()).to(self.x.dtype)
        activation = F.silu if self.gating == "silu" else torch.sigmoid
        return (self.weight * normed * activation(self.gate.to(wide.dtype))).to(self.x.dtype)

    @classmethod
    def sample(cls, draw: Sampler) -> Self:
        x = draw.view("x", shape := draw.shape(least_rank=1), spread=draw.magnitude("x"))
        gate, weight = draw.view("gate", shape, spread=3), draw.view("weight", shape[-1:], draw.wide("weight"))
        activation = draw.pick("activation", get_args(Activation), costly=True)
        return cls(x, gate, weight, draw.pick("eps", (1e-6, 0.5)), activation)


class GatedRmsNormBackward(_Arguments, name="gated_rms_norm_backward"):
    grad: TensorLike
    needs_weight: bool

    def outputs(self) -> list[Output]:
        self.check()
        require_same_shape(x=self.x, grad=self.grad)
        return [like(self.x), like(self.gate), Output(self.weight.shape, self.weight.dtype)][: 2 + self.needs_weight]

    def plan(self, p: Planner, grad_x: Spec, grad_gate: Spec, *grad_weight: Spec) -> None:
        x, compute, last, params = self.x, compute_dtype(self.x.dtype), len(self.x.shape) - 1, self.params()
        rstd, inputs = p.empty((*x.shape[:-1], 1), compute), [x, self.gate, self.grad]
        outputs = [grad_x, grad_gate, rstd]
        summed = rows.launch(p, _BACKWARD, outputs, [*inputs, self.weight], last, last, params, grad_weight)
        if grad_weight and not summed:
            terms, zero = [*inputs, rstd], (Scalar(0, compute),)
            reduction.launch(
                p, _WEIGHT_GRADIENT, grad_weight, terms, range(last), (compute,) * 4, zero, params, any_order=True
            )
