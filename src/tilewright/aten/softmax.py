"""softmax and log_softmax, and their backwards. Their one param is FAST_EXP, which is set for a 16-bit result."""

from __future__ import annotations

import math
from functools import partial

import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice

from tilewright.core import Decline, Planner, Spec, op
from tilewright.core.dtypes import FLOATS, HALVES
from tilewright.core.layout import is_contiguous
from tilewright.kernels import rows
from tilewright.kernels.lang import math as tm
from tilewright.kernels.lang import states
from tilewright.kernels.pointwise.formula import require_dtypes, result_for
from tilewright.kernels.reduction import reduced_dims
from tilewright.kernels.rows import RowOperator

aten = torch.ops.aten

_LAUNCH_BOUND_ELEMENTS = 2**20  # up to this size, our lower launch overhead outweighs a slower kernel


@triton.jit
def max_and_sum_exp(values: tl.tuple, mask: tl.tensor, columns: tl.tensor, params: tl.tuple) -> tl.tuple:
    (x,) = values
    row_max = tl.max(x, 1, keep_dims=True)
    return row_max, tl.sum(tm.shifted_exp(x, row_max, *params), 1, keep_dims=True)


@triton.jit
def softmax(values: tl.tuple, statistics: tl.tuple, params: tl.tuple) -> tl.tuple:
    (x,) = values
    row_max, sum_exp = statistics
    return (tm.shifted_exp(x, row_max, *params) * tm.reciprocal(sum_exp),)


@triton.jit
def log_softmax(values: tl.tuple, statistics: tl.tuple, params: tl.tuple) -> tl.tuple:
    (x,) = values
    row_max, sum_exp = statistics
    return (x - row_max - libdevice.log(sum_exp),)  # in `row_max + log(sum_exp)`, a huge max would round the log away


@triton.jit
def dot_grad_y(values: tl.tuple, mask: tl.tensor, columns: tl.tensor, params: tl.tuple) -> tl.tuple:
    grad, y = values
    return (tl.sum(grad * y, 1, keep_dims=True),)


@triton.jit
def softmax_backward(values: tl.tuple, statistics: tl.tuple, params: tl.tuple) -> tl.tuple:
    grad, y = values
    (dot,) = statistics
    return (y * (grad - dot),)


@triton.jit
def sum_grad(values: tl.tuple, mask: tl.tensor, columns: tl.tensor, params: tl.tuple) -> tl.tuple:
    grad, _ = values
    return (tl.sum(grad, 1, keep_dims=True),)


@triton.jit
def log_softmax_backward(values: tl.tuple, statistics: tl.tuple, params: tl.tuple) -> tl.tuple:
    grad, y = values
    (grad_sum,) = statistics
    return (grad - tm.exp(y, *params) * grad_sum,)


def _along(
    p: Planner, operator: RowOperator, inputs: list[Spec], dim: int, dtype: torch.dtype, out: Spec | None
) -> Spec:
    require_dtypes(inputs, FLOATS)
    (dim,) = reduced_dims(inputs[0], dim) or [0]
    shape = inputs[0].shape or (1,)
    if p.policy.mode == "fast" and dim == len(shape) - 1 and shape[dim] * dtype.itemsize % p.target.vector_bytes:
        is_peeled = shape[dim] > 32768 and all([x.aligned and is_contiguous(x) for x in inputs])
        if dtype in HALVES and shape[dim] > 8192 and not is_peeled:
            raise Decline("PyTorch is quicker on long 16-bit rows that do not divide into vectors")
        if 32 < shape[dim] < 768 and inputs[0].numel > _LAUNCH_BOUND_ELEMENTS:
            raise Decline("PyTorch is quicker on many short rows that do not divide into vectors")
    out = result_for(p, out, inputs[0].shape, dtype)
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
    _operator = RowOperator(max_and_sum_exp, states.online_softmax, _map, start=(-math.inf, 0), padding=-math.inf)
    op(_packet.default, _packet.out, accumulates=True)(partial(_forward, _operator))

for _packet, _operator in [
    (aten._softmax_backward_data, RowOperator(dot_grad_y, states.add, softmax_backward, start=(0,))),
    (aten._log_softmax_backward_data, RowOperator(sum_grad, states.add, log_softmax_backward, start=(0,))),
]:
    op(_packet.default, _packet.out, accumulates=True)(partial(_backward, _operator))
