"""Copies and casts on one device."""

from __future__ import annotations

from typing import Any

import torch
import triton
import triton.language as tl

from tilewright.core import Decline, Planner, Scalar, Spec, op
from tilewright.core.dtypes import CASTABLE, FP8
from tilewright.core.layout import broadcast_shape, like_strides
from tilewright.kernels.lang import fp8
from tilewright.kernels.lang.casts import cast
from tilewright.kernels.pointwise import InPlace, Value, tiling
from tilewright.kernels.pointwise.copying import SAME_WIDTH_INTEGER, copy, copy_bits
from tilewright.kernels.pointwise.formula import output_for, require_dtypes

aten = torch.ops.aten


@triton.jit
def copy_fp8(x: Value, SOURCE: tl.constexpr, DESTINATION: tl.constexpr) -> Value:
    """SOURCE and DESTINATION are each an fp8 format, or None for any other dtype."""
    if SOURCE is not None:
        x = fp8.decode(x, SOURCE)
    if DESTINATION is not None:
        x = fp8.encode(cast(x, tl.float32), DESTINATION)
    return x


def convert(p: Planner, out: Spec, source: Spec | Scalar) -> Spec:
    """Plans `out[...] = source`."""
    operands: list[Any] = [out, source]
    if isinstance(source, Spec) and source.dtype is out.dtype and out.dtype.itemsize in SAME_WIDTH_INTEGER:
        return copy_bits(p, out, source)
    require_dtypes(operands, CASTABLE)
    if out.dtype not in FP8 and source.dtype not in FP8:
        tiling.launch(p, copy, [out], [source], (out.dtype, source.dtype))
        return out
    formats = tuple(tl.constexpr(fp8.describe(x.dtype) if x.dtype in FP8 else None) for x in operands[::-1])
    written, read = (x.reinterpret(torch.uint8) if x.dtype in FP8 else x for x in operands)
    tiling.launch(p, copy_fp8, [written], [read], (written.dtype, read.dtype), formats)
    return out


def empty_like(
    p: Planner, x: Spec, dtype: torch.dtype | None, memory_format: torch.memory_format | None = None
) -> Spec:
    strides = like_strides(x, memory_format)
    if strides is None:
        raise Decline("the memory format does not suit the tensor's rank")
    return p.empty(x.shape, dtype or x.dtype, strides)


def refuse_pinning(pin_memory: bool | None) -> None:
    if pin_memory:
        raise Decline("pinned memory is asked for")


@op(aten.copy_.default, elementwise=True)
def copy_(p: Planner, x: Spec, source: Spec, _non_blocking: bool) -> Spec:
    shape = broadcast_shape([x, source])
    if shape is None:
        raise Decline("the shapes do not broadcast")
    return convert(p, output_for(p, InPlace(x), shape, x.dtype, None), source)


@op(aten.clone.default)
def clone(p: Planner, x: Spec, memory_format: torch.memory_format | None) -> Spec:
    return convert(p, empty_like(p, x, None, memory_format), x)


@op(aten._to_copy.default)
def to_copy(
    p: Planner,
    x: Spec,
    dtype: torch.dtype | None,
    _layout: None,
    _device: None,
    pin_memory: bool | None,
    _non_blocking: bool,
    memory_format: torch.memory_format | None,
) -> Spec:
    refuse_pinning(pin_memory)
    return convert(p, empty_like(p, x, dtype, memory_format), x)
