"""`project` as a replayed decode step runs it: one launch, which loads weights before its input is ready."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from math import prod
from typing import Any, Self, get_args

import torch
from torch import Tensor

from tilewright.core import Decline, Planner, Spec, cdiv
from tilewright.core.dtypes import HALVES, UP_TO_FLOAT32
from tilewright.core.layout import is_contiguous
from tilewright.core.spec import ALIGNMENT
from tilewright.kernels.decode import few_rows, packed_few_rows, packed_row_product
from tilewright.kernels.decode import row_product as kernel
from tilewright.kernels.decode.norm import Norm, norm_of
from tilewright.kernels.gemm import Packed, activations
from tilewright.operators.checks import described
from tilewright.operators.define import PRODUCT, Case, Declaration, Output, Sampler, TensorLike
from tilewright.operators.moe.experts_operators import Experts
from tilewright.operators.moe.route import Route
from tilewright.operators.packed_linear import PackedLayers, sample_layer
from tilewright.operators.packed_weight import LEAST_GROUP, blocking_of, gemm_operand
from tilewright.operators.projections import Project
from tilewright.operators.rms_norm import Cast, RmsNorm

_LAYER: dict[str, Any] = {"trains": False, "n": (2048, 37), "layers": 3, "has_outer_weight": True}
_SANDWICH: dict[str, Any] = {"has_residual": True, "has_inner_weight": True, "cast": "after_weight"}


class NormedRow(Declaration):
    """The projections of `norm(norm(x) + residual)`, and then the sum if there is a residual.

    Every tensor is contiguous. The weights are read before earlier kernels end, so none of those may write them.
    """

    x: TensorLike
    residual: TensorLike | None
    inner_weight: TensorLike | None  # of the norm before the sum. None is no norm
    outer_weight: TensorLike | None
    eps: float
    offset: float
    cast: str

    def with_sum(self, projections: list[Output]) -> list[Output]:
        if prod(self.x.shape[:-1]) != 1 or not 0 < self.x.shape[-1] <= kernel.MAX_DEPTH:
            raise ValueError(f"x must be one row of 1 to {kernel.MAX_DEPTH} values, not {list(self.x.shape)}")
        return projections + [Output(self.x.shape, self.x.dtype)] * (self.residual is not None)

    def row_arguments(self, outputs: Sequence[Spec]) -> tuple[Sequence[Spec], kernel.Row, Norm]:
        row = kernel.Row(self.x, self.inner_weight, self.residual, self.outer_weight, self.residual and outputs[-1])
        _require_contiguous(*row)
        norm = norm_of(self.eps, self.offset, self.cast, self.x.dtype)  # type: ignore[arg-type]
        return outputs[:-1] if self.residual else outputs, row, norm

    def formula(self, project: Callable[[Tensor], list[Tensor]]) -> list[Tensor]:
        def norm(x: Tensor, weight: Tensor | None) -> Tensor:
            return x if weight is None else RmsNorm(x, weight, None, self.eps, self.offset, self.cast).reference()[0]

        x = norm(self.x, self.inner_weight)
        x = x if self.residual is None else x + self.residual
        return project(norm(x, self.outer_weight)) + [x] * (self.residual is not None)

    @staticmethod
    def sample_row(draw: Sampler, k: int) -> tuple[Any, ...]:
        x, residual = _dense(draw.view("x", (1, 1, k))), _dense(draw.maybe("residual", 1, 1, k))
        inner, outer = [_dense(draw.maybe(name, k)) for name in ("inner_weight", "outer_weight")]
        eps, offset = draw.pick("eps", (1e-6, 0.5)), draw.pick("offset", (0.0, 1.0))
        return x, residual, inner, outer, eps, offset, draw.pick("cast", get_args(Cast), costly=True)


NO_NORM = (None, None, None, 0.0, 0.0, "before_weight")  # NormedRow's arguments after x


class RowProduct(NormedRow, name="row_product", accumulates=True):
    weights: list[TensorLike]
    addends: list[TensorLike]  # one for each weight, or none
    gate: str | None

    cases = (
        Case("row product", **_LAYER, k=(2048, 136), has_addends=True),
        Case("row product, long", trains=False, k=(12288, 1032), n=(4096, 5), layers=1),
        Case("row product, gated", **_LAYER, **_SANDWICH, k=(1152, 72), gate="geglu_tanh"),
    )

    def outputs(self) -> list[Output]:
        return self.with_sum(_project(self, self.x).outputs())

    def plan(self, p: Planner, *outputs: Spec) -> None:
        _require_contiguous(*self.weights, *self.addends)
        kernel.launch(p, *self.row_arguments(outputs), self.weights, self.addends, _gate(self.gate))

    def reference(self) -> list[Tensor]:
        return self.formula(lambda x: _project(self, x).reference())

    @classmethod
    def sample(cls, draw: Sampler) -> Self:
        draw.limit_dtypes(UP_TO_FLOAT32)
        k = draw.side("k") or 1
        arguments: Any = *cls.sample_row(draw, k), *_sample_layers(draw, k, ())
        return cls(*arguments)


class PackedRowProduct(PackedLayers, NormedRow, name="packed_row_product", accumulates=True):
    """For a 16-bit x, and layers that `share_a_launch`."""

    cases = (
        Case("packed row product", **_LAYER, format="INT4", has_zeros=True, k=(4096, 384), has_addends=True),
        Case("packed row product, long", trains=False, format="BlockFP8", k=(12288, 1056), n=(4096, 5), layers=1),
        Case("packed row product, gated", **_LAYER, format="NF4", nested=True, k=(1152, 96), gate="swiglu"),
        Case("packed row product, two norms", **_LAYER, **_SANDWICH, format="MXFP4", k=(2880, 96)),
    )

    def outputs(self) -> list[Output]:
        _require_few_rows(self.x)
        return self.with_sum(self.projections())

    def plan(self, p: Planner, *outputs: Spec) -> None:
        packed_row_product.launch(p, *self.row_arguments(outputs), *_for_one_launch(p, self))

    def reference(self) -> list[Tensor]:
        return self.formula(self.plain_projections)

    @classmethod
    def sample(cls, draw: Sampler) -> Self:
        layers, k = _sample_packed_layers(draw)
        arguments: Any = *cls.sample_row(draw, k), *layers
        return cls(*arguments)


class PackedFewRowsProduct(PackedLayers, name="packed_few_rows_product", accumulates=True):
    """As FewRowsProduct, for layers that `share_a_launch`."""

    cases = (
        Case("packed few rows", **_LAYER, format="INT4", has_zeros=True, k=(4096, 1152), rows=(8, 3), has_addends=True),
        Case("packed few rows, gated", **_LAYER, format="BlockFP8", k=(1152, 288), rows=(32, 19), gate="swiglu"),
    )

    def outputs(self) -> list[Output]:
        _require_few_rows(self.x)
        return self.projections()

    def plan(self, p: Planner, *outputs: Spec) -> None:
        packed_few_rows.launch(p, outputs, self.x, *_for_one_launch(p, self))

    def reference(self) -> list[Tensor]:
        return self.plain_projections(self.x)

    @classmethod
    def sample(cls, draw: Sampler) -> Self:
        layers, k = _sample_packed_layers(draw)
        return cls(_dense(draw.view("x", (draw.size("rows", few_rows.MAX_ROWS, least=1), 1, k))), *layers)


def _sample_packed_layers(draw: Sampler) -> tuple[tuple[Any, ...], int]:
    """PackedLayers' arguments after x, and K."""
    draw.limit_dtypes(HALVES)
    form, n, k = sample_layer(draw, LEAST_GROUP)
    values, scales, *others = PackedLayers.sample_layers(draw, form, n, k)
    return ([*map(_dense, values)], [*map(_dense, scales)], *others), k


def _for_one_launch(p: Planner, call: PackedLayers) -> tuple[list[Packed], list[Spec], Any]:
    """The weights, the addends and the gate."""
    if not share_a_launch(call):
        raise Decline("its tensors must be contiguous, its weights aligned and alike, and its addends alike")
    return [gemm_operand(p, *weight) for weight in call.weights()], list(filter(None, call.addends)), _gate(call.gate)


def share_a_launch(call: PackedLayers) -> bool:
    """Whether one kernel can run all of these layers. Their tensors are given as Specs."""
    tensors = call.x, *call.values, *call.scales, *call.outer_scales, *call.addends
    is_dense = all(map(is_contiguous, filter(None, tensors)))
    return is_dense and are_alike_addends(call.addends) and _are_alike_weights(list(call.weights()))


def are_alike_addends(addends: Sequence[Any]) -> bool:
    """Whether every layer has a bias, every layer has a residual, or none has either."""
    return len({None if x is None else len(x.shape) for x in addends}) < 2


def _are_alike_weights(weights: Sequence[Sequence[Any]]) -> bool:
    """Whether they are aligned, and differ only in their numbers of rows."""
    found = [blocking_of(*weight) for weight in weights]
    kinds = {(b.format, int(b.columns), b.has_zeros, w[1].dtype) for b, w in zip(found, weights)}
    # A single row of scales also fits a block that has at least its layer's rows.
    blocks = [int(b.rows) for b, w in zip(found, weights) if w[1].shape[0] > 1]
    fits = not blocks or all([w[1].shape[0] == cdiv(b.shape[0], blocks[0]) for b, w in zip(found, weights)])
    is_aligned = all([values.aligned and scales.aligned for values, scales, _ in weights])
    return len(kinds) == 1 and fits and is_aligned and found[0].shape[1] * found[0].format.bits % (8 * ALIGNMENT) == 0


class FewRowsProduct(Declaration, name="few_rows_product", accumulates=True):
    """The projections of up to 32 rows of 16-bit values. The tensors are as for RowProduct, and addends are alike."""

    x: TensorLike
    weights: list[TensorLike]
    addends: list[TensorLike]
    gate: str | None

    cases = (
        Case("few rows product", **_LAYER, k=(2048, 136), rows=(8, 3), has_addends=True),
        Case("few rows product, gated", **_LAYER, k=(1152, 296), rows=(32, 19), gate="swiglu"),
    )

    def outputs(self) -> list[Output]:
        _require_few_rows(self.x)
        return _project(self, self.x).outputs()

    def plan(self, p: Planner, *outputs: Spec) -> None:
        _require_contiguous(self.x, *self.weights, *self.addends)
        few_rows.launch(p, outputs, self.x, self.weights, self.addends, _gate(self.gate))

    def reference(self) -> list[Tensor]:
        return _project(self, self.x).reference()

    @classmethod
    def sample(cls, draw: Sampler) -> Self:
        draw.limit_dtypes(HALVES)
        k, rows = draw.side("k") or 1, draw.size("rows", few_rows.MAX_ROWS, least=1)
        leading = (rows, 1) if draw.flag("adds_rows") else ()
        return cls(_dense(draw.view("x", (rows, 1, k))), *_sample_layers(draw, k, leading))


class EarlyRmsNorm(RmsNorm, name="early_rms_norm"):
    """It lets the product that follows load its weights meanwhile."""

    cases = (Case("rms_norm, early", trains=False, shape=((32, 4096), (3, 136)), has_residual=True),)

    def plan(self, p: Planner, *outputs: Spec) -> None:
        p.release_early()
        super().plan(p, *outputs)


class EarlyRoute(Route, name="early_route"):
    """It lets the experts' first kernel start meanwhile."""

    cases = (Case("route, early", trains=False, tokens=(1, 3), experts=(128, 11), k=(8, 3)),)

    def plan(self, p: Planner, weights: Spec, ids: Spec) -> None:
        p.release_early()
        super().plan(p, weights, ids)


class EarlyExperts(Experts, name="early_experts", **PRODUCT):
    """It lets the next layer's first product load its weights while the experts' results are summed."""

    cases = (Case("experts, early", trains=False, tokens=1, hidden=(2048, 96), inner=(768, 160), experts=(128, 5)),)

    def plan(self, p: Planner, *outputs: Any) -> None:
        p.release_early()
        super().plan(p, *outputs)


def _project(call: RowProduct | FewRowsProduct, x: TensorLike) -> Project:
    return Project(x, call.weights, call.addends or [None] * len(call.weights), call.gate, 0)


def _gate(name: str | None) -> Any:
    return activations.named(name).forward if name else None


def _require_few_rows(x: TensorLike) -> None:
    if prod(x.shape[:-1]) > few_rows.MAX_ROWS or x.dtype not in HALVES or not x.shape[-1]:
        raise ValueError(f"x must be up to {few_rows.MAX_ROWS} rows of 16-bit values, not {described(x)}")


def _require_contiguous(*tensors: Spec | None) -> None:
    if not all(map(is_contiguous, filter(None, tensors))):
        raise Decline("its tensors must be contiguous")


def _dense(x: Tensor | None) -> Any:
    return x if x is None else x.clone(memory_format=torch.contiguous_format)


def _sample_layers(draw: Sampler, k: int, leading: tuple[int, ...]) -> tuple[list[Any], list[Any], str | None]:
    """`leading` are the addends' dimensions before the last."""
    n, gate = draw.size("n", least=1), draw.pick("gate", (None, "swiglu", "geglu_tanh"), costly=True)
    widths = [n, n] if gate else [n, n // 4 + 1, n // 2 + 1][: draw.pick("layers", (1, 2, 3), costly=True)]
    weights = [_dense(draw.weights(f"weight_{i}", width, k)) for i, width in enumerate(widths)]
    biased = widths if draw.flag("has_addends") else []
    return weights, [_dense(draw.view(f"addend_{i}", (*leading, width))) for i, width in enumerate(biased)], gate
