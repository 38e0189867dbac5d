"""The linear layers of a decode step, several to a call, with the views and sums around them.

With few rows a product takes the GPU less time than it takes the host to ask for it. There are no gradients.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Self

from torch import Tensor

from tilewright.core import Planner, Spec
from tilewright.kernels import gemm
from tilewright.kernels.gemm import activations
from tilewright.kernels.gemm.folding import Folding
from tilewright.kernels.gemm.matrices import as_matrices
from tilewright.operators.activations import GATED
from tilewright.operators.checks import described
from tilewright.operators.define import PRODUCT, Declaration, Output, Sampler, TensorLike

FEW_ROWS = 32  # a GEMM with so few rows is memory-bound, and our kernel reads weights as fast as cuBLAS


class Project(Declaration, name="project", **PRODUCT):
    """Each result is `x @ weight.T + addend`, where an addend is a bias or a residual."""

    x: TensorLike
    weights: list[TensorLike]
    addends: list[TensorLike | None]
    gate: str | None  # such as "swiglu", which joins two results into one
    head_size: int  # if not 0, splits the results' last dimension into heads

    def outputs(self) -> list[Output]:
        x, head_size = self.x, self.head_size
        for w, addend in zip(self.weights, self.addends, strict=True):
            fits = tuple(w.shape[1:]) == tuple(x.shape[-1:]) and not w.shape[0] % (head_size or 1)
            if not fits or w.dtype != x.dtype or (self.gate and w.shape != self.weights[0].shape):
                raise RuntimeError(f"a linear layer with the weight {described(w)} cannot take {described(x)}")
            allowed = (w.shape[0],), (*x.shape[:-1], w.shape[0])
            if addend is not None and (tuple(addend.shape) not in allowed or addend.dtype != x.dtype):
                raise RuntimeError(f"cannot add {described(addend)} to a product of {described(x)} and {described(w)}")
        widths = [w.shape[0] for w in (self.weights[:1] if self.gate else self.weights)]
        return [Output((*x.shape[:-1], *((n // head_size, head_size) if head_size else (n,))), x.dtype) for n in widths]

    def plan(self, p: Planner, *results: Spec) -> None:
        plan_projections(p, results, self.x, list(map(as_matrices, self.weights)), self.addends, self.gate)

    def reference(self) -> list[Tensor]:
        products = [self.x @ w.mT + (0 if addend is None else addend) for w, addend in zip(self.weights, self.addends)]
        products = [GATED[self.gate](*products)] if self.gate else products
        return [y.unflatten(-1, (-1, self.head_size)) if self.head_size else y for y in products]

    @classmethod
    def sample(cls, draw: Sampler) -> Self:
        k, n, layers = draw.side("k"), draw.side("n", 16) or 16, ("first", "second")
        x, weights = draw.view("x", (draw.size("rows", 32, least=1), k)), [draw.weights(name, n, k) for name in layers]
        addends = [draw.maybe(f"{name}_bias", n) for name in layers]
        return cls(x, weights, addends, draw.pick("gate", (None, "swiglu"), costly=True), draw.pick("head", (0, 8)))


project = Project.call


def plan_projections(
    p: Planner,
    results: Sequence[Spec],
    x: Spec,
    matrices: Sequence[Spec | gemm.Packed],
    addends: Sequence[Spec | None],
    gate: str | None,
) -> None:
    folding = Folding((), x.shape[:-1])
    rows = folding.read(p, x)
    groups: list[Any] = [([], [folding.read(p, addend)] if addend else []) for addend in addends]
    if gate:
        products = [(matrices, gemm.Epilogue(gemm.affine, groups[0] + groups[1], activations.named(gate).forward))]
    else:
        products = [([matrix], gemm.Epilogue(gemm.affine, group)) for matrix, group in zip(matrices, groups)]
    for result, (operands, epilogue) in zip(results, products):
        width = operands[0].shape[1]
        out = result._replace(shape=(1, rows.shape[1], width), strides=(0, width, 1))
        gemm.launch(p, [out], rows, operands, epilogue)
