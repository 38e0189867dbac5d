"""Random fills. `rand`, `randn`, `randint` and their like forms allocate a tensor and call one of these."""

from __future__ import annotations

import math

import torch
import triton
import triton.language as tl

from tilewright.aten.arithmetic import add, mul
from tilewright.core import Decline, Number, Planner, Scalar, Spec, dtypes, op
from tilewright.core.dtypes import ALL, FLOATS
from tilewright.core.layout import broadcast_shape, broadcasts_to, is_contiguous, is_dense
from tilewright.kernels import random, reduction
from tilewright.kernels.lang import states
from tilewright.kernels.lang.casts import round_to
from tilewright.kernels.lang.math import divide
from tilewright.kernels.lang.philox import negative_log
from tilewright.kernels.pointwise import InPlace, formula
from tilewright.kernels.pointwise.formula import Value, output_for, require_dtypes
from tilewright.kernels.random import Distribution, sources
from tilewright.kernels.reduction import Reduction

aten = torch.ops.aten

_WIDE_RANGE = 2**28  # from here on, PyTorch takes the remainder of 64 bits
_SMALLEST_POSITIVE = math.ulp(0)


def _in_place(p: Planner, x: Spec, served: frozenset[torch.dtype] = FLOATS) -> Spec:
    require_dtypes([x], served)
    return output_for(p, InPlace(x), x.shape, x.dtype, None)


def _fill(p: Planner, out: Spec, is_normal: bool, function: object, *params: Number | float) -> Spec:
    """From float32 numbers and parameters, or float64 ones for a float64 tensor."""
    wide = out.dtype is torch.float64
    normals, uniforms = (sources.wide_normals, sources.wide_uniforms) if wide else (sources.normals, sources.uniforms)
    scalars = tuple([Scalar(param, torch.float64 if wide else torch.float32) for param in params])
    random.fill(p, Distribution(normals if is_normal else uniforms, function, scalars), out)
    return out


@triton.jit
def uniform(u: tl.tensor, inputs: tl.tuple, bounds: tl.tuple, DTYPE: tl.constexpr, CUDA: tl.constexpr) -> tl.tuple:
    low, high = round_to(bounds[0], DTYPE), round_to(bounds[1], DTYPE)
    value = round_to(tl.fma(u, round_to(high - low, DTYPE), low), DTYPE)
    return (tl.where(value == high, low, value),)


@op(aten.uniform_.default, static=["from", "to"], draws=True)
def uniform_(p: Planner, x: Spec, low: float, high: float, _generator: None) -> Spec:
    out = _in_place(p, x)
    lowest, highest = dtypes.limits(x.dtype)
    if not (lowest <= low <= high <= highest and high - low <= highest):
        raise Decline("the bounds are out of order, or do not fit the dtype")
    return _fill(p, out, False, uniform, low, high)


@triton.jit
def normal(z: tl.tensor, inputs: tl.tuple, params: tl.tuple, DTYPE: tl.constexpr, CUDA: tl.constexpr) -> tl.tuple:
    mean, std = params
    return (tl.fma(z, std, mean),)


@op(aten.normal_.default, draws=True)
def normal_(p: Planner, x: Spec, mean: Number | float, std: Number, _generator: None) -> Spec:
    p.require(std, 0, math.inf)
    return _fill(p, _in_place(p, x), True, normal, mean, std)


@triton.jit
def _is_invalid_std(values: tl.tuple, position: tl.tensor, params: tl.tuple) -> tl.tuple:
    return (~(values[0] >= 0),)


@formula(FLOATS)
def _shifted(x: Value, mean: Value) -> Value:
    """Unlike `add`, it rounds a number to the tensor's dtype first."""
    return x + mean


@op(aten.normal.Tensor_float, aten.normal.float_Tensor, aten.normal.Tensor_Tensor, draws=True)
@op(aten.normal.Tensor_float_out, aten.normal.float_Tensor_out, aten.normal.Tensor_Tensor_out, draws=True)
def normal_of_tensors(
    p: Planner, mean: Spec | Number, std: Spec | Number, _generator: None, out: Spec | None = None
) -> Spec:
    """Each step is a launch of its own, as in PyTorch, so that none is fused with the next."""
    tensors = [x for x in (mean, std) if isinstance(x, Spec)]
    shape, dtype = broadcast_shape(tensors), tensors[0].dtype
    require_dtypes(tensors, FLOATS)
    if shape is None or any([x.dtype is not dtype for x in (*tensors, out) if x]) or (out and out.shape != shape):
        raise Decline("the tensors' shapes or dtypes do not agree")
    if isinstance(std, Number):
        result = normal_(p, out or p.empty(shape, dtype), 0.0, std, None)
        return add(p, result, mean, 1, out=InPlace(result))
    flag, dims = p.empty((), torch.int32), range(len(std.shape))
    check = Reduction(states.maximum, _is_invalid_std)
    reduction.launch(p, check, [flag], [std], dims, (dtype,), (Scalar(0, torch.int32),), any_order=True)
    if p.read(flag) == 1:  # a dry run reads 2, and must go on
        raise Decline("a standard deviation is negative or NaN")
    result = _fill(p, _in_place(p, out or p.empty(shape, dtype)), True, normal, 0.0, 1.0)
    return _shifted(p, mul(p, result, std, out=InPlace(result)), mean, out=InPlace(result))


@triton.jit
def exponential(u: tl.tensor, inputs: tl.tuple, params: tl.tuple, DTYPE: tl.constexpr, CUDA: tl.constexpr) -> tl.tuple:
    return (divide(tl.full((), 1, u.dtype), params[0]) * negative_log(u, CUDA),)


@op(aten.exponential_.default, draws=True)
def exponential_(p: Planner, x: Spec, rate: Number, _generator: None) -> Spec:
    p.require(rate, _SMALLEST_POSITIVE, math.inf)
    return _fill(p, _in_place(p, x), False, exponential, rate)


@triton.jit
def bernoulli(u: tl.tensor, inputs: tl.tuple, params: tl.tuple, DTYPE: tl.constexpr, CUDA: tl.constexpr) -> tl.tuple:
    return (u < params[0],)


@op(aten.bernoulli_.float, draws=True)
def bernoulli_(p: Planner, x: Spec, probability: Number, _generator: None) -> Spec:
    p.require(probability, 0, 1)
    return _fill(p, _in_place(p, x, ALL), False, bernoulli, probability)


@triton.jit
def bernoulli_each(
    u: tl.tensor, inputs: tl.tuple, params: tl.tuple, DTYPE: tl.constexpr, CUDA: tl.constexpr
) -> tl.tuple:
    probability = inputs[0].to(tl.float64 if tl.float64 == DTYPE else tl.float32)
    tl.device_assert((probability >= 0) & (probability <= 1), "a probability is not between 0 and 1")
    return (u <= probability,)


@op(aten.bernoulli_.Tensor, draws=True, elementwise=True)
def bernoulli_of_tensor(p: Planner, x: Spec, probability: Spec, _generator: None) -> Spec:
    require_dtypes([probability], FLOATS)
    if not broadcasts_to(probability.shape, x.shape):
        raise Decline("the probabilities do not broadcast to the tensor")
    is_alike = is_dense(x) and (x.shape, x.strides) == (probability.shape, probability.strides)
    if not is_alike and not is_contiguous(x) and random.matches_pytorch(p.target):
        raise Decline("PyTorch numbers the elements of unlike layouts in an order of its own")
    random.fill_by_quads(p, Distribution(sources.uniforms, bernoulli_each), _in_place(p, x, ALL), probability)
    return x


@op(aten.bernoulli.out, draws=True, elementwise=True)
def bernoulli_out(p: Planner, probability: Spec, _generator: None, out: Spec) -> Spec:
    return bernoulli_of_tensor(p, output_for(p, out, probability.shape, out.dtype, None), probability, None)


@triton.jit
def integer(word: tl.tensor, inputs: tl.tuple, params: tl.tuple, DTYPE: tl.constexpr, CUDA: tl.constexpr) -> tl.tuple:
    low, last = params
    return ((word % (last.to(word.dtype) + 1)).to(tl.int64) + low,)


def _exact_integers(dtype: torch.dtype) -> tuple[int, int]:
    """The range in which the dtype holds every integer."""
    if dtype.is_floating_point:
        return -(most := round(2 / torch.finfo(dtype).eps)), most
    return (0, 1) if dtype is torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)


def _integers(p: Planner, out: Spec, low: int, high: int, wide: bool) -> Spec:
    """`high` is included."""
    lowest, highest = _exact_integers(out.dtype)
    if not lowest <= low <= high <= highest or high - low >= 2**63:
        raise Decline("the range is empty, or the dtype does not hold it exactly")
    params = Scalar(low, torch.int64), Scalar(high - low, torch.int64)
    random.fill(p, Distribution(sources.wide_words if wide else sources.words, integer, params), out)
    return out


@op(getattr(aten.random_, "from"), sizes=["from", "to"], draws=True)
def random_between(p: Planner, x: Spec, low: int, end: int | None, _generator: None) -> Spec:
    out = _in_place(p, x, ALL)
    high = _exact_integers(x.dtype)[1] if end is None else end - 1
    if end is None and low == high:
        raise Decline("the range has one number, which PyTorch refuses for floats")
    return _integers(p, out, low, high, high - low >= _WIDE_RANGE - 1)


@op(aten.random_.to, sizes=["to"], draws=True)
def random_below(p: Planner, x: Spec, end: int, _generator: None) -> Spec:
    return random_between(p, x, 0, end, None)


@op(aten.random_.default, draws=True)
def random_(p: Planner, x: Spec, _generator: None) -> Spec:
    return _integers(p, _in_place(p, x, ALL), 0, _exact_integers(x.dtype)[1], x.dtype.itemsize == 8)
