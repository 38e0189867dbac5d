"""The linear layers of a decode step, several to a call, with the views and sums around them.

With few rows a product takes the GPU less time than it takes the host to ask for it. There are no gradients.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from tilewright.core import Planner, Spec
from tilewright.core.spec import Shape
from tilewright.kernels import gemm
from tilewright.kernels.gemm import activations
from tilewright.kernels.gemm.folding import Folding
from tilewright.kernels.gemm.matrices import as_matrices
from tilewright.operators import library
from tilewright.operators.product_calls import PRODUCT_TRAITS, described


def _shapes(x: Any, weights: Sequence[Any], addends: Sequence[Any], gate: str | None, head_size: int) -> list[Shape]:
    for weight, addend in zip(weights, addends, strict=True):
        fits = tuple(weight.shape[1:]) == tuple(x.shape[-1:]) and not weight.shape[0] % (head_size or 1)
        if not fits or weight.dtype != x.dtype or (gate and weight.shape != weights[0].shape):
            raise RuntimeError(f"a linear layer with the weight {described(weight)} cannot take {described(x)}")
        allowed = (weight.shape[0],), (*x.shape[:-1], weight.shape[0])
        if addend is not None and (tuple(addend.shape) not in allowed or addend.dtype != x.dtype):
            raise RuntimeError(f"cannot add {described(addend)} to a product of {described(x)} and {described(weight)}")
    widths = [weight.shape[0] for weight in (weights[:1] if gate else weights)]
    return [(*x.shape[:-1], *((width // head_size, head_size) if head_size else (width,))) for width in widths]


def _plan(
    p: Planner, x: Spec, weights: list[Spec], addends: list[Spec | None], gate: str | None, head_size: int
) -> list[Spec]:
    p.never_decline_for_speed()
    results = [p.empty(shape, x.dtype) for shape in _shapes(x, weights, addends, gate, head_size)]
    folding = Folding((), x.shape[:-1])
    rows, matrices = folding.read(p, x), list(map(as_matrices, weights))
    groups: list[Any] = [([], [folding.read(p, addend)] if addend else []) for addend in addends]
    if gate:
        products = [(matrices, gemm.Epilogue(gemm.affine, groups[0] + groups[1], activations.named(gate).forward))]
    else:
        products = [([matrix], gemm.Epilogue(gemm.affine, group)) for matrix, group in zip(matrices, groups)]
    for result, (operands, epilogue) in zip(results, products):
        width = operands[0].shape[1]
        out = result._replace(shape=(1, rows.shape[1], width), strides=(0, width, 1))
        gemm.launch(p, [out], rows, operands, epilogue)
    return results


def _fake(x: Tensor, *args: Any) -> list[Tensor]:
    return [x.new_empty(shape) for shape in _shapes(x, *args)]


# Each result is `x @ weight.T + addend`, where an addend is a bias or a residual. A `gate` such as "swiglu" joins two
# results into one. A `head_size` other than 0 splits their last dimension into heads.
project = library.define(
    "project",
    "(Tensor x, Tensor[] weights, Tensor?[] addends, str? gate, int head_size) -> Tensor[]",
    _plan,
    _fake,
    **PRODUCT_TRAITS,
)
