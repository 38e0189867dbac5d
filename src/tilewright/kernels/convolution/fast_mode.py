"""The dense convolutions that fast mode takes from cuDNN, on Hopper. It keeps the rest.

In channels last our kernel needs a tenth more GPU time than cuDNN's, and a fraction of its host time.
"""

from __future__ import annotations

from math import prod

from tilewright.core import are_multiples
from tilewright.core.dtypes import HALVES
from tilewright.kernels.convolution import pointwise
from tilewright.kernels.convolution.geometry import Correlation

_COLOURS, _LEAST_FILTERS = 4, 64  # of a network's first layer
_VECTOR = 8  # channels
_FLOP_PER_US, _BYTES_PER_US = 400_000_000, 2_400_000  # what our kernels reach
_HOST_BOUND_US = 40  # below this, PyTorch's call takes the host longer than our kernel takes the GPU
_LIGHT = 1200  # FLOP a byte. Below this, cuDNN's changes of layout cost it more than its kernel gains


def wins(call: Correlation, is_channels_last: bool, wants_input: bool) -> bool:
    """For a convolution of one group, or for its gradients."""
    out, x, weight, _ = call
    outputs, inputs = weight.shape[:2]
    if x.dtype not in HALVES or len(x.shape) != 4 or not are_multiples(_VECTOR, outputs):
        return False
    if inputs <= _COLOURS:  # cuDNN pads them to a whole vector, or uses no matrix instruction
        return outputs >= _LEAST_FILTERS and not wants_input
    if not are_multiples(_VECTOR, inputs):
        return False
    flop, moved = 2 * out.numel * prod(weight.shape[1:]), (x.numel + out.numel + weight.numel) * x.dtype.itemsize
    if not is_channels_last:
        if not call.is_pointwise and flop <= _LIGHT * moved:
            return True
        if not pointwise.serves(call):
            moved *= 3  # each tensor is also copied
    return flop <= _HOST_BOUND_US * _FLOP_PER_US and moved <= _HOST_BOUND_US * _BYTES_PER_US
