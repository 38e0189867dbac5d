"""Dropout and its backward."""

from __future__ import annotations

import numpy as np
import torch
import triton
import triton.language as tl

from tilewright.aten.copies import empty_like
from tilewright.core import Decline, Number, Planner, Scalar, Spec, op
from tilewright.core.dtypes import FLOATS, compute_dtype
from tilewright.core.layout import dense_strides, suggests_channels_last
from tilewright.kernels import random
from tilewright.kernels.lang.philox import words_below
from tilewright.kernels.pointwise import Mask, Param, Promote, Value, formula
from tilewright.kernels.pointwise.formula import require_dtypes
from tilewright.kernels.random import Distribution, sources

aten = torch.ops.aten


@triton.jit
def dropout(word: tl.tensor, inputs: tl.tuple, params: tl.tuple, DTYPE: tl.constexpr, CUDA: tl.constexpr) -> tl.tuple:
    threshold, scale = params
    kept = word < threshold.to(tl.uint32)
    return inputs[0] * tl.where(kept, scale, 0), kept  # a dropped infinity becomes NaN, as in PyTorch


@op(aten.native_dropout.default, static=["p"], draws=True)
def native_dropout(p: Planner, x: Spec, rate: float, train: bool | None) -> tuple[Spec, Spec]:
    require_dtypes([x], FLOATS)
    if train is False or not 0 <= rate < 1:
        raise Decline("it is not training, or the rate is not from 0 to below 1")
    keep = 1 - rate if x.dtype is torch.float64 else float(np.float32(1 - rate))
    outputs = empty_like(p, x, None), empty_like(p, x, torch.bool)
    params = Scalar(words_below(keep), torch.int64), Scalar(1 / keep, compute_dtype(x.dtype))
    random.dropout(p, Distribution(sources.words, dropout, params), outputs, x)
    return outputs


@formula(FLOATS, Promote.NONE)
def dropout_gradient(grad: Value, kept: Mask, scale: Param) -> Value:
    return kept.to(grad.dtype) * grad * scale


@op(aten.native_dropout_backward.default)
def dropout_backward(p: Planner, grad: Spec, kept: Spec, scale: Number) -> Spec:
    if grad.shape != kept.shape:
        raise Decline("the mask's shape is not the gradient's")
    # PyTorch's GPU kernel gives a contiguous or channels-last result, and its CPU kernel the layout of `grad * kept`.
    strides = dense_strides(grad.shape, suggests_channels_last(grad))
    return dropout_gradient(p, grad, kept, scale, strides=None if p.target.device_type == "cpu" else strides)
