"""Quantised weights as our operators take them, and their meaning in plain PyTorch.

A matrix is [N, K], or [E, N, K] for experts, and is packed along K. The dtypes and ranks tell the format.

    format  values                       scales
    FP8     float8_e4m3fn [N, K]         float32 [N or ceil(N / 128) or 1, groups]
    INT4    int32 [N, K / 8]             a float [N, groups], or [N, groups, 2] with each one's zero point after it
    NF4     uint8 [N, K / 2]             float32 [N, groups], or uint8 [N, groups] with outer scales
    MXFP4   uint8 [N, K / 32, 16]        uint8 [N, K / 32]

A group is an equal part of a row, in multiples of 32. FP8's may also be 128 columns with a shorter last one, or a row
of any length. INT4's nibbles are unsigned, and its zero point is a whole number: 8 unless one is given. The first
weight is the lowest nibble, but the highest in NF4.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilewright.core import Planner, Spec, cdiv
from tilewright.core.dtypes import compute_dtype, short_name
from tilewright.core.layout import is_contiguous
from tilewright.kernels.gemm.formats import FP4_VALUES, NF4_VALUES, OUTER_GROUP, OUTER_HEADER
from tilewright.kernels.gemm.matrices import as_matrices
from tilewright.kernels.gemm.packed import Packed
from tilewright.kernels.gemm.problem import WeightFormat
from tilewright.kernels.pointwise.copying import contiguous, copy_bits
from tilewright.operators.checks import described

FP8_BLOCK = 128
LEAST_GROUP = 32
_SCALE_DTYPES = {
    WeightFormat.FP8: (torch.float32,),
    WeightFormat.INT4: (torch.float16, torch.bfloat16, torch.float32),
    WeightFormat.NF4: (torch.float32, torch.uint8),
    WeightFormat.MXFP4: (torch.uint8,),
}


class Blocking(NamedTuple):
    """What the tensors of a packed weight say of it."""

    format: WeightFormat
    shape: tuple[Any, ...]  # of the weight
    rows: Any  # that share a scale
    columns: Any
    has_zeros: bool


class PackedWeight(NamedTuple):
    """It is frozen, and has no dtype of its own: each weight is rounded to that of the x which it multiplies."""

    values: Tensor
    scales: Tensor
    # float32, for scales that are bytes themselves. It holds the values of the 256 bytes, an offset, and then a factor
    # for every 256 scales, counted through all rows. A scale is its byte's value times that factor, plus the offset.
    outer_scales: Tensor | None = None
    order: Tensor | None = None  # int32 [K]. Stored column i is the weight's column order[i]

    @property
    def parts(self) -> tuple[Tensor, Tensor, Tensor | None]:
        """As operators take them. The order is applied outside."""
        return self.values, self.scales, self.outer_scales

    @property
    def shape(self) -> torch.Size:
        values = self.values
        if values.dtype is torch.uint8 and values.ndim > self.scales.ndim:
            return torch.Size([*values.shape[:-2], values.shape[-2] * 32])
        per_element = 1 if values.dtype.is_floating_point else 2 * values.itemsize
        return torch.Size([*values.shape[:-1], values.shape[-1] * per_element])

    def dequantize(self, dtype: torch.dtype) -> Tensor:
        """Its temporaries are many times the size of the result."""
        form, shape, rows, columns, has_zeros = blocking_of(self.values, self.scales, self.outer_scales)
        wide, values, scales = compute_dtype(dtype), self.values, self.scales

        def for_each_weight(x: Tensor) -> Tensor:
            x = x.repeat_interleave(rows, -2)[..., : shape[-2], :]
            return x.repeat_interleave(columns, -1)[..., : shape[-1]].to(wide)

        if form is WeightFormat.FP8:
            weight = values.to(wide)
        elif form is WeightFormat.INT4:
            scales, zeros = scales.unbind(-1) if has_zeros else (scales, torch.full_like(scales, 8))
            weight = _nibbles(values, range(0, 32, 4), shape) - for_each_weight(zeros)
        elif form is WeightFormat.NF4:
            weight = scales.new_tensor(NF4_VALUES, dtype=torch.float32).to(wide)[_nibbles(values, (4, 0), shape)]
            scales = scales if self.outer_scales is None else inner_scales(scales, self.outer_scales.float())
        else:
            weight = scales.new_tensor(FP4_VALUES, dtype=wide)[_nibbles(values, (0, 4), shape)]
            scales = scales.view(torch.float8_e8m0fnu).float()
        weight = (weight * for_each_weight(scales)).to(dtype)
        return weight if self.order is None else weight[..., self.order.argsort()]


def _nibbles(values: Tensor, shifts: Any, shape: tuple[int, ...]) -> Tensor:
    return torch.stack([values >> shift & 15 for shift in shifts], -1).reshape(shape).int()


def inner_scales(codes: Tensor, outer: Tensor) -> Tensor:
    factors = outer[OUTER_HEADER:].repeat_interleave(OUTER_GROUP)[: codes.numel()].view(codes.shape)
    return outer[codes.int()] * factors + outer[OUTER_HEADER - 1]


def as_given(values: Tensor, scales: Tensor, outer_scales: Tensor | None = None) -> PackedWeight:
    """For a reference, whose floats `verify` may have widened."""
    values = values.to(torch.float8_e4m3fn) if values.is_floating_point() else values
    floats = [x.float() if x is not None and x.is_floating_point() else x for x in (scales, outer_scales)]
    return PackedWeight(values, *floats)  # type: ignore[arg-type]


def gemm_operand(p: Planner, values: Spec, scales: Spec, outer_scales: Spec | None = None) -> Packed:
    """[E or 1, N, K]."""
    form, shape, rows, columns, has_zeros = blocking_of(values, scales, outer_scales)
    rank = len(shape)
    if not is_contiguous(values._replace(shape=values.shape[rank - 1 :], strides=values.strides[rank - 1 :])):
        values = contiguous(p, values)
    if (has_zeros or outer_scales) and not (scales.aligned and is_contiguous(scales)):
        scales = copy_bits(p, p.empty(scales.shape, scales.dtype), scales)
    strides = [stride * values.dtype.itemsize for stride in values.strides[: rank - 1]]
    values = values._replace(dtype=torch.uint8, shape=(*shape[:-1], shape[-1] * form.bits // 8), strides=(*strides, 1))
    scales = as_matrices(scales._replace(shape=scales.shape[:rank], strides=scales.strides[:rank]))
    if shares_one := scales.shape[1] == 1:
        scales = scales._replace(strides=(scales.strides[0], 0, scales.strides[2]))
    group = 0 if scales.shape[2] == 1 else int(columns)
    shift = 0 if shares_one else int(rows).bit_length() - 1
    return Packed(
        form, as_matrices(values), scales, group, shift, has_zeros, outer_scales and contiguous(p, outer_scales)
    )


def blocking_of(values: Any, scales: Any, outer_scales: Any = None, name: str = "the weight") -> Blocking:
    """Of tensors or Specs. Raises unless they are a packed weight."""
    stored, grid = tuple(values.shape), tuple(scales.shape)

    def refuse(rule: str) -> ValueError:
        return ValueError(f"{name} is {described(values)} with scales {described(scales)}. {rule}")

    if values.dtype is torch.uint8 and len(stored) > len(grid):
        if stored != (*grid, 16) or scales.dtype is not torch.uint8 or len(grid) < 2:
            raise refuse("MXFP4 is uint8 [E, N, K/32, 16] with uint8 [E, N, K/32]")
        return Blocking(WeightFormat.MXFP4, (*grid[:-1], grid[-1] * 32), 1, 32, False)
    formats = {torch.float8_e4m3fn: (WeightFormat.FP8, 1), torch.int32: (WeightFormat.INT4, 8)}
    if len(stored) < 2 or (values.dtype not in formats and values.dtype is not torch.uint8):
        raise refuse("Packed values are matrices of float8_e4m3fn, int32 or uint8")
    form, per_element = formats.get(values.dtype, (WeightFormat.NF4, 2))
    *batch, n, k = shape = (*stored[:-1], stored[-1] * per_element)
    if has_zeros := form is WeightFormat.INT4 and len(grid) > len(stored) and bool(grid[-1] == 2):
        grid = grid[:-1]
    if scales.dtype not in _SCALE_DTYPES[form] or len(grid) != len(stored) or grid[:-2] != tuple(batch):
        kinds = " or ".join([short_name(dtype) for dtype in _SCALE_DTYPES[form]])
        raise refuse(f"{form.name} needs a matrix of {kinds} scales for each matrix of values")

    is_fp8, (down, across) = form is WeightFormat.FP8, grid[-2:]
    if not (down == n or (is_fp8 and down in (1, cdiv(n, FP8_BLOCK)))):
        raise refuse(f"{form.name} needs scales for each row{', for every 128 rows or for all' * is_fp8}")
    if (is_fp8 and across == 1) or not (k or across):
        columns = k or LEAST_GROUP
    elif is_fp8 and across == cdiv(k, FP8_BLOCK):
        columns = FP8_BLOCK
    elif across and k and k % (across * LEAST_GROUP) == 0:
        columns = k // across
    else:
        raise refuse(f"{form.name} needs scales for equal parts of a row, in multiples of {LEAST_GROUP}")

    if (scales.dtype is torch.uint8) != (outer_scales is not None):
        raise refuse("Outer scales go with NF4's uint8 scales, and those need them")
    if outer_scales is not None:
        size = OUTER_HEADER + cdiv((batch[0] if batch else 1) * n * across, OUTER_GROUP)
        if outer_scales.dtype is not torch.float32 or tuple(outer_scales.shape) != (size,):
            raise refuse(f"Its outer scales must be float32 [{size}], not {described(outer_scales)}")
    return Blocking(form, shape, 1 if down == n else n if down == 1 else FP8_BLOCK, columns, has_zeros)
