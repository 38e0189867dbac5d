"""softmax and log_softmax, and their backwards. Each takes one param: whether its result has 16 bits."""

from __future__ import annotations

import math
from functools import partial

import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice

from tilewright.core import Decline, Planner, Spec, op
from tilewright.core.dtypes import FLOATS, HALVES
from tilewright.kernels import rows
from tilewright.kernels.lang import math as tm
from tilewright.kernels.lang import states
from tilewright.kernels.pointwise.formula import require_dtypes
from tilewright.kernels.reduction import reduced_dims, result
from tilewright.kernels.rows import RowOperator

aten = torch.ops.aten

_MOST_ELEMENTS_WHERE_THE_HOST_DECIDES = 2**20


@triton.jit
def exponentials(x: tl.tensor, peak: tl.tensor, COARSE: tl.constexpr) -> tl.tensor:
    # A piece of a row may be all -inf, and must then add nothing.
    return _exp(x - tl.where(peak == -math.inf, 0, peak), COARSE)


@triton.jit
def _exp(x: tl.tensor, COARSE: tl.constexpr) -> tl.tensor:
    return tl.exp(x) if COARSE else libdevice.exp(x)


@triton.jit
def peak_and_total(values: tl.tuple, mask: tl.tensor, columns: tl.tensor, params: tl.tuple) -> tl.tuple:
    peak = tl.max(values[0], 1, keep_dims=True)
    return peak, tl.sum(exponentials(values[0], peak, params[0]), 1, keep_dims=True)


@triton.jit
def softmax(values: tl.tuple, statistics: tl.tuple, params: tl.tuple) -> tl.tuple:
    return (exponentials(values[0], statistics[0], params[0]) * tm.reciprocal(statistics[1]),)


@triton.jit
def log_softmax(values: tl.tuple, statistics: tl.tuple, params: tl.tuple) -> tl.tuple:
    return (values[0] - statistics[0] - libdevice.log(statistics[1]),)


@triton.jit
def weighted_gradient(values: tl.tuple, mask: tl.tensor, columns: tl.tensor, params: tl.tuple) -> tl.tuple:
    return (tl.sum(values[0] * values[1], 1, keep_dims=True),)


@triton.jit
def softmax_backward(values: tl.tuple, statistics: tl.tuple, params: tl.tuple) -> tl.tuple:
    grad, y = values
    return (y * (grad - statistics[0]),)


@triton.jit
def total_gradient(values: tl.tuple, mask: tl.tensor, columns: tl.tensor, params: tl.tuple) -> tl.tuple:
    return (tl.sum(values[0], 1, keep_dims=True),)


@triton.jit
def log_softmax_backward(values: tl.tuple, statistics: tl.tuple, params: tl.tuple) -> tl.tuple:
    grad, y = values
    return (grad - _exp(y, params[0]) * statistics[0],)


def _along(
    p: Planner, operator: RowOperator, inputs: list[Spec], dim: int, dtype: torch.dtype, out: Spec | None
) -> Spec:
    require_dtypes(inputs, FLOATS)
    (dim,) = reduced_dims(inputs[0], dim) or [0]
    shape = inputs[0].shape or (1,)
    if p.policy.mode == "fast" and dim == len(shape) - 1 and shape[dim] * dtype.itemsize % p.target.vector_bytes:
        if dtype in HALVES and shape[dim] > 8192:
            raise Decline("PyTorch is quicker on long 16-bit rows that do not divide into vectors")
        if 32 < shape[dim] < 768 and inputs[0].numel > _MOST_ELEMENTS_WHERE_THE_HOST_DECIDES:
            raise Decline("PyTorch is quicker on many short rows that do not divide into vectors")
    out = result(p, out, inputs[0].shape, dtype)
    rows.launch(p, operator, [out], inputs, dim, dim, (tl.constexpr(dtype in HALVES),))
    return out


def _forward(
    operator: RowOperator, p: Planner, x: Spec, dim: int, half_to_float: bool, out: Spec | None = None
) -> Spec:
    if half_to_float and (x.dtype is not torch.float16 or p.target.device_type == "cpu"):
        raise Decline("only float16 on a GPU is widened")
    return _along(p, operator, [x], dim, torch.float32 if half_to_float else x.dtype, out)


def _backward(
    operator: RowOperator, p: Planner, grad: Spec, y: Spec, dim: int, dtype: torch.dtype, out: Spec | None = None
) -> Spec:
    widened = (dtype, grad.dtype) == (torch.float16, torch.float32) and p.target.device_type != "cpu"
    if (grad.shape, grad.dtype) != (y.shape, y.dtype) or not (dtype is grad.dtype or widened):
        raise Decline("the gradient does not match the result")
    return _along(p, operator, [grad, y], dim, dtype, out)


for _packet, _map in [(aten._softmax, softmax), (aten._log_softmax, log_softmax)]:
    _operator = RowOperator(peak_and_total, states.exponentials, _map, start=(-math.inf, 0), padding=-math.inf)
    op(_packet.default, _packet.out, accumulates=True)(partial(_forward, _operator))

for _packet, _operator in [
    (aten._softmax_backward_data, RowOperator(weighted_gradient, states.add, softmax_backward, start=(0,))),
    (aten._log_softmax_backward_data, RowOperator(total_gradient, states.add, log_softmax_backward, start=(0,))),
]:
    op(_packet.default, _packet.out, accumulates=True)(partial(_backward, _operator))
