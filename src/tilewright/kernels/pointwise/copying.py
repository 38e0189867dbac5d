"""Copies that run on the pointwise kernel."""

from __future__ import annotations

import torch
import triton

from tilewright.core import Planner, Scalar, Spec
from tilewright.core.dtypes import compute_dtype
from tilewright.core.layout import has_strides, is_contiguous
from tilewright.core.spec import Shape
from tilewright.kernels.pointwise import Value, tiling

SAME_WIDTH_INTEGER = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


@triton.jit
def copy(x: Value) -> Value:
    return x


def as_bits(x: Spec) -> Spec:
    """Views `x` as integers. Moving those keeps NaN payloads, and lets all dtypes of one width share a binary."""
    return x.reinterpret(SAME_WIDTH_INTEGER[x.dtype.itemsize])


def copy_bits(p: Planner, out: Spec, source: Spec) -> Spec:
    bits = SAME_WIDTH_INTEGER[out.dtype.itemsize]
    tiling.launch(p, copy, [out.reinterpret(bits)], [source.reinterpret(bits)], (bits, bits))
    return out


def zero(p: Planner, out: Spec) -> Spec:
    tiling.launch(p, copy, [out], [Scalar(0, compute_dtype(out.dtype))], (out.dtype,) * 2)
    return out


def new_counters(p: Planner, count: int) -> Spec:
    return zero(p, p.empty((count,), torch.int32))


def contiguous(p: Planner, x: Spec) -> Spec:
    return x if is_contiguous(x) else copy_bits(p, p.empty(x.shape, x.dtype), x)


def with_strides(p: Planner, x: Spec, strides: Shape) -> Spec:
    """`x` if it is aligned and has them, or else a copy. Dimensions of size 1 get them either way."""
    if x.aligned and has_strides(x, strides):
        return x._replace(strides=strides)
    return copy_bits(p, p.empty(x.shape, x.dtype, strides), x)
