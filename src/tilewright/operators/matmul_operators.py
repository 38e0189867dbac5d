"""The operators behind `tilewright.matmul` without groups."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import zip_longest
from typing import Any, Self

import torch
from torch import Tensor

from tilewright.core import Planner, Scalar, Spec
from tilewright.core.dtypes import FLOATS, FP8, short_name
from tilewright.core.layout import broadcasts_to, may_overlap_itself
from tilewright.kernels import gemm
from tilewright.kernels.gemm import activations, gates
from tilewright.kernels.gemm.folding import fold
from tilewright.kernels.gemm.matrices import transposed
from tilewright.kernels.gemm.problem import default_out_dtype
from tilewright.kernels.pointwise.copying import copy_bits
from tilewright.operators.activations import plain_activation, require_backward, sample_activation
from tilewright.operators.checks import described
from tilewright.operators.define import (
    PRODUCT,
    Case,
    Declaration,
    Gradients,
    Output,
    Sampler,
    ScalarLike,
    TensorLike,
    WrittenList,
)
from tilewright.operators.pins import pins_from_text


class Product(Declaration):
    """What the operator that allocates its result shares with the one that is given it."""

    x: TensorLike
    w: TensorLike
    bias: TensorLike | None
    x_scale: TensorLike | None
    w_scale: TensorLike | None
    scale: ScalarLike | None
    activation: str | None
    interleaved: bool
    out_dtype: torch.dtype | None
    pins: str | None

    public = "tilewright.matmul"

    @property
    def gated(self) -> bool:
        return self.activation is not None and activations.named(self.activation).gated

    def result_dtype(self) -> torch.dtype:
        """Raises if the dtypes do not go together."""
        x, w = self.x.dtype, self.w.dtype
        if not ((x is w and x in FLOATS) or (x in FP8 and w in FP8)):
            raise ValueError(
                f"x is {short_name(x)} and w is {short_name(w)}; they must share a float dtype, or both be fp8"
            )
        result = self.out_dtype or default_out_dtype(x)
        if result not in FLOATS:
            raise ValueError(f"out_dtype must be a float of 16 to 64 bits, not {short_name(result)}")
        if self.bias is not None and self.bias.dtype not in (allowed := {x, result, torch.float32} - FP8):
            choices = " or ".join(sorted(map(short_name, allowed)))
            raise ValueError(f"bias is {short_name(self.bias.dtype)}; with {short_name(x)} x it must be {choices}")
        for name, scale in (("x_scale", self.x_scale), ("w_scale", self.w_scale)):
            if scale is not None and x not in FP8:
                raise ValueError(f"{name} is for fp8 operands, and x is {short_name(x)}")
            if scale is not None and scale.dtype is not torch.float32:
                raise ValueError(f"{name} must be float32, not {short_name(scale.dtype)}")
        return result

    def shapes(self) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
        """The product's, and the result's. Raises if the shapes do not go together."""
        x, w = tuple(self.x.shape), tuple(self.w.shape)
        if len(x) < 1 or len(w) < 2 or x[-1] != w[-2]:
            raise ValueError(f"x {list(x)} and w {list(w)} cannot be multiplied; they must be [..., K] and [..., K, N]")
        pairs = zip_longest(x[:-2][::-1], w[:-2][::-1], fillvalue=1)
        batch = tuple([theirs if ours == 1 else ours for ours, theirs in pairs])[::-1]
        if not broadcasts_to(w[:-2], batch):
            raise ValueError(f"the batch dimensions of x {list(x)} and w {list(w)} do not broadcast")
        leading, n = batch + x[-2:-1], w[-1]
        per_column = (*batch, *[1] * len(x[-2:-1]), n)
        for name, whole in (("bias", (*leading, n)), ("x_scale", (*leading, 1)), ("w_scale", per_column)):
            if (tensor := getattr(self, name)) is not None and not broadcasts_to(tensor.shape, whole):
                raise ValueError(
                    f"{name} {list(tensor.shape)} does not broadcast to {list(whole)}, for x {list(x)} and w {list(w)}"
                )
        if self.interleaved and not self.gated:
            raise ValueError("interleaved=True needs a gated activation")
        if self.gated and n % 2:
            raise ValueError(f"a gated activation needs an even number of columns, and w is {list(w)}")
        return (*leading, n), (*leading, n // 2 if self.gated else n)

    def launch(self, p: Planner, result: Spec, kept: Spec | None = None) -> None:
        pins = gemm.as_pins(None, pins_from_text(self.pins))
        for operand in (self.x, self.w):
            if operand.dtype in FP8 - p.target.gemm.fp8_dtypes:
                raise ValueError(f"{p.target.name} cannot multiply {short_name(operand.dtype)}")
        if not result.numel:
            return

        w = self.w if len(self.x.shape) == 1 else _unsqueezed(self.w, -2)  # the same matrix for each of x's rows
        extras = [x and (x if x.shape else _unsqueezed(x, 0)) for x in (self.bias, self.x_scale, self.w_scale)]
        folding = fold(result.shape[:-1], w, [result, self.x, *filter(None, extras)])
        x, w = folding.read(p, self.x), folding.read_matrices(p, w)
        bias, *scales = [extra and folding.read(p, extra) for extra in extras]
        factors: list[Spec | Scalar] = list(filter(None, scales))
        if self.scale:
            factors.append(Scalar(self.scale, torch.float64 if x.dtype is torch.float64 else torch.float32))

        groups = gates.group_parts([factors, [bias] if bias else []], self.gated, self.interleaved)
        weights = gates.weight_parts(transposed(w), self.gated, self.interleaved)
        epilogue = gemm.Epilogue(gemm.affine, groups, self.activation and activations.named(self.activation).forward)

        destination = result if folding.view(result) else p.empty(result.shape, result.dtype)
        outputs = [folding.read(p, destination), *(gates.parts(folding.read(p, kept), self.gated) if kept else ())]
        gemm.launch(p, outputs, x, weights, epilogue, pins=pins)
        if destination is not result:
            copy_bits(p, result, destination)

    def formula(self) -> Tensor:
        x, w = [operand.float() if operand.dtype in FP8 else operand for operand in (self.x, self.w)]
        product = x @ w
        for factor in (self.scale, self.x_scale, self.w_scale):
            product = product if factor is None else product * factor
        result = plain_activation(
            product if self.bias is None else product + self.bias, self.activation, self.interleaved
        )
        return result.to(self.out_dtype or default_out_dtype(self.x.dtype))

    @staticmethod
    def sample_arguments(draw: Sampler) -> tuple[Any, ...]:
        """Every sum is scaled to come out near 1."""
        activation, interleaved, parts = sample_activation(draw, None)
        batch, m, k, n = draw.size("batch", 3), draw.size("m"), draw.side("k"), parts * draw.side("n")
        if not draw.trains and draw.flag("fp8", usually=0.6) and draw.fp8:
            x, w = draw.view("x", (m, k), draw.fp8), draw.weights("w", n, k, dtype=draw.fp8).mT
            shapes = {"x_scale": (m, 1), "w_scale": (n,)}
            scales = [draw.view(x, draw.pick(x, (shapes[x], ()), costly=True), torch.float32) for x in shapes]
            return x, w, None, *scales, None, activation, interleaved, torch.bfloat16, None
        x_rank, w_rank = draw.pick("ranks", ((2, 2), (3, 2), (3, 3), (1, 2)), costly=True)
        x, w = draw.view("x", (batch, m, k)[-x_rank:]), draw.weights("w", *(batch, n, k)[-w_rank:]).mT
        bias = draw.maybe("bias", n, dtype=draw.wide("bias"))
        scale = draw.pick("scale", (0.5, -1.5, 0.1, 0.0)) if draw.flag("scaled") else None
        return x, w, bias, None, None, scale, activation, interleaved, draw.wide("result"), None


def _case(name: str, m: Any, n: Any, k: Any, **rest: Any) -> Case:
    return Case(name, trains=False, m=m, n=n, k=k, **rest)


class Matmul(Product, name="matmul", **PRODUCT):
    keep: bool  # also return the pre-activations: gates first, whatever `interleaved` says

    twice_differentiable = True
    cases = (
        _case("256 cubed", (256, 37), (256, 131), (256, 67), tuned=True),
        _case("4096 cubed", (4096, 263), (4096, 272), (4096, 136), tuned=True),
        _case("16 rows", (16, 13), (4096, 131), (4096, 136), tuned=True),
        _case("split K", (64, 37), (64, 40), (2**15, 4104), tuned=True),
        _case("gated product", (4096, 67), (4096, 35), (4096, 37), tuned=True, activation="swiglu"),
        _case("fp8", (4096, 67), (4096, 144), (4096, 208), tuned=True, fp8=True),
        _case("one row", 1, (4096, 131), (4096, 1032)),
        _case("float32", (4096, 67), (4096, 35), (4096, 37), dtype=torch.float32),
        _case("pointer product", 67, 131, 37, pins={"is_persistent": False}),
        _case("persistent product", 263, 136, 136, pins={"is_persistent": True}, activation="swiglu"),
        _case("split product", 37, 40, 4104, pins={"split_k": 3}),
    )

    def outputs(self) -> list[Output]:
        dtype, (product, result) = self.result_dtype(), self.shapes()
        return [Output(result, dtype), Output(product, dtype)][: 1 + self.keep]

    plan = Product.launch

    def keeps(self) -> bool:
        return self.activation is not None

    def save(self, result: Tensor, *kept: Tensor) -> Sequence[Tensor]:
        x, w = self.x, self.w
        self.x_shape, self.w_shape, self.w_by_columns = x.shape, w.shape, bool(w.stride(-1) != 1)
        self.bias_shape = None if self.bias is None else self.bias.shape
        self.quantised = x.dtype in FP8
        self.dtype = result.dtype if self.quantised else x.dtype
        self.x, self.w = x if w.requires_grad else None, w if x.requires_grad else None
        self.bias = self.x_scale = self.w_scale = None
        return kept

    def backward(self, needs: Any, grads: Sequence[Any], saved: list[Tensor]) -> Gradients:
        if self.quantised and (needs.x or needs.w or needs.x_scale or needs.w_scale):
            raise RuntimeError("tilewright.matmul has no gradient for fp8 operands or their scales; detach them")
        grad, x = grads[0], self.x
        if self.activation:
            require_backward(self.public, self.activation)
            grad = ActivationBackward.call(grad, saved.pop(), self.activation, self.interleaved, self.dtype)
        found = {"bias": grad.sum_to_size(self.bias_shape) if needs.bias else None}
        grad = grad.to(self.dtype)
        if len(self.x_shape) == 1:
            grad, x = grad.unsqueeze(-2), None if x is None else x.unsqueeze(0)
        if needs.x:
            found["x"] = self._scaled_product(grad, self.w.mT).sum_to_size(self.x_shape)
        if needs.w:
            if len(self.w_shape) == 2:  # the product itself then sums over the batch
                grad, x = grad.flatten(0, -2), x.flatten(0, -2)
            # In w's own layout, or autograd would copy it into that.
            grad_w = self._scaled_product(grad.mT, x).mT if self.w_by_columns else self._scaled_product(x.mT, grad)
            found["w"] = grad_w.sum_to_size(self.w_shape)
        return found

    def _scaled_product(self, x: Tensor, w: Tensor) -> Tensor:
        return Matmul.call(x, w, None, None, None, self.scale, None, False, None, None, False)[0]

    def reference(self) -> list[Tensor]:
        return [self.formula()]

    @classmethod
    def sample(cls, draw: Sampler) -> Self:
        return cls(*cls.sample_arguments(draw), keep=False)  # type: ignore[misc]


class MatmulOut(Product, name="matmul_out", **PRODUCT):
    # A list of one, because the native module counts writes to those for autograd, and nothing does for a tensor.
    out: WrittenList

    def outputs(self) -> None:
        check_out(self.out[0], self.shapes()[1], self.result_dtype())

    def plan(self, p: Planner) -> None:
        (out,) = self.out
        if may_overlap_itself(out):
            raise ValueError(f"out's elements overlap each other: it is {list(out.shape)} with strides {out.strides}")
        self.launch(p, out)

    def reference(self) -> None:
        self.out[0].copy_(self.formula())

    @classmethod
    def sample(cls, draw: Sampler) -> Self:
        product = Product(*(arguments := cls.sample_arguments(draw)))
        return cls(*arguments, out=[draw.output("out", product.shapes()[1], product.result_dtype())])  # type: ignore[misc]


class ActivationBackward(Declaration, name="activation_backward"):
    grad: TensorLike
    kept: TensorLike
    activation: str
    interleaved: bool
    dtype: torch.dtype

    def outputs(self) -> Output:
        return Output(self.kept.shape, self.dtype)

    def plan(self, p: Planner, out: Spec) -> None:
        activation = activations.named(self.activation)
        if self.grad.shape != (shape := gates.parts(self.kept, activation.gated)[0].shape):
            raise ValueError(f"the gradient is {list(self.grad.shape)}, and the result was {list(shape)}")
        gates.pre_activation_gradient(p, activation, out, self.grad, self.kept, self.interleaved)


def check_out(out: Any, shape: Sequence[Any], dtype: torch.dtype) -> None:
    if tuple(out.shape) != tuple(shape) or out.dtype is not dtype:
        raise ValueError(f"out is {described(out)}, and the result is {short_name(dtype)} {list(shape)}")


def _unsqueezed(x: Spec, dim: int) -> Spec:
    return x._replace(shape=(*x.shape[:dim], 1, *x.shape[dim:]), strides=(*x.strides[:dim], 0, *x.strides[dim:]))
