"""The convolutions that fast mode takes on Hopper. It leaves the rest to cuDNN.

In channels last our implicit GEMM needs a tenth more GPU time than cuDNN's, and about half its host time.
"""

from __future__ import annotations

from math import prod

import torch

from tilewright.core import are_multiples, cdiv
from tilewright.core.dtypes import HALVES
from tilewright.kernels.convolution import pointwise
from tilewright.kernels.convolution.geometry import Correlation

_FEW_TAPS = 3
_COLOURS, _LEAST_FILTERS = 4, 64  # of a network's first layer
_VECTOR, _TILE = 8, 64  # channels
_FLOP_PER_US, _BYTES_PER_US = 400_000_000, 2_400_000  # what our kernels reach
_HOST_BOUND_US = 40  # about as long as PyTorch's call takes the host, for each product
_PLAIN_PRODUCT_US = 80  # in whole tiles and bound by memory, ours is level with cuDNN's. None longer was timed
# Up to so many FLOP a byte and so long a K, cuDNN's changes of layout cost it more than its kernel gains.
_MOST_INTENSITY, _LONGEST_K = 1200, 4096


def depthwise_wins(call: Correlation) -> bool:
    """Ours wins except on float16 sequences, where PyTorch calls a cuDNN kernel that is 2 to 3 times as quick."""
    _, x, weight, (*_, axis) = call
    is_sequence = all([size == 1 for size in x.shape[2:-1]]) and axis.stride == axis.dilation == 1
    return not (x.dtype is torch.float16 and is_sequence and weight.shape[-1] > _FEW_TAPS)


def dense_wins(call: Correlation, is_channels_last: bool, wants_input: bool) -> bool:
    """Whether ours is quicker than cuDNN on a convolution of one group, or on its gradients."""
    out, x, weight, _ = call
    outputs, inputs, taps = *weight.shape[:2], prod(weight.shape[2:])
    if x.dtype not in HALVES or len(x.shape) != 4 or not are_multiples(_VECTOR, outputs):
        return False
    if inputs <= _COLOURS:  # cuDNN is slow on them, except for the input's gradient
        return outputs >= _LEAST_FILTERS and not wants_input
    if not are_multiples(_VECTOR, inputs):
        return False
    windows, moved = out.numel // outputs * taps, (x.numel + out.numel + weight.numel) * x.dtype.itemsize
    is_copied = not is_channels_last and not pointwise.serves(call)
    is_light = 2 * windows * inputs * outputs <= _MOST_INTENSITY * moved and inputs * taps <= _LONGEST_K
    if is_copied and is_light and not call.is_pointwise:
        return True
    padded_flop = 2 * windows * cdiv(inputs, _TILE) * cdiv(outputs, _TILE) * _TILE**2
    time_left_us = _HOST_BOUND_US - (2 * moved // _BYTES_PER_US if is_copied else 0)
    is_plain_product = is_channels_last and call.is_pointwise and are_multiples(_TILE, inputs, outputs)
    most_moving_us = _PLAIN_PRODUCT_US if is_plain_product else time_left_us
    return padded_flop <= time_left_us * _FLOP_PER_US and moved <= most_moving_us * _BYTES_PER_US
