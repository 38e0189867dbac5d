"""Several packed layers in one launch. They have one format, and their scales are laid out alike."""

from __future__ import annotations

from collections.abc import Sequence

import triton
import triton.language as tl

from tilewright.core import Spec
from tilewright.kernels.decode.layers import Layers, layers_of, of_tile
from tilewright.kernels.gemm.packed import Packed, PackedOperand, PackedTensors
from tilewright.targets import Target


def fitting_warps(target: Target, warps: int) -> int:
    """The tiles match the registers of NVIDIA's matrix instruction. Elsewhere they pass through shared memory."""
    return warps if target.has_ptx or target.interpreted else min(warps, 2)


def packed_layers_of(
    target: Target, outs: Sequence[Spec], weights: Sequence[Packed], addends: Sequence[Spec], lines: int, is_gated: bool
) -> tuple[PackedOperand, Layers, int]:
    """Returns the format and strides that the weights share, Layers of their PackedTensors, and the tile count."""
    tallest = max(weights, key=lambda w: w.scales.shape[1])
    strides = {"row_stride": tallest.values.shape[2], "scale_row_stride": tallest.scales.strides[1]}
    operand = tallest.argument(target)._replace(**{name: tl.constexpr(int(x)) for name, x in strides.items()})
    return operand, *layers_of(outs, [w.argument(target).tensors for w in weights], addends, lines, is_gated)


@triton.jit
def tensors_of(layers: Layers, tile: tl.tensor) -> tl.tuple:
    """Returns each operand's PackedTensors in the tile's layer."""
    return [_tensors_of(by_layer, layers.first_tiles, tile) for by_layer in layers.weights]


@triton.jit
def _tensors_of(by_layer: tl.tuple, firsts: tl.tuple, tile: tl.tensor) -> PackedTensors:
    return PackedTensors(
        of_tile([each.stored for each in by_layer], firsts, tile),
        of_tile([each.scales for each in by_layer], firsts, tile),
        of_tile([each.outer_scales for each in by_layer], firsts, tile),
    )
