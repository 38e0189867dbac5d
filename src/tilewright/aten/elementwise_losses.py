"""Losses that compare each element with its own target, and their backwards. A mean or a sum takes one pass."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice

from tilewright.aten.nll_loss import MEAN, NONE, SUM
from tilewright.aten.sums import mean_factor, scaled
from tilewright.core import Decline, Number, Planner, Scalar, Spec, op
from tilewright.core.dtypes import FLOATS, compute_dtype, limits
from tilewright.core.layout import broadcasts_to, contiguous_strides, like_strides, result_strides
from tilewright.core.spec import Shape
from tilewright.kernels import reduction
from tilewright.kernels.assertion import tilewright_assert
from tilewright.kernels.lang import math as tm
from tilewright.kernels.lang import states
from tilewright.kernels.pointwise import Promote, Value, formula, tiling
from tilewright.kernels.pointwise.formula import require_dtypes, result_for
from tilewright.kernels.reduction import Reduction

aten = torch.ops.aten

_LOWEST_LOG = tl.constexpr(-100.0)
_LEAST_VARIANCE = tl.constexpr(9.999999960041972e-13)  # 1e-12 as a float32, which PyTorch uses for every dtype


class _Params(NamedTuple):
    factor: Any  # of the sum
    extras: Any  # the formula's arguments after the input and the target. Each is a number, or an index into `values`


@triton.jit
def _arguments(values: tl.tuple, params: _Params) -> tl.tuple:
    arguments = values[:2]
    for i in tl.static_range(len(params.extras)):
        if isinstance(params.extras[i], tl.tensor):
            arguments = arguments + (params.extras[i],)
        else:
            arguments = arguments + (values[params.extras[i]],)
    return arguments


@triton.jit
def scaled_loss(state: tl.tuple, params: _Params) -> tl.tuple:
    return (state[0] * params.factor,)


def _require_alike(x: Spec, target: Spec, extras: Sequence[Spec | Number | None], mode: int) -> None:
    require_dtypes([x], FLOATS)
    tensors = [each for each in extras if isinstance(each, Spec)]
    if any([each.dtype is not x.dtype for each in (target, *tensors)]):
        raise Decline("the tensors' dtypes differ")
    if x.shape != target.shape or not all([broadcasts_to(each.shape, x.shape) for each in tensors]):
        raise Decline("the input or the target is broadcast")
    if mode not in (NONE, MEAN, SUM):
        raise Decline("the reduction is unknown")


def _operands(x: Spec, extras: Sequence[Spec | Number | float | None]) -> list[Spec | Scalar]:
    """A weight that was not given is 1."""
    compute = compute_dtype(x.dtype)
    return [each if isinstance(each, Spec) else Scalar(1 if each is None else each, compute) for each in extras]


def _map(p: Planner, function: Any, out: Spec, *inputs: Spec | Number | float | None) -> Spec:
    dtypes = (compute_dtype(out.dtype),) * (1 + len(inputs))
    tiling.launch(p, function, [out], _operands(out, inputs), dtypes)
    return out


def _reduce(
    p: Planner, kind: Reduction, outputs: list[Spec], mode: int, x: Spec, target: Spec, *extras: Spec | Number | None
) -> None:
    """The first value of the state is the loss, and each has an output."""
    inputs, compute, arguments = [x, target], compute_dtype(x.dtype), list[Any]()
    for each in _operands(x, extras):
        arguments.append(tl.constexpr(len(inputs)) if isinstance(each, Spec) else each)
        inputs += [each] if isinstance(each, Spec) else []
    params = _Params(mean_factor(x.numel if mode == MEAN else 1, compute), tuple(arguments))
    start, dims = (Scalar(0, compute),) * len(outputs), range(len(x.shape))
    reduction.launch(p, kind, outputs, inputs, dims, (x.dtype,) * len(inputs), start, params)


def _loss(
    p: Planner,
    functions: tuple[Any, Any],
    x: Spec,
    target: Spec,
    extras: Sequence[Spec | Number | None],
    mode: int,
    strides: Shape | None,
    out: Spec | None = None,
) -> Spec:
    """`functions` are the formula and its reduction's transform. `strides` are those of a loss for each element."""
    _require_alike(x, target, extras, mode)
    function, transform = functions
    if mode == NONE:
        return _map(p, function, result_for(p, out, x.shape, x.dtype, strides), x, target, *extras)
    if out:
        raise Decline("PyTorch resizes the output to the input's shape first")
    loss = p.empty((), x.dtype)
    _reduce(p, Reduction(states.add, transform, scaled_loss), [loss], mode, x, target, *extras)
    return loss


def _backward(
    p: Planner,
    function: Any,
    grad: Spec,
    x: Spec,
    target: Spec,
    extras: Sequence[Spec | Number | None],
    mode: int,
    strides: Shape | None,
    out: Spec | None,
) -> Spec:
    """`function` takes the input, the target, the extras, the gradient and the factor of the sum."""
    _require_alike(x, target, [grad, *extras], mode)
    if not x.numel:
        raise Decline("the input is empty")
    result = result_for(p, out, x.shape, x.dtype, strides)
    return _map(p, function, result, x, target, *extras, grad, 1 / x.numel if mode == MEAN else 1.0)


@triton.jit
def huber(x: tl.tensor, target: tl.tensor, delta: tl.tensor) -> tl.tensor:
    error = tl.abs(x - target)
    return tl.where(error < delta, 0.5 * error * error, delta * (error - 0.5 * delta))


@triton.jit
def huber_terms(values: tl.tuple, position: tl.tensor, params: _Params) -> tl.tuple:
    return (huber(*_arguments(values, params)),)


@triton.jit
def huber_backward(x: tl.tensor, target: tl.tensor, delta: tl.tensor, grad: tl.tensor, factor: tl.tensor) -> tl.tensor:
    return factor * tm.minimum(tm.maximum(x - target, -delta), delta) * grad


@triton.jit
def smooth_l1(x: tl.tensor, target: tl.tensor, beta: tl.tensor) -> tl.tensor:
    error = tl.abs(x - target)
    return tl.where(error < beta, 0.5 * error * (error * tm.reciprocal(beta)), error - 0.5 * beta)


@triton.jit
def smooth_l1_terms(values: tl.tuple, position: tl.tensor, params: _Params) -> tl.tuple:
    return (smooth_l1(*_arguments(values, params)),)


@triton.jit
def smooth_l1_backward(
    x: tl.tensor, target: tl.tensor, beta: tl.tensor, grad: tl.tensor, factor: tl.tensor
) -> tl.tensor:
    error = x - target
    return factor * tl.where(error < -beta, -1, tl.where(error > beta, 1, error * tm.reciprocal(beta))) * grad


def _require_threshold(p: Planner, threshold: Number, x: Spec) -> None:
    """Both the threshold and its reciprocal must be positive normal numbers."""
    require_dtypes([x], FLOATS)
    p.require(threshold, torch.finfo(x.dtype).tiny, limits(x.dtype)[1] / 4)


@op(aten.huber_loss.default, aten.huber_loss.out, accumulates=True)
def huber_loss(p: Planner, x: Spec, target: Spec, mode: int, delta: Number, out: Spec | None = None) -> Spec:
    _require_threshold(p, delta, x)
    strides = _iterator_strides(x, target) if out else like_strides(x)
    return _loss(p, (huber, huber_terms), x, target, [delta], mode, strides, out)


@op(aten.smooth_l1_loss.default, aten.smooth_l1_loss.out, accumulates=True)
def smooth_l1_loss(p: Planner, x: Spec, target: Spec, mode: int, beta: Number, out: Spec | None = None) -> Spec:
    _require_threshold(p, beta, x)
    return _loss(p, (smooth_l1, smooth_l1_terms), x, target, [beta], mode, _iterator_strides(x, target), out)


def _threshold_backward(
    function: Any, p: Planner, grad: Spec, x: Spec, target: Spec, mode: int, threshold: Number, out: Spec | None = None
) -> Spec:
    _require_threshold(p, threshold, x)
    strides = _iterator_strides(x, target, grad) if out else contiguous_strides(x.shape)
    return _backward(p, function, grad, x, target, [threshold], mode, strides, out)


op(aten.huber_loss_backward.default, aten.huber_loss_backward.out)(partial(_threshold_backward, huber_backward))
op(aten.smooth_l1_loss_backward.default, aten.smooth_l1_loss_backward.grad_input)(
    partial(_threshold_backward, smooth_l1_backward)
)


def _iterator_strides(*tensors: Spec) -> Shape:
    """Those that TensorIterator gives a result with the first tensor's shape."""
    shape = tensors[0].shape
    if not all([broadcasts_to(x.shape, shape) for x in tensors]):
        raise Decline("the input or the target is broadcast")
    return result_strides(shape, tensors)


@triton.jit
def soft_margin(x: tl.tensor, target: tl.tensor) -> tl.tensor:
    return libdevice.log1p(libdevice.exp(-x * target))


@triton.jit
def soft_margin_terms(values: tl.tuple, position: tl.tensor, params: _Params) -> tl.tuple:
    return (soft_margin(*values),)


@triton.jit
def soft_margin_backward(x: tl.tensor, target: tl.tensor, grad: tl.tensor, factor: tl.tensor) -> tl.tensor:
    odds = libdevice.exp(-x * target)
    return tm.divide(target * odds * -factor, 1 + odds) * grad


@op(aten.soft_margin_loss.default, accumulates=True)
def soft_margin_loss(p: Planner, x: Spec, target: Spec, mode: int) -> Spec:
    return _loss(p, (soft_margin, soft_margin_terms), x, target, [], mode, _iterator_strides(x))


@op(aten.soft_margin_loss_backward.default)
def soft_margin_loss_backward(p: Planner, grad: Spec, x: Spec, target: Spec, mode: int) -> Spec:
    return _backward(p, soft_margin_backward, grad, x, target, [], mode, _iterator_strides(target, x), None)


@triton.jit
def logistic_loss(x: tl.tensor, target: tl.tensor, weight: tl.tensor, positive_weight: tl.tensor) -> tl.tensor:
    log_sigmoid = tl.minimum(x, 0) - libdevice.log1p(libdevice.exp(-tl.abs(x)))
    return ((1 - target) * x - log_sigmoid * ((positive_weight - 1) * target + 1)) * weight


@triton.jit
def logistic_terms(values: tl.tuple, position: tl.tensor, params: _Params) -> tl.tuple:
    return (logistic_loss(*_arguments(values, params)),)


@op(aten.binary_cross_entropy_with_logits.default, accumulates=True)
def binary_cross_entropy_with_logits(
    p: Planner, x: Spec, target: Spec, weight: Spec | None, positive_weight: Spec | None, mode: int
) -> Spec:
    """Autograd computes its gradient from other operators."""
    strides = result_strides(target.shape, [target], beside_numbers=True)
    return _loss(p, (logistic_loss, logistic_terms), x, target, [weight, positive_weight], mode, strides)


@triton.jit
def log_loss(x: tl.tensor, target: tl.tensor, weight: tl.tensor) -> tl.tensor:
    log_yes, log_no = tl.maximum(libdevice.log(x), _LOWEST_LOG), tl.maximum(libdevice.log1p(-x), _LOWEST_LOG)
    return ((target - 1) * log_no - target * log_yes) * weight


@triton.jit
def log_loss_terms(values: tl.tuple, position: tl.tensor, params: _Params) -> tl.tuple:
    """The second counts the elements that are no probabilities."""
    x, target = values[:2]
    are_probabilities = (x >= 0) & (x <= 1) & (target >= 0) & (target <= 1)
    return log_loss(*_arguments(values, params)), ~are_probabilities


@triton.jit
def loss_and_validity(state: tl.tuple, params: _Params) -> tl.tuple:
    return state[0] * params.factor, state[1] == 0


@triton.jit
def log_loss_backward(
    x: tl.tensor, target: tl.tensor, weight: tl.tensor, grad: tl.tensor, factor: tl.tensor
) -> tl.tensor:
    least = tl.full((), _LEAST_VARIANCE, x.dtype)
    return tm.divide(grad * (x - target), tm.maximum((1 - x) * x, least)) * weight * factor


@op(aten.binary_cross_entropy.default, accumulates=True)
def binary_cross_entropy(p: Planner, x: Spec, target: Spec, weight: Spec | None, mode: int) -> Spec:
    _require_alike(x, target, [weight], mode)
    if mode == NONE and p.policy.mode == "fast":
        raise Decline("PyTorch checks the probabilities as it computes each loss, and we take another pass")
    total, is_valid = p.empty((), x.dtype), p.empty((), torch.int32)
    kind = Reduction(states.add_pairs, log_loss_terms, loss_and_validity)
    _reduce(p, kind, [total, is_valid], mode, x, target, weight)
    message = "all elements of input and target should be between 0 and 1"
    p.launch(tilewright_assert, (1,), is_valid, MESSAGE=message, num_warps=1)
    if mode != NONE:
        return total
    return _map(p, log_loss, p.empty(x.shape, x.dtype, like_strides(x)), x, target, weight)


@op(aten.binary_cross_entropy_backward.default)
def binary_cross_entropy_backward(
    p: Planner, grad: Spec, x: Spec, target: Spec, weight: Spec | None, mode: int
) -> Spec:
    return _backward(p, log_loss_backward, grad, x, target, [weight], mode, like_strides(x), None)


@formula(FLOATS)
def squared_error(x: Value, target: Value) -> Value:
    return (x - target) * (x - target)


@triton.jit
def squared_errors(values: tl.tuple, position: tl.tensor, params: tl.tuple) -> tl.tuple:
    x, target = values
    return ((x - target) * (x - target),)


@op(aten.mse_loss.default, accumulates=True)
def mse_loss(p: Planner, x: Spec, target: Spec, mode: int) -> Spec:
    """Unlike the losses above, it promotes an input and a target of different dtypes."""
    if mode == NONE:
        return squared_error(p, x, target)
    require_dtypes([x, target], FLOATS)
    if x.shape != target.shape or mode not in (MEAN, SUM):
        raise Decline("the target broadcasts, or the reduction is unknown")
    dtype = torch.promote_types(x.dtype, target.dtype)
    loss, compute = p.empty((), dtype), compute_dtype(dtype)
    kind, factor = Reduction(states.add, squared_errors, scaled), mean_factor(x.numel if mode == MEAN else 1, compute)
    dims = range(len(x.shape))
    reduction.launch(p, kind, [loss], [x, target], dims, (dtype, dtype), (Scalar(0, compute),), (factor,))
    return loss


@formula(FLOATS, Promote.NONE)
def squared_error_backward(x: Value, target: Value, grad: Value, scale: Value) -> Value:
    return scale * (x - target) * grad


@op(aten.mse_loss_backward.default)
def mse_loss_backward(p: Planner, grad: Spec, x: Spec, target: Spec, mode: int) -> Spec:
    if x.shape != target.shape or grad.shape not in (x.shape, ()) or x.numel == 0:
        raise Decline("the input is empty, or is broadcast")
    return squared_error_backward(
        p, x, target, grad, 2 / x.numel if mode == MEAN else 2.0, out=p.empty(x.shape, x.dtype)
    )
