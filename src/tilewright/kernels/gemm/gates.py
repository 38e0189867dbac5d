"""The two halves of a gated product: the gate and the up projection."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tilewright.core import Planner, Spec
from tilewright.core.dtypes import compute_dtype
from tilewright.kernels.gemm.activations import Activation
from tilewright.kernels.gemm.packed import Packed
from tilewright.kernels.pointwise import tiling as pointwise


def parts(x: Spec, gated: bool, interleaved: bool = False) -> list[Spec]:
    return [half(x, side, interleaved) for side in (0, 1)] if gated else [x]


def half(x: Any, side: int, interleaved: bool) -> Any:
    """The gates' columns (side 0) or the others. What is the same in every column serves both."""
    if type(x) is not Spec or x.shape[-1] == 1:
        return x
    last, width = len(x.shape) - 1, x.shape[-1] // 2
    if interleaved:
        return x.narrow(last, side, width)._replace(strides=(*x.strides[:-1], 2 * x.strides[-1]))
    return x.narrow(last, side * width, width)


def weight_parts(w: Spec | Packed, gated: bool, interleaved: bool) -> list[Spec | Packed]:
    """Splits weights [batch, N, K]. Interleaved ones are read whole, and the kernel separates their products."""
    if not gated or interleaved:
        return [w]
    if isinstance(w, Packed):
        return [w._replace(paired=True)]
    width = w.shape[1] // 2
    return [w.narrow(1, start, width) for start in (0, width)]


def group_parts(groups: Sequence[Sequence[Any]], gated: bool, interleaved: bool) -> list[Sequence[Any]]:
    """An epilogue's terms, for each of the products."""
    return [[half(x, side, interleaved) for x in group] for side in (0, 1) for group in groups] if gated else [*groups]


def pre_activation_gradient(
    p: Planner, activation: Activation, out: Spec, grad: Spec, kept: Spec, interleaved: bool
) -> Spec:
    """`out` has the weights' column order. `kept` has its gates first, whatever `interleaved` says."""
    outputs, inputs = parts(out, activation.gated, interleaved), [grad, *parts(kept, activation.gated)]
    pointwise.launch(p, activation.backward, outputs, inputs, (compute_dtype(out.dtype),) * len(outputs + inputs))
    return out
