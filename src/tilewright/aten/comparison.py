"""Comparisons, and tests for NaN, infinity and sign."""

from __future__ import annotations

import math

import torch

from tilewright.core.dtypes import FLOATS, NUMERIC
from tilewright.kernels.lang import math as tm
from tilewright.kernels.pointwise import Value, binary, pointwise

aten = torch.ops.aten


@binary(aten.eq, returns=[torch.bool])
def eq(x: Value, y: Value) -> Value:
    return x == y


@binary(aten.ne, returns=[torch.bool])
def ne(x: Value, y: Value) -> Value:
    return x != y


@binary(aten.lt, returns=[torch.bool])
def lt(x: Value, y: Value) -> Value:
    return x < y


@binary(aten.le, returns=[torch.bool])
def le(x: Value, y: Value) -> Value:
    return x <= y


@binary(aten.gt, returns=[torch.bool])
def gt(x: Value, y: Value) -> Value:
    return x > y


@binary(aten.ge, returns=[torch.bool])
def ge(x: Value, y: Value) -> Value:
    return x >= y


@pointwise(aten.isnan, returns=[torch.bool])
def isnan(x: Value) -> Value:
    return x != x


@pointwise(aten.isinf, FLOATS, returns=[torch.bool])
def isinf(x: Value) -> Value:
    return tm.is_infinite(x)


@pointwise(aten.isposinf, FLOATS, returns=[torch.bool], casts_out=False)
def isposinf(x: Value) -> Value:
    return x == math.inf


@pointwise(aten.isneginf, FLOATS, returns=[torch.bool], casts_out=False)
def isneginf(x: Value) -> Value:
    return x == -math.inf


@pointwise(aten.signbit, NUMERIC, returns=[torch.bool], casts_out=False)
def signbit(x: Value) -> Value:
    return tm.sign_bit(x) if x.dtype.is_floating() else x < 0
