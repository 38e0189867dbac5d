"""Linear layers whose weights are packed."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from tilewright.core import Planner, Spec
from tilewright.core.dtypes import UP_TO_FLOAT32
from tilewright.kernels import gemm
from tilewright.kernels.gemm.folding import Folding
from tilewright.kernels.gemm.matrices import as_matrices
from tilewright.kernels.gemm.unpack import unpack_into
from tilewright.operators.activations import GATED
from tilewright.operators.checks import autocast, described
from tilewright.operators.define import PRODUCT, Case, Declaration, Gradients, Output, Sampler, TensorLike
from tilewright.operators.packed_samples import FORMAT_UNITS, sample_packed
from tilewright.operators.packed_weight import PackedWeight, as_given, blocking_of, gemm_operand
from tilewright.operators.projections import plan_projections
from tilewright.operators.tape import taped


def packed_linear(x: Tensor, weight: PackedWeight, bias: Tensor | None = None) -> Tensor:
    """`F.linear`, with gradients for x and the bias."""
    x, bias = autocast(x), autocast(bias)
    if weight.order is not None:
        x = taped(torch.index_select, x, -1, weight.order)
    return PackedProduct.call(x, *weight.parts, bias, False)


def packed_project(
    x: Tensor, weights: Sequence[PackedWeight], addends: Sequence[Tensor | None], gate: str | None = None
) -> list[Tensor]:
    """Each `x @ weight.T + addend`, or with a `gate` their one result. There are no gradients."""
    values, scales, outer_scales, (order, *orders) = map(list, zip(*weights))
    if any([other is not order for other in orders]) or (gate and _bits(values[0]) != _bits(values[1])):
        results = [packed_project(x, [weight], [addend])[0] for weight, addend in zip(weights, addends)]
        return [GATED[gate](*results)] if gate else results
    rows = x if order is None else x.index_select(-1, order)
    return PackedProject.call(rows, values, scales, outer_scales, list(addends), gate)


def unpack(weight: PackedWeight, dtype: torch.dtype) -> Tensor:
    """What `weight.dequantize` gives, without its temporaries."""
    dense = Unpack.call(*weight.parts, dtype)
    return dense if weight.order is None else torch.empty_like(dense).index_copy_(-1, weight.order.long(), dense)


def _bits(values: Any) -> int:
    return 8 if values.dtype.is_floating_point else 4


def _checked_sides(x: Any, values: Any, scales: Any, outer_scales: Any) -> tuple[Any, ...]:
    if len(shape := blocking_of(values, scales, outer_scales).shape) != 2:
        raise ValueError(f"a linear layer's packed weight is one matrix, not {list(shape)}")
    if x.dtype not in UP_TO_FLOAT32 or not x.shape:
        raise ValueError(f"a packed weight multiplies rows of bfloat16, float16 or float32, not {described(x)}")
    return shape


def sample_layer(draw: Sampler, unit: int = 0) -> tuple[str, int, int]:
    """A format, N and K."""
    draw.limit_dtypes(UP_TO_FLOAT32)
    form = draw.pick("format", tuple(FORMAT_UNITS), costly=True)
    return form, draw.side("n") or 1, draw.side("k", unit or FORMAT_UNITS[form]) or 32


def _cases(name: str, **sizes: Any) -> list[Case]:
    options: dict[str, Any] = {"INT4": {"has_zeros": True}, "NF4": {"nested": True, "group": 64}}
    return [Case(f"{name}, {form}", format=form, **options.get(form, {}), **sizes) for form in FORMAT_UNITS]


class Unpack(Declaration, name="unpack"):
    values: TensorLike
    scales: TensorLike
    outer_scales: TensorLike | None
    dtype: torch.dtype

    cases = tuple(_cases("unpack", trains=False, n=(4096, 37), k=(4096, 640)))

    def outputs(self) -> Output:
        if self.dtype not in UP_TO_FLOAT32:
            raise ValueError(f"packed weights unpack to bfloat16, float16 or float32, not {self.dtype}")
        if len(shape := blocking_of(self.values, self.scales, self.outer_scales).shape) > 3:
            raise ValueError(f"packed weights are a matrix, or one for each expert, not {list(shape)}")
        return Output(shape, self.dtype)

    def plan(self, p: Planner, out: Spec) -> None:
        unpack_into(p, as_matrices(out), gemm_operand(p, self.values, self.scales, self.outer_scales))

    def reference(self) -> Tensor:
        return as_given(self.values, self.scales, self.outer_scales).dequantize(self.dtype)

    @classmethod
    def sample(cls, draw: Sampler) -> Self:
        form, *sides = sample_layer(draw)
        return cls(*sample_packed(draw, "weight", form, sides, may_nest=True).parts, draw.dtype())


class PackedProduct(Declaration, name="packed_product", **PRODUCT):
    """`x @ weight.T + bias`, or with `transposed` `x @ weight + bias`. Each is the other's gradient."""

    x: TensorLike
    values: TensorLike
    scales: TensorLike
    outer_scales: TensorLike | None
    bias: TensorLike | None
    transposed: bool

    public = "a packed linear layer"
    constants = ("values", "scales", "outer_scales")
    twice_differentiable = True
    cases = tuple(_cases("packed linear", rows=(100, 37), n=(4096, 136), k=(4096, 384), has_bias=True))

    def outputs(self) -> Output:
        x, bias, sides = self.x, self.bias, _checked_sides(self.x, self.values, self.scales, self.outer_scales)
        n, k = sides[::-1] if self.transposed else sides
        if x.shape[-1] != k:
            raise RuntimeError(f"a linear layer with the packed weight {list(sides)} cannot take {described(x)}")
        if bias is not None and (tuple(bias.shape) != (n,) or bias.dtype not in (x.dtype, torch.float32)):
            raise RuntimeError(f"the bias is {described(bias)}; it must be [{n}], in x's dtype or float32")
        return Output((*x.shape[:-1], n), x.dtype)

    def plan(self, p: Planner, out: Spec) -> None:
        w = gemm_operand(p, self.values, self.scales, self.outer_scales)._replace(k_major=not self.transposed)
        folding = Folding((), self.x.shape[:-1])
        epilogue = gemm.Epilogue(gemm.affine, ([], [folding.read(p, self.bias)] if self.bias else []))
        gemm.launch(p, [folding.read(p, out)], folding.read(p, self.x), [w], epilogue)

    def save(self, result: Tensor) -> None:
        self.x = self.bias = None

    def backward(self, needs: Any, grads: Sequence[Any], saved: list[Tensor]) -> Gradients:
        (grad,), weight = grads, (self.values, self.scales, self.outer_scales)
        return {
            "x": self.call(grad, *weight, None, not self.transposed) if needs.x else None,
            "bias": grad.sum_to_size(grad.shape[-1:]) if needs.bias else None,
        }

    def reference(self) -> Tensor:
        w = as_given(self.values, self.scales, self.outer_scales).dequantize(self.x.dtype)
        return F.linear(self.x, w.mT if self.transposed else w, None if self.bias is None else self.bias.to(w.dtype))

    @classmethod
    def sample(cls, draw: Sampler) -> Self:
        form, n, k = sample_layer(draw)
        values, scales, outer_scales, _ = sample_packed(draw, "weight", form, (n, k), may_nest=True)
        return cls(draw.view("x", (draw.size("rows"), k)), values, scales, outer_scales, draw.maybe("bias", n), False)


class PackedLayers(Declaration):
    """The arguments of `project`, with each weight in its parts."""

    x: TensorLike
    values: list[TensorLike]
    scales: list[TensorLike]
    outer_scales: list[TensorLike | None]
    addends: list[TensorLike | None]
    gate: str | None

    def weights(self) -> Iterator[tuple[Any, Any, Any]]:
        return zip(self.values, self.scales, self.outer_scales, strict=True)

    def projections(self) -> list[Output]:
        x, shapes = self.x, [_checked_sides(self.x, *weight) for weight in self.weights()]
        if self.gate and len(set(map(_bits, self.values))) > 1:
            raise RuntimeError("a gate's two weights must have as many bits")
        for (n, k), addend in zip(shapes, self.addends, strict=True):
            if x.shape[-1] != k or (self.gate and (n, k) != shapes[0]):
                raise RuntimeError(f"a linear layer with the packed weight {[n, k]} cannot take {described(x)}")
            if addend is not None and (
                tuple(addend.shape) not in ((n,), (*x.shape[:-1], n)) or addend.dtype != x.dtype
            ):
                raise RuntimeError(f"cannot add {described(addend)} to a product of {described(x)} and {[n, k]}")
        return [Output((*x.shape[:-1], n), x.dtype) for n, _ in (shapes[:1] if self.gate else shapes)]

    def plain_projections(self, x: Tensor) -> list[Tensor]:
        weights = [as_given(*weight).dequantize(x.dtype) for weight in self.weights()]
        products = [x @ w.mT + (0 if addend is None else addend) for w, addend in zip(weights, self.addends)]
        return [GATED[self.gate](*products)] if self.gate else products

    @staticmethod
    def sample_layers(draw: Sampler, form: str, n: int, k: int) -> tuple[Any, ...]:
        """The arguments after x."""
        gate = draw.pick("gate", (None, "swiglu"), costly=True)
        widths = [n, n] if gate else [n, n // 4 + 1, n // 2 + 1][: draw.pick("layers", (1, 2, 3), costly=True)]
        weights = [
            sample_packed(draw, f"weight_{i}", form, (width, k), may_nest=True) for i, width in enumerate(widths)
        ]
        biased = draw.flag("has_addends")
        addends = [
            draw.view(f"addend_{i}", (width,)).contiguous() if biased else None for i, width in enumerate(widths)
        ]
        return *map(list, zip(*[weight.parts for weight in weights])), addends, gate


class PackedProject(PackedLayers, name="packed_project", **PRODUCT):
    cases = (Case("packed gate", trains=False, format="INT4", rows=(8, 3), n=(4096, 72), k=(4096, 384), gate="swiglu"),)

    def outputs(self) -> list[Output]:
        return self.projections()

    def plan(self, p: Planner, *results: Spec) -> None:
        weights = [gemm_operand(p, *weight) for weight in self.weights()]
        plan_projections(p, results, self.x, weights, self.addends, self.gate)

    def reference(self) -> list[Tensor]:
        return self.plain_projections(self.x)

    @classmethod
    def sample(cls, draw: Sampler) -> Self:
        form, n, k = sample_layer(draw)
        return cls(draw.view("x", (draw.size("rows", 40, least=1), k)), *cls.sample_layers(draw, form, n, k))
