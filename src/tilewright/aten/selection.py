"""Elementwise operators that select one of their inputs: maximum, clamp, where, masked_fill and the like."""

from __future__ import annotations

import math

import torch
import triton.language as tl

from tilewright.core import Decline, Number, Planner, Spec, dtypes
from tilewright.core.dtypes import ALL, FLOATS, NUMERIC
from tilewright.core.layout import broadcast_shape, contiguous_strides, like_strides
from tilewright.kernels.lang import math as tm
from tilewright.kernels.pointwise.forms import EITHER_SIDE, binary, forms, pointwise
from tilewright.kernels.pointwise.formula import Destination, Fill, Mask, Param, Promote, Value, formula, require_dtypes

aten = torch.ops.aten


@binary(aten.maximum)
def maximum(x: Value, y: Value) -> Value:
    return tm.maximum(x, y)


@binary(aten.minimum)
def minimum(x: Value, y: Value) -> Value:
    return tm.minimum(x, y)


@binary(aten.fmax)
def fmax(x: Value, y: Value) -> Value:
    return tl.maximum(x, y)


@binary(aten.fmin)
def fmin(x: Value, y: Value) -> Value:
    return tl.minimum(x, y)


@pointwise(aten.clamp_min, NUMERIC, casts_out=False)
def clamp_min(x: Value, low: Value) -> Value:
    return tm.maximum(x, low)


@pointwise(aten.clamp_max, NUMERIC, casts_out=False)
def clamp_max(x: Value, high: Value) -> Value:
    return tm.minimum(x, high)


@formula(NUMERIC, casts_out=False)
def clamp_both(x: Value, low: Value, high: Value) -> Value:
    return tm.minimum(tm.maximum(x, low), high)


@forms(aten.clamp)
def clamp(p: Planner, x: Spec, low: Spec | Number | None, high: Spec | Number | None, out: Destination = None) -> Spec:
    if low is None and high is None:
        raise Decline("neither bound is given")
    if high is None:
        return clamp_min(p, x, low, out=out)
    if low is None:
        return clamp_max(p, x, high, out=out)
    return clamp_both(p, x, low, high, out=out)


@pointwise(aten.where, casts_out=False, host_scalars=EITHER_SIDE)
def where(condition: Mask, x: Value, y: Value) -> Value:
    return tl.where(condition, x, y)


@formula(casts_out=False)
def fill_where(x: Value, mask: Mask, value: Fill) -> Value:
    return tl.where(mask, value, x)


@forms(aten.masked_fill, host_scalars=["value"])
def masked_fill(p: Planner, x: Spec, mask: Spec, value: Spec | Number, out: Destination = None) -> Spec:
    if isinstance(value, Spec) and (value.shape or not dtypes.always_fits(value.dtype, x.dtype)):
        raise Decline("the value is not 0-d, or must be read to check that it fits")
    # PyTorch gives a contiguous result whatever the inputs' layouts are.
    return fill_where(p, x, mask, value, out=out, strides=contiguous_strides(broadcast_shape([x, mask]) or ()))


@pointwise(aten.heaviside, ALL, Promote.NONE)
def heaviside(x: Value, at_zero: Value) -> Value:
    return tl.where(x == 0, at_zero, (x > 0).to(x.dtype))


@formula(FLOATS, Promote.NONE)
def replace_nonfinite(x: Value, nan: Param, positive: Param, negative: Param) -> Value:
    return tl.where(x != x, nan, tl.where(x == math.inf, positive, tl.where(x == -math.inf, negative, x)))


@forms(aten.nan_to_num)
def nan_to_num(
    p: Planner, x: Spec, nan: Number | None, positive: Number | None, negative: Number | None, out: Destination = None
) -> Spec:
    require_dtypes([x], FLOATS)
    lowest, highest = dtypes.limits(x.dtype)
    strides = None if out else like_strides(x)
    return replace_nonfinite(p, x, nan or 0.0, positive or highest, negative or lowest, out=out, strides=strides)
