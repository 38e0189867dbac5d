"""RMSNorm inside another kernel. It rounds as `tilewright.nn.rms_norm` does."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice

from tilewright.core import Number, Scalar
from tilewright.kernels.lang.casts import round_to
from tilewright.kernels.lang.math import divide


class Norm(NamedTuple):
    eps: Any
    offset: Any  # added to the weight
    normed_dtype: Any  # what the value is rounded to before the weight multiplies it


def norm_of(eps: Number, offset: Number, cast: str, dtype: torch.dtype) -> Norm:
    normed_dtype = dtype if cast == "before_weight" else torch.float32
    return Norm(Scalar(eps, torch.float32), Scalar(offset, torch.float32), tl.constexpr(normed_dtype))


@triton.jit
def inverse_rms(squares: tl.tensor, WIDTH: tl.constexpr, norm: Norm) -> tl.tensor:
    return libdevice.rsqrt(divide(tl.sum(squares, 1, keep_dims=True), tl.cast(WIDTH, tl.float32)) + norm.eps)


@triton.jit
def normalized(x: tl.tensor, rstd: tl.tensor, weight: tl.tensor, norm: Norm, DTYPE: tl.constexpr) -> tl.tensor:
    return round_to(round_to(x * rstd, norm.normed_dtype) * (weight.to(tl.float32) + norm.offset), DTYPE)
