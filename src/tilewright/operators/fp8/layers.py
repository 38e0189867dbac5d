"""The three FP8 products of linear layers that share an input, dense or of experts. No autograd is involved here.

Each product has one form: the left operand has a scale for each line and 128 of K, and the right one for each block.

    result           x, by lines                     weight
    x's gradient     gradient, by lines              transposed weight
    weight gradient  transposed gradient, by lines   transposed x
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilewright.kernels.fp8.padding import PaddedSlots
from tilewright.operators.fp8.product import Product
from tilewright.operators.fp8.quantize import BLOCK, BLOCKS, LINES, UNWANTED, Quantize, padded, starts_of

DENSE = PaddedSlots(None, None, None)


class Operand(NamedTuple):
    values: Any = None
    scales: Any = None

    def lines(self, start: int, count: int, kind: str) -> Operand:
        """`start` is that of a tile."""
        first, length = (start, count) if kind == LINES else (start // BLOCK, padded(count) // BLOCK)
        return Operand(self.values.narrow(-2, start, count), self.scales.narrow(-2, first, length))


class Copies(NamedTuple):
    """The results of a quantising operator. What was not wanted holds None."""

    upright: Operand
    transposed: Operand
    sums: Any
    rest: list[Tensor]


def quantized(operator: Any, parts: Sequence[Tensor], upright: str, transposed: str, sums: bool, *args: Any) -> Copies:
    results = list(operator.call(list(parts), upright, transposed, sums, *args))
    operands = [Operand(results.pop(0), results.pop(0)) if kind else Operand() for kind in (upright, transposed)]
    return Copies(operands[0], operands[1], results.pop(0) if sums else None, results)


class Layers(NamedTuple):
    """All that the products need to know, apart from tensors."""

    rows: int  # of x and the results. For experts that includes the padding
    depth: int  # x's width
    widths: list[int]  # the results'
    dtype: torch.dtype  # likewise
    fnuz: bool
    x_dtype: torch.dtype | None  # of each gradient, or None if it is not wanted
    weight_dtypes: list[torch.dtype | None]
    bias_dtypes: list[torch.dtype | None]

    @property
    def x_copies(self) -> tuple[str, str, bool, bool]:
        """The arguments of a quantising operator that follow its parts."""
        return LINES, BLOCKS if any(self.weight_dtypes) else UNWANTED, False, self.fnuz

    @property
    def grad_copies(self) -> tuple[str, str, bool, bool]:
        transposed = LINES if any(self.weight_dtypes) else UNWANTED
        return LINES if self.x_dtype or not transposed else UNWANTED, transposed, any(self.bias_dtypes), self.fnuz


def quantized_weights(layers: Layers, weights: Sequence[Tensor]) -> tuple[Operand, Operand]:
    """For the results, and for x's gradient. They lie in one buffer, so that one product sums that gradient."""
    options = BLOCKS if layers.x_dtype else UNWANTED, BLOCKS, False, layers.fnuz
    copies = quantized(Quantize, [weight.mT for weight in weights], *options, None, 0)
    return copies.transposed, copies.upright


def results(
    layers: Layers, x: Operand, w: Operand, biases: Sequence[Tensor | None], ends: Any = None, rows: Any = None
) -> list[Tensor]:
    x, spans = x.lines(0, layers.rows, LINES), zip(starts_of(layers.widths), layers.widths)
    return [Product.call(*x, *w.lines(*span, BLOCKS), b, ends, rows, layers.dtype) for span, b in zip(spans, biases)]


def x_gradient(layers: Layers, grad: Copies, w: Operand, ends: Any = None, rows: Any = None) -> Tensor | None:
    if not layers.x_dtype:
        return None
    operands = *grad.upright.lines(0, layers.rows, LINES), *w.lines(0, layers.depth, BLOCKS)
    return Product.call(*operands, None, ends, rows, layers.x_dtype)


def parameter_gradients(layers: Layers, grad: Copies, x: Operand, ends: Any = None) -> list[Tensor | None]:
    """Each layer's weight's and bias's in turn. Each has memory of its own, as an optimizer may expect."""
    found: list[Tensor | None] = []
    starts = starts_of(layers.widths)
    for start, width, dtype, bias_dtype in zip(starts, layers.widths, layers.weight_dtypes, layers.bias_dtypes):
        operands = dtype and (*grad.transposed.lines(start, width, LINES), *x.lines(0, layers.depth, BLOCKS))
        found.append(Product.call(*operands, None, ends, None, dtype) if operands else None)
        found.append(_summed(grad.sums.narrow(1, start, width), ends).to(bias_dtype) if bias_dtype else None)
    return found


def _summed(sums: Tensor, ends: Tensor | None) -> Tensor:
    """Over all tiles of rows, or over each expert's. Atomics would not repeat bit for bit."""
    if ends is None:
        return sums.sum(0)
    running = sums.cumsum(0, dtype=torch.float64)[ends // BLOCK - 1]
    return running.diff(dim=0, prepend=torch.zeros_like(running[:1]))
