"""The formats of packed expert weights, and their conversion in plain PyTorch.

Conversion goes an expert at a time, because its temporaries are many times the size of the packed weight.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from tilewright.core import cdiv
from tilewright.core.dtypes import FLOATS, compute_dtype
from tilewright.kernels.gemm.formats import FP4_VALUES
from tilewright.operators.packed_weight import FP8_BLOCK, PackedWeight

_MX_BLOCK = 32
_FP4_SIGN = 8
_FP4_MAGNITUDES = FP4_VALUES[:_FP4_SIGN]
_FP4_TOP_EXPONENT = 2
_SCALE_BIAS = 127
_NAN_SCALE = 255
_FP8 = torch.float8_e4m3fn


class MXFP4(NamedTuple):
    """Weights `[E, N, K]` as 4-bit floats, with a power-of-two scale for every 32 along K, as gpt-oss stores them.

    Attributes:
        blocks: uint8 `[E, N, K/32, 16]`, with the low nibble first.
        scales: uint8 `[E, N, K/32]`. A scale is `2 ** (byte - 127)`, or NaN for 255.
    """

    blocks: Tensor
    scales: Tensor

    @classmethod
    def quantize(cls, weight: Tensor) -> MXFP4:
        """Packs [E, N, K] by the OCP rule, with ties to even. A block that holds an infinity or a NaN becomes NaN."""
        experts, rows, depth = _sizes(cls, weight)
        if depth % _MX_BLOCK:
            raise ValueError(f"MXFP4 needs a last dimension that is a multiple of 32, not {list(weight.shape)}")
        scales = weight.new_empty((experts, rows, depth // _MX_BLOCK), dtype=torch.uint8)
        blocks = scales.new_empty((*scales.shape, _MX_BLOCK // 2))
        for expert, matrix in enumerate(weight.detach()):
            values = matrix.to(compute_dtype(matrix.dtype)).reshape(*scales.shape[1:], _MX_BLOCK)
            peak = values.abs().amax(-1)
            exponent = torch.frexp(peak).exponent - 1 - _FP4_TOP_EXPONENT
            byte = (exponent + _SCALE_BIAS).clamp(0, _NAN_SCALE - 1).masked_fill(peak == 0, 0)
            scales[expert] = byte.masked_fill(~peak.isfinite(), _NAN_SCALE)
            codes = _nearest_fp4(values / _powers_of_two(scales[expert])[..., None])
            blocks[expert] = codes[..., 0::2] | codes[..., 1::2] << 4
        return cls(blocks, scales)

    def dequantize(self, dtype: torch.dtype = torch.bfloat16) -> Tensor:
        """The weights [E, N, K]."""
        blocks, scales = self
        _check_parts(self, (torch.uint8, torch.uint8), dtype)
        if scales.ndim != 3 or blocks.shape != (*scales.shape, _MX_BLOCK // 2):
            raise ValueError(
                "MXFP4 needs blocks [E, N, K/32, 16] and scales [E, N, K/32], "
                f"not {list(blocks.shape)} and {list(scales.shape)}"
            )
        value_of_code = torch.tensor(FP4_VALUES, dtype=compute_dtype(dtype), device=blocks.device)
        weight = blocks.new_empty((*scales.shape[:2], scales.shape[2] * _MX_BLOCK), dtype=dtype)
        for expert, pairs in enumerate(blocks):
            codes = torch.stack([pairs & 15, pairs >> 4], -1).flatten(-2)
            weight[expert] = (value_of_code[codes.int()] * _powers_of_two(scales[expert])[..., None]).flatten(-2)
        return weight


class BlockFP8(NamedTuple):
    """Weights `[E, N, K]` as 8-bit floats. A weight is its value times the scale of its 128 x 128 block.

    Attributes:
        values: float8_e4m3fn `[E, N, K]`.
        scales: float32 `[E, ceil(N/128), ceil(K/128)]`.
    """

    values: Tensor
    scales: Tensor

    @classmethod
    def quantize(cls, weight: Tensor) -> BlockFP8:
        """Packs [E, N, K], scaling each block's peak to 448. A block that holds an infinity or a NaN becomes NaN."""
        experts, rows, depth = _sizes(cls, weight)
        down, across = cdiv(rows, FP8_BLOCK), cdiv(depth, FP8_BLOCK)
        values = weight.new_empty(weight.shape, dtype=_FP8)
        scales = weight.new_empty((experts, down, across), dtype=torch.float32)
        largest = torch.finfo(_FP8).max
        for expert, matrix in enumerate(weight.detach()):
            padded = pad(matrix.float().abs(), (0, -depth % FP8_BLOCK, 0, -rows % FP8_BLOCK))
            peak = padded.reshape(down, FP8_BLOCK, across, FP8_BLOCK).amax((1, 3))
            scale = (peak / largest).clamp(min=torch.finfo(torch.float32).tiny)
            scales[expert] = scale.masked_fill(~peak.isfinite(), torch.nan)
            values[expert] = (matrix.float() / _spread(scales[expert], rows, depth)).clamp(-largest, largest)
        return cls(values, scales)

    def dequantize(self, dtype: torch.dtype = torch.bfloat16) -> Tensor:
        """The weights [E, N, K]."""
        values, scales = self
        _check_parts(self, (_FP8, torch.float32), dtype)
        if values.ndim != 3 or scales.shape != (len(values), *[cdiv(size, FP8_BLOCK) for size in values.shape[1:]]):
            raise ValueError(
                "BlockFP8 needs values [E, N, K] and scales [E, ceil(N/128), ceil(K/128)], "
                f"not {list(values.shape)} and {list(scales.shape)}"
            )
        weight = values.new_empty(values.shape, dtype=dtype)
        for expert, matrix in enumerate(values):
            weight[expert] = matrix.to(compute_dtype(dtype)) * _spread(scales[expert], *matrix.shape)
        return weight


Weights = Tensor | MXFP4 | BlockFP8 | PackedWeight


def _sizes(packing: type, weight: Tensor) -> torch.Size:
    if not isinstance(weight, Tensor) or weight.dtype not in FLOATS:
        found = weight.dtype if isinstance(weight, Tensor) else type(weight).__name__
        raise TypeError(f"{packing.__name__}.quantize takes a tensor of 16- to 64-bit floats, not {found}")
    if weight.ndim != 3:
        raise ValueError(f"{packing.__name__}.quantize takes weights [E, N, K], not {list(weight.shape)}")
    return weight.shape


def _check_parts(packed: MXFP4 | BlockFP8, dtypes: tuple[torch.dtype, torch.dtype], result: torch.dtype) -> None:
    for name, part, dtype in zip(packed._fields, packed, dtypes):
        if not isinstance(part, Tensor) or part.dtype != dtype:
            found = part.dtype if isinstance(part, Tensor) else type(part).__name__
            raise TypeError(f"{type(packed).__name__}.{name} must be a tensor of {dtype}, not {found}")
    if result not in FLOATS:
        raise TypeError(f"dequantize returns 16- to 64-bit floats, not {result}")


def _powers_of_two(scales: Tensor) -> Tensor:
    return scales.view(torch.float8_e8m0fnu).float()


def _nearest_fp4(values: Tensor) -> Tensor:
    """A code is the number of midpoints passed. A value on a midpoint passes it if that makes the code even."""
    magnitudes = values.abs()
    codes = (values.signbit() & ~values.isnan()).to(torch.uint8) * _FP4_SIGN
    for code in range(1, len(_FP4_MAGNITUDES)):
        midpoint = (_FP4_MAGNITUDES[code - 1] + _FP4_MAGNITUDES[code]) / 2
        codes += magnitudes > midpoint if code % 2 else magnitudes >= midpoint
    return codes


def _spread(scales: Tensor, rows: int, depth: int) -> Tensor:
    """One expert's block scales, repeated for each of its weights."""
    return scales.repeat_interleave(FP8_BLOCK, 0)[:rows].repeat_interleave(FP8_BLOCK, 1)[:, :depth]
