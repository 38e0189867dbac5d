"""`project` as a replayed decode step runs it: one launch, which loads weights before its input is ready."""

from __future__ import annotations

from math import prod
from typing import Any, Self, get_args

import torch
from torch import Tensor

from tilewright.core import Decline, Planner, Spec
from tilewright.core.dtypes import HALVES
from tilewright.core.layout import is_contiguous
from tilewright.kernels.decode import few_rows
from tilewright.kernels.decode import row_product as kernel
from tilewright.kernels.decode.norm import norm_of
from tilewright.kernels.gemm import activations
from tilewright.operators.checks import described
from tilewright.operators.define import Case, Declaration, Output, Sampler, TensorLike
from tilewright.operators.projections import Project
from tilewright.operators.rms_norm import Cast, RmsNorm

_LAYER: dict[str, Any] = {"trains": False, "n": (2048, 37), "layers": 3, "has_outer_weight": True}
_SANDWICH: dict[str, Any] = {"has_residual": True, "has_inner_weight": True, "cast": "after_weight"}


class RowProduct(Declaration, name="row_product", accumulates=True):
    """The projections of `norm(norm(x) + residual)`, and then the sum if there is a residual.

    Every tensor is contiguous. The weights are read before earlier kernels end, so none of those may write them.
    """

    x: TensorLike
    weights: list[TensorLike]
    addends: list[TensorLike]  # one for each weight, or none
    gate: str | None
    residual: TensorLike | None = None
    inner_weight: TensorLike | None = None  # of the norm before the sum. None is no norm
    outer_weight: TensorLike | None = None
    eps: float = 0.0
    offset: float = 0.0
    cast: str = "before_weight"

    cases = (
        Case("row product", **_LAYER, k=(2048, 136), has_addends=True),
        Case("row product, long", trains=False, k=(12288, 1032), n=(4096, 5), layers=1),
        Case("row product, gated", **_LAYER, **_SANDWICH, k=(1152, 72), gate="geglu_tanh"),
    )

    def outputs(self) -> list[Output]:
        if prod(self.x.shape[:-1]) != 1 or not 0 < self.x.shape[-1] <= kernel.MAX_DEPTH:
            raise ValueError(f"x must be one row of 1 to {kernel.MAX_DEPTH} values, not {list(self.x.shape)}")
        return _project(self, self.x).outputs() + [Output(self.x.shape, self.x.dtype)] * (self.residual is not None)

    def plan(self, p: Planner, *outputs: Spec) -> None:
        row = kernel.Row(self.x, self.inner_weight, self.residual, self.outer_weight, self.residual and outputs[-1])
        _require_contiguous(*row, *self.weights, *self.addends)
        norm = norm_of(self.eps, self.offset, self.cast, self.x.dtype)  # type: ignore[arg-type]
        gate = _gate(self.gate)
        kernel.launch(p, outputs[:-1] if self.residual else outputs, row, norm, self.weights, self.addends, gate)

    def reference(self) -> list[Tensor]:
        def norm(x: Tensor, weight: Tensor | None) -> Tensor:
            return x if weight is None else RmsNorm(x, weight, None, self.eps, self.offset, self.cast).reference()[0]

        x = norm(self.x, self.inner_weight)
        x = x if self.residual is None else x + self.residual
        return _project(self, norm(x, self.outer_weight)).reference() + [x] * (self.residual is not None)

    @classmethod
    def sample(cls, draw: Sampler) -> Self:
        draw.dtypes = [dtype for dtype in draw.dtypes if dtype is not torch.float64]
        k = draw.side("k") or 1
        x, residual = _packed(draw.view("x", (1, 1, k))), _packed(draw.maybe("residual", 1, 1, k))
        inner, outer = [_packed(draw.maybe(name, k)) for name in ("inner_weight", "outer_weight")]
        eps, offset = draw.pick("eps", (1e-6, 0.5)), draw.pick("offset", (0.0, 1.0))
        cast = draw.pick("cast", get_args(Cast), costly=True)
        return cls(x, *_sample_layers(draw, k, ()), residual, inner, outer, eps, offset, cast)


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
        if prod(self.x.shape[:-1]) > few_rows.MAX_ROWS or self.x.dtype not in HALVES or not self.x.shape[-1]:
            raise ValueError(f"x must be up to {few_rows.MAX_ROWS} rows of 16-bit values, not {described(self.x)}")
        return _project(self, self.x).outputs()

    def plan(self, p: Planner, *outputs: Spec) -> None:
        _require_contiguous(self.x, *self.weights, *self.addends)
        few_rows.launch(p, outputs, self.x, self.weights, self.addends, _gate(self.gate))

    def reference(self) -> list[Tensor]:
        return _project(self, self.x).reference()

    @classmethod
    def sample(cls, draw: Sampler) -> Self:
        draw.dtypes = [dtype for dtype in draw.dtypes if dtype in HALVES] or [torch.bfloat16]
        k, rows = draw.side("k") or 1, draw.size("rows", few_rows.MAX_ROWS, least=1)
        leading = (rows, 1) if draw.flag("adds_rows") else ()
        return cls(_packed(draw.view("x", (rows, 1, k))), *_sample_layers(draw, k, leading))


class EarlyRmsNorm(RmsNorm, name="early_rms_norm"):
    """It lets the product that follows load its weights meanwhile."""

    cases = (Case("rms_norm, early", trains=False, shape=((32, 4096), (3, 136)), has_residual=True),)

    def plan(self, p: Planner, *outputs: Spec) -> None:
        p.release_early()
        super().plan(p, *outputs)


def _project(call: RowProduct | FewRowsProduct, x: TensorLike) -> Project:
    return Project(x, call.weights, call.addends or [None] * len(call.weights), call.gate, 0)


def _gate(name: str | None) -> Any:
    return activations.named(name).forward if name else None


def _require_contiguous(*tensors: Spec | None) -> None:
    if not all(map(is_contiguous, filter(None, tensors))):
        raise Decline("its tensors must be contiguous")


def _packed(x: Tensor | None) -> Any:
    return x if x is None else x.clone(memory_format=torch.contiguous_format)


def _sample_layers(draw: Sampler, k: int, leading: tuple[int, ...]) -> tuple[list[Any], list[Any], str | None]:
    """`leading` are the addends' dimensions before the last."""
    n, gate = draw.size("n", least=1), draw.pick("gate", (None, "swiglu", "geglu_tanh"), costly=True)
    widths = [n, n] if gate else [n, n // 4 + 1, n // 2 + 1][: draw.pick("layers", (1, 2, 3), costly=True)]
    weights = [_packed(draw.weights(f"weight_{i}", width, k)) for i, width in enumerate(widths)]
    biased = widths if draw.flag("has_addends") else []
    return weights, [_packed(draw.view(f"addend_{i}", (*leading, width))) for i, width in enumerate(biased)], gate
