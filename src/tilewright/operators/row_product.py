"""`project` of a single row, with the norms and the sum before it. Only a replayed decode step calls it."""

from __future__ import annotations

from math import prod
from typing import Any, Self, get_args

import torch
from torch import Tensor

from tilewright.core import Decline, Planner, Spec
from tilewright.core.layout import contiguous_strides
from tilewright.kernels.decode import row_product as kernel
from tilewright.kernels.decode.norm import norm_of
from tilewright.kernels.gemm import activations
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
        return self._project(self.x).outputs() + [Output(self.x.shape, self.x.dtype)] * (self.residual is not None)

    def _project(self, x: TensorLike) -> Project:
        return Project(x, self.weights, self.addends or [None] * len(self.weights), self.gate, 0)

    def plan(self, p: Planner, *outputs: Spec) -> None:
        row = kernel.Row(self.x, self.inner_weight, self.residual, self.outer_weight, self.residual and outputs[-1])
        for x in filter(None, (*row, *self.weights, *self.addends)):
            if any([size > 1 and a != b for size, a, b in zip(x.shape, x.strides, contiguous_strides(x.shape))]):
                raise Decline("its tensors must be contiguous")
        norm = norm_of(self.eps, self.offset, self.cast, self.x.dtype)  # type: ignore[arg-type]
        gate = activations.named(self.gate).forward if self.gate else None
        kernel.launch(p, outputs[:-1] if self.residual else outputs, row, norm, self.weights, self.addends, gate)

    def reference(self) -> list[Tensor]:
        def norm(x: Tensor, weight: Tensor | None) -> Tensor:
            return x if weight is None else RmsNorm(x, weight, None, self.eps, self.offset, self.cast).reference()[0]

        x = norm(self.x, self.inner_weight)
        x = x if self.residual is None else x + self.residual
        return self._project(norm(x, self.outer_weight)).reference() + [x] * (self.residual is not None)

    @classmethod
    def sample(cls, draw: Sampler) -> Self:
        def packed(x: Tensor | None) -> Tensor | None:
            return x if x is None else x.clone(memory_format=torch.contiguous_format)

        draw.dtypes = [dtype for dtype in draw.dtypes if dtype is not torch.float64]
        k, n = draw.side("k") or 1, draw.size("n", least=1)
        gate = draw.pick("gate", (None, "swiglu", "geglu_tanh"), costly=True)
        widths = [n, n] if gate else [n, n // 4 + 1, n // 2 + 1][: draw.pick("layers", (1, 2, 3), costly=True)]
        weights = [packed(draw.weights(f"weight_{i}", width, k)) for i, width in enumerate(widths)]
        biased = widths if draw.flag("has_addends") else []
        addends = [packed(draw.view(f"addend_{i}", (width,))) for i, width in enumerate(biased)]
        x, residual = packed(draw.view("x", (1, 1, k))), packed(draw.maybe("residual", 1, 1, k))
        norms = [packed(draw.maybe(name, k)) for name in ("inner_weight", "outer_weight")]
        eps, offset = draw.pick("eps", (1e-6, 0.5)), draw.pick("offset", (0.0, 1.0))
        cast = draw.pick("cast", get_args(Cast), costly=True)
        return cls(x, weights, addends, gate, residual, norms[0], norms[1], eps, offset, cast)
