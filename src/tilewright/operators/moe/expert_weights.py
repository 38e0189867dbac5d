"""A matrix and a bias for each expert, as operators take them: their rules, and their form for the planner."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from tilewright.core import Planner, Spec
from tilewright.core.dtypes import short_name
from tilewright.kernels.gemm import Packed, WeightFormat
from tilewright.kernels.gemm.matrices import transposed
from tilewright.kernels.pointwise.copying import contiguous
from tilewright.operators.moe.packed import Weights
from tilewright.operators.product_calls import described


def values_and_scales(w: Weights) -> tuple[Tensor, Tensor | None]:
    if not isinstance(w, tuple):
        return w, None
    if (w[0].requires_grad or w[1].requires_grad) and torch.is_grad_enabled():
        raise RuntimeError("packed experts are frozen, and have no gradient; detach their values and scales")
    return w[0], w[1]


def weight_shape(name: str, w: Any, scales: Any, is_transposed: bool, dtype: torch.dtype) -> tuple[Any, ...]:
    """[E, out, in], of plain weights or of packed ones with their scales."""
    shape = tuple(w.shape)
    if scales is None:
        if len(shape) != 3 or w.dtype is not dtype:
            given = described(w)
            raise ValueError(f"{name} must be packed, or {short_name(dtype)} as x is with 3 dimensions, not {given}")
        return (shape[0], shape[2], shape[1]) if is_transposed else shape
    if is_transposed:
        raise ValueError(f"{name} is packed, which is always [E, out, in]; drop transposed=True")
    if dtype is torch.float64:  # Triton 3.6 cannot compile a float64 dot of values that were loaded as bytes
        raise ValueError(f"{name} is packed, which needs x in bfloat16, float16 or float32, not float64")
    parts = (w.dtype, scales.dtype, len(shape))
    if parts == (torch.uint8, torch.uint8, 4) and shape == (*scales.shape, 16):
        return shape[0], shape[1], shape[2] * 32
    blocks = (*shape[:1], *[(size + 127) // 128 for size in shape[1:]])
    if parts == (torch.float8_e4m3fn, torch.float32, 3) and tuple(scales.shape) == blocks:
        return shape
    raise ValueError(
        f"{name} is {described(w)} with scales {described(scales)}. "
        "MXFP4 is uint8 [E, N, K/32, 16] with uint8 [E, N, K/32]; BlockFP8 is float8_e4m3fn [E, N, K] with "
        "float32 [E, ceil(N/128), ceil(K/128)]"
    )


def weight_operand(p: Planner, w: Spec, scales: Spec | None, is_transposed: bool) -> Spec | Packed:
    if scales is None:
        return transposed(w) if is_transposed else w
    if w.strides[2:] not in ((1,), (16, 1)):
        w = contiguous(p, w)
    if w.dtype is not torch.uint8:
        return Packed(WeightFormat.BLOCK_FP8, w, scales)
    values = w._replace(shape=(*w.shape[:2], w.shape[2] * 16), strides=(*w.strides[:2], 1))
    return Packed(WeightFormat.MXFP4, values, scales)


def check_bias(name: str, bias: Any, shape: tuple[Any, ...], dtype: torch.dtype) -> None:
    if bias is not None and (tuple(bias.shape) != shape or bias.dtype not in (dtype, torch.float32)):
        raise ValueError(f"{name} is {described(bias)}; it must be {list(shape)}, in x's dtype or float32")


def fake_weight_gradient(w: Tensor) -> Tensor:
    """As `layer.weight_gradient` lays it out, for w [E, out, in]."""
    return w.new_empty(w.shape) if w.stride(2) == 1 else w.new_empty(w.mT.shape).mT
